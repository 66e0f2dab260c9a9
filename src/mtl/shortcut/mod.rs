//! Sends and receives of contiguous data and of vectors, taken straight from the MPI call.
//!
//! pml/cm prepares a convertor and a request for each operation, which costs more than a short
//! message does. So four of its entries in Open MPI's table are replaced, as wrapping PMLs do it.
//! What they cannot finish or post at once goes on to cm, and comes back through the MTL's module.
//!
//! Safety, for all entries: Open MPI calls them with the checked arguments of an MPI call, between
//! [`open`] and [`close`], and the program keeps the buffer until the operation is over.

mod pool;

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use ferrule_base::sync::{this_thread, threaded};
use ferrule_base::{Runtime, Span};
use parking_lot::Mutex;

use super::component;
use super::handles::{comm, running, select};
use super::request::{Request, Storage};
use crate::node;
use crate::ompi::mtl::{RawComm, RawRequest, RequestHead};
use crate::ompi::pml::{OwnRequest, PmlEntries, PmlShim, RawDatatype, RequestRoom, contiguous};
use crate::ompi::{RUNTIME, SUCCESS, Vector, entry, layout};
use crate::portals::Provider;

/// How often a blocking receive polls Ferrule's links alone before it waits in Open MPI's way,
/// which serves every other component too.
const POLLS: usize = 256;

/// The entries of the running MTL, until they are in Open MPI's table.
static OFFERED: Mutex<Option<PmlEntries>> = Mutex::new(None);
/// cm's entries, while ours stand in for them.
static CM: AtomicPtr<PmlEntries> = AtomicPtr::new(ptr::null_mut());
static SHIM: AtomicPtr<PmlShim> = AtomicPtr::new(ptr::null_mut());

pub fn offer<P: Provider>() {
    let ours = PmlEntries {
        send: send::<P, true>,
        isend: isend::<P, true>,
        recv: recv::<P>,
        irecv: irecv::<P>,
    };
    *OFFERED.lock() = Some(ours);
}

/// Puts the offered entries in Open MPI's table, once cm has filled that.
pub fn open() {
    let Some(ours) = OFFERED.lock().take() else { return };
    SHIM.store(component::services().pml.cast_mut(), Relaxed);
    let cm = (shim().cm_entries)();
    if cm.is_null() {
        return RUNTIME
            .trace("portals4 leaves all calls to the PML, which may convert or watch them");
    }
    RUNTIME.trace("portals4 takes contiguous messages ahead of pml/cm");
    CM.store(cm.cast_mut(), Relaxed);
    // SAFETY: the entries have the signatures of the table, and what they need is stored.
    unsafe { (shim().set_entries)(&ours) };
}

pub fn close() {
    OFFERED.lock().take();
    let cm = CM.swap(ptr::null_mut(), Relaxed);
    if !cm.is_null() {
        // SAFETY: these entries came from the table.
        unsafe { (shim().set_entries)(cm) };
        pool::clear();
    }
}

#[inline(always)]
fn shim() -> &'static PmlShim {
    // SAFETY: `open` stored the shim's constant table before anything else here can run.
    unsafe { &*SHIM.load(Relaxed) }
}

#[inline(always)]
fn cm() -> &'static PmlEntries {
    // SAFETY: only the entries ask, and `open` stored a static of the shim.
    unsafe { &*CM.load(Relaxed) }
}

/// Sends at once, or does nothing and returns false. With `IN_LINE`, it calls no function.
///
/// # Safety
/// As for the entries.
#[inline(always)]
unsafe fn sent<P: Provider, const IN_LINE: bool>(
    (buffer, count, datatype): (*mut u8, usize, RawDatatype),
    (to, tag, mode): (c_int, c_int, c_int),
    raw: RawComm,
) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        if mode as usize == layout::SEND_STANDARD
            && let Some(peer) = comm(raw).peer(to)
        {
            if let Some(data) = contiguous(buffer, count, datatype) {
                let envelope = comm(raw).envelope(peer, tag, data.len());
                return running::<P>().send_by::<IN_LINE>(peer, envelope, data);
            }
            if !IN_LINE && let Some(vector) = Vector::new(buffer, count, datatype) {
                let envelope = comm(raw).envelope(peer, tag, vector.size());
                return running::<P>().send_vector_now(peer, envelope, vector);
            }
        }
    }
    std::hint::cold_path();
    false
}

/// What the straight line declines is tried again without `IN_LINE`, and then left to cm.
#[inline(never)]
unsafe extern "C" fn send<P: Provider, const IN_LINE: bool>(
    buffer: *mut u8,
    count: usize,
    datatype: RawDatatype,
    to: c_int,
    tag: c_int,
    mode: c_int,
    raw: RawComm,
) -> c_int {
    // SAFETY: see the module's documentation.
    unsafe {
        if entry(|| sent::<P, IN_LINE>((buffer, count, datatype), (to, tag, mode), raw)) {
            return SUCCESS;
        }
        let next = if IN_LINE { send::<P, false> } else { cm().send };
        next(buffer, count, datatype, to, tag, mode, raw)
    }
}

#[inline(never)]
unsafe extern "C" fn isend<P: Provider, const IN_LINE: bool>(
    buffer: *mut u8,
    count: usize,
    datatype: RawDatatype,
    to: c_int,
    tag: c_int,
    mode: c_int,
    raw: RawComm,
    request: *mut *mut c_void,
) -> c_int {
    // SAFETY: see the module's documentation.
    unsafe {
        if entry(|| sent::<P, IN_LINE>((buffer, count, datatype), (to, tag, mode), raw)) {
            *request = shim().finished;
            return SUCCESS;
        }
        let next = if IN_LINE { isend::<P, false> } else { cm().isend };
        next(buffer, count, datatype, to, tag, mode, raw, request)
    }
}

/// Where a receive's data goes, if it needs no convertor.
enum Target {
    Whole(Span),
    Vector(Vector),
}

impl Target {
    /// # Safety
    /// As for the entries.
    #[inline(always)]
    unsafe fn new(buffer: *mut u8, count: usize, datatype: RawDatatype) -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            match contiguous(buffer, count, datatype) {
                Some(whole) => Some(Self::Whole(whole)),
                None => Vector::new(buffer, count, datatype).map(Self::Vector),
            }
        }
    }
}

/// # Safety
/// As for the entries.
#[inline(always)]
unsafe fn post<P: Provider>(raw: RawComm, from: c_int, tag: c_int, into: Target, request: Request) {
    // SAFETY: the caller's promise.
    let (selector, peer) = unsafe { select::<P>(raw, from, tag) };
    match into {
        Target::Whole(into) if running::<P>().receive_now(selector, peer, into, request) => {}
        Target::Whole(into) => running::<P>().receive_after_all(into, request),
        Target::Vector(into) => running::<P>().receive_vector(selector, peer, into, request),
    }
}

/// The straight line, for a source that has been met and an exact tag.
unsafe extern "C" fn irecv<P: Provider>(
    buffer: *mut u8,
    count: usize,
    datatype: RawDatatype,
    from: c_int,
    tag: c_int,
    raw: RawComm,
    handle: *mut *mut c_void,
) -> c_int {
    // SAFETY: see the module's documentation.
    entry(|| unsafe {
        let comm = comm(raw);
        if tag != layout::ANY_TAG
            && let Some(peer) = comm.peer(from)
            && let Some(into) = contiguous(buffer, count, datatype)
            && let Some(request) = pool::start_in_line(raw)
        {
            *handle = request.ompi_request();
            let selector = comm.selector(Some(peer), Some(tag));
            if !running::<P>().receive_now(selector, Some(peer), into, request) {
                running::<P>().receive_after_all(into, request);
            }
            return SUCCESS;
        }
        any_irecv::<P>(buffer, count, datatype, from, tag, raw, handle)
    })
}

#[inline(never)]
unsafe extern "C" fn any_irecv<P: Provider>(
    buffer: *mut u8,
    count: usize,
    datatype: RawDatatype,
    from: c_int,
    tag: c_int,
    raw: RawComm,
    handle: *mut *mut c_void,
) -> c_int {
    // SAFETY: see the module's documentation.
    unsafe {
        let Some(into) = Target::new(buffer, count, datatype) else {
            return (cm().irecv)(buffer, count, datatype, from, tag, raw, handle);
        };
        entry(|| {
            let request = pool::start::<P>(raw);
            *handle = request.ompi_request();
            post::<P>(raw, from, tag, into, request);
        });
    }
    SUCCESS
}

unsafe extern "C" fn recv<P: Provider>(
    buffer: *mut u8,
    count: usize,
    datatype: RawDatatype,
    from: c_int,
    tag: c_int,
    raw: RawComm,
    status: *mut c_void,
) -> c_int {
    unsafe extern "C" fn on_complete(request: RawRequest) {
        // SAFETY: `recv` waits for this, and keeps both requests until then.
        unsafe { OwnRequest::new((*request).ompi_request.cast()) }.complete(shim());
    }

    // SAFETY: see the module's documentation. Both requests outlast the wait.
    unsafe {
        let Some(into) = Target::new(buffer, count, datatype) else {
            return (cm().recv)(buffer, count, datatype, from, tag, raw, status);
        };
        let (mut room, mut storage) =
            (MaybeUninit::<RequestRoom>::uninit(), MaybeUninit::<Storage>::uninit());
        let own = OwnRequest::new(room.as_mut_ptr());
        own.begin();
        let head = RequestHead { ompi_request: own.raw(), on_complete };
        entry(|| post::<P>(raw, from, tag, into, Request::place(storage.as_mut_ptr(), head)));
        wait(own);
        own.report(status.cast())
    }
}

#[inline(always)]
fn wait(request: OwnRequest) {
    let mut polls = if may_spin() { POLLS } else { 0 };
    while !request.is_complete() {
        if polls == 0 {
            return request.wait(shim());
        }
        polls -= 1;
        node::progress();
    }
}

/// Spinning holds up whoever shares the core: another rank, or a thread that receives too.
#[inline(always)]
fn may_spin() -> bool {
    static LAST_THREAD: AtomicUsize = AtomicUsize::new(0);
    let is_alone = || {
        let me = this_thread();
        LAST_THREAD.load(Relaxed) == me || {
            LAST_THREAD.store(me, Relaxed);
            false
        }
    };
    // SAFETY: the flag is a static of Open MPI's, which is set when MPI starts.
    unsafe { !*shim().yields && (!threaded() || is_alone()) }
}
