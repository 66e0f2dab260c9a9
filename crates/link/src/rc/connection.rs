//! One queue pair to one peer, and the port's resources that such queue pairs are made from.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use ferrule_base::{Access, PeerId};
use ferrule_proto::connect::Serial;
use ferrule_proto::credit::Flow;

use super::assembly::Incoming;
use super::plan::{Plan, QueueSizes};
use super::ring::{RemoteRing, Ring};
use super::send::SendQueue;
use super::wire::{HIGH, Hello, RemoteBuffer};
use crate::verbs::{self, Buffers, Cq, Port, Qp, QpSizes, Receives, Srq};

const SIGNAL_EVERY: u32 = 32;

/// A work request's id: its connection's serial, what it is, and a number.
#[derive(Clone, Copy)]
pub struct WorkId(pub u64);

impl WorkId {
    pub const NUMBER: u32 = (1 << 30) - 1;
    pub const SEND: u32 = 0;
    pub const OWN_RECEIVE: u32 = 1;
    /// Plus the priority. Such a receive has no serial.
    pub const SHARED_RECEIVE: u32 = 2;

    #[inline(always)]
    pub fn pack(serial: Serial, what: u32, number: u32) -> u64 {
        u64::from(serial) << 32 | u64::from(what << 30 | number & Self::NUMBER)
    }

    #[inline(always)]
    pub fn unpack(self) -> (Serial, u32, u32) {
        ((self.0 >> 32) as u32, self.0 as u32 >> 30, self.0 as u32 & Self::NUMBER)
    }
}

/// What a port's MPI threads and its dialer both use.
pub struct Common {
    pub port: Arc<Port>,
    pub plan: Plan,
    pub srqs: Option<[Arc<Srq>; 2]>,
    /// Zero bytes, which fences read and a caller's first packet is made of.
    pub zeros: Buffers,
}

/// A completion queue and its entries that no queue pair has claimed.
pub struct SharedCq {
    pub cq: Arc<Cq>,
    size: u32,
    free: AtomicU32,
}

/// Entries claimed in a completion queue, so that it cannot overrun.
pub struct Claim {
    pub queue: Arc<SharedCq>,
    entries: u32,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.queue.free.fetch_add(self.entries, Ordering::Relaxed);
    }
}

/// A port's completion queues. Not every device can resize one, so they are added instead.
#[derive(Default)]
pub struct Cqs(Vec<Arc<SharedCq>>);

impl Cqs {
    fn claim(&mut self, common: &Common, entries: u32) -> verbs::Result<Claim> {
        let roomy = self.0.iter().position(|it| it.free.load(Ordering::Relaxed) >= entries);
        if roomy.is_none() {
            let size = common.plan.next_cq(self.0.last().map(|last| last.size));
            let shared = common.plan.shared_entries();
            // SAFETY: only the holder of the port's state polls it, or drops an `Endpoint`: the
            // dialer hands all of them over, but for those that it has when that holder joins it.
            let cq = unsafe { Cq::private(&common.port, size, common.plan.able.unlocked) }?;
            self.0.push(Arc::new(SharedCq { cq, size, free: AtomicU32::new(size - shared) }));
        }
        let queue = self.0[roomy.unwrap_or(self.0.len() - 1)].clone();
        queue.free.fetch_sub(entries, Ordering::Relaxed);
        Ok(Claim { queue, entries })
    }
}

/// A queue pair with its receive buffers, as the dialer makes it.
pub struct Endpoint {
    pub qp: Qp,
    /// There are none with a shared queue.
    pub buffers: Option<Buffers>,
    pub receives: Receives,
    pub claim: Claim,
    pub serial: Serial,
    pub priority: usize,
}

/// Why an endpoint could not be made.
pub struct Unmade {
    pub cause: String,
    /// Whether releasing pinned memory might help.
    pub is_shortage: bool,
}

impl Endpoint {
    pub fn new(
        common: &Common,
        cqs: &mut Cqs,
        serial: Serial,
        priority: usize,
        unlocked: bool,
    ) -> Result<Self, Unmade> {
        let Common { port, plan, srqs, .. } = common;
        let QueueSizes { sends, receives, buffer_size: size, .. } = plan.priorities[priority];
        let own = || Buffers::new(port, receives as usize, size, Access::empty());
        let buffers = srqs.is_none().then(own).transpose().map_err(|error| Unmade {
            is_shortage: error.is_shortage(),
            cause: error.to_string(),
        })?;
        let sizes = QpSizes { sends, receives, inline: plan.able.inline, unlocked };
        let made = cqs.claim(common, plan.priorities[priority].entries()).and_then(|claim| {
            let srq = srqs.as_ref().map(|srqs| &srqs[priority]);
            Ok((Qp::reliable(port, &claim.queue.cq, srq, sizes)?, claim))
        });
        let (qp, claim) = made.map_err(|error| Unmade {
            is_shortage: error.is_shortage(),
            cause: match error.is_shortage() {
                true => format!("{error}; the device or `ulimit -l` allows no more queue pairs"),
                false => error.to_string(),
            },
        })?;
        let mut receives = Receives::default();
        if let Some(buffers) = &buffers {
            let id = |number| WorkId::pack(serial, WorkId::OWN_RECEIVE, number);
            receives.add(buffers, buffers.count(), id);
        }
        Ok(Self { qp, buffers, receives, claim, serial, priority })
    }

    /// Posts the receives that are free, which at first are all.
    pub fn restock(&mut self) -> verbs::Result<()> {
        self.qp.restock(&mut self.receives)
    }
}

/// Why a connection is over.
pub enum Ending {
    /// The adapter or the connection manager only said that it is.
    Vague(String),
    Explained(String),
}

pub enum Phase {
    /// The callee sends nothing before the caller's first packet, as iWARP demands. That packet
    /// also shows that the caller is ready to receive.
    Answered,
    Open,
    /// This side's farewell is under way.
    Leaving,
    Over(Box<Over>),
}

/// A connection that is halted and not yet freed.
pub struct Over {
    pub why: Ending,
    pub was_open: bool,
    pub since: Instant,
    /// Whether its last completion has been made, and whether it has been fetched.
    pub still: bool,
    pub emptied: bool,
}

pub struct Connection {
    pub end: Endpoint,
    pub peer: PeerId,
    pub flow: Flow,
    pub sends: SendQueue,
    /// The most bytes in a packet that this side sends.
    pub packet_size: usize,
    pub fence: RemoteBuffer,
    pub phase: Phase,
    /// Whether it is on the list of connections that may have something to send.
    pub touched: bool,
    /// Whether something waits for a credit or a token.
    pub waiting: bool,
    /// Whether frames wait, or may: it has not been served yet.
    pub behind: bool,
    /// Packets that the sink holds.
    pub lent: u32,
    pub incoming: Incoming,
    /// Short messages still to come before the peer is granted a ring, or 0 for never.
    pub until_ring: u32,
    pub ring: Option<Ring>,
    pub ring_unannounced: bool,
    pub remote_ring: RemoteRing,
}

impl Connection {
    pub fn new(plan: &Plan, end: Endpoint, peer: PeerId, hello: &Hello, called: bool) -> Self {
        let priority = &plan.priorities[end.priority];
        let depth =
            priority.sends.min(if hello.receives == 0 { plan.sends_to_shared } else { u32::MAX });
        // Under half the queue is ever unsignalled, so that room for two always comes back.
        let signal_every = if plan.able.unsignalled { (depth / 2).min(SIGNAL_EVERY) } else { 1 };
        Self {
            peer,
            flow: Flow::new(priority.window, hello.receives.into()),
            sends: SendQueue {
                depth,
                inline: end.qp.sizes().inline.min(hello.buffer_size.get()) as usize,
                // The caller's first packet is request 0.
                posted: called.into(),
                completed: 0,
                signal_every,
                until_signal: (signal_every - u32::from(called)).max(1),
                unfenced: Vec::new(),
                is_fencing: false,
                reads_left: plan.tuning.reads_out.min(hello.reads_in).into(),
                pending: VecDeque::with_capacity(depth as usize),
            },
            packet_size: priority.buffer_size.min(hello.buffer_size.get() as usize),
            fence: hello.fence,
            phase: if called { Phase::Open } else { Phase::Answered },
            touched: false,
            waiting: false,
            behind: true,
            lent: 0,
            incoming: Incoming::Nothing,
            until_ring: if end.priority == HIGH { plan.ring_threshold } else { 0 },
            ring: None,
            ring_unannounced: false,
            remote_ring: RemoteRing::default(),
            end,
        }
    }

    #[inline(always)]
    pub fn is_usable(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }

    pub fn pinned(&self) -> usize {
        self.end.buffers.as_ref().map_or(0, Buffers::pinned)
            + self.ring.as_ref().map_or(0, Ring::pinned)
    }
}
