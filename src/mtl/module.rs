//! The functions that pml/cm calls.
//!
//! Safety, for all of them: Open MPI calls them only between the MTL's start and `finalize`, with
//! live objects, with communicators that it has added, and with valid ranks. It keeps a request,
//! its convertor and its buffer until the request is finished.

use std::ffi::{c_int, c_void};

use ferrule_base::Span;
use ferrule_engine::tagged::{Data, MAX_INDEX, Provider, Request as _, Tagged};

use super::component;
use super::request::{self, Request};
use crate::matching::comm::{self, comm, peer, select};
use crate::matching::{self, probe};
use crate::ompi::messages::{RawComm, RawMessage, RawStatus, services};
use crate::ompi::mtl::{MtlTable, RawConvertor, RawRequest};
use crate::ompi::shim::shim;
use crate::ompi::{Convertor, SUCCESS, Walk, entry, layout};

type Module = *mut MtlTable;
type Procs = *const *const c_void;

/// # Safety
/// As for the module's functions.
#[inline(always)]
unsafe fn running<'a, P: Provider>() -> &'a Tagged<P, Request> {
    // SAFETY: the caller's promise.
    unsafe { matching::running() }
}

/// The table through which Open MPI uses the protocols that run on `P`.
pub fn table<P: Provider>(whole_job: bool) -> MtlTable {
    let whole_job = if whole_job { layout::MTL_REQUIRE_WORLD } else { 0 };
    MtlTable {
        max_contextid: MAX_INDEX as c_int,
        max_tag: c_int::MAX,
        request_size: request::EXTRA_BYTES,
        flags: (layout::MTL_EXTENDED_IDS | whole_job) as u32,
        add_procs: add_procs::<P>,
        del_procs,
        finalize: finalize::<P>,
        send: send::<P>,
        isend: isend::<P>,
        irecv: irecv::<P>,
        iprobe: iprobe::<P>,
        imrecv: imrecv::<P>,
        improbe: improbe::<P>,
        cancel: cancel::<P>,
        add_comm: add_comm::<P>,
        del_comm: del_comm::<P>,
    }
}

unsafe extern "C" fn add_procs<P: Provider>(_: Module, count: usize, procs: Procs) -> c_int {
    // SAFETY: see the module's documentation.
    entry(|| unsafe { matching::add_procs::<P, Request>(procs, count) });
    SUCCESS
}

/// A peer that has left keeps its few bytes, as messages from it may still wait.
extern "C" fn del_procs(_: Module, _: usize, _: Procs) -> c_int {
    SUCCESS
}

unsafe extern "C" fn finalize<P: Provider>(_: Module) -> c_int {
    entry(|| {
        // SAFETY: see the module's documentation.
        matching::finish_sending(unsafe { running::<P>() });
        component::stop();
    });
    SUCCESS
}

unsafe extern "C" fn add_comm<P: Provider>(_: Module, raw: RawComm) -> c_int {
    // SAFETY: see the module's documentation.
    entry(|| unsafe { comm::add::<P, Request>(raw) });
    SUCCESS
}

unsafe extern "C" fn del_comm<P: Provider>(_: Module, raw: RawComm) -> c_int {
    // SAFETY: see the module's documentation.
    entry(|| unsafe { comm::delete::<P, Request>(raw) });
    SUCCESS
}

/// A send as cm describes it.
#[derive(Clone, Copy)]
struct Outgoing {
    raw: RawComm,
    to: c_int,
    tag: c_int,
    convertor: RawConvertor,
    mode: usize,
}

impl Outgoing {
    /// Sends at once, or does nothing and returns false.
    ///
    /// # Safety
    /// As for the module's functions.
    #[inline(always)]
    unsafe fn try_send<P: Provider>(self) -> bool {
        // SAFETY: the caller's promise.
        let (tagged, comm, convertor) =
            unsafe { (running::<P>(), comm(self.raw), Convertor::new(self.convertor)) };
        if self.mode == layout::SEND_STANDARD
            && let Some(peer) = comm.peer(self.to)
        {
            let Some(data) = convertor.outgoing() else {
                std::hint::cold_path();
                return convertor.walker().is_some_and(|walker| {
                    tagged.try_send_packed(comm, peer, self.tag, &mut Walk::Host(walker))
                });
            };
            return tagged.try_send::<true>(comm, peer, self.tag, data)
                || tagged.try_send::<false>(comm, peer, self.tag, data);
        }
        false
    }

    /// Sends a copy if this is a persistent buffered send, and says whether it did. If this start
    /// were still pending at the next, cm would take its bytes for its count.
    ///
    /// # Safety
    /// As for the module's functions.
    unsafe fn send_copy<P: Provider>(self, request: RawRequest) -> bool {
        let Self { raw, to, tag, convertor, mode } = self;
        // SAFETY: the caller's promise.
        unsafe {
            if mode == layout::SEND_BUFFERED
                && let copy =
                    (component::services().rewind_buffered)(raw, convertor, request.cast())
                && !copy.is_null()
            {
                let packed = Span::new(copy.cast(), Convertor::new(convertor).size());
                running::<P>().send_copy(comm(raw), peer::<P, Request>(raw, to), tag, packed);
                return true;
            }
        }
        false
    }

    /// # Safety
    /// As for the module's functions.
    unsafe fn lacks_credit<P: Provider>(self) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            let size = Convertor::new(self.convertor).size();
            running::<P>().lacks_credit(peer::<P, Request>(self.raw, self.to), size)
        }
    }

    /// # Safety
    /// As for the module's functions.
    #[inline(never)]
    unsafe fn start<P: Provider>(self, request: Request) {
        let Self { raw, to, tag, convertor, mode } = self;
        // SAFETY: the caller's promise.
        unsafe {
            let convertor = Convertor::new(convertor);
            let data = convertor
                .outgoing()
                .map_or_else(|| Data::Gaps(convertor.outgoing_walk()), Data::Contiguous);
            let (peer, synchronous) =
                (peer::<P, Request>(raw, to), mode == layout::SEND_SYNCHRONOUS);
            running::<P>().send(comm(raw), peer, tag, data, synchronous, request);
        }
    }
}

unsafe extern "C" fn send<P: Provider>(
    _: Module,
    raw: RawComm,
    to: c_int,
    tag: c_int,
    convertor: RawConvertor,
    mode: c_int,
) -> c_int {
    let outgoing = Outgoing { raw, to, tag, convertor, mode: mode as usize };
    // SAFETY: see the module's documentation.
    entry(|| unsafe {
        if outgoing.try_send::<P>() {
            running::<P>().flush(peer::<P, Request>(raw, to));
            return SUCCESS;
        }
        // A caller that only ever sends would not notice the credit that came back.
        if outgoing.lacks_credit::<P>() {
            (shim().progress)();
        }
        let code = Request::wait_for(|request| outgoing.start::<P>(request));
        running::<P>().flush(peer::<P, Request>(raw, to));
        code
    })
}

unsafe extern "C" fn isend<P: Provider>(
    _: Module,
    raw: RawComm,
    to: c_int,
    tag: c_int,
    convertor: RawConvertor,
    mode: c_int,
    _blocking: bool,
    request: RawRequest,
) -> c_int {
    let outgoing = Outgoing { raw, to, tag, convertor, mode: mode as usize };
    // SAFETY: see the module's documentation.
    entry(|| unsafe {
        if outgoing.try_send::<P>() || outgoing.send_copy::<P>(request) {
            Request::new(request).finish_send(Ok(()));
        } else {
            let lacks_credit = outgoing.lacks_credit::<P>();
            outgoing.start::<P>(Request::new(request));
            if lacks_credit {
                matching::look_for_credit(tag);
            }
        }
    });
    SUCCESS
}

/// # Safety
/// As for the module's functions.
#[inline(always)]
unsafe fn incoming(convertor: RawConvertor) -> Data<Walk> {
    // SAFETY: the caller's promise.
    let convertor = unsafe { Convertor::new(convertor) };
    convertor.whole().map_or_else(|| Data::Gaps(convertor.walk()), Data::Contiguous)
}

unsafe extern "C" fn irecv<P: Provider>(
    _: Module,
    raw: RawComm,
    source: c_int,
    tag: c_int,
    convertor: RawConvertor,
    request: RawRequest,
) -> c_int {
    // SAFETY: see the module's documentation.
    entry(|| unsafe {
        let (selector, peer) = select::<P, Request>(raw, source, tag);
        running::<P>().receive(selector, peer, incoming(convertor), Request::new(request));
    });
    SUCCESS
}

unsafe extern "C" fn iprobe<P: Provider>(
    _: Module,
    raw: RawComm,
    source: c_int,
    tag: c_int,
    flag: *mut c_int,
    status: *mut RawStatus,
) -> c_int {
    // SAFETY: see the module's documentation.
    entry(|| unsafe {
        *flag = probe::probe::<P, Request>(raw, source, tag, status, progress).into()
    });
    SUCCESS
}

unsafe extern "C" fn improbe<P: Provider>(
    _: Module,
    raw: RawComm,
    source: c_int,
    tag: c_int,
    flag: *mut c_int,
    message: *mut RawMessage,
    status: *mut RawStatus,
) -> c_int {
    // SAFETY: see the module's documentation.
    entry(|| unsafe {
        *flag = probe::claim::<P, Request>(raw, source, tag, message, status, progress).into()
    });
    SUCCESS
}

unsafe extern "C" fn imrecv<P: Provider>(
    _: Module,
    convertor: RawConvertor,
    message: *mut RawMessage,
    request: RawRequest,
) -> c_int {
    // SAFETY: see the module's documentation. cm's request holds the communicator.
    entry(|| unsafe {
        let claimed = probe::open::<P>(message);
        running::<P>().receive_claimed(claimed, incoming(convertor), Request::new(request));
    });
    SUCCESS
}

unsafe extern "C" fn cancel<P: Provider>(_: Module, request: RawRequest, _: c_int) -> c_int {
    // SAFETY: see the module's documentation. The program holds the request.
    entry(|| unsafe {
        if (services().is_pending)((*request).ompi_request) {
            running::<P>().cancel(Request::new(request).slot());
        }
    });
    SUCCESS
}

fn progress() -> bool {
    (crate::ompi::shim::shim().progress)();
    true
}
