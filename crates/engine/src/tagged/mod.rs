//! MPI's point-to-point protocols, on the Portals 4 operations of any provider.
//!
//! - A *short* message is one put, paid for with credit, since the receiver may have to keep it.
//!   One that lacks credit waits in a [`backlog`].
//! - A *long* one is a put of its start, which only a posted receive keeps. The receiver gets the
//!   rest, then signals.
//! - A *stream* is data with gaps: an envelope, then fragments that are messages of their own, so
//!   that the sender packs one while the receiver unpacks another.

mod backlog;
mod closing;
mod config;
mod credit;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod peers;
mod providers;
mod receive;
mod request;
mod send;
#[cfg(any(test, fuzzing))]
mod testing;
#[cfg(test)]
mod tests;
mod wire;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ferrule_base::stats::Stats;
use ferrule_base::sync::Lock;
use ferrule_base::{PeerId, Runtime};
use rustc_hash::{FxHashMap, FxHashSet};

use self::backlog::Backlogs;
use self::closing::Closing;
pub use self::config::Config;
use self::credit::Budget;
use self::peers::Peers;
pub use self::peers::{Comm, Context, Peer};
pub use self::request::{Data, Request, Slot, Status, Walk};
use self::send::Sends;
pub use self::wire::MAX_INDEX;
pub use crate::portals::builtin::{self, Builtin};
use crate::portals::recovery::{Action, Recovery};
#[cfg(feature = "system-portals")]
pub use crate::portals::system::{self, System};
use crate::portals::{Envelope, Events, Process, Put, Rendezvous, Signal};
pub use crate::portals::{Failure, LONGEST_KEPT, Provider, Selector};

/// Counts messages as frames, those that lacked credit as stalls, and gets as transfers.
pub static STATS: Stats = Stats::new("pml");

/// Only those that the provider may refuse are kept.
type Puts = Lock<Recovery<Put>>;

/// The protocols on provider `P`, for a front end whose requests are `R`.
pub struct Tagged<P: Provider, R: Request> {
    provider: P,
    runtime: &'static dyn Runtime,
    /// Messages shorter than this may go by [`Provider::put_now`].
    immediate_bound: usize,
    budget: Budget,
    short_limit: usize,
    /// How much of a long message its put carries.
    long_start: usize,
    max_msg_size: usize,
    get_timeout: Duration,
    peers: Arc<Lock<Peers>>,
    /// The contexts in use that were made from extended ids.
    extended: Lock<FxHashSet<u32>>,
    /// The front end is gone, and with it every request.
    is_closed: AtomicBool,
    sends: Lock<Sends<P, R>>,
    backlogs: Lock<Backlogs<R>>,
    /// The bytes still to come of each stream that is being thrown away, by its sender and key.
    discarded: Lock<FxHashMap<(Process, u32), usize>>,
    closing: Lock<Closing>,
    recovery: Puts,
}

impl<P: Provider, R: Request> Tagged<P, R> {
    fn new(provider: P, runtime: &'static dyn Runtime, config: &Config) -> Self {
        let ranks = runtime.job_size();
        let limits = provider.limits();
        let max_msg_size = config.max_msg_size.min(limits.max_msg_size);
        let short_limit = config.longest_short().min(max_msg_size);
        let start = if config.long_protocol == "eager" { usize::MAX } else { config.eager_limit };
        Self {
            provider,
            runtime,
            immediate_bound: if P::MAY_REFUSE { 0 } else { short_limit + 1 },
            budget: Budget::new(config.short_recv_num * config.short_recv_size, ranks),
            short_limit,
            long_start: start.min(max_msg_size),
            max_msg_size,
            get_timeout: Duration::from_micros(config.get_retransmit_timeout),
            peers: Arc::default(),
            extended: Lock::default(),
            is_closed: false.into(),
            sends: Lock::default(),
            backlogs: Lock::default(),
            discarded: Lock::default(),
            closing: Lock::default(),
            recovery: Lock::default(),
        }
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

    /// Takes the peers that the runtime announces, the first time before any is met.
    pub fn introduce(&self, peers: &[PeerId]) {
        self.provider.introduce(peers).unwrap_or_else(|why| self.broken(&why));
    }

    /// Finds the way to `id`, which has that `rank` in `comm`, or ends the job.
    pub fn meet<'a>(&self, comm: &'a Comm, rank: i32, id: PeerId) -> &'a Peer {
        let (process, route) = self.provider.resolve(id).unwrap_or_else(|why| self.broken(&why));
        if self.runtime.is_verbose() && !self.peers.lock().contains(process) {
            self.runtime.trace(&format!("messages reach {} by {route}", self.runtime.describe(id)));
        }
        comm.remember(rank, process, &self.budget)
    }

    /// A communicator in which this process has `rank`, and which has so many `peers`.
    pub fn open_comm(&self, context: Context, rank: u32, peers: u32) -> Comm {
        if peers.max(rank + 1) as usize > wire::MAX_RANKS {
            self.broken(&format!("a communicator can have at most {} ranks", wire::MAX_RANKS));
        }
        let number = match context {
            Context::Index { index, generation } => wire::indexed_context(index, generation),
            Context::Extended([base, sub]) => wire::extended_context(base, sub),
        };
        if matches!(context, Context::Extended(_)) && !self.extended.lock().insert(number) {
            self.broken("two communicators made from groups got one context; free the older first");
        }
        Comm::new(self.peers.clone(), number, rank, peers as usize)
    }

    pub fn close_comm(&self, comm: Comm) {
        self.forget(&comm);
        self.extended.lock().remove(&comm.context());
    }

    fn peer(&self, process: Process) -> &Peer {
        let peer = self.peers.lock().find_or_add(process, &self.budget);
        // SAFETY: the table keeps every peer in place for as long as it lives.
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
        if !P::MAY_REFUSE {
            self.broken("a peer recovers from a disabled portal; give all ranks the same settings");
        }
        &self.recovery
    }
}

impl<P: Provider, R: Request> Events for Tagged<P, R> {
    #[inline(always)]
    fn matched(&self, user: usize, envelope: Envelope, rendezvous: &Rendezvous, delivered: usize) {
        self.on_match(user, envelope, rendezvous, delivered);
    }

    fn sent(&self, user: usize, outcome: Result<(), Failure>) {
        self.on_sent(user as u32, outcome);
    }

    fn replied(&self, user: usize, outcome: Result<(), Failure>) {
        self.on_reply(user, outcome);
    }

    fn signalled(&self, from: Process, signal: Signal) {
        match signal {
            _ if self.is_closed.load(Ordering::Relaxed) => {}
            Signal::Finished(key) => self.on_finished(from, key),
            Signal::Credit(credit) => self.on_credit(self.peer(from), credit as usize),
            Signal::CreditRequest { least, wanted } => {
                self.on_credit_request(self.peer(from), least, wanted)
            }
            Signal::Grant { credit, loan } => {
                self.on_grant(self.peer(from), credit as usize, loan as usize)
            }
            Signal::Refusal(credit) => self.on_refusal(self.peer(from), credit as usize),
            Signal::Return(unused) => {
                let peer = self.peer(from);
                peer.account.matched(unused as usize);
                self.settle(peer);
            }
            Signal::Closing => self.on_closing(from),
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
        self.runtime.fatal(&format!("ferrule: {report}"))
    }
}
