//! The functions that pml/cm calls.
//!
//! Safety, for all of them: Open MPI calls them only between the MTL's start and `finalize`, with
//! live objects, with communicators that it has added, and with valid ranks. It keeps a request,
//! its convertor and its buffer until the request is finished.

use std::ffi::{c_int, c_void};
use std::ptr;

use super::handles::{self, comm, peer, running, select, slot};
use super::request::{self, Blocked, Request, Status};
use super::send::Waiter;
use super::{Mtl, component, wire};
use crate::ompi::mtl::{MtlTable, RawComm, RawConvertor, RawMessage, RawRequest, RawStatus};
use crate::ompi::shim::shim;
use crate::ompi::{Convertor, RUNTIME, SUCCESS, entry, layout};
use crate::portals::{Events, Provider, Selector};

type Module = *mut MtlTable;
type Procs = *const *const c_void;

/// The table through which Open MPI uses `mtl`. A process uses one at a time.
pub fn table<P: Provider>(mtl: &'static Mtl<P>, whole_job: bool) -> MtlTable {
    handles::run(mtl);
    let whole_job = if whole_job { layout::MTL_REQUIRE_WORLD } else { 0 };
    MtlTable {
        max_contextid: wire::MAX_CONTEXT as c_int,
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
    entry(|| {
        let mtl = running::<P>();
        // SAFETY: Open MPI passes `count` live procs.
        let peers = (0..count).map(|index| unsafe { RUNTIME.peer_of(*procs.add(index)) });
        crate::node::start();
        mtl.provider().introduce(&peers.collect::<Vec<_>>()).unwrap_or_else(|why| mtl.broken(&why));
        SUCCESS
    })
}

/// A peer that has left keeps its few bytes, as messages from it may still wait.
extern "C" fn del_procs(_: Module, _: usize, _: Procs) -> c_int {
    SUCCESS
}

extern "C" fn finalize<P: Provider>(_: Module) -> c_int {
    entry(|| {
        // A session ends with no fence, so a buffered message may not have been fetched yet.
        while running::<P>().owes_data() {
            (shim().progress)();
        }
        component::stop();
    });
    SUCCESS
}

unsafe extern "C" fn add_comm<P: Provider>(_: Module, raw: RawComm) -> c_int {
    entry(|| {
        // SAFETY: the communicator is live.
        let facts = unsafe { (component::services().facts)(raw) };
        let comm = Box::new(running::<P>().open_comm(&facts));
        // SAFETY: the offset comes from the headers.
        unsafe { *slot(raw) = Box::into_raw(comm) };
        SUCCESS
    })
}

unsafe extern "C" fn del_comm<P: Provider>(_: Module, raw: RawComm) -> c_int {
    entry(|| {
        // SAFETY: the slot holds NULL or the box of `add_comm`, which nothing else uses any more.
        let comm = unsafe {
            let comm = slot(raw).replace(ptr::null_mut());
            (!comm.is_null()).then(|| Box::from_raw(comm))
        };
        if let Some(comm) = comm.filter(|_| component::is_running()) {
            running::<P>().close_comm(&comm);
        }
        SUCCESS
    })
}

/// The straight line of a short send: it sends at once, or does nothing and returns false.
///
/// # Safety
/// As for the module's functions.
#[inline(always)]
unsafe fn sent_at_once<P: Provider, const IN_LINE: bool>(
    raw: RawComm,
    to: c_int,
    tag: c_int,
    convertor: RawConvertor,
    mode: c_int,
) -> bool {
    // SAFETY: the caller's promise.
    let (comm, convertor) = unsafe { (comm(raw), Convertor::new(convertor)) };
    if mode as usize == layout::SEND_STANDARD
        && let Some(peer) = comm.peer(to)
        && let Some(data) = convertor.outgoing()
    {
        return running::<P>().send_by::<IN_LINE>(peer, comm.envelope(peer, tag, data.len()), data);
    }
    false
}

/// # Safety
/// As for the module's functions.
#[inline(never)]
unsafe fn start_send<P: Provider>(
    raw: RawComm,
    to: c_int,
    tag: c_int,
    convertor: RawConvertor,
    mode: c_int,
    waiter: Waiter,
) {
    let mtl = running::<P>();
    // SAFETY: the caller's promise.
    let (comm, peer, data) = unsafe { (comm(raw), peer::<P>(raw, to), Convertor::new(convertor)) };
    if data.size() > wire::MAX_LENGTH {
        mtl.broken(&format!(
            "a message has {} bytes; split it into parts below 1 TiB",
            data.size()
        ));
    }
    // A caller that only ever sends would not notice the credit that came back.
    if matches!(waiter, Waiter::Caller(_)) && mtl.lacks_credit(peer, data.size()) {
        (shim().progress)();
    }
    let envelope = comm.envelope(peer, tag, data.size());
    if let (layout::SEND_BUFFERED, &Waiter::Request(request)) = (mode as usize, &waiter)
        && let Some(packed) = data.outgoing()
        // SAFETY: the caller's promise.
        && unsafe { (component::services().rewind_buffered)(raw, convertor, request.raw().cast()) }
    {
        // If this start were still pending at the next, cm would take its bytes for its count.
        mtl.send_copy(peer, envelope, packed);
        return request.finish_send(Ok(()));
    }
    mtl.send(peer, envelope, data, mode as usize == layout::SEND_SYNCHRONOUS, waiter);
}

unsafe extern "C" fn send<P: Provider>(
    module: Module,
    raw: RawComm,
    to: c_int,
    tag: c_int,
    convertor: RawConvertor,
    mode: c_int,
) -> c_int {
    // SAFETY: see the module's documentation.
    unsafe {
        if entry(|| sent_at_once::<P, true>(raw, to, tag, convertor, mode)) {
            return SUCCESS;
        }
        any_send::<P>(module, raw, to, tag, convertor, mode)
    }
}

#[inline(never)]
unsafe extern "C" fn any_send<P: Provider>(
    _: Module,
    raw: RawComm,
    to: c_int,
    tag: c_int,
    convertor: RawConvertor,
    mode: c_int,
) -> c_int {
    // SAFETY: see the module's documentation.
    entry(|| unsafe {
        if sent_at_once::<P, false>(raw, to, tag, convertor, mode) {
            return SUCCESS;
        }
        Blocked::wait(move |caller| {
            start_send::<P>(raw, to, tag, convertor, mode, Waiter::Caller(caller));
        })
    })
}

unsafe extern "C" fn isend<P: Provider>(
    module: Module,
    raw: RawComm,
    to: c_int,
    tag: c_int,
    convertor: RawConvertor,
    mode: c_int,
    blocking: bool,
    request: RawRequest,
) -> c_int {
    // SAFETY: see the module's documentation.
    entry(|| unsafe {
        if sent_at_once::<P, true>(raw, to, tag, convertor, mode) {
            Request::new(request).finish_send(Ok(()));
            return SUCCESS;
        }
        any_isend::<P>(module, raw, to, tag, convertor, mode, blocking, request)
    })
}

#[inline(never)]
unsafe extern "C" fn any_isend<P: Provider>(
    _: Module,
    raw: RawComm,
    to: c_int,
    tag: c_int,
    convertor: RawConvertor,
    mode: c_int,
    _blocking: bool,
    request: RawRequest,
) -> c_int {
    // SAFETY: see the module's documentation.
    entry(|| unsafe {
        let request = Request::new(request);
        if sent_at_once::<P, false>(raw, to, tag, convertor, mode) {
            request.finish_send(Ok(()));
        } else {
            request.set_selector(Selector::NOTHING);
            start_send::<P>(raw, to, tag, convertor, mode, Waiter::Request(request));
        }
        SUCCESS
    })
}

unsafe extern "C" fn irecv<P: Provider>(
    module: Module,
    raw: RawComm,
    source: c_int,
    tag: c_int,
    convertor: RawConvertor,
    request: RawRequest,
) -> c_int {
    // SAFETY: see the module's documentation.
    let posted = entry(|| unsafe {
        if tag != layout::ANY_TAG
            && let Some(peer) = comm(raw).peer(source)
            && let Some(buffer) = Convertor::new(convertor).whole()
        {
            let selector = comm(raw).selector(Some(peer), Some(tag));
            return running::<P>().receive_now(selector, Some(peer), buffer, Request::new(request));
        }
        false
    });
    if posted {
        return SUCCESS;
    }
    // SAFETY: the same promises.
    unsafe { any_irecv::<P>(module, raw, source, tag, convertor, request) }
}

#[inline(never)]
unsafe extern "C" fn any_irecv<P: Provider>(
    _: Module,
    raw: RawComm,
    source: c_int,
    tag: c_int,
    convertor: RawConvertor,
    request: RawRequest,
) -> c_int {
    // SAFETY: see the module's documentation.
    entry(|| unsafe {
        let (selector, peer) = select::<P>(raw, source, tag);
        running::<P>().receive(selector, peer, Convertor::new(convertor), Request::new(request));
        SUCCESS
    })
}

/// Looks, and after a miss makes progress and looks again: nobody else does that for a probe.
fn look<T>(search: impl Fn() -> Option<T>) -> Option<T> {
    search().or_else(|| {
        (shim().progress)();
        search()
    })
}

/// # Safety
/// `flag` is writable, and so is `status` unless it is `MPI_STATUS_IGNORE`.
unsafe fn report(found: Option<Status>, flag: *mut c_int, status: *mut RawStatus) {
    // SAFETY: the caller's promise. A probe leaves `MPI_ERROR` as it is.
    unsafe {
        *flag = found.is_some().into();
        if let Some(found) = found.filter(|_| !status.is_null()) {
            ((*status).source, (*status).tag) = (found.rank, found.tag);
            ((*status).cancelled, (*status).count) = (0, found.length);
        }
    }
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
        let (selector, _) = select::<P>(raw, source, tag);
        report(look(|| running::<P>().probe(selector)), flag, status);
        SUCCESS
    })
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
        let (selector, _) = select::<P>(raw, source, tag);
        let found = look(|| running::<P>().claim(selector));
        report(found.as_ref().map(|found| found.0), flag, status);
        let services = component::services();
        *message = found.map_or(services.no_message, |(found, claimed)| {
            let content = Box::into_raw(Box::new(claimed)).cast();
            (services.wrap_message)(raw, found.rank, found.length, content)
        });
        assert!(!(*message).is_null(), "out of memory");
        SUCCESS
    })
}

unsafe extern "C" fn imrecv<P: Provider>(
    _: Module,
    convertor: RawConvertor,
    message: *mut RawMessage,
    request: RawRequest,
) -> c_int {
    // SAFETY: see the module's documentation. The message holds the box that `improbe` made.
    entry(|| unsafe {
        let services = component::services();
        let content = (services.unwrap_message)(message.replace(services.no_message));
        let claimed = *Box::from_raw(content.cast::<P::Claimed>());
        running::<P>().receive_claimed(claimed, Convertor::new(convertor), Request::new(request));
        SUCCESS
    })
}

unsafe extern "C" fn cancel<P: Provider>(_: Module, request: RawRequest, _: c_int) -> c_int {
    // SAFETY: see the module's documentation.
    entry(|| unsafe {
        handles::cancel::<P>(Request::new(request));
        SUCCESS
    })
}
