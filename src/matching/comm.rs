//! Communicators, and the peers in them.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr;

use ferrule_base::Runtime;
use ferrule_engine::tagged::{Comm, Context, Peer, Provider, Request, Selector};
use parking_lot::Mutex;

use super::{is_running, running};
use crate::ompi::handover::by_rank;
use crate::ompi::messages::{CommFacts, RawComm, services, set_owner};
use crate::ompi::{RUNTIME, layout};

/// Where a communicator holds the engine's state: `c_pml_comm`, which cm leaves to its MTL.
#[inline(always)]
fn slot(raw: RawComm) -> *mut *mut Comm {
    raw.wrapping_byte_add(layout::communicator_c_pml_comm).cast()
}

/// Ranks agree on a generation without a word: each has seen every communicator that had this index
/// and these members.
fn context(facts: &CommFacts) -> Context {
    static SEEN: Mutex<BTreeMap<(u32, u64), u32>> = Mutex::new(BTreeMap::new());
    let CommFacts { index, members, .. } = *facts;
    if !facts.shared_index {
        return Context::Extended(facts.extended_id);
    }
    if index == 0 {
        return Context::Index { index, generation: 0 };
    }
    let count = *SEEN.lock().entry((index, members)).and_modify(|it| *it += 1).or_default();
    Context::Index { index, generation: count.wrapping_add(members as u32) }
}

/// # Safety
/// As for [`running`], and `raw` is live.
pub unsafe fn add<P: Provider, R: Request>(raw: RawComm) {
    // SAFETY: the caller's promise, and the offset comes from the headers.
    unsafe {
        let facts = (services().facts)(raw);
        let comm = running::<P, R>().open_comm(context(&facts), facts.rank, facts.peers);
        set_owner(comm.context(), Some(raw));
        *slot(raw) = Box::into_raw(Box::new(comm));
    }
}

/// # Safety
/// As for [`add`], but the protocols may have stopped. Nothing uses `raw` any more.
pub unsafe fn delete<P: Provider, R: Request>(raw: RawComm) {
    // SAFETY: the caller's promise. The slot holds NULL or the box of `add`.
    unsafe {
        let comm = slot(raw).replace(ptr::null_mut());
        let Some(comm) = (!comm.is_null()).then(|| Box::from_raw(comm)) else { return };
        set_owner(comm.context(), None);
        if is_running() {
            running::<P, R>().close_comm(*comm);
        }
    }
}

/// # Safety
/// `raw` has been added, and outlives the result.
#[inline(always)]
pub unsafe fn comm<'a>(raw: RawComm) -> &'a Comm {
    // SAFETY: `add` filled the slot.
    unsafe { &**slot(raw) }
}

/// # Safety
/// As for [`running`] and [`comm`], and `rank` is one of its peers.
#[inline(always)]
pub unsafe fn peer<'a, P: Provider, R: Request>(raw: RawComm, rank: c_int) -> &'a Peer {
    #[cold]
    unsafe fn meet<'a, P: Provider, R: Request>(raw: RawComm, rank: c_int) -> &'a Peer {
        // SAFETY: the promise of `peer`'s caller.
        unsafe {
            let name = by_rank(|| (services().peer)(raw, rank));
            running::<P, R>().meet(comm(raw), rank, RUNTIME.peer(name))
        }
    }
    // SAFETY: the caller's promise.
    unsafe { comm(raw).peer(rank).unwrap_or_else(|| meet::<P, R>(raw, rank)) }
}

/// # Safety
/// As for [`peer`], but `source` may be `MPI_ANY_SOURCE`.
#[inline(always)]
pub unsafe fn select<'a, P: Provider, R: Request>(
    raw: RawComm,
    source: c_int,
    tag: c_int,
) -> (Selector, Option<&'a Peer>) {
    // SAFETY: the caller's promise.
    unsafe {
        let peer = (source != layout::ANY_SOURCE).then(|| peer::<P, R>(raw, source));
        (comm(raw).selector(peer, (tag != layout::ANY_TAG).then_some(tag)), peer)
    }
}
