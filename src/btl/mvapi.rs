//! The component `mvapi`: reliable connected verbs, with a module for each port.

#![forbid(unsafe_code)]

use ferrule_base::params::Owner;
use ferrule_link::rc::{Config, Rc};
use ferrule_link::{Open, rdma};

use super::{Setup, Standard, Tuning};
use crate::component::Component;
use crate::worker::Options;

pub const COMPONENT: Component = Component {
    owner: Owner::MVAPI,
    tables: &[Config::TABLE, rdma::Config::TABLE, Standard::TABLE, Options::TABLE],
    stats: &[Rc::stats],
};

pub(super) fn add_modules(setup: &mut Setup) -> Result<(), String> {
    setup.add_ports(|link: &Rc| Tuning {
        eager_limit: 12_000,
        max_send_size: link.fragment_size(),
        exclusivity: 1024,
        // ob1 takes turns among the lowest, and sends a long message by no other. The first of those
        // has the windows, whose keys fit only the port that it pairs with.
        latency: if link.is_near_or_first() { 4 } else { 5 },
        bandwidth: link.bandwidth(),
        in_place: false,
        pins: true,
    })
}
