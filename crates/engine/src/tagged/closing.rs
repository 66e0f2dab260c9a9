//! What a process waits for when it finalizes and no fence holds the ranks together.
//!
//! A send that was buffered or freed may still have to be fetched, or to get credit. That is worth
//! waiting for only while its target can post a receive. So ranks that are finalizing tell each
//! other, and two with sends that nobody wants do not wait for each other.

#![forbid(unsafe_code)]

use rustc_hash::FxHashSet;

use super::{Request, Tagged};
use crate::portals::{Process, Provider, Signal};

#[derive(Default)]
pub struct Closing {
    /// The peers that are finalizing, and those who know that this process is.
    heard: FxHashSet<Process>,
    told: FxHashSet<Process>,
}

impl<P: Provider, R: Request> Tagged<P, R> {
    /// Whether every send is over or unwanted. It is for a process that will post no more receives.
    pub fn may_close(&self) -> bool {
        let (targets, mut closing) = (self.awaited_by_sends(), self.closing.lock());
        let Closing { heard, told } = &mut *closing;
        let is_open = |peer: &Process| !self.provider.has_closed(*peer);
        let may_close = targets.iter().all(|peer| heard.contains(peer) || !is_open(peer));
        let all = targets.into_iter().chain(heard.iter().copied());
        let untold: Vec<_> = all.filter(|peer| told.insert(*peer) && is_open(peer)).collect();
        drop(closing);
        untold.into_iter().for_each(|peer| self.provider.signal(peer, Signal::Closing));
        may_close
    }

    pub(super) fn on_closing(&self, from: Process) {
        self.closing.lock().heard.insert(from);
    }
}
