//! The objects that pass through the PML and the MTL, and what both need from their shims.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};

use ferrule_base::sync::Published;
use ferrule_base::{ProcName, Span};
use parking_lot::Mutex;

use super::layout::{self, assert_layout};

pub type RawComm = *mut c_void;
pub type RawDatatype = *const c_void;
pub type RawMessage = *mut c_void;

/// `ompi_status_public_t`.
#[repr(C)]
pub struct RawStatus {
    pub source: c_int,
    pub tag: c_int,
    pub error: c_int,
    pub cancelled: c_int,
    pub count: usize,
}

assert_layout!(RawStatus, STATUS_SIZE;
    source: status_MPI_SOURCE, tag: status_MPI_TAG, error: status_MPI_ERROR,
    cancelled: status__cancelled, count: status__ucount);

/// What never changes in a communicator.
#[repr(C)]
pub struct CommFacts {
    /// This process's number for it.
    pub index: u32,
    /// Whether its other ranks have the same number. If not, they share `extended_id`.
    pub shared_index: bool,
    pub extended_id: [u64; 2],
    /// A digest of the names of its ranks, in both groups.
    pub members: u64,
    pub rank: u32,
    /// The size of the group that sources and destinations are ranks of.
    pub peers: u32,
}

/// Open MPI's services for matched messages. A `request` is an `ompi_request_t`.
#[repr(C)]
pub struct MessageShim {
    pub facts: unsafe extern "C" fn(comm: *mut c_void) -> CommFacts,
    pub peer: unsafe extern "C" fn(comm: *mut c_void, rank: c_int) -> ProcName,
    /// A C string, or NULL.
    pub name_of: unsafe extern "C" fn(comm: *mut c_void) -> *const c_char,
    /// The collective that Open MPI's components use a negative tag for, as a static C string.
    pub collective_of: extern "C" fn(tag: c_int) -> *const c_char,
    /// `MPI_MESSAGE_NULL`.
    pub no_message: *mut c_void,
    /// Makes an `ompi_message_t` that holds `content` and its communicator, or returns NULL.
    pub wrap_message: unsafe extern "C" fn(
        comm: *mut c_void,
        source: c_int,
        length: usize,
        content: *mut c_void,
    ) -> *mut c_void,
    /// Frees an `ompi_message_t`, lets its communicator go, and returns its content.
    pub unwrap_message: unsafe extern "C" fn(message: *mut c_void) -> *mut c_void,
    /// The request that stands for every send that is already over.
    pub finished: *mut c_void,
    /// `MPI_REQUEST_NULL`.
    pub no_request: *mut c_void,
    /// Whether a waiting rank gives its core away, as it does when there are too few.
    pub yields: *const bool,
    pub construct: unsafe extern "C" fn(request: *mut c_void),
    /// Whether a request has been started and is not complete.
    pub is_pending: unsafe extern "C" fn(request: *mut c_void) -> bool,
    pub complete: unsafe extern "C" fn(request: *mut c_void),
    pub wait: unsafe extern "C" fn(request: *mut c_void),
    /// Drops a request's Fortran handle and its hold on its communicator.
    pub retire: unsafe extern "C" fn(request: *mut c_void),
    /// Whether the job is to outlive its ranks, by `mpi_ft_enable`.
    pub is_fault_tolerant: extern "C" fn() -> bool,
}

// SAFETY: the table is constant, and only Open MPI writes to what it points at.
unsafe impl Sync for MessageShim {}

static SERVICES: Published<MessageShim> = Published::null();

pub fn attach(services: &'static MessageShim) {
    SERVICES.set(services);
}

#[inline(always)]
pub fn services() -> &'static MessageShim {
    // SAFETY: `attach` stored a static reference.
    unsafe { SERVICES.get().as_ref() }.expect("the PML or the MTL has started")
}

/// The address of the communicator that has each context.
static COMMS: Mutex<BTreeMap<u32, usize>> = Mutex::new(BTreeMap::new());

/// # Safety
/// A communicator lives until its context is given `None`.
pub unsafe fn set_owner(context: u32, comm: Option<RawComm>) {
    match comm {
        Some(comm) => COMMS.lock().insert(context, comm.expose_provenance()),
        None => COMMS.lock().remove(&context),
    };
}

pub fn describe_envelope(context: u32, tag: Option<c_int>) -> String {
    let comms = COMMS.lock();
    // SAFETY: the promise of `set_owner`'s caller, and both calls give NULL or a C string.
    let (name, collective) = unsafe {
        let text = |it: *const c_char| it.as_ref().map(|it| CStr::from_ptr(it).to_string_lossy());
        let comm = comms.get(&context).map(|&it| std::ptr::with_exposed_provenance_mut(it));
        let collective = tag.filter(|&tag| tag < 0).map(|tag| (services().collective_of)(tag));
        (comm.and_then(|comm| text((services().name_of)(comm))), collective.and_then(text))
    };
    let what = match (collective, tag) {
        (Some(collective), _) => format!("in {collective}"),
        (None, Some(tag)) => format!("tag {tag}"),
        (None, None) => "any tag".into(),
    };
    match name.filter(|name| !name.is_empty()) {
        Some(name) => format!("{what}, context {context} ({name})"),
        None => format!("{what}, context {context}"),
    }
}

/// # Safety
/// `object` is live and has a field of type `T` at `offset`.
#[inline(always)]
pub unsafe fn field<T>(object: *const c_void, offset: usize) -> *mut T {
    // SAFETY: the caller's promise.
    unsafe { object.byte_add(offset) }.cast_mut().cast()
}

/// The bytes of `count` items, if they lie in one piece.
///
/// # Safety
/// The arguments are those of an MPI call, and the span is used only until that operation ends.
#[inline(always)]
pub unsafe fn contiguous(buffer: *mut u8, count: usize, datatype: RawDatatype) -> Option<Span> {
    // SAFETY: the caller's promise, and the offsets come from the headers.
    unsafe {
        let flags = usize::from(*field::<u16>(datatype, layout::datatype_flags));
        if flags & layout::DATATYPE_NO_GAPS == 0 {
            std::hint::cold_path();
            if flags & layout::DATATYPE_CONTIGUOUS == 0 || count != 1 {
                return None;
            }
        }
        let start = buffer.wrapping_offset(*field(datatype, layout::datatype_true_lb));
        Some(Span::new(start, count * *field::<usize>(datatype, layout::datatype_size)))
    }
}
