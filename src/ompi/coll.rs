//! What the coll component's shim and the library give each other (`ompi/mca/coll/coll.h`).

use std::ffi::{c_char, c_int, c_void};

/// The entries of a module that Ferrule has, in the order of `ENTRIES` in `ompi-shim/coll.c`.
pub const COLL_ENTRIES: usize = 20;

/// A function of another module's, which is called with that module.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CollEntry {
    pub function: *const c_void,
    pub module: *mut c_void,
}

/// An operation on a datatype.
#[repr(C)]
pub struct OpFacts {
    /// An `ompi_op_type` and an `OMPI_OP_BASE_TYPE`, or -1 unless both are predefined.
    pub op: i16,
    pub element: i16,
    pub commutes: bool,
}

/// Open MPI's services for collectives. A `request` is an `ompi_request_t`, and a `collective` an
/// `ompi_coll_base_nbc_request_t`.
#[repr(C)]
pub struct CollShim {
    /// The tag of blocking collectives' messages.
    pub tag: c_int,
    /// Whether a waiting rank gives its core away, as it does when there are too few.
    pub yields: *const bool,
    /// `MPI_BYTE`.
    pub byte: *const c_void,
    pub reserve_tag: unsafe extern "C" fn(comm: *mut c_void) -> c_int,
    pub name_of: unsafe extern "C" fn(comm: *mut c_void) -> *const c_char,
    /// Returns an `opal_proc_t`.
    pub proc_of: unsafe extern "C" fn(comm: *mut c_void, rank: c_int) -> *const c_void,
    /// Starts to send or receive bytes through the PML, or returns NULL.
    pub transfer: unsafe extern "C" fn(
        bytes: *mut u8,
        len: usize,
        peer: c_int,
        tag: c_int,
        comm: *mut c_void,
        sends: bool,
    ) -> *mut c_void,
    /// If the request is complete, frees it and stores its error code.
    pub test: unsafe extern "C" fn(request: *mut c_void, error: *mut c_int) -> bool,
    pub classify: unsafe extern "C" fn(op: *mut c_void, datatype: *const c_void) -> OpFacts,
    /// Computes `target = source op target`.
    pub reduce: unsafe extern "C" fn(
        op: *mut c_void,
        source: *const u8,
        target: *mut u8,
        count: usize,
        datatype: *const c_void,
    ),
    pub construct: unsafe extern "C" fn(
        collective: *mut c_void,
        start: unsafe extern "C" fn(count: usize, collectives: *mut *mut c_void) -> c_int,
        free: unsafe extern "C" fn(collective: *mut *mut c_void) -> c_int,
    ),
    /// Makes it inactive, and has it hold the communicator, and the operation and the datatype
    /// unless they are NULL.
    pub open: unsafe extern "C" fn(
        collective: *mut c_void,
        comm: *mut c_void,
        op: *mut c_void,
        datatype: *const c_void,
        is_persistent: bool,
    ),
    pub activate: unsafe extern "C" fn(collective: *mut c_void),
    pub complete: unsafe extern "C" fn(collective: *mut c_void, error: c_int),
    /// Unless it is pending, lets go of what `open` was given and stores `MPI_REQUEST_NULL`.
    pub close: unsafe extern "C" fn(
        collective: *mut *mut c_void,
        op: *mut c_void,
        datatype: *const c_void,
    ) -> bool,
}

// SAFETY: the table is constant, and only Open MPI writes to what it points at.
unsafe impl Sync for CollShim {}
