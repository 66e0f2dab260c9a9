//! A ring from one sender to one receiver: a line for each piece, and a data area behind them.
//!
//! A slot's first word is the piece's header with a sequence number, so a short piece and its
//! ready flag cross between the cores as one cache line. Longer pieces lie in the data area, one
//! after the other and never across its end. The receiver reports what it has finished with on a
//! line of its own, which the sender reads only when it runs out of room.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::memory::Shared;
use super::piece::{Header, INLINE, Kind, LINE, LONGEST, Piece};

/// The report has two lines to itself, as processors fetch lines in pairs.
const SLOTS_AT: usize = 2 * LINE;

const SLOTS_AHEAD: u32 = 4;
const LINES_A_POLL: u32 = 24;
/// Fetching more at once would hold up the caller.
pub const LONGEST_PREFETCH: usize = 2048 + LINE;

/// Watching more takes lines from a sender that is still writing them.
const LONGEST_WATCHED: usize = 5 * LINE;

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

    /// Short enough that the sender can write one piece while the receiver reads another.
    #[inline(always)]
    pub fn longest_piece(self) -> usize {
        (self.data as usize / 4).min(LONGEST)
    }

    #[inline(always)]
    fn slot_at(self, count: u32) -> usize {
        SLOTS_AT + (count & (self.slots - 1)) as usize * LINE
    }

    #[inline(always)]
    fn data_at(self) -> usize {
        SLOTS_AT + self.slots as usize * LINE
    }

    /// Where `len` bytes go when `cursor` bytes have been used, and the cursor after them.
    #[inline(always)]
    fn place(self, cursor: u32, len: usize) -> (usize, u32) {
        let (offset, len) = (cursor & (self.data - 1), len.next_multiple_of(LINE) as u32);
        let (offset, skipped) =
            if offset + len > self.data { (0, self.data - offset) } else { (offset, 0) };
        (self.data_at() + offset as usize, cursor.wrapping_add(skipped + len))
    }
}

/// How many slots and data bytes have been used, both wrapping.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Position {
    slots: u32,
    data: u32,
}

pub struct Producer {
    memory: Shared,
    dimensions: Dimensions,
    written: Position,
    /// The receiver's report, as last read.
    freed: Position,
    last_moment: u32,
    /// The data bytes whose lines are yet to be taken over ahead of time, wrapping.
    unready: Range<u32>,
}

impl Producer {
    /// `memory` is as [`Consumer::reset`] leaves it, or new.
    pub fn new(memory: Shared, dimensions: Dimensions) -> Self {
        Self {
            memory,
            dimensions,
            written: Position::default(),
            freed: Position::default(),
            last_moment: 0,
            unready: 0..0,
        }
    }

    #[inline(always)]
    pub fn longest_piece(&self) -> usize {
        self.dimensions.longest_piece()
    }

    /// Pieces written so far, wrapping.
    pub fn count(&self) -> u32 {
        self.written.slots
    }

    /// Writes a piece, unless it is too long or there is no room.
    #[inline(always)]
    pub fn push(&mut self, piece: Piece) -> bool {
        let slot = self.memory.part(self.dimensions.slot_at(self.written.slots), LINE);
        let mut next = Position { slots: self.written.slots.wrapping_add(1), ..self.written };
        if piece.len() <= INLINE {
            if !self.reaches(next) {
                return false;
            }
            piece.write(slot, 8);
        } else {
            let at;
            (at, next.data) = self.dimensions.place(next.data, piece.len());
            if piece.len() > self.longest_piece() || !self.reaches(next) {
                return false;
            }
            piece.write(self.memory, at);
        }
        // Pairs with the Acquire in `Consumer::next`.
        slot.store(0, piece.header.0 | u64::from(next.slots as u16), Release);
        self.written = next;
        true
    }

    /// Takes over lines that later pieces will need, so that they are written without a wait.
    /// `moment` is the same for the pieces of one burst, and `len` is that of the last.
    #[inline(always)]
    pub fn expect_more(&mut self, moment: u32, len: usize) {
        // Outside a burst the receiver is about to look at the next slots, and would miss them.
        if self.is_in_burst(moment) {
            self.expect(SLOTS_AHEAD, len);
        }
    }

    /// Whether the last piece had the same `moment`.
    #[inline(always)]
    pub fn is_in_burst(&mut self, moment: u32) -> bool {
        std::mem::replace(&mut self.last_moment, moment) == moment
    }

    /// Starts to take over the slot that is `ahead` of the next, and the lines for `len` bytes.
    #[inline(always)]
    pub fn expect(&self, ahead: u32, len: usize) {
        let slot = self.dimensions.slot_at(self.written.slots.wrapping_add(ahead));
        self.memory.prefetch::<true>(slot, LINE);
        if len > INLINE && len <= LONGEST_PREFETCH {
            self.memory.prefetch::<true>(self.dimensions.place(self.written.data, len).0, len);
        }
    }

    /// Has [`ready_some`](Self::ready_some) take over the lines for a frame of `len` bytes.
    pub fn want_ready(&mut self, len: usize) {
        let len = (len + len / 32).min(self.dimensions.data as usize / 2) as u32;
        self.unready = self.written.data..self.written.data.wrapping_add(len & !(LINE as u32 - 1));
    }

    /// Takes over a few lines that the receiver has finished with. Returns whether any are left.
    pub fn ready_some(&mut self) -> bool {
        let Range { start, end } = self.unready;
        let (at, room) = (start & (self.dimensions.data - 1), self.dimensions.data);
        let len = end.wrapping_sub(start).min(LINES_A_POLL * LINE as u32).min(room - at);
        self.unready.start = start.wrapping_add(len);
        let is_free = self.reaches(Position { data: self.unready.start, ..self.written });
        if is_free {
            self.memory.prefetch::<true>(self.dimensions.data_at() + at as usize, len as usize);
        }
        is_free && self.unready.start != end
    }

    /// Whether `pieces` pieces of up to `longest` bytes, `bytes` in all, are sure to fit.
    #[inline]
    pub fn has_room(&mut self, pieces: usize, longest: usize, bytes: usize) -> bool {
        // Each is rounded up to a line, and one may skip the end of the data area.
        let bytes = bytes + pieces * LINE + longest;
        pieces <= self.dimensions.slots as usize
            && bytes <= self.dimensions.data as usize
            && self.reaches(Position {
                slots: self.written.slots.wrapping_add(pieces as u32),
                data: self.written.data.wrapping_add(bytes as u32),
            })
    }

    /// How many pieces the receiver has not finished with.
    pub fn unread(&mut self) -> u32 {
        self.read_report();
        self.written.slots.wrapping_sub(self.freed.slots)
    }

    #[inline(always)]
    fn reaches(&mut self, end: Position) -> bool {
        let Dimensions { slots, data } = self.dimensions;
        let fits = |freed: Position| {
            end.slots.wrapping_sub(freed.slots) <= slots
                && end.data.wrapping_sub(freed.data) <= data
        };
        fits(self.freed) || {
            self.read_report();
            fits(self.freed)
        }
    }

    #[inline(always)]
    fn read_report(&mut self) {
        // Pairs with the Release in `Consumer::release`.
        let report = self.memory.load(0, Acquire);
        self.freed = Position { slots: report as u32, data: (report >> 32) as u32 };
    }
}

/// The receiving end. It works through `&self`, because handling a piece may poll again.
pub struct Consumer {
    memory: Shared,
    dimensions: Dimensions,
    read: Cell<Position>,
    reported: Cell<Position>,
    last_len: Cell<usize>,
}

impl Consumer {
    pub fn new(memory: Shared, dimensions: Dimensions) -> Self {
        Self {
            memory,
            dimensions,
            read: Cell::default(),
            reported: Cell::default(),
            last_len: Cell::new(0),
        }
    }

    /// Whether [`next`](Self::next) has a piece.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        let count = self.read.get().slots;
        self.memory.load(self.dimensions.slot_at(count), Relaxed) as u16
            == count.wrapping_add(1) as u16
    }

    /// Watches the lines that another piece like the last would fill, while waiting for it. They
    /// then arrive together with its flag and not after it.
    #[inline(always)]
    pub fn anticipate(&self) {
        let len = self.last_len.get();
        if len > INLINE && len <= LONGEST_WATCHED {
            self.memory.prefetch::<false>(self.dimensions.place(self.read.get().data, len).0, len);
        }
    }

    /// Pieces read so far, wrapping.
    #[inline(always)]
    pub fn count(&self) -> u32 {
        self.read.get().slots
    }

    /// [`next`](Self::next), if that is a message within its slot.
    #[inline(always)]
    pub fn next_short_message(&self) -> Option<(Header, Shared)> {
        let (header, slot) = self.peek()?;
        (header.is(Kind::Message) && header.len() <= INLINE).then(|| {
            self.read.update(|read| Position { slots: read.slots.wrapping_add(1), ..read });
            self.last_len.set(0);
            (header, slot.part(8, header.len()))
        })
    }

    #[inline(always)]
    fn peek(&self) -> Option<(Header, Shared)> {
        let slot = self.memory.part(self.dimensions.slot_at(self.count()), LINE);
        // Pairs with the Release in `Producer::push`.
        let header = Header(slot.load(0, Acquire));
        (header.0 as u16 == self.count().wrapping_add(1) as u16).then_some((header, slot))
    }

    /// The next piece and its bytes, which stay as they are until [`release`](Self::release).
    #[inline(always)]
    pub fn next(&self) -> Option<(Header, Shared)> {
        let ((header, slot), mut read) = (self.peek()?, self.read.get());
        read.slots = read.slots.wrapping_add(1);
        let bytes = if header.len() <= INLINE {
            slot.part(8, header.len())
        } else {
            let at;
            (at, read.data) = self.dimensions.place(read.data, header.len());
            self.memory.prefetch::<false>(at, header.len().min(LONGEST_PREFETCH));
            self.memory.part(at, header.len())
        };
        self.read.set(read);
        self.last_len.set(header.len());
        Some((header, bytes))
    }

    /// Whether enough has been read that a sender out of room should hear of it.
    #[inline(always)]
    pub fn release_is_due(&self) -> bool {
        let (read, reported) = (self.read.get(), self.reported.get());
        read.slots.wrapping_sub(reported.slots) >= self.dimensions.slots / 4
            || read.data.wrapping_sub(reported.data) >= self.dimensions.data / 16
    }

    /// Gives every piece read so far back to the sender.
    #[inline(always)]
    pub fn release(&self) {
        let read = self.read.get();
        self.reported.set(read);
        // Pairs with the Acquire in `Producer::read_report`.
        self.memory.store(0, u64::from(read.slots) | u64::from(read.data) << 32, Release);
    }

    /// Readies the ring for another sender, once its sender has left it.
    pub fn reset(&self) {
        for slot in 0..self.dimensions.slots {
            self.memory.store(self.dimensions.slot_at(slot), 0, Relaxed);
        }
        self.read.take();
        self.release();
    }
}
