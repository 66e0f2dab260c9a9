//! The structs of Open MPI's MTL interface (`ompi/mca/mtl/mtl.h`), checked against its headers,
//! and what the MTL needs from its shim.

use std::ffi::{c_int, c_void};

use super::layout::assert_layout;
use super::messages::{MessageShim, RawComm, RawMessage, RawStatus};

/// `mca_mtl_request_t`.
#[repr(C)]
pub struct RequestHead {
    pub ompi_request: *mut c_void,
    pub on_complete: unsafe extern "C" fn(*mut RequestHead),
}

type Module = *mut MtlTable;
pub type RawConvertor = *mut c_void;
pub type RawRequest = *mut RequestHead;

/// `mca_mtl_base_module_t`.
#[repr(C)]
#[rustfmt::skip]
pub struct MtlTable {
    pub max_contextid: c_int,
    pub max_tag: c_int,
    pub request_size: usize,
    pub flags: u32,
    pub add_procs: unsafe extern "C" fn(Module, usize, *const *const c_void) -> c_int,
    pub del_procs: unsafe extern "C" fn(Module, usize, *const *const c_void) -> c_int,
    pub finalize: unsafe extern "C" fn(Module) -> c_int,
    pub send: unsafe extern "C" fn(Module, RawComm, c_int, c_int, RawConvertor, c_int) -> c_int,
    pub isend: unsafe extern "C" fn(
        Module, RawComm, c_int, c_int, RawConvertor, c_int, bool, RawRequest,
    ) -> c_int,
    pub irecv:
        unsafe extern "C" fn(Module, RawComm, c_int, c_int, RawConvertor, RawRequest) -> c_int,
    pub iprobe:
        unsafe extern "C" fn(Module, RawComm, c_int, c_int, *mut c_int, *mut RawStatus) -> c_int,
    pub imrecv: unsafe extern "C" fn(Module, RawConvertor, *mut RawMessage, RawRequest) -> c_int,
    pub improbe: unsafe extern "C" fn(
        Module, RawComm, c_int, c_int, *mut c_int, *mut RawMessage, *mut RawStatus,
    ) -> c_int,
    pub cancel: unsafe extern "C" fn(Module, RawRequest, c_int) -> c_int,
    pub add_comm: unsafe extern "C" fn(Module, RawComm) -> c_int,
    pub del_comm: unsafe extern "C" fn(Module, RawComm) -> c_int,
}

assert_layout!(RequestHead, MTL_REQUEST_SIZE;
    ompi_request: mtl_request_ompi_req, on_complete: mtl_request_completion_callback);
assert_layout!(MtlTable, MTL_SIZE;
    max_contextid: mtl_max_contextid, max_tag: mtl_max_tag, request_size: mtl_request_size,
    flags: mtl_flags, add_procs: mtl_add_procs, del_procs: mtl_del_procs, finalize: mtl_finalize,
    send: mtl_send, isend: mtl_isend, irecv: mtl_irecv, iprobe: mtl_iprobe, imrecv: mtl_imrecv,
    improbe: mtl_improbe, cancel: mtl_cancel, add_comm: mtl_add_comm, del_comm: mtl_del_comm);

/// Open MPI's services for an MTL.
#[repr(C)]
pub struct MtlShim {
    /// If a buffered send is persistent and not empty, its copy in the attached buffer, from which
    /// its convertor is turned back to the user's data. Otherwise null.
    pub rewind_buffered: unsafe extern "C" fn(
        comm: *mut c_void,
        convertor: *mut c_void,
        request: *mut c_void,
    ) -> *mut c_void,
    pub messages: &'static MessageShim,
}
