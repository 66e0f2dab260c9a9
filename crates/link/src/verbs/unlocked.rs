//! Queues that the driver does not lock, because one thread at a time uses them.

use std::ptr;

use memoffset::offset_of;
use rdma_sys::*;

use super::{Blank, Handle, Port};

/// The table of a context's newer calls. rdma-sys looks for it by a mark of the wrong width.
fn extension(port: &Port) -> Option<&verbs_context> {
    let context = port.context.handle.raw();
    // SAFETY: the context is open, and one with this mark ends a `verbs_context`. Only calls that
    // every supported libibverbs has are read from it.
    unsafe {
        let is_extended = (*context).abi_compat.addr() == usize::MAX;
        is_extended.then(|| &*context.byte_sub(offset_of!(verbs_context, context)).cast())
    }
}

/// A completion queue without a lock, or null. Only [`poll_cq`] leaves the lock out.
pub(super) fn create_cq(port: &Port, entries: u32) -> *mut ibv_cq {
    const HAS_FLAGS: u32 = 1;
    const SINGLE_THREADED: u32 = 1;
    const WITH_LENGTH_AND_QP: u64 = 1 | 4;
    let mut attr = ibv_cq_init_attr_ex {
        cqe: entries,
        wc_flags: WITH_LENGTH_AND_QP,
        comp_mask: HAS_FLAGS,
        flags: SINGLE_THREADED,
        ..Blank::blank()
    };
    let Some(create) = extension(port).and_then(|it| it.create_cq_ex) else {
        return ptr::null_mut();
    };
    // SAFETY: the context is open. An extended queue starts as a plain one does.
    unsafe { create(port.context.handle.raw(), &mut attr).cast() }
}

/// As `ibv_poll_cq`, but that it fills in only the id, the status, the length and the queue pair.
///
/// # Safety
/// [`create_cq`] made the queue, which is live, and no other thread uses it. `room` is not empty.
#[inline(never)]
pub(super) unsafe fn poll_cq(cq: *mut ibv_cq, room: &mut [ibv_wc]) -> i32 {
    let (cq, mut count) = (cq.cast::<ibv_cq_ex>(), 0);
    // SAFETY: the caller's promise. A poll that has started is ended.
    unsafe {
        let mut code = ibv_start_poll(cq, &mut ibv_poll_cq_attr { comp_mask: 0 });
        if code != 0 {
            return if code == libc::ENOENT { 0 } else { -code.abs() };
        }
        while code == 0 {
            let done = &mut room[count];
            (done.wr_id, done.status) = ((*cq).wr_id, (*cq).status);
            (done.byte_len, done.qp_num) = (ibv_wc_read_byte_len(cq), ibv_wc_read_qp_num(cq));
            count += 1;
            code = if count < room.len() { ibv_next_poll(cq) } else { libc::ENOENT };
        }
        ibv_end_poll(cq);
        if code == libc::ENOENT { count as i32 } else { -code.abs() }
    }
}

/// A stand-in for the port's protection domain. A queue pair that is made in it has no locks.
pub(super) struct ThreadDomain {
    pub domain: Handle<ibv_pd>,
    _thread: Thread,
}

struct Thread(Handle<ibv_td>, unsafe extern "C" fn(*mut ibv_td) -> i32);

impl ThreadDomain {
    /// Few drivers have them, and their adapters not many. It must be dropped before `port` is.
    pub fn new(port: &Port) -> Option<Self> {
        let (calls, context) = (extension(port)?, port.context.handle.raw());
        let free = calls.dealloc_td?;
        // SAFETY: the context is open, and the attributes name its domain and the new thread domain.
        unsafe {
            let made = calls.alloc_td?(context, &mut Blank::blank());
            let thread = Thread(Handle::new("ibv_alloc_td", made).ok()?, free);
            let (pd, td) = (port.domain.raw(), thread.0.raw());
            let mut attr = ibv_parent_domain_init_attr { pd, td, ..Blank::blank() };
            let made = calls.alloc_parent_domain?(context, &mut attr);
            Some(Self {
                domain: Handle::new("ibv_alloc_parent_domain", made).ok()?,
                _thread: thread,
            })
        }
    }
}

impl Drop for ThreadDomain {
    fn drop(&mut self) {
        // SAFETY: its one queue pair is gone.
        unsafe { ibv_dealloc_pd(self.domain.raw()) };
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: the domain that named it is gone.
        unsafe { self.1(self.0.raw()) };
    }
}
