//! Reads the rings and the inbox, and turns pieces into frames.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use ferrule_base::{Label, PeerId, ReceiveBuffer, Sink};
use zerocopy::{FromBytes, IntoBytes};

use super::errand::{Part, Request};
use super::inbox::{Inbox, Letter};
use super::layout::View;
use super::piece::{Header, Kind};
use super::ring::Consumer;
use super::{Fabric, MAX_MESSAGE, STATS, segment};

/// The most pieces from one source in one poll, so that no sender starves the rest.
const BATCH: usize = 64;

/// The state of the thread that polls. Cells let it go on while a piece is being handled.
pub struct Receiver {
    /// A bit for each ring that has a sender.
    open: Cell<u64>,
    rings: Box<[Ring]>,
    inbox: Inbox,
    /// Whether `letters` has any.
    has_letters: Cell<bool>,
    letters: RefCell<VecDeque<Letter>>,
    /// For each rank of the host, the frame that it has started and not finished.
    partial: Box<[Cell<Option<Partial>>]>,
    polls: AtomicU32,
    view: View,
}

// SAFETY: only `Link::poll` uses the receiver, and that runs on one thread at a time.
unsafe impl Sync for Receiver {}

struct Ring {
    consumer: Consumer,
    sender: Cell<Sender>,
    /// Pieces being handled. Nothing is released while an outer poll still uses its piece.
    depth: Cell<u32>,
    /// The last poll that found a piece.
    active_at: Cell<u32>,
}

#[derive(Clone, Copy)]
struct Sender {
    peer: PeerId,
    /// Its place among the ranks of the host.
    place: u32,
}

struct Partial {
    target: Target,
    arrived: usize,
    len: usize,
}

enum Target {
    /// A message's label, and its bytes in words, for their alignment.
    Message(Label, Vec<u64>),
    Bulk(ReceiveBuffer),
}

#[cold]
fn damaged() -> ! {
    panic!("a stray write has damaged the shared memory")
}

#[inline(always)]
fn label(header: Header) -> Label {
    Label::from_wire(header.label()).unwrap_or_else(|| damaged())
}

#[inline(always)]
fn deliver(from: Sender, header: Header, message: &mut [u8], sink: &impl Sink) {
    STATS.count_received(message.len());
    sink.message(from.peer, label(header), message);
}

impl Receiver {
    pub fn new(view: View, ranks: usize) -> Self {
        let ring = |index| Ring {
            consumer: Consumer::new(view.ring(index), view.geometry.ring()),
            sender: Cell::new(Sender { peer: PeerId(0), place: 0 }),
            depth: Cell::new(0),
            active_at: Cell::new(0),
        };
        Self {
            open: Cell::new(0),
            rings: (0..view.geometry.rings).map(ring).collect(),
            inbox: view.inbox(),
            has_letters: Cell::new(false),
            letters: RefCell::default(),
            partial: (0..ranks).map(|_| Cell::new(None)).collect(),
            polls: AtomicU32::new(0),
            view,
        }
    }

    /// Counts a poll, and says whether it is one of the few that do housekeeping.
    #[inline(always)]
    pub fn tick(&self) -> bool {
        let polls = self.polls().wrapping_add(1);
        self.polls.store(polls, Relaxed);
        polls.is_multiple_of(4096)
    }

    /// The polls so far, wrapping. Any thread may ask.
    #[inline(always)]
    pub fn polls(&self) -> u32 {
        self.polls.load(Relaxed)
    }

    #[inline(always)]
    pub fn poll(&self, fabric: &Fabric, sink: &impl Sink) -> usize {
        let (mut open, mut events) = (self.open.get(), 0);
        while open != 0 {
            let index = open.trailing_zeros();
            open &= open - 1;
            let consumer = &self.rings[index as usize].consumer;
            if consumer.is_ready() {
                events += self.drain(index, fabric, sink);
            } else {
                consumer.anticipate();
            }
        }
        if !self.inbox.is_empty() || self.has_letters.get() {
            events += self.read_letters(fabric, sink);
        }
        events
    }

    #[inline(never)]
    fn drain(&self, index: u32, fabric: &Fabric, sink: &impl Sink) -> usize {
        let Ring { consumer, sender, depth, active_at } = &self.rings[index as usize];
        // After a lone message, a look at the next slot would only delay the answer.
        let idle = self.polls().wrapping_sub(active_at.replace(self.polls())) > 1;
        let (mut left, mut last_len) = (if idle { 1 } else { BATCH }, 0);
        let (outer, before) = (depth.replace(depth.get() + 1), consumer.count());
        // A nested poll may have closed the ring, and its next sender is not known yet.
        while left > 0 && self.open.get() >> index & 1 != 0 {
            left -= 1;
            if let Some((header, bytes)) = consumer.next_short_message() {
                last_len = 0;
                // SAFETY: a piece is taken once, and `depth` keeps it from being released.
                deliver(sender.get(), header, unsafe { bytes.bytes() }, sink);
                continue;
            }
            std::hint::cold_path();
            let Some(header) = self.take_piece(index, fabric, sink) else { break };
            last_len = header.len();
            if idle && !header.is(Kind::Message) && consumer.count().wrapping_sub(before) == 1 {
                left = BATCH;
            }
        }
        depth.set(outer);
        let count = (consumer.count().wrapping_sub(before) as usize).min(BATCH);
        if idle && left == 0 && count == 1 {
            fabric.expect_answer(sender.get().place as usize, last_len);
        }
        if outer == 0 && count > 0 {
            consumer.release();
        }
        count
    }

    /// Handles a ring's next piece of any kind, if there is one.
    #[inline(never)]
    fn take_piece(&self, index: u32, fabric: &Fabric, sink: &impl Sink) -> Option<Header> {
        let Ring { consumer, sender, depth, .. } = &self.rings[index as usize];
        let (header, bytes) = consumer.next()?;
        if header.is(Kind::RingReturned) {
            self.close(index);
            return None;
        }
        // SAFETY: a piece is taken once, and `depth` keeps it from being released.
        self.handle(sender.get(), header, unsafe { bytes.bytes() }, fabric, sink);
        if depth.get() == 1 && consumer.release_is_due() {
            consumer.release();
        }
        Some(header)
    }

    #[cold]
    fn close(&self, index: u32) {
        self.open.set(self.open.get() & !(1 << index));
        self.rings[index as usize].consumer.reset();
        self.view.free_ring(index);
    }

    #[inline(never)]
    fn read_letters(&self, fabric: &Fabric, sink: &impl Sink) -> usize {
        if !self.has_letters.get() {
            self.inbox.collect(&mut self.letters.borrow_mut());
        }
        for count in 0..BATCH {
            let mut letters = self.letters.borrow_mut();
            let Some(letter) = letters.pop_front() else { return count };
            self.has_letters.set(!letters.is_empty());
            drop(letters);
            let Some(neighbour) = fabric.neighbours.get(letter.sender as usize) else { damaged() };
            let sender = Sender { peer: neighbour.peer, place: letter.sender };
            if letter.header.is(Kind::RingTaken) {
                let index = letter.header.label().into();
                // The pages exist; this only saves a fault on each.
                let first = self.view.geometry.ring().first_size();
                segment::populate(self.view.ring(index).part(0, first));
                self.rings[index as usize].sender.set(sender);
                self.open.set(self.open.get() | 1 << index);
            } else {
                // SAFETY: the letter has left the queue, and is discarded after this.
                self.handle(sender, letter.header, unsafe { letter.bytes.bytes() }, fabric, sink);
            }
            let opened = letter.header.is(Kind::RingTaken).then(|| letter.header.label());
            self.inbox.discard(letter);
            if let Some(index) = opened {
                self.drain(index.into(), fabric, sink);
            }
        }
        BATCH
    }

    #[inline(always)]
    fn handle(
        &self,
        from: Sender,
        header: Header,
        bytes: &mut [u8],
        fabric: &Fabric,
        sink: &impl Sink,
    ) {
        if header.is(Kind::Message) {
            deliver(from, header, bytes, sink);
        } else {
            self.handle_other(from, header, bytes, fabric, sink);
        }
    }

    #[inline(never)]
    fn handle_other(
        &self,
        from: Sender,
        header: Header,
        bytes: &[u8],
        fabric: &Fabric,
        sink: &impl Sink,
    ) {
        let (prefix, body) = header.split(bytes).unwrap_or_else(|| damaged());
        let place = from.place as usize;
        let mut partial = if header.is(Kind::Bulk) {
            STATS.count_received(prefix.len() + body.len());
            let buffer = sink.place(from.peer, label(header), prefix, body.len());
            Partial { target: Target::Bulk(buffer), arrived: 0, len: body.len() }
        } else if header.is(Kind::More) {
            self.partial[place].take().unwrap_or_else(|| damaged())
        } else if header.is(Kind::BulkStart) {
            let partial = Partial::start(from.peer, header, prefix, sink);
            fabric.invite(place, partial.len);
            partial
        } else if header.is(Kind::MessageStart) {
            Partial::start(from.peer, header, prefix, sink)
        } else {
            return handle_transfer(from, header, (prefix, body), fabric, sink);
        };
        match &mut partial.target {
            Target::Bulk(buffer) => buffer.store(partial.arrived, body),
            Target::Message(_, words) => {
                words.as_mut_bytes()[partial.arrived..][..body.len()].copy_from_slice(body);
            }
        }
        partial.arrived += body.len();
        if partial.arrived < partial.len {
            return self.partial[place].set(Some(partial));
        }
        match partial.target {
            Target::Bulk(buffer) => buffer.report(sink, Ok(())),
            Target::Message(label, mut words) => {
                sink.message(from.peer, label, &mut words.as_mut_bytes()[..partial.len]);
            }
        }
    }
}

/// Takes a piece that is about a put, a get or an offer.
fn handle_transfer(
    from: Sender,
    header: Header,
    (prefix, body): (&[u8], &[u8]),
    fabric: &Fabric,
    sink: &impl Sink,
) {
    fn read<T: FromBytes>(prefix: &[u8]) -> T {
        T::read_from_bytes(prefix).unwrap_or_else(|_| damaged())
    }

    let place = from.place as usize;
    if header.is(Kind::Pull) {
        fabric.help(place, read(prefix));
    } else if header.is(Kind::Pulled) {
        fabric.pulled(place, read(prefix), body, sink);
    } else if header.is(Kind::Pushed) {
        read::<Part>(prefix).store(fabric.neighbours[place].view, body);
    } else if header.is(Kind::Assist) {
        fabric.assist(place, read(prefix));
    } else if header.is(Kind::Invitation) {
        fabric.accept_invitation(place);
    } else if header.is(Kind::Offer) {
        let offer: Request = read(prefix);
        STATS.count_received(body.len() + offer.len as usize);
        let buffer = sink.place(from.peer, label(header), body, offer.len as usize);
        fabric.fetch(place, offer, buffer, sink);
    } else {
        damaged()
    }
}

impl Partial {
    fn start(from: PeerId, header: Header, prefix: &[u8], sink: &impl Sink) -> Self {
        let (len, head) = u64::read_from_prefix(prefix).unwrap_or_else(|_| damaged());
        let len = len as usize;
        STATS.count_received(head.len() + len);
        if header.is(Kind::BulkStart) {
            let buffer = sink.place(from, label(header), head, len);
            return Self { target: Target::Bulk(buffer), arrived: 0, len };
        }
        if len > MAX_MESSAGE {
            damaged();
        }
        let mut words = vec![0u64; (head.len() + len).div_ceil(8)];
        words.as_mut_bytes()[..head.len()].copy_from_slice(head);
        let target = Target::Message(label(header), words);
        Self { target, arrived: head.len(), len: head.len() + len }
    }
}
