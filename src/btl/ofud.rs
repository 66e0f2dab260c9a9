//! The component `ofud`: datagram verbs, with a module for each port.

#![forbid(unsafe_code)]

use ferrule_base::params::Owner;
use ferrule_link::ud::{Config, Ud};
use ferrule_link::{Open, rdma};

use super::{Setup, Standard, Tuning};
use crate::component::Component;
use crate::worker::Options;

pub const COMPONENT: Component = Component {
    owner: Owner::OFUD,
    tables: &[Config::TABLE, rdma::Config::TABLE, Standard::TABLE, Options::TABLE],
    stats: &[Ud::stats],
};

pub(super) fn add_modules(setup: &mut Setup) -> Result<(), String> {
    setup.add_ports(|link: &Ud| Tuning {
        eager_limit: 12 * 1024,
        max_send_size: 64 * 1024,
        exclusivity: 512,
        latency: if link.is_near() { 8 } else { 9 },
        bandwidth: 800,
        in_place: false,
        pins: false,
    })
}
