//! The component `mx`: shared memory within a host, and TCP between hosts.

#![forbid(unsafe_code)]

use super::{Setup, Standard, Tuning};
use crate::component::Component;
use crate::node::Options;
use crate::ompi::HOST;
use crate::params::Owner;

crate::params! {
    /// What mx has beside the parameters of its links.
    pub struct Config {
        own as "self": bool = "0", Flag,
            "Carry a rank's messages to itself, in place of btl/self";
        register_unexp: () = "", NoEffect, "every message is handed over as it arrives";
    }
}

pub const COMPONENT: Component = Component {
    owner: Owner::MX,
    tables: &[Config::TABLE, Standard::TABLE, Options::TABLE],
    stats: &[],
};

pub(super) fn add_modules(setup: &mut Setup) -> Result<(), String> {
    let _ = (Config::load(&HOST, Owner::MX)?, setup, None::<Tuning>);
    Err("this build has no link".into())
}
