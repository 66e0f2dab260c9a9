//! The choice between a ring and single copies for a long transfer, by timing both.
//!
//! Which is faster depends on the processor, on the kernel, on where the two ranks are and on whether
//! the data fits a cache. So each distance and range of lengths has a duel of its own.

use std::time::Duration;

use ferrule_base::place::Distance;

/// The way that is behind gets so many transfers in a row, from this one on at each power of four.
const TRIES: usize = 3;
const FIRST_TRY: usize = 16;
/// Each is four times as long as the one before, from 32 KiB.
const RANGES: usize = 5;

#[derive(Clone, Copy, Default)]
pub struct Duel {
    transfers: usize,
    /// The last times for a MiB by ring and by single copies, the newest first.
    times: [[Option<Duration>; TRIES]; 2],
}

#[derive(Default)]
pub struct Duels([[Duel; RANGES]; Distance::COUNT]);

impl Duels {
    pub fn of(&mut self, distance: Distance, len: usize) -> &mut Duel {
        let range = (len >> 15).max(1).ilog2() as usize / 2;
        &mut self.0[distance as usize][range.min(RANGES - 1)]
    }
}

impl Duel {
    /// Whether single copies lead. The first `guess` stands unless the other way is clearly faster.
    /// A transfer can only be held up, so the best of a way's last times counts.
    pub fn leader(&self, guess: bool) -> bool {
        let best = |way: bool| self.times[usize::from(way)].into_iter().flatten().min();
        guess ^ best(!guess).zip(best(guess)).is_some_and(|(other, own)| other * 5 < own * 4)
    }

    /// The way for a transfer that can be timed.
    pub fn choose(&mut self, guess: bool) -> bool {
        self.transfers += 1;
        let since = self.transfers - (1 << (self.transfers.ilog2() & !1));
        self.leader(guess) ^ (self.transfers >= FIRST_TRY && since < TRIES)
    }

    pub fn record(&mut self, by_single_copies: bool, len: usize, time: Duration) {
        let times = &mut self.times[usize::from(by_single_copies)];
        times.rotate_right(1);
        times[0] = Some(time.mul_f64(f64::from(1 << 20) / len as f64));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1000 transfers go by single copies, given each way's µs. Every other is held up.
    fn single_copies(duel: &mut Duel, guess: bool, times: [u64; 2]) -> usize {
        let transfer = |count: &u64| {
            let way = duel.choose(guess);
            let time = times[usize::from(way)] * (1 + count % 2 * 9);
            duel.record(way, 1 << 20, Duration::from_micros(time));
            way
        };
        (0..1000).filter(transfer).count()
    }

    #[test]
    fn the_faster_way_wins_whatever_the_guess_and_a_tie_keeps_the_guess() {
        for guess in [false, true] {
            assert!(single_copies(&mut Duel::default(), guess, [50, 120]) < 30);
            assert!(single_copies(&mut Duel::default(), guess, [120, 50]) > 970);
            assert_eq!(single_copies(&mut Duel::default(), guess, [50, 55]) > 500, guess);
        }
    }

    #[test]
    fn a_leader_that_slows_down_is_overtaken() {
        let mut duel = Duel::default();
        single_copies(&mut duel, false, [50, 120]);
        assert!(single_copies(&mut duel, false, [400, 120]) > 970);
    }
}
