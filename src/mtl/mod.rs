//! MPI's point-to-point protocols, on the Portals 4 operations of any provider.
//!
//! - A *short* message is one put, paid for with credit, since the receiver may have to keep it.
//! - A *long* one is a put of its start, which only a posted receive keeps. The receiver gets the
//!   rest, then signals. A short message for which there is no credit goes this way with no start.
//! - A *stream* is data with gaps: an envelope, then pieces that are messages of their own, so
//!   that the sender packs one while the receiver unpacks another.

pub mod component;
pub mod config;
mod credit;
pub mod frames;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod handles;
mod module;
mod peers;
mod receive;
mod request;
mod send;
mod shortcut;
#[cfg(feature = "system-portals")]
mod system;
mod wire;

use std::time::Duration;

use ferrule_base::stats::Stats;
use ferrule_base::sync::Lock;
use ferrule_base::{PeerId, Runtime};
use rustc_hash::FxHashSet;

use self::config::Config;
use self::credit::Budget;
use self::peers::{Comm, Peer, Peers};
use self::send::Sends;
use crate::ompi::RUNTIME;
use crate::ompi::mtl::CommFacts;
use crate::portals::recovery::{Action, Recovery};
use crate::portals::{Envelope, Events, Failure, Process, Provider, Put, Signal, Ticket};

/// Counts messages as frames, those that lacked credit as stalls, and gets as transfers.
pub static STATS: Stats = Stats::new("portals4");

/// Only those that the provider may refuse are kept.
type Puts = Lock<Recovery<Put>>;

struct Mtl<P: Provider> {
    provider: P,
    /// Messages shorter than this may go by [`Provider::put_now`].
    immediate_bound: usize,
    budget: Budget,
    short_limit: usize,
    /// How much of a long message its put carries.
    long_start: usize,
    max_msg_size: usize,
    get_timeout: Duration,
    peers: Lock<Peers>,
    /// The contexts in use that were made from extended ids.
    extended: Lock<FxHashSet<u32>>,
    sends: Lock<Sends<P>>,
    recovery: Option<Puts>,
}

impl<P: Provider> Mtl<P> {
    /// An MTL for a job of so many `ranks`.
    pub fn new(provider: P, config: &Config, ranks: usize) -> Self {
        let limits = provider.limits();
        let max_msg_size = config.max_msg_size.min(limits.max_msg_size);
        let short_limit = config.longest_short().min(max_msg_size);
        let start = if config.long_protocol == "eager" { usize::MAX } else { config.eager_limit };
        Self {
            provider,
            immediate_bound: if limits.may_refuse { 0 } else { short_limit + 1 },
            budget: Budget::new(config.short_recv_num * config.short_recv_size, ranks),
            short_limit,
            long_start: start.min(max_msg_size),
            max_msg_size,
            get_timeout: Duration::from_micros(config.get_retransmit_timeout),
            peers: Lock::default(),
            extended: Lock::default(),
            sends: Lock::default(),
            recovery: limits.may_refuse.then(Lock::default),
        }
    }

    #[inline(always)]
    pub fn provider(&self) -> &P {
        &self.provider
    }

    /// The settings in force and the interface's limits.
    pub fn describe(&self) -> String {
        let limits = self.provider.limits();
        format!(
            "in force: short_limit={} max_msg_size={} first_credit={}; interface limits: \
             max_msg_size={} max_entries={} max_unexpected_headers={}",
            self.short_limit,
            self.max_msg_size,
            self.budget.share,
            limits.max_msg_size,
            limits.max_entries,
            limits.max_unexpected_headers,
        )
    }

    /// Finds a peer's address. The error is a message for the user.
    pub fn resolve(&self, id: PeerId) -> Result<&Peer, String> {
        let (process, route) = self.provider.resolve(id)?;
        if RUNTIME.is_verbose() && !self.peers.lock().contains(process) {
            RUNTIME.trace(&format!("portals4 reaches {} by {route}", RUNTIME.describe(id)));
        }
        Ok(self.peer(process))
    }

    pub fn open_comm(&self, facts: &CommFacts) -> Comm {
        if facts.peers.max(facts.rank + 1) as usize > wire::MAX_RANKS {
            self.broken(&format!("a communicator can have at most {} ranks", wire::MAX_RANKS));
        }
        let [base, sub] = facts.extended_id;
        let context =
            if facts.shared_index { facts.index } else { wire::extended_context(base, sub) };
        if !facts.shared_index && !self.extended.lock().insert(context) {
            self.broken("two communicators made from groups got one context; free the older first");
        }
        Comm::new(context, facts.rank, facts.peers as usize)
    }

    pub fn close_comm(&self, comm: &Comm) {
        self.forget(comm);
        self.extended.lock().remove(&comm.context());
    }

    fn peer(&self, process: Process) -> &Peer {
        let peer = self.peers.lock().find_or_add(process, &self.budget);
        // SAFETY: the table keeps every peer in place for as long as the MTL lives.
        unsafe { peer.as_ref() }
    }

    fn act(&self) -> impl FnMut(Action<(usize, Put)>) {
        |action| match action {
            Action::Put((key, put)) => self.provider.put(&put, key),
            Action::Signal(to, signal) => self.provider.signal(to, signal),
            Action::Enable => self.provider.enable(),
        }
    }

    fn recovery(&self) -> &Puts {
        self.recovery.as_ref().unwrap_or_else(|| {
            self.broken("a peer recovers from a disabled portal; give all ranks the same settings")
        })
    }

    fn grant(&self, peer: &Peer, credit: usize) {
        if credit > 0 {
            self.provider.signal(peer.process, Signal::Credit(credit as u64));
        }
    }
}

impl<P: Provider> Events for Mtl<P> {
    #[inline(always)]
    fn matched(&self, user: usize, envelope: Envelope, ticket: &Ticket, delivered: usize) {
        self.on_match(user, envelope, ticket, delivered);
    }

    fn sent(&self, user: usize, outcome: Result<(), Failure>) {
        self.on_sent(user as u32, outcome);
    }

    fn replied(&self, user: usize, outcome: Result<(), Failure>) {
        self.on_reply(user, outcome);
    }

    fn signalled(&self, from: Process, signal: Signal) {
        match signal {
            Signal::Finished(key) => self.on_finished(from, key),
            Signal::Credit(amount) => self.peer(from).account.granted(amount as usize),
            Signal::Hungry => {
                let peer = self.peer(from);
                // Even nothing is an answer: a sender asks again only once it has one.
                self.provider.signal(from, Signal::Credit(self.budget.lend(&peer.account) as u64));
            }
            Signal::Pause => self.recovery().lock().paused(from, self.act()),
            Signal::Drained => self.recovery().lock().drained(from, self.act()),
        }
    }

    fn departed(&self, process: Process) {
        self.recovery().lock().drained(process, self.act());
    }

    fn disabled(&self, senders: Vec<Process>) {
        self.recovery().lock().disabled(senders, self.act());
    }

    #[cold]
    fn broken(&self, report: &str) -> ! {
        crate::ompi::fatal(&format!("portals4: {report}"))
    }
}
