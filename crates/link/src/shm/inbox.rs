//! The queue that all senders without a ring share.
//!
//! A sender claims cells in a bitmap, fills them, and pushes them on a list, each with one atomic
//! step. So one that stops or dies at any point holds up nobody. The receiver takes the whole
//! list at once and reverses it, and an idle poll is one load however many senders there are.
//!
//! Behind the blocks for any fragment lies a reserve for acknowledgements. It has no memory until a
//! sender needs it.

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
const LIST_AT: usize = 0;
const BITMAP_AT: usize = 2 * LINE;

#[derive(Clone, Copy)]
pub struct Inbox {
    memory: Shared,
    blocks: usize,
    /// The blocks of the reserve.
    reserve: usize,
}

/// A fragment in the inbox.
pub struct Entry {
    pub sender: u32,
    pub header: Header,
    pub bytes: Shared,
    cell: usize,
}

impl Inbox {
    /// The bytes up to the end of the first `used` blocks of the reserve.
    pub fn size(blocks: usize, reserve: usize, used: usize) -> usize {
        (BITMAP_AT + blocks * LINE + reserve * 8).next_multiple_of(CELL) + (blocks + used) * BLOCK
    }

    pub fn new(memory: Shared, blocks: usize, reserve: usize) -> Self {
        Self { memory, blocks, reserve }
    }

    fn cell_at(&self, cell: usize) -> usize {
        Self::size(self.blocks, self.reserve, 0) - self.blocks * BLOCK + cell * CELL
    }

    /// The words of the reserve are seldom used, and share their cache lines.
    fn bitmap_at(&self, block: usize) -> usize {
        BITMAP_AT + block.min(self.blocks) * LINE + block.saturating_sub(self.blocks) * 8
    }

    /// The bits of as many cells as hold `len` bytes.
    fn run(len: usize) -> u64 {
        (1 << (PREAMBLE + len).div_ceil(CELL)) - 1
    }

    /// Adds a fragment, unless it is too long or there is no room.
    pub fn push(&self, sender: u32, fragment: Fragment) -> bool {
        (0..self.blocks)
            .any(|step| self.push_to((sender as usize + step) % self.blocks, sender, fragment))
    }

    /// [`push`](Self::push), to a block of the reserve that has memory behind it.
    pub fn push_reserved(&self, block: usize, sender: u32, fragment: Fragment) -> bool {
        self.push_to(self.blocks + block, sender, fragment)
    }

    #[inline]
    fn push_to(&self, block: usize, sender: u32, fragment: Fragment) -> bool {
        if fragment.len() > LONGEST_FRAGMENT {
            return false;
        }
        let Some(cell) = self.claim(block, Self::run(fragment.len())) else { return false };
        let at = self.cell_at(cell);
        fragment.write(self.memory, at + PREAMBLE);
        self.memory.store(at, fragment.header.0, Relaxed);
        let mut last = self.memory.load(LIST_AT, Relaxed);
        loop {
            self.memory.store(at + 8, u64::from(sender) << 32 | last, Relaxed);
            // Pairs with the Acquire in `collect`.
            match self.memory.compare_exchange(LIST_AT, last, cell as u64 + 1, Release) {
                Ok(_) => return true,
                Err(now) => last = now,
            }
        }
    }

    fn claim(&self, block: usize, run: u64) -> Option<usize> {
        let at = self.bitmap_at(block);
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
        self.memory.load(LIST_AT, Relaxed) == 0
    }

    /// Moves all fragments to `entries`, which is empty, oldest first.
    pub fn collect(&self, entries: &mut VecDeque<Entry>) {
        // Pairs with the Release in `push`; earlier pushes are part of its release sequence.
        let mut next = self.memory.swap(LIST_AT, 0, Acquire) as u32;
        while let Some(cell) = (next as usize).checked_sub(1) {
            let at = self.cell_at(cell);
            let (header, links) =
                (Header(self.memory.load(at, Relaxed)), self.memory.load(at + 8, Relaxed));
            assert!(
                header.len() <= LONGEST_FRAGMENT
                    && entries.len() < 64 * (self.blocks + self.reserve),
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
        self.memory.fetch_and(self.bitmap_at(entry.cell / 64), !cells, Release);
    }
}
