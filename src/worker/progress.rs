//! The progress hook, which polls the worker and now and then lets [`attention`] have a look.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};

use ferrule_base::sync::Published;
use ferrule_engine::worker::Worker;
use parking_lot::Mutex;

use super::attention;
use crate::ompi::entry;
use crate::ompi::shim::shim;

static POLLED: Published<Worker> = Published::null();
/// The polls that are left before one is attended.
static UNATTENDED: AtomicU32 = AtomicU32::new(0);

type Hook = extern "C" fn() -> c_int;

static HOOK: Mutex<Option<Hook>> = Mutex::new(None);

/// # Safety
/// `worker` lives until [`stop`], which is called when no other thread is inside MPI.
pub unsafe fn start(worker: &Worker) {
    POLLED.set(worker);
    set_hook(None);
}

pub fn stop() {
    replace_hook(None);
    POLLED.set(ptr::null());
}

/// Has Open MPI call a front end's `own` hook, which takes a [`step`], in place of the usual one.
pub fn set_hook(own: Option<Hook>) {
    extern "C" fn usual() -> c_int {
        entry(|| step(Worker::progress))
    }
    replace_hook(own.or(Some(usual)));
}

fn replace_hook(new: Option<Hook>) {
    let old = std::mem::replace(&mut *HOOK.lock(), new);
    old.into_iter().for_each(|hook| (shim().set_progress)(hook, false));
    new.into_iter().for_each(|hook| (shim().set_progress)(hook, true));
}

#[inline(always)]
fn polled<'a>() -> Option<&'a Worker> {
    // SAFETY: the promise of `start`'s caller, and this module keeps the reference for one call.
    unsafe { POLLED.get().as_ref() }
}

/// Polls the worker by `progress`, within a call of the rank's, and returns the number of events.
#[inline(always)]
pub fn step(progress: impl FnOnce(&Worker) -> usize) -> c_int {
    let Some(worker) = polled() else { return 0 };
    let Some(left) = UNATTENDED.load(Ordering::Relaxed).checked_sub(1) else {
        return attended(worker);
    };
    UNATTENDED.store(left, Ordering::Relaxed);
    reviewed(worker, progress(worker))
}

#[inline(always)]
fn reviewed(worker: &Worker, events: usize) -> c_int {
    if events == 0 {
        worker.review_departures();
    }
    events as c_int
}

#[cold]
#[inline(never)]
fn attended(worker: &Worker) -> c_int {
    UNATTENDED.store(attention::polls_to_skip(), Ordering::Relaxed);
    attention::attend(|| reviewed(worker, worker.progress()))
}

/// What this rank waits for, unless another thread is polling.
pub fn state() -> Option<String> {
    polled().and_then(Worker::dump).map(|links| crate::coll::dump() + &links)
}
