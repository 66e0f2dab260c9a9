//! Put and get where a local buffer may be on a device. ob1 and osc/rdma pass those on as they are.

use std::ffi::{c_int, c_void};
use std::ptr;

use ferrule_link::Link;

use super::frag::TransferCallback;
use super::transfer;
use crate::ompi::btl::{Endpoint, ModuleTable, RawHandle, TransferDone};
use crate::ompi::{SUCCESS, device, entry, layout};

/// A transfer whose link sees a copy in host memory, which is the spare room of `host`.
struct Staged {
    host: Vec<u8>,
    size: usize,
    callback: TransferCallback,
}

pub(super) unsafe extern "C" fn put_or_get<L: Link, const PUT: bool>(
    table: *mut ModuleTable,
    endpoint: Endpoint,
    local: *mut u8,
    address: u64,
    handle: RawHandle,
    remote: RawHandle,
    size: usize,
    flags: c_int,
    order: c_int,
    function: Option<TransferDone>,
    context: *mut c_void,
    data: *mut c_void,
) -> c_int {
    // SAFETY: the arguments are Open MPI's. The box, and with it the copy, lasts until `done`,
    // which is called once unless the transfer is refused.
    entry(|| unsafe {
        let start = |local, handle, function, context| {
            transfer::put_or_get::<L, PUT>(
                table, endpoint, local, address, handle, remote, size, flags, order, function,
                context, data,
            )
        };
        if !device::holds(local) {
            return start(local, handle, function, context);
        }
        let mut host = Vec::new();
        if host.try_reserve_exact(size).is_err() {
            return layout::ERR_OUT_OF_RESOURCE;
        }
        let copy = host.as_mut_ptr();
        if PUT {
            device::copy(local, copy, size);
        }
        let callback = TransferCallback { function, local, handle, context, data };
        let staged = Box::into_raw(Box::new(Staged { host, size, callback }));
        let status = start(copy, ptr::null_mut(), Some(done::<PUT>), staged.cast());
        if status != SUCCESS {
            drop(Box::from_raw(staged));
        }
        status
    })
}

unsafe extern "C" fn done<const PUT: bool>(
    table: *mut ModuleTable,
    endpoint: Endpoint,
    _: *mut u8,
    _: RawHandle,
    staged: *mut c_void,
    _: *mut c_void,
    status: c_int,
) {
    // SAFETY: the context is the box of `put_or_get`, and Open MPI keeps its buffer until its own
    // callback, which has this signature.
    entry(|| unsafe {
        let Staged { host, size, callback } = *Box::from_raw(staged.cast());
        let TransferCallback { function, local, handle, context, data } = callback;
        if !PUT && status == SUCCESS {
            device::copy(host.as_ptr(), local, size);
        }
        drop(host);
        if let Some(function) = function {
            function(table, endpoint, local, handle, context, data, status);
        }
    });
}
