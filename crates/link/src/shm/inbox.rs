//! The queue that all senders without a ring share.
//!
//! A sender claims cells in a bitmap, fills them, and pushes them on its list, each with one atomic
//! step. So one that stops or dies at any point holds up nobody. The receiver takes a whole list at
//! once and reverses it. Up to [`SENDERS_A_LIST`] share a list, and an idle poll loads each one's head.
//!
//! Behind the blocks for any fragment lies a reserve for acknowledgements. Blocks get their memory
//! in order, as senders need them.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::fragment::{Fragment, Header, LINE};
use super::memory::Shared;

const CELL: usize = 2 * LINE;
/// The bytes that one word of the bitmap stands for. A fragment lies within one block.
pub const BLOCK: usize = 64 * CELL;
/// A fragment's first cell starts with its header, its sender and the fragment pushed before it.
const PREAMBLE: usize = 16;
/// Half a block, which short fragments, packed from the other end, mostly leave free.
pub const LONGEST_FRAGMENT: usize = BLOCK / 2 - LINE;
pub const SENDERS_A_LIST: usize = 64;
/// A list's head has two lines to itself, as processors fetch lines in pairs.
const LIST: usize = 2 * LINE;

/// An inbox's sizes.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub lists: usize,
    pub blocks: usize,
    /// The blocks of the reserve.
    pub reserve: usize,
}

impl Capacity {
    /// The blocks and the reserve together.
    pub fn all(self) -> usize {
        self.blocks + self.reserve
    }

    /// The bytes up to the end of the first `used` of [`all`](Self::all).
    pub fn size(self, used: usize) -> usize {
        self.bitmap_at(self.all()).next_multiple_of(CELL) + used * BLOCK
    }

    /// The words of the reserve are seldom used, and share their cache lines.
    fn bitmap_at(self, block: usize) -> usize {
        self.lists * LIST + block.min(self.blocks) * LINE + block.saturating_sub(self.blocks) * 8
    }
}

#[derive(Clone, Copy)]
pub struct Inbox {
    memory: Shared,
    pub capacity: Capacity,
}

/// A fragment in the inbox.
pub struct Entry {
    pub sender: u32,
    pub header: Header,
    pub bytes: Shared,
    cell: usize,
}

impl Inbox {
    pub fn new(memory: Shared, capacity: Capacity) -> Self {
        Self { memory, capacity }
    }

    fn cell_at(&self, cell: usize) -> usize {
        self.capacity.size(0) + cell * CELL
    }

    /// The bits of as many cells as hold `len` bytes.
    fn run(len: usize) -> u64 {
        (1 << (PREAMBLE + len).div_ceil(CELL)) - 1
    }

    /// Adds a fragment to one of the first `blocks`, unless it is too long or there is no room.
    pub fn push(&self, blocks: usize, sender: u32, fragment: Fragment) -> bool {
        fragment.len() <= LONGEST_FRAGMENT
            && (0..blocks)
                .any(|step| self.push_to((sender as usize + step) % blocks, sender, fragment))
    }

    #[inline]
    fn push_to(&self, block: usize, sender: u32, fragment: Fragment) -> bool {
        let Some(cell) = self.claim(block, Self::run(fragment.len())) else { return false };
        let at = self.cell_at(cell);
        fragment.write(self.memory, at + PREAMBLE);
        self.memory.store(at, fragment.header.0, Relaxed);
        let list = sender as usize % self.capacity.lists * LIST;
        let mut last = self.memory.load(list, Relaxed);
        loop {
            self.memory.store(at + 8, u64::from(sender) << 32 | last, Relaxed);
            // Pairs with the Acquire in `collect`.
            match self.memory.compare_exchange(list, last, cell as u64 + 1, Release) {
                Ok(_) => return true,
                Err(now) => last = now,
            }
        }
    }

    fn claim(&self, block: usize, run: u64) -> Option<usize> {
        let at = self.capacity.bitmap_at(block);
        let mut used = self.memory.load(at, Relaxed);
        loop {
            // A bit stays set if a long enough run of free cells starts there.
            let starts = (1..run.count_ones()).fold(!used, |starts, next| starts & !used >> next);
            let first = (starts != 0).then(|| starts.trailing_zeros())?;
            // Pairs with the Release in `discard`.
            match self.memory.compare_exchange(at, used, used | run << first, Acquire) {
                Ok(_) => return Some(64 * block + first as usize),
                Err(now) => used = now,
            }
        }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.memory.load(0, Relaxed) == 0
            && (self.capacity.lists == 1
                || (1..self.capacity.lists).all(|list| self.memory.load(list * LIST, Relaxed) == 0))
    }

    /// Moves all fragments to `entries`, which is empty, with each sender's oldest first.
    pub fn collect(&self, entries: &mut VecDeque<Entry>) {
        for list in (0..self.capacity.lists).map(|list| list * LIST) {
            if self.capacity.lists == 1 || self.memory.load(list, Relaxed) != 0 {
                self.collect_list(list, entries);
            }
        }
    }

    fn collect_list(&self, list: usize, entries: &mut VecDeque<Entry>) {
        // Pairs with the Release in `push`; earlier pushes are part of its release sequence.
        let mut next = self.memory.swap(list, 0, Acquire) as u32;
        while let Some(cell) = (next as usize).checked_sub(1) {
            let at = self.cell_at(cell);
            let (header, links) =
                (Header(self.memory.load(at, Relaxed)), self.memory.load(at + 8, Relaxed));
            assert!(
                header.len() <= LONGEST_FRAGMENT && entries.len() < 64 * self.capacity.all(),
                "a stray write has damaged the shared memory"
            );
            let bytes = self.memory.part(at + PREAMBLE, header.len());
            entries.push_front(Entry { sender: (links >> 32) as u32, header, bytes, cell });
            next = links as u32;
        }
    }

    /// Frees a fragment's cells.
    pub fn discard(&self, entry: Entry) {
        let cells = Self::run(entry.header.len()) << (entry.cell % 64);
        // Pairs with the Acquire in `claim`.
        self.memory.fetch_and(self.capacity.bitmap_at(entry.cell / 64), !cells, Release);
    }
}
