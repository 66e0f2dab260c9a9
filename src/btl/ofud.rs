//! The component `ofud`: datagram verbs, with a module for each port.

#![forbid(unsafe_code)]

use super::{Setup, Standard};
use crate::component::Component;
#[cfg(feature = "verbs")]
use crate::link::{
    Open,
    ud::{Config, Ud},
};
use crate::node::Options;
use crate::params::Owner;

pub const COMPONENT: Component = Component {
    owner: Owner::OFUD,
    tables: &[
        #[cfg(feature = "verbs")]
        Config::TABLE,
        Standard::TABLE,
        Options::TABLE,
    ],
    stats: &[
        #[cfg(feature = "verbs")]
        Ud::stats,
    ],
};

#[cfg(feature = "verbs")]
pub(super) fn add_modules(setup: &mut Setup) -> Result<(), String> {
    setup.add_ports(|_: &Ud| super::Tuning {
        eager_limit: 12 * 1024,
        max_send_size: 64 * 1024,
        exclusivity: 512,
        latency: 8,
        bandwidth: 800,
        in_place: false,
        pins: false,
    })
}

#[cfg(not(feature = "verbs"))]
pub(super) fn add_modules(_: &mut Setup) -> Result<(), String> {
    Err("this Ferrule was built with VERBS=0; build it again without, or leave ofud out".into())
}
