//! The entries that send. Each is a straight line for a short message, and a general form.

use std::ffi::{c_int, c_void};
use std::ptr;

use ferrule_base::Span;
use ferrule_base::sync::threaded;
use ferrule_engine::tagged::{Data, Peer, Request as _, Walk as _};

use ferrule_link::LONGEST_IN_LINE;

use super::buffer::{Buffer, Walk};
use super::{Provider, Request, component, running};
use crate::matching::comm::{comm, peer};
use crate::ompi::messages::{RawComm, RawDatatype, services};
use crate::ompi::shim::shim;
use crate::ompi::{SUCCESS, entry, layout};
use crate::report::tally;
use crate::worker::helper::LONG;

/// The arguments of a send. Safety, for all methods: as for the entries.
#[derive(Clone, Copy)]
pub struct Outgoing {
    pub buffer: Buffer,
    pub to: c_int,
    pub tag: c_int,
    pub mode: c_int,
    pub raw: RawComm,
}

/// How far a send got without a request.
pub enum Attempt<'a> {
    /// With this error code.
    Over(c_int),
    Pending(&'a Peer, Data<Walk>),
}

impl Outgoing {
    #[inline(always)]
    fn is_synchronous(self) -> bool {
        self.mode as usize == layout::SEND_SYNCHRONOUS
    }

    /// Sends contiguous host memory at once, or does nothing and returns false. With `IN_LINE` it
    /// takes only what needs no call.
    #[inline(always)]
    pub unsafe fn sent_at_once<const IN_LINE: bool>(self) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(data) = self.buffer.contiguous()
                && (!IN_LINE || data.len() <= LONGEST_IN_LINE)
                && !self.is_synchronous()
                && let Some(peer) = comm(self.raw).peer(self.to)
            {
                return running().try_send::<IN_LINE>(comm(self.raw), peer, self.tag, data);
            }
        }
        std::hint::cold_path();
        false
    }

    /// Ends the send if it need not wait for anything.
    #[inline(always)]
    pub unsafe fn attempt<'a>(self) -> Attempt<'a> {
        // SAFETY: the caller's promise.
        let (tagged, comm, peer, mut data) = unsafe {
            let peer = peer::<Provider, Request>(self.raw, self.to);
            (running(), comm(self.raw), peer, self.buffer.data())
        };
        tally::message(self.tag, data.size());
        let sent = match &mut data {
            _ if self.is_synchronous() => false,
            Data::Contiguous(span) => tagged.try_send::<false>(comm, peer, self.tag, *span),
            Data::Gaps(walk @ Walk::Host(_)) => tagged.try_send_packed(comm, peer, self.tag, walk),
            Data::Gaps(_) => false,
        };
        if sent {
            return Attempt::Over(SUCCESS);
        }
        if let Data::Gaps(Walk::Host(walker)) = &mut data {
            walker.seek(0);
        }
        match self.mode as usize {
            // SAFETY: the caller's promise.
            layout::SEND_BUFFERED => Attempt::Over(unsafe { self.send_buffered(peer, data) }),
            _ => Attempt::Pending(peer, data),
        }
    }

    /// Sends a copy, which takes up part of the attached buffer until it has left.
    #[cold]
    unsafe fn send_buffered(self, peer: &Peer, data: Data<Walk>) -> c_int {
        // SAFETY: the caller's promise.
        let space = unsafe { (component::services().take_buffered)(self.raw, data.size().max(1)) };
        if space.is_null() {
            return layout::ERR_BUFFER as c_int;
        }
        // SAFETY: the space is this long, and its request keeps it until the send is over.
        let copy = unsafe { Span::new(space, data.size()) };
        match data {
            // SAFETY: the caller's promise, and nobody else has the copy.
            Data::Contiguous(span) => unsafe { copy.write(span.bytes()) },
            Data::Gaps(mut walk) => assert_eq!(walk.pack(copy), copy.len()),
        }
        // SAFETY: the caller's promise.
        unsafe {
            self.start_aside(peer, Data::Contiguous(copy), Request::buffered(self.raw, space))
        };
        SUCCESS
    }

    /// [`start`](Self::start), for a call that does not wait.
    #[inline(always)]
    pub unsafe fn start_aside(self, peer: &Peer, data: Data<Walk>, request: Request) {
        let request = if data.size() >= LONG { request.watched() } else { request };
        // SAFETY: the caller's promise.
        unsafe {
            let lacks_credit = running().lacks_credit(peer, data.size());
            self.start(peer, data, request);
            if lacks_credit {
                crate::matching::look_for_credit(self.tag);
            }
        }
    }

    #[inline(always)]
    pub unsafe fn start(self, peer: &Peer, data: Data<Walk>, request: Request) {
        // SAFETY: the caller's promise.
        let (tagged, comm) = unsafe { (running(), comm(self.raw)) };
        tagged.send(comm, peer, self.tag, data, self.is_synchronous(), request);
    }
}

pub unsafe extern "C" fn send(
    start: *mut u8,
    count: usize,
    datatype: RawDatatype,
    to: c_int,
    tag: c_int,
    mode: c_int,
    raw: RawComm,
) -> c_int {
    let outgoing = Outgoing { buffer: Buffer { start, count, datatype }, to, tag, mode, raw };
    // SAFETY: see the PML's documentation.
    unsafe {
        if entry(|| outgoing.sent_at_once::<true>()) {
            return SUCCESS;
        }
        any_send(start, count, datatype, to, tag, mode, raw)
    }
}

#[inline(never)]
pub unsafe extern "C" fn any_send(
    start: *mut u8,
    count: usize,
    datatype: RawDatatype,
    to: c_int,
    tag: c_int,
    mode: c_int,
    raw: RawComm,
) -> c_int {
    let outgoing = Outgoing { buffer: Buffer { start, count, datatype }, to, tag, mode, raw };
    // SAFETY: see the PML's documentation.
    entry(|| unsafe {
        let code = match outgoing.attempt() {
            Attempt::Over(code) => code,
            Attempt::Pending(peer, data) => {
                // A caller that only ever sends would not notice the credit that came back.
                if running().lacks_credit(peer, data.size()) {
                    (shim().progress)();
                }
                Request::blocking(ptr::null_mut(), |request| outgoing.start(peer, data, request))
            }
        };
        running().flush(peer::<Provider, Request>(raw, to));
        code
    })
}

/// Whether Open MPI's one finished request can stand for a send that is over. Collectives, whose
/// tags are negative, write callbacks into their requests, which threads must not share.
#[inline(always)]
fn shares_request(tag: c_int) -> bool {
    tag >= 0 || !threaded()
}

/// Each of its forms hands what it cannot do to the next.
#[inline(never)]
pub unsafe extern "C" fn isend<const IN_LINE: bool>(
    start: *mut u8,
    count: usize,
    datatype: RawDatatype,
    to: c_int,
    tag: c_int,
    mode: c_int,
    raw: RawComm,
    handle: *mut *mut c_void,
) -> c_int {
    let outgoing = Outgoing { buffer: Buffer { start, count, datatype }, to, tag, mode, raw };
    // SAFETY: see the PML's documentation.
    unsafe {
        if shares_request(tag) && entry(|| outgoing.sent_at_once::<IN_LINE>()) {
            *handle = services().finished;
            return SUCCESS;
        }
        let next = if IN_LINE { isend::<false> } else { any_isend };
        next(start, count, datatype, to, tag, mode, raw, handle)
    }
}

#[inline(never)]
pub unsafe extern "C" fn any_isend(
    start: *mut u8,
    count: usize,
    datatype: RawDatatype,
    to: c_int,
    tag: c_int,
    mode: c_int,
    raw: RawComm,
    handle: *mut *mut c_void,
) -> c_int {
    let outgoing = Outgoing { buffer: Buffer { start, count, datatype }, to, tag, mode, raw };
    // SAFETY: see the PML's documentation.
    entry(|| unsafe {
        match outgoing.attempt() {
            Attempt::Over(SUCCESS) if shares_request(tag) => *handle = services().finished,
            Attempt::Over(SUCCESS) => Request::pooled(raw, handle).finish_send(Ok(())),
            Attempt::Over(code) => return code,
            Attempt::Pending(peer, data) => {
                outgoing.start_aside(peer, data, Request::pooled(raw, handle))
            }
        }
        SUCCESS
    })
}
