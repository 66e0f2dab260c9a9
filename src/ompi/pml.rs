//! The table of Open MPI's PML interface (`ompi/mca/pml/pml.h`), checked against its headers, and
//! what the PML needs from its shim.

use std::ffi::{c_int, c_void};

use super::layout::assert_layout;
use super::messages::{MessageShim, RawComm, RawDatatype, RawMessage, RawStatus};
use super::request::StartRequests;

type Procs = unsafe extern "C" fn(*const *const c_void, usize) -> c_int;
type Receive<Out> =
    unsafe extern "C" fn(*mut u8, usize, RawDatatype, c_int, c_int, RawComm, *mut Out) -> c_int;
type MatchedReceive<Out> =
    unsafe extern "C" fn(*mut u8, usize, RawDatatype, *mut RawMessage, *mut Out) -> c_int;
#[rustfmt::skip]
type StartSend = unsafe extern "C" fn(
    *mut u8, usize, RawDatatype, c_int, c_int, c_int, RawComm, *mut *mut c_void,
) -> c_int;
/// An entry that Open MPI does without, or calls only for fault tolerance.
type Unused = Option<extern "C" fn()>;

/// `mca_pml_base_module_t`.
#[repr(C)]
#[rustfmt::skip]
pub struct PmlTable {
    pub add_procs: Procs,
    pub del_procs: Procs,
    pub enable: extern "C" fn(bool) -> c_int,
    pub progress: Unused,
    pub add_comm: unsafe extern "C" fn(RawComm) -> c_int,
    pub del_comm: unsafe extern "C" fn(RawComm) -> c_int,
    #[cfg(ompi5)]
    pub revoke_comm: Unused,
    pub irecv_init: Receive<*mut c_void>,
    pub irecv: Receive<*mut c_void>,
    pub recv: Receive<RawStatus>,
    pub isend_init: StartSend,
    pub isend: StartSend,
    pub send:
        unsafe extern "C" fn(*mut u8, usize, RawDatatype, c_int, c_int, c_int, RawComm) -> c_int,
    pub iprobe: unsafe extern "C" fn(c_int, c_int, RawComm, *mut c_int, *mut RawStatus) -> c_int,
    pub probe: unsafe extern "C" fn(c_int, c_int, RawComm, *mut RawStatus) -> c_int,
    pub start: StartRequests,
    pub improbe: unsafe extern "C" fn(
        c_int, c_int, RawComm, *mut c_int, *mut RawMessage, *mut RawStatus,
    ) -> c_int,
    pub mprobe:
        unsafe extern "C" fn(c_int, c_int, RawComm, *mut RawMessage, *mut RawStatus) -> c_int,
    pub imrecv: MatchedReceive<*mut c_void>,
    pub mrecv: MatchedReceive<RawStatus>,
    pub dump: extern "C" fn(RawComm, c_int) -> c_int,
    #[cfg(not(ompi5))]
    pub ft_event: Unused,
    pub max_contextid: u32,
    pub max_tag: c_int,
    pub flags: c_int,
    #[cfg(ompi5)]
    pub get_transports: Unused,
}

assert_layout!(PmlTable, PML_SIZE;
    add_procs: pml_add_procs, del_procs: pml_del_procs, enable: pml_enable, progress: pml_progress,
    add_comm: pml_add_comm, del_comm: pml_del_comm, irecv_init: pml_irecv_init, irecv: pml_irecv,
    recv: pml_recv, isend_init: pml_isend_init, isend: pml_isend, send: pml_send,
    iprobe: pml_iprobe, probe: pml_probe, start: pml_start, improbe: pml_improbe,
    mprobe: pml_mprobe, imrecv: pml_imrecv, mrecv: pml_mrecv, dump: pml_dump,
    max_contextid: pml_max_contextid, max_tag: pml_max_tag, flags: pml_flags);

/// Open MPI's services for a PML.
#[repr(C)]
pub struct PmlShim {
    /// Fails, after a message, if one of the procs has chosen another PML.
    pub check_selected: unsafe extern "C" fn(procs: *const *const c_void, count: usize) -> c_int,
    /// Takes part of the buffer that the program attached, or returns NULL.
    pub take_buffered: unsafe extern "C" fn(comm: *mut c_void, size: usize) -> *mut u8,
    pub release_buffered: unsafe extern "C" fn(comm: *mut c_void, space: *mut u8),
    /// Takes or drops a reference.
    pub hold_datatype: unsafe extern "C" fn(datatype: *const c_void, hold: bool),
    pub messages: &'static MessageShim,
}
