//! The peers that were lost when they were free to leave. The job ends only if it needs one.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ferrule_base::{PeerId, Runtime};
use parking_lot::Mutex;

/// How often an idle rank asks its front ends whom they wait for.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

pub struct Departures {
    runtime: &'static dyn Runtime,
    any: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The message that ends the job if it turns out to need that peer.
    messages: BTreeMap<PeerId, String>,
    latest: Option<PeerId>,
    reviewed: Option<Instant>,
}

impl Departures {
    pub(super) fn new(runtime: &'static dyn Runtime) -> Self {
        Self { runtime, any: false.into(), state: Mutex::default() }
    }

    #[inline(always)]
    pub fn any(&self) -> bool {
        self.any.load(Relaxed)
    }

    pub(super) fn add(&self, peer: PeerId, message: String) {
        let mut state = self.state.lock();
        state.messages.entry(peer).or_insert(message);
        (state.latest, state.reviewed) = (Some(peer), None);
        self.any.store(true, Relaxed);
    }

    /// Ends the job if `peer` has left.
    #[inline(always)]
    pub fn require(&self, peer: PeerId) {
        if self.any() {
            self.end_if_gone(peer);
        }
    }

    #[cold]
    fn end_if_gone(&self, peer: PeerId) {
        let message = self.state.lock().messages.get(&peer).cloned();
        if let Some(message) = message {
            self.runtime.fatal(&message);
        }
    }

    /// An operation failed for want of its peer, which a token does not name. Ends the job if any
    /// has left.
    #[cold]
    pub(super) fn end_if_any(&self) {
        let state = self.state.lock();
        let Some(latest) = state.latest else { return };
        let mut message = state.messages[&latest].clone();
        if let others @ 1.. = state.messages.len() - 1 {
            message += &format!("; it still needs that one, or one of {others} that left earlier");
        }
        drop(state);
        self.runtime.fatal(&message);
    }

    pub(super) fn is_review_due(&self) -> bool {
        let reviewed = &mut self.state.lock().reviewed;
        let due = reviewed.is_none_or(|at| at.elapsed() >= REVIEW_INTERVAL);
        if due {
            *reviewed = Some(Instant::now());
        }
        due
    }
}
