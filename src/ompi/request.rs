//! Open MPI's requests, where Ferrule makes them.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};

use ferrule_base::sync::threaded;

use super::messages::{RawComm, RawStatus, field, services};
use super::{SUCCESS, layout};

/// Room for an `ompi_request_t`.
#[repr(C, align(16))]
pub struct RequestRoom(MaybeUninit<[u8; layout::REQUEST_SIZE]>);

pub type FreeRequest = unsafe extern "C" fn(*mut *mut c_void) -> c_int;
pub type StartRequests = unsafe extern "C" fn(usize, *mut *mut c_void) -> c_int;
pub type CancelRequest = unsafe extern "C" fn(*mut c_void, c_int) -> c_int;

/// An `ompi_request_t` in Ferrule's memory.
#[derive(Clone, Copy)]
pub struct OwnRequest(*mut c_void);

impl OwnRequest {
    /// # Safety
    /// `room` stays in place while this is in use. Before a method reads a field, `construct` or
    /// `begin` has written it, and the status is read only once the request is complete.
    #[inline(always)]
    pub unsafe fn new(room: *mut RequestRoom) -> Self {
        Self(room.cast())
    }

    #[inline(always)]
    pub fn raw(self) -> *mut c_void {
        self.0
    }

    #[inline(always)]
    fn state(&self) -> &AtomicUsize {
        // SAFETY: the promise of `new`'s caller. Open MPI's threads change the word atomically.
        unsafe { AtomicUsize::from_ptr(field(self.0, layout::request_req_complete)) }
    }

    /// Makes it a request that can be handed to the program, as often as wanted.
    pub fn construct(self, free: FreeRequest, cancel: CancelRequest) {
        // SAFETY: the promise of `new`'s caller, and the offsets come from the headers.
        unsafe {
            (services().construct)(self.0);
            field::<FreeRequest>(self.0, layout::request_req_free).write(free);
            field::<CancelRequest>(self.0, layout::request_req_cancel).write(cancel);
        }
    }

    /// Makes a constructed request persistent and inactive.
    pub fn make_persistent(self, start: StartRequests) {
        // SAFETY: the promise of `new`'s caller, and the offsets come from the headers.
        unsafe {
            field::<usize>(self.0, layout::request_req_complete).write(layout::REQUEST_IS_COMPLETE);
            field::<u32>(self.0, layout::request_req_state).write(layout::REQUEST_INACTIVE as u32);
            field::<bool>(self.0, layout::request_req_persistent).write(true);
            field::<StartRequests>(self.0, layout::request_req_start).write(start);
        }
    }

    /// Writes what completing it and waiting for it read, which is all that a blocking call needs.
    #[inline(always)]
    pub fn begin(self) {
        // SAFETY: the promise of `new`'s caller, and the offsets come from the headers.
        unsafe { field::<usize>(self.0, layout::request_req_complete_cb).write(0) };
        self.activate();
    }

    /// Makes it pending, and keeps its callback.
    #[inline(always)]
    pub fn activate(self) {
        // SAFETY: the promise of `new`'s caller, and the offsets come from the headers.
        unsafe {
            field::<usize>(self.0, layout::request_req_complete).write(layout::REQUEST_IS_PENDING);
            field::<u32>(self.0, layout::request_req_state).write(layout::REQUEST_ACTIVE as u32);
        }
    }

    #[inline(always)]
    pub fn set_status(self, status: RawStatus) {
        // SAFETY: the promise of `new`'s caller, and the offset comes from the headers.
        unsafe { field::<RawStatus>(self.0, layout::request_req_status).write(status) };
    }

    /// When one of several requests fails, Open MPI frees all that show an error, pending or not.
    #[inline(always)]
    pub fn clear_error(self) {
        // SAFETY: the promise of `new`'s caller, and the offset comes from the headers.
        unsafe {
            let status = field::<RawStatus>(self.0, layout::request_req_status);
            ((*status).error, (*status).cancelled) = (SUCCESS, 0);
        }
    }

    /// Keeps `comm`, and with it its context, until [`retire`](Self::retire).
    ///
    /// # Safety
    /// `comm` is live.
    #[inline(always)]
    pub unsafe fn hold(self, comm: RawComm) {
        // SAFETY: the promises of both callers, and the offsets come from the headers.
        let references = unsafe {
            field::<RawComm>(self.0, layout::request_req_mpi_object).write(comm);
            AtomicI32::from_ptr(field(comm, layout::object_references))
        };
        if threaded() {
            std::hint::cold_path();
            references.fetch_add(1, Ordering::Relaxed);
        } else {
            references.store(references.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        }
    }

    /// # Safety
    /// It was constructed, and is retired once for each [`hold`](Self::hold).
    pub unsafe fn retire(self) {
        // SAFETY: the promises of both callers.
        unsafe { (services().retire)(self.0) }
    }

    /// Retires it if that takes no call, and says whether it did.
    ///
    /// # Safety
    /// As for [`retire`](Self::retire), and there is one thread.
    #[inline(always)]
    pub unsafe fn retire_in_line(self) -> bool {
        // SAFETY: the promises of both callers, and the offsets come from the headers.
        unsafe {
            let comm = *field::<RawComm>(self.0, layout::request_req_mpi_object);
            let references = field::<i32>(comm, layout::object_references);
            let fortran = *field::<c_int>(self.0, layout::request_req_f_to_c_index);
            if *references == 1 || fortran != layout::UNDEFINED {
                return false;
            }
            *references -= 1;
            field::<u32>(self.0, layout::request_req_state).write(layout::REQUEST_INVALID as u32);
        }
        true
    }

    /// Tells whoever waits. That may free the request, and may start other operations.
    #[inline(always)]
    pub fn complete(self) {
        if !self.complete_in_line() {
            // SAFETY: the promise of `new`'s caller.
            unsafe { (services().complete)(self.0) }
        }
    }

    /// Completes it if there is one thread and nobody to call or wake, and says whether it did.
    #[inline(always)]
    pub fn complete_in_line(self) -> bool {
        // SAFETY: the promise of `new`'s caller, and the offsets come from the headers. Until the
        // request is complete, its state is the address of whoever waits for it, if anyone does.
        unsafe {
            if threaded() || *field::<usize>(self.0, layout::request_req_complete_cb) != 0 {
                return false;
            }
            let state = self.state().load(Ordering::Relaxed);
            if state != layout::REQUEST_IS_PENDING {
                let waiter = std::ptr::with_exposed_provenance(state);
                let awaited = field::<i32>(waiter, layout::waiter_count);
                let status = field::<RawStatus>(self.0, layout::request_req_status);
                if (*status).error != SUCCESS || *awaited <= 1 {
                    return false;
                }
                *awaited -= 1;
            }
        }
        self.state().store(layout::REQUEST_IS_COMPLETE, Ordering::Relaxed);
        true
    }

    /// Completes one that nobody but [`is_complete`](Self::is_complete) looks at.
    pub fn mark_complete(self) {
        self.state().store(layout::REQUEST_IS_COMPLETE, Ordering::Release);
    }

    #[inline(always)]
    pub fn is_complete(self) -> bool {
        // Pairs with the fence in Open MPI's exchange, which follows the write of the status.
        self.state().load(Ordering::Acquire) == layout::REQUEST_IS_COMPLETE
    }

    pub fn wait(self) {
        // SAFETY: the promise of `new`'s caller.
        unsafe { (services().wait)(self.0) }
    }

    /// Copies the status but for its error code, which it returns.
    ///
    /// # Safety
    /// `to` is writable, or `MPI_STATUS_IGNORE`.
    #[inline(always)]
    pub unsafe fn report(self, to: *mut RawStatus) -> c_int {
        // SAFETY: the promises of both callers, and the offset comes from the headers.
        unsafe {
            let status = &*field::<RawStatus>(self.0, layout::request_req_status);
            if !to.is_null() {
                ((*to).source, (*to).tag) = (status.source, status.tag);
                ((*to).cancelled, (*to).count) = (status.cancelled, status.count);
            }
            status.error
        }
    }
}
