//! Messages of bytes in host memory, for Ferrule's collectives. They take no call of Open MPI.

use std::ffi::c_int;

use ferrule_base::Span;
use ferrule_engine::tagged::Data;

pub use super::request::Direct;
use super::{Provider, Request, running};
use crate::matching::comm::{comm, peer};
use crate::ompi::messages::RawComm;

/// Starts to send `bytes` to `rank`, or to receive them from it. `None` says that it is over.
///
/// # Safety
/// The PML runs, `raw` has that rank, and it and the bytes last until the message is over.
pub unsafe fn start(
    raw: RawComm,
    rank: c_int,
    tag: c_int,
    bytes: Span,
    sends: bool,
) -> Option<Direct> {
    // SAFETY: the caller's promise.
    let (tagged, comm, peer) =
        unsafe { (running(), comm(raw), peer::<Provider, Request>(raw, rank)) };
    let data = Data::Contiguous(bytes);
    if !sends {
        let selector = comm.selector(Some(peer), Some(tag));
        return Some(Direct::new(|request| tagged.receive(selector, Some(peer), data, request)));
    }
    (!tagged.try_send::<false>(comm, peer, tag, bytes))
        .then(|| Direct::new(|request| tagged.send(comm, peer, tag, data, false, request)))
}
