//! Starts the protocols on each provider, and brings them its events.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ferrule_base::{Channel, Fault, PeerId, ReceiveBuffer, Token};
use ferrule_link::Link;
use ferrule_link::route::Route;

use super::{Builtin, Config, Request, Tagged, builtin};
use crate::worker::{Favourite, Receiver, Worker};

impl<L: Link, const FAULTY: bool, R: Request> Tagged<Builtin<L, FAULTY>, R> {
    /// Sends over `link`, and receives from every link of `worker`.
    pub fn on_links(
        worker: &Worker,
        link: Route<L>,
        config: &Config,
        settings: builtin::Settings,
    ) -> Arc<Self> {
        let provider = Builtin::new(worker, link, settings);
        let tagged = Arc::new(Self::new(provider, worker.runtime(), config));
        worker.register(Channel::Tagged, tagged.clone());
        tagged
    }
}

impl<L: Link, const FAULTY: bool, R: Request> Favourite for Tagged<Builtin<L, FAULTY>, R> {
    const CHANNEL: Channel = Channel::Tagged;
}

impl<L: Link, const FAULTY: bool, R: Request> Receiver for Tagged<Builtin<L, FAULTY>, R> {
    #[inline(always)]
    fn message(&self, from: PeerId, tag: u8, bytes: &mut [u8]) {
        self.provider.message(from, tag, bytes, self);
    }

    fn place(&self, from: PeerId, tag: u8, head: &[u8], len: usize) -> ReceiveBuffer {
        self.provider.place(from, tag, head, len, self)
    }

    fn done(&self, token: Token, outcome: Result<(), Fault>) {
        if !self.is_closed.load(Relaxed) {
            self.provider.done(token, outcome, self);
        }
    }

    fn close(&self) {
        self.is_closed.store(true, Relaxed);
        self.provider.unlink_all();
    }

    fn awaited_peers(&self) -> Vec<PeerId> {
        self.provider.awaited_peers(self.awaited_by_sends())
    }

    fn dump(&self) -> String {
        self.provider.dump()
            + &self.provider.list("unfinished sends", "to", self.unfinished_sends())
    }
}

#[cfg(feature = "system-portals")]
impl<R: Request> Tagged<super::System, R> {
    /// Opens the system's interface, which the caller polls. The error is for the user.
    pub fn on_system(
        worker: &Worker,
        config: &Config,
        settings: super::system::Settings,
    ) -> Result<Arc<Self>, String> {
        let provider = super::System::open(worker.runtime(), settings)?;
        Ok(Arc::new(Self::new(provider, worker.runtime(), config)))
    }

    /// Handles the events that are waiting, and returns how many.
    pub fn poll(&self) -> usize {
        // Backlogs stay in order only if one thread at a time takes events.
        static POLLER: ferrule_base::sync::Reentrant = ferrule_base::sync::Reentrant::free();
        POLLER.take(|| self.provider.poll(self)).unwrap_or(0)
    }

    /// Whether every put and get is over.
    pub fn is_idle(&self) -> bool {
        self.provider.is_idle()
    }
}
