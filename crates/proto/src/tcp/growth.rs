//! How many streams to one peer are worth having, where the network caps each flow.
//!
//! Only time in which every stream waits for the network is measured. The count is doubled on
//! trial, and stays doubled if that brought a quarter of the gain that it could. After a trial that
//! did not, the next one comes ever later.

use std::time::Duration;

/// The time between samples, and the most that still counts as unbroken.
pub const INTERVAL: Duration = Duration::from_millis(2);
const LONGEST_INTERVAL: Duration = Duration::from_millis(50);
/// A measurement takes at least this time, so many round trips, and so many bytes a stream:
/// acknowledgements come 64 KiB at a time.
const SHORTEST: Duration = Duration::from_millis(12);
const ROUND_TRIPS: u32 = 8;
const BYTES: u64 = 512 << 10;
/// How long a trial waits for its connections. It is also the first pause after a failed one.
const PAUSE: Duration = Duration::from_secs(1);

/// The streams to one peer at one moment. Totals are summed over them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    pub now: Duration,
    pub streams: usize,
    pub acknowledged: u64,
    /// The time for which they have waited for the receiver's window.
    pub held_by_receiver: Duration,
    /// Every one has bytes that its kernel has not sent.
    pub is_backlogged: bool,
    pub round_trip: Duration,
}

#[derive(Default)]
struct Measurement {
    time: Duration,
    bytes: u64,
    held_by_receiver: Duration,
}

/// How things were before streams were added.
#[derive(Clone, Copy)]
struct Trial {
    streams: usize,
    rate: f64,
    since: Duration,
}

#[derive(Default)]
pub struct Growth {
    last: Sample,
    measurement: Measurement,
    trial: Option<Trial>,
    failures: u32,
    paused_until: Duration,
}

impl Growth {
    pub fn is_due(&self, now: Duration) -> bool {
        now >= self.last.now + INTERVAL
    }

    /// Returns the number of streams to have from now on, if it changes.
    pub fn observe(&mut self, sample: Sample, most: usize) -> Option<usize> {
        let rate = self.measure(sample)?;
        let Sample { now, streams, .. } = sample;
        if let Some(trial) = self.trial {
            let has_grown = streams > trial.streams;
            if !has_grown && now < trial.since + PAUSE {
                return None;
            }
            self.trial = None;
            let most_gain = streams as f64 / trial.streams as f64 - 1.0;
            if !has_grown || rate < trial.rate * (1.0 + most_gain / 4.0) {
                self.paused_until = now + PAUSE * (1 << self.failures.min(6));
                self.failures += 1;
                return has_grown.then_some(trial.streams);
            }
            self.failures = 0;
        }
        (streams < most && now >= self.paused_until).then(|| {
            self.trial = Some(Trial { streams, rate, since: now });
            most.min(2 * streams)
        })
    }

    /// Bytes a second, if this sample completes a measurement of the network.
    fn measure(&mut self, sample: Sample) -> Option<f64> {
        let last = std::mem::replace(&mut self.last, sample);
        let time = sample.now.saturating_sub(last.now);
        // A stream that resumes starts its totals again.
        if sample.streams != last.streams || sample.acknowledged < last.acknowledged {
            self.measurement = Measurement::default();
            return None;
        } else if !(last.is_backlogged && sample.is_backlogged) || time > LONGEST_INTERVAL {
            return None;
        }
        let sum = &mut self.measurement;
        sum.time += time;
        sum.bytes += sample.acknowledged - last.acknowledged;
        sum.held_by_receiver += sample.held_by_receiver.saturating_sub(last.held_by_receiver);
        if sum.time < SHORTEST.max(sample.round_trip * ROUND_TRIPS)
            || sum.bytes < BYTES * sample.streams as u64
        {
            return None;
        }
        let Measurement { time, bytes, held_by_receiver } = std::mem::take(sum);
        (2 * held_by_receiver < time * sample.streams as u32)
            .then(|| bytes as f64 / time.as_secs_f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The counts of streams during a minute's transfer, with the caps in bytes a microsecond.
    fn counts(flow_cap: u64, path_cap: u64, spoil: impl Fn(&mut Sample)) -> Vec<usize> {
        let mut growth = Growth::default();
        let mut sample = Sample { streams: 1, is_backlogged: true, ..Sample::default() };
        let step = |_| {
            sample.now += INTERVAL;
            let rate = path_cap.min(flow_cap * sample.streams as u64);
            sample.acknowledged += rate * INTERVAL.as_micros() as u64;
            spoil(&mut sample);
            sample.streams = growth.observe(sample, 8).unwrap_or(sample.streams);
            sample.streams
        };
        (0..30_000).map(step).collect()
    }

    #[test]
    fn capped_flows_get_all_the_streams_within_a_tenth_of_a_second() {
        assert!(counts(25, 10_000, |_| ())[50..].iter().all(|count| *count == 8));
    }

    #[test]
    fn streams_that_do_not_help_are_given_back_and_tried_ever_more_rarely() {
        for (path_cap, best) in [(25, 1), (100, 4)] {
            let counts = counts(25, path_cap, |_| ());
            let trials = counts.windows(2).filter(|pair| pair[0] == best && pair[1] > best).count();
            assert_eq!((counts.last(), trials), (Some(&best), 6));
            assert!(counts.iter().filter(|count| **count != best).count() < counts.len() / 100);
        }
    }

    #[test]
    fn a_slow_sender_or_receiver_gets_no_more_streams() {
        let slow_sender = counts(25, 10_000, |sample| sample.is_backlogged = false);
        let slow_receiver = counts(25, 10_000, |sample| sample.held_by_receiver = sample.now);
        assert!(slow_sender.iter().chain(&slow_receiver).all(|count| *count == 1));
    }
}
