//! The two ways in which Open MPI waits for the MTL: in a request, and in a blocking send.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use ferrule_base::sync::Amount;

use super::receive::Posted;
use crate::ompi::mtl::{RawRequest, RawStatus, RequestHead};
use crate::ompi::shim::shim;
use crate::ompi::{self, SUCCESS, layout};
use crate::portals::{Failure, Selector};

/// An `mca_mtl_request_t` and the bytes that Open MPI reserves after it, which arrive dirty.
#[repr(C)]
struct Layout {
    head: RequestHead,
    /// What a cancellation looks for. It stays as it is until the request is complete.
    selector: Selector,
    posted: Posted,
}

/// Room for a request that pml/cm did not make.
#[repr(transparent)]
pub struct Storage(MaybeUninit<Layout>);

pub const EXTRA_BYTES: usize = size_of::<Layout>() - size_of::<RequestHead>();
const _: () = assert!(align_of::<Layout>() <= 8);

/// A message as a receive or a probe reports it.
#[derive(Clone, Copy)]
pub struct Status {
    pub rank: i32,
    pub tag: i32,
    pub length: usize,
}

/// A request that has been started. Finishing it may free it, and may start other operations.
#[derive(Clone, Copy)]
pub struct Request(*mut Layout);

// SAFETY: one operation owns the request at a time, whichever thread drives it.
unsafe impl Send for Request {}

impl Request {
    /// # Safety
    /// `raw` has [`EXTRA_BYTES`] after it, and neither this nor a copy is used once finished.
    #[inline(always)]
    pub unsafe fn new(raw: RawRequest) -> Self {
        Self(raw.cast())
    }

    /// # Safety
    /// `storage` stays in place until the request is finished, and `head` is as cm would fill it.
    #[inline(always)]
    pub unsafe fn place(storage: *mut Storage, head: RequestHead) -> Self {
        let layout = storage.cast::<Layout>();
        // SAFETY: the caller's promise.
        unsafe { (&raw mut (*layout).head).write(head) };
        Self(layout)
    }

    /// The user pointer of its operations.
    #[inline(always)]
    pub fn user(self) -> usize {
        self.0.expose_provenance()
    }

    pub fn raw(self) -> RawRequest {
        self.0.cast()
    }

    pub fn ompi_request(self) -> *mut c_void {
        // SAFETY: `new`'s caller keeps the request valid.
        unsafe { (*self.0).head.ompi_request }
    }

    #[inline(always)]
    pub fn set_selector(self, selector: Selector) {
        // SAFETY: `new`'s caller keeps the request valid.
        unsafe { (&raw mut (*self.0).selector).write(selector) }
    }

    /// Every request that is not finished by the call that starts it has one.
    pub fn selector(self) -> Selector {
        // SAFETY: `new`'s caller keeps the request valid.
        unsafe { (*self.0).selector }
    }

    /// Leaves a receive's state in the request, and returns the user pointer.
    #[inline(always)]
    pub fn park(self, posted: Posted) -> usize {
        // SAFETY: `new`'s caller keeps the request valid.
        unsafe { (&raw mut (*self.0).posted).write(posted) };
        self.user()
    }

    /// # Safety
    /// `user` came from [`park`](Self::park), and is resumed once for each time it did.
    #[inline(always)]
    pub unsafe fn resume(user: usize) -> (Self, Posted) {
        let request = ptr::with_exposed_provenance_mut::<Layout>(user);
        // SAFETY: the caller's promise; a parked request is not finished.
        (Self(request), unsafe { (&raw const (*request).posted).read() })
    }

    /// Lets `fill` write fields of the status, then hands the request back to Open MPI.
    #[inline(always)]
    fn finish(self, fill: impl FnOnce(*mut RawStatus)) {
        // SAFETY: `new`'s caller keeps the request valid up to this callback, and the offset comes
        // from the headers.
        unsafe {
            fill(self.ompi_request().byte_add(layout::request_req_status).cast());
            ((*self.0).head.on_complete)(self.0.cast());
        }
    }

    #[inline(always)]
    pub fn finish_send(self, outcome: Result<(), Failure>) {
        // SAFETY: `finish` passes a valid status.
        self.finish(|status| unsafe { (*status).error = outcome.map_or_else(code, |()| SUCCESS) });
    }

    /// Finishes a receive that holds `stored` bytes of the message.
    #[inline(always)]
    pub fn finish_receive(self, message: Status, stored: usize, failure: Option<Failure>) {
        let error = match failure {
            Some(failure) => code(failure),
            None if stored < message.length => layout::ERR_TRUNCATE as c_int,
            None => SUCCESS,
        };
        let Status { rank: source, tag, .. } = message;
        let filled = RawStatus { source, tag, error, cancelled: 0, count: stored };
        // SAFETY: `finish` passes a valid status.
        self.finish(|status| unsafe { status.write(filled) });
    }

    pub fn finish_cancelled(self) {
        let (source, tag) = (layout::ANY_SOURCE, layout::ANY_TAG);
        let filled = RawStatus { source, tag, error: SUCCESS, cancelled: 1, count: 0 };
        // SAFETY: `finish` passes a valid status.
        self.finish(|status| unsafe { status.write(filled) });
    }
}

/// A thread that waits in a blocking send.
pub struct Blocked(*const Amount);

// SAFETY: it points to an atomic, which its thread keeps until it is released.
unsafe impl Send for Blocked {}

impl Blocked {
    /// Makes progress until what `start` began is released, and returns its error code.
    #[inline(never)]
    pub fn wait(start: impl FnOnce(Self)) -> c_int {
        const WAITING: usize = usize::MAX;
        let outcome = Amount::new(WAITING);
        start(Self(&outcome));
        loop {
            match outcome.get() {
                WAITING => (shim().progress)(),
                code => return code as c_int,
            }
        }
    }

    pub fn release(self, outcome: Result<(), Failure>) {
        // SAFETY: `wait` does not return before this store.
        unsafe { (*self.0).replace(outcome.map_or_else(code, |()| SUCCESS) as usize) };
    }
}

/// MPI's error class for a failure. The class says little, so the cause is printed.
#[cold]
fn code(failure: Failure) -> c_int {
    ompi::warn(&format!("portals4: a message failed: {failure}"));
    let class = match failure {
        Failure::BadBuffer => layout::ERR_BUFFER,
        Failure::NoSpace => layout::ERR_NO_MEM,
        Failure::Forbidden => layout::ERR_ACCESS,
        Failure::Undeliverable | Failure::Dropped | Failure::Disabled => layout::ERR_OTHER,
    };
    class as c_int
}
