//! MPI's windows. `docs/windows.md` describes the protocol.
//!
//! An operation takes one of three ways. Memory that this process has mapped is used in place.
//! A put or get of one run of bytes may be a transfer of the link's. All else becomes records,
//! which the [`origin`] batches and the [`target`] applies in order. Every accumulate takes the
//! first way or the last, under its target's [`lock::Control`], so all are atomic and ordered.
//!
//! Only calls of the origin wait. What a frame causes never waits for another rank's call, and
//! calls nothing outside the engine.

mod access;
mod create;
mod epoch;
mod lock;
mod memory;
mod origin;
mod outbox;
mod policy;
mod regions;
mod segment;
mod target;
#[cfg(test)]
mod tests;
mod wire;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicUsize};

pub use create::{Flavour, Member, Plan};
use ferrule_base::stats::Stats;
use ferrule_base::sync::Lock;
use ferrule_base::{Channel, Fault, PeerId, Token};
use ferrule_link::Link;
pub use lock::Mode;
pub use memory::{Action, Memory, Operation, Shape};
use rustc_hash::FxHashMap;
use slab::Slab;
use zerocopy::FromBytes;

use self::origin::Stream;
use self::outbox::{Address, Outbox};
use self::segment::Segment;
use self::target::Exposure;
use self::wire::Header;
use crate::rma::{Handle, Registration, Rma};
use crate::worker::{Receiver, Worker};

pub static STATS: Stats = Stats::new("window");

/// Why a call did nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The call is not allowed in the present epoch.
    Epoch,
    Rank,
    /// The data lies outside the target's window. A dynamic window says so when it synchronises.
    Range,
    /// The data is longer than its destination.
    Truncated,
    /// MPI does not define the operation on that datatype.
    Op,
    Flavour,
    /// The memory overlaps some that is attached, or cannot be attached at all.
    Overlap,
    NotAttached,
    NoMemory,
    /// The ranks cannot map each other's memory.
    NotShared,
    PeerLost,
}

pub type Result<T = ()> = std::result::Result<T, Error>;

/// All the windows of a process.
pub struct Windows<L> {
    link: Arc<L>,
    rma: Arc<Rma>,
    /// Advances all communication of the process once.
    idle: Box<dyn Fn() + Send + Sync>,
    state: Lock<State<L>>,
    /// Whether [`progress`](Self::progress) may have something to do.
    due: AtomicBool,
    /// The windows whose peers need this process to serve them.
    served: AtomicUsize,
}

struct State<L> {
    windows: Slab<Ends>,
    outbox: Outbox<L>,
    /// The streams that may hold something back, by window and rank.
    open: Vec<(usize, usize)>,
    /// The locks that may not have been granted yet: their thread, window and rank.
    deferred: Vec<(usize, usize, usize)>,
    /// Requests that are over.
    finished: Vec<(usize, Result)>,
}

/// This rank's ends of one window's messages.
#[derive(Default)]
struct Ends {
    /// Empty until the window can be used.
    addresses: Box<[Address]>,
    streams: FxHashMap<usize, Stream>,
    exposure: Exposure,
}

/// One rank's handle on one window.
pub struct Window<L: Link> {
    all: Arc<Windows<L>>,
    id: usize,
    rank: usize,
    flavour: Flavour,
    targets: Box<[Target]>,
    /// The ranks that share `segment`, this one included.
    neighbours: Box<[usize]>,
    segment: Arc<Segment>,
    /// This rank's memory, as the link knows it, if any peer needs the link to reach it.
    registration: Option<Registration>,
    is_served: bool,
    /// The epoch that gives access to every rank.
    epoch: AtomicU8,
    groups: Lock<epoch::Groups>,
    /// Counts the calls that had nothing to wait for.
    calls: AtomicU32,
}

/// A rank of a window.
struct Target {
    /// Where its memory starts: in this process if it is `mapped`, and else in its own.
    base: usize,
    size: usize,
    unit: usize,
    mapped: bool,
    /// Its place in this rank's segment, if the two share that.
    control: Option<usize>,
    handle: Option<Handle>,
    /// The epoch that gives access to it alone.
    access: AtomicU8,
}

impl<L: Link> Windows<L> {
    /// `link` reaches every peer. `idle` is called while a call waits, and must poll `worker`.
    pub fn new(worker: &Worker, link: L, idle: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        let link = Arc::new(link);
        let (windows, open, deferred, finished) = Default::default();
        let state = State { windows, outbox: Outbox::new(link.clone()), open, deferred, finished };
        let windows = Arc::new(Self {
            link,
            rma: worker.rma().clone(),
            idle: Box::new(idle),
            state: Lock::new(state),
            due: false.into(),
            served: 0.into(),
        });
        worker.register(Channel::Window, windows.clone());
        windows
    }

    pub fn link(&self) -> &L {
        &self.link
    }

    /// Sends the batches that wait for a synchronisation, since the program waits for something
    /// else, and gives `finish` each request that is over. Returns the number of those.
    #[inline(always)]
    pub fn progress(&self, finish: impl FnMut(usize, Result)) -> usize {
        if self.due.load(Relaxed) { self.catch_up(finish) } else { 0 }
    }

    #[inline(never)]
    fn catch_up(&self, mut finish: impl FnMut(usize, Result)) -> usize {
        let mut state = self.state.lock();
        self.due.store(false, Relaxed);
        let State { windows, outbox, open, finished, .. } = &mut *state;
        for (window, rank) in open.drain(..) {
            if let Some(stream) = windows.get_mut(window).and_then(|it| it.streams.get_mut(&rank)) {
                stream.is_listed = false;
                stream.push(outbox);
            }
        }
        let finished = std::mem::take(finished);
        drop(state);
        finished.iter().for_each(|&(request, outcome)| finish(request, outcome));
        finished.len()
    }

    /// Waits until `ready` gives something.
    #[inline(always)]
    fn until<T>(&self, mut ready: impl FnMut(&mut State<L>) -> Option<T>) -> T {
        loop {
            if let Some(result) = ready(&mut self.state.lock()) {
                return result;
            }
            (self.idle)();
        }
    }

    #[inline]
    fn note_finished(&self, stream: &mut Stream, finished: &mut Vec<(usize, Result)>) {
        while let Some(request) = stream.next_finished() {
            finished.push(request);
            self.due.store(true, Relaxed);
        }
    }
}

impl<L: Link> Receiver for Windows<L> {
    /// A frame that makes no sense is ignored.
    fn message(&self, from: PeerId, tag: u8, bytes: &mut [u8]) {
        let State { windows, outbox, finished, .. } = &mut *self.state.lock();
        STATS.count_received(bytes.len());
        let Ok((header, body)) = Header::read_from_prefix(bytes) else { return };
        let rank = header.rank.get() as usize;
        let Some(ends) = windows.get_mut(header.window.get() as usize) else { return };
        let Some(&origin) = ends.addresses.get(rank).filter(|it| it.peer == from) else { return };
        match tag {
            wire::BATCH => ends.exposure.batch(outbox, origin, header, body),
            wire::REPLY if let Some(stream) = ends.streams.get_mut(&rank) => {
                stream.reply(header, body);
                self.note_finished(stream, finished);
            }
            wire::POST => ends.exposure.posted(origin),
            wire::WAKE => ends.exposure.grant(outbox),
            _ => {}
        }
    }

    fn done(&self, token: Token, outcome: std::result::Result<(), Fault>) {
        let State { windows, outbox, finished, .. } = &mut *self.state.lock();
        if let Some(loan) = outbox.take_back(token)
            && let Some(ends) = windows.get_mut(loan.window)
            && let Some(stream) = ends.streams.get_mut(&loan.rank)
        {
            stream.returned(loan.number, outcome);
            self.note_finished(stream, finished);
        }
    }

    fn dump(&self) -> String {
        let state = self.state.lock();
        let lines = state.windows.iter().flat_map(|(id, ends)| {
            let lines = ends.streams.values().filter_map(Stream::dump).chain(ends.exposure.dump());
            lines.map(move |line| format!("window {id}: {line}\n"))
        });
        lines.collect()
    }
}
