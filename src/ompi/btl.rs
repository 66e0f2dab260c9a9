//! The structs of Open MPI's BTL interface (`opal/mca/btl/btl.h`), checked against its headers.

use std::ffi::{c_char, c_int, c_void};

use ferrule_base::Access;

use super::layout::{self, assert_layout};

/// Opaque to Open MPI, which only compares it.
pub type Endpoint = *mut c_void;
/// A registration handle.
pub type RawHandle = *mut c_void;
type M = *mut ModuleTable;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Segment {
    pub address: *mut u8,
    pub len: u64,
}

pub type SendDone = unsafe extern "C" fn(M, Endpoint, *mut Descriptor, c_int);
pub type TransferDone =
    unsafe extern "C" fn(M, Endpoint, *mut u8, RawHandle, *mut c_void, *mut c_void, c_int);
pub type OnError = unsafe extern "C" fn(M, i32, *mut c_void, *const c_char);

/// `mca_btl_base_descriptor_t`.
#[repr(C)]
pub struct Descriptor {
    /// Only a descriptor's BTL may link it into a list, and ours never does.
    list_item: std::mem::MaybeUninit<[u8; layout::LIST_ITEM_SIZE]>,
    pub segments: *mut Segment,
    pub segment_count: usize,
    pub on_done: Option<SendDone>,
    pub callback_data: *mut c_void,
    pub context: *mut c_void,
    pub flags: u32,
    pub order: u8,
}

impl Descriptor {
    #[inline(always)]
    pub fn new(segments: *mut Segment, flags: u32) -> Self {
        Self {
            list_item: std::mem::MaybeUninit::uninit(),
            segments,
            segment_count: 1,
            on_done: None,
            callback_data: std::ptr::null_mut(),
            context: std::ptr::null_mut(),
            flags,
            order: layout::NO_ORDER as u8,
        }
    }
}

/// `mca_btl_base_receive_descriptor_t`.
#[cfg(ompi5)]
#[repr(C)]
pub struct Received {
    pub endpoint: Endpoint,
    pub segments: *const Segment,
    pub segment_count: usize,
    pub tag: u8,
    pub callback_data: *mut c_void,
}

#[cfg(ompi5)]
pub type OnReceive = unsafe extern "C" fn(M, *const Received);
#[cfg(not(ompi5))]
pub type OnReceive = unsafe extern "C" fn(M, u8, *mut Descriptor, *mut c_void);

/// `mca_btl_active_message_callback_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Trigger {
    pub on_receive: Option<OnReceive>,
    pub callback_data: *mut c_void,
}

type Procs = *const *const c_void;
type Opaque = *mut c_void;
type Done = Option<TransferDone>;

#[rustfmt::skip]
type PutOrGet = unsafe extern "C" fn(
    M, Endpoint, *mut u8, u64, RawHandle, RawHandle, usize, c_int, c_int, Done, Opaque, Opaque,
) -> c_int;

/// `mca_btl_base_module_t`.
#[repr(C)]
#[rustfmt::skip]
pub struct ModuleTable {
    pub component: *const c_void,
    pub eager_limit: usize,
    pub rndv_eager_limit: usize,
    pub max_send_size: usize,
    pub rdma_pipeline_send_length: usize,
    pub rdma_pipeline_frag_size: usize,
    pub min_rdma_pipeline_size: usize,
    pub exclusivity: u32,
    pub latency: u32,
    pub bandwidth: u32,
    pub flags: u32,
    pub atomic_flags: u32,
    pub registration_handle_size: usize,
    pub get_limit: usize,
    pub get_alignment: usize,
    pub put_limit: usize,
    pub put_alignment: usize,
    pub get_local_registration_threshold: usize,
    pub put_local_registration_threshold: usize,
    pub add_procs: unsafe extern "C" fn(M, usize, Procs, *mut Endpoint, Opaque) -> c_int,
    pub del_procs: unsafe extern "C" fn(M, usize, Procs, *mut Endpoint) -> c_int,
    pub register: unsafe extern "C" fn(M, u8, Option<OnReceive>, Opaque) -> c_int,
    pub finalize: unsafe extern "C" fn(M) -> c_int,
    pub alloc: unsafe extern "C" fn(M, Endpoint, u8, usize, u32) -> *mut Descriptor,
    pub free: unsafe extern "C" fn(M, *mut Descriptor) -> c_int,
    pub prepare_src:
        unsafe extern "C" fn(M, Endpoint, Opaque, u8, usize, *mut usize, u32) -> *mut Descriptor,
    pub send: unsafe extern "C" fn(M, Endpoint, *mut Descriptor, u8) -> c_int,
    pub sendi: unsafe extern "C" fn(
        M, Endpoint, Opaque, *mut u8, usize, usize, u8, u32, u8, *mut *mut Descriptor,
    ) -> c_int,
    pub put: PutOrGet,
    pub get: PutOrGet,
    pub dump: unsafe extern "C" fn(M, Endpoint, c_int),
    /// NULL: without `ATOMIC_OPS`, Open MPI uses the fetching form.
    pub atomic_op: *const c_void,
    pub atomic_fop: unsafe extern "C" fn(
        M, Endpoint, *mut u8, u64, RawHandle, RawHandle, c_int, u64, c_int, c_int, Done, Opaque,
        Opaque,
    ) -> c_int,
    pub atomic_cswap: unsafe extern "C" fn(
        M, Endpoint, *mut u8, u64, RawHandle, RawHandle, u64, u64, c_int, c_int, Done, Opaque,
        Opaque,
    ) -> c_int,
    pub register_mem: unsafe extern "C" fn(M, Endpoint, *mut u8, usize, u32) -> RawHandle,
    pub deregister_mem: unsafe extern "C" fn(M, RawHandle) -> c_int,
    pub mpool: *const c_void,
    pub register_error: unsafe extern "C" fn(M, Option<OnError>) -> c_int,
    #[cfg(not(ompi5))]
    pub ft_event: extern "C" fn(c_int) -> c_int,
    /// Limits for device buffers, zero because Open MPI stages those.
    pub device_limits: [usize; layout::BTL_DEVICE_FIELDS],
    /// NULL, so that osc/rdma waits for callbacks and drives all progress.
    pub flush: *const c_void,
    pub padding: [u8; 256],
}

assert_layout!(Segment, SEGMENT_SIZE; address: segment_seg_addr, len: segment_seg_len);
assert_layout!(Trigger, TRIGGER_SIZE; on_receive: trigger_cbfunc, callback_data: trigger_cbdata);
assert_layout!(Descriptor, DESCRIPTOR_SIZE;
    segments: descriptor_des_segments, segment_count: descriptor_des_segment_count,
    on_done: descriptor_des_cbfunc, callback_data: descriptor_des_cbdata,
    context: descriptor_des_context, flags: descriptor_des_flags, order: descriptor_order);
#[cfg(ompi5)]
assert_layout!(Received, RECEIVED_SIZE;
    endpoint: received_endpoint, segments: received_des_segments,
    segment_count: received_des_segment_count, tag: received_tag, callback_data: received_cbdata);
#[cfg(not(ompi5))]
assert_layout!(ModuleTable, MODULE_SIZE; ft_event: module_ft_event);
assert_layout!(ModuleTable, MODULE_SIZE;
    component: module_component, eager_limit: module_eager_limit,
    rndv_eager_limit: module_rndv_eager_limit, max_send_size: module_max_send_size,
    rdma_pipeline_send_length: module_rdma_pipeline_send_length,
    rdma_pipeline_frag_size: module_rdma_pipeline_frag_size,
    min_rdma_pipeline_size: module_min_rdma_pipeline_size, exclusivity: module_exclusivity,
    latency: module_latency, bandwidth: module_bandwidth, flags: module_flags,
    atomic_flags: module_atomic_flags, registration_handle_size: module_registration_handle_size,
    get_limit: module_get_limit, get_alignment: module_get_alignment, put_limit: module_put_limit,
    put_alignment: module_put_alignment,
    get_local_registration_threshold: module_get_local_registration_threshold,
    put_local_registration_threshold: module_put_local_registration_threshold,
    add_procs: module_add_procs, del_procs: module_del_procs, register: module_register,
    finalize: module_finalize, alloc: module_alloc, free: module_free,
    prepare_src: module_prepare_src, send: module_send, sendi: module_sendi, put: module_put,
    get: module_get, dump: module_dump, atomic_op: module_atomic_op, atomic_fop: module_atomic_fop,
    atomic_cswap: module_atomic_cswap, register_mem: module_register_mem,
    deregister_mem: module_deregister_mem, mpool: module_mpool,
    register_error: module_register_error, flush: module_flush);

const _: () = assert!(
    Access::LOCAL_WRITE.bits() as usize == layout::LOCAL_WRITE
        && Access::REMOTE_READ.bits() as usize == layout::REMOTE_READ
        && Access::REMOTE_WRITE.bits() as usize == layout::REMOTE_WRITE
        && Access::REMOTE_ATOMIC.bits() as usize == layout::REMOTE_ATOMIC
);
