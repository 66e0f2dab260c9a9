//! How a blocking call waits.

use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ferrule_base::sync::{this_thread, threaded};

use crate::ompi::entry;
use crate::ompi::messages::services;
use crate::ompi::request::OwnRequest;
use crate::ompi::shim::shim;
use crate::worker;

/// One poll in this many is Open MPI's, which serves every other component too. The count runs on
/// from call to call, so that a stream of short waits does not starve those.
const PERIOD: usize = 128;

#[inline(always)]
fn is_open_mpis_turn() -> bool {
    static POLLS: AtomicUsize = AtomicUsize::new(0);
    let polls = POLLS.load(Relaxed).wrapping_add(1);
    POLLS.store(polls, Relaxed);
    polls.is_multiple_of(PERIOD)
}

#[inline(always)]
fn step() -> c_int {
    // SAFETY: the PML waits, and has its hook in place, only while it runs.
    worker::step(
        #[inline(always)]
        |worker| worker.progress_for(unsafe { super::running() }),
    )
}

pub extern "C" fn hook() -> c_int {
    entry(step)
}

/// Polls within a call of the rank's. With threads, the helper may have left mail meanwhile.
#[inline(always)]
fn progress() -> c_int {
    if threaded() { hook() } else { step() }
}

/// One turn of a wait that has no request.
pub fn poll() {
    may_have_moved();
}

/// Polls within a call of the rank's, and returns false if no message can have arrived.
#[inline(always)]
pub fn may_have_moved() -> bool {
    if may_spin() && !is_open_mpis_turn() {
        return progress() > 0;
    }
    (shim().progress)();
    true
}

#[inline(always)]
pub fn until_complete(request: OwnRequest) {
    if !may_spin() {
        return request.wait();
    }
    while !request.is_complete() {
        if !is_open_mpis_turn() {
            progress();
        } else if threaded() {
            return request.wait();
        } else {
            (shim().progress)();
        }
    }
}

/// Spinning holds up whoever shares the core: another rank, or a thread that waits too.
#[inline(always)]
fn may_spin() -> bool {
    static LAST_THREAD: AtomicUsize = AtomicUsize::new(0);
    let is_alone = || {
        let me = this_thread();
        LAST_THREAD.load(Relaxed) == me || {
            LAST_THREAD.store(me, Relaxed);
            false
        }
    };
    // SAFETY: the flag is a static of Open MPI's, which is set when MPI starts.
    unsafe { !*services().yields && (!threaded() || is_alone()) }
}
