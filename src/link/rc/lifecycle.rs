//! How connections begin and end, as the MPI threads see it.
//!
//! An ended connection stays until the completion queues have been emptied and the sink has had
//! its packets: a farewell may be among them. Without one, the peer is lost.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::STATS;
use super::connection::{Connection, Ending, Endpoint};
use super::dialer::{News, Order};
use super::receive::Incoming;
use super::send::Pending;
use super::state::{State, Step};
use super::wire::{Hello, What, kind};
use crate::link::{Fault, PeerId};
use crate::verbs::{Event, Fabric};

/// How long closing waits for the adapters to confirm what was sent.
const CLOSE_LIMIT: Duration = Duration::from_secs(5);

impl State {
    #[cold]
    pub fn read_news(&mut self) {
        for news in self.dialer.take_news() {
            match news {
                News::Disconnected { qp, serial } => {
                    let index = self.by_qp.get(&qp).copied();
                    if let Some(index) =
                        index.filter(|&it| self.connections[it].end.serial == serial)
                    {
                        self.end(
                            index,
                            Ending::Vague("it disconnected, so it has probably died".into()),
                        );
                    }
                }
                News::Connected { end, hello, called } => self.adopt(end, &hello, called),
                News::Unreachable(name, cause) => {
                    self.lose(self.host.peer(name), &format!("cannot connect: {cause}"));
                }
                News::Silent(name) => self.ready.push_back(Step::Silent(self.host.peer(name))),
                News::Device(event) => self.on_event(event),
            }
        }
    }

    fn adopt(&mut self, end: Endpoint, hello: &Hello, called: bool) {
        let (id, lane) = (self.host.peer(hello.sender()), end.lane);
        if !self.cqs.iter().any(|known| Arc::ptr_eq(known, &end.claim.queue)) {
            self.cqs.push(end.claim.queue.clone());
        }
        let connection = Connection::new(&self.common.plan, end, id, hello, called);
        STATS.connections.add(1);
        STATS.bytes_pinned.add(connection.pinned());
        let qp = connection.end.qp.number();
        let index = self.connections.insert(connection);
        self.by_qp.insert(qp, index);
        if called || hello.sender() != self.host.me() {
            self.route(id, lane).connection = Some(index);
        }
        self.touch(index);
        if let Some(queue) = self.shared.get_mut(lane) {
            let peers =
                self.peers.iter().filter(|(_, peer)| peer.routes[lane].connection.is_some());
            // Without the memory to grow, senders only wait more often.
            _ = queue.grow_to(self.common.plan.lanes[lane].shared_receives(peers.count()));
        }
    }

    fn on_event(&mut self, event: Event) {
        match event {
            Event::PortDown => self.ready.push_back(Step::Warn(format!(
                "port {} went down; the job goes on if it is back before it is needed",
                self.common.port.name
            ))),
            Event::PortUp => {}
            Event::SrqLow => {
                for lane in 0..self.shared.len() {
                    self.shared[lane].refills += 1;
                    if let Err(error) = self.shared[lane].refill() {
                        self.fail_all(&error.to_string());
                    }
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
        match (&connection.ending, &why) {
            (None, _) => {
                // It fails only if the adapter has stopped the queue pair itself.
                _ = connection.end.qp.halt();
                self.ending.push(index);
            }
            (Some(Ending::Vague(_)), Ending::Explained(_)) => {}
            _ => return,
        }
        connection.ending = Some(why);
    }

    /// Frees the ended connections that the sink has finished with.
    #[cold]
    pub fn bury(&mut self, oldest: usize) {
        for index in self.ending.drain(..oldest).collect::<Vec<_>>() {
            if self.connections[index].lent > 0 {
                self.ending.push(index);
                continue;
            }
            let connection = self.connections.remove(index);
            STATS.bytes_pinned.sub(connection.pinned());
            let Connection { end, peer, sends, opened, ending, incoming, .. } = connection;
            self.touched.retain(|&other| other != index);
            self.ringed.retain(|&other| other != index);
            self.by_qp.remove(&end.qp.number());
            self.dialer.order(Order::HangUp(end.serial));
            let lane = end.lane;
            // Only now has the adapter let go of the memory of its requests.
            drop(end);

            let route = self.route(peer, lane);
            let routed = route.connection.take_if(|current| *current == index).is_some();
            if opened && let Some(Ending::Vague(cause) | Ending::Explained(cause)) = ending {
                self.lose(peer, &cause);
            } else if routed {
                route.dialled = !route.is_idle();
                if route.dialled {
                    self.ready.push_back(Step::Dial(peer, lane));
                }
            }
            sends
                .pending
                .into_iter()
                .for_each(|pending| self.conclude(pending, Err(Fault::PeerLost)));
            if let Incoming::Bulk { landing, .. } = incoming {
                self.conclude(
                    Pending { done: landing.done, ..Pending::NOTHING },
                    Err(Fault::PeerLost),
                );
            }
        }
    }

    pub fn lose(&mut self, id: PeerId, cause: &str) {
        let peer = self.peer(id);
        if !std::mem::replace(&mut peer.gone, true) && !peer.left {
            let lanes = peer.routes.each_ref().map(|route| route.connection);
            self.ready.push_back(Step::Lost(id, format!("on {}, {cause}", self.common.port.name)));
            lanes
                .into_iter()
                .flatten()
                .for_each(|index| self.end(index, Ending::Vague(cause.into())));
        }
        self.fail_queued(id);
    }

    /// Fails what waits for a peer that is gone.
    pub fn fail_queued(&mut self, id: PeerId) {
        for lane in 0..2 {
            let route = self.route(id, lane);
            let frames =
                std::mem::take(&mut route.frames).into_iter().map(|it| (it.frame.done, None));
            let operations = std::mem::take(&mut route.operations).into_iter();
            for (done, pin) in frames.chain(operations.map(|it| (Some(it.done), it.pin))) {
                self.conclude(Pending { done, pin, ..Pending::NOTHING }, Err(Fault::PeerLost));
            }
        }
    }

    /// Says farewell on every connection, and waits until the peers' adapters have all of it.
    pub fn close(&mut self) {
        let deadline = Instant::now() + CLOSE_LIMIT;
        loop {
            self.gather();
            while let Some(step) = self.ready.pop_front() {
                if let Step::Packet(arrival) = step {
                    self.release(&arrival);
                }
            }
            let usable = self.connections.iter().filter(|(_, connection)| connection.is_usable());
            let usable: Vec<_> = usable.map(|(index, _)| index).collect();
            let busy = usable.into_iter().filter(|&index| !self.take_leave(index)).count();
            if busy == 0 || Instant::now() > deadline {
                break;
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        STATS.bytes_pinned.sub(self.connections.iter().map(|(_, it)| it.pinned()).sum());
    }

    /// Returns whether the farewell has arrived.
    fn take_leave(&mut self, index: usize) -> bool {
        let to = &mut self.connections[index];
        if !to.said_farewell && to.sends.room() >= 2 && to.sends.reads_left > 0 {
            to.said_farewell = self.outbox.packet(to, What::bare(kind::FAREWELL), []);
            if to.said_farewell && self.common.port.record.is(Fabric::Iwarp) {
                self.outbox.fence(to, Pending::NOTHING);
            }
        }
        let arrived = to.said_farewell && to.sends.in_use() == 0;
        self.flush(index);
        arrived
    }
}
