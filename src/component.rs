//! The components that Ferrule offers, with the parameters and counters of each.

#![forbid(unsafe_code)]

use ferrule_base::params::{Owner, Param};
use ferrule_base::stats::Stats;

use crate::{btl, mtl};

pub struct Component {
    pub owner: Owner,
    /// Its parameter tables.
    pub tables: &'static [&'static [Param]],
    /// The counters that it shows as MPI_T variables.
    pub stats: &'static [fn() -> &'static Stats],
}

impl Component {
    pub fn params(&self) -> impl Iterator<Item = &'static Param> + use<> {
        self.tables.iter().copied().flatten()
    }
}

pub const ALL: &[Component] = &[
    btl::mx::COMPONENT,
    btl::mvapi::COMPONENT,
    btl::ofud::COMPONENT,
    mtl::component::PORTALS4,
    mtl::component::FERRULE,
];

/// The component that a shim was built as.
pub fn named(name: &str) -> &'static Component {
    ALL.iter().find(|each| each.owner.component == name).expect("a shim has a known name")
}
