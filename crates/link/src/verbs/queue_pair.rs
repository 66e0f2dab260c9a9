//! Queue pairs, shared receive queues and address handles.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rdma_sys::ibv_qp_attr_mask as Mask;
use rdma_sys::ibv_qp_state::*;
use rdma_sys::*;

use super::unlocked::ThreadDomain;
use super::{Blank, Cq, Handle, Port, PortRecord, Protocol, Receives, Result, Work, check};

/// How packets travel to a peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Path {
    pub pkey_index: u16,
    pub service_level: u8,
    pub source_path_bits: u8,
    pub static_rate: u8,
    /// On RoCE v2, the IP header's type of service.
    pub traffic_class: u8,
}

impl Path {
    fn to(self, port: &Port, peer: &PortRecord) -> ibv_ah_attr {
        let mut to = ibv_ah_attr {
            dlid: peer.lid.get(),
            sl: self.service_level,
            src_path_bits: self.source_path_bits,
            static_rate: self.static_rate,
            port_num: port.number,
            ..Blank::blank()
        };
        let grh_required = 1;
        if !port.record.is(Protocol::InfiniBand) || port.flags & grh_required != 0 {
            to.is_global = 1;
            to.grh.dgid.raw = peer.gid;
            to.grh.sgid_index = port.gid_index.load(Ordering::Relaxed);
            to.grh.traffic_class = self.traffic_class;
            to.grh.hop_limit = 64;
        }
        to
    }
}

/// Where datagrams go.
pub struct AddressHandle {
    pub(super) handle: Handle<ibv_ah>,
    _port: Arc<Port>,
}

impl AddressHandle {
    /// On RoCE this waits for the neighbour's address, and fails if that does not answer.
    pub fn new(port: &Arc<Port>, peer: &PortRecord, path: Path) -> Result<Self> {
        // SAFETY: the domain is live.
        let raw = unsafe { ibv_create_ah(port.domain.raw(), &mut path.to(port, peer)) };
        Ok(Self { handle: Handle::new("ibv_create_ah", raw)?, _port: port.clone() })
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: the handle is live.
        unsafe { ibv_destroy_ah(self.handle.raw()) };
    }
}

/// A receive queue for many queue pairs.
pub struct Srq {
    handle: Handle<ibv_srq>,
    _port: Arc<Port>,
}

impl Srq {
    /// Its events carry `tag`.
    pub fn new(port: &Arc<Port>, entries: u32, tag: usize) -> Result<Arc<Self>> {
        let mut init = ibv_srq_init_attr::blank();
        init.srq_context = ptr::without_provenance_mut(tag);
        (init.attr.max_wr, init.attr.max_sge) = (entries, 1);
        // SAFETY: the domain is live.
        let raw = unsafe { ibv_create_srq(port.domain.raw(), &mut init) };
        Ok(Arc::new(Self { handle: Handle::new("ibv_create_srq", raw)?, _port: port.clone() }))
    }

    /// Posts the receives that are free.
    pub fn restock(&self, receives: &mut Receives) -> Result<()> {
        let Some(chain) = receives.take_free() else { return Ok(()) };
        // SAFETY: the queue is live, and `receives` owns the chain.
        check("ibv_post_srq_recv", unsafe {
            ibv_post_srq_recv(self.handle.raw(), chain, &mut ptr::null_mut())
        })
    }

    /// Asks for one [`Event::SrqLow`](super::Event::SrqLow) when under `limit` buffers are left.
    pub fn arm(&self, limit: u32) -> Result<()> {
        let mut attr = ibv_srq_attr { max_wr: 0, max_sge: 0, srq_limit: limit };
        let mask = ibv_srq_attr_mask::IBV_SRQ_LIMIT.0 as _;
        // SAFETY: the queue is live.
        check("ibv_modify_srq", unsafe { ibv_modify_srq(self.handle.raw(), &mut attr, mask) })
    }
}

impl Drop for Srq {
    fn drop(&mut self) {
        // SAFETY: each queue pair that uses the queue holds it.
        unsafe { ibv_destroy_srq(self.handle.raw()) };
    }
}

/// The sizes of a queue pair's queues.
#[derive(Clone, Copy, Debug)]
pub struct QpSizes {
    pub sends: u32,
    pub receives: u32,
    /// A wish: the queue pair gets as much of it as the device allows.
    pub inline: u32,
    /// A wish too: that the driver takes no lock for a post.
    pub unlocked: bool,
}

/// The settings of a reliable connection, in verbs' own codes.
#[derive(Clone, Copy, Debug)]
pub struct RcTuning {
    pub path: Path,
    /// In bytes; a lower MTU of either port prevails.
    pub max_mtu: usize,
    pub timeout: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub min_rnr_timer: u8,
    pub reads_out: u8,
    pub reads_in: u8,
}

pub struct Qp {
    handle: Handle<ibv_qp>,
    number: u32,
    sizes: QpSizes,
    /// Before the port, which it must not outlive.
    _domain: Option<ThreadDomain>,
    port: Arc<Port>,
    srq: Option<Arc<Srq>>,
    /// The queue pair's context, which [`Port::next_event`] sets.
    took_last_receive: Arc<AtomicBool>,
    _cqs: [Arc<Cq>; 2],
}

impl Qp {
    /// A datagram queue pair, ready to send and receive.
    pub fn datagram(
        port: &Arc<Port>,
        send_cq: &Arc<Cq>,
        receive_cq: &Arc<Cq>,
        sizes: QpSizes,
        pkey_index: u16,
        qkey: u32,
    ) -> Result<Self> {
        let qp = Self::new(port, ibv_qp_type::IBV_QPT_UD, send_cq, receive_cq, None, sizes)?;
        let mut attr = ibv_qp_attr { pkey_index, port_num: port.number, qkey, ..Blank::blank() };
        let first = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_QKEY;
        qp.enter(IBV_QPS_INIT, &mut attr, first)?;
        qp.enter(IBV_QPS_RTR, &mut attr, Mask(0))?;
        qp.enter(IBV_QPS_RTS, &mut attr, Mask::IBV_QP_SQ_PSN)?;
        Ok(qp)
    }

    /// A reliable queue pair that is not connected yet.
    pub fn reliable(
        port: &Arc<Port>,
        cq: &Arc<Cq>,
        srq: Option<&Arc<Srq>>,
        sizes: QpSizes,
    ) -> Result<Self> {
        Self::new(port, ibv_qp_type::IBV_QPT_RC, cq, cq, srq, sizes)
    }

    fn new(
        port: &Arc<Port>,
        qp_type: u32,
        send_cq: &Arc<Cq>,
        receive_cq: &Arc<Cq>,
        srq: Option<&Arc<Srq>>,
        mut sizes: QpSizes,
    ) -> Result<Self> {
        let took_last_receive = Arc::new(AtomicBool::new(false));
        let own = sizes.unlocked.then(|| ThreadDomain::new(port)).flatten();
        let domain = own.as_ref().map_or(&port.domain, |own| &own.domain);
        let handle = loop {
            let mut init = ibv_qp_init_attr {
                qp_context: Arc::as_ptr(&took_last_receive).cast_mut().cast(),
                send_cq: send_cq.handle.raw(),
                recv_cq: receive_cq.handle.raw(),
                srq: srq.map_or(ptr::null_mut(), |srq| srq.handle.raw()),
                cap: ibv_qp_cap {
                    max_send_wr: sizes.sends,
                    max_recv_wr: if srq.is_some() { 0 } else { sizes.receives },
                    max_send_sge: 1,
                    max_recv_sge: srq.is_none().into(),
                    max_inline_data: sizes.inline,
                },
                qp_type,
                ..Blank::blank()
            };
            // SAFETY: the domain and the queues are live.
            let raw = unsafe { ibv_create_qp(domain.raw(), &mut init) };
            match Handle::new("ibv_create_qp", raw) {
                Ok(handle) => {
                    sizes.inline = sizes.inline.min(init.cap.max_inline_data);
                    break handle;
                }
                Err(error) if sizes.inline == 0 => return Err(error),
                // Only trying tells how much inline data a device takes.
                Err(_) => sizes.inline = sizes.inline * 3 / 4 / 16 * 16,
            }
        };
        // SAFETY: the call succeeded.
        let number = unsafe { (*handle.raw()).qp_num };
        let _cqs = [send_cq.clone(), receive_cq.clone()];
        let (port, srq) = (port.clone(), srq.cloned());
        Ok(Self { handle, number, sizes, _domain: own, port, srq, took_last_receive, _cqs })
    }

    #[inline(always)]
    pub fn number(&self) -> u32 {
        self.number
    }

    /// What was asked for, with the inline size that was granted.
    #[inline(always)]
    pub fn sizes(&self) -> QpSizes {
        self.sizes
    }

    /// Posts the requests, at least one, as a chain. The caller has counted room for them.
    #[inline(always)]
    pub fn post(&mut self, work: &mut [Work]) -> Result<()> {
        // SAFETY: the queue pair is live, and the chain lies in `work`.
        check("ibv_post_send", unsafe {
            ibv_post_send(self.handle.raw(), Work::chain(work), &mut ptr::null_mut())
        })
    }

    /// Posts the receives that are free.
    pub fn restock(&mut self, receives: &mut Receives) -> Result<()> {
        let Some(chain) = receives.take_free() else { return Ok(()) };
        // SAFETY: the queue pair is live, and `receives` owns the chain.
        check("ibv_post_recv", unsafe {
            ibv_post_recv(self.handle.raw(), chain, &mut ptr::null_mut())
        })
    }

    /// Connects to a queue pair whose number is known. Both start at packet number `psn`.
    pub fn connect(
        &self,
        peer: &PortRecord,
        number: u32,
        psn: u32,
        tuning: &RcTuning,
    ) -> Result<()> {
        let mtu = self.port.record.mtu().min(peer.mtu());
        let mut attr = ibv_qp_attr {
            pkey_index: tuning.path.pkey_index,
            port_num: self.port.number,
            ah_attr: tuning.path.to(&self.port, peer),
            path_mtu: mtu.min(tuning.max_mtu).ilog2() - 7,
            dest_qp_num: number,
            rq_psn: psn,
            sq_psn: psn,
            ..Blank::blank()
        };
        self.tune(&mut attr, tuning);
        let first = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        self.enter(IBV_QPS_INIT, &mut attr, first)?;
        let receiving = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        self.enter(IBV_QPS_RTR, &mut attr, receiving)?;
        let sending = Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.enter(IBV_QPS_RTS, &mut attr, sending)
    }

    /// Sets the attributes that do not depend on the path.
    pub(super) fn tune(&self, attr: &mut ibv_qp_attr, tuning: &RcTuning) {
        use ibv_access_flags as Flag;
        let atomic = if self.port.caps.atomics { Flag::IBV_ACCESS_REMOTE_ATOMIC.0 } else { 0 };
        attr.qp_access_flags =
            Flag::IBV_ACCESS_REMOTE_READ.0 | Flag::IBV_ACCESS_REMOTE_WRITE.0 | atomic;
        attr.timeout = tuning.timeout;
        attr.retry_cnt = tuning.retry_count;
        attr.rnr_retry = tuning.rnr_retry;
        attr.min_rnr_timer = tuning.min_rnr_timer;
        attr.max_rd_atomic = tuning.reads_out;
        attr.max_dest_rd_atomic = tuning.reads_in;
    }

    /// Stops the queue pair for good. What it holds completes as flushed.
    pub fn halt(&self) -> Result<()> {
        self.enter(IBV_QPS_ERR, &mut Blank::blank(), Mask(0))
    }

    /// Whether a halted queue pair may still hold receives of a shared queue, which would be lost
    /// with it. The answer changes in [`Port::next_event`], and never on some devices.
    pub fn may_hold_shared_receives(&self) -> bool {
        // Acquire pairs with the store in `Port::interpret`.
        self.shares_receives() && !self.took_last_receive.load(Ordering::Acquire)
    }

    /// Whether the adapter promises to place the bytes of an incoming write in order.
    pub fn places_writes_in_order(&self) -> bool {
        let write = ibv_wr_opcode::IBV_WR_RDMA_WRITE;
        // SAFETY: the queue pair is live.
        unsafe { ibv_query_qp_data_in_order(self.handle.raw(), write, 0) == 1 }
    }

    pub(super) fn shares_receives(&self) -> bool {
        self.srq.is_some()
    }

    fn enter(&self, state: u32, attr: &mut ibv_qp_attr, mask: Mask) -> Result<()> {
        attr.qp_state = state;
        self.modify(attr, (mask | Mask::IBV_QP_STATE).0 as _)
    }

    pub(super) fn modify(&self, attr: &mut ibv_qp_attr, mask: i32) -> Result<()> {
        // SAFETY: the queue pair is live.
        check("ibv_modify_qp", unsafe { ibv_modify_qp(self.handle.raw(), attr, mask) })
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        // SAFETY: the queue pair is live, and every event about it has been acknowledged.
        unsafe { ibv_destroy_qp(self.handle.raw()) };
    }
}
