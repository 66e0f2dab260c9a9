//! A link among any number of ranks in one process, for testing the layers above.
//!
//! It takes every liberty that a link has. Frames are late by seeded random times, so that those of
//! different peers mix. Others overtake background ones. Sends are declined now and then, bodies
//! are read only as they arrive, and the body of a bulk frame arrives some time after its head.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use ferrule_base::testing::Random;
use ferrule_base::{Label, Outgoing, PeerId, ReceiveBuffer, Shape, Sink, Token};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use zerocopy::IntoBytes;

use crate::Link;

/// The longest delay of a frame, in ticks.
const DELAY: usize = 100;

enum Event {
    /// A frame that `try_send` took.
    Copied(PeerId, Label, Vec<u8>),
    Queued(PeerId, Outgoing),
    Filled(ReceiveBuffer, Vec<u8>),
    Done(Token),
}

/// The frames on their way among all ranks. A peer's id is its rank.
pub struct Cables(Mutex<State>);

struct State {
    random: Random,
    now: usize,
    events: usize,
    /// By time and order of making, with the rank that each happens to.
    future: BTreeMap<(usize, usize), (PeerId, Event)>,
    /// What each rank's next poll reports.
    due: FxHashMap<PeerId, VecDeque<Event>>,
    /// When the last foreground frame from one rank to another arrives.
    last: FxHashMap<(PeerId, PeerId), usize>,
    frames: usize,
}

impl State {
    /// Returns when it happens, which is not before `earliest`.
    fn schedule(&mut self, rank: PeerId, earliest: usize, event: Event) -> usize {
        let time = earliest.max(self.now + self.random.below(DELAY));
        self.events += 1;
        self.future.insert((time, self.events), (rank, event));
        time
    }

    fn carry(&mut self, from: PeerId, to: PeerId, background: bool, event: Event) {
        self.frames += 1;
        let time = self.schedule(to, self.last.get(&(from, to)).copied().unwrap_or(0), event);
        if !background {
            self.last.insert((from, to), time);
        }
    }
}

impl Cables {
    pub fn new(seed: u64) -> Arc<Self> {
        let (future, due, last) = Default::default();
        let state = State { random: Random(seed), now: 0, events: 0, future, due, last, frames: 0 };
        Arc::new(Self(Mutex::new(state)))
    }

    pub fn link(self: &Arc<Self>, me: PeerId) -> Simulated {
        Simulated { cables: self.clone(), me }
    }

    /// Moves time on to the next event, and returns the rank whose poll now reports it.
    pub fn advance(&self) -> Option<PeerId> {
        let mut state = self.0.lock();
        let ((time, _), (rank, event)) = state.future.pop_first()?;
        state.now = time;
        state.due.entry(rank).or_default().push_back(event);
        Some(rank)
    }

    /// How many frames have been sent.
    pub fn frames(&self) -> usize {
        self.0.lock().frames
    }

    fn schedule(&self, rank: PeerId, event: Event) {
        self.0.lock().schedule(rank, 0, event);
    }
}

pub struct Simulated {
    cables: Arc<Cables>,
    me: PeerId,
}

impl Simulated {
    fn next_event(&self) -> Option<Event> {
        self.cables.0.lock().due.get_mut(&self.me)?.pop_front()
    }

    fn arrive(&self, sink: &impl Sink, from: PeerId, frame: Outgoing) {
        let body = frame.body.to_vec();
        if let Some(token) = frame.body.finish() {
            self.cables.schedule(from, Event::Done(token));
        }
        match frame.shape {
            Shape::Message => deliver(sink, from, frame.label, &[&frame.head[..], &body].concat()),
            Shape::Bulk => {
                let buffer = sink.place(from, frame.label, &frame.head, body.len());
                self.cables.schedule(self.me, Event::Filled(buffer, body));
            }
        }
    }
}

fn deliver(sink: &impl Sink, from: PeerId, label: Label, bytes: &[u8]) {
    let mut words = vec![0u64; bytes.len().div_ceil(8)];
    let aligned = &mut words.as_mut_bytes()[..bytes.len()];
    aligned.copy_from_slice(bytes);
    sink.message(from, label, aligned);
}

impl Link for Simulated {
    fn max_message(&self) -> usize {
        4096
    }

    fn reach(&self, _: PeerId) -> Result<String, String> {
        Ok("a simulated link".into())
    }

    fn try_send(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        let mut state = self.cables.0.lock();
        let takes = state.random.percent(80);
        if takes {
            state.carry(self.me, peer, false, Event::Copied(self.me, label, [head, body].concat()));
        }
        takes
    }

    fn send(&self, peer: PeerId, frame: Outgoing) {
        self.cables.0.lock().carry(self.me, peer, frame.background, Event::Queued(self.me, frame));
    }

    fn poll<S: Sink>(&self, sink: &S) -> usize {
        let mut events = 0;
        while let Some(event) = self.next_event() {
            events += 1;
            match event {
                Event::Copied(from, label, bytes) => deliver(sink, from, label, &bytes),
                Event::Queued(from, frame) => self.arrive(sink, from, frame),
                Event::Filled(mut buffer, body) => {
                    buffer.store(0, &body);
                    buffer.report(sink, Ok(()));
                }
                Event::Done(token) => sink.done(token, Ok(())),
            }
        }
        events
    }

    fn is_drained(&self) -> bool {
        self.cables.0.lock().future.is_empty()
    }

    fn dump(&self, _: Option<PeerId>) -> String {
        String::new()
    }
}
