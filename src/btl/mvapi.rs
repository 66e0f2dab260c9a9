//! The component `mvapi`: reliable connected verbs, with a module for each port.

#![forbid(unsafe_code)]

use super::{Setup, Standard};
use crate::component::Component;
#[cfg(feature = "verbs")]
use crate::link::{
    Open,
    rc::{Config, Rc},
};
use crate::node::Options;
use crate::params::Owner;

pub const COMPONENT: Component = Component {
    owner: Owner::MVAPI,
    tables: &[
        #[cfg(feature = "verbs")]
        Config::TABLE,
        Standard::TABLE,
        Options::TABLE,
    ],
    stats: &[
        #[cfg(feature = "verbs")]
        Rc::stats,
    ],
};

#[cfg(feature = "verbs")]
pub(super) fn add_modules(setup: &mut Setup) -> Result<(), String> {
    setup.add_ports(|link: &Rc| super::Tuning {
        eager_limit: 12_000,
        max_send_size: link.fragment_size(),
        exclusivity: 1024,
        latency: 4,
        bandwidth: link.bandwidth(),
        in_place: false,
        pins: true,
    })
}

#[cfg(not(feature = "verbs"))]
pub(super) fn add_modules(_: &mut Setup) -> Result<(), String> {
    Err("this Ferrule was built with VERBS=0; build it again without, or leave mvapi out".into())
}
