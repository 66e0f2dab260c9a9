//! A ring from one sender to one receiver: a line for each fragment, and a data area behind them.
//!
//! A slot's first word is the fragment's header with a sequence number, so a short fragment and its
//! ready flag cross between the cores as one cache line. Longer fragments lie in the data area, one
//! after the other or with padding between. The sender uses as much of that area as its traffic has earned, and
//! marks the fragment with which it goes back to the start. The receiver reports what it has finished
//! with on a line of its own, which the sender reads only when it runs out of room.

#![forbid(unsafe_code)]

mod consumer;
mod producer;

pub use consumer::Consumer;
pub use producer::{Producer, Style};

use super::fragment::{Fragment, Header, INLINE, LINE, LONGEST};
use super::memory::{Lines, Shared};

/// The report has two lines to itself, as processors fetch lines in pairs.
const SLOTS_AT: usize = 2 * LINE;

/// How much of the data area a new sender has.
const FIRST_EXTENT: u32 = 8 << 10;
/// At least so many fragments fit, so that the sender can write one while the receiver reads another.
const FRAGMENTS_A_LAP: usize = 4;
/// What follows a fragment whose header says that it is padded.
const PADDING: u32 = 1024;

/// A ring's sizes. Both are powers of two, and `slots` is below 65536.
#[derive(Clone, Copy, Debug)]
pub struct Dimensions {
    pub slots: u32,
    pub data: u32,
}

impl Dimensions {
    pub fn size(self) -> usize {
        self.data_at() + self.data as usize
    }

    /// What has to have memory behind it before a sender starts.
    pub fn first_size(self) -> usize {
        self.data_at() + self.first_extent() as usize
    }

    fn first_extent(self) -> u32 {
        self.data.min(FIRST_EXTENT)
    }

    #[inline(always)]
    pub fn longest_fragment(self) -> usize {
        (self.data as usize / FRAGMENTS_A_LAP).min(LONGEST)
    }

    fn slots_in(self, memory: Shared) -> Lines {
        memory.lines(SLOTS_AT, self.slots as usize)
    }

    #[inline(always)]
    fn data_at(self) -> usize {
        SLOTS_AT + self.slots as usize * LINE
    }

    /// How far into the data area `cursor` is.
    #[inline(always)]
    fn offset(self, cursor: u32) -> u32 {
        cursor & (self.data - 1)
    }

    #[inline(always)]
    fn bytes_at(self, cursor: u32) -> usize {
        self.data_at() + self.offset(cursor) as usize
    }

    /// The cursor at which the data area starts again.
    #[inline(always)]
    fn next_lap(self, cursor: u32) -> u32 {
        (cursor | (self.data - 1)).wrapping_add(1)
    }
}

/// What a fragment of `len` bytes takes of the data area.
#[inline(always)]
fn room_for(len: usize) -> u32 {
    len.next_multiple_of(LINE) as u32
}

/// How many slots and data bytes have been used or skipped, both wrapping.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Position {
    slots: u32,
    data: u32,
}
