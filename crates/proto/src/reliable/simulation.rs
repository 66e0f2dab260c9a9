//! Engines on a simulated network with a simulated clock, for tests and benchmarks.
//!
//! A process spends [`Conditions::packet_cost`] on each packet that it takes from its queue,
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

/// The secret of process `rank`. It makes the stream to that process wrap after 100 packets.
pub fn secret(rank: u32) -> u64 {
    u64::from(rank + 1) << 32 | u64::from(u32::MAX - 99)
}

pub fn settings(rank: u32, receive_queue: usize) -> Settings {
    let me = ProcName { job: 1, rank };
    Settings { me, secret: secret(rank), receive_queue, min_timeout: 1000 }
}

/// The engine of process `rank`, with counters of its own, which are never freed.
pub fn engine(rank: u32, receive_queue: usize) -> (Engine, &'static Stats) {
    let stats = &*Box::leak(Box::new(Stats::new("simulated")));
    (Engine::new(settings(rank, receive_queue), stats), stats)
}

/// The wire of every process. A peer's id is its rank.
pub struct Switch {
    pub conditions: Conditions,
    pub random: Random,
    /// What was transmitted and has not been routed yet.
    pub sent: Vec<(PeerId, Vec<u8>)>,
}

impl Switch {
    pub fn new(seed: u64, conditions: Conditions) -> Self {
        Self { conditions, random: Random(seed), sent: Vec::new() }
    }
}

impl Wire for Switch {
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

pub struct Process<S> {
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

/// When, in which order, at which process, and the packet that arrives; without one it wakes.
type Appointment = (Micros, u64, usize, Vec<u8>);

pub struct Network<S> {
    pub processes: Vec<Process<S>>,
    pub switch: Switch,
    pub now: Micros,
    agenda: BinaryHeap<Reverse<Appointment>>,
    entries: u64,
}

impl<S: Sink + Default> Network<S> {
    pub fn new(size: usize, seed: u64, conditions: Conditions) -> Self {
        let process = |rank| {
            let (engine, stats) = engine(rank, conditions.receive_queue);
            let (sink, queue, wake_at) = (S::default(), VecDeque::new(), Micros::MAX);
            Process { engine, stats, sink, silence: 0, overflows: 0, queue, free_at: 0, wake_at }
        };
        let (processes, switch) =
            ((0..size as u32).map(process).collect(), Switch::new(seed, conditions));
        Self { processes, switch, now: 0, agenda: BinaryHeap::new(), entries: 0 }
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

    /// Calls a process's engine, and routes what it sends.
    pub fn act<T>(&mut self, at: usize, action: impl FnOnce(&mut Engine, &mut Switch) -> T) -> T {
        let outcome = action(&mut self.processes[at].engine, &mut self.switch);
        self.route(self.now);
        self.wake(at, self.now);
        outcome
    }

    /// Keeps a process away from its engine, as when a rank computes.
    pub fn pause(&mut self, at: usize, duration: Micros) {
        self.processes[at].free_at = self.processes[at].free_at.max(self.now + duration);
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
        let process = &mut self.processes[at];
        if packet.is_empty() {
            if process.wake_at == time {
                process.wake_at = Micros::MAX;
                if process.free_at > time { self.wake(at, time) } else { self.poll(at) }
            }
        } else if process.queue.len() < self.switch.conditions.receive_queue {
            process.queue.push_back(packet);
            self.wake(at, time);
        } else {
            process.overflows += 1;
        }
        true
    }

    fn poll(&mut self, at: usize) {
        let (process, wire) = (&mut self.processes[at], &mut self.switch);
        if self.now > process.free_at {
            // An idle rank polls all the time, so it has just ticked.
            process.engine.tick(wire, self.now);
        }
        let batch = process.queue.len().min(BATCH);
        for packet in process.queue.drain(..batch) {
            feed(&mut process.engine, wire, &packet, &process.sink);
        }
        let end = self.now + batch as Micros * wire.conditions.packet_cost;
        process.engine.tick(wire, end);
        report(&mut process.engine, &process.sink);
        while let Some((_, silence)) = process.engine.next_silent() {
            process.silence = process.silence.max(silence);
        }
        process.free_at = end.max(self.now + 1);
        let next = if process.queue.is_empty() { process.engine.deadline() } else { Some(end) };
        self.route(end);
        if let Some(next) = next {
            self.wake(at, next);
        }
    }

    fn wake(&mut self, at: usize, time: Micros) {
        let process = &mut self.processes[at];
        let time = time.max(process.free_at);
        if time < process.wake_at {
            process.wake_at = time;
            self.plan(time, at, Vec::new());
        }
    }

    fn route(&mut self, departure: Micros) {
        let Conditions { loss, duplication, reordering, lateness, latency, path_mtu, .. } =
            self.switch.conditions;
        for (to, packet) in std::mem::take(&mut self.switch.sent) {
            let copies = 1 + usize::from(self.switch.random.percent(duplication));
            for copy in std::iter::repeat_n(packet, copies) {
                let random = &mut self.switch.random;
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
