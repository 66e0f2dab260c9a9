//! The sending end of a ring.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::stores::{Gauge, Stores};
use super::{
    Dimensions, GAP, Header, INLINE, LINE, LONGEST_PREFETCH, Lines, PIECES_A_LAP, Piece, Position,
    Shared, room_for,
};

const SLOTS_AHEAD: u32 = 4;
/// Up to this length, a piece gains more from being watched for than from a gap.
const LONGEST_UNSPACED: usize = 3 * LINE;
const LINES_A_POLL: u32 = 24;

pub struct Producer {
    memory: Shared,
    slots: Lines,
    dimensions: Dimensions,
    /// The sizes of the part that is in use.
    extent: Dimensions,
    gauge: Gauge,
    written: Position,
    /// How far there is room, by the receiver's report as last read.
    end: Position,
    last_moment: u32,
    /// Whether pieces that go through the caches have a gap behind them.
    is_spacing: bool,
    /// The data bytes whose lines are yet to be taken over ahead of time, wrapping.
    unready: Range<u32>,
}

impl Producer {
    /// `memory` is as [`Consumer::reset`] leaves it, or new.
    pub fn new(memory: Shared, dimensions: Dimensions, stores: Stores) -> Self {
        Self {
            memory,
            slots: dimensions.slots_in(memory),
            dimensions,
            extent: Dimensions { data: dimensions.first_extent(), ..dimensions },
            gauge: Gauge::new(stores),
            written: Position::default(),
            end: Position { slots: dimensions.slots, data: dimensions.data },
            last_moment: 0,
            is_spacing: false,
            unready: 0..0,
        }
    }

    #[inline(always)]
    pub fn longest_piece(&self) -> usize {
        self.extent.longest_piece()
    }

    /// The bytes of the data area that are in use.
    pub fn extent(&self) -> usize {
        self.extent.data as usize
    }

    /// Uses `bytes` of the data area, or all of it, if `populate` can put memory behind them.
    /// Returns whether there is more to have.
    pub fn extend(&mut self, bytes: usize, populate: impl FnOnce(Shared) -> bool) -> bool {
        let data = bytes.next_power_of_two().clamp(self.extent(), self.dimensions.data as usize);
        let populated = populate(self.memory.part(0, self.dimensions.data_at() + data));
        if populated {
            self.extent.data = data as u32;
        }
        populated && self.extent.data < self.dimensions.data
    }

    /// Whether it can take pieces of `len` bytes, after growing if it must.
    #[inline]
    pub fn admit(&mut self, len: usize, populate: impl FnOnce(Shared) -> bool) -> bool {
        if len > self.longest_piece() {
            self.extend(PIECES_A_LAP * len, populate);
        }
        len <= self.longest_piece()
    }

    /// Pieces written so far, wrapping.
    pub fn count(&self) -> u32 {
        self.written.slots
    }

    /// Writes a piece, unless it is too long or there is no room.
    #[inline(always)]
    pub fn push(&mut self, piece: Piece) -> bool {
        if piece.len() <= INLINE {
            return self.push_short(piece) || {
                self.read_report();
                self.push_short(piece)
            };
        }
        let start = self.place(piece.len());
        let mut data = start.wrapping_add(room_for(piece.len()));
        let end = Position { slots: self.written.slots.wrapping_add(1), data };
        if piece.len() > self.longest_piece() || !self.reaches(end) {
            return false;
        }
        match self.gauge.streams(piece.len()) {
            true => piece.stream(self.memory, self.dimensions.bytes_at(start)),
            false => piece.write(self.memory, self.dimensions.bytes_at(start)),
        }
        let mut header =
            if start == self.written.data { piece.header } else { piece.header.starting_lap() };
        if self.spaces(piece.len()) {
            (header, data) = (header.spaced(), data.wrapping_add(GAP));
        }
        self.publish(self.slots.get(self.written.slots), header);
        self.written.data = data;
        if self.gauge.is_due(piece.len()) {
            self.measure_distance();
        }
        true
    }

    /// Has gaps follow the next pieces, unless they are in a burst.
    #[inline(always)]
    pub fn space_unless_in_burst(&mut self, moment: u32) {
        self.is_spacing = self.last_moment != moment;
    }

    pub fn stop_spacing(&mut self) {
        self.is_spacing = false;
    }

    /// Whether a gap would follow a piece of `len` bytes.
    #[inline(always)]
    pub fn spaces(&self, len: usize) -> bool {
        self.is_spacing && len > LONGEST_UNSPACED && !self.gauge.streams(len)
    }

    #[cold]
    fn measure_distance(&mut self) {
        let known = self.end;
        let time = Gauge::time(|| self.read_report());
        // An old report comes from this core's own cache.
        if self.end != known {
            self.gauge.weigh(time);
        }
    }

    /// Writes a piece that fits its slot, if a slot is known to be free.
    #[inline(always)]
    pub fn push_short(&mut self, piece: Piece) -> bool {
        if self.written.slots == self.end.slots {
            std::hint::cold_path();
            return false;
        }
        let slot = self.slots.get(self.written.slots);
        piece.write(slot, 8);
        self.publish(slot, piece.header);
        true
    }

    #[inline(always)]
    fn publish(&mut self, slot: Shared, header: Header) {
        let count = self.written.slots.wrapping_add(1);
        self.written.slots = count;
        // Pairs with the Acquire in `Consumer::peek`.
        slot.store(0, header.0 | u64::from(count as u16), Release);
    }

    /// The cursor at which the next `len` bytes start.
    #[inline(always)]
    fn place(&self, len: usize) -> u32 {
        let cursor = self.written.data;
        let fits = self.dimensions.offset(cursor) as usize + len <= self.extent();
        if fits { cursor } else { self.dimensions.next_lap(cursor) }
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
        self.slots.get(self.written.slots.wrapping_add(ahead)).prefetch::<true>(0, LINE);
        if len > INLINE && len <= LONGEST_PREFETCH && !self.gauge.streams(len) {
            self.memory.prefetch::<true>(self.dimensions.bytes_at(self.place(len)), len);
        }
    }

    /// Has [`ready_some`](Self::ready_some) take over the lines for a frame of `len` bytes.
    pub fn want_ready(&mut self, len: usize) {
        let len = (len + len / 32).min(self.extent() / 2) as u32;
        self.unready = self.written.data..self.written.data.wrapping_add(len & !(LINE as u32 - 1));
    }

    /// Takes over a few lines that the receiver has finished with. Returns whether any are left.
    pub fn ready_some(&mut self) -> bool {
        let Range { start, end } = self.unready;
        let (at, room) = (self.dimensions.offset(start), self.dimensions.data);
        let len = end.wrapping_sub(start).min(LINES_A_POLL * LINE as u32).min(room - at);
        self.unready.start = start.wrapping_add(len);
        let is_free = self.reaches(Position { data: self.unready.start, ..self.written });
        if is_free {
            self.memory.prefetch::<true>(self.dimensions.bytes_at(start), len as usize);
        }
        is_free && self.unready.start != end
    }

    /// Whether `pieces` pieces of up to `longest` bytes, `bytes` in all, are sure to fit.
    #[inline]
    pub fn has_room(&mut self, pieces: usize, longest: usize, bytes: usize) -> bool {
        // Each is rounded up to a line, and one may skip the end of the lap.
        let gaps = if self.is_spacing { pieces.saturating_sub(1) * GAP as usize } else { 0 };
        let bytes = bytes + pieces * LINE + gaps + longest;
        let wraps = self.place(bytes) != self.written.data;
        let unused = if wraps { self.dimensions.data - self.extent.data } else { 0 };
        pieces <= self.dimensions.slots as usize
            && longest <= self.longest_piece()
            && bytes <= self.extent()
            && self.reaches(Position {
                slots: self.written.slots.wrapping_add(pieces as u32),
                data: self.written.data.wrapping_add(bytes as u32 + unused),
            })
    }

    /// How many pieces the receiver has not finished with.
    pub fn unread(&mut self) -> u32 {
        self.read_report();
        self.written.slots.wrapping_add(self.dimensions.slots).wrapping_sub(self.end.slots)
    }

    #[inline(always)]
    fn reaches(&mut self, wanted: Position) -> bool {
        let fits = |end: Position| {
            (end.slots.wrapping_sub(wanted.slots) | end.data.wrapping_sub(wanted.data)) as i32 >= 0
        };
        fits(self.end) || {
            self.read_report();
            fits(self.end)
        }
    }

    #[inline(always)]
    fn read_report(&mut self) {
        // Pairs with the Release in `Consumer::release`.
        let (report, Dimensions { slots, data }) = (self.memory.load(0, Acquire), self.dimensions);
        self.end = Position {
            slots: (report as u32).wrapping_add(slots),
            data: ((report >> 32) as u32).wrapping_add(data),
        };
    }
}
