//! The worker: what the front ends of one process share. It opens one instance of each link, polls
//! them, and hands each frame to whoever registered its channel. It knows no front end.

#![forbid(unsafe_code)]

mod closing;
mod departures;
mod links;
mod port;

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use ferrule_base::stats::Stats;
use ferrule_base::sync::{Reentrant, threaded};
use ferrule_base::{Channel, Fault, PeerId, ReceiveBuffer, Runtime, Token};
use ferrule_link::bell::Bell;
use ferrule_link::shm::Shm;
use ferrule_link::{Link, Open};
use once_cell::sync::OnceCell;
use parking_lot::Mutex;

pub use self::closing::finish_sending;
pub use self::departures::Departures;
pub use self::links::Links;
use self::port::{AnyPort, Favouring, Port, Receivers};
use crate::rma::Rma;

/// A link with no peer is polled once in so many times.
const REST: u32 = 63;
/// So many polls in a row may end with the first link between hosts, if it has something.
const CUTS: u32 = 15;

/// Takes the frames and tokens of one channel, as a [`Sink`](ferrule_base::Sink) does.
pub trait Receiver: Send + Sync + 'static {
    fn message(&self, from: PeerId, tag: u8, bytes: &mut [u8]);

    fn place(&self, _from: PeerId, _tag: u8, _head: &[u8], _len: usize) -> ReceiveBuffer {
        ReceiveBuffer::DISCARD
    }

    fn done(&self, token: Token, outcome: Result<(), Fault>);

    /// Hears that `peer` is lost. Unless some receiver has dealt with that, `message` ends the
    /// job: now, or if the peer was free to leave, once it is needed.
    fn survives(&self, _peer: PeerId, _message: &str) -> bool {
        false
    }

    /// The peers without which one of its operations cannot end.
    fn awaited_peers(&self) -> Vec<PeerId> {
        Vec::new()
    }

    /// Its front end has finalized, and must not be called for what still arrives or ends.
    fn close(&self) {}

    /// What it waits for, a line each.
    fn dump(&self) -> String {
        String::new()
    }
}

/// The receiver that is registered for this channel on every link.
pub trait Favourite: Receiver {
    const CHANNEL: Channel;
}

/// What the ports have in common.
struct Shared {
    runtime: &'static dyn Runtime,
    rma: Arc<Rma>,
    departures: Arc<Departures>,
    /// From now on no loss ends the job.
    closing: AtomicBool,
}

/// The ports other than shared memory's, as a list that can grow while another thread walks it.
struct Entry {
    port: Box<dyn AnyPort>,
    next: OnceCell<Box<Entry>>,
}

type Start = Box<dyn FnOnce(&[PeerId]) -> Result<(), String> + Send>;

/// What changes only while front ends start.
#[derive(Default)]
struct Setup {
    /// A `Vec<Arc<L>>` for each kind of link that is open.
    kinds: Vec<Box<dyn Any + Send>>,
    unstarted: Vec<Start>,
    /// Those that take their channel from every port.
    receivers: Receivers,
    stats: Vec<(&'static str, &'static Stats)>,
    /// Last, so that it outlives the links.
    kept: Vec<Arc<dyn Any + Send + Sync>>,
}

pub struct Worker {
    near: OnceCell<Port<Shm>>,
    first: OnceCell<Box<Entry>>,
    /// The polls for which those are left alone.
    rest: AtomicU32,
    /// The polls that may still leave out all of them but the first.
    cuts: AtomicU32,
    /// One thread polls at a time, which keeps deliveries in order. Its callbacks may poll again.
    poller: Reentrant,
    #[cfg(feature = "verbs")]
    rdma: OnceCell<Option<Arc<ferrule_link::rdma::Rdma>>>,
    /// The same as in `shared`, one load nearer to every idle poll.
    departures: Arc<Departures>,
    shared: Arc<Shared>,
    setup: Mutex<Setup>,
}

impl Worker {
    pub fn new(runtime: &'static dyn Runtime) -> Self {
        let departures = Arc::new(Departures::new(runtime));
        let shared =
            Arc::new(Shared { runtime, rma: Arc::default(), departures, closing: false.into() });
        let (near, first, rest, cuts) = Default::default();
        Self {
            near,
            first,
            rest,
            cuts,
            poller: Reentrant::free(),
            #[cfg(feature = "verbs")]
            rdma: OnceCell::new(),
            departures: shared.departures.clone(),
            shared,
            setup: Mutex::default(),
        }
    }

    pub fn runtime(&self) -> &'static dyn Runtime {
        self.shared.runtime
    }

    /// Put, get and atomics on any of the links.
    pub fn rma(&self) -> &Arc<Rma> {
        &self.shared.rma
    }

    pub fn departures(&self) -> &Arc<Departures> {
        &self.departures
    }

    /// Ends the job if it waits for a peer that has left. It is for when a poll has found nothing,
    /// so that the peer's last messages have been delivered.
    #[inline(always)]
    pub fn review_departures(&self) {
        if self.departures().any() {
            self.require_awaited_peers();
        }
    }

    #[cold]
    fn require_awaited_peers(&self) {
        self.poller.take(|| {
            let Shared { departures, closing, .. } = &*self.shared;
            if !closing.load(Ordering::Relaxed) && departures.is_review_due() && self.poll() == 0 {
                let receivers = self.setup.lock().receivers.clone();
                let awaited =
                    receivers.iter().filter_map(OnceCell::get).map(|it| it.awaited_peers());
                awaited.flatten().for_each(|peer| departures.require(peer));
            }
        });
    }

    #[inline(always)]
    fn entries(&self) -> impl Iterator<Item = &Entry> {
        std::iter::successors(self.first.get(), |entry| entry.next.get()).map(Box::as_ref)
    }

    fn ports(&self) -> impl Iterator<Item = &dyn AnyPort> {
        let near = self.near.get().map(|port| port as &dyn AnyPort);
        near.into_iter().chain(self.entries().map(|entry| &*entry.port))
    }

    /// The links of one kind, one for each port, opened now unless they are open.
    pub fn open<L: Open>(&self) -> Result<Vec<Arc<L>>, String> {
        let mut setup = self.setup.lock();
        if let Some(open) = setup.kinds.iter().find_map(|kind| kind.downcast_ref::<Vec<Arc<L>>>()) {
            return Ok(open.clone());
        }
        let links: Vec<Arc<L>> = L::open(self.runtime())?.into_iter().map(Arc::new).collect();
        let stats = L::stats();
        for link in links.clone() {
            self.add_port(&setup, stats.name, link.clone());
            setup.unstarted.push(Box::new(move |local| link.start(local)));
        }
        if !links.is_empty() {
            setup.stats.push((stats.name, stats));
        }
        setup.kinds.push(Box::new(links.clone()));
        Ok(links)
    }

    /// Polls a link that the caller made.
    pub fn add<L: Link>(&self, name: &'static str, link: Arc<L>) {
        self.add_port(&self.setup.lock(), name, link);
    }

    fn add_port<L: Link>(&self, setup: &Setup, name: &'static str, link: Arc<L>) {
        let (receivers, shared) = (setup.receivers.clone(), self.shared.clone());
        let port: Box<dyn AnyPort> = Box::new(Port { link, name, receivers, shared });
        if self.near.get().is_none() && (&*port as &dyn Any).is::<Port<Shm>>() {
            self.near.get_or_init(|| *(port as Box<dyn Any>).downcast().expect("it is one"));
            return;
        }
        let end = self.entries().last().map_or(&self.first, |last| &last.next);
        end.get_or_init(|| Box::new(Entry { port, next: OnceCell::new() }));
    }

    /// Hands the frames of `channel` to `receiver`, from every link that is or will be open.
    pub fn register(&self, channel: Channel, receiver: Arc<dyn Receiver>) {
        let setup = self.setup.lock();
        for receivers in self.ports().map(AnyPort::receivers).chain([&setup.receivers]) {
            receivers[channel as usize].get_or_init(|| receiver.clone());
        }
    }

    /// Like [`register`](Self::register), for one link alone.
    pub fn register_on<L>(&self, link: &Arc<L>, channel: Channel, receiver: Arc<dyn Receiver>) {
        let port = self.ports().find(|port| port.link() == Arc::as_ptr(link).cast());
        let port = port.expect("this worker opened the link");
        port.receivers()[channel as usize].get_or_init(|| receiver);
    }

    /// Whether a front end takes `channel` from every link.
    pub fn is_registered(&self, channel: Channel) -> bool {
        self.setup.lock().receivers[channel as usize].get().is_some()
    }

    /// Closes the receiver of `channel`. The links go on, for other front ends and to drain.
    pub fn close(&self, channel: Channel) {
        let receiver = self.setup.lock().receivers[channel as usize].get().cloned();
        receiver.inspect(|receiver| receiver.close());
    }

    /// Keeps memory that queued frames point into until the links have closed.
    pub fn keep(&self, memory: Arc<dyn Any + Send + Sync>) {
        self.setup.lock().kept.push(memory);
    }

    /// Adds a front end's own counters to the [`summary`](Self::summary).
    pub fn summarize(&self, name: &'static str, stats: &'static Stats) {
        self.setup.lock().stats.push((name, stats));
    }

    /// The kinds of link, and the front ends, that have counted no traffic.
    pub fn idle_links(&self) -> Vec<&'static str> {
        let setup = self.setup.lock();
        setup
            .stats
            .iter()
            .filter(|(_, stats)| stats.traffic() == 0)
            .map(|(name, _)| *name)
            .collect()
    }

    /// A line of counters for each kind of link and each front end.
    pub fn summary(&self) -> Vec<String> {
        let rank = self.runtime().me().rank;
        self.setup.lock().stats.iter().map(|(name, stats)| stats.summary(name, rank)).collect()
    }

    /// Lets the links that have not yet done so meet the `local` ranks, which are those of this
    /// host and job. Returns whether there were any.
    pub fn start(&self, local: impl FnOnce() -> Vec<PeerId>) -> Result<bool, String> {
        let mut setup = self.setup.lock();
        if setup.unstarted.is_empty() {
            return Ok(false);
        }
        let local = local();
        setup.unstarted.drain(..).try_for_each(|start| start(&local)).map(|()| true)
    }

    /// Polls the links, unless another thread is at it, and returns the number of events. If that is
    /// 0, it has polled them all.
    #[inline(always)]
    pub fn progress(&self) -> usize {
        if threaded() { self.poll_alone() } else { self.poll() }
    }

    /// [`progress`](Self::progress), with a straight line from shared memory to `receiver`.
    #[inline(always)]
    pub fn progress_for(&self, receiver: &impl Favourite) -> usize {
        match self.near.get().filter(|_| !threaded()) {
            Some(port) => port.link.poll(&Favouring { port, receiver }) + self.poll_far(),
            None if threaded() => self.poll_alone(),
            None => self.poll_far(),
        }
    }

    #[inline(always)]
    fn poll(&self) -> usize {
        let Some(port) = self.near.get() else { return self.poll_far() };
        port.poll() + self.poll_far()
    }

    #[inline(always)]
    fn poll_far(&self) -> usize {
        let Some(left) = self.rest.load(Ordering::Relaxed).checked_sub(1) else {
            return self.poll_entries();
        };
        self.rest.store(left, Ordering::Relaxed);
        0
    }

    #[inline(never)]
    fn poll_entries(&self) -> usize {
        let Some(first) = self.first.get() else { return self.poll_later_entries(0) };
        let events = first.port.poll();
        match self.cuts.load(Ordering::Relaxed).checked_sub(1).filter(|_| events > 0) {
            Some(left) => self.cuts.store(left, Ordering::Relaxed),
            None => return self.poll_later_entries(events),
        }
        events
    }

    #[inline(never)]
    fn poll_later_entries(&self, so_far: usize) -> usize {
        let events = so_far + self.entries().skip(1).map(|entry| entry.port.poll()).sum::<usize>();
        // Links that have traffic of their own are not kept waiting.
        self.cuts.store(if events == so_far { CUTS } else { 0 }, Ordering::Relaxed);
        if events == 0 && self.entries().all(|entry| entry.port.is_unused()) {
            self.rest.store(REST, Ordering::Relaxed);
        }
        events
    }

    #[inline(never)]
    fn poll_alone(&self) -> usize {
        self.poller.take(|| self.poll()).unwrap_or(0)
    }

    /// A bell that the links ring when a peer waits for a poll, until [`unhook`](Self::unhook).
    pub fn hook_bell(&self) -> Bell {
        let bell = self.ports().find_map(AnyPort::own_bell).unwrap_or_default();
        self.ports().for_each(|port| port.set_bell(Some(&bell)));
        bell
    }

    pub fn unhook(&self) {
        self.ports().for_each(|port| port.set_bell(None));
    }

    /// See [`Link::doze`].
    pub fn doze(&self) {
        self.poller.take(|| self.ports().for_each(AnyPort::doze));
    }

    /// See [`Link::will_ring`].
    pub fn will_ring(&self) -> bool {
        self.ports().all(AnyPort::will_ring)
    }

    /// See [`Link::is_drained`].
    pub fn is_drained(&self) -> bool {
        self.ports().all(AnyPort::is_drained)
    }

    /// The queues of the links and the receivers, unless another thread is polling.
    pub fn dump(&self) -> Option<String> {
        self.poller.take(|| {
            let receivers = self.setup.lock().receivers.clone();
            let receivers = receivers.iter().filter_map(OnceCell::get).map(|it| it.dump());
            self.ports().map(AnyPort::dump).chain(receivers).collect()
        })
    }

    /// Sends what is still queued. Dropping the worker and its receivers then closes the links.
    pub fn drain(&self) {
        self.shared.closing.store(true, Ordering::Relaxed);
        let undrained = || self.ports().filter(|port| !port.is_drained());
        finish_sending(
            self.runtime(),
            || undrained().next().is_none(),
            || self.progress(),
            || undrained().map(AnyPort::dump).collect(),
        );
    }
}
