//! Polls the system provider, which is no link and so has a progress hook of its own.

#![forbid(unsafe_code)]

use std::ffi::c_int;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrule_engine::tagged::{System, Tagged};
use parking_lot::RwLock;

use super::request::Request;
use crate::ompi::entry;
use crate::ompi::shim::shim;

/// Peers may vanish at any time after the last fence, so the wait for them is bounded.
const DRAIN_LIMIT: Duration = Duration::from_secs(2);

static RUNNING: RwLock<Option<Arc<Tagged<System, Request>>>> = RwLock::new(None);

extern "C" fn progress() -> c_int {
    entry(|| {
        let running = RUNNING.read().clone();
        running.map_or(0, |tagged| tagged.poll() as c_int)
    })
}

pub fn start(tagged: Arc<Tagged<System, Request>>) {
    *RUNNING.write() = Some(tagged);
    (shim().set_progress)(progress, true);
}

pub fn stop() {
    let Some(tagged) = RUNNING.write().take() else { return };
    (shim().set_progress)(progress, false);
    let deadline = Instant::now() + DRAIN_LIMIT;
    while !tagged.is_idle() && Instant::now() < deadline {
        tagged.poll();
    }
}
