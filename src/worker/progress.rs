//! The progress hook, which polls the worker and now and then lets [`attention`] have a look.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};

use ferrule_base::sync::{Published, threaded};
use ferrule_engine::worker::Worker;

use super::attention;
use crate::ompi::entry;
use crate::ompi::shim::shim;

static POLLED: Published<Worker> = Published::null();
/// The polls that are left before one is attended.
static UNATTENDED: AtomicU32 = AtomicU32::new(0);

/// # Safety
/// `worker` lives until [`stop`], which is called when no other thread is inside MPI.
pub unsafe fn start(worker: &Worker) {
    POLLED.set(worker);
    (shim().set_progress)(progress, true);
}

pub fn stop() {
    (shim().set_progress)(progress, false);
    POLLED.set(ptr::null());
}

#[inline(always)]
fn polled<'a>() -> Option<&'a Worker> {
    // SAFETY: the promise of `start`'s caller, and this module keeps the reference for one call.
    unsafe { POLLED.get().as_ref() }
}

pub extern "C" fn progress() -> c_int {
    entry(step)
}

/// The same, for a caller that has passed an [`entry`]. With threads, the helper may have left mail.
#[inline(always)]
pub fn progress_within() -> c_int {
    if threaded() { progress() } else { step() }
}

#[inline(always)]
fn step() -> c_int {
    let Some(worker) = polled() else { return 0 };
    let Some(left) = UNATTENDED.load(Ordering::Relaxed).checked_sub(1) else {
        return attended(worker);
    };
    UNATTENDED.store(left, Ordering::Relaxed);
    poll(worker)
}

#[inline(always)]
fn poll(worker: &Worker) -> c_int {
    let events = worker.progress();
    if events == 0 {
        worker.review_departures();
    }
    events as c_int
}

#[cold]
#[inline(never)]
fn attended(worker: &Worker) -> c_int {
    UNATTENDED.store(attention::polls_to_skip(), Ordering::Relaxed);
    attention::attend(|| poll(worker))
}

/// What this rank waits for, unless another thread is polling.
pub fn state() -> Option<String> {
    polled().and_then(Worker::dump).map(|links| crate::coll::dump() + &links)
}
