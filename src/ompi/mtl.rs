//! The structs of Open MPI's MTL interface (`ompi/mca/mtl/mtl.h`), checked against its headers,
//! and what the MTL needs from its shim.

use std::ffi::{c_int, c_void};

use ferrule_base::ProcName;

use super::layout::assert_layout;
use super::pml::PmlShim;

/// `mca_mtl_request_t`.
#[repr(C)]
pub struct RequestHead {
    pub ompi_request: *mut c_void,
    pub on_complete: unsafe extern "C" fn(*mut RequestHead),
}

/// `ompi_status_public_t`.
#[repr(C)]
pub struct RawStatus {
    pub source: c_int,
    pub tag: c_int,
    pub error: c_int,
    pub cancelled: c_int,
    pub count: usize,
}

type Module = *mut MtlTable;
pub type RawComm = *mut c_void;
pub type RawConvertor = *mut c_void;
pub type RawMessage = *mut c_void;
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
assert_layout!(RawStatus, STATUS_SIZE;
    source: status_MPI_SOURCE, tag: status_MPI_TAG, error: status_MPI_ERROR,
    cancelled: status__cancelled, count: status__ucount);
assert_layout!(MtlTable, MTL_SIZE;
    max_contextid: mtl_max_contextid, max_tag: mtl_max_tag, request_size: mtl_request_size,
    flags: mtl_flags, add_procs: mtl_add_procs, del_procs: mtl_del_procs, finalize: mtl_finalize,
    send: mtl_send, isend: mtl_isend, irecv: mtl_irecv, iprobe: mtl_iprobe, imrecv: mtl_imrecv,
    improbe: mtl_improbe, cancel: mtl_cancel, add_comm: mtl_add_comm, del_comm: mtl_del_comm);

/// What never changes in a communicator.
#[repr(C)]
pub struct CommFacts {
    /// This process's number for it.
    pub index: u32,
    /// Whether its other ranks have the same number. If not, they share `extended_id`.
    pub shared_index: bool,
    pub extended_id: [u64; 2],
    pub rank: u32,
    /// The size of the group that sources and destinations are ranks of.
    pub peers: u32,
}

/// Open MPI's services for an MTL.
#[repr(C)]
pub struct MtlShim {
    pub facts: unsafe extern "C" fn(comm: *mut c_void) -> CommFacts,
    pub peer: unsafe extern "C" fn(comm: *mut c_void, rank: c_int) -> ProcName,
    /// Whether an `ompi_request_t` has been started and is not complete.
    pub is_pending: unsafe extern "C" fn(request: *mut c_void) -> bool,
    /// Whether a buffered send is persistent and not empty. If so, its convertor is turned from
    /// the copy in the attached buffer back to the user's data.
    pub rewind_buffered: unsafe extern "C" fn(
        comm: *mut c_void,
        convertor: *mut c_void,
        request: *mut c_void,
    ) -> bool,
    /// `MPI_MESSAGE_NULL`.
    pub no_message: *mut c_void,
    /// Makes an `ompi_message_t` that holds `content`, or returns NULL.
    pub wrap_message: unsafe extern "C" fn(
        comm: *mut c_void,
        source: c_int,
        length: usize,
        content: *mut c_void,
    ) -> *mut c_void,
    /// Frees an `ompi_message_t`, and returns its content.
    pub unwrap_message: unsafe extern "C" fn(message: *mut c_void) -> *mut c_void,
    pub pml: *const PmlShim,
}

// SAFETY: the tables are constant, and `no_message` is only ever compared by Open MPI.
unsafe impl Sync for MtlShim {}
