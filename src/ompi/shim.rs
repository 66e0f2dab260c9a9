//! The table through which the library calls Open MPI, so that it links against none of it.

use std::ffi::{c_char, c_int, c_void};

use ferrule_base::ProcName;
use ferrule_base::sync::Published;

use super::layout;

/// What Open MPI knows of this process.
#[repr(C)]
pub struct Process {
    pub name: ProcName,
    pub architecture: u32,
    pub local_size: u32,
    pub local_rank: u32,
    pub job_size: u32,
    /// The job's directory on this host, which the launcher removes; or NULL.
    pub job_directory: *const c_char,
}

/// One number over all ranks.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Spread {
    pub sum: f64,
    pub least: f64,
    pub most: f64,
    pub least_rank: c_int,
    pub most_rank: c_int,
}

/// Open MPI's services for the memory of GPUs.
#[repr(C)]
pub struct DeviceShim {
    /// Whether a buffer can be on a device. Only then may the others be called.
    pub start: extern "C" fn() -> bool,
    pub stop: extern "C" fn(),
    pub holds: extern "C" fn(address: usize) -> bool,
    /// Copies between any two kinds of memory, and says whether that worked.
    pub copy: unsafe extern "C" fn(to: *mut u8, from: *const u8, size: usize) -> bool,
    /// Pins host memory for good, if the driver can.
    pub pin: unsafe extern "C" fn(start: *mut u8, size: usize),
}

/// A request's `req_cancel`.
pub type Cancel = unsafe extern "C" fn(request: *mut c_void, complete: c_int) -> c_int;
/// Calls `cancel` with the other arguments, when that is safe.
pub type CancelGuard =
    unsafe extern "C" fn(cancel: Cancel, request: *mut c_void, complete: c_int) -> c_int;

/// Open MPI's services. A `proc` is an `opal_proc_t`.
#[repr(C)]
pub struct Shim {
    /// A digest of the layouts that the shim was compiled with.
    pub stamp: u64,
    /// `mca_btl_base_active_message_trigger`.
    pub triggers: *const c_void,
    /// `opal_datatype_basicDatatypes`.
    pub basic_types: *const *const c_void,
    /// `opal_uses_threads`.
    pub uses_threads: *mut bool,
    pub process: extern "C" fn() -> Process,
    pub name_of: unsafe extern "C" fn(proc: *const c_void) -> ProcName,
    /// Makes the proc if Open MPI has not met it yet.
    pub proc_of: extern "C" fn(name: ProcName) -> *mut c_void,
    pub is_local: unsafe extern "C" fn(proc: *const c_void) -> bool,
    /// Returns a string from `malloc`, or NULL.
    pub host_of: unsafe extern "C" fn(proc: *const c_void) -> *mut c_char,
    /// The procs of this job that exist so far, those of this host among them, from `malloc`.
    pub known_procs: unsafe extern "C" fn(count: *mut usize) -> *mut *mut c_void,
    /// Registers a text parameter unless it exists. Open MPI keeps its value at `storage`.
    /// Returns 0 if that is the default, and more for a source that overrides more.
    pub param: unsafe extern "C" fn(
        framework: *const c_char,
        component: *const c_char,
        name: *const c_char,
        initial: *const c_char,
        help: *const c_char,
        storage: *mut *mut c_char,
    ) -> u8,
    /// The parameter files that Open MPI read, with commas or colons between them; or NULL.
    pub param_files: extern "C" fn() -> *const c_char,
    /// What was set for a parameter of btl/tcp, from `malloc`; or NULL.
    pub btl_tcp_setting: unsafe extern "C" fn(name: *const c_char, is_number: bool) -> *mut c_char,
    /// Registers an MPI_T variable.
    pub counter: unsafe extern "C" fn(
        component: *const c_void,
        name: *const c_char,
        help: *const c_char,
        value: *mut u64,
    ),
    pub publish: unsafe extern "C" fn(key: *const c_char, record: *const u8, size: usize) -> bool,
    /// Returns a record from `malloc`, or NULL.
    pub lookup:
        unsafe extern "C" fn(peer: ProcName, key: *const c_char, size: *mut usize) -> *mut u8,
    /// Adds or removes a progress hook.
    pub set_progress: extern "C" fn(hook: extern "C" fn() -> c_int, on: bool),
    /// `opal_progress`.
    pub progress: extern "C" fn(),
    /// Packs or unpacks up to `size` bytes, and returns how many, or `SIZE_MAX` on an error.
    /// Packing contiguous data with a NULL `*buffer` stores the data's address there.
    pub convert: unsafe extern "C" fn(
        convertor: *mut c_void,
        buffer: *mut *mut u8,
        size: usize,
        packing: bool,
    ) -> usize,
    /// NULL if this Open MPI knows only host memory.
    pub devices: Option<&'static DeviceShim>,
    pub set_bit: unsafe extern "C" fn(bitmap: *mut c_void, bit: c_int),
    /// Has `watcher` told of memory that is being unmapped. A process has one watcher.
    pub watch_memory: extern "C" fn(watcher: extern "C" fn(start: usize, size: usize)) -> bool,
    /// Has pml/ob1 print the unmatched receives and messages of `MPI_COMM_WORLD`, if that is safe.
    pub dump_matching: extern "C" fn(),
    /// Has every cancel of one of pml/ob1's receives go through `guard`. Only the first call counts.
    pub guard_cancels: extern "C" fn(guard: CancelGuard),
    /// Whether `MPI_Finalize` would hold every other rank of the job until this one calls it.
    pub holds_back_job: extern "C" fn() -> bool,
    /// Whether `MPI_Finalize` is closing the components, after its fence.
    pub is_past_last_fence: extern "C" fn() -> bool,
    /// Whether the launcher has said that ranks may end without `MPI_Finalize`.
    pub launcher_lets_ranks_go: extern "C" fn() -> bool,
    /// Whether a communicator has `peer` as a member.
    pub is_connected: extern "C" fn(peer: ProcName) -> bool,
    /// Whether pml/ob1 would go on after losing a peer: under ULFM, or late in 5.0's `MPI_Finalize`.
    pub outlives_peers: extern "C" fn() -> bool,
    /// Has `call` run at the start of `MPI_Finalize`.
    pub at_finalize: extern "C" fn(call: extern "C" fn()),
    /// A collective on `MPI_COMM_WORLD`, whose rank 0 gets the results. Returns whether it worked.
    pub spread: unsafe extern "C" fn(own: *const f64, count: usize, all: *mut Spread) -> bool,
    /// Ends every rank of the job.
    pub end_job: extern "C" fn(),
}

/// What [`Shim::stamp`] has to be.
pub(crate) const STAMP: u64 = layout::STAMP.wrapping_mul(31).wrapping_add(size_of::<Shim>() as u64);

static SHIM: Published<Shim> = Published::null();

/// Keeps `shim` if it was built with the library's layouts.
///
/// # Safety
/// `shim` and its functions stay valid for the life of the process.
pub unsafe fn attach(shim: *const Shim) -> bool {
    // SAFETY: the caller's promise. The stamp comes first in every version of the table.
    let stamp = unsafe { (*shim).stamp };
    let fits = stamp == STAMP;
    if fits {
        SHIM.set(shim);
    }
    fits
}

/// The services, if the library runs inside Open MPI.
#[inline(always)]
pub fn attached() -> Option<&'static Shim> {
    // SAFETY: `attach` stored a table that lives for good.
    unsafe { SHIM.get().as_ref() }
}

#[inline(always)]
pub fn shim() -> &'static Shim {
    attached().expect("a shim attached the library")
}
