//! The requests of pml/cm, as the engine's.

use std::ffi::c_int;
use std::mem::{MaybeUninit, offset_of};
use std::ptr::NonNull;

use ferrule_engine::tagged::{self, Failure, Slot, Status};

use crate::matching::{ended, received};
use crate::ompi::Walk;
use crate::ompi::messages::RawStatus;
use crate::ompi::mtl::{RawRequest, RequestHead};
use crate::ompi::request::{OwnRequest, RequestRoom};

/// An `mca_mtl_request_t` and the bytes that Open MPI reserves after it, which arrive dirty.
#[repr(C)]
struct Layout {
    head: RequestHead,
    slot: MaybeUninit<Slot<Walk>>,
}

pub const EXTRA_BYTES: usize = size_of::<Layout>() - size_of::<RequestHead>();
const _: () = assert!(align_of::<Layout>() <= 8);

/// A request that has been started.
pub struct Request(NonNull<Layout>);

// SAFETY: one operation owns the request at a time, whichever thread drives it.
unsafe impl Send for Request {}

impl Request {
    /// # Safety
    /// `raw` has [`EXTRA_BYTES`] after it, stays until it is finished, and is finished once.
    #[inline(always)]
    pub unsafe fn new(raw: RawRequest) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { NonNull::new_unchecked(raw.cast()) })
    }

    /// Lets `start` begin a send for which cm has no request, and returns its error code.
    pub fn wait_for(start: impl FnOnce(Self)) -> c_int {
        unsafe extern "C" fn on_complete(request: RawRequest) {
            // SAFETY: `wait_for` keeps both requests until this.
            unsafe { OwnRequest::new((*request).ompi_request.cast()) }.complete();
        }

        let mut room = MaybeUninit::<RequestRoom>::uninit();
        // SAFETY: both requests outlast the wait.
        unsafe {
            let own = OwnRequest::new(room.as_mut_ptr());
            own.begin();
            let head = RequestHead { ompi_request: own.raw(), on_complete };
            let mut layout = Layout { head, slot: MaybeUninit::uninit() };
            start(Self::new((&raw mut layout).cast()));
            own.wait();
            own.report(std::ptr::null_mut())
        }
    }

    #[inline(always)]
    fn finish(self, status: RawStatus) {
        // SAFETY: `new`'s caller keeps the request valid up to this callback.
        unsafe {
            let RequestHead { ompi_request, on_complete } = (*self.0.as_ptr()).head;
            OwnRequest::new(ompi_request.cast()).set_status(status);
            on_complete(self.0.as_ptr().cast());
        }
    }
}

// SAFETY: the promise of `new`'s caller.
unsafe impl tagged::Request for Request {
    type Walk = Walk;

    #[inline(always)]
    fn slot(&self) -> NonNull<Slot<Walk>> {
        // SAFETY: the slot is part of the request.
        unsafe { self.0.byte_add(offset_of!(Layout, slot)) }.cast()
    }

    #[inline(always)]
    unsafe fn from_slot(slot: NonNull<Slot<Walk>>) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { slot.byte_sub(offset_of!(Layout, slot)) }.cast())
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
