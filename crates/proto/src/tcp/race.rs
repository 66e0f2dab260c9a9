//! When to dial each path to one peer, and when to give up.
//!
//! Paths start one after another, a moment apart, and each is retried on its own. The first to
//! be proven carries traffic at once. Those that could still improve on it go on; the rest stop.

use std::net::IpAddr;
use std::time::Duration;

use super::paths::{Path, Plan};
use super::streams::Grade;

/// The wait before the next path starts, unless that would leave the last one later than
/// [`ALL_STARTED`].
const STAGGER: Duration = Duration::from_millis(100);
const ALL_STARTED: Duration = Duration::from_millis(400);
/// The wait after a first failure. It doubles with each further one, up to sixteen times this.
const BACKOFF: Duration = Duration::from_millis(100);

/// What a failed attempt says about the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setback {
    /// This side was too slow; the path is not to blame.
    Excused,
    /// There is no route just now. Such failures count as one attempt, until its time is up.
    Outage,
    Passing,
    Final,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Due(Duration),
    Running,
    Over,
}

struct Track {
    path: Path,
    state: State,
    failures: u32,
    /// When the present attempt first found no route.
    outage: Option<Duration>,
    error: String,
    /// The error is an answer, and not the lack of one.
    is_refused: bool,
}

impl Track {
    fn is_untried(&self) -> bool {
        self.error.is_empty() && matches!(self.state, State::Due(_))
    }
}

/// Times are counted from any fixed moment. A track is an index into the plan's paths.
pub struct Race {
    tracks: Vec<Track>,
    skipped: Vec<String>,
    attempts: u32,
    outage_limit: Duration,
}

impl Race {
    /// Each path is given up after `attempts` failures, of which one for want of a route takes
    /// `outage_limit`.
    pub fn new(plan: &Plan, attempts: u32, outage_limit: Duration, now: Duration) -> Self {
        let stagger = STAGGER.min(ALL_STARTED / plan.paths.len().max(1) as u32);
        let tracks = (0..).zip(&plan.paths).map(|(place, &path)| Track {
            path,
            state: State::Due(now + stagger * place),
            failures: 0,
            outage: None,
            error: String::new(),
            is_refused: false,
        });
        let skipped = plan.skipped.iter().map(|(ip, reason)| format!("{ip}: not tried, {reason}"));
        Self { tracks: tracks.collect(), skipped: skipped.collect(), attempts, outage_limit }
    }

    /// A track to dial now. Its outcome goes to [`failed`](Self::failed) or [`stop`](Self::stop).
    pub fn start_next(&mut self, now: Duration) -> Option<(usize, Path)> {
        let is_due = |track: &Track| matches!(track.state, State::Due(at) if at <= now);
        let index = self.tracks.iter().position(is_due)?;
        self.tracks[index].state = State::Running;
        Some((index, self.tracks[index].path))
    }

    /// When [`start_next`](Self::start_next) will have another.
    pub fn deadline(&self) -> Option<Duration> {
        let due = |track: &Track| if let State::Due(at) = track.state { Some(at) } else { None };
        self.tracks.iter().filter_map(due).min()
    }

    pub fn failed(&mut self, index: usize, setback: Setback, error: String, now: Duration) {
        let track = &mut self.tracks[index];
        if track.state == State::Over {
            return;
        }
        let counts = match setback {
            Setback::Excused => false,
            Setback::Outage => now >= *track.outage.get_or_insert(now) + self.outage_limit,
            Setback::Passing | Setback::Final => true,
        };
        if counts {
            (track.failures, track.outage) = (track.failures + 1, None);
        }
        (track.error, track.is_refused) = (error, setback != Setback::Outage);
        track.state = if setback == Setback::Final || counts && track.failures >= self.attempts {
            State::Over
        } else {
            State::Due(now + BACKOFF * (1 << track.failures.clamp(1, 5)) / 2)
        };
        if let Some(next) = self.tracks.iter_mut().find(|track| track.is_untried()) {
            next.state = State::Due(now);
        }
    }

    pub fn stop(&mut self, index: usize) {
        self.tracks[index].state = State::Over;
    }

    /// Stops every track that can neither beat the `kept` streams nor join them, up to `most` in
    /// all, and lets the others start at once. `upward` says that this side has the lower name.
    pub fn prune(&mut self, kept: &[Grade], most: usize, upward: bool) {
        let Some(best) = kept.first() else { return };
        for track in &mut self.tracks {
            let hope = track.path.grade(upward, 0);
            if hope.speed <= best.speed && !hope.adds_to(kept, most) {
                track.state = State::Over;
            } else if track.is_untried() {
                track.state = State::Due(Duration::ZERO);
            }
        }
    }

    pub fn is_running(&self, index: usize) -> bool {
        self.tracks[index].state == State::Running
    }

    pub fn is_over(&self) -> bool {
        self.tracks.iter().all(|track| track.state == State::Over)
    }

    /// Why the path to `address`, or any path, was given up, if not for want of an answer.
    pub fn refusal(&self, address: Option<IpAddr>) -> Option<&str> {
        let mut refused = self.tracks.iter().filter(|it| it.state == State::Over && it.is_refused);
        refused.find(|it| address.is_none_or(|ip| ip == it.path.to.ip())).map(|it| &*it.error)
    }

    /// Every address with what went wrong there.
    pub fn errors(&self) -> Vec<String> {
        let tried = self.tracks.iter().map(|Track { path, failures, error, .. }| match failures {
            0 | 1 => format!("{}: {error}", path.to),
            _ => format!("{}: {error} ({failures} attempts)", path.to),
        });
        tried.chain(self.skipped.iter().cloned()).collect()
    }
}

impl Path {
    /// The grade of a stream on this path. An unknown interface counts as one of its own.
    pub fn grade(&self, upward: bool, serial: u32) -> Grade {
        let interfaces = [self.from_interface.unwrap_or(u32::MAX), self.to_interface];
        Grade { speed: self.speed, upward, serial, interfaces, is_extra: false }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Duration = Duration::ZERO;
    const OUTAGE: Duration = Duration::from_secs(10);

    fn race(speeds: &[u32], attempts: u32) -> Race {
        let paths = (0..).zip(speeds).map(|(n, &speed)| Path {
            to: ([10, n, 0, 2], 7).into(),
            speed,
            from_interface: Some(n.into()),
            to_interface: n.into(),
        });
        Race::new(&Plan { paths: paths.collect(), skipped: Vec::new() }, attempts, OUTAGE, START)
    }

    /// Starts every track at its time, and returns the last of those times.
    fn start_all(race: &mut Race) -> Duration {
        let mut last = START;
        while let Some(now) = race.deadline() {
            assert!(race.start_next(now).is_some());
            last = now;
        }
        last
    }

    #[test]
    fn any_number_of_silent_paths_delays_the_last_by_under_half_a_second() {
        for count in 2..50 {
            let last = start_all(&mut race(&vec![10; count], 1));
            assert!(last > START && last < Duration::from_millis(500));
        }
    }

    #[test]
    fn a_failure_starts_the_next_path_at_once() {
        let mut race = race(&[10, 10], 3);
        assert_eq!(race.start_next(START).unwrap().0, 0);
        assert_eq!(race.start_next(START), None);
        race.failed(0, Setback::Passing, "refused".into(), START);
        assert_eq!(race.start_next(START).unwrap().0, 1);
    }

    #[test]
    fn attempts_are_counted_unless_excused() {
        let mut race = race(&[10], 2);
        for setback in [Setback::Excused, Setback::Passing, Setback::Excused, Setback::Passing] {
            assert!(!race.is_over());
            let now = start_all(&mut race);
            race.failed(0, setback, "refused".into(), now);
        }
        assert!(race.is_over());
        assert_eq!(race.errors(), ["10.0.0.2:7: refused (2 attempts)"]);
    }

    #[test]
    fn a_path_without_a_route_is_tried_for_the_whole_time_of_its_attempts() {
        let (mut race, mut now) = (race(&[10], 3), START);
        while !race.is_over() {
            now = start_all(&mut race);
            race.failed(0, Setback::Outage, "no route".into(), now);
        }
        assert!((3 * OUTAGE..3 * OUTAGE + Duration::from_secs(2)).contains(&now), "{now:?}");
    }

    #[test]
    fn a_stream_stops_all_but_faster_paths_and_those_to_be_bonded() {
        for (most, running) in [(1, [true, false, false, false]), (2, [true, false, true, false])] {
            let mut race = race(&[100, 10, 10, 1], 1);
            start_all(&mut race);
            race.prune(&[race.tracks[1].path.grade(true, 0)], most, true);
            assert_eq!([0, 1, 2, 3].map(|track| race.is_running(track)), running);
        }
    }
}
