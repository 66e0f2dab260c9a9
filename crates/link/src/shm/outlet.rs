//! The way to one peer: its inbox at first, and a ring once there is traffic enough.
//!
//! Order survives both changes. The move to a ring is announced through the inbox, and the
//! receiver reads the ring only from then on. A ring is returned only when it is empty.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use ferrule_base::{MAX_HEAD, Outgoing, Shape, Token};

use super::inbox::{self, Inbox};
use super::layout::{Geometry, View};
use super::piece::{Kind, LINE, LONGEST_PREFIX, Piece};
use super::processor::Habits;
use super::ring::Producer;
use super::{STATS, segment};

/// The bytes of traffic that earn a ring where there are too few for all.
const RING_PRICE: usize = 64 << 10;
/// The bytes that a message counts for until then, beside its own.
const BYTES_PER_MESSAGE: usize = 1024;
/// A ring grows this far before a sender has to wait for it.
const BUFFERED: usize = 256 << 10;
/// A body is usually not cut into parts shorter than this.
pub const LEAST_PART: usize = 8 << 10;
/// The most that a prefix takes up.
const PREFIX_ROOM: usize = LONGEST_PREFIX + 1;
const _: () = assert!(8 + MAX_HEAD <= LONGEST_PREFIX);

pub struct Outlet {
    /// Frames that wait for room. Nothing passes them.
    pub queue: VecDeque<Outgoing>,
    pub ring: Option<Producer>,
    /// How much of the first queued frame's body has left, once it has started.
    started: Option<usize>,
    view: View,
    inbox: Inbox,
    /// This rank's place among the ranks of the host.
    me: u32,
    /// The traffic still needed before a ring is asked for, or more of it is used.
    price: usize,
    /// The ring's count and the peer's wants at the last review.
    reviewed: (u32, u64),
    habits: Habits,
}

/// A frame as its pieces see it.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub shape: Shape,
    pub label: u16,
    pub head: &'a [u8],
    pub body: &'a [u8],
}

impl Outlet {
    /// A rank earns the ring to itself, which `is_own`, however many there are.
    pub fn new(view: View, me: u32, is_own: bool, ranks: usize, habits: Habits) -> Self {
        let is_free = !is_own && ranks <= view.geometry.rings as usize;
        Self {
            queue: VecDeque::new(),
            ring: None,
            started: None,
            view,
            inbox: view.inbox(),
            me,
            price: if is_free { 0 } else { RING_PRICE },
            reviewed: (0, 0),
            habits,
        }
    }

    pub fn view(&self) -> View {
        self.view
    }

    #[inline]
    pub fn push(&mut self, piece: Piece) -> bool {
        match &mut self.ring {
            Some(ring) => ring.push(piece),
            None => self.inbox.push(self.me, piece),
        }
    }

    /// The ring, if there is one and no frame is waiting.
    #[inline(always)]
    pub fn open_ring(&mut self) -> Option<&mut Producer> {
        if self.queue.is_empty() { self.ring.as_mut() } else { None }
    }

    /// The ring, if there is one that can take pieces of `len` bytes.
    pub fn ring_for(&mut self, len: usize) -> Option<&mut Producer> {
        let ring = self.ring.as_mut()?;
        ring.admit(len, segment::populate).then_some(ring)
    }

    fn longest_piece(&self) -> usize {
        self.ring.as_ref().map_or(inbox::LONGEST_PIECE, Producer::longest_piece)
    }

    /// Long bodies are cut so that the receiver copies one part out while the next is copied in.
    /// Shorter parts measure slower, since each costs a transfer of its slot.
    fn chunk_size(&self, body: usize) -> usize {
        let least = if self.habits.wants_short_parts(body) { LEAST_PART / 2 } else { LEAST_PART };
        (body / 8)
            .next_multiple_of(LINE)
            .clamp(least, 32 << 10)
            .min(self.longest_piece() - PREFIX_ROOM)
    }

    /// Counts a frame of `bytes`, and takes a ring or uses more of it if that earns it.
    #[inline(always)]
    pub fn earn(&mut self, bytes: usize) {
        let worth = if self.ring.is_none() { bytes + BYTES_PER_MESSAGE } else { bytes };
        self.price = self.price.saturating_sub(worth);
        if self.price == 0 {
            self.grow(bytes);
        }
    }

    /// A ring doubles once it has carried twice its extent, or grows to twice the `frame` that paid.
    #[cold]
    fn grow(&mut self, frame: usize) {
        let doubled = self.ring.as_ref().map_or(0, |ring| 2 * ring.extent());
        if self.ring.is_none() {
            self.take_ring();
        }
        if let Some(ring) = &mut self.ring {
            let has_more = ring.extend(doubled.max(2 * frame), segment::populate);
            self.price = if has_more { 2 * ring.extent() } else { usize::MAX };
        }
    }

    /// Doubles a short ring whose data area holds frames up, since the peer may be computing.
    /// Returns whether it did.
    pub fn relieve(&mut self) -> bool {
        let Geometry { slots, data, .. } = self.view.geometry;
        let Some(ring) = &mut self.ring else { return false };
        let extent = ring.extent();
        if extent < BUFFERED.min(data as usize) && ring.unread() < slots {
            ring.extend(2 * extent, segment::populate);
        }
        ring.extent() > extent
    }

    fn take_ring(&mut self) {
        self.price = RING_PRICE;
        let Some(index) = self.view.take_ring() else { return };
        let (memory, dimensions) = (self.view.ring(index), self.view.geometry.ring());
        if segment::populate(memory.part(0, dimensions.first_size()))
            && self.push(Piece::new(Kind::RingTaken, index as u16, &[], &[]))
        {
            self.ring = Some(Producer::new(memory, dimensions, self.habits.stores));
            self.reviewed = (u32::MAX, self.view.wants());
            STATS.connections.add(1);
        } else {
            self.view.free_ring(index);
        }
    }

    /// Returns the ring if it has been idle since the last review, and another sender wants one.
    pub fn review(&mut self) {
        let Some(ring) = &mut self.ring else { return };
        let now = (ring.count(), self.view.wants());
        let (count, wants) = std::mem::replace(&mut self.reviewed, now);
        if now.0 == count && now.1 != wants && ring.unread() == 0 {
            assert!(
                ring.push(Piece::new(Kind::RingReturned, 0, &[], &[])),
                "an empty ring has room"
            );
            (self.ring, self.price) = (None, RING_PRICE);
        }
    }

    /// Gives up on the queued frames, and returns their tokens.
    pub fn abandon(&mut self) -> impl Iterator<Item = Token> {
        self.started = None;
        self.queue.drain(..).filter_map(|frame| frame.body.finish())
    }

    /// Whether the peer has read all that was sent, which shows that it has been inside MPI.
    pub fn is_read(&mut self) -> bool {
        self.ring.as_mut().map_or_else(|| self.inbox.is_empty(), |ring| ring.unread() == 0)
    }

    /// Whether so little is unread that requests which the peer may never need can join it.
    pub fn keeps_up(&mut self) -> bool {
        let most = self.view.geometry.slots / 2;
        self.ring.as_mut().map_or_else(|| self.inbox.is_empty(), |ring| ring.unread() < most)
    }

    /// Sends all of `frame` now, or none of it.
    #[inline(never)]
    pub fn try_send(&mut self, shape: Shape, label: u16, head: &[u8], body: &[u8]) -> bool {
        if !self.queue.is_empty() {
            return false;
        }
        let frame = Frame { shape, label, head, body };
        let price = self.price;
        self.earn(body.len());
        let sent = match self.whole(frame, self.chunk_size(body.len())) {
            Some(piece) => self.push(piece),
            None if self.has_room(body.len()) => {
                assert!(self.advance(frame, &mut { usize::MAX }), "the ring had room");
                true
            }
            None => false,
        };
        // The frame will come again, and is not to pay for a ring twice.
        if !sent && self.ring.is_none() {
            self.price = price;
        }
        sent
    }

    /// Whether there is a ring that can take all parts of a body of `len` bytes now.
    pub fn has_room(&mut self, len: usize) -> bool {
        let chunk = self.chunk_size(len);
        let (pieces, longest, bytes) =
            (len.div_ceil(chunk), PREFIX_ROOM + chunk, PREFIX_ROOM + len);
        self.ring.as_mut().is_some_and(|ring| ring.has_room(pieces, longest, bytes))
    }

    /// The frame as one piece, if that is how it goes. A message is cut only if it must be, since
    /// the receiver then has to put it together again.
    #[inline(always)]
    fn whole<'a>(&self, frame: Frame<'a>, chunk: usize) -> Option<Piece<'a>> {
        let Frame { shape, label, head, body } = frame;
        match shape {
            Shape::Message => (head.len() + body.len() <= self.longest_piece())
                .then(|| Piece::new(Kind::Message, label, head, body)),
            Shape::Bulk => (body.len() <= chunk).then(|| Piece::new(Kind::Bulk, label, head, body)),
        }
    }

    /// Sends up to `budget` more pieces of `frame`, and returns whether that was all of it.
    fn advance(&mut self, frame: Frame, budget: &mut usize) -> bool {
        let Frame { shape, label, head, body } = frame;
        let chunk = self.chunk_size(body.len());
        let mut sent = match (self.started, self.whole(frame, chunk)) {
            (Some(sent), _) => sent,
            (None, Some(piece)) => {
                let pushed = self.push(piece);
                *budget -= usize::from(pushed);
                return pushed;
            }
            (None, None) => {
                let mut prefix = [0; 8 + MAX_HEAD];
                prefix[..8].copy_from_slice(&(body.len() as u64).to_ne_bytes());
                prefix[8..][..head.len()].copy_from_slice(head);
                let kind = if shape == Shape::Bulk { Kind::BulkStart } else { Kind::MessageStart };
                let first = &body[..chunk.min(body.len())];
                if !self.push(Piece::new(kind, label, &prefix[..8 + head.len()], first)) {
                    return false;
                }
                *budget -= 1;
                first.len()
            }
        };
        for part in body[sent..].chunks(chunk) {
            if *budget == 0 || !self.push(Piece::new(Kind::More, 0, &[], part)) {
                break;
            }
            *budget -= 1;
            sent += part.len();
        }
        self.started = (sent < body.len()).then_some(sent);
        self.started.is_none()
    }

    /// Sends what there is room for, and returns the number of pieces.
    pub fn flush(&mut self, mut finished: impl FnMut(Token)) -> usize {
        const MOST_PIECES: usize = 64;
        let mut budget = MOST_PIECES;
        // A backlog is a burst, whatever came before it.
        if let Some(ring) = &mut self.ring
            && self.queue.len() > 1
        {
            ring.stop_spacing();
        }
        while budget > 0
            && let Some(front) = self.queue.pop_front()
        {
            let Outgoing { shape, label, ref head, ref body, .. } = front;
            if !self.advance(Frame { shape, label: label.to_wire(), head, body }, &mut budget) {
                self.queue.push_front(front);
                break;
            }
            front.body.finish().map(&mut finished);
        }
        MOST_PIECES - budget
    }
}
