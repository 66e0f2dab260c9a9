//! What lies where in a rank's segment. Everything in it is for messages to that rank.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::claim::{self, Claim};
use super::fragment::LINE;
use super::inbox::{Capacity, Inbox};
use super::memory::Shared;
use super::ring::Dimensions;

pub const MOST_RINGS: usize = 64;
/// Puts and gets that a rank can share with their targets at a time.
pub const CLAIMS: usize = 128;

/// The inbox has memory behind so many blocks from the start.
const FIRST_BLOCKS: usize = 2;

const VISITORS_AT: usize = 0;
/// Counts the times that a sender found every ring taken.
const WANTS_AT: usize = LINE;
/// A bit for each ring that has a sender.
const TAKEN_AT: usize = 2 * LINE;
/// Says which process owns the segment, while it runs.
const OWNER_AT: usize = 3 * LINE;
const PTRACER_AT: usize = OWNER_AT + 8;
/// How many of the inbox's blocks some sender has put memory behind.
const BACKED_AT: usize = OWNER_AT + 16;
const BELL_AT: usize = OWNER_AT + 24;
const CLAIMS_AT: usize = 4 * LINE;
const INBOX_AT: usize = CLAIMS_AT + claim::SIZE * CLAIMS;

/// A segment's sizes, which its owner chooses and publishes.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Geometry {
    /// Of the inbox, and of its reserve for acknowledgements.
    pub blocks: u16,
    pub reserve: u16,
    pub lists: u16,
    pub rings: u16,
    pub slots: u32,
    pub data: u32,
}

impl Geometry {
    pub fn is_valid(self) -> bool {
        (1..=1 << 13).contains(&self.blocks)
            && self.reserve <= 1 << 13
            && (1..=1 << 10).contains(&self.lists)
            && usize::from(self.rings) <= MOST_RINGS
            && self.slots.is_power_of_two()
            && (2..1 << 16).contains(&self.slots)
            && self.data.is_power_of_two()
            && (1 << 12..=1 << 26).contains(&self.data)
    }

    pub fn ring(self) -> Dimensions {
        Dimensions { slots: self.slots, data: self.data }
    }

    pub fn inbox(self) -> Capacity {
        let [lists, blocks, reserve] = [self.lists, self.blocks, self.reserve].map(usize::from);
        Capacity { lists, blocks, reserve }
    }

    pub fn first_blocks(self) -> usize {
        FIRST_BLOCKS.min(self.blocks.into())
    }

    /// Where the inbox's first `blocks` end.
    pub fn inbox_end(self, blocks: usize) -> usize {
        INBOX_AT + self.inbox().size(blocks)
    }

    /// Rings start on pages, so that each can be given memory as it is needed.
    pub fn ring_at(self, ring: u32) -> usize {
        let page = rustix::param::page_size();
        self.inbox_end(self.inbox().all()).next_multiple_of(page)
            + ring as usize * self.ring().size().next_multiple_of(page)
    }

    pub fn size(self) -> usize {
        self.ring_at(self.rings.into())
    }
}

/// What a segment's owner has done about who may trace it.
#[derive(Clone, Copy)]
pub enum Ptracer {
    Undecided,
    /// It has left that as it was.
    Kept,
    Setting,
    /// It has admitted its launcher's children.
    Set,
}

/// A mapped segment.
#[derive(Clone, Copy)]
pub struct View {
    pub memory: Shared,
    pub geometry: Geometry,
}

impl View {
    pub fn inbox(self) -> Inbox {
        let capacity = self.geometry.inbox();
        Inbox::new(self.memory.part(INBOX_AT, capacity.size(capacity.all())), capacity)
    }

    /// The start of the segment, up to the end of the inbox's first `blocks`.
    pub fn up_to_block(self, blocks: usize) -> Shared {
        self.memory.part(0, self.geometry.inbox_end(blocks))
    }

    /// The word tells of system calls, which order it. Of two that race, either count is true.
    pub fn backed_blocks(self) -> usize {
        (self.memory.load(BACKED_AT, Relaxed) as usize).min(self.geometry.inbox().all())
    }

    pub fn set_backed_blocks(self, blocks: usize) {
        self.memory.store(BACKED_AT, blocks as u64, Relaxed);
    }

    /// The word that the owner's helper thread sleeps on.
    pub fn bell(self) -> Shared {
        self.memory.part(BELL_AT, 8)
    }

    pub fn ring(self, ring: u32) -> Shared {
        self.memory.part(self.geometry.ring_at(ring), self.geometry.ring().size())
    }

    pub fn claim(self, index: usize, serial: u64) -> Claim {
        Claim::new(self.memory.part(CLAIMS_AT + claim::SIZE * index, claim::SIZE), serial)
    }

    /// Counts one more rank that has mapped the segment, and returns how many have.
    pub fn visit(self) -> usize {
        self.memory.fetch_add(VISITORS_AT, 1, AcqRel) as usize + 1
    }

    pub fn owner(self) -> u64 {
        self.memory.load(OWNER_AT, Relaxed)
    }

    pub fn set_owner(self, owner: u64) {
        self.memory.store(OWNER_AT, owner, Relaxed);
    }

    /// The word tells of system calls, which order it.
    pub fn ptracer(self) -> Ptracer {
        use Ptracer::{Kept, Set, Setting, Undecided};
        [Undecided, Kept, Setting, Set][self.memory.load(PTRACER_AT, Relaxed) as usize % 4]
    }

    pub fn set_ptracer(self, ptracer: Ptracer) {
        self.memory.store(PTRACER_AT, ptracer as u64, Relaxed);
    }

    /// Takes a free ring, or asks the holders of idle ones to return them.
    pub fn take_ring(self) -> Option<u32> {
        let mut taken = self.memory.load(TAKEN_AT, Relaxed);
        while taken.trailing_ones() < self.geometry.rings.into() {
            let ring = taken.trailing_ones();
            // Pairs with the Release in `free_ring`, which follows the ring's reset.
            match self.memory.compare_exchange(TAKEN_AT, taken, taken | 1 << ring, Acquire) {
                Ok(_) => return Some(ring),
                Err(now) => taken = now,
            }
        }
        self.memory.fetch_add(WANTS_AT, 1, Relaxed);
        None
    }

    pub fn free_ring(self, ring: u32) {
        self.memory.fetch_and(TAKEN_AT, !(1 << ring), Release);
    }

    /// Changes whenever a sender wants a ring and finds none.
    pub fn wants(self) -> u64 {
        self.memory.load(WANTS_AT, Relaxed)
    }
}
