//! The datagram protocol at scale, on a simulated network: one "name value" line for each figure.
//!
//! Run it with `cargo run --release --example reliable`. Only the `_ns` figures are real time.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use ferrule_base::testing::Numbered;
use ferrule_base::{
    Channel, Fault, Label, Outgoing, PeerId, ReceiveBuffer, SendBuffer, Shape, Sink, Token,
};
use ferrule_proto::reliable::simulation::{Conditions, Network, Switch, engine, feed};
use ferrule_proto::reliable::{Engine, HEADER, Micros};

const LABEL: Label = Label::new(Channel::Btl, 1);

/// The heap in use, counting for each block what glibc does: 8 more, rounded to 16, at least 32.
static HEAP: AtomicUsize = AtomicUsize::new(0);

struct Counting;

fn block(layout: Layout) -> usize {
    (layout.size() + 8).next_multiple_of(16).max(32)
}

// SAFETY: it passes each call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(block(layout), Relaxed);
        // SAFETY: the caller's duties are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        HEAP.fetch_sub(block(layout), Relaxed);
        // SAFETY: the caller's duties are the same.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Counts the frames that arrived whole.
#[derive(Default)]
struct Tally(Cell<usize>);

impl Sink for Tally {
    fn message(&self, _: PeerId, _: Label, _: &mut [u8]) {
        self.0.update(|count| count + 1);
    }

    fn place(&self, _: PeerId, _: Label, _: &[u8], _: usize) -> ReceiveBuffer {
        ReceiveBuffer::discarding(Some(Token::new(Numbered(0))))
    }

    fn done(&self, _: Token, outcome: Result<(), Fault>) {
        outcome.expect("no peer is lost");
        self.0.update(|count| count + 1);
    }

    fn lost(&self, peer: PeerId, cause: &str) {
        panic!("{peer:?} is lost: {cause}");
    }
}

/// Process 0 and the process that it is talking to.
struct Pair {
    engines: [Engine; 2],
    wire: Switch,
    tally: Tally,
    now: Micros,
}

impl Pair {
    /// A message each way, and then a tick `pause` later.
    fn exchange(&mut self, rank: u32, pause: Micros) {
        for (from, to) in [(0, PeerId(rank)), (1, PeerId(0))] {
            self.engines[from].send(&mut self.wire, to, Outgoing::control(LABEL, &[0; 24]));
            self.deliver(0);
        }
        self.deliver(pause);
    }

    fn deliver(&mut self, pause: Micros) {
        self.now += pause;
        self.engines.iter_mut().for_each(|engine| engine.tick(&mut self.wire, self.now));
        while let Some((to, packet)) = self.wire.sent.pop() {
            feed(&mut self.engines[usize::from(to.0 > 0)], &mut self.wire, &packet, &self.tally);
        }
    }
}

/// The best of 20 rounds, in nanoseconds for each call.
fn time(calls: u32, mut call: impl FnMut()) -> f64 {
    let round = |_| {
        let start = Instant::now();
        (0..calls).for_each(|_| call());
        start.elapsed().as_secs_f64() * 1e9 / f64::from(calls)
    };
    (0..20).map(round).fold(f64::MAX, f64::min)
}

/// Process 0 exchanges messages with `peers` others, which then fall idle.
fn idle(peers: u32) {
    let mut pair = Pair {
        engines: [0, 1].map(|rank| engine(rank, 1024).0),
        wire: Switch::new(1, Conditions::CLEAN),
        tally: Tally::default(),
        now: 0,
    };
    let before = HEAP.load(Relaxed);
    let mut leaked = 0;
    for rank in 1..=peers {
        let (other, stats) = engine(rank, 1024);
        leaked += block(Layout::for_value(stats));
        pair.engines[1] = other;
        pair.exchange(rank, 500);
    }
    while pair.engines[0].deadline().is_some() {
        pair.deliver(1000);
    }
    assert_eq!(pair.tally.0.get(), 2 * peers as usize);
    if peers >= 1000 {
        let bytes = HEAP.load(Relaxed) - before - leaked;
        println!("idle_peer_bytes_{peers} {}", bytes / peers as usize);
    }
    let tick = time(1_000_000, || black_box(&mut pair.engines[0]).tick(&mut pair.wire, pair.now));
    println!("idle_tick_ns_{peers} {tick:.1}");
    println!("round_trip_ns_{peers} {:.0}", time(20_000, || pair.exchange(peers, 2)));
}

/// `senders` each send process 0 `packets` full packets at once. The figure is the share of the
/// time, from the start to the last byte, that process 0 spent on packets it needed.
fn goodput(name: &str, senders: usize, packets: usize, conditions: Conditions) {
    let bytes = &*vec![1; packets * (usize::from(conditions.mtu) - HEADER) - 16].leak();
    let mut net = Network::<Tally>::new(1 + senders, 1, conditions);
    for from in 1..=senders {
        let body = SendBuffer::from_static(bytes, None);
        net.send(from, 0, Outgoing { shape: Shape::Bulk, body, ..Outgoing::control(LABEL, &[]) });
    }
    assert!(net.run_until(600_000_000, |net| net.processes[0].sink.0.get() == senders));
    let useful = (senders * packets) as f64 * conditions.packet_cost as f64;
    println!("{name}_goodput_percent {:.1}", 100.0 * useful / net.now as f64);
}

fn main() {
    [10, 1000, 100_000].into_iter().for_each(idle);
    for receive_queue in [4000, 512] {
        for (size, packets) in [("1m", 256), ("64k", 16)] {
            let name = format!("incast_1000_{size}_queue_{receive_queue}");
            goodput(&name, 1000, packets, Conditions { receive_queue, ..Conditions::CLEAN });
        }
    }
    for loss in [0, 1, 5] {
        let conditions = Conditions { loss, ..Conditions::CLEAN };
        goodput(&format!("stream_loss_{loss}"), 1, 50_000, conditions);
    }
}
