//! The way to one peer: its inbox at first, and a ring once there is traffic enough.
//!
//! Order survives both changes. The move to a ring is announced through the inbox, and the
//! receiver reads the ring only from then on. A ring is returned only when it is empty.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use ferrule_base::{Head, MAX_HEAD, Outgoing, SendBuffer, Shape, Token};

use super::fragment::{Fragment, Kind, LONGEST_PREFIX};
use super::inbox::{self, Inbox};
use super::layout::View;
use super::ring::Producer;
use super::tuning::{CpuProfile, Growth, RingWriter};
use super::{STATS, segment};

/// The most that a prefix takes up.
const PREFIX_ROOM: usize = LONGEST_PREFIX + 1;
const _: () = assert!(8 + MAX_HEAD <= LONGEST_PREFIX);

pub struct Endpoint {
    /// Frames that wait for room. Only acknowledgements pass them.
    pub queue: VecDeque<Queued>,
    pub ring: Option<RingWriter>,
    /// How much of the first queued frame's body has left, once it has started.
    started: Option<usize>,
    view: View,
    inbox: Inbox,
    /// How many of the inbox's blocks are known to have memory behind them.
    backed: usize,
    /// The local rank of this process.
    me: u32,
    growth: Growth,
    /// The ring's count and the peer's wants at the last review.
    reviewed: (u32, u64),
    /// Fragments put into the inbox, wrapping.
    through_inbox: u32,
    /// The fragments sent by the last [`knock`](Self::knock), and whether all were known to be read.
    knocked: (u32, bool),
    profile: CpuProfile,
    /// It is in the list of endpoints with queued frames.
    pub in_backlog: bool,
    /// The peer's process has ended, and the sink has been told.
    pub is_lost: bool,
}

/// A frame, borrowed.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub shape: Shape,
    pub label: u16,
    pub head: &'a [u8],
    pub body: &'a [u8],
}

/// A frame that owns its head and has its body on loan.
pub struct Queued {
    pub shape: Shape,
    pub label: u16,
    pub head: Head,
    pub body: SendBuffer,
}

impl From<Outgoing> for Queued {
    #[inline(always)]
    fn from(Outgoing { shape, label, head, body, .. }: Outgoing) -> Self {
        Self { shape, label: label.to_wire(), head, body }
    }
}

impl Queued {
    #[inline(always)]
    pub fn frame(&self) -> Frame<'_> {
        Frame { shape: self.shape, label: self.label, head: &self.head, body: &self.body }
    }

    pub fn size(&self) -> usize {
        self.head.len() + self.body.len()
    }
}

impl Endpoint {
    /// A rank earns the ring to itself, which `is_own`, however many there are.
    pub fn new(view: View, me: u32, is_own: bool, ranks: usize, profile: CpuProfile) -> Self {
        Self {
            queue: VecDeque::new(),
            ring: None,
            started: None,
            view,
            inbox: view.inbox(),
            backed: view.geometry.first_blocks(),
            me,
            growth: Growth::new(!is_own && ranks <= view.geometry.rings.into(), ranks),
            reviewed: (0, 0),
            through_inbox: 0,
            knocked: (0, true),
            profile,
            in_backlog: false,
            is_lost: false,
        }
    }

    #[inline]
    pub fn push(&mut self, fragment: Fragment) -> bool {
        match &mut self.ring {
            Some(ring) => ring.push(fragment),
            None => self.push_to_inbox(fragment, self.inbox.capacity.blocks),
        }
    }

    /// Uses up to `most` blocks, and as few as have room.
    #[inline(never)]
    fn push_to_inbox(&mut self, fragment: Fragment, most: usize) -> bool {
        while !self.inbox.push(self.backed.min(most), self.me, fragment) {
            if self.backed >= most || fragment.len() > inbox::LONGEST_FRAGMENT {
                return false;
            }
            let mut backed = self.view.backed_blocks();
            if backed <= self.backed {
                backed = (self.backed + self.backed / 8 + 1).min(most);
                if !segment::populate(self.view.up_to_block(backed)) {
                    return false;
                }
                self.view.set_backed_blocks(backed);
            }
            self.backed = backed;
        }
        self.through_inbox = self.through_inbox.wrapping_add(1);
        STATS.through_inbox.add(1);
        true
    }

    /// Sends a message in its turn if it can leave now, and otherwise ahead of all that waits.
    pub fn push_ack(&mut self, message: Fragment) -> bool {
        self.open_ring().is_some_and(|ring| ring.push(message))
            || self.push_to_inbox(message, self.inbox.capacity.all())
    }

    /// The ring, if there is one and no frame is waiting.
    #[inline(always)]
    pub fn open_ring(&mut self) -> Option<&mut RingWriter> {
        if self.queue.is_empty() { self.ring.as_mut() } else { None }
    }

    /// The ring, if there is one that can take a stream of fragments of `len` bytes.
    pub fn ring_for_stream(&mut self, len: usize) -> Option<&mut RingWriter> {
        let ring = self.ring.as_mut()?;
        ring.begin_burst();
        ring.admit(len, segment::populate).then_some(ring)
    }

    fn longest_fragment(&self) -> usize {
        self.ring.as_ref().map_or(inbox::LONGEST_FRAGMENT, |ring| ring.longest_fragment())
    }

    fn fragment_size(&self, body: usize) -> usize {
        self.profile.fragment_size(body).min(self.longest_fragment() - PREFIX_ROOM)
    }

    /// Counts a frame of `bytes`, and takes a ring or uses more of it if that earns it.
    #[inline(always)]
    pub fn count(&mut self, bytes: usize) {
        if self.growth.count(bytes, self.ring.is_some()) {
            self.grow(bytes);
        }
    }

    #[cold]
    fn grow(&mut self, frame: usize) {
        let extent = self.ring.as_ref().map_or(0, |ring| ring.extent());
        if self.ring.is_none() {
            self.take_ring();
        }
        if let Some(ring) = &mut self.ring {
            let has_more = ring.extend(self.growth.earned(extent, frame), segment::populate);
            self.growth.await_laps(ring.extent(), has_more);
        }
    }

    /// Grows a short ring whose data area holds frames up. Returns whether it did.
    pub fn relieve(&mut self) -> bool {
        let Some(ring) = &mut self.ring else { return false };
        let (extent, geometry) = (ring.extent(), self.view.geometry);
        if let Some(more) = Growth::relieved(extent)
            && extent < geometry.data as usize
            && ring.unread() < geometry.slots
        {
            ring.extend(more, segment::populate);
        }
        ring.extent() > extent
    }

    fn take_ring(&mut self) {
        self.growth.charge_for_ring();
        let Some(index) = self.view.take_ring() else { return };
        let (memory, dimensions) = (self.view.ring(index), self.view.geometry.ring());
        if segment::populate(memory.part(0, dimensions.first_size()))
            && self.push(Fragment::new(Kind::RingTaken, index as u16, &[], &[]))
        {
            self.ring = Some(RingWriter::new(Producer::new(memory, dimensions), self.profile));
            self.reviewed = (u32::MAX, self.view.wants());
            STATS.connections.add(1);
        } else {
            self.view.free_ring(index);
        }
    }

    /// Returns the ring if it has been idle since the last review, and another sender wants one.
    pub fn review(&mut self) {
        let Some(ring) = self.ring.as_mut().filter(|_| self.queue.is_empty()) else { return };
        let now = (ring.count(), self.view.wants());
        let (count, wants) = std::mem::replace(&mut self.reviewed, now);
        if now.0 == count && now.1 != wants && ring.unread() == 0 {
            let returned = ring.push(Fragment::new(Kind::RingReturned, 0, &[], &[]));
            assert!(returned, "an empty ring has room");
            self.ring = None;
            self.growth.charge_for_ring();
        }
    }

    /// Rings the peer's bell if it has yet to read what was sent before the last call.
    pub fn knock(&mut self) {
        let sent = self.through_inbox.wrapping_add(self.ring.as_ref().map_or(0, |it| it.count()));
        if self.knocked.0 != sent {
            self.knocked = (sent, false);
        } else if !self.knocked.1 || !self.queue.is_empty() {
            self.knocked.1 = self.is_read();
            if !self.knocked.1 {
                crate::bell::ring(self.view.bell().futex());
            }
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

    /// Sends all of a frame now, or none of it. `polls` counts the polls so far.
    #[inline(always)]
    pub fn try_send(&mut self, frame: Frame, polls: u32) -> bool {
        let Frame { shape, label, head, body } = frame;
        let (size, profile) = (head.len() + body.len(), self.profile);
        let sent = match self.open_ring().filter(|ring| size <= ring.longest_fragment()) {
            Some(ring) if shape == Shape::Message => {
                ring.push_message(Fragment::new(Kind::Message, label, head, body), polls)
            }
            Some(ring) if profile.prefers_message(size, body.len(), ring.is_in_burst(polls)) => {
                false
            }
            _ => self.try_send_any(shape, label, head, body, polls),
        };
        if sent {
            self.count(size);
        }
        sent
    }

    #[inline(never)]
    fn try_send_any(
        &mut self,
        shape: Shape,
        label: u16,
        head: &[u8],
        body: &[u8],
        polls: u32,
    ) -> bool {
        if !self.queue.is_empty() {
            return false;
        }
        if let Some(ring) = &mut self.ring {
            ring.begin_frame(polls);
        }
        let frame = Frame { shape, label, head, body };
        match self.whole(frame, self.fragment_size(body.len())) {
            Some(fragment) => self.push(fragment),
            None if self.has_room(body.len()) => {
                assert!(self.advance(frame, &mut { usize::MAX }), "the ring had room");
                true
            }
            None => false,
        }
    }

    /// Whether there is a ring that can take all fragments of a body of `len` bytes now.
    pub fn has_room(&mut self, len: usize) -> bool {
        let each = self.fragment_size(len);
        let (count, longest, bytes) = (len.div_ceil(each), PREFIX_ROOM + each, PREFIX_ROOM + len);
        self.ring.as_mut().is_some_and(|ring| ring.has_room(count, longest, bytes))
    }

    /// The frame as one fragment, if that is how it goes. A message is cut only if it must be, since
    /// the receiver then has to put it together again.
    #[inline(always)]
    fn whole<'a>(&self, frame: Frame<'a>, each: usize) -> Option<Fragment<'a>> {
        let Frame { shape, label, head, body } = frame;
        match shape {
            Shape::Message => (head.len() + body.len() <= self.longest_fragment())
                .then(|| Fragment::new(Kind::Message, label, head, body)),
            Shape::Bulk => {
                (body.len() <= each).then(|| Fragment::new(Kind::Bulk, label, head, body))
            }
        }
    }

    /// Sends up to `budget` more fragments of `frame`, and returns whether that was all of it.
    fn advance(&mut self, frame: Frame, budget: &mut usize) -> bool {
        let Frame { shape, label, head, body } = frame;
        let each = self.fragment_size(body.len());
        let mut sent = match (self.started, self.whole(frame, each)) {
            (Some(sent), _) => sent,
            (None, Some(fragment)) => {
                let pushed = self.push(fragment);
                *budget -= usize::from(pushed);
                return pushed;
            }
            (None, None) => {
                let mut prefix = [0; 8 + MAX_HEAD];
                prefix[..8].copy_from_slice(&(body.len() as u64).to_ne_bytes());
                prefix[8..][..head.len()].copy_from_slice(head);
                let kind = if shape == Shape::Bulk { Kind::BulkStart } else { Kind::MessageStart };
                let first = &body[..each.min(body.len())];
                if !self.push(Fragment::new(kind, label, &prefix[..8 + head.len()], first)) {
                    return false;
                }
                *budget -= 1;
                first.len()
            }
        };
        for part in body[sent..].chunks(each) {
            if *budget == 0 || !self.push(Fragment::new(Kind::More, 0, &[], part)) {
                break;
            }
            *budget -= 1;
            sent += part.len();
        }
        self.started = (sent < body.len()).then_some(sent);
        self.started.is_none()
    }

    /// Sends what there is room for, and returns the number of fragments.
    pub fn flush(&mut self, mut finished: impl FnMut(Token)) -> usize {
        const MOST_FRAGMENTS: usize = 64;
        let (mut queue, mut budget) = (std::mem::take(&mut self.queue), MOST_FRAGMENTS);
        if let Some(ring) = self.ring.as_mut().filter(|_| queue.len() > 1) {
            ring.begin_burst();
        }
        while budget > 0
            && let Some(sent) = queue.pop_front_if(|it| self.advance(it.frame(), &mut budget))
        {
            sent.body.finish().map(&mut finished);
        }
        self.queue = queue;
        MOST_FRAGMENTS - budget
    }
}
