//! The entries that receive.

use std::ffi::{c_int, c_void};

use ferrule_engine::tagged::Data;

use super::buffer::Buffer;
use super::{Provider, Request, running};
use crate::matching::comm::{comm, select};
use crate::matching::probe;
use crate::ompi::messages::{RawComm, RawDatatype, RawMessage, RawStatus, field};
use crate::ompi::{SUCCESS, entry, layout};
use crate::worker::helper::LONG;

/// The arguments of a receive. Safety, for all methods: as for the entries.
#[derive(Clone, Copy)]
pub struct Incoming {
    pub buffer: Buffer,
    pub from: c_int,
    pub tag: c_int,
    pub raw: RawComm,
}

impl Incoming {
    /// Posts it. If the buffer is known to be `ON_HOST`, contiguous data takes no call.
    #[inline(always)]
    pub unsafe fn post<const ON_HOST: bool>(self, request: Request) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.buffer.contiguous().filter(|_| ON_HOST) {
                Some(span) => {
                    let (selector, peer) =
                        select::<Provider, Request>(self.raw, self.from, self.tag);
                    running().receive(selector, peer, Data::Contiguous(span), request);
                }
                None => self.post_any(request),
            }
        }
    }

    #[inline(never)]
    unsafe fn post_any(self, request: Request) {
        // SAFETY: the caller's promise.
        unsafe {
            let (selector, peer) = select::<Provider, Request>(self.raw, self.from, self.tag);
            running().receive(selector, peer, self.buffer.data(), request);
        }
    }
}

/// The straight line, for a source that has been met and an exact tag.
pub unsafe extern "C" fn irecv(
    start: *mut u8,
    count: usize,
    datatype: RawDatatype,
    from: c_int,
    tag: c_int,
    raw: RawComm,
    handle: *mut *mut c_void,
) -> c_int {
    // SAFETY: see the PML's documentation.
    entry(|| unsafe {
        let comm = comm(raw);
        if tag != layout::ANY_TAG
            && let Some(peer) = comm.peer(from)
            && let Some(span) = (Buffer { start, count, datatype }).contiguous()
            && span.len() < LONG
            && let Some(request) = Request::pooled_in_line(raw, handle)
        {
            let selector = comm.selector(Some(peer), Some(tag));
            running().receive(selector, Some(peer), Data::Contiguous(span), request);
            return SUCCESS;
        }
        any_irecv(start, count, datatype, from, tag, raw, handle)
    })
}

#[inline(never)]
pub unsafe extern "C" fn any_irecv(
    start: *mut u8,
    count: usize,
    datatype: RawDatatype,
    from: c_int,
    tag: c_int,
    raw: RawComm,
    handle: *mut *mut c_void,
) -> c_int {
    let incoming = Incoming { buffer: Buffer { start, count, datatype }, from, tag, raw };
    // SAFETY: see the PML's documentation.
    entry(|| unsafe { incoming.post_any(incoming.buffer.watch(Request::pooled(raw, handle))) });
    SUCCESS
}

pub unsafe extern "C" fn recv<const ON_HOST: bool>(
    start: *mut u8,
    count: usize,
    datatype: RawDatatype,
    from: c_int,
    tag: c_int,
    raw: RawComm,
    status: *mut RawStatus,
) -> c_int {
    let incoming = Incoming { buffer: Buffer { start, count, datatype }, from, tag, raw };
    // SAFETY: see the PML's documentation.
    entry(|| unsafe { Request::blocking(status, |request| incoming.post::<ON_HOST>(request)) })
}

pub unsafe extern "C" fn imrecv(
    start: *mut u8,
    count: usize,
    datatype: RawDatatype,
    message: *mut RawMessage,
    handle: *mut *mut c_void,
) -> c_int {
    // SAFETY: see the PML's documentation. The request takes over the message's communicator.
    entry(|| unsafe {
        let request = Request::pooled(*field(*message, layout::message_comm), handle);
        let buffer = Buffer { start, count, datatype };
        let claimed = probe::open::<Provider>(message);
        running().receive_claimed(claimed, buffer.data(), buffer.watch(request));
    });
    SUCCESS
}

pub unsafe extern "C" fn mrecv(
    start: *mut u8,
    count: usize,
    datatype: RawDatatype,
    message: *mut RawMessage,
    status: *mut RawStatus,
) -> c_int {
    // SAFETY: see the PML's documentation.
    entry(|| unsafe {
        let data = Buffer { start, count, datatype }.data();
        let claimed = probe::open::<Provider>(message);
        Request::blocking(status, |request| running().receive_claimed(claimed, data, request))
    })
}
