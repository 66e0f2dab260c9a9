//! Decides which calls between two processes become their one connection for each lane.
//!
//! When both call at once, the call of the lower name wins. A call that goes unanswered is placed
//! again without end, since its peer may be stopped; only repeated evidence ends it. A caller
//! gives up each call before placing the next, so a later call replaces an earlier answer.

use std::collections::BTreeMap;
use std::time::Duration;

use ferrule_base::ProcName;

/// Failures with evidence, in a row, that end the calls on a line.
const STRIKES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// A place for one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Line {
    pub peer: ProcName,
    pub lane: u8,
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
}

#[derive(Clone, Copy, Debug)]
enum Settled {
    Called,
    Answered { theirs: Serial, ours: Serial },
}

/// What to do on a line now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    Place(Serial),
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

pub struct Switchboard {
    me: ProcName,
    last_serial: Serial,
    calling: BTreeMap<Line, Calling>,
    /// A process's line to itself is here as the answering end.
    settled: BTreeMap<Line, Settled>,
}

impl Switchboard {
    pub fn new(me: ProcName) -> Self {
        Self { me, last_serial: 0, calling: BTreeMap::new(), settled: BTreeMap::new() }
    }

    /// Starts calling, unless the line is taken care of. Returns whether it is being called.
    pub fn want(&mut self, line: Line, now: Duration) -> bool {
        let fresh = Calling { call: None, since: now, next: now, pause: FIRST_PAUSE, strikes: 0 };
        let open = !self.settled.contains_key(&line);
        if open {
            self.calling.entry(line).or_insert(fresh);
        }
        open
    }

    /// When [`due`](Self::due) next has something.
    pub fn deadline(&self) -> Option<Duration> {
        self.calling.values().map(|calling| calling.next).min()
    }

    /// Each line that needs something, with how long it has waited.
    pub fn due(&mut self, now: Duration) -> Vec<(Line, Due, Duration)> {
        let mut due = Vec::new();
        for (line, calling) in self.calling.iter_mut().filter(|(_, it)| it.next <= now) {
            calling.next = now + calling.pause;
            calling.pause = LONGEST_PAUSE.min(calling.pause * 2);
            let what = calling.call.map(Due::Repeat).unwrap_or_else(|| {
                self.last_serial += 1;
                Due::Place(*calling.call.insert(self.last_serial))
            });
            due.push((*line, what, now - calling.since));
        }
        due
    }

    pub fn incoming(&mut self, line: Line, theirs: Serial) -> Verdict {
        let displaced = match self.settled.get(&line) {
            Some(&Settled::Answered { theirs: known, ours }) if known == theirs => {
                return Verdict::Again(ours);
            }
            Some(&Settled::Answered { theirs: known, ours }) if known < theirs => Some(ours),
            Some(_) => return Verdict::Refuse,
            None if line.peer == self.me => None,
            None if self.me < line.peer && self.calling.contains_key(&line) => {
                return Verdict::Refuse;
            }
            None => self.calling.remove(&line).and_then(|calling| calling.call),
        };
        self.last_serial += 1;
        self.settled.insert(line, Settled::Answered { theirs, ours: self.last_serial });
        Verdict::Answer { serial: self.last_serial, displaced }
    }

    /// The call under way on `line` was answered.
    pub fn connected(&mut self, line: Line) {
        self.calling.remove(&line);
        self.settled.entry(line).or_insert(Settled::Called);
    }

    /// The call under way on `line` failed, with or without `evidence` that the peer is out of
    /// reach. Returns whether there will be another.
    pub fn failed(&mut self, line: Line, evidence: bool) -> bool {
        let Some(calling) = self.calling.get_mut(&line) else { return false };
        calling.call = None;
        calling.strikes = if evidence { calling.strikes + 1 } else { 0 };
        calling.strikes < STRIKES
    }

    pub fn give_up(&mut self, line: Line) {
        self.calling.remove(&line);
    }

    /// The connection of an answer is gone, so that the line may be called again.
    pub fn answer_ended(&mut self, line: Line, serial: Serial) {
        if matches!(self.settled.get(&line), Some(Settled::Answered { ours, .. }) if *ours == serial)
        {
            self.settled.remove(&line);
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
        board: Switchboard,
        line: Line,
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
                board: Switchboard::new(name(rank)),
                line: Line { peer: name(size - 1 - rank), lane: 0 },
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
                for (line, Due::Place(call) | Due::Repeat(call), _) in process.board.due(self.now) {
                    process.call = Some(call);
                    self.network.push((line.peer.rank as usize, Packet::Request(call)));
                }
            }
        }

        fn deliver(&mut self, (to, packet): (usize, Packet)) {
            let it = &mut self.processes[to];
            match packet {
                Packet::Request(call) => {
                    let answer = match it.board.incoming(it.line, call) {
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
                    self.network.push((it.line.peer.rank as usize, Packet::Reply { call, answer }));
                }
                Packet::Reply { call, answer } if it.call == Some(call) => {
                    it.call = None;
                    it.board.connected(it.line);
                    assert!(it.connected.replace((call, answer)).is_none());
                }
                Packet::Reply { .. } => {}
            }
        }

        fn act(&mut self, choice: u8, pick: usize) {
            let (size, waiting) = (self.processes.len(), self.network.len());
            let it = &mut self.processes[pick % size];
            match choice {
                0 => _ = it.board.want(it.line, self.now),
                1 => self.tick(),
                2 if it.call.take().is_some() => assert!(it.board.failed(it.line, false)),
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
            prop_assert_eq!(all[callers[0].line.peer.rank as usize].answer, answer);
            prop_assert_eq!(all.iter().filter(|it| it.answer.is_some()).count(), 1);
            prop_assert!(all.iter().all(|it| it.board.deadline().is_none()));
        }
    }

    #[test]
    fn only_repeated_evidence_ends_the_calls() {
        let mut board = Switchboard::new(ProcName { job: 1, rank: 0 });
        let line = Line { peer: ProcName { job: 1, rank: 1 }, lane: 0 };
        board.want(line, Duration::ZERO);
        assert!((0..1000).all(|_| board.failed(line, false)));
        assert!((1..STRIKES).all(|_| board.failed(line, true)));
        assert!(!board.failed(line, true));
    }
}
