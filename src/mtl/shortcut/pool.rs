//! The requests of the receives that the shortcut posts.
//!
//! The program may free a request before, while or after it is finished, and on another thread. So
//! the program and the receive each hold it, and the second to let go returns it to the pool.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::ptr;

use ferrule_base::sync::{Amount, Lock, threaded};

use super::shim;
use crate::mtl::handles;
use crate::mtl::request::{Request, Storage};
use crate::ompi::mtl::{RawComm, RawRequest, RequestHead};
use crate::ompi::pml::{OwnRequest, RequestRoom};
use crate::ompi::{SUCCESS, entry};
use crate::portals::Provider;

#[repr(C)]
struct Pooled {
    /// First, so that the program's handle points at the whole.
    ompi: RequestRoom,
    holders: Amount,
    next_free: *mut Pooled,
    mtl: Storage,
}

struct FreeList(*mut Pooled);

// SAFETY: nobody else has the requests on the list.
unsafe impl Send for FreeList {}

static FREE: Lock<FreeList> = Lock::new(FreeList(ptr::null_mut()));

impl FreeList {
    #[inline(always)]
    fn pop(&mut self) -> Option<*mut Pooled> {
        let first = self.0;
        // SAFETY: the list holds live requests, which `push` linked.
        self.0 = unsafe { (!first.is_null()).then(|| (*first).next_free) }?;
        Some(first)
    }

    /// # Safety
    /// The request is retired, and nobody uses it.
    #[inline(always)]
    unsafe fn push(&mut self, pooled: *mut Pooled) {
        // SAFETY: the caller's promise.
        unsafe { (*pooled).next_free = std::mem::replace(&mut self.0, pooled) };
    }
}

#[cold]
fn make<P: Provider>() -> *mut Pooled {
    let pooled = Box::into_raw(Box::<Pooled>::new_uninit()).cast::<Pooled>();
    // SAFETY: the box is new, and stays until `clear` finds it free.
    unsafe {
        let own = OwnRequest::new(pooled.cast());
        own.construct(shim(), free, cancel::<P>);
        Request::place(
            &raw mut (*pooled).mtl,
            RequestHead { ompi_request: own.raw(), on_complete },
        );
    }
    pooled
}

/// A pending request on `comm`, which the caller posts and hands to the program.
///
/// # Safety
/// `comm` is live.
pub unsafe fn start<P: Provider>(comm: RawComm) -> Request {
    let free = FREE.lock().pop();
    // SAFETY: the caller's promise.
    unsafe { begin(free.unwrap_or_else(make::<P>), comm) }
}

/// [`start`], if that takes no call.
///
/// # Safety
/// `comm` is live.
#[inline(always)]
pub unsafe fn start_in_line(comm: RawComm) -> Option<Request> {
    let free = FREE.try_lock()?.pop()?;
    // SAFETY: the caller's promise.
    Some(unsafe { begin(free, comm) })
}

/// # Safety
/// `comm` is live, and `pooled` is free.
#[inline(always)]
unsafe fn begin(pooled: *mut Pooled, comm: RawComm) -> Request {
    // SAFETY: the caller's promise, and nobody else has this request.
    unsafe {
        let own = OwnRequest::new(pooled.cast());
        own.begin();
        own.clear_error();
        own.hold(comm);
        (&raw mut (*pooled).holders).write(Amount::new(2));
        Request::new((&raw mut (*pooled).mtl).cast())
    }
}

/// # Safety
/// The caller is one of the two holders, and uses the request no more.
#[inline(never)]
unsafe extern "C" fn let_go(pooled: *mut Pooled) -> c_int {
    // SAFETY: the caller's promise. The last holder has the request to itself.
    entry(|| unsafe {
        let holders = &(*pooled).holders;
        if holders.get() != 2 || holders.update(|_| Some(1)) != Some(2) {
            OwnRequest::new(pooled.cast()).retire(shim());
            FREE.lock().push(pooled);
        }
    });
    SUCCESS
}

unsafe extern "C" fn on_complete(request: RawRequest) {
    #[inline(never)]
    unsafe extern "C" fn in_full(pooled: *mut Pooled) {
        // SAFETY: as below.
        unsafe {
            OwnRequest::new(pooled.cast()).complete(shim());
            let_go(pooled);
        }
    }

    // SAFETY: the MTL finishes a request of `start` once, and holds it until now. It is completed
    // in line only where there is one thread.
    unsafe {
        let pooled = request.byte_sub(offset_of!(Pooled, mtl)).cast::<Pooled>();
        if (*pooled).holders.get() == 2 && OwnRequest::new(pooled.cast()).complete_in_line() {
            return (&raw mut (*pooled).holders).write(Amount::new(1));
        }
        std::hint::cold_path();
        in_full(pooled);
    }
}

unsafe extern "C" fn free(handle: *mut *mut c_void) -> c_int {
    // SAFETY: Open MPI passes the place of a handle to one of these requests, once.
    unsafe {
        let pooled = handle.replace(shim().no_request).cast::<Pooled>();
        if !threaded()
            && (*pooled).holders.get() == 1
            && let Some(mut free) = FREE.try_lock()
            && OwnRequest::new(pooled.cast()).retire_in_line()
        {
            free.push(pooled);
            return SUCCESS;
        }
        std::hint::cold_path();
        let_go(pooled)
    }
}

unsafe extern "C" fn cancel<P: Provider>(handle: *mut c_void, _: c_int) -> c_int {
    // SAFETY: Open MPI passes one of these requests, which the program holds.
    entry(|| unsafe {
        handles::cancel::<P>(Request::new((&raw mut (*handle.cast::<Pooled>()).mtl).cast()));
    });
    SUCCESS
}

/// Frees the requests that are not in use.
pub fn clear() {
    while let Some(pooled) = FREE.lock().pop() {
        // SAFETY: `make` made the box, and nothing in a free request needs dropping.
        drop(unsafe { Box::from_raw(pooled) });
    }
}
