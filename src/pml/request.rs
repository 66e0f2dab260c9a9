//! The PML's requests.
//!
//! The program may free a request before, while or after it is finished, and on another thread. So
//! the program and the operation each hold it, and the last to let go disposes of it.

use std::ffi::{c_int, c_void};
use std::mem::{MaybeUninit, offset_of};
use std::ptr::{self, NonNull};

use ferrule_base::sync::{Amount, Lock, threaded};
use ferrule_engine::tagged::{self, Failure, Request as _, Slot, Status};

use super::buffer::Walk;
use super::{component, persistent, running, wait};
use crate::matching::{ended, received};
use crate::ompi::handover;
use crate::ompi::messages::{RawComm, RawStatus, services};
use crate::ompi::request::{OwnRequest, RequestRoom};
use crate::ompi::{SUCCESS, entry};
use crate::worker::helper::Need;

#[repr(C)]
pub struct Body {
    /// First, so that the program's handle points at the whole.
    ompi: RequestRoom,
    holders: Amount,
    kind: Kind,
    next_free: *mut Body,
    slot: MaybeUninit<Slot<Walk>>,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Pooled,
    /// One of a flood, for which the pool does not grow.
    Surplus,
    Persistent,
    /// On the stack of a blocking call, which may return as soon as it is complete.
    Blocking,
    /// That of a [`Direct`] message, which Open MPI never sees.
    Direct,
    /// The sending of this part of the attached buffer, which the program has no handle of.
    Buffered(RawComm, *mut u8),
}

/// Is added to the holders of a request that the helper thread works for.
const WATCHED: usize = 4;

/// The operation's hold on a request.
pub struct Request(NonNull<Body>);

// SAFETY: one operation has it at a time, whichever thread drives that.
unsafe impl Send for Request {}

struct FreeList(*mut Body);

// SAFETY: nobody else has the requests on the list.
unsafe impl Send for FreeList {}

static FREE: Lock<FreeList> = Lock::new(FreeList(ptr::null_mut()));
/// How many requests are [`Kind::Pooled`], and the most that may be.
static POOLED: Amount = Amount::new(0);
const MOST_POOLED: usize = 16 << 10;

impl FreeList {
    #[inline(always)]
    fn pop(&mut self) -> Option<*mut Body> {
        let first = self.0;
        // SAFETY: the list holds live requests, which `push` linked.
        self.0 = unsafe { (!first.is_null()).then(|| (*first).next_free) }?;
        Some(first)
    }

    /// # Safety
    /// The request is pooled and retired, and nobody uses it.
    #[inline(always)]
    unsafe fn push(&mut self, body: *mut Body) {
        // SAFETY: the caller's promise.
        unsafe { (*body).next_free = std::mem::replace(&mut self.0, body) };
    }
}

/// Frees the pooled requests that are not in use.
pub fn clear_pool() {
    POOLED.replace(0);
    while let Some(body) = FREE.lock().pop() {
        // SAFETY: `allocate` made the box, and nothing in a request needs dropping.
        drop(unsafe { Box::from_raw(body) });
    }
}

/// Makes `body` a request that can be handed to the program, which is then its one holder.
///
/// # Safety
/// `body` is writable, and stays in place until it is disposed of.
pub unsafe fn construct(body: *mut Body, kind: Kind) -> OwnRequest {
    // SAFETY: the caller's promise.
    unsafe {
        let own = OwnRequest::new(body.cast());
        own.construct(if matches!(kind, Kind::Pooled) { free } else { free_any }, cancel);
        own.clear_error();
        (&raw mut (*body).holders).write(Amount::new(1));
        (&raw mut (*body).kind).write(kind);
        own
    }
}

#[cold]
fn allocate(kind: Kind) -> *mut Body {
    let body = Box::into_raw(Box::<Body>::new_uninit()).cast::<Body>();
    // SAFETY: the box is new.
    unsafe { construct(body, kind) };
    body
}

#[cold]
fn allocate_for_pool() -> *mut Body {
    let has_room = POOLED.update(|count| (count < MOST_POOLED).then_some(count + 1)).is_some();
    allocate(if has_room { Kind::Pooled } else { Kind::Surplus })
}

impl Request {
    /// A pending request on `comm`, whose handle the caller gives to the program.
    ///
    /// # Safety
    /// `comm` is live, and `handle` is writable.
    #[inline(always)]
    pub unsafe fn pooled(comm: RawComm, handle: *mut *mut c_void) -> Self {
        let free = FREE.lock().pop();
        // SAFETY: the caller's promise.
        unsafe { Self::begin(free.unwrap_or_else(allocate_for_pool), comm, handle) }
    }

    /// [`pooled`](Self::pooled), if that takes no call.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub unsafe fn pooled_in_line(comm: RawComm, handle: *mut *mut c_void) -> Option<Self> {
        let free = FREE.try_lock()?.pop()?;
        // SAFETY: the caller's promise.
        Some(unsafe { Self::begin(free, comm, handle) })
    }

    /// # Safety
    /// As for [`pooled`](Self::pooled), and `body` is free.
    #[inline(always)]
    unsafe fn begin(body: *mut Body, comm: RawComm, handle: *mut *mut c_void) -> Self {
        // SAFETY: the caller's promise, and nobody else has this request.
        unsafe {
            let own = OwnRequest::new(body.cast());
            own.begin();
            own.clear_error();
            own.hold(comm);
            (&raw mut (*body).holders).write(Amount::new(2));
            *handle = own.raw();
            Self(NonNull::new_unchecked(body))
        }
    }

    /// Makes a persistent request pending again.
    ///
    /// # Safety
    /// `body` was constructed, and its last operation is finished.
    #[inline(always)]
    pub unsafe fn restart(body: *mut Body) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            let own = OwnRequest::new(body.cast());
            own.activate();
            own.clear_error();
            (*body).holders.add(1);
            Self(NonNull::new_unchecked(body))
        }
    }

    /// A request that gives `space` back to the attached buffer when it is finished.
    pub fn buffered(comm: RawComm, space: *mut u8) -> Self {
        Self(NonNull::new(allocate(Kind::Buffered(comm, space))).expect("a box is not null"))
    }

    /// Waits for the operation that `start` begins, fills in `status`, and returns its error code.
    ///
    /// # Safety
    /// `status` is writable, or `MPI_STATUS_IGNORE`.
    #[inline(always)]
    pub unsafe fn blocking(status: *mut RawStatus, start: impl FnOnce(Self)) -> c_int {
        let mut room = MaybeUninit::<Body>::uninit();
        let body = room.as_mut_ptr();
        // SAFETY: the caller's promise. The request outlasts the wait, and has all that finishing
        // one of its kind reads.
        unsafe {
            let own = OwnRequest::new(body.cast());
            own.begin();
            (&raw mut (*body).holders).write(Amount::new(2));
            (&raw mut (*body).kind).write(Kind::Blocking);
            start(Self(NonNull::new_unchecked(body)));
            wait::until_complete(own);
            own.report(status)
        }
    }

    /// Has the operation go on while the rank is outside MPI.
    #[inline]
    pub fn watched(self) -> Self {
        // SAFETY: this hold keeps the request.
        unsafe { (*self.0.as_ptr()).holders.add(WATCHED) };
        Need::Operation.begin();
        self
    }

    #[inline(always)]
    fn finish(self, status: RawStatus) {
        let body = self.0.as_ptr();
        // SAFETY: this hold keeps the request. It is completed in line only with one thread.
        unsafe {
            let own = OwnRequest::new(body.cast());
            own.set_status(status);
            if (*body).holders.get() == 2 && handover::is_surely_rank() && own.complete_in_line() {
                return (&raw mut (*body).holders).write(Amount::new(1));
            }
            std::hint::cold_path();
            finish_any(body);
        }
    }
}

/// # Safety
/// The caller has the operation's hold, and has written the status.
#[inline(never)]
unsafe fn finish_any(body: *mut Body) {
    // SAFETY: the caller's promise.
    unsafe {
        let (own, holders) = (OwnRequest::new(body.cast()), &(*body).holders);
        if holders.get() > WATCHED {
            holders.update(|count| Some(count - WATCHED));
            Need::Operation.end();
        }
        match (*body).kind {
            Kind::Direct => own.mark_complete(),
            _ if handover::is_helper() => {
                let request = Request(NonNull::new_unchecked(body));
                handover::defer(move || finish_any({ request }.0.as_ptr()));
            }
            Kind::Blocking => own.complete(),
            Kind::Buffered(comm, space) => {
                (component::services().release_buffered)(comm, space);
                drop(Box::from_raw(body));
            }
            Kind::Pooled | Kind::Surplus | Kind::Persistent => {
                own.complete();
                let_go(body);
            }
        }
    }
}

/// # Safety
/// The caller holds a request that the program has had, and uses it no more.
unsafe fn let_go(body: *mut Body) {
    // SAFETY: the caller's promise. The last holder has the request to itself.
    unsafe {
        let holders = &(*body).holders;
        if holders.get() > 1 && holders.update(|count| Some(count - 1)) != Some(1) {
            return;
        }
        OwnRequest::new(body.cast()).retire();
        match (*body).kind {
            Kind::Persistent => persistent::dispose(body),
            Kind::Surplus => drop(Box::from_raw(body)),
            _ => FREE.lock().push(body),
        }
    }
}

/// The request of a message that Ferrule itself sends or receives. The helper thread may use it.
pub struct Direct(NonNull<Body>);

impl Direct {
    /// `start` begins the operation.
    pub fn new(start: impl FnOnce(Request)) -> Self {
        let body = NonNull::from(Box::leak(Box::<Body>::new_uninit())).cast::<Body>();
        // SAFETY: the box is new, and gets all that finishing one of its kind reads.
        unsafe {
            OwnRequest::new(body.as_ptr().cast()).begin();
            (&raw mut (*body.as_ptr()).holders).write(Amount::new(2));
            (&raw mut (*body.as_ptr()).kind).write(Kind::Direct);
        }
        start(Request(body));
        Self(body)
    }

    /// Its error code, or itself while it is pending. One that is dropped is leaked.
    pub fn test(self) -> Result<c_int, Self> {
        // SAFETY: `new` made the box, which nobody else has once the request is complete.
        unsafe {
            let own = OwnRequest::new(self.0.as_ptr().cast());
            if !own.is_complete() {
                return Err(self);
            }
            let error = own.report(ptr::null_mut());
            drop(Box::from_raw(self.0.as_ptr().cast::<MaybeUninit<Body>>()));
            Ok(error)
        }
    }
}

// SAFETY: a request's slot is the engine's for as long as the operation holds the request.
unsafe impl tagged::Request for Request {
    type Walk = Walk;

    #[inline(always)]
    fn slot(&self) -> NonNull<Slot<Walk>> {
        // SAFETY: the slot is part of the request.
        unsafe { self.0.byte_add(offset_of!(Body, slot)) }.cast()
    }

    #[inline(always)]
    unsafe fn from_slot(slot: NonNull<Slot<Walk>>) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { slot.byte_sub(offset_of!(Body, slot)) }.cast())
    }

    #[inline(always)]
    fn finish_send(self, outcome: Result<(), Failure>) {
        self.finish(ended(outcome, false));
    }

    #[inline(always)]
    fn finish_receive(self, message: Status, stored: usize, failure: Option<Failure>) {
        self.finish(received(message, stored, failure));
    }

    fn finish_cancelled(self) {
        self.finish(ended(Ok(()), true));
    }
}

/// The straight line, for a pooled request that is complete.
unsafe extern "C" fn free(handle: *mut *mut c_void) -> c_int {
    // SAFETY: Open MPI passes the place of a handle to one of these requests, once.
    unsafe {
        let body = handle.read().cast::<Body>();
        if !threaded()
            && (*body).holders.get() == 1
            && let Some(mut free) = FREE.try_lock()
            && OwnRequest::new(body.cast()).retire_in_line()
        {
            free.push(body);
            *handle = services().no_request;
            return SUCCESS;
        }
        std::hint::cold_path();
        free_any(handle)
    }
}

#[inline(never)]
unsafe extern "C" fn free_any(handle: *mut *mut c_void) -> c_int {
    // SAFETY: as for `free`.
    entry(|| unsafe { let_go(handle.replace(services().no_request).cast()) });
    SUCCESS
}

unsafe extern "C" fn cancel(handle: *mut c_void, _: c_int) -> c_int {
    // SAFETY: Open MPI passes one of these requests, which the program holds.
    entry(|| unsafe {
        if (services().is_pending)(handle) {
            running().cancel(Request(NonNull::new_unchecked(handle.cast())).slot());
        }
    });
    SUCCESS
}
