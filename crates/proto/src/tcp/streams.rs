//! Which of the streams between two ranks to keep, and what each carries.
//!
//! Both ranks put their streams in the same order, without talking. Each sends its ordered frames
//! on the best stream it has, and retires those that add nothing. That settles crossed dials and a
//! fast path that answers late in one way, and nobody ever retires the best stream.

use std::cmp::Reverse;

/// The least that is worth a stream of its own, in bytes.
pub const MIN_FRAGMENT: usize = 128 << 10;

/// The least that a slow stream is given, in bytes.
const CRUMB: usize = 8 << 10;

/// What the dialler found out about a stream. Both sides hold the same value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grade {
    /// Of the slower interface, in Mbit/s.
    pub speed: u32,
    /// Whether the dialler has the lower name.
    pub upward: bool,
    /// Counts the dialler's connections.
    pub serial: u32,
    /// The dialler's interface, then the acceptor's.
    pub interfaces: [u32; 2],
    /// It shares the path of another, and carries only the dialler's fragments.
    pub is_extra: bool,
}

impl Grade {
    /// Sorts the best stream first.
    pub fn order(&self) -> impl Ord + use<> {
        (Reverse(self.speed), !self.upward, self.serial)
    }

    /// The interface of the rank with the lower name, then the other's.
    fn ends(&self) -> [u32; 2] {
        let [dialler, acceptor] = self.interfaces;
        if self.upward { [dialler, acceptor] } else { [acceptor, dialler] }
    }

    /// Whether a stream of this grade adds bandwidth to `kept`, where the best is first.
    pub fn adds_to(&self, kept: &[Self], most: usize) -> bool {
        let apart = |other: &Self| (0..2).all(|end| self.ends()[end] != other.ends()[end]);
        kept.first().is_none_or(|best| self.speed >= best.speed)
            && kept.len() < most
            && kept.iter().all(apart)
    }
}

/// Splits `len` bytes among streams, the best first, by the `rates` at which they have delivered.
///
/// An interface may state a speed that its network lacks, and a rate is only a noisy sample. So
/// streams within a factor of four of the fastest get equal shares. A slower one gets what it can
/// deliver in half their time, which also corrects a sample that was too low. Where that is next
/// to nothing, or there is no rate yet, it gets a fragment to be measured by, ever more rarely as the
/// count of `earlier` splits grows.
pub fn shares(len: usize, rates: &[Option<u64>], earlier: u64) -> Vec<usize> {
    let fastest = rates.iter().flatten().max();
    let is_fast = |stream: usize| match fastest {
        Some(fastest) => rates[stream].is_some_and(|rate| rate >= fastest / 4),
        None => stream == 0,
    };
    let streams = 0..rates.len();
    let fast = streams.clone().filter(|stream| is_fast(*stream)).count();
    let measure = earlier == 0 || earlier.is_power_of_two();
    let sample = if measure { MIN_FRAGMENT.min(len / rates.len()) } else { 0 };
    let slow_share = |stream: usize| {
        let (rate, fastest) = (rates[stream].unwrap_or(0), fastest.map_or(1, |rate| 1.max(*rate)));
        let earned =
            ((len / rates.len()) as u128 * u128::from(rate) / u128::from(fastest) / 2) as usize;
        if earned < CRUMB { sample } else { earned.max(sample) }
    };
    let rest =
        len - streams.clone().filter(|stream| !is_fast(*stream)).map(slow_share).sum::<usize>();
    let mut odd = rest % fast;
    let share = |stream| {
        if is_fast(stream) { rest / fast + std::mem::take(&mut odd) } else { slow_share(stream) }
    };
    streams.map(share).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const UP: Grade =
        Grade { speed: 1000, upward: true, serial: 7, interfaces: [2, 3], is_extra: false };

    #[test]
    fn of_two_crossed_dials_on_one_path_the_lower_ranks_is_kept() {
        let down = Grade { upward: false, serial: 0, interfaces: [3, 2], ..UP };
        assert!(UP.order() < down.order());
        assert!(!down.adds_to(&[UP], 8));
    }

    #[test]
    fn a_second_stream_needs_its_own_interfaces_the_same_speed_and_room() {
        let other = Grade { interfaces: [4, 5], ..UP };
        assert!(other.adds_to(&[UP], 2));
        assert!(!other.adds_to(&[UP], 1));
        assert!(!Grade { speed: 100, ..other }.adds_to(&[UP], 2));
        assert!(!Grade { interfaces: [2, 5], ..UP }.adds_to(&[UP], 2));
    }

    #[test]
    fn a_stream_that_proved_slow_gets_only_rare_samples() {
        let rates = [Some(10), Some(1000), Some(700)];
        assert_eq!(shares(1 << 20, &rates, 3), [0, 1 << 19, 1 << 19]);
        assert_eq!(shares(1 << 20, &rates, 4)[0], MIN_FRAGMENT);
    }

    #[test]
    fn a_stream_with_one_low_sample_keeps_being_measured() {
        assert_eq!(shares(1 << 20, &[Some(800), Some(100)], 3), [992 << 10, 32 << 10]);
    }

    proptest! {
        #![proptest_config(ferrule_base::seeded!())]

        #[test]
        fn shares_add_up(
            len in 0..1usize << 22,
            rates in prop::collection::vec(prop::option::of(0..100u64), 1..8),
            earlier in 0..9u64,
        ) {
            prop_assert_eq!(shares(len, &rates, earlier).iter().sum::<usize>(), len);
        }
    }
}
