//! Work requests, which are posted in chains.

use std::ptr;

use ferrule_base::Span;
use rdma_sys::ibv_wr_opcode::*;
use rdma_sys::*;

use super::{AddressHandle, Blank};

/// Local bytes of a work request.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Sge(ibv_sge);

impl Sge {
    /// Registered memory of under 2 GiB.
    #[inline(always)]
    pub fn new(memory: Span, lkey: u32) -> Self {
        Self(ibv_sge { addr: memory.address(), length: memory.len() as u32, lkey })
    }

    /// Any bytes, for a request that is made [`inline`](Work::inline) and posted while they live.
    #[inline(always)]
    pub fn unregistered(bytes: &[u8]) -> Self {
        Self(ibv_sge { addr: bytes.as_ptr() as u64, length: bytes.len() as u32, lkey: 0 })
    }
}

/// A request for a send queue. It is unsignalled unless made otherwise.
pub struct Work {
    request: ibv_send_wr,
    local: Sge,
}

// SAFETY: its links are set afresh by each post, and an address handle may be shared.
unsafe impl Send for Work {}

impl Work {
    #[inline(always)]
    fn new(opcode: u32, id: u64, local: Sge) -> Self {
        // To some adapters an entry of no bytes means 2 GiB, so it is left out.
        let num_sge = i32::from(local.0.length > 0);
        let request = ibv_send_wr { wr_id: id, opcode, num_sge, ..Blank::blank() };
        Self { request, local }
    }

    #[inline(always)]
    pub fn send(id: u64, local: Sge) -> Self {
        Self::new(IBV_WR_SEND, id, local)
    }

    /// The handle must live until the request completes.
    #[inline(always)]
    pub fn datagram(id: u64, local: Sge, to: &AddressHandle, qp_number: u32, qkey: u32) -> Self {
        let mut work = Self::send(id, local);
        work.address(to, qp_number, qkey);
        work
    }

    /// Makes a send into a [`datagram`](Self::datagram).
    #[inline(always)]
    pub fn address(&mut self, to: &AddressHandle, qp_number: u32, qkey: u32) {
        self.request.wr.ud = ud_t { ah: to.handle.raw(), remote_qpn: qp_number, remote_qkey: qkey };
    }

    #[inline(always)]
    pub fn write(id: u64, local: Sge, remote_addr: u64, rkey: u32) -> Self {
        let mut work = Self::new(IBV_WR_RDMA_WRITE, id, local);
        work.request.wr.rdma = rdma_t { remote_addr, rkey };
        work
    }

    pub fn read(id: u64, local: Sge, remote_addr: u64, rkey: u32) -> Self {
        let mut work = Self::write(id, local, remote_addr, rkey);
        work.request.opcode = IBV_WR_RDMA_READ;
        work
    }

    pub fn fetch_add(id: u64, old: Sge, remote_addr: u64, rkey: u32, add: u64) -> Self {
        let mut work = Self::new(IBV_WR_ATOMIC_FETCH_AND_ADD, id, old);
        work.request.wr.atomic = atomic_t { remote_addr, compare_add: add, swap: 0, rkey };
        work
    }

    pub fn compare_swap(
        id: u64,
        old: Sge,
        remote_addr: u64,
        rkey: u32,
        from: u64,
        to: u64,
    ) -> Self {
        let mut work = Self::new(IBV_WR_ATOMIC_CMP_AND_SWP, id, old);
        work.request.wr.atomic = atomic_t { remote_addr, compare_add: from, swap: to, rkey };
        work
    }

    /// Asks for a completion, which also frees the queue entries of earlier requests.
    #[inline(always)]
    pub fn signalled(mut self, on: bool) -> Self {
        self.request.send_flags |= if on { ibv_send_flags::IBV_SEND_SIGNALED.0 } else { 0 };
        self
    }

    /// Has the bytes of a send or write copied during the post.
    #[inline(always)]
    pub fn inline(mut self, on: bool) -> Self {
        self.request.send_flags |= if on { ibv_send_flags::IBV_SEND_INLINE.0 } else { 0 };
        self
    }

    /// Makes a send or write into another, which is inline and not empty. That is
    /// cheaper than a new request. With an address and its key it is a write.
    #[inline(always)]
    pub fn reuse(&mut self, id: u64, local: Sge, to: Option<(u64, u32)>, signalled: bool) {
        use ibv_send_flags as Flag;
        let request = &mut self.request;
        (request.wr_id, request.opcode, self.local) = (id, IBV_WR_SEND, local);
        request.send_flags =
            Flag::IBV_SEND_INLINE.0 | if signalled { Flag::IBV_SEND_SIGNALED.0 } else { 0 };
        if let Some((remote_addr, rkey)) = to {
            (request.opcode, request.wr.rdma) = (IBV_WR_RDMA_WRITE, rdma_t { remote_addr, rkey });
        }
    }

    /// Links the requests, and returns the first, or null.
    #[inline(always)]
    pub(super) fn chain(all: &mut [Self]) -> *mut ibv_send_wr {
        all.iter_mut().rfold(ptr::null_mut(), |next, work| {
            work.request.next = next;
            work.request.sg_list = &raw mut work.local.0;
            &raw mut work.request
        })
    }
}
