//! The entries for registered memory, put, get and atomics.

use std::ffi::{c_int, c_void};
use std::ptr;

use ferrule_base::{
    Access, Action, Atomic, AtomicOp, Atomics, LocalBuffer, Runtime, Span, Transfer,
};
use ferrule_engine::rma;
use ferrule_engine::worker::Receiver;
use ferrule_link::Link;

use super::frag::TransferCallback;
use super::key::{Registered, RemoteKey};
use super::module::{Module, peer_of};
use crate::ompi::btl::{Endpoint, ModuleTable, RawHandle, TransferDone};
use crate::ompi::{RUNTIME, SUCCESS, entry, layout};

/// With this many transfers outstanding, a window's next one is refused, and osc/rdma makes
/// progress until it is taken. Those of pml/ob1 are bounded by the program's own requests.
const MOST_TRANSFERS: usize = 4096;

pub(super) fn atomic_flags(atomics: Atomics) -> u32 {
    let always = layout::ATOMIC_SUPPORTS_ADD | layout::ATOMIC_SUPPORTS_CSWAP;
    let by_processor = layout::ATOMIC_SUPPORTS_AND
        | layout::ATOMIC_SUPPORTS_OR
        | layout::ATOMIC_SUPPORTS_XOR
        | layout::ATOMIC_SUPPORTS_SWAP
        | layout::ATOMIC_SUPPORTS_32BIT;
    (always | if atomics == Atomics::Emulated { by_processor } else { 0 }) as u32
}

pub(super) unsafe extern "C" fn register_mem<L: Link>(
    table: *mut ModuleTable,
    _: Endpoint,
    start: *mut u8,
    size: usize,
    access: u32,
) -> RawHandle {
    entry(|| {
        // SAFETY: Open MPI passes the table that this function is in, and keeps the memory until
        // it deregisters it.
        let (module, memory) = unsafe { (Module::<L>::of(table), Span::new(start, size)) };
        let access = Access::from_bits_truncate(access);
        module.rma.target.register(&*module.link, memory, access).map_or(ptr::null_mut(), |it| {
            Box::into_raw(Box::new(Registered::new(it, memory, access))).cast()
        })
    })
}

pub(super) unsafe extern "C" fn deregister_mem<L: Link>(
    table: *mut ModuleTable,
    handle: RawHandle,
) -> c_int {
    // SAFETY: Open MPI passes the table that this function is in, and gives back, once, a handle
    // from `register_mem`.
    entry(|| unsafe {
        let module = Module::<L>::of(table);
        module
            .rma
            .target
            .deregister(&*module.link, Box::<Registered>::from_raw(handle.cast()).registration)
    });
    SUCCESS
}

/// The arguments that put, get and the atomics share.
struct Call {
    table: *mut ModuleTable,
    endpoint: Endpoint,
    remote_address: u64,
    remote_handle: RawHandle,
    callback: TransferCallback,
}

impl Call {
    /// # Safety
    /// The fields are as Open MPI passed them to a function of a `Module<L>`, and the local
    /// buffer has `size` bytes.
    unsafe fn start<L: Link>(self, action: Action, size: usize) -> c_int {
        // SAFETY: the caller's promise. The remote handle is NULL or a copy, which needs no
        // alignment; the local one is NULL or ours; Open MPI keeps the buffer until the callback.
        let (module, remote, registration, local) = unsafe {
            (
                Module::<L>::of(self.table),
                RemoteKey::read(self.remote_handle.cast()),
                self.callback.handle.cast::<Registered>().as_ref(),
                Span::new(self.callback.local, size),
            )
        };
        if remote.is_some_and(RemoteKey::is_window)
            && module.front.transfers.get() >= MOST_TRANSFERS
        {
            return layout::ERR_OUT_OF_RESOURCE;
        }
        let Some(frag) = module.front.pool.take(&module.front, 0, 0) else {
            return layout::ERR_OUT_OF_RESOURCE;
        };
        module.front.transfers.add(1);
        let done = frag.into_token(self.endpoint, Some(self.callback));
        // SAFETY: this token brings the callback.
        let mut local = unsafe { LocalBuffer::new(action, local, Some(done)) };
        let (peer, remote) = if let Some(key) = remote {
            (peer_of(self.endpoint), key.at(self.remote_address, size))
        } else {
            // osc/rdma leaves out the handle for memory that it has mapped in this very process.
            // SAFETY: that memory is part of a window, and was checked against its bounds.
            let target = unsafe { Span::new(self.remote_address as *mut u8, size) };
            let word = matches!(action, Action::Atomic(_)).then_some(target);
            let Some(own) =
                word.and_then(|word| module.rma.target.adapter_handle(&*module.link, word))
            else {
                // SAFETY: as above.
                unsafe { rma::perform(&mut local, target) };
                local.finish().into_iter().for_each(|token| module.done(token, Ok(())));
                return SUCCESS;
            };
            (RUNTIME.peer(RUNTIME.me()), own.at(self.remote_address))
        };
        let transfer = Transfer {
            local,
            local_pin: registration.and_then(|it| Some(it.registration.pin?.local)),
            remote,
        };
        module.front.departures.require(peer);
        module.rma.origin.start(&*module.link, peer, transfer);
        SUCCESS
    }

    /// # Safety
    /// As for [`start`](Self::start), with a local buffer of the width that `flags` give.
    unsafe fn start_atomic<L: Link>(self, atomic: Atomic, flags: c_int) -> c_int {
        let width = if flags as usize & layout::ATOMIC_FLAG_32BIT != 0 { 4 } else { 8 };
        // SAFETY: the caller's promise.
        let by_adapter = unsafe { Module::<L>::of(self.table) }.link.atomics() == Atomics::Adapter;
        let adapter_can = width == 8 && matches!(atomic.op, AtomicOp::Add | AtomicOp::CompareSwap);
        let moves_bits = matches!(atomic.op, AtomicOp::Swap | AtomicOp::CompareSwap);
        let float = flags as usize & layout::ATOMIC_FLAG_FLOAT != 0;
        if float && !moves_bits || by_adapter && !adapter_can {
            return layout::ERR_NOT_SUPPORTED;
        }
        // SAFETY: the caller's promise.
        unsafe { self.start::<L>(Action::Atomic(atomic), width) }
    }
}

pub(super) unsafe extern "C" fn put_or_get<L: Link, const PUT: bool>(
    table: *mut ModuleTable,
    endpoint: Endpoint,
    local: *mut u8,
    remote_address: u64,
    handle: RawHandle,
    remote_handle: RawHandle,
    size: usize,
    _flags: c_int,
    _order: c_int,
    function: Option<TransferDone>,
    context: *mut c_void,
    data: *mut c_void,
) -> c_int {
    let callback = TransferCallback { function, local, handle, context, data };
    let call = Call { table, endpoint, remote_address, remote_handle, callback };
    // SAFETY: the arguments are Open MPI's.
    entry(|| unsafe { call.start::<L>(if PUT { Action::Put } else { Action::Get }, size) })
}

pub(super) unsafe extern "C" fn fetch_and_op<L: Link>(
    table: *mut ModuleTable,
    endpoint: Endpoint,
    local: *mut u8,
    remote_address: u64,
    handle: RawHandle,
    remote_handle: RawHandle,
    op: c_int,
    operand: u64,
    flags: c_int,
    _order: c_int,
    function: Option<TransferDone>,
    context: *mut c_void,
    data: *mut c_void,
) -> c_int {
    let op = match op as usize {
        layout::ATOMIC_ADD => AtomicOp::Add,
        layout::ATOMIC_AND => AtomicOp::And,
        layout::ATOMIC_OR => AtomicOp::Or,
        layout::ATOMIC_XOR => AtomicOp::Xor,
        layout::ATOMIC_SWAP => AtomicOp::Swap,
        _ => return layout::ERR_NOT_SUPPORTED,
    };
    let callback = TransferCallback { function, local, handle, context, data };
    let call = Call { table, endpoint, remote_address, remote_handle, callback };
    // SAFETY: the arguments are Open MPI's.
    entry(|| unsafe { call.start_atomic::<L>(Atomic { op, operand, compare: 0 }, flags) })
}

pub(super) unsafe extern "C" fn compare_and_swap<L: Link>(
    table: *mut ModuleTable,
    endpoint: Endpoint,
    local: *mut u8,
    remote_address: u64,
    handle: RawHandle,
    remote_handle: RawHandle,
    compare: u64,
    operand: u64,
    flags: c_int,
    _order: c_int,
    function: Option<TransferDone>,
    context: *mut c_void,
    data: *mut c_void,
) -> c_int {
    let atomic = Atomic { op: AtomicOp::CompareSwap, operand, compare };
    let callback = TransferCallback { function, local, handle, context, data };
    let call = Call { table, endpoint, remote_address, remote_handle, callback };
    // SAFETY: the arguments are Open MPI's.
    entry(|| unsafe { call.start_atomic::<L>(atomic, flags) })
}
