//! What the flows of one port share.

use std::collections::VecDeque;

use ferrule_base::stats::Stats;
use ferrule_base::{Fault, PeerId, Token};

use super::pool::Pool;
use super::retransmit::LEAST_REORDERING;
use super::{Event, Micros, Settings, window};

pub struct Common {
    pub settings: Settings,
    pub stats: &'static Stats,
    pub pool: Pool,
    pub events: VecDeque<Event>,
    /// Peers that owe an answer, and for how long they have.
    pub silent: Vec<(PeerId, Micros)>,
    /// Peers that get short packets but not one of this length.
    pub blocked: Vec<(PeerId, usize)>,
    /// The window that is advertised to peers.
    pub advertised: u8,
    busy_senders: usize,
    /// By how many transmissions the fabric is taken to reorder packets.
    pub reordering: u64,
    /// The times of the last tick, and of the one before.
    pub now: Micros,
    pub before: Micros,
}

impl Common {
    pub fn new(settings: Settings, stats: &'static Stats) -> Self {
        let advertised = window::share(settings.receive_queue, 0);
        let (pool, events) = (Pool::default(), VecDeque::new());
        let (silent, blocked) = (Vec::new(), Vec::new());
        Self {
            settings,
            stats,
            pool,
            events,
            silent,
            blocked,
            advertised,
            busy_senders: 0,
            reordering: LEAST_REORDERING,
            now: 0,
            before: 0,
        }
    }

    pub fn count_busy_senders(&mut self, change: isize) {
        self.busy_senders = self.busy_senders.saturating_add_signed(change);
        self.advertised = window::share(self.settings.receive_queue, self.busy_senders);
    }

    /// Reports that the peer of an operation is gone.
    pub fn fail(&mut self, token: Option<Token>) {
        self.events.extend(token.map(|token| Event::Done(token, Err(Fault::PeerLost))));
    }
}
