//! Polls the system provider, which is no link and so has a progress hook of its own.

#![forbid(unsafe_code)]

use std::ffi::c_int;
use std::sync::Arc;

use ferrule_engine::tagged::{System, Tagged};
use ferrule_engine::worker::finish_sending;
use parking_lot::RwLock;

use super::request::Request;
use crate::ompi::shim::shim;
use crate::ompi::{RUNTIME, entry};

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
    finish_sending(&RUNTIME, || tagged.is_idle(), || tagged.poll(), String::new);
}
