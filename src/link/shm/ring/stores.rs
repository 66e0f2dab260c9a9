//! The choice between two ways of writing a long piece.
//!
//! An ordinary store first takes its line from the cache of the receiver, which read it a lap ago.
//! Where the cores share no cache, that is up to eight times slower than streaming the line to
//! memory, from where the receiver then reads it. Ranks and virtual processors move, so a sender
//! keeps timing how long it takes to get some lines.

use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::Instant;

use super::{LINE, Piece, Shared};

/// No shorter piece gains from streaming.
const SHORTEST: usize = 8 * LINE;
/// One in this many pieces is timed, up to this many lines of it.
const PERIOD: u32 = 128;
const TIMED_LINES: usize = 32;

/// Nanoseconds that reading the clock adds to a timing.
const TIMING_NS: usize = 40;
/// Nanoseconds for streaming a line, and for a piece's way through memory.
const STREAMED_LINE_NS: usize = 3;
const DETOUR_NS: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stores {
    Cached,
    Streamed,
    /// Whichever is faster at the time.
    Measured,
}

pub struct Gauge {
    stores: Stores,
    /// Pieces of this length or more are streamed.
    streams_from: usize,
    /// What each of the last timings alone would make that.
    verdicts: [usize; 5],
    /// The pieces until the next that is timed.
    countdown: u32,
}

impl Gauge {
    pub fn new(stores: Stores) -> Self {
        let streams_from = if stores == Stores::Streamed { SHORTEST } else { usize::MAX };
        Self { stores, streams_from, verdicts: [usize::MAX; _], countdown: PERIOD }
    }

    /// Whether the lines for a piece of `len` bytes are worth taking ahead of time.
    #[inline(always)]
    pub fn wants_lines(&self, len: usize) -> bool {
        len < SHORTEST || len < self.streams_from && self.countdown > 0
    }

    /// Writes `piece` to lines of its own, which start at `at`.
    #[inline(always)]
    pub fn write(&mut self, piece: Piece, memory: Shared, at: usize) {
        if piece.len() >= SHORTEST {
            match self.countdown.checked_sub(1) {
                Some(left) => self.countdown = left,
                None => self.measure(memory.part(at, piece.len()), piece.len()),
            }
            if piece.len() >= self.streams_from {
                return piece.stream(memory, at);
            }
        }
        piece.write(memory, at);
    }

    #[cold]
    fn measure(&mut self, room: Shared, len: usize) {
        self.countdown = PERIOD;
        if self.stores != Stores::Measured {
            return;
        }
        let lines = (len / LINE).min(TIMED_LINES);
        fence(SeqCst);
        let start = Instant::now();
        (0..lines).for_each(|line| room.write(line * LINE, &[0]));
        fence(SeqCst);
        self.weigh(lines, start.elapsed().as_nanos() as usize);
    }

    /// Timings scatter, so the median counts.
    fn weigh(&mut self, lines: usize, nanoseconds: usize) {
        let saved = nanoseconds.saturating_sub(TIMING_NS + lines * STREAMED_LINE_NS);
        let verdict = (DETOUR_NS * lines * LINE).checked_div(saved).unwrap_or(usize::MAX);
        self.verdicts.rotate_right(1);
        self.verdicts[0] = verdict;
        self.streams_from = *{ self.verdicts }.select_nth_unstable(self.verdicts.len() / 2).1;
    }
}
