//! The component `mx`: shared memory within a host, and TCP between hosts.

#![forbid(unsafe_code)]

use ferrule_base::params::Owner;
use ferrule_link::Open;
use ferrule_link::route::Route;
use ferrule_link::shm::{self, Shm};
use ferrule_link::tcp::{self, Tcp};
use ferrule_proto::tcp::frame::MAX_MESSAGE;

use super::{Setup, Standard, Tuning};
use crate::component::Component;
use crate::ompi::RUNTIME;
use crate::worker::Options;

ferrule_base::params! {
    /// What mx has beside the parameters of its links.
    pub struct Config {
        own as "self": bool = "0", Flag,
            "Carry a rank's messages to itself, in place of btl/self";
        register_unexp: () = "", NoEffect, "every message is handed over as it arrives";
    }
}

pub const COMPONENT: Component = Component {
    owner: Owner::MX,
    tables: &[
        Config::TABLE,
        shm::Config::TABLE,
        tcp::Config::TABLE,
        Standard::TABLE,
        Options::TABLE,
    ],
    stats: &[Shm::stats, Tcp::stats],
};

/// That of btl/self.
const SELF_EXCLUSIVITY: u32 = 65536;

const SHARED_MEMORY: Tuning = Tuning {
    // A lower limit leaves a step in the latency curve where the rendezvous begins.
    eager_limit: (32 << 10) + 128,
    max_send_size: (32 << 10) + 128,
    exclusivity: SELF_EXCLUSIVITY - 1,
    latency: 1,
    bandwidth: 200_000,
    in_place: false,
    pins: false,
};

/// Just above btl/tcp, and below every adapter.
const TCP: Tuning = Tuning {
    // Up to here, the receiver's extra copy costs less than the round trip of a rendezvous.
    eager_limit: MAX_MESSAGE,
    max_send_size: MAX_MESSAGE,
    exclusivity: 101,
    latency: 100,
    bandwidth: 10_000,
    in_place: true,
    pins: false,
};

pub(super) fn add_modules(setup: &mut Setup) -> Result<(), String> {
    let config = Config::load(&RUNTIME, Owner::MX)?;
    let exclusivity = if config.own { SELF_EXCLUSIVITY + 1 } else { SELF_EXCLUSIVITY - 1 };
    setup.add_ports::<Shm>(|_| Tuning { exclusivity, ..SHARED_MEMORY })?;
    // This module reaches every rank, as a window that spans hosts needs. So it cannot outrank
    // btl/self, or it would take the adapters' peers too.
    let near = setup.lease.open::<Shm>()?.pop();
    let far = &setup.lease.open::<Tcp>()?[0];
    setup.add(Route::new(near, far.clone()).into(), far, TCP)
}
