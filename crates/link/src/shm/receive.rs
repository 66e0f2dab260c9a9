//! Reads the rings and the inbox, and turns fragments into frames.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use ferrule_base::{Label, PeerId, ReceiveBuffer, Sink};
use zerocopy::{FromBytes, IntoBytes};

use super::fragment::{Header, Kind};
use super::inbox::{Entry, Inbox};
use super::layout::View;
use super::ring::Consumer;
use super::transport::{UPPER_LABEL, Upper};
use super::tuning::RingReader;
use super::{MAX_MESSAGE, STATS, segment};

/// The most fragments from one source in one poll, so that no sender starves the rest.
const BATCH: usize = 64;

/// The state of the thread that polls. Cells let it go on while a fragment is being handled.
pub struct Receiver {
    /// A bit for each ring that has a sender.
    open: Cell<u64>,
    rings: Box<[Ring]>,
    inbox: Inbox,
    /// Whether `entries` has any.
    has_entries: Cell<bool>,
    entries: RefCell<VecDeque<Entry>>,
    /// For each rank of the host, the frame that it has started and not finished.
    partial: Box<[Cell<Option<Partial>>]>,
    polls: AtomicU32,
    view: View,
}

// SAFETY: only `Link::poll` uses the receiver, and that runs on one thread at a time.
unsafe impl Sync for Receiver {}

struct Ring {
    reader: RingReader,
    sender: Cell<Sender>,
    /// Fragments being handled. Nothing is released while an outer poll still uses its fragment.
    depth: Cell<u32>,
    /// The last poll that found a fragment.
    active_at: Cell<u32>,
}

#[derive(Clone, Copy)]
struct Sender {
    peer: PeerId,
    local_rank: u32,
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
pub fn damaged() -> ! {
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
            reader: RingReader::new(Consumer::new(view.ring(index), view.geometry.ring())),
            sender: Cell::new(Sender { peer: PeerId(0), local_rank: 0 }),
            depth: Cell::new(0),
            active_at: Cell::new(0),
        };
        STATS.polled_lines.add(view.geometry.lists.into());
        Self {
            open: Cell::new(0),
            rings: (0..view.geometry.rings.into()).map(ring).collect(),
            inbox: view.inbox(),
            has_entries: Cell::new(false),
            entries: RefCell::default(),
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
        polls.is_multiple_of(1024)
    }

    /// The polls so far, wrapping. Any thread may ask.
    #[inline(always)]
    pub fn polls(&self) -> u32 {
        self.polls.load(Relaxed)
    }

    #[inline(always)]
    pub fn poll(&self, upper: &impl Upper, sink: &impl Sink) -> usize {
        let (mut open, mut events) = (self.open.get(), 0);
        while open != 0 {
            let index = open.trailing_zeros();
            open &= open - 1;
            let reader = &self.rings[index as usize].reader;
            if reader.is_ready() {
                events += self.drain(index, upper, sink);
            } else {
                reader.idle();
            }
        }
        if !self.inbox.is_empty() || self.has_entries.get() {
            events += self.read_entries(upper, sink);
        }
        events
    }

    #[inline(never)]
    fn drain(&self, index: u32, upper: &impl Upper, sink: &impl Sink) -> usize {
        let Ring { reader, sender, depth, active_at } = &self.rings[index as usize];
        // After a lone message, a look at the next slot would only delay the answer.
        let idle = self.polls().wrapping_sub(active_at.replace(self.polls())) > 1;
        let (mut left, mut last_len) = (if idle { 1 } else { BATCH }, 0);
        let (outer, before) = (depth.replace(depth.get() + 1), reader.count());
        // A nested poll may have closed the ring, and its next sender is not known yet.
        while left > 0 && self.open.get() >> index & 1 != 0 {
            left -= 1;
            if let Some((header, bytes)) = reader.next_inline_message() {
                last_len = 0;
                // SAFETY: a fragment is taken once, and `depth` keeps it from being released.
                deliver(sender.get(), header, unsafe { bytes.bytes() }, sink);
                continue;
            }
            std::hint::cold_path();
            let Some(header) = self.take_fragment(index, upper, sink) else { break };
            last_len = header.len();
            if idle && !header.is(Kind::Message) && reader.count().wrapping_sub(before) == 1 {
                left = BATCH;
            }
        }
        depth.set(outer);
        let count = (reader.count().wrapping_sub(before) as usize).min(BATCH);
        if idle && left == 0 && count == 1 {
            upper.transport().expect_answer(sender.get().local_rank as usize, last_len);
        }
        if outer == 0 && count > 0 {
            reader.release();
        }
        count
    }

    /// Handles a ring's next fragment of any kind, if there is one.
    #[inline(never)]
    fn take_fragment(&self, index: u32, upper: &impl Upper, sink: &impl Sink) -> Option<Header> {
        let Ring { reader, sender, depth, .. } = &self.rings[index as usize];
        let (header, bytes) = reader.next()?;
        if header.is(Kind::RingReturned) {
            self.close(index);
            return None;
        }
        // SAFETY: a fragment is taken once, and `depth` keeps it from being released.
        self.handle(sender.get(), header, unsafe { bytes.bytes() }, upper, sink);
        if depth.get() == 1 && reader.release_is_due() {
            reader.release();
        }
        Some(header)
    }

    #[cold]
    fn close(&self, index: u32) {
        self.open.set(self.open.get() & !(1 << index));
        self.rings[index as usize].reader.reset();
        self.view.free_ring(index);
        STATS.polled_lines.sub(1);
    }

    #[inline(never)]
    fn read_entries(&self, upper: &impl Upper, sink: &impl Sink) -> usize {
        if !self.has_entries.get() {
            self.inbox.collect(&mut self.entries.borrow_mut());
        }
        for count in 0..BATCH {
            let mut entries = self.entries.borrow_mut();
            let Some(entry) = entries.pop_front() else { return count };
            self.has_entries.set(!entries.is_empty());
            drop(entries);
            let Some(neighbour) = upper.transport().neighbours.get(entry.sender as usize) else {
                damaged()
            };
            let sender = Sender { peer: neighbour.peer, local_rank: entry.sender };
            if entry.header.is(Kind::RingTaken) {
                let index = entry.header.label().into();
                // The pages exist; this only saves a fault on each.
                let first = self.view.geometry.ring().first_size();
                segment::populate(self.view.ring(index).part(0, first));
                self.rings[index as usize].sender.set(sender);
                self.open.set(self.open.get() | 1 << index);
                STATS.polled_lines.add(1);
            } else {
                // SAFETY: the entry has left the queue, and is discarded after this.
                self.handle(sender, entry.header, unsafe { entry.bytes.bytes() }, upper, sink);
            }
            let opened = entry.header.is(Kind::RingTaken).then(|| entry.header.label());
            self.inbox.discard(entry);
            if let Some(index) = opened {
                self.drain(index.into(), upper, sink);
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
        upper: &impl Upper,
        sink: &impl Sink,
    ) {
        if header.is(Kind::Message) {
            deliver(from, header, bytes, sink);
        } else {
            self.handle_other(from, header, bytes, upper, sink);
        }
    }

    #[inline(never)]
    fn handle_other(
        &self,
        from: Sender,
        header: Header,
        bytes: &[u8],
        upper: &impl Upper,
        sink: &impl Sink,
    ) {
        let (prefix, body) = header.split(bytes).unwrap_or_else(|| damaged());
        let rank = from.local_rank as usize;
        let mut partial = if header.is(Kind::Bulk) {
            Partial::bulk(from, header, prefix, body.len(), upper, sink)
        } else if header.is(Kind::More) {
            self.partial[rank].take().unwrap_or_else(|| damaged())
        } else if header.is(Kind::Upper) {
            return upper.fragment(rank, header.label(), prefix, body, sink);
        } else {
            let (len, head) = u64::read_from_prefix(prefix).unwrap_or_else(|_| damaged());
            if header.is(Kind::BulkStart) {
                upper.long_frame_began(rank, len as usize);
                Partial::bulk(from, header, head, len as usize, upper, sink)
            } else {
                Partial::message(header, head, len as usize)
            }
        };
        match &mut partial.target {
            Target::Bulk(buffer) => buffer.store(partial.arrived, body),
            Target::Message(_, words) => {
                words.as_mut_bytes()[partial.arrived..][..body.len()].copy_from_slice(body);
            }
        }
        partial.arrived += body.len();
        if partial.arrived < partial.len {
            return self.partial[rank].set(Some(partial));
        }
        match partial.target {
            Target::Bulk(buffer) => buffer.report(sink, Ok(())),
            Target::Message(label, mut words) => {
                sink.message(from.peer, label, &mut words.as_mut_bytes()[..partial.len]);
            }
        }
    }
}

impl Partial {
    /// A bulk frame with a body of `len` bytes.
    #[inline(always)]
    fn bulk(
        from: Sender,
        header: Header,
        head: &[u8],
        len: usize,
        upper: &impl Upper,
        sink: &impl Sink,
    ) -> Self {
        let buffer = if header.label() == UPPER_LABEL {
            upper.place(from.local_rank as usize, head)
        } else {
            STATS.count_received(head.len() + len);
            sink.place(from.peer, label(header), head, len)
        };
        Self { target: Target::Bulk(buffer), arrived: 0, len }
    }

    fn message(header: Header, head: &[u8], len: usize) -> Self {
        if !header.is(Kind::MessageStart) || len > MAX_MESSAGE {
            damaged();
        }
        STATS.count_received(head.len() + len);
        let mut words = vec![0u64; (head.len() + len).div_ceil(8)];
        words.as_mut_bytes()[..head.len()].copy_from_slice(head);
        let target = Target::Message(label(header), words);
        Self { target, arrived: head.len(), len: head.len() + len }
    }
}
