//! Polls the system provider, which is no link and so has a progress hook of its own.

#![forbid(unsafe_code)]

use std::ffi::c_int;
use std::time::{Duration, Instant};

use parking_lot::RwLock;

use super::Mtl;
use crate::ompi::entry;
use crate::ompi::shim::shim;
use crate::portals::system::System;

/// Peers may vanish at any time after the last fence, so the wait for them is bounded.
const DRAIN_LIMIT: Duration = Duration::from_secs(2);

static RUNNING: RwLock<Option<&'static Mtl<System>>> = RwLock::new(None);

extern "C" fn progress() -> c_int {
    entry(|| {
        let running = *RUNNING.read();
        running.map_or(0, |mtl| mtl.provider.poll(mtl) as c_int)
    })
}

pub fn start(mtl: &'static Mtl<System>) {
    *RUNNING.write() = Some(mtl);
    (shim().set_progress)(progress, true);
}

pub fn stop() {
    let Some(mtl) = RUNNING.write().take() else { return };
    (shim().set_progress)(progress, false);
    let deadline = Instant::now() + DRAIN_LIMIT;
    while !mtl.provider.is_idle() && Instant::now() < deadline {
        mtl.provider.poll(mtl);
    }
}
