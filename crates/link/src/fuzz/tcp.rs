//! The handshake of a TCP connection, and the frames on it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{IoSlice, Read, Write};

use ferrule_base::fuzz::{Input, Lender};
use ferrule_base::{Fault, PeerId, ProcName, Sink};
use ferrule_proto::tcp::Wire;
use ferrule_proto::tcp::handshake::{Claim, Handshake, Identity, Step};
use ferrule_proto::tcp::resume::{Generation, Splice};
use ferrule_proto::tcp::streams::Grade;
use ferrule_proto::tcp::tls::{Acceptor, Tls};
use rustix::io::Errno;

use crate::tcp::reader::{Event, Order, Pool, Reader};

/// A true handshake, damaged on its way. Whatever it then proves must still be true.
pub fn tcp_handshake(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    let names = [0, 1].map(|rank| ProcName { job: 1, rank });
    let acceptor = Identity { name: names[1], filter: 5, secret: [9; 16] };
    let grade = Grade { speed: 100, upward: true, serial: 3, interfaces: [2, 4], is_extra: false };
    let claim = Claim { grade, generation: Generation { count: 2, by_origin: false } };
    let (dialler, mut message) = Handshake::dial(names[0], acceptor, claim, [1; 16]);
    let mut sides = [Handshake::accept(acceptor, [2; 16]), dialler];
    for at in [0, 1, 0, 1] {
        input.damage(&mut message);
        message.extend(input.chunk(64));
        let mut rest = &std::mem::take(&mut message)[..];
        while message.is_empty() && !rest.is_empty() {
            let len = rest.len().min(sides[at].wants()).min(1 + input.below(64));
            match sides[at].feed(rest.split_off(..len).expect("that many are left")) {
                Step::Continue(reply) => message = reply,
                Step::Proven(reply, name, proven) => {
                    assert_eq!((name, proven), (names[at], claim));
                    (message, rest) = (reply, &[]);
                }
                Step::Refused(_) => return,
            }
        }
    }
}

/// Gives out its bytes, at most `stride` at a time.
struct Recording<'a> {
    bytes: RefCell<&'a [u8]>,
    stride: usize,
}

impl Wire for Recording<'_> {
    fn pull(&self, direct: &mut [u8], rest: &mut [u8]) -> Result<usize, Errno> {
        let mut bytes = self.bytes.borrow_mut();
        let count = self.stride.min(bytes.len()).min(direct.len() + rest.len());
        let taken = bytes.split_off(..count).expect("that many are left");
        let (first, second) = taken.split_at(count.min(direct.len()));
        direct[..first.len()].copy_from_slice(first);
        rest[..second.len()].copy_from_slice(second);
        Ok(count)
    }

    fn push(&self, _: &[IoSlice]) -> Result<usize, Errno> {
        Err(Errno::PIPE)
    }
}

/// Any bytes on two streams from one peer, each resumed once, read in turn until one is malformed
/// or both have ended.
pub fn tcp_stream(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    let stride = 1 + input.below(256);
    let mut streams = [Splice::default(), Splice::default()];
    let resumed = [input.chunk(40), input.chunk(40)];
    for ((splice, first), second) in
        streams.iter_mut().zip([input.chunk(255), input.rest()]).zip(resumed)
    {
        for (count, bytes) in (0..).zip([first, second]) {
            let generation = Generation { count, by_origin: true };
            splice.add(Recording { bytes: RefCell::new(bytes), stride }, generation);
        }
    }
    let (mut order, mut pool, sink) = (Order::default(), Pool::default(), Lender::default());
    let mut readers = [Reader::default(), Reader::default()];
    let (mut ended, mut stuck) = ([false; 2], 0);
    for at in [0, 1].into_iter().cycle() {
        let reader = &mut readers[at];
        let mut moved = true;
        match if ended[at] { Ok(Event::Waiting) } else { reader.next(&mut order) } {
            Ok(Event::Message(label, mut loan)) => sink.message(PeerId(0), label, loan.bytes()),
            Ok(Event::Place(label, head, len)) => {
                reader.receive_into(&mut order, sink.place(PeerId(0), label, &head, len));
            }
            Ok(Event::Done(token, outcome)) => sink.done(token, outcome),
            Ok(Event::Starved) => {
                let pull = |direct: &mut _, rest: &mut _| streams[at].pull(direct, rest);
                ended[at] = reader.fill(pull, &mut order, &mut pool, false).is_err();
            }
            Ok(Event::Waiting) => moved = false,
            Ok(Event::Retired | Event::Closed) => ended[at] = true,
            Err(_) => break,
        }
        stuck = if moved { 0 } else { stuck + 1 };
        if stuck > 2 {
            break;
        }
    }
    let unfilled = readers.into_iter().filter_map(Reader::abandon).chain(order.abandon());
    unfilled.for_each(|token| sink.done(token, Err(Fault::PeerLost)));
    sink.assert_all_returned();
}

/// Takes all that is pushed, and gives what it is told to.
#[derive(Default)]
struct Relay {
    sent: RefCell<Vec<u8>>,
    arriving: RefCell<VecDeque<u8>>,
}

impl Wire for Relay {
    fn pull(&self, _: &mut [u8], rest: &mut [u8]) -> Result<usize, Errno> {
        self.arriving.borrow_mut().read(rest).ok().filter(|count| *count > 0).ok_or(Errno::AGAIN)
    }

    fn push(&self, parts: &[IoSlice]) -> Result<usize, Errno> {
        self.sent.borrow_mut().write_vectored(parts).or(Err(Errno::NOMEM))
    }
}

/// An encrypted connection, damaged on its way. What it delivers is the start of what was sent.
pub fn tcp_encrypted(bytes: &[u8]) {
    let (mut input, seed, relay) = (Input::new(bytes), [9; 32], Relay::default());
    let mut sides = [Tls::dial(&seed), Acceptor::new(&seed).accept()].map(|tls| (tls, 0u8, 0u8));
    let mut waiting = [VecDeque::new(), VecDeque::new()];
    for at in [0, 1].into_iter().cycle().take(8) {
        let ((tls, sent, received), mut room) = (&mut sides[at], [0; 7]);
        relay.arriving.replace(std::mem::take(&mut waiting[at]));
        while let Ok(count) = tls.pull(&relay, &mut [], &mut room) {
            assert!(room[..count].iter().copied().eq(*received..*received + count as u8));
            *received += count as u8;
        }
        let text: Vec<u8> = (*sent..*sent + 20).collect();
        *sent += tls.push(&relay, &[IoSlice::new(&text)]).unwrap_or(0) as u8;
        let mut flight = relay.sent.take();
        if input.below(4) == 0 {
            input.damage(&mut flight);
            flight.extend(input.chunk(64));
        }
        waiting[1 - at].extend(flight);
    }
}
