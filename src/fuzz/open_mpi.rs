//! As much of Open MPI as the MTL's protocols touch: a request, and a convertor with its buffer.

use std::ffi::c_void;
use std::mem::{offset_of, transmute};
use std::ptr;

use ferrule_base::ProcName;
use once_cell::sync::Lazy;

use crate::ompi::mtl::{RawRequest, RawStatus, RequestHead};
use crate::ompi::shim::{self, Process, Shim};
use crate::ompi::{Convertor, layout};

/// More than a struct of Open MPI's, or the MTL's part of a request, takes.
type Room = [u64; 128];

/// A send or a receive that a program has started.
#[repr(C)]
pub struct Operation {
    head: RequestHead,
    extra: Room,
    convertor: Room,
    request: Room,
    datatype: Room,
    buffer: Vec<u8>,
    converted: usize,
    complete: bool,
}

/// An [`Operation`] that stays in place, and that the MTL may write to.
pub struct Started(*mut Operation);

impl Started {
    /// One on `len` bytes, which lie in one piece unless there are `gaps`.
    pub fn new(len: usize, gaps: bool) -> Self {
        Lazy::force(&ATTACHED);
        let it = Box::into_raw(Box::new(Operation {
            head: RequestHead { ompi_request: ptr::null_mut(), on_complete },
            extra: [u64::MAX; _],
            convertor: [0; _],
            request: [0; _],
            datatype: [0; _],
            buffer: vec![0; len],
            converted: 0,
            complete: false,
        }));
        let flags = layout::CONVERTOR_IS_HOMOGENEOUS
            | layout::CONVERTOR_IS_SEND
            | if gaps { 0 } else { layout::DATATYPE_NO_GAPS };
        // SAFETY: the operation is new, and each offset is that of such a field of a convertor.
        unsafe {
            (*it).head.ompi_request = (&raw mut (*it).request).cast();
            let convertor = &raw mut (*it).convertor;
            let field = |offset| convertor.byte_add(offset);
            field(layout::convertor_flags).cast::<u32>().write(flags as u32);
            field(layout::convertor_local_size).cast::<usize>().write(len);
            field(layout::convertor_pDesc).cast::<*mut Room>().write(&raw mut (*it).datatype);
            field(layout::convertor_pBaseBuf).cast::<*mut u8>().write((*it).buffer.as_mut_ptr());
        }
        Self(it)
    }

    pub fn request(&self) -> RawRequest {
        self.0.cast()
    }

    pub fn convertor(&self) -> Convertor {
        // SAFETY: `new` prepared it. A use after the operation is dropped is a finding.
        unsafe { Convertor::new((&raw mut (*self.0).convertor).cast()) }
    }

    pub fn is_complete(&self) -> bool {
        // SAFETY: the operation lives until `self` is dropped.
        unsafe { (*self.0).complete }
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        // SAFETY: `new` made the box.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

unsafe extern "C" fn on_complete(head: *mut RequestHead) {
    // SAFETY: the head starts an operation, whose request has a status at that offset.
    let (it, count) = unsafe {
        let status = (*head).ompi_request.byte_add(layout::request_req_status).cast::<RawStatus>();
        let count = (*status).count;
        (&mut *head.cast::<Operation>(), count)
    };
    assert!(!std::mem::replace(&mut it.complete, true), "a request was completed twice");
    assert!(count <= it.buffer.len(), "a status counts more than the buffer holds");
}

unsafe extern "C" fn convert(
    raw: *mut c_void,
    bytes: *mut *mut u8,
    size: usize,
    pack: bool,
) -> usize {
    // SAFETY: the convertor is an operation's, and the caller has `size` bytes at `*bytes`.
    unsafe {
        let it = &mut *raw.byte_sub(offset_of!(Operation, convertor)).cast::<Operation>();
        let own = it.buffer[it.converted..][..size].as_mut_ptr();
        if pack {
            ptr::copy(own, *bytes, size)
        } else {
            ptr::copy(*bytes, own, size)
        }
        it.converted += size;
    }
    size
}

extern "C" fn process() -> Process {
    let name = ProcName { job: 1, rank: 0 };
    Process { name, architecture: 0, local_size: 1, job_size: 2, job_directory: ptr::null() }
}

static ATTACHED: Lazy<()> = Lazy::new(|| {
    extern "C" fn absent() {
        std::process::abort()
    }
    type Words = [extern "C" fn(); size_of::<Shim>() / size_of::<usize>()];
    // SAFETY: every field is a number or a pointer, and only the functions set here are called.
    unsafe {
        let rest = transmute::<Words, Shim>([absent; _]);
        let shim = Shim { stamp: shim::STAMP, process, convert, ..rest };
        assert!(shim::attach(Box::leak(Box::new(shim))));
    }
});
