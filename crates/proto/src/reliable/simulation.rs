//! Engines on a simulated network with a simulated clock, for tests and benchmarks.
//!
//! A node spends [`Conditions::packet_cost`] on each packet that it takes from its receive queue,
//! useful or not, and a full queue drops what arrives. The seed decides everything else.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use ferrule_base::stats::Stats;
use ferrule_base::testing::Random;
use ferrule_base::{Outgoing, PeerId, ProcName, Sink};

use super::{Aligned, Engine, Micros, Parts, Path, Settings, Whole, Wire};

const BATCH: usize = 16;

/// What the network does to packets. Chances are in percent.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    pub loss: usize,
    pub duplication: usize,
    /// The chance that a packet is late, by up to `lateness`.
    pub reordering: usize,
    pub lateness: Micros,
    /// The chance that a send queue is full when asked.
    pub congestion: usize,
    pub latency: Micros,
    pub packet_cost: Micros,
    pub receive_queue: usize,
    pub mtu: u16,
    /// A longer packet is dropped on its way.
    pub path_mtu: usize,
}

impl Conditions {
    pub const CLEAN: Self = Self {
        loss: 0,
        duplication: 0,
        reordering: 0,
        lateness: 0,
        congestion: 0,
        latency: 3,
        packet_cost: 1,
        receive_queue: 1024,
        mtu: 4096,
        path_mtu: usize::MAX,
    };
}

/// The secret of node `rank`. It makes the stream to that node wrap after 100 packets.
pub fn secret(rank: u32) -> u64 {
    u64::from(rank + 1) << 32 | u64::from(u32::MAX - 99)
}

pub fn settings(rank: u32, receive_queue: usize) -> Settings {
    let me = ProcName { job: 1, rank };
    Settings { me, secret: secret(rank), receive_queue, min_timeout: 1000 }
}

/// The engine of node `rank`, with counters of its own, which are never freed.
pub fn engine(rank: u32, receive_queue: usize) -> (Engine, &'static Stats) {
    let stats = &*Box::leak(Box::new(Stats::new("simulated")));
    (Engine::new(settings(rank, receive_queue), stats), stats)
}

/// The wire of every node. A peer's id is its rank.
pub struct Fabric {
    pub conditions: Conditions,
    pub random: Random,
    /// What was transmitted and has not been routed yet.
    pub sent: Vec<(PeerId, Vec<u8>)>,
}

impl Fabric {
    pub fn new(seed: u64, conditions: Conditions) -> Self {
        Self { conditions, random: Random(seed), sent: Vec::new() }
    }
}

impl Wire for Fabric {
    fn identify(&mut self, name: ProcName) -> PeerId {
        PeerId(name.rank)
    }

    fn open(&mut self, peer: PeerId) -> Result<Path, String> {
        Ok(Path { secret: secret(peer.0), mtu: self.conditions.mtu })
    }

    fn has_room(&mut self, _: usize) -> bool {
        !self.random.percent(self.conditions.congestion)
    }

    fn transmit(&mut self, peer: PeerId, packet: &[u8]) {
        assert!(packet.len() <= self.conditions.mtu.into());
        self.sent.push((peer, packet.to_vec()));
    }
}

/// Gives `packet` to `engine`, and all that comes of it to `sink`.
pub fn feed(engine: &mut Engine, wire: &mut impl Wire, packet: &[u8], sink: &impl Sink) {
    report(engine, sink);
    if let Some(Whole { from, label, bytes }) = engine.receive(wire, packet) {
        sink.message(from, label, &mut Aligned::copy(bytes));
    }
    report(engine, sink);
}

fn report(engine: &mut Engine, sink: &impl Sink) {
    while let Some(event) = engine.next_event() {
        if let Some((from, buffer)) = event.report(sink) {
            engine.receive_into(from, buffer);
        }
    }
}

pub struct Node<S> {
    pub engine: Engine,
    pub stats: &'static Stats,
    pub sink: S,
    /// The longest silence of a peer that the engine has reported.
    pub silence: Micros,
    /// The packets that found the receive queue full.
    pub overflows: usize,
    queue: VecDeque<Vec<u8>>,
    /// It does nothing before this time.
    free_at: Micros,
    wake_at: Micros,
}

/// When, in which order, at which node, and the packet that arrives; without one the node wakes.
type Appointment = (Micros, u64, usize, Vec<u8>);

pub struct Network<S> {
    pub nodes: Vec<Node<S>>,
    pub fabric: Fabric,
    pub now: Micros,
    agenda: BinaryHeap<Reverse<Appointment>>,
    entries: u64,
}

impl<S: Sink + Default> Network<S> {
    pub fn new(size: usize, seed: u64, conditions: Conditions) -> Self {
        let node = |rank| {
            let (engine, stats) = engine(rank, conditions.receive_queue);
            let (sink, queue, wake_at) = (S::default(), VecDeque::new(), Micros::MAX);
            Node { engine, stats, sink, silence: 0, overflows: 0, queue, free_at: 0, wake_at }
        };
        let (nodes, fabric) = ((0..size as u32).map(node).collect(), Fabric::new(seed, conditions));
        Self { nodes, fabric, now: 0, agenda: BinaryHeap::new(), entries: 0 }
    }

    pub fn try_send(&mut self, from: usize, to: usize, frame: Parts) -> bool {
        let to = PeerId(to as u32);
        self.act(from, |engine, wire| {
            engine.try_send_short(wire, to, frame) || engine.try_send(wire, to, frame)
        })
    }

    pub fn send(&mut self, from: usize, to: usize, frame: Outgoing) {
        self.act(from, |engine, wire| engine.send(wire, PeerId(to as u32), frame));
    }

    /// Calls a node's engine, and routes what it sends.
    pub fn act<T>(&mut self, at: usize, action: impl FnOnce(&mut Engine, &mut Fabric) -> T) -> T {
        let outcome = action(&mut self.nodes[at].engine, &mut self.fabric);
        self.route(self.now);
        self.wake(at, self.now);
        outcome
    }

    /// Keeps a node away from its engine, as when a rank computes.
    pub fn pause(&mut self, at: usize, duration: Micros) {
        self.nodes[at].free_at = self.nodes[at].free_at.max(self.now + duration);
    }

    pub fn run_for(&mut self, duration: Micros) {
        let end = self.now + duration;
        while self.agenda.peek().is_some_and(|entry| entry.0.0 <= end) {
            self.step();
        }
        self.now = end;
    }

    /// Runs until `goal` holds, and says whether that took under `limit`.
    pub fn run_until(&mut self, limit: Micros, goal: impl Fn(&Self) -> bool) -> bool {
        let end = self.now + limit;
        while !goal(self) {
            if self.now > end || !self.step() {
                return false;
            }
        }
        true
    }

    fn step(&mut self) -> bool {
        let Some(Reverse((time, _, at, packet))) = self.agenda.pop() else { return false };
        self.now = time;
        let node = &mut self.nodes[at];
        if packet.is_empty() {
            if node.wake_at == time {
                node.wake_at = Micros::MAX;
                if node.free_at > time { self.wake(at, time) } else { self.poll(at) }
            }
        } else if node.queue.len() < self.fabric.conditions.receive_queue {
            node.queue.push_back(packet);
            self.wake(at, time);
        } else {
            node.overflows += 1;
        }
        true
    }

    fn poll(&mut self, at: usize) {
        let (node, wire) = (&mut self.nodes[at], &mut self.fabric);
        if self.now > node.free_at {
            // An idle rank polls all the time, so it has just ticked.
            node.engine.tick(wire, self.now);
        }
        let batch = node.queue.len().min(BATCH);
        for packet in node.queue.drain(..batch) {
            feed(&mut node.engine, wire, &packet, &node.sink);
        }
        let end = self.now + batch as Micros * wire.conditions.packet_cost;
        node.engine.tick(wire, end);
        report(&mut node.engine, &node.sink);
        while let Some((_, silence)) = node.engine.next_silent() {
            node.silence = node.silence.max(silence);
        }
        node.free_at = end.max(self.now + 1);
        let next = if node.queue.is_empty() { node.engine.deadline() } else { Some(end) };
        self.route(end);
        if let Some(next) = next {
            self.wake(at, next);
        }
    }

    fn wake(&mut self, at: usize, time: Micros) {
        let node = &mut self.nodes[at];
        let time = time.max(node.free_at);
        if time < node.wake_at {
            node.wake_at = time;
            self.plan(time, at, Vec::new());
        }
    }

    fn route(&mut self, departure: Micros) {
        let Conditions { loss, duplication, reordering, lateness, latency, path_mtu, .. } =
            self.fabric.conditions;
        for (to, packet) in std::mem::take(&mut self.fabric.sent) {
            let copies = 1 + usize::from(self.fabric.random.percent(duplication));
            for copy in std::iter::repeat_n(packet, copies) {
                let random = &mut self.fabric.random;
                let late = if random.percent(reordering) { random.below(lateness as _) } else { 0 };
                if !random.percent(loss) && copy.len() <= path_mtu {
                    self.plan(departure + latency + late as Micros, to.0 as usize, copy);
                }
            }
        }
    }

    fn plan(&mut self, time: Micros, at: usize, packet: Vec<u8>) {
        self.entries += 1;
        self.agenda.push(Reverse((time, self.entries, at, packet)));
    }
}
