//! SendQueuees and readers joined by scripted wires, which split and fail as they are told.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::IoSlice;

use ferrule_base::testing::Recorder;
use ferrule_base::{Channel, Fault, Label, PeerId, SendBuffer, Sink};
use ferrule_proto::tcp::Wire;
use ferrule_proto::tcp::frame::{Frame, INTACT, Malformed};
use proptest::prelude::*;
use rustix::io::Errno;

use super::body::Body;
use super::queue::SendQueue;
use super::reader::{Event, Order, Pool, Reader};

const LABEL: Label = Label::new(Channel::Btl, 3);

/// Moves at most `stride` bytes a call, and refuses to read from `unmapped`.
#[derive(Default)]
struct Script {
    bytes: RefCell<VecDeque<u8>>,
    stride: Cell<usize>,
    unmapped: &'static [u8],
}

impl Wire for Script {
    fn pull(&self, direct: &mut [u8], rest: &mut [u8]) -> Result<usize, Errno> {
        let mut queue = self.bytes.borrow_mut();
        let count = self.stride.get().min(queue.len()).min(direct.len() + rest.len());
        let bytes: Vec<u8> = queue.drain(..count).collect();
        let (first, second) = bytes.split_at(count.min(direct.len()));
        direct[..first.len()].copy_from_slice(first);
        rest[..second.len()].copy_from_slice(second);
        if count == 0 { Err(Errno::AGAIN) } else { Ok(count) }
    }

    fn push(&self, parts: &[IoSlice]) -> Result<usize, Errno> {
        let bytes: Vec<&u8> =
            parts.iter().flat_map(|part| &**part).take(self.stride.get()).collect();
        let is_unmapped =
            |byte: &&u8| self.unmapped.as_ptr_range().contains(&std::ptr::from_ref(*byte));
        if bytes.iter().any(is_unmapped) {
            return Err(Errno::FAULT);
        }
        self.bytes.borrow_mut().extend(bytes.iter().copied());
        Ok(bytes.len())
    }
}

impl Script {
    /// Writes all of `queue`, and returns the outcomes of its lent bodies.
    fn write(&self, queue: &mut SendQueue, stride: usize) -> Vec<Result<(), Fault>> {
        self.stride.set(stride);
        let mut outcomes = Vec::new();
        while !queue.is_written() {
            queue.write(self).unwrap();
            queue.acknowledge(stride % 40, |_, outcome| outcomes.push(outcome));
        }
        outcomes
    }
}

/// Reads the streams in turn, `stride` bytes at a time, until none can go on.
fn read(streams: &[&Script], stride: usize, sink: &Recorder) -> Result<Vec<Fault>, Malformed> {
    let (mut order, mut pool, mut faults) = (Order::default(), Pool::default(), Vec::new());
    let mut readers: Vec<_> = streams.iter().map(|_| Reader::default()).collect();
    let mut idle = 0;
    for stream in (0..streams.len()).cycle() {
        let reader = &mut readers[stream];
        streams[stream].stride.set(stride);
        let mut moved = true;
        match reader.next(&mut order)? {
            Event::Message(label, mut loan) => sink.message(PeerId(0), label, loan.bytes()),
            Event::Place(_, _, len) if len > 1 << 20 => break,
            Event::Place(label, head, len) => {
                reader.receive_into(&mut order, sink.place(PeerId(0), label, &head, len));
            }
            Event::Done(token, outcome) => {
                faults.extend(outcome.err());
                sink.done(token, outcome);
            }
            Event::Starved => {
                reader.rest(&mut pool);
                moved = reader
                    .fill(
                        |direct, rest| streams[stream].pull(direct, rest),
                        &mut order,
                        &mut pool,
                        false,
                    )
                    .is_ok();
            }
            Event::Waiting | Event::Retired | Event::Closed => moved = false,
        }
        idle = if moved { 0 } else { idle + 1 };
        if idle > 2 * streams.len() {
            break;
        }
    }
    Ok(faults)
}

pub fn received(sink: &Recorder) -> Vec<Vec<u8>> {
    assert_eq!(*sink.unfilled.borrow(), 0);
    sink.frames.borrow().iter().map(|(_, _, bytes)| bytes.clone()).collect()
}

/// Queues `body` as a copied message, a lent message or a bulk frame.
pub fn enqueue(queue: &mut SendQueue, kind: u8, body: &'static [u8]) {
    let (label, len) = (LABEL, body.len());
    let (head, rest) = body.split_at(len.min(5));
    let rest = Body::Whole(SendBuffer::from_static(rest, None));
    match kind {
        0 => queue.copy(Frame::Message { label, len, trailer: false }, &[body]),
        1 => queue.lend(Frame::Message { label, len, trailer: true }, head, rest),
        _ => {
            let frame = Frame::Bulk { label, head, len: rest.len() as u64 };
            queue.lend(frame, &[], rest);
        }
    }
}

proptest! {
    #![proptest_config(ferrule_base::seeded!())]

    #[test]
    fn frames_survive_writes_and_reads_split_at_every_byte(
        frames in prop::collection::vec((0..3u8, prop::collection::vec(any::<u8>(), 0..40)), 0..50),
        strides in prop::array::uniform2(prop_oneof![Just(1), 2..70usize, Just(1 << 20)]),
    ) {
        let (wire, mut queue, sink) = (Script::default(), SendQueue::default(), Recorder::default());
        for (kind, bytes) in &frames {
            enqueue(&mut queue, *kind, bytes.clone().leak());
        }
        let lent = frames.iter().filter(|(kind, _)| *kind > 0).count();
        prop_assert_eq!(wire.write(&mut queue, strides[0]), vec![Ok(()); lent]);
        prop_assert_eq!(read(&[&wire], strides[1], &sink), Ok(vec![]));
        prop_assert_eq!(received(&sink), frames.into_iter().map(|frame| frame.1).collect::<Vec<_>>());
    }

    #[test]
    fn a_damaged_stream_is_read_without_a_panic(at in 0..150usize, byte in any::<u8>()) {
        let streams = striped_then_moved();
        let stream = &mut streams[at % 2].bytes.borrow_mut();
        let at = at / 2 % stream.len();
        let before = std::mem::replace(&mut stream[at], byte);
        let copy = |bytes: &VecDeque<u8>| Script { bytes: bytes.clone().into(), ..Script::default() };
        let other = streams.iter().find_map(|stream| stream.bytes.try_borrow().ok()).unwrap();
        let outcome = read(&[&copy(stream), &copy(&other)], 3, &Recorder::default());
        prop_assert!(outcome.is_ok() || before != byte);
    }
}

/// A frame striped over two streams, a message on the first, and then one on the second.
fn striped_then_moved() -> [Script; 2] {
    let (first, rest) = Body::Whole(SendBuffer::from_static(b"0123456789", None)).split(5);
    let fragments = [first, rest.unwrap()];
    let mut queues = [SendQueue::default(), SendQueue::default()];
    queues[0].copy(Frame::Striped { label: LABEL, head: b"h", len: 10 }, &[]);
    for ((queue, offset), fragment) in queues.iter_mut().zip([0, 5]).zip(fragments) {
        queue.lend(Frame::Fragment { number: 0, offset, len: 5 }, &[], fragment);
    }
    enqueue(&mut queues[0], 0, b"second");
    queues[1].copy(Frame::After { count: 2 }, &[]);
    enqueue(&mut queues[1], 0, b"third");
    queues.map(|mut queue| {
        let wire = Script::default();
        wire.write(&mut queue, 99);
        wire
    })
}

#[test]
fn order_holds_across_streams_whichever_is_read_first() {
    for stride in 1..100 {
        for first in 0..2 {
            let (streams, sink) = (striped_then_moved(), Recorder::default());
            assert_eq!(read(&[&streams[first], &streams[1 - first]], stride, &sink), Ok(vec![]));
            assert_eq!(received(&sink), [&b"h0123456789"[..], b"second", b"third"]);
        }
    }
}

#[test]
fn what_a_write_through_leaves_follows_it() {
    for stride in 0..50 {
        let (wire, mut queue, sink) =
            (Script::default(), SendQueue::default(), Recorder::default());
        let frame = Frame::Bulk { label: LABEL, head: b"h", len: 10 };
        wire.stride.set(stride);
        let took_all = queue.write_through(&wire, frame, [&[], b"0123456789", &INTACT]);
        assert_eq!(took_all, Ok(stride >= 35));
        enqueue(&mut queue, 1, b"the second");
        wire.write(&mut queue, 7);
        assert_eq!(read(&[&wire], 99, &sink), Ok(vec![]));
        assert_eq!(received(&sink), [&b"h0123456789"[..], b"the second"]);
    }
}

#[test]
fn a_body_that_cannot_be_read_fails_alone_and_is_never_passed_off_as_data() {
    for (kind, stride) in [(1, 7), (1, 1 << 20), (2, 7), (2, 1 << 20)] {
        let bodies = [vec![1; 100], vec![2; 9000], vec![3; 100]].map(|body| &*body.leak());
        let wire = Script { unmapped: &bodies[1][50..], ..Script::default() };
        let (mut queue, sink) = (SendQueue::default(), Recorder::default());
        bodies.iter().for_each(|body| enqueue(&mut queue, kind, body));
        assert_eq!(wire.write(&mut queue, stride), [Ok(()), Err(Fault::BadBuffer), Ok(())]);
        let faults = read(&[&wire], 1 << 20, &sink).unwrap();
        let frames = received(&sink);
        assert_eq!((frames.len(), faults.len()), if kind == 1 { (2, 0) } else { (3, 1) });
        assert_eq!((&frames[0], frames.last().unwrap()), (&vec![1; 100], &vec![3; 100]));
    }
}
