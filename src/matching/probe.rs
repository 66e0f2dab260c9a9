//! Probes, and the messages that matched probes take.

use std::ffi::c_int;

use ferrule_engine::tagged::{Provider, Request, Status};

use super::comm::select;
use super::running;
use crate::ompi::messages::{RawComm, RawMessage, RawStatus, services};

/// Looks, and after a miss makes progress and looks again: nobody else does that for a probe. `poll`
/// returns false if no message can have arrived.
#[inline(always)]
fn look<T>(search: impl Fn() -> Option<T>, poll: impl FnOnce() -> bool) -> Option<T> {
    match search() {
        None if poll() => search(),
        found => found,
    }
}

/// # Safety
/// `status` is writable, or `MPI_STATUS_IGNORE`.
#[inline(always)]
unsafe fn report(found: Option<Status>, status: *mut RawStatus) -> bool {
    if let Some(found) = found.filter(|_| !status.is_null()) {
        // SAFETY: the caller's promise. A probe leaves `MPI_ERROR` as it is.
        unsafe {
            ((*status).source, (*status).tag) = (found.rank, found.tag);
            ((*status).cancelled, (*status).count) = (0, found.length);
        }
    }
    found.is_some()
}

/// # Safety
/// As for [`select`] and [`report`].
#[inline(always)]
pub unsafe fn probe<P: Provider, R: Request>(
    raw: RawComm,
    source: c_int,
    tag: c_int,
    status: *mut RawStatus,
    poll: impl FnOnce() -> bool,
) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        let (selector, _) = select::<P, R>(raw, source, tag);
        report(look(|| running::<P, R>().probe(selector), poll), status)
    }
}

/// Like [`probe`], but takes the message off the list.
///
/// # Safety
/// As for [`probe`], and `message` is writable.
pub unsafe fn claim<P: Provider, R: Request>(
    raw: RawComm,
    source: c_int,
    tag: c_int,
    message: *mut RawMessage,
    status: *mut RawStatus,
    poll: impl FnOnce() -> bool,
) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        let (selector, _) = select::<P, R>(raw, source, tag);
        let found = look(|| running::<P, R>().claim(selector), poll);
        let matched = report(found.as_ref().map(|found| found.0), status);
        *message = found.map_or(services().no_message, |(found, claimed)| {
            let content = Box::into_raw(Box::new(claimed)).cast();
            (services().wrap_message)(raw, found.rank, found.length, content)
        });
        assert!(!(*message).is_null(), "out of memory");
        matched
    }
}

/// Takes what [`claim`] left in `message`. Its communicator goes, unless the receive holds it.
///
/// # Safety
/// `claim` made the message, for the same provider.
pub unsafe fn open<P: Provider>(message: *mut RawMessage) -> P::Claimed {
    // SAFETY: the caller's promise.
    unsafe {
        let content = (services().unwrap_message)(message.replace(services().no_message));
        *Box::from_raw(content.cast())
    }
}
