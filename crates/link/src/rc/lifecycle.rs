//! How connections begin and end, as the MPI threads see it.
//!
//! An ended connection stays until the completion queues have been emptied and the sink has had
//! its packets: a farewell may be among them. Without one, the peer is lost.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrule_base::{Fault, PeerId, Token};

use super::STATS;
use super::assembly::Incoming;
use super::connection::{Connection, Ending, Endpoint, Over, Phase};
use super::dialer::{News, Order};
use super::send::Pending;
use super::state::{Route, State, Step};
use super::transfer::Operation;
use super::wire::{Hello, What, kind};
use crate::verbs::{Event, Protocol};

/// How long closing waits for the adapters to confirm what was sent.
const CLOSE_LIMIT: Duration = Duration::from_secs(5);
/// How long a halted queue pair is given to hand back a shared queue's receives. Adapters say when
/// it has, but the Soft-RoCE of older kernels does not.
const HAND_BACK_LIMIT: Duration = Duration::from_secs(1);

impl State {
    /// Does what was put off until the next poll. No completion waits in the batch.
    pub fn do_chores(&mut self) {
        while let Some(index) = self.restock.pop() {
            self.repost(index);
        }
        if self.dialer.has_news() {
            self.read_news();
        }
        if !self.parting.is_empty() {
            self.see_off();
        }
        if !self.ending.is_empty() {
            self.bury();
        }
        self.has_chores = !self.parting.is_empty() || !self.ending.is_empty();
    }

    /// Returns whether there was any.
    #[cold]
    pub fn read_news(&mut self) -> bool {
        let all = self.dialer.take_news();
        let any = !all.is_empty();
        for news in all {
            match news {
                News::Disconnected(serial) => {
                    if let Some(index) = self.with_serial(serial) {
                        let cause = "it disconnected, so it has probably died";
                        self.end(index, Ending::Vague(cause.into()));
                    }
                }
                News::Connected { end, hello, called } => self.adopt(*end, &hello, called),
                News::Refused(route, refusal) => {
                    self.refused(self.runtime.peer(route.peer), route.priority.into(), refusal);
                }
                News::Discarded(end) => drop(end),
                News::Broken(cause) => self.ready.push_back(Step::Fatal(format!(
                    "rank {} cannot take connections on {}: {cause}; see this host's kernel log",
                    self.runtime.me().rank,
                    self.common.port.name
                ))),
                News::Silent(name) => self.ready.push_back(Step::Silent(self.runtime.peer(name))),
                News::Shortage => self.dialer.order(Order::Released(self.cache.shrink())),
                News::Device(event) => self.on_event(event),
            }
        }
        any
    }

    fn adopt(&mut self, end: Endpoint, hello: &Hello, called: bool) {
        let (id, priority) = (self.runtime.peer(hello.sender()), end.priority);
        if !self.cqs.iter().any(|known| Arc::ptr_eq(known, &end.claim.queue)) {
            self.cqs.push(end.claim.queue.clone());
        }
        let connection = Connection::new(&self.common.plan, end, id, hello, called);
        STATS.connections.add(1);
        STATS.bytes_pinned.add(connection.pinned());
        let (qp, serial) = (connection.end.qp.number(), connection.end.serial as usize);
        let index = self.connections.insert(connection);
        self.by_qp.insert(qp, index);
        self.by_serial.resize(self.by_serial.len().max(serial + 1), None);
        self.by_serial[serial] = Some(index as u32);
        if called || hello.sender() != self.runtime.me() {
            self.reroute(id, priority, Some(index));
        }
        self.touch(index);
        if let Some(queue) = self.shared.get_mut(priority) {
            let peers =
                self.peers.iter().filter(|(_, peer)| peer.routes[priority].connection.is_some());
            // Without the memory to grow, senders only wait more often.
            _ = queue.grow_to(self.common.plan.priorities[priority].shared_receives(peers.count()));
        }
    }

    fn on_event(&mut self, event: Event) {
        match event {
            Event::PortDown => self.ready.push_back(Step::Warn(format!(
                "port {} went down; the job goes on if it is back before it is needed",
                self.common.port.name
            ))),
            Event::AddressGone => self.ready.push_back(Step::Warn(format!(
                "port {} lost its address, which may end its connections; keep network \
                 managers from changing it during a job",
                self.common.port.name
            ))),
            Event::AddressBack => {}
            Event::SrqLow(priority) => {
                let (plan, queue) = (&self.common.plan, &mut self.shared[priority]);
                queue.refills += 1;
                if plan.shared_grows {
                    // Without the memory, senders only wait more often.
                    _ = queue
                        .grow_to(plan.priorities[priority].shared[2].min(2 * queue.count() as u32));
                }
                if let Err(error) = queue.refill() {
                    self.fail_all(&error.to_string());
                }
            }
            Event::QpFailed(qp, cause) => {
                if let Some(&index) = self.by_qp.get(&qp) {
                    self.end(index, Ending::Explained(cause.into()));
                }
            }
            Event::Fatal(cause) => {
                let cause = format!("{cause}; see this host's kernel log");
                if self.connections.is_empty() {
                    self.ready
                        .push_back(Step::Warn(format!("on {}, {cause}", self.common.port.name)));
                }
                self.fail_all(&cause);
            }
        }
    }

    #[cold]
    pub fn fail_all(&mut self, cause: &str) {
        let all: Vec<_> = self.connections.iter().map(|(index, _)| index).collect();
        all.into_iter().for_each(|index| self.end(index, Ending::Explained(cause.into())));
    }

    /// Stops a connection. The first explanation is kept.
    #[cold]
    pub fn end(&mut self, index: usize, why: Ending) {
        let connection = &mut self.connections[index];
        if let Phase::Over(over) = &mut connection.phase {
            if let (Ending::Vague(_), Ending::Explained(_)) = (&over.why, &why) {
                over.why = why;
            }
            return;
        }
        // It fails only if the adapter has stopped the queue pair itself.
        _ = connection.end.qp.halt();
        let was_open = !matches!(connection.phase, Phase::Answered);
        let over = Over { why, was_open, since: Instant::now(), still: false, emptied: false };
        connection.phase = Phase::Over(Box::new(over));
        self.ending.push(index);
        self.has_chores = true;
    }

    /// Marks the ended connections that can cause no further completion. Their next poll is the
    /// last that they need.
    fn settle(&mut self) {
        for &index in &self.ending {
            let Connection { end, phase: Phase::Over(over), .. } = &mut self.connections[index]
            else {
                continue;
            };
            over.still =
                !end.qp.may_hold_shared_receives() || over.since.elapsed() > HAND_BACK_LIMIT;
        }
    }

    /// A poll has left nothing in this completion queue.
    #[cold]
    pub fn emptied(&mut self, cq: usize) {
        for &index in &self.ending {
            if let Connection { end, phase: Phase::Over(over), .. } = &mut self.connections[index] {
                over.emptied |= over.still && Arc::ptr_eq(&end.claim.queue, &self.cqs[cq]);
            }
        }
    }

    /// Frees the ended connections that the sink has had all of. Adapters discard the completions
    /// of a queue pair that is destroyed.
    #[cold]
    fn bury(&mut self) {
        self.settle();
        for index in std::mem::take(&mut self.ending) {
            let Connection { phase, lent, .. } = &self.connections[index];
            let emptied = matches!(phase, Phase::Over(over) if over.emptied);
            if !emptied || *lent > 0 || self.peek_written(index).is_some() {
                self.ending.push(index);
                continue;
            }
            let connection = self.connections.remove(index);
            STATS.bytes_pinned.sub(connection.pinned());
            let Connection { end, peer, sends, phase, incoming, .. } = connection;
            self.touched.retain(|&other| other != index);
            self.ringed.retain(|&other| other != index);
            self.by_qp.remove(&end.qp.number());
            self.by_serial[end.serial as usize] = None;
            self.dialer.order(Order::HangUp(end.serial));
            let priority = end.priority;
            // Only now has the adapter let go of the memory of its requests.
            drop(end);

            let routed = self.route(peer, priority).connection == Some(index);
            if routed {
                self.reroute(peer, priority, None);
            }
            if let Phase::Over(over) = phase
                && over.was_open
            {
                let (Ending::Vague(cause) | Ending::Explained(cause)) = over.why;
                self.lose(peer, &cause);
            } else if routed {
                let route = self.route(peer, priority);
                route.dialled = !route.is_idle();
                if route.dialled {
                    self.ready.push_back(Step::Dial(peer, priority));
                }
            }
            for pending in sends.pending.into_iter().chain(sends.unfenced) {
                self.conclude(pending, Err(Fault::PeerLost));
            }
            if let Incoming::Bulk { buffer, .. } = incoming {
                self.fail(buffer.finish());
            }
        }
    }

    pub fn lose(&mut self, id: PeerId, cause: &str) {
        let peer = self.peer(id);
        if !std::mem::replace(&mut peer.gone, true) && !peer.left {
            let priorities = peer.routes.each_ref().map(|route| route.connection);
            self.ready.push_back(Step::Lost(id, format!("on {}, {cause}", self.common.port.name)));
            priorities
                .into_iter()
                .flatten()
                .for_each(|index| self.end(index, Ending::Vague(cause.into())));
        }
        self.fail_queued(id);
    }

    /// Fails what waits for a peer that is gone.
    pub fn fail_queued(&mut self, id: PeerId) {
        for priority in 0..2 {
            let Route { frames, operations, .. } = self.route(id, priority);
            let (frames, operations) = (std::mem::take(frames), std::mem::take(operations));
            frames.into_iter().for_each(|it| self.fail(it.frame.body.finish()));
            for Operation { local, pin, .. } in operations {
                self.conclude(Pending { local, pin, ..Pending::NOTHING }, Err(Fault::PeerLost));
            }
        }
    }

    fn fail(&mut self, token: Option<Token>) {
        self.ready.extend(token.map(|token| Step::Done(token, Err(Fault::PeerLost))));
    }

    /// Has the connections to a peer closed in good order, once all that waits for it has left.
    pub fn part(&mut self, id: PeerId) {
        if let Some(peer) = self.peers.get_mut(id) {
            peer.left = true;
            self.parting.push(id);
            self.has_chores = true;
        }
    }

    #[cold]
    fn see_off(&mut self) {
        for id in std::mem::take(&mut self.parting) {
            let peer = self.peers.get(id).expect("`part` found it");
            let priorities = peer.routes.each_ref().map(|route| route.connection);
            if !self.is_done_with(peer) || !self.take_leave(priorities.into_iter().flatten()) {
                self.parting.push(id);
            }
        }
    }

    /// Says farewell on every connection, and waits until the peers' adapters have all of it.
    pub fn close(&mut self) {
        let deadline = Instant::now() + CLOSE_LIMIT;
        loop {
            self.gather();
            while let Some(arrival) = self.next_received() {
                self.release(&arrival);
            }
            for index in self.ringed.clone() {
                while let Some(arrival) = self.next_written(index) {
                    self.release(&arrival);
                }
            }
            let all: Vec<_> = self.connections.iter().map(|(index, _)| index).collect();
            if self.take_leave(all) {
                break;
            }
            if Instant::now() > deadline {
                self.report_unconfirmed();
                break;
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        STATS.bytes_pinned.sub(self.connections.iter().map(|(_, it)| it.pinned()).sum());
    }

    fn report_unconfirmed(&self) {
        let mut connections = self.connections.iter().map(|(_, connection)| connection);
        if let Some(open) = connections.find(|it| matches!(it.phase, Phase::Open | Phase::Leaving))
        {
            self.runtime.warn(&format!(
                "mvapi: the adapter of rank {} has not confirmed the last messages of rank {} \
                 within {} s, so it may lack them; check the network of {}",
                self.runtime.name(open.peer).rank,
                self.runtime.me().rank,
                CLOSE_LIMIT.as_secs(),
                self.common.port.name
            ));
        }
    }

    /// Says farewell on these connections, and ends those on which it has arrived. Returns whether
    /// none is left.
    fn take_leave(&mut self, connections: impl IntoIterator<Item = usize>) -> bool {
        let mut done = true;
        for index in connections {
            let to = &mut self.connections[index];
            if to.is_usable()
                && to.sends.room() >= 2
                && to.sends.reads_left > 0
                && self.outbox.packet(to, What::bare(kind::FAREWELL), [])
            {
                to.phase = Phase::Leaving;
                if self.common.port.record.is(Protocol::Iwarp) {
                    self.outbox.fence(to);
                }
                self.flush(index);
            }
            let Connection { phase, sends, .. } = &self.connections[index];
            match phase {
                Phase::Leaving if sends.in_use() == 0 => {
                    self.end(index, Ending::Vague("this rank has closed".into()));
                }
                Phase::Open | Phase::Leaving => done = false,
                Phase::Answered | Phase::Over(_) => {}
            }
        }
        done
    }
}
