//! Persistent requests, which keep the arguments of their operation.

use std::ffi::{c_int, c_void};

use ferrule_engine::tagged::{Failure, Request as _};

use super::buffer::Buffer;
use super::component::services;
use super::receive::Incoming;
use super::request::{self, Body, Kind, Request};
use super::send::{Attempt, Outgoing};
use crate::ompi::messages::{RawComm, RawDatatype};
use crate::ompi::{SUCCESS, entry};

#[repr(C)]
struct Persistent {
    /// First, so that the program's handle points at the whole.
    body: Body,
    operation: Operation,
    on_host: bool,
}

#[derive(Clone, Copy)]
enum Operation {
    Send(Outgoing),
    Receive(Incoming),
}

impl Operation {
    fn objects(self) -> (RawComm, RawDatatype) {
        match self {
            Self::Send(it) => (it.raw, it.buffer.datatype),
            Self::Receive(it) => (it.raw, it.buffer.datatype),
        }
    }

    /// Returns the handle of an inactive request, which holds the communicator and the datatype.
    ///
    /// # Safety
    /// As for the entries.
    unsafe fn into_request(self) -> *mut c_void {
        let persistent = Box::into_raw(Box::<Persistent>::new_uninit()).cast::<Persistent>();
        let (comm, datatype) = self.objects();
        // SAFETY: the caller's promise, and the box stays until `dispose`.
        unsafe {
            (&raw mut (*persistent).operation).write(self);
            (&raw mut (*persistent).on_host).write(super::module::has_straight_lines());
            (services().hold_datatype)(datatype, true);
            let own = request::construct(persistent.cast(), Kind::Persistent);
            own.hold(comm);
            own.make_persistent(start);
            own.raw()
        }
    }
}

/// # Safety
/// `body` is that of a persistent request, which is retired and which nobody uses.
pub unsafe fn dispose(body: *mut Body) {
    // SAFETY: the caller's promise.
    unsafe {
        let persistent = Box::from_raw(body.cast::<Persistent>());
        (services().hold_datatype)(persistent.operation.objects().1, false);
    }
}

pub unsafe extern "C" fn isend_init(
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
    entry(|| unsafe { *handle = Operation::Send(outgoing).into_request() });
    SUCCESS
}

pub unsafe extern "C" fn irecv_init(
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
    entry(|| unsafe { *handle = Operation::Receive(incoming).into_request() });
    SUCCESS
}

/// Open MPI passes requests that have this function as their `req_start`.
pub unsafe extern "C" fn start(count: usize, handles: *mut *mut c_void) -> c_int {
    let mut code = SUCCESS;
    for index in 0..count {
        // SAFETY: see the PML's documentation.
        match entry(|| unsafe { start_one(handles.add(index).read().cast()) }) {
            SUCCESS => {}
            error => code = error,
        }
    }
    code
}

/// # Safety
/// As for the entries, and the request is inactive.
#[inline(always)]
unsafe fn start_one(persistent: *mut Persistent) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let (request, on_host) = (Request::restart(persistent.cast()), (*persistent).on_host);
        match (*persistent).operation {
            Operation::Receive(it) if on_host => it.post::<true>(it.buffer.watch(request)),
            Operation::Receive(it) => it.post::<false>(it.buffer.watch(request)),
            Operation::Send(outgoing) if on_host && outgoing.sent_at_once::<true>() => {
                request.finish_send(Ok(()))
            }
            Operation::Send(outgoing) => return start_send(outgoing, request),
        }
    }
    SUCCESS
}

/// # Safety
/// As for the entries.
#[inline(never)]
unsafe fn start_send(outgoing: Outgoing, request: Request) -> c_int {
    // SAFETY: the caller's promise.
    match unsafe { outgoing.attempt() } {
        Attempt::Over(code) => {
            // `MPI_Startall` ignores the code, so the request fails too.
            request.finish_send(if code == SUCCESS { Ok(()) } else { Err(Failure::NoBuffer) });
            return code;
        }
        // SAFETY: the caller's promise.
        Attempt::Pending(peer, data) => unsafe { outgoing.start_aside(peer, data, request) },
    }
    SUCCESS
}
