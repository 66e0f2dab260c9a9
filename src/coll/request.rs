//! The requests of non-blocking and persistent collectives.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use ferrule_base::sync::Lock;

use super::Comm;
use super::component::services;
use super::lane::{Call, Lane};
use crate::ompi::{SUCCESS, entry, handover, layout};

#[repr(C, align(16))]
struct Request {
    /// An `ompi_coll_base_nbc_request_t`, which only Open MPI touches.
    base: MaybeUninit<[u8; layout::COLL_REQUEST_SIZE]>,
    work: Option<Work>,
}

struct Work {
    call: Call,
    tag: c_int,
    lane: *const Lane,
    /// What `lane` points at, for a persistent request.
    _own: Option<Box<Lane>>,
}

impl Work {
    /// The operation and the datatype, where it has them.
    fn objects(&self) -> (*mut c_void, *const c_void) {
        match self.call {
            Call::Barrier => (ptr::null_mut(), ptr::null()),
            Call::Bcast { buffer, .. } => (ptr::null_mut(), buffer.datatype.0),
            Call::Allreduce { reduction, .. } => (reduction.op, reduction.datatype.0),
        }
    }
}

/// A request. A lane has one from when it is started until it is complete, and meanwhile MPI lets
/// nobody free it.
#[derive(Clone, Copy)]
pub struct Handle(NonNull<Request>);

// SAFETY: a request belongs to no thread.
unsafe impl Send for Handle {}

/// Requests are never given back to the allocator, as Open MPI may touch one that has just ended.
static FREE: Lock<Vec<Handle>> = Lock::new(Vec::new());

impl Handle {
    /// A request on the communicator's `lane`, which is started; or without one, a persistent one.
    ///
    /// # Safety
    /// The arguments are those of an MPI call, and `lane` lasts as long as the communicator.
    pub unsafe fn make(comm: Comm, call: Call, lane: Option<&Lane>) -> *mut c_void {
        let reused = FREE.lock().pop();
        let own = lane.is_none().then(|| Box::new(Lane::new(comm, call.len())));
        let shared = lane;
        let lane = ptr::from_ref(lane.or(own.as_deref()).expect("it has one or the other"));
        // SAFETY: the caller's promise, and nobody else has the request.
        unsafe {
            let request = reused.unwrap_or_else(|| {
                let request = Box::new(Request { base: MaybeUninit::uninit(), work: None });
                let request = Self(NonNull::from(Box::leak(request)));
                (services().construct)(request.raw(), start, free);
                request
            });
            let work = Work { call, tag: (services().reserve_tag)(comm.raw), lane, _own: own };
            let (op, datatype) = work.objects();
            (*request.0.as_ptr()).work = Some(work);
            (services().open)(request.raw(), comm.raw, op, datatype, shared.is_none());
            if shared.is_some() {
                request.start();
            }
            request.raw()
        }
    }

    fn raw(self) -> *mut c_void {
        self.0.as_ptr().cast()
    }

    fn work(&self) -> &Work {
        // SAFETY: the work stays as it is until the request is freed.
        unsafe { &(*self.0.as_ptr()).work }.as_ref().expect("the request is in use")
    }

    pub fn call(&self) -> &Call {
        &self.work().call
    }

    pub fn tag(&self) -> c_int {
        self.work().tag
    }

    pub fn lane(&self) -> &Lane {
        // SAFETY: the request holds its own lane, or the communicator that has it.
        unsafe { &*self.work().lane }
    }

    fn start(self) {
        // SAFETY: the request is open, and not pending.
        unsafe { (services().activate)(self.raw()) };
        self.lane().start(self);
    }

    pub fn complete(self, error: c_int) {
        // SAFETY: the request is pending.
        handover::now_or_later(move || unsafe { (services().complete)(self.raw(), error) });
    }
}

unsafe extern "C" fn start(count: usize, requests: *mut *mut c_void) -> c_int {
    entry(|| {
        for index in 0..count {
            // SAFETY: Open MPI passes requests that have this function, and so are ours.
            Handle(unsafe { NonNull::new_unchecked(*requests.add(index)) }.cast()).start();
        }
        SUCCESS
    })
}

unsafe extern "C" fn free(handle: *mut *mut c_void) -> c_int {
    // SAFETY: Open MPI passes one of our requests, and no lane has it once `close` accepts it.
    entry(|| unsafe {
        let request = Handle(NonNull::new_unchecked(*handle).cast());
        let (op, datatype) = request.work().objects();
        if !(services().close)(handle, op, datatype) {
            return layout::COLL_ERR_REQUEST as c_int;
        }
        (*request.0.as_ptr()).work = None;
        FREE.lock().push(request);
        SUCCESS
    })
}
