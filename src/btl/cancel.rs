//! Keeps `MPI_Cancel` apart from another thread's delivery of a message.
//!
//! pml/ob1 marks a receive as matched only after it has released its matching lock. A cancel in
//! between succeeds, takes the receive off a list that it has already left, and the message is lost.

use std::ffi::{c_int, c_void};

use ferrule_base::sync::threaded;
use parking_lot::ReentrantMutex;

use crate::ompi::shim::{Cancel, shim};

/// Reentrant, because a delivery may poll again, and under ULFM may cancel.
static TURN: ReentrantMutex<()> = ReentrantMutex::new(());

/// For when the PML first adds procs: it has made its requests, and uses none yet.
pub(super) fn start_guarding() {
    unsafe extern "C" fn guard(cancel: Cancel, request: *mut c_void, complete: c_int) -> c_int {
        // SAFETY: the shim passes ob1's function with the arguments that were meant for it.
        in_turn(|| unsafe { cancel(request, complete) })
    }
    (shim().guard_cancels)(guard);
}

/// Runs a delivery or a cancel.
#[inline(always)]
pub(super) fn in_turn<T>(work: impl FnOnce() -> T) -> T {
    if threaded() { locked(work) } else { work() }
}

#[cold]
#[inline(never)]
fn locked<T>(work: impl FnOnce() -> T) -> T {
    let _turn = TURN.lock();
    work()
}
