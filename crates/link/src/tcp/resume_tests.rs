//! A send queue and a reader, joined by simulated connections that break.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::IoSlice;
use std::sync::Arc;

use ferrule_base::testing::{Random, Recorder, numbered};
use ferrule_base::{Channel, Label, PeerId, Sink};
use ferrule_proto::tcp::Wire;
use ferrule_proto::tcp::frame::Frame;
use ferrule_proto::tcp::resume::{Generation, Splice};
use rustix::io::Errno;

use super::body::Body;
use super::queue::SendQueue;
use super::reader::{Event, Order, Pool, Reader};
use super::stream_tests::{enqueue, received};

/// One direction of a connection, with both kernels.
#[derive(Default)]
struct Pipe {
    in_flight: RefCell<VecDeque<u8>>,
    arrived: RefCell<VecDeque<u8>>,
    unacknowledged: Cell<usize>,
    is_broken: Cell<bool>,
}

impl Pipe {
    /// Lets `count` bytes arrive, and all but `lag` of those that have be acknowledged.
    fn carry(&self, count: usize, lag: usize) {
        let in_flight = &mut *self.in_flight.borrow_mut();
        self.arrived.borrow_mut().extend(in_flight.drain(..count.min(in_flight.len())));
        self.unacknowledged.update(|before| before.min(in_flight.len() + lag));
    }
}

impl Wire for Pipe {
    fn pull(&self, direct: &mut [u8], rest: &mut [u8]) -> Result<usize, Errno> {
        let mut arrived = self.arrived.borrow_mut();
        let places = direct.iter_mut().chain(rest).take(7);
        match places.map_while(|place| arrived.pop_front().map(|byte| *place = byte)).count() {
            0 => Err(if self.is_broken.get() { Errno::CONNRESET } else { Errno::AGAIN }),
            count => Ok(count),
        }
    }

    fn push(&self, parts: &[IoSlice]) -> Result<usize, Errno> {
        let count = parts.iter().map(|part| part.len()).sum();
        self.in_flight.borrow_mut().extend(parts.iter().flat_map(|part| &**part));
        self.unacknowledged.update(|before| before + count);
        Ok(count)
    }
}

#[derive(Default)]
struct Stream {
    queue: SendQueue,
    pipe: Arc<Pipe>,
    count: u32,
    released: usize,
    splice: Splice<Arc<Pipe>>,
    reader: Reader,
    order: Order,
    pool: Pool,
    sink: Recorder,
}

impl Stream {
    fn new() -> Self {
        let mut stream = Self::default();
        stream.splice.add(stream.pipe.clone(), Generation::FIRST);
        stream
    }

    fn send(&mut self, count: usize, lag: usize) {
        while !self.queue.is_written() {
            self.queue.write(&self.pipe).unwrap();
        }
        self.pipe.carry(count, lag);
        self.queue.acknowledge(self.pipe.unacknowledged.get(), |_, _| self.released += 1);
    }

    /// Goes on over a new connection. The old one is reset, or only stays silent.
    #[expect(clippy::arc_with_non_send_sync)]
    fn resume(&mut self, is_reset: bool) {
        std::mem::replace(&mut self.pipe, Arc::new(Pipe::default())).is_broken.set(is_reset);
        self.count += 1;
        let generation = Generation { count: self.count, by_origin: self.count.is_multiple_of(2) };
        self.queue.rewind();
        self.pipe.push(&[IoSlice::new(&generation.preamble(self.queue.acknowledged()))]).unwrap();
        self.splice.add(self.pipe.clone(), generation);
    }

    fn read(&mut self, mut reads: usize) {
        let Self { splice, reader, order, pool, sink, .. } = self;
        loop {
            match reader.next(order).unwrap() {
                Event::Message(label, mut loan) => sink.message(PeerId(0), label, loan.bytes()),
                Event::Place(label, head, len) => {
                    reader.receive_into(order, sink.place(PeerId(0), label, &head, len));
                }
                Event::Done(token, outcome) => sink.done(token, outcome),
                _ if reads == 0 => return,
                _ => {
                    reads -= 1;
                    if reader.fill(|a, b| splice.pull(a, b), order, pool, false).is_err() {
                        return;
                    }
                }
            }
        }
    }

    fn finish(mut self) -> Vec<Vec<u8>> {
        self.send(usize::MAX, 0);
        self.read(usize::MAX);
        assert_eq!((self.queue.acknowledged(), self.queue.borrowed()), (self.queue.end(), 0));
        assert_eq!((self.splice.wires().len(), self.splice.has_gap()), (1, false));
        received(&self.sink)
    }
}

const FRAMES: [&[u8]; 5] = [b"copied", b"a lent message", b"a bulk frame", b"", b"head"];

#[test]
fn a_break_at_every_byte_loses_and_repeats_nothing() {
    for (cut, lag) in (0..130).flat_map(|cut| [0, 1, 9, 50, 200].map(|lag| (cut, lag))) {
        for (is_reset, reads, second_cut) in
            [(true, 0, 3), (true, 99, 30), (false, 2, 8), (false, 99, 0)]
        {
            let mut stream = Stream::new();
            for (kind, frame) in [0, 1, 2, 1, 2].into_iter().zip(FRAMES) {
                enqueue(&mut stream.queue, kind, frame);
            }
            assert!(stream.queue.end() < 130);
            for cut in [cut, second_cut] {
                stream.send(cut, lag);
                stream.read(reads);
                assert!(!stream.splice.has_gap());
                stream.resume(is_reset);
            }
            assert_eq!(stream.finish(), FRAMES, "cut {cut}, lag {lag}");
        }
    }
}

#[test]
fn any_number_of_breaks_among_sends_and_reads_loses_and_repeats_nothing() {
    for seed in 0..200 {
        let (mut random, mut stream, mut sent) = (Random(seed), Stream::new(), Vec::new());
        for _ in 0..100 {
            match random.below(4) {
                0 => {
                    sent.push(
                        (0..random.below(60)).map(|_| random.below(256) as u8).collect::<Vec<_>>(),
                    );
                    enqueue(
                        &mut stream.queue,
                        random.below(3) as u8,
                        sent.last().unwrap().clone().leak(),
                    );
                }
                1 => stream.send(random.below(80), random.below(40)),
                2 => stream.read(random.below(10)),
                _ => stream.resume(random.percent(50)),
            }
            assert!(!stream.splice.has_gap());
        }
        assert_eq!(stream.finish(), sent, "seed {seed}");
    }
}

#[test]
fn a_long_body_is_lent_until_only_its_tail_is_unacknowledged() {
    let body = &*(0..400_000).map(|at| (at % 251) as u8).collect::<Vec<_>>().leak();
    let (label, mut stream) = (Label::new(Channel::Btl, 0), Stream::new());
    let frame = Frame::Bulk { label, head: &[], len: body.len() as u64 };
    stream.queue.lend(frame, &[], Body::Whole(numbered(body, 0)));
    stream.send(250_000, 0);
    assert_eq!(stream.released, 0);
    stream.send(100_000, 0);
    assert_eq!(stream.released, 1);
    stream.resume(true);
    assert!(stream.finish() == [body]);
}

#[test]
fn bytes_that_a_proxy_acknowledged_and_lost_are_missed() {
    let mut stream = Stream::new();
    FRAMES.iter().for_each(|frame| enqueue(&mut stream.queue, 0, frame));
    stream.send(usize::MAX, 0);
    stream.pipe.arrived.borrow_mut().truncate(20);
    stream.resume(true);
    stream.send(usize::MAX, 0);
    stream.read(usize::MAX);
    assert!(stream.splice.has_gap() && received(&stream.sink) == FRAMES[..1]);
}
