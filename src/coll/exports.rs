//! The functions that the coll shim calls. All else is reached through its modules' entries.

use std::ffi::{CStr, c_char, c_int, c_void};

use super::component::{self, Circumstances};
use super::{Comm, module};
use crate::ompi::coll::{COLL_ENTRIES, CollEntry, CollShim};
use crate::ompi::entry;

/// Starts coll/ferrule if it is wanted, and returns its priority, or else 0. An `obstacle` says
/// why it cannot run, in words that follow "Open MPI".
///
/// # Safety
/// `ferrule_attach` succeeded, `services` stays valid for the life of the process, and `obstacle`
/// is NULL or a C string. No other thread is starting MPI.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_coll_init(
    services: *const CollShim,
    is_on_by_default: bool,
    obstacle: *const c_char,
    threads: bool,
    verbose: bool,
) -> c_int {
    // SAFETY: the caller's promise.
    entry(|| unsafe {
        let obstacle = obstacle.as_ref().and_then(|text| CStr::from_ptr(text).to_str().ok());
        let job = Circumstances { is_on_by_default, obstacle, threads, verbose };
        component::start(&*services, &job)
    })
}

/// Ends coll/ferrule.
#[unsafe(no_mangle)]
pub extern "C" fn ferrule_coll_finalize() {
    entry(component::stop);
}

/// Returns the state of a new module for `comm`, and stores its `count` entries in `functions`.
///
/// # Safety
/// `comm` is an intra-communicator of `size` ranks. It and the `count` entries at `below` stay
/// valid until `ferrule_coll_disable`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_coll_enable(
    comm: *mut c_void,
    rank: usize,
    size: usize,
    count: usize,
    below: *const CollEntry,
    functions: *mut *const c_void,
) -> *mut c_void {
    // SAFETY: the caller's promise, and the count is checked.
    entry(|| unsafe {
        assert_eq!(count, COLL_ENTRIES);
        functions.cast::<[_; COLL_ENTRIES]>().write(module::functions());
        let module = module::Module::new(Comm { raw: comm, rank, size }, below.cast());
        Box::into_raw(Box::new(module)).cast()
    })
}

/// Frees a module's state, without a word to other ranks.
///
/// # Safety
/// `state` is from `ferrule_coll_enable`, and is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_coll_disable(state: *mut c_void) {
    // SAFETY: the caller's promise.
    entry(|| drop(unsafe { Box::from_raw(state.cast::<module::Module>()) }));
}
