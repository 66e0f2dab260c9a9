//! Tries on a queue pair that talks to itself what a link will rely on, since drivers promise more
//! than some adapters do.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrule_base::{Access, Runtime};

use super::unlocked::ThreadDomain;
use super::{
    AddressHandle, Buffers, Completions, Cq, GRH_BYTES, Path, PinError, Port, Protocol, Qp,
    QpSizes, RcTuning, Receives, Sge, Work,
};

/// A healthy adapter takes microseconds.
const PATIENCE: Duration = Duration::from_millis(500);
const LONGEST_INLINE: usize = 1024;
const QKEY: u32 = 0x0133_0135;
/// The buffers of a trial. Receives take the first.
const OUTGOING: usize = 1;
const WORD: usize = 2;

/// What a link wishes for, and then what works of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Abilities {
    /// The most bytes that are copied into a work request.
    pub inline: u32,
    /// Whether a send may go without a completion.
    pub unsignalled: bool,
    /// With operands and results in the processor's byte order.
    pub atomics: bool,
    /// Queues without the driver's locks.
    pub unlocked: bool,
}

impl Abilities {
    const NONE: Self = Self { inline: 0, unsignalled: false, atomics: false, unlocked: false };
}

impl fmt::Display for Abilities {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let signals = if self.unsignalled { "unsignalled sends" } else { "every send signalled" };
        let atomics = if self.atomics { "the adapter's" } else { "emulated" };
        write!(out, "{} bytes inline, {signals}, {atomics} atomics", self.inline)?;
        out.write_str(if self.unlocked { ", no driver locks" } else { "" })
    }
}

/// The kind of queue pair to try.
#[derive(Clone, Copy)]
pub enum Service {
    Connected(RcTuning),
    Datagram(Path),
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    /// The port cannot serve the link.
    #[error("{0}")]
    Unmade(String),
    #[error("{0}")]
    Call(#[from] super::Error),
    #[error("a message to itself was lost or wrong")]
    Wrong,
}

pub struct Findings {
    pub abilities: Abilities,
    /// A call that failed even for a plain message, so that nothing could be tried.
    pub failure: Option<String>,
}

impl Findings {
    /// Tells the user of a failure, which may come again where it cannot be done without.
    pub fn accept(self, runtime: &dyn Runtime, port: &Port) -> Abilities {
        let Self { abilities, failure } = self;
        if let Some(failure) = failure {
            runtime.warn(&format!(
                "ferrule: {} goes with {abilities}, as its trial failed: {failure}",
                port.name
            ));
        }
        abilities
    }
}

/// Finds what works of `wished`. The error says why the port has no such queue pairs.
pub fn try_out(port: &Arc<Port>, service: Service, wished: Abilities) -> Result<Findings, String> {
    let found = |abilities, failure| Ok(Findings { abilities, failure });
    let open = |unlocked| {
        let mut loopback = Loopback::new(port, service, Abilities { unlocked, ..wished })?;
        loopback.send(false, true).map(|()| loopback)
    };
    let unlocked = wished.unlocked && ThreadDomain::new(port).is_some();
    let mut works = Abilities { unlocked, ..wished };
    let first = open(unlocked).or_else(|_| {
        works.unlocked = false;
        open(false)
    });
    let mut loopback = match first {
        Ok(loopback) => Some(loopback),
        Err(Failure::Unmade(cause)) => return Err(cause),
        // iWARP connects only through its connection manager, so its drivers are trusted.
        Err(_) if port.record.is(Protocol::Iwarp) => return found(works, None),
        Err(Failure::Call(error)) => return found(Abilities::NONE, Some(error.to_string())),
        Err(Failure::Wrong) => return found(Abilities::NONE, None),
    };
    let granted = loopback.as_ref().map_or(0, |it| it.qp.sizes().inline);
    // A failure may break the queue pair, and only a second one speaks against the adapter.
    let mut passes = |test: fn(&mut Loopback) -> Result<(), Failure>| {
        (0..2).any(|_| {
            let ready = loopback.take().map_or_else(|| open(works.unlocked), Ok);
            loopback = ready.and_then(|mut it| test(&mut it).map(|()| it)).ok();
            loopback.is_some()
        })
    };
    let atomics = wished.atomics && passes(Loopback::update_word);
    let unsignalled = wished.unsignalled && passes(|it| it.send(false, false));
    let inline = if granted > 0 && passes(|it| it.send(true, true)) { granted } else { 0 };
    found(Abilities { inline, unsignalled, atomics, ..works }, None)
}

/// The queue pair comes first, so that it is destroyed before what its requests name.
struct Loopback {
    qp: Qp,
    to: Option<AddressHandle>,
    cq: Arc<Cq>,
    memory: Buffers,
    receives: Receives,
    mtu: usize,
    count: u8,
}

impl Loopback {
    fn new(port: &Arc<Port>, service: Service, wished: Abilities) -> Result<Self, Failure> {
        let size = GRH_BYTES + LONGEST_INLINE;
        let memory = Buffers::new(port, 3, size, Access::REMOTE_ATOMIC);
        let memory = memory.map_err(|error: PinError| Failure::Unmade(error.to_string()))?;
        let unmade = |error: super::Error| Failure::Unmade(error.to_string());
        // SAFETY: the queue and its queue pair never leave this thread.
        let cq = unsafe { Cq::private(port, 8, wished.unlocked) }.map_err(unmade)?;
        let sizes =
            QpSizes { sends: 4, receives: 1, inline: wished.inline, unlocked: wished.unlocked };
        let (qp, to) = match service {
            Service::Connected(tuning) => {
                let qp = Qp::reliable(port, &cq, None, sizes).map_err(unmade)?;
                if port.record.is(Protocol::Iwarp) {
                    return Err(Failure::Wrong);
                }
                qp.connect(&port.record, qp.number(), 0, &tuning)?;
                (qp, None)
            }
            Service::Datagram(path) => {
                let qp = Qp::datagram(port, &cq, &cq, sizes, path.pkey_index, QKEY);
                (qp.map_err(unmade)?, Some(AddressHandle::new(port, &port.record, path)?))
            }
        };
        let mut receives = Receives::default();
        receives.add(&memory, 1, u64::from);
        Ok(Self { qp, to, cq, memory, receives, mtu: port.record.mtu(), count: 0 })
    }

    /// Posts a request, and waits for so many completions.
    fn perform(&mut self, work: Work, completions: usize) -> Result<(), Failure> {
        self.qp.post(&mut [work])?;
        let (start, mut room, mut left) = (Instant::now(), Completions::new(1), completions);
        while left > 0 {
            let is_late = start.elapsed() > PATIENCE;
            match self.cq.poll(&mut room)? {
                [done] if done.status().is_ok() => left -= 1,
                [] if !is_late => std::thread::yield_now(),
                _ => return Err(Failure::Wrong),
            }
        }
        Ok(())
    }

    /// Inline data comes from memory that the adapter cannot read by itself.
    fn send(&mut self, inline: bool, signalled: bool) -> Result<(), Failure> {
        self.count += 1;
        let len = if inline { self.qp.sizes().inline as usize } else { 8 };
        let data: Vec<_> = (0..len.min(self.mtu)).map(|at| at as u8 ^ self.count).collect();
        self.memory.bytes_mut(OUTGOING)[..data.len()].copy_from_slice(&data);
        let from = if inline { Sge::unregistered(&data) } else { self.memory.sge(OUTGOING, len) };
        let mut work = Work::send(1, from).inline(inline).signalled(signalled);
        self.to.iter().for_each(|to| work.address(to, self.qp.number(), QKEY));
        self.qp.restock(&mut self.receives)?;
        self.perform(work, 1 + usize::from(signalled))?;
        let start = if self.to.is_some() { GRH_BYTES } else { 0 };
        let is_right = self.receives.contents(0)[start..].starts_with(&data);
        self.receives.free(0);
        is_right.then_some(()).ok_or(Failure::Wrong)
    }

    /// The sum carries from byte to byte, which shows the order that the adapter takes them in.
    fn update_word(&mut self) -> Result<(), Failure> {
        const FIRST: u64 = 0x0102_0304_0506_07ff;
        self.memory.bytes_mut(WORD)[..8].copy_from_slice(&FIRST.to_ne_bytes());
        let (old, word) = (self.memory.sge(OUTGOING, 8), self.memory.span(WORD).address());
        let rkey = self.memory.region().rkey;
        for (work, before, after) in [
            (Work::fetch_add(1, old, word, rkey, 1), FIRST, FIRST + 1),
            (Work::compare_swap(1, old, word, rkey, FIRST + 1, 2), FIRST + 1, 2),
        ] {
            self.perform(work.signalled(true), 1)?;
            let mut holds = |at, value: u64| self.memory.bytes_mut(at)[..8] == value.to_ne_bytes();
            if !holds(OUTGOING, before) || !holds(WORD, after) {
                return Err(Failure::Wrong);
            }
        }
        Ok(())
    }
}
