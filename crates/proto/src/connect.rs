//! Decides which calls between two processes become their one connection for each priority.
//!
//! When both call at once, the call of the lower name wins. A call that goes unanswered is placed
//! again without end, since its peer may be stopped; only repeated evidence ends it. A caller
//! gives up each call before placing the next, so a later call replaces an earlier answer.

use std::collections::BTreeMap;
use std::time::Duration;

use ferrule_base::ProcName;

/// Failures with evidence, in a row, that end the calls on a route.
const STRIKES: u32 = 5;
/// How long a path may stay broken. An established connection outlasts about 7 s.
const LONGEST_OUTAGE: Duration = Duration::from_secs(20);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// Names one connection, whether or not it exists yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RouteId {
    pub peer: ProcName,
    pub priority: u8,
}

/// Numbers a process's calls and answers. It only grows.
pub type Serial = u32;

#[derive(Debug)]
struct Calling {
    /// The call that is under way, if any.
    call: Option<Serial>,
    since: Duration,
    next: Duration,
    pause: Duration,
    strikes: u32,
    /// When the first of the strikes came.
    struck: Duration,
}

/// Why a call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// Nothing that speaks against the peer.
    None,
    /// The peer's host answered that nobody listens.
    Refused,
    /// There is no path now, which may pass.
    Unreachable,
}

#[derive(Clone, Copy, Debug)]
enum Settled {
    Called,
    Answered { theirs: Serial, ours: Serial },
}

/// What to do on a route now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    Start(Serial),
    /// Repeat the request, unless the network does that by itself.
    Repeat(Serial),
}

/// What to do with an incoming call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Drop the call or answer `displaced`, and answer as `serial`.
    Answer {
        serial: Serial,
        displaced: Option<Serial>,
    },
    /// It has this answer already, which may have been lost.
    Again(Serial),
    Refuse,
}

pub struct ConnectionManager {
    me: ProcName,
    last_serial: Serial,
    calling: BTreeMap<RouteId, Calling>,
    /// A process's route to itself is here as the answering end.
    settled: BTreeMap<RouteId, Settled>,
}

impl ConnectionManager {
    pub fn new(me: ProcName) -> Self {
        Self { me, last_serial: 0, calling: BTreeMap::new(), settled: BTreeMap::new() }
    }

    /// Starts calling, unless the route is taken care of. Returns whether it is being called.
    pub fn want(&mut self, route: RouteId, now: Duration) -> bool {
        let fresh = Calling {
            call: None,
            since: now,
            next: now,
            pause: FIRST_PAUSE,
            strikes: 0,
            struck: now,
        };
        let open = !self.settled.contains_key(&route);
        if open {
            self.calling.entry(route).or_insert(fresh);
        }
        open
    }

    /// When [`due`](Self::due) next has something.
    pub fn deadline(&self) -> Option<Duration> {
        self.calling.values().map(|calling| calling.next).min()
    }

    /// Each route that needs something, with how long it has waited.
    pub fn due(&mut self, now: Duration) -> Vec<(RouteId, Due, Duration)> {
        let mut due = Vec::new();
        for (route, calling) in self.calling.iter_mut().filter(|(_, it)| it.next <= now) {
            calling.next = now + calling.pause;
            calling.pause = LONGEST_PAUSE.min(calling.pause * 2);
            let what = calling.call.map(Due::Repeat).unwrap_or_else(|| {
                self.last_serial += 1;
                Due::Start(*calling.call.insert(self.last_serial))
            });
            due.push((*route, what, now - calling.since));
        }
        due
    }

    pub fn incoming(&mut self, route: RouteId, theirs: Serial) -> Verdict {
        let displaced = match self.settled.get(&route) {
            Some(&Settled::Answered { theirs: known, ours }) if known == theirs => {
                return Verdict::Again(ours);
            }
            Some(&Settled::Answered { theirs: known, ours }) if known < theirs => Some(ours),
            Some(_) => return Verdict::Refuse,
            None if route.peer == self.me => None,
            None if self.me < route.peer && self.calling.contains_key(&route) => {
                return Verdict::Refuse;
            }
            None => self.calling.remove(&route).and_then(|calling| calling.call),
        };
        self.last_serial += 1;
        self.settled.insert(route, Settled::Answered { theirs, ours: self.last_serial });
        Verdict::Answer { serial: self.last_serial, displaced }
    }

    /// The call under way on `route` was answered.
    pub fn connected(&mut self, route: RouteId) {
        self.calling.remove(&route);
        self.settled.entry(route).or_insert(Settled::Called);
    }

    /// The call under way on `route` failed. Returns whether there will be another.
    pub fn failed(&mut self, route: RouteId, evidence: Evidence, now: Duration) -> bool {
        let Some(calling) = self.calling.get_mut(&route) else { return false };
        calling.call = None;
        if calling.strikes == 0 {
            calling.struck = now;
        }
        calling.strikes = if evidence == Evidence::None { 0 } else { calling.strikes + 1 };
        calling.strikes < STRIKES
            || evidence == Evidence::Unreachable && now - calling.struck < LONGEST_OUTAGE
    }

    pub fn give_up(&mut self, route: RouteId) {
        self.calling.remove(&route);
    }

    /// The connection of an answer is gone, so that the route may be called again.
    pub fn answer_ended(&mut self, route: RouteId, serial: Serial) {
        if matches!(self.settled.get(&route), Some(Settled::Answered { ours, .. }) if *ours == serial)
        {
            self.settled.remove(&route);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[derive(Clone, Copy)]
    enum Packet {
        Request(Serial),
        Reply { call: Serial, answer: Serial },
    }

    struct Process {
        manager: ConnectionManager,
        route: RouteId,
        call: Option<Serial>,
        answer: Option<Serial>,
        /// The call that was answered, and the peer's answer.
        connected: Option<(Serial, Serial)>,
    }

    /// One or two processes on a network that loses, repeats and reorders.
    struct World {
        processes: Vec<Process>,
        network: Vec<(usize, Packet)>,
        now: Duration,
    }

    impl World {
        fn new(size: usize) -> Self {
            let name = |rank: usize| ProcName { job: 1, rank: rank as u32 };
            let process = |rank| Process {
                manager: ConnectionManager::new(name(rank)),
                route: RouteId { peer: name(size - 1 - rank), priority: 0 },
                call: None,
                answer: None,
                connected: None,
            };
            Self {
                processes: (0..size).map(process).collect(),
                network: vec![],
                now: Duration::ZERO,
            }
        }

        fn tick(&mut self) {
            self.now += LONGEST_PAUSE;
            for process in &mut self.processes {
                for (route, Due::Start(call) | Due::Repeat(call), _) in
                    process.manager.due(self.now)
                {
                    process.call = Some(call);
                    self.network.push((route.peer.rank as usize, Packet::Request(call)));
                }
            }
        }

        fn deliver(&mut self, (to, packet): (usize, Packet)) {
            let it = &mut self.processes[to];
            match packet {
                Packet::Request(call) => {
                    let answer = match it.manager.incoming(it.route, call) {
                        Verdict::Refuse => return,
                        Verdict::Again(answer) => answer,
                        Verdict::Answer { serial, displaced } => {
                            it.call.take_if(|call| Some(*call) == displaced);
                            assert!(
                                it.answer.replace(serial).is_none_or(|old| Some(old) == displaced)
                            );
                            serial
                        }
                    };
                    self.network
                        .push((it.route.peer.rank as usize, Packet::Reply { call, answer }));
                }
                Packet::Reply { call, answer } if it.call == Some(call) => {
                    it.call = None;
                    it.manager.connected(it.route);
                    assert!(it.connected.replace((call, answer)).is_none());
                }
                Packet::Reply { .. } => {}
            }
        }

        fn act(&mut self, choice: u8, pick: usize) {
            let (size, waiting) = (self.processes.len(), self.network.len());
            let it = &mut self.processes[pick % size];
            match choice {
                0 => _ = it.manager.want(it.route, self.now),
                1 => self.tick(),
                2 if it.call.take().is_some() => {
                    assert!(it.manager.failed(it.route, Evidence::None, self.now))
                }
                _ if waiting == 0 => {}
                3 => _ = self.network.swap_remove(pick % waiting),
                4 => self.deliver(self.network[pick % waiting]),
                _ => {
                    let packet = self.network.swap_remove(pick % waiting);
                    self.deliver(packet);
                }
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            cases: 2000,
            ..ProptestConfig::default()
        })]

        #[test]
        fn exactly_one_connection_results_and_both_ends_agree_on_it(
            size in 1..=2usize,
            first in 0..2usize,
            schedule in prop::collection::vec((0..7u8, 0..64usize), 0..60),
        ) {
            let mut world = World::new(size);
            world.act(0, first);
            schedule.into_iter().for_each(|(choice, pick)| world.act(choice, pick));
            for _ in 0..3 {
                world.tick();
                while let Some(packet) = world.network.pop() {
                    world.deliver(packet);
                }
            }
            let all = &world.processes;
            let callers: Vec<_> = all.iter().filter(|it| it.connected.is_some()).collect();
            prop_assert_eq!(callers.len(), 1);
            let answer = callers[0].connected.map(|(_, answer)| answer);
            prop_assert_eq!(all[callers[0].route.peer.rank as usize].answer, answer);
            prop_assert_eq!(all.iter().filter(|it| it.answer.is_some()).count(), 1);
            prop_assert!(all.iter().all(|it| it.manager.deadline().is_none()));
        }
    }

    #[test]
    fn only_repeated_evidence_ends_the_calls() {
        let mut manager = ConnectionManager::new(ProcName { job: 1, rank: 0 });
        let route = RouteId { peer: ProcName { job: 1, rank: 1 }, priority: 0 };
        manager.want(route, Duration::ZERO);
        let mut goes_on = |evidence, at| manager.failed(route, evidence, Duration::from_secs(at));
        assert!((0..1000).all(|at| goes_on(Evidence::None, at)));
        assert!((1..STRIKES).all(|_| goes_on(Evidence::Refused, 1000)));
        assert!(!goes_on(Evidence::Refused, 1000));

        assert!(goes_on(Evidence::None, 2000));
        let end = 2000 + LONGEST_OUTAGE.as_secs();
        assert!((2000..end).all(|at| goes_on(Evidence::Unreachable, at)));
        assert!(!goes_on(Evidence::Unreachable, end));
    }
}
