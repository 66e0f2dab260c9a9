//! Finds the MTL's state from the handles that Open MPI passes.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use ferrule_base::Runtime;

use super::request::Request;
use super::{Comm, Mtl, Peer, component};
use crate::ompi::mtl::RawComm;
use crate::ompi::{RUNTIME, layout};
use crate::portals::{Events, Provider, Selector};

/// The `Mtl<P>` whose entries are in use.
static RUNNING: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());

pub fn run<P: Provider>(mtl: &'static Mtl<P>) {
    RUNNING.store(ptr::from_ref(mtl).cast_mut().cast(), Ordering::Relaxed);
}

#[inline(always)]
pub fn running<P: Provider>() -> &'static Mtl<P> {
    // SAFETY: only the entries made for `P` ask, and `run` stored an MTL of that type.
    unsafe { &*RUNNING.load(Ordering::Relaxed).cast() }
}

/// Where a communicator holds the MTL's state: `c_pml_comm`, which cm leaves to its MTL.
#[inline(always)]
pub fn slot(raw: RawComm) -> *mut *mut Comm {
    raw.wrapping_byte_add(layout::communicator_c_pml_comm).cast()
}

/// # Safety
/// `raw` has been added, and outlives the result.
#[inline(always)]
pub unsafe fn comm<'a>(raw: RawComm) -> &'a Comm {
    // SAFETY: `add_comm` filled the slot.
    unsafe { &**slot(raw) }
}

/// # Safety
/// As for [`comm`], and `rank` is one of its peers.
#[inline(always)]
pub unsafe fn peer<'a, P: Provider>(raw: RawComm, rank: c_int) -> &'a Peer {
    #[cold]
    unsafe fn meet<'a, P: Provider>(raw: RawComm, rank: c_int) -> &'a Peer {
        let mtl = running::<P>();
        // SAFETY: the promise of `peer`'s caller.
        let (comm, name) = unsafe { (comm(raw), (component::services().peer)(raw, rank)) };
        let peer = mtl.resolve(RUNTIME.peer(name)).unwrap_or_else(|cause| mtl.broken(&cause));
        comm.remember(rank, peer);
        peer
    }
    // SAFETY: the caller's promise.
    unsafe { comm(raw).peer(rank).unwrap_or_else(|| meet::<P>(raw, rank)) }
}

/// # Safety
/// As for [`peer`], but `source` may be `MPI_ANY_SOURCE`.
#[inline(always)]
pub unsafe fn select<'a, P: Provider>(
    raw: RawComm,
    source: c_int,
    tag: c_int,
) -> (Selector, Option<&'a Peer>) {
    // SAFETY: the caller's promise.
    unsafe {
        let peer = (source != layout::ANY_SOURCE).then(|| peer::<P>(raw, source));
        (comm(raw).selector(peer, (tag != layout::ANY_TAG).then_some(tag)), peer)
    }
}

/// Cancels a request if it is a receive that has not matched.
///
/// # Safety
/// The caller holds the request, so that it stays in place even if another thread finishes it now.
pub unsafe fn cancel<P: Provider>(request: Request) {
    // SAFETY: the caller's promise.
    if unsafe { (component::services().is_pending)(request.ompi_request()) } {
        running::<P>().cancel(request);
    }
}
