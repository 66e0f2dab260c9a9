//! How a ring's sender pads, stores and prefetches.
//!
//! Frames with no poll between them are a *burst*, whose rate counts. For any other, latency does.

use std::ops::{Deref, DerefMut, Range};

use super::rendezvous::SHORTEST_SINGLE_COPY;
use super::stores::Gauge;
use super::{CpuProfile, LONGEST_PREFETCH, LONGEST_UNPADDED};
use crate::shm::fragment::{Fragment, INLINE, LINE};
use crate::shm::ring::{Producer, Style};

/// How far ahead a burst prefetches its slots.
const SLOTS_AHEAD: u32 = 4;
const PREFETCHED_IN_A_POLL: u32 = 24 * LINE as u32;

pub struct RingWriter {
    ring: Producer,
    gauge: Gauge,
    slow_cache_lines: bool,
    /// The count of polls at the last frame.
    last_poll: u32,
    /// A processor that reads a fragment prefetches beyond its end. Without padding, it would take
    /// the next one's cache lines from the sender just before they are written.
    is_padding: bool,
    /// The data bytes that idle polls have yet to prefetch for writing, wrapping.
    planned: Range<u32>,
}

impl Deref for RingWriter {
    type Target = Producer;

    #[inline(always)]
    fn deref(&self) -> &Producer {
        &self.ring
    }
}

impl DerefMut for RingWriter {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Producer {
        &mut self.ring
    }
}

impl RingWriter {
    pub fn new(ring: Producer, CpuProfile { stores, slow_cache_lines, .. }: CpuProfile) -> Self {
        let gauge = Gauge::new(stores);
        Self { ring, gauge, slow_cache_lines, last_poll: 0, is_padding: false, planned: 0..0 }
    }

    /// Whether a frame would continue a burst, after so many `polls`.
    #[inline(always)]
    pub fn is_in_burst(&self, polls: u32) -> bool {
        self.last_poll == polls
    }

    /// Sets the style of the next frame's fragments, and returns whether it continues a burst.
    #[inline(always)]
    pub fn begin_frame(&mut self, polls: u32) -> bool {
        let is_in_burst = std::mem::replace(&mut self.last_poll, polls) == polls;
        self.is_padding = !is_in_burst && !self.slow_cache_lines;
        is_in_burst
    }

    /// What follows is a burst, whatever came before it.
    pub fn begin_burst(&mut self) {
        self.is_padding = false;
    }

    #[inline(always)]
    fn style(&self, len: usize) -> Style {
        let is_non_temporal = self.gauge.is_non_temporal(len);
        let is_padded = self.is_padding && len > LONGEST_UNPADDED && !is_non_temporal;
        Style { is_padded, is_non_temporal }
    }

    /// Writes a fragment, unless it is too long or there is no room.
    #[inline(always)]
    pub fn push(&mut self, fragment: Fragment) -> bool {
        let len = fragment.len();
        if len <= INLINE {
            return self.ring.push(fragment, Style::default());
        }
        let pushed = self.ring.push(fragment, self.style(len));
        if pushed && self.gauge.is_due(len) {
            self.measure_distance();
        }
        pushed
    }

    /// Writes a whole message, which is a frame of its own.
    #[inline(always)]
    pub fn push_message(&mut self, message: Fragment, polls: u32) -> bool {
        let is_in_burst = self.begin_frame(polls);
        let pushed = self.push(message);
        // Outside a burst the receiver is about to look at the next slots, and would miss them.
        if pushed && is_in_burst {
            self.prefetch(SLOTS_AHEAD, message.len());
        }
        pushed
    }

    /// [`push_message`](Self::push_message), if it fits a slot that is known to be free.
    #[inline(always)]
    pub fn push_inline_message(&mut self, message: Fragment, polls: impl FnOnce() -> u32) -> bool {
        let pushed = self.ring.push_inline(message);
        if pushed {
            let polls = polls();
            if std::mem::replace(&mut self.last_poll, polls) == polls {
                self.prefetch(SLOTS_AHEAD, 0);
            }
        }
        pushed
    }

    #[inline]
    pub fn has_room(&mut self, fragments: usize, longest: usize, bytes: usize) -> bool {
        self.ring.has_room(fragments, longest, bytes, self.is_padding)
    }

    #[cold]
    fn measure_distance(&mut self) {
        let mut is_new = false;
        let time = Gauge::time(|| is_new = self.ring.read_report());
        // An old report comes from this core's own cache.
        if is_new {
            self.gauge.weigh(time);
        }
    }

    /// A lone message of `len` bytes has come from the peer. It is often answered at once, and with
    /// as much. Taking the slot from the core that polls it is half of a short message's latency, and
    /// can overlap with the work of the layers above.
    #[inline(always)]
    pub fn expect_answer(&self, len: usize) {
        self.prefetch(0, len);
    }

    #[inline(always)]
    fn prefetch(&self, ahead: u32, len: usize) {
        self.ring.prefetch_slot(ahead);
        if len > INLINE && len <= LONGEST_PREFETCH && !self.gauge.is_non_temporal(len) {
            self.ring.prefetch_data(self.ring.cursor_for(len), len);
        }
    }

    /// After a frame of `len` bytes, has [`prefetch_some`](Self::prefetch_some) prepare for another
    /// like it. Returns whether that pays.
    #[inline(always)]
    pub fn plan_prefetch(&mut self, len: usize) -> bool {
        let pays = len > LONGEST_PREFETCH
            && (self.slow_cache_lines || len < SHORTEST_SINGLE_COPY && self.style(len).is_padded);
        if pays {
            let (start, len) = (self.ring.cursor_for(0), (len + len / 32).min(self.extent() / 2));
            self.planned = start..start.wrapping_add((len / LINE * LINE) as u32);
        }
        pays
    }

    /// Prefetches a few cache lines that the receiver has finished with. Returns whether any are left.
    pub fn prefetch_some(&mut self) -> bool {
        let Range { start, end } = self.planned;
        let len = end.wrapping_sub(start).min(PREFETCHED_IN_A_POLL).min(self.rest_of_lap(start));
        self.planned.start = start.wrapping_add(len);
        let is_free = self.ring.is_free_up_to(self.planned.start);
        if is_free {
            self.ring.prefetch_data(start, len as usize);
        }
        is_free && self.planned.start != end
    }
}
