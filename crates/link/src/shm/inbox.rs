//! The queue that all senders without a ring share.
//!
//! A sender claims cells in a bitmap, fills them, and pushes them on a list, each with one atomic
//! step. So one that stops or dies at any point holds up nobody. The receiver takes the whole
//! list at once and reverses it, and an idle poll is one load however many senders there are.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::memory::Shared;
use super::piece::{Header, LINE, Piece};

const CELL: usize = 2 * LINE;
/// The bytes that one word of the bitmap stands for. A piece lies within one block.
pub const BLOCK: usize = 64 * CELL;
/// A piece's first cell starts with its header, its sender and the piece pushed before it.
const PREAMBLE: usize = 16;
/// Half a block, which short pieces, packed from the other end, mostly leave free.
pub const LONGEST_PIECE: usize = BLOCK / 2 - LINE;
const LIST_AT: usize = 0;
const BITMAP_AT: usize = 2 * LINE;

#[derive(Clone, Copy)]
pub struct Inbox {
    memory: Shared,
    blocks: usize,
}

/// A piece in the inbox.
pub struct Letter {
    pub sender: u32,
    pub header: Header,
    pub bytes: Shared,
    cell: usize,
}

impl Inbox {
    pub fn size(blocks: usize) -> usize {
        Self::cell_at(blocks, 64 * blocks)
    }

    pub fn new(memory: Shared, blocks: usize) -> Self {
        Self { memory, blocks }
    }

    fn cell_at(blocks: usize, cell: usize) -> usize {
        (BITMAP_AT + blocks * LINE).next_multiple_of(CELL) + cell * CELL
    }

    /// The bits of as many cells as hold `len` bytes.
    fn run(len: usize) -> u64 {
        (1 << (PREAMBLE + len).div_ceil(CELL)) - 1
    }

    /// Adds a piece, unless it is too long or there is no room.
    pub fn push(&self, sender: u32, piece: Piece) -> bool {
        if piece.len() > LONGEST_PIECE {
            return false;
        }
        let mut blocks = (0..self.blocks).map(|step| (sender as usize + step) % self.blocks);
        let run = Self::run(piece.len());
        let Some(cell) = blocks.find_map(|block| self.claim(block, run)) else { return false };
        let at = Self::cell_at(self.blocks, cell);
        piece.write(self.memory, at + PREAMBLE);
        self.memory.store(at, piece.header.0, Relaxed);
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
        let at = BITMAP_AT + block * LINE;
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

    /// Moves all pieces to `letters`, which is empty, oldest first.
    pub fn collect(&self, letters: &mut VecDeque<Letter>) {
        // Pairs with the Release in `push`; earlier pushes are part of its release sequence.
        let mut next = self.memory.swap(LIST_AT, 0, Acquire) as u32;
        while let Some(cell) = (next as usize).checked_sub(1) {
            let at = Self::cell_at(self.blocks, cell);
            let (header, links) =
                (Header(self.memory.load(at, Relaxed)), self.memory.load(at + 8, Relaxed));
            assert!(
                header.len() <= LONGEST_PIECE && letters.len() < 64 * self.blocks,
                "a stray write has damaged the shared memory"
            );
            let bytes = self.memory.part(at + PREAMBLE, header.len());
            letters.push_front(Letter { sender: (links >> 32) as u32, header, bytes, cell });
            next = links as u32;
        }
    }

    /// Frees a piece's cells.
    pub fn discard(&self, letter: Letter) {
        let cells = Self::run(letter.header.len()) << (letter.cell % 64);
        // Pairs with the Acquire in `claim`.
        self.memory.fetch_and(BITMAP_AT + letter.cell / 64 * LINE, !cells, Release);
    }
}
