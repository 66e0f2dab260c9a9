//! All that one port's MPI threads share, and the queues of what waits to be sent.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::fmt::Write;
use std::ops::Range;
use std::sync::Arc;

use ferrule_base::{Fault, Label, Outgoing, PeerId, PeerMap, Runtime, Shape, Shrink, Token};
use ferrule_proto::connect::Serial;
use rustc_hash::FxHashMap;
use slab::Slab;
use zerocopy::IntoBytes;

use super::STATS;
use super::cache::Cache;
use super::connection::{Common, Connection, Ending, Phase, SharedCq};
use super::contact::Wait;
use super::dialer::Dialer;
use super::pool::SharedReceives;
use super::receive::BATCH;
use super::send::{Outbox, Pending, Queued};
use super::stripe::Local;
use super::transfer::Operation;
use super::wire::{HIGH, What, kind};
use crate::rdma::Contact;
use crate::verbs::{self, Completions, Region, page_size};

/// Something to do with the lock released.
pub enum Step {
    Done(Token, Result<(), Fault>),
    Lost(PeerId, String),
    Dial(PeerId, usize),
    Silent(PeerId),
    Warn(String),
    Detour(String),
    Fatal(String),
}

/// The traffic of one priority to one peer.
#[derive(Default)]
pub struct Route {
    pub connection: Option<usize>,
    pub dialled: bool,
    /// Somebody who has other ways waits for the connection.
    pub awaited: Option<Wait>,
    /// Why the last call made none.
    pub refusal: Option<Contact>,
    pub frames: VecDeque<Queued>,
    pub operations: VecDeque<Operation>,
}

impl Route {
    pub fn is_idle(&self) -> bool {
        self.frames.is_empty() && self.operations.is_empty()
    }
}

#[derive(Default)]
pub struct Peer {
    pub routes: [Route; 2],
    /// One side said farewell, so its end is no loss.
    pub left: bool,
    pub gone: bool,
}

/// The fields drop in order: calls end, then queue pairs, and only then the memory they use.
pub struct State {
    pub dialer: Dialer,
    pub connections: Slab<Connection>,
    pub common: Arc<Common>,
    pub runtime: &'static dyn Runtime,
    pub peers: PeerMap<Peer>,
    /// The connection of each peer's high priority, or an index that none has.
    high_priority: Vec<u32>,
    pub by_serial: Vec<Option<u32>>,
    pub by_qp: FxHashMap<u32, usize>,
    pub cqs: Vec<Arc<SharedCq>>,
    pub batch: Completions,
    /// The entries of `batch` that have not been acted on.
    pub unread: Range<usize>,
    /// One for each priority, or none.
    pub shared: Vec<SharedReceives>,
    pub outbox: Outbox,
    pub cache: Cache<Region>,
    pub page_size: usize,
    pub ready: VecDeque<Step>,
    /// Buffers that long messages were put together in.
    pub assembly: Vec<Vec<u64>>,
    /// Connections that may have something to send, and those that have a ring.
    pub touched: Vec<usize>,
    pub ringed: Vec<usize>,
    /// Whether any of the lists below has an entry.
    pub has_chores: bool,
    /// Connections with receives to post, and those that are over.
    pub restock: Vec<usize>,
    pub ending: Vec<usize>,
    /// Peers that are to be told farewell.
    pub parting: Vec<PeerId>,
}

impl State {
    pub fn new(
        runtime: &'static dyn Runtime,
        common: Arc<Common>,
        dialer: Dialer,
        (outbox, shared): (Outbox, Vec<SharedReceives>),
        cache: Cache<Region>,
    ) -> Self {
        Self {
            dialer,
            connections: Slab::new(),
            common,
            runtime,
            peers: PeerMap::new(),
            high_priority: Vec::new(),
            by_serial: Vec::new(),
            by_qp: FxHashMap::default(),
            cqs: Vec::new(),
            batch: Completions::new(BATCH),
            unread: 0..0,
            shared,
            outbox,
            cache,
            page_size: page_size(),
            ready: VecDeque::with_capacity(4 * BATCH),
            assembly: Vec::new(),
            touched: Vec::new(),
            ringed: Vec::new(),
            has_chores: false,
            restock: Vec::new(),
            ending: Vec::new(),
            parting: Vec::new(),
        }
    }

    pub fn peer(&mut self, peer: PeerId) -> &mut Peer {
        self.peers.get_or_insert_with(peer, Peer::default)
    }

    pub fn route(&mut self, peer: PeerId, priority: usize) -> &mut Route {
        &mut self.peer(peer).routes[priority]
    }

    /// Gives a priority its connection, or takes it away.
    pub fn reroute(&mut self, peer: PeerId, priority: usize, connection: Option<usize>) {
        self.route(peer, priority).connection = connection;
        if priority == HIGH {
            let peer = peer.0 as usize;
            self.high_priority.resize(self.high_priority.len().max(peer + 1), u32::MAX);
            self.high_priority[peer] = connection.map_or(u32::MAX, |index| index as u32);
        }
    }

    #[inline(always)]
    pub fn with_serial(&self, serial: Serial) -> Option<usize> {
        self.by_serial.get(serial as usize)?.map(|index| index as usize)
    }

    /// The connection on which a frame to `peer` would overtake nothing.
    #[inline(always)]
    fn clear_way(&mut self, peer: PeerId) -> Option<(usize, &mut Connection, &mut Outbox)> {
        let index = *self.high_priority.get(peer.0 as usize)? as usize;
        let to = self.connections.get_mut(index).filter(|it| it.is_usable() && !it.behind)?;
        Some((index, to, &mut self.outbox))
    }

    /// [`try_send`](Self::try_send) for a message that fits in its work request.
    #[inline(always)]
    pub fn try_send_inline(
        &mut self,
        peer: PeerId,
        label: Label,
        head: &[u8],
        body: &[u8],
    ) -> bool {
        let Some((index, to, outbox)) = self.clear_way(peer) else { return false };
        let Some(posted) = outbox.at_once(to, label, head, body) else { return false };
        self.check_post(index, posted)
    }

    pub fn try_send(
        &mut self,
        peer: PeerId,
        shape: Shape,
        label: Label,
        head: &[u8],
        body: &[u8],
    ) -> bool {
        let Some((index, to, outbox)) = self.clear_way(peer) else { return false };
        outbox.whole(to, shape, label, head, body) && self.flush(index)
    }

    /// Returns whether the chain was posted.
    #[inline(always)]
    pub fn flush(&mut self, index: usize) -> bool {
        let posted = self.outbox.flush(&mut self.connections[index]);
        self.check_post(index, posted)
    }

    #[inline(always)]
    fn check_post(&mut self, index: usize, posted: verbs::Result<()>) -> bool {
        posted.map_err(|error| self.post_failed(index, error)).is_ok()
    }

    #[cold]
    fn post_failed(&mut self, index: usize, error: verbs::Error) {
        self.end(index, Ending::Explained(error.to_string()));
    }

    /// Queues a frame, and returns its priority if that needs a call.
    pub fn send(&mut self, peer: PeerId, frame: Outgoing) -> Option<usize> {
        let priority = self.priority_for(peer, frame.background);
        self.route(peer, priority).frames.push_back(Queued { frame, sent: None });
        let call = self.dispatch(peer, priority);
        STATS.stalls.add(usize::from(!self.route(peer, priority).frames.is_empty()));
        call
    }

    /// [`send`](Self::send), ahead of the frames that have not begun to leave.
    pub fn send_ack(&mut self, peer: PeerId, frame: Outgoing) -> Option<usize> {
        let frames = &mut self.route(peer, HIGH).frames;
        let begun = frames.front().is_some_and(|first| first.sent.is_some());
        frames.insert(begun.into(), Queued { frame, sent: None });
        self.dispatch(peer, HIGH)
    }

    /// Acts on what was just queued, and returns the priority if it needs a call.
    pub fn dispatch(&mut self, id: PeerId, priority: usize) -> Option<usize> {
        let peer = self.peer(id);
        match peer.routes[priority].connection {
            _ if peer.gone => self.fail_queued(id),
            Some(index) => self.pump(index),
            None => {
                return (!std::mem::replace(&mut peer.routes[priority].dialled, true))
                    .then_some(priority);
            }
        }
        None
    }

    #[inline(always)]
    pub fn touch(&mut self, index: usize) {
        if !std::mem::replace(&mut self.connections[index].touched, true) {
            self.touched.push(index);
        }
    }

    #[inline(always)]
    pub fn pump_touched(&mut self) {
        if !self.touched.is_empty() {
            self.pump_each();
        }
    }

    fn pump_each(&mut self) {
        // One that is short of buffers joins the list again, at its end.
        let count = self.touched.len();
        for at in 0..count {
            let index = self.touched[at];
            self.connections[index].touched = false;
            self.pump(index);
        }
        self.touched.drain(..count);
    }

    /// Sends all that credits, tokens and buffers allow.
    fn pump(&mut self, index: usize) {
        let (to, outbox) = (&mut self.connections[index], &mut self.outbox);
        if !to.is_usable() {
            return self.await_caller(index);
        }
        outbox.starved = false;
        if let Some(grant) =
            to.ring.as_ref().filter(|_| to.ring_unannounced).map(|ring| ring.grant())
        {
            to.ring_unannounced = !outbox.packet(to, What::bare(kind::RING), [grant.as_bytes()]);
        }
        // The answering end of a process's connection to itself has no route.
        let route = self.peers.get_mut(to.peer).map(|peer| &mut peer.routes[to.end.priority]);
        let mut route = route.filter(|route| route.connection == Some(index));
        while let Some(route) = &mut route
            && let Some(sent) = route.frames.pop_front_if(|queued| outbox.frame(to, queued))
        {
            self.ready.extend(sent.frame.body.finish().map(|token| Step::Done(token, Ok(()))));
        }
        if to.flow.owes_update() {
            outbox.packet(to, What::bare(kind::UPDATE), []);
        }
        let most = self.common.plan.max_transfer;
        while let Some(route) = &mut route
            && route.operations.pop_front_if(|it| outbox.operation(to, it, most)).is_some()
        {
        }
        outbox.fence_if_due(to);
        if let Some(route) = &mut route {
            route.frames.shrink_after_flood();
            route.operations.shrink_after_flood();
        }
        to.behind = route.as_ref().is_some_and(|it| !it.frames.is_empty());
        to.waiting = to.ring_unannounced
            || to.flow.owes_update()
            || !to.sends.unfenced.is_empty()
            || route.is_some_and(|it| !it.is_idle());
        if outbox.starved {
            self.touch(index);
        }
        self.flush(index);
    }

    /// The send queue has completed the request with this number.
    pub fn sent(&mut self, index: usize, number: u32) {
        self.connections[index].sends.complete(number);
        while let Some(pending) = self.connections[index].sends.next_completed() {
            let sends = &mut self.connections[index].sends;
            sends.reads_left += u32::from(pending.read);
            sends.is_fencing &= !pending.is_fence;
            self.conclude(pending, Ok(()));
        }
        if self.connections[index].waiting {
            self.touch(index);
        }
    }

    #[inline(always)]
    pub fn conclude(&mut self, mut pending: Pending, outcome: Result<(), Fault>) {
        if let Some((pool, number)) = pending.buffer {
            let pool = &mut self.outbox.pools[usize::from(pool)];
            if let (Ok(()), Some(result)) =
                (outcome, pending.local.as_mut().and_then(Local::result))
            {
                result.store(0, pool.open(number, result.len()).1);
            }
            pool.give_back(number);
        }
        if let Some(key) = pending.pin {
            self.cache.release(key);
        }
        if let Some((token, outcome)) = pending.local.and_then(|it| it.finish(outcome)) {
            self.ready.push_back(Step::Done(token, outcome));
        }
    }

    /// Whether nothing waits to be sent to `peer`, and nobody for what was.
    pub fn is_done_with(&self, peer: &Peer) -> bool {
        let awaited = |index: usize| {
            let sends = &self.connections[index].sends;
            sends.pending.iter().chain(&sends.unfenced).any(|it| it.local.is_some())
        };
        peer.routes.iter().all(|route| route.is_idle() && !route.connection.is_some_and(awaited))
    }

    /// What the adapter already holds is left to [`close`](Self::close).
    pub fn is_drained(&self) -> bool {
        let freed_soon = |&index: &usize| self.connections[index].end.buffers.is_some();
        self.ready.is_empty()
            && self.parting.is_empty()
            && !self.ending.iter().any(freed_soon)
            && self.peers.iter().all(|(_, peer)| self.is_done_with(peer))
    }

    pub fn dump(&self, only: Option<PeerId>) -> String {
        let (mut out, port) = (String::new(), &self.common.port.name);
        for (id, peer) in self.peers.iter().filter(|(id, _)| only.is_none_or(|only| only == *id)) {
            let rank = self.runtime.name(id).rank;
            let priorities = ["high", "low"].into_iter().zip(&peer.routes);
            for (priority, route) in
                priorities.filter(|(_, route)| route.dialled || route.connection.is_some())
            {
                let (frames, transfers) = (route.frames.len(), route.operations.len());
                _ = write!(
                    out,
                    "rc {port} rank={rank} priority={priority} frames={frames} transfers={transfers} "
                );
                _ = match route.connection.map(|index| &self.connections[index]) {
                    Some(Connection { flow, sends, ring, phase: Phase::Open, .. }) => {
                        let (room, depth, reads) = (sends.room(), sends.depth, sends.reads_left);
                        let taken = ring.as_ref().map_or(0, |ring| ring.taken);
                        _ = write!(out, "{flow} from_ring={taken} ");
                        writeln!(out, "send_tokens={room}/{depth} read_tokens={reads}")
                    }
                    Some(Connection { phase: Phase::Leaving | Phase::Over(_), .. }) => {
                        writeln!(out, "closing")
                    }
                    _ => writeln!(out, "{}", if peer.gone { "gone" } else { "connecting" }),
                };
            }
        }
        for (priority, queue) in ["high", "low"].into_iter().zip(&self.shared) {
            _ = writeln!(
                out,
                "rc {port} priority={priority} shared={} ran_low={}",
                queue.count(),
                queue.refills
            );
        }
        out
    }
}
