//! The choice between two ways of writing a long fragment.
//!
//! An ordinary store first takes its line from the cache of the receiver, which read it a lap ago.
//! Where the cores share no cache, that is up to eight times slower than a non-temporal store to
//! memory, from where the receiver then reads it. Ranks and virtual processors move, so a sender
//! keeps timing how long the receiver's report takes to reach it.

use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::{Duration, Instant};

use super::LONGEST_UNPADDED;

/// A shorter fragment loses: between distant cores of a Zen 3, 256 bytes take 0.8 µs and not 0.6.
const SHORTEST: usize = LONGEST_UNPADDED + 1;
/// A timing is due after this many bytes, of which one fragment counts for at most a part.
const PERIOD: usize = 128 << 10;
const MOST_COUNTED: usize = PERIOD / 32;
/// A line takes half of this between cores that share a cache, and twice as long otherwise.
const FAR: Duration = Duration::from_nanos(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stores {
    Cached,
    NonTemporal,
    /// Non-temporal while the receiver's core is far from the sender's.
    Measured,
}

#[derive(Clone)]
pub struct Gauge {
    /// Fragments of this length or more get non-temporal stores.
    non_temporal_from: usize,
    /// Those of this length or more count towards the next timing.
    counts_from: usize,
    countdown: usize,
    /// A bit for each of the last timings that was long.
    history: u8,
}

impl Gauge {
    pub fn new(stores: Stores) -> Self {
        let from = |way| if stores == way { SHORTEST } else { usize::MAX };
        let (non_temporal_from, counts_from) = (from(Stores::NonTemporal), from(Stores::Measured));
        Self { non_temporal_from, counts_from, countdown: PERIOD, history: 0 }
    }

    #[inline(always)]
    pub fn is_non_temporal(&self, len: usize) -> bool {
        len >= self.non_temporal_from
    }

    pub fn measures(&self) -> bool {
        self.counts_from != usize::MAX
    }

    /// Counts a fragment of `len` bytes, and says whether to [`time`](Self::time) a report now.
    #[inline(always)]
    pub fn is_due(&mut self, len: usize) -> bool {
        len >= self.counts_from && {
            self.countdown = self.countdown.checked_sub(len.min(MOST_COUNTED)).unwrap_or(PERIOD);
            self.countdown == PERIOD
        }
    }

    /// How long `load` takes, without what the clock and earlier accesses take.
    pub fn time(load: impl FnOnce()) -> Duration {
        let now = || {
            fence(SeqCst);
            let now = Instant::now();
            fence(SeqCst);
            now
        };
        let (first, second) = (now(), now());
        load();
        (now() - second).saturating_sub(second - first)
    }

    /// Takes the time of a report that the receiver had changed. Timings scatter, so the last five
    /// decide.
    pub fn weigh(&mut self, time: Duration) {
        self.history = (self.history << 1 | u8::from(time > FAR)) & 0b11111;
        self.non_temporal_from = if self.history.count_ones() > 2 { SHORTEST } else { usize::MAX };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_choice_follows_the_distance_and_not_stray_timings() {
        let mut gauge = Gauge::new(Stores::Measured);
        let mut after = |times: &[u64]| {
            times.iter().for_each(|&time| gauge.weigh(Duration::from_nanos(time)));
            assert!(!gauge.is_non_temporal(SHORTEST - 1));
            gauge.is_non_temporal(SHORTEST)
        };
        assert!(!after(&[30, 9000, 40, 200]));
        assert!(after(&[150, 160, 20, 170]));
        assert!(!after(&[30, 30]));
    }
}
