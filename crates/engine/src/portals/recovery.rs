//! Recovery from a disabled receive portal, between the target and those that send to it.
//!
//! A disabled portal refuses puts, which must be repeated in order. The danger is that it is
//! enabled between two puts of one sender, and accepts the second after refusing the first. So:
//! - A sender has one put in flight at a time, until one is accepted. The target then knows it.
//! - A disabled target pauses all the senders it knows, and is enabled once each has reported
//!   that it has nothing in flight. They are back to one put at a time.
//!
//! Processes that do not send to the target take no part.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Process, Signal};

/// What the owner must do, in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action<T> {
    Put(T),
    Signal(Process, Signal),
    Enable,
}

/// Keeps puts `T`, each known by an id, until they are accepted.
pub struct Recovery<T> {
    targets: FxHashMap<Process, Target<T>>,
    /// The senders that this process has paused and still waits for.
    draining: FxHashSet<Process>,
}

struct Target<T> {
    /// Those that were issued, then those that wait.
    puts: VecDeque<(usize, T)>,
    issued: usize,
    /// Issued puts with no answer yet. The other issued ones were refused.
    in_flight: usize,
    /// The target knows this sender, so any number of puts may be in flight.
    known: bool,
    paused: bool,
}

impl<T> Default for Target<T> {
    fn default() -> Self {
        Self { puts: VecDeque::new(), issued: 0, in_flight: 0, known: false, paused: false }
    }
}

impl<T: Copy> Target<T> {
    fn advance(&mut self, process: Process, act: &mut impl FnMut(Action<(usize, T)>)) {
        if self.paused || self.issued > self.in_flight {
            if self.in_flight > 0 {
                return;
            }
            if self.paused {
                act(Action::Signal(process, Signal::Drained));
            }
            (self.issued, self.known, self.paused) = (0, false, false);
        }
        let window = if self.known { self.puts.len() } else { self.puts.len().min(1) };
        while self.issued < window {
            act(Action::Put(self.puts[self.issued]));
            self.issued += 1;
            self.in_flight += 1;
        }
    }
}

impl<T> Default for Recovery<T> {
    fn default() -> Self {
        Self { targets: FxHashMap::default(), draining: FxHashSet::default() }
    }
}

impl<T: Copy> Recovery<T> {
    pub fn put(&mut self, to: Process, id: usize, put: T, mut act: impl FnMut(Action<(usize, T)>)) {
        let target = self.targets.entry(to).or_default();
        target.puts.push_back((id, put));
        target.advance(to, &mut act);
    }

    /// A put was answered. Unless it was `refused`, it is forgotten.
    pub fn answered(
        &mut self,
        by: Process,
        id: usize,
        refused: bool,
        mut act: impl FnMut(Action<(usize, T)>),
    ) {
        let target = self.targets.get_mut(&by).expect("only puts are answered");
        target.in_flight -= 1;
        if !refused {
            let at = target.puts.iter().position(|put| put.0 == id).expect("the put is kept");
            target.puts.remove(at);
            target.issued -= 1;
            target.known = true;
        }
        target.advance(by, &mut act);
    }

    pub fn paused(&mut self, by: Process, mut act: impl FnMut(Action<(usize, T)>)) {
        let target = self.targets.entry(by).or_default();
        target.paused = true;
        target.advance(by, &mut act);
    }

    /// This process's portal is disabled.
    pub fn disabled(&mut self, senders: Vec<Process>, mut act: impl FnMut(Action<(usize, T)>)) {
        for sender in senders {
            if self.draining.insert(sender) {
                act(Action::Signal(sender, Signal::Pause));
            }
        }
        if self.draining.is_empty() {
            act(Action::Enable);
        }
    }

    /// `sender` has nothing in flight, or has left.
    pub fn drained(&mut self, sender: Process, mut act: impl FnMut(Action<(usize, T)>)) {
        if self.draining.remove(&sender) && self.draining.is_empty() {
            act(Action::Enable);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SENDERS: usize = 3;
    const PUTS: usize = 40;
    const TARGET: Process = Process(99);

    /// Senders and one target. Puts keep their order; answers and signals do not.
    #[derive(Default)]
    struct Network {
        senders: [Recovery<()>; SENDERS],
        target: Recovery<()>,
        started: [usize; SENDERS],
        puts: [VecDeque<usize>; SENDERS],
        answers: Vec<(usize, usize, bool)>,
        signals: Vec<(usize, Signal)>,
        disabled: bool,
        known: FxHashSet<Process>,
        accepted: [usize; SENDERS],
    }

    impl Network {
        fn step(&mut self, kind: u8, pick: usize) {
            let mut sender = pick % SENDERS;
            let mut actions = Vec::new();
            let act = |action| actions.push(action);
            match kind {
                0 if self.started[sender] < PUTS => {
                    self.senders[sender].put(TARGET, self.started[sender], (), act);
                    self.started[sender] += 1;
                }
                1 => {
                    let Some(id) = self.puts[sender].pop_front() else { return };
                    self.answers.push((sender, id, self.disabled));
                    if !self.disabled {
                        assert_eq!(id, self.accepted[sender], "a put was accepted out of turn");
                        self.accepted[sender] += 1;
                        self.known.insert(Process(sender as u64));
                    }
                }
                2 if !self.answers.is_empty() => {
                    let (id, refused);
                    (sender, id, refused) = self.answers.swap_remove(pick % self.answers.len());
                    self.senders[sender].answered(TARGET, id, refused, act);
                }
                3 if !self.signals.is_empty() => {
                    let signal;
                    (sender, signal) = self.signals.swap_remove(pick % self.signals.len());
                    match signal {
                        Signal::Pause => self.senders[sender].paused(TARGET, act),
                        _ => self.target.drained(Process(sender as u64), act),
                    }
                }
                4 if !self.disabled && pick.is_multiple_of(4) => {
                    self.disabled = true;
                    self.target.disabled(self.known.drain().collect(), act);
                }
                _ => {}
            }
            for action in actions {
                match action {
                    Action::Put((id, ())) => self.puts[sender].push_back(id),
                    Action::Signal(TARGET, signal) => self.signals.push((sender, signal)),
                    Action::Signal(to, signal) => self.signals.push((to.0 as usize, signal)),
                    Action::Enable => self.disabled = false,
                }
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 200,
            rng_seed: RngSeed::Fixed(4),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn every_put_is_accepted_once_and_in_order(
            steps in prop::collection::vec((0..5u8, 0..600usize), 0..1500),
        ) {
            let mut network = Network::default();
            for (kind, pick) in steps {
                network.step(kind, pick);
            }
            for pick in 0..4 * PUTS * SENDERS {
                (0..4).for_each(|kind| network.step(kind, pick));
            }
            prop_assert_eq!(network.accepted, [PUTS; SENDERS]);
        }
    }
}
