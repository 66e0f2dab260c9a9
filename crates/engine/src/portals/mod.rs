//! The Portals 4 operations that matched messages are built on, and the providers that perform them.
//!
//! A provider is one matching interface with three portals:
//! - The receive portal takes puts. Its priority list holds use-once entries. Its overflow list
//!   keeps the payload of an unexpected put, or only the header if the put has [`HEADER_ONLY`].
//!   Puts from one process match in the order in which they were issued.
//! - The read portal serves gets from registered memory.
//! - The control portal takes [`Signal`]s, which are never lost but may overtake each other.
//!
//! Events are direct calls of [`Events`], made with no lock held.

pub mod builtin;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod recovery;
#[cfg(feature = "system-portals")]
pub mod system;

use ferrule_base::{Fault, PeerId, Runtime, Span};

/// The top match bits, which say how a message travels. Every receive ignores them.
pub const PROTOCOL_BITS: u64 = 0xf << 60;
/// The protocol bit that selects the overflow entry with no room for payload.
pub const HEADER_ONLY: u64 = 1 << 63;
/// The match bits that [`Selector::any_tag`] ignores. Negative tags have the next one set.
pub const TAG_BITS: u64 = (1 << 31) - 1;

/// The most payload that the overflow list keeps of one put.
pub const LONGEST_KEPT: usize = 1 << 20;

/// A provider's name for a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Process(pub u64);

impl Process {
    pub const ANY: Self = Self(u64::MAX);
}

/// Which puts a match entry or a search accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selector {
    pub source: Process,
    /// The match bits, with the protocol bits all set if the tag is ignored and else all clear.
    bits: u64,
}

impl Selector {
    /// What no entry has.
    pub const NOTHING: Self = Self { source: Process::ANY, bits: u64::MAX };

    #[inline(always)]
    pub const fn new(source: Process, bits: u64) -> Self {
        Self { source, bits: bits & !PROTOCOL_BITS }
    }

    #[inline(always)]
    pub const fn any_tag(self) -> Self {
        Self { source: self.source, bits: self.bits & !TAG_BITS | PROTOCOL_BITS }
    }

    #[inline(always)]
    pub const fn any_source(self) -> Self {
        Self { source: Process::ANY, bits: self.bits }
    }

    #[inline(always)]
    pub fn is_exact(self) -> bool {
        self.source != Process::ANY && self.bits & PROTOCOL_BITS == 0
    }

    pub fn match_bits(self) -> u64 {
        self.bits & !PROTOCOL_BITS
    }

    pub fn ignore_bits(self) -> u64 {
        if self.bits & PROTOCOL_BITS == 0 { PROTOCOL_BITS } else { PROTOCOL_BITS | TAG_BITS }
    }

    /// The matching rule of the specification.
    pub fn accepts(self, source: Process, bits: u64) -> bool {
        (self.source == Process::ANY || self.source == source)
            && (self.bits ^ bits) & !self.ignore_bits() == 0
    }
}

/// What every put carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The target at the initiator, and the initiator at the target.
    pub process: Process,
    pub bits: u64,
    /// The header data.
    pub header: u64,
}

/// What a put carries besides, so that its target can answer it or get the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rendezvous {
    /// Travels as the remote offset, and is the match bits of the registered memory.
    pub key: u32,
    /// Whatever else the provider needs to find that memory.
    pub remote_key: RemoteKey,
}

pub type RemoteKey = [u8; 32];

impl Rendezvous {
    pub const NONE: Self = Self { key: 0, remote_key: [0; _] };
}

#[derive(Clone, Copy, Debug)]
pub struct Put {
    pub envelope: Envelope,
    pub rendezvous: Rendezvous,
    pub data: Span,
}

/// A use-once entry of the priority list. A longer put is truncated.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub buffer: Span,
    pub user: usize,
}

impl Default for Entry {
    fn default() -> Self {
        Self { buffer: Span::EMPTY, user: 0 }
    }
}

impl Entry {
    /// Copies in as much as fits, and returns how much that was.
    #[inline(always)]
    fn store(self, payload: &[u8]) -> usize {
        let room = self.buffer.take(payload.len());
        // SAFETY: an entry's buffer is lent until its event, which follows.
        unsafe { room.write(&payload[..room.len()]) };
        room.len()
    }
}

/// An empty put to the control portal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// The message with this key is matched, and its memory is no longer needed.
    Finished(u32),
    /// So many more bytes may be sent without being expected.
    Credit(u64),
    /// The sender is running out of credit. Its waiting messages lack `wanted`, the first `least`.
    CreditRequest { least: u32, wanted: u32 },
    /// The answer to that: credit to keep, and a loan for the waiting messages.
    Grant { credit: u32, loan: u32 },
    /// The other answer: there is no room, and only so much credit.
    Refusal(u64),
    /// So much of a loan was not needed.
    Return(u64),
    /// The sender is finalizing, and will post no more receives.
    Closing,
    /// The sender's receive portal is disabled.
    Pause,
    /// The answer to a pause: none of the sender's puts is on its way.
    Drained,
}

impl Signal {
    /// The match bits and the header data.
    pub fn to_wire(self) -> [u64; 2] {
        let both = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        match self {
            Self::Finished(key) => [0, key.into()],
            Self::Credit(bytes) => [1, bytes],
            Self::CreditRequest { least, wanted } => [2, both(least, wanted)],
            Self::Pause => [3, 0],
            Self::Drained => [4, 0],
            Self::Grant { credit, loan } => [5, both(credit, loan)],
            Self::Refusal(bytes) => [6, bytes],
            Self::Return(bytes) => [7, bytes],
            Self::Closing => [8, 0],
        }
    }

    pub fn from_wire([kind, value]: [u64; 2]) -> Option<Self> {
        let (high, low) = ((value >> 32) as u32, value as u32);
        // No budget is larger, and sums of such amounts stay far from wrapping.
        let bytes = Some(value).filter(|&bytes| bytes <= 1 << 56);
        Some(match kind {
            0 => Self::Finished(value.try_into().ok()?),
            1 => Self::Credit(bytes?),
            2 => Self::CreditRequest { least: high, wanted: low },
            3 => Self::Pause,
            4 => Self::Drained,
            5 => Self::Grant { credit: high, loan: low },
            6 => Self::Refusal(bytes?),
            7 => Self::Return(bytes?),
            8 => Self::Closing,
            _ => return None,
        })
    }
}

/// Why an operation failed: the failure types of the specification.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("the peer cannot be reached")]
    Undeliverable,
    #[error("the peer had no entry for it")]
    Dropped,
    #[error("the peer's portal is disabled")]
    Disabled,
    #[error("the peer refused it; all ranks must run as one user")]
    Forbidden,
    #[error("a buffer is not mapped; check its address and size")]
    BadBuffer,
    #[error("the attached buffer has no room for it; attach a larger one")]
    NoBuffer,
    #[error("the interface is out of resources")]
    NoSpace,
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::BadBuffer => Self::BadBuffer,
            Fault::Refused => Self::Dropped,
            Fault::PeerLost => Self::Undeliverable,
        }
    }
}

/// What an interface can do.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_msg_size: usize,
    pub max_entries: usize,
    pub max_unexpected_headers: usize,
}

/// Takes a provider's events.
pub trait Events {
    /// An entry is used up, and its buffer holds the first `delivered` bytes of a put.
    fn matched(&self, user: usize, envelope: Envelope, rendezvous: &Rendezvous, delivered: usize);

    /// The data of a put may be reused. If the provider may refuse, the target has answered.
    fn sent(&self, user: usize, outcome: Result<(), Failure>);

    /// A get is over.
    fn replied(&self, user: usize, outcome: Result<(), Failure>);

    fn signalled(&self, from: Process, signal: Signal);

    /// A signal could not be delivered, because its target has left.
    fn departed(&self, process: Process);

    /// The receive portal refuses puts until [`Provider::enable`]. It has accepted puts from
    /// `senders` since it was last enabled.
    fn disabled(&self, senders: Vec<Process>);

    /// Something happened that cannot be recovered from. `report` is for the user.
    fn broken(&self, report: &str) -> !;
}

/// Performs Portals 4 operations. Only methods that take `events` report any.
pub trait Provider: Send + Sync + 'static {
    /// An entry of the read portal.
    type Registration: Send;
    /// An unexpected message that a search took off the list.
    type Claimed: Send;

    /// Whether the receive portal can be disabled. Then every put is acknowledged.
    const MAY_REFUSE: bool;

    fn limits(&self) -> Limits;

    /// Called with the peers that Open MPI announces, the first time before any is resolved.
    fn introduce(&self, peers: &[PeerId]) -> Result<(), String>;

    /// Finds a peer's address, and says how it is reached. The error is a message for the user.
    fn resolve(&self, peer: PeerId) -> Result<(Process, String), String>;

    /// Sends on the puts to `process` that are held back for a batch.
    fn flush(&self, _process: Process) {}

    /// Whether `process` is known to have finalized.
    fn has_closed(&self, _process: Process) -> bool {
        false
    }

    /// Whether shared memory is known to carry the operations on `process`.
    fn is_near(&self, _process: Process) -> bool {
        false
    }

    /// Whether `len` bytes reach `process` faster by its get than by a put.
    fn prefers_get(&self, _process: Process, _len: usize) -> bool {
        false
    }

    /// Puts at once, with no event and `data` free for reuse, or does nothing and returns false.
    ///
    /// It is not used where the provider may refuse.
    fn put_now(&self, envelope: Envelope, data: &[u8]) -> bool;

    /// Like [`put_now`](Self::put_now), but only where that needs no call of any function.
    fn put_in_line(&self, _envelope: Envelope, _data: &[u8]) -> bool {
        false
    }

    /// Starts a put, which ends in [`Events::sent`].
    fn put(&self, put: &Put, user: usize);

    /// Lets `reader` get from `memory`, given a rendezvous with `key` and the returned remote_key.
    fn register(
        &self,
        reader: Process,
        key: u32,
        memory: Span,
    ) -> Result<(Self::Registration, RemoteKey), Failure>;

    fn deregister(&self, registration: Self::Registration);

    /// Starts a get from registered memory, which ends in [`Events::replied`].
    fn get(&self, from: Process, rendezvous: &Rendezvous, offset: usize, into: Span, user: usize);

    fn signal(&self, to: Process, signal: Signal);

    /// Appends to the priority list with no event, or does nothing and returns false.
    fn append_now(&self, _selector: Selector, _entry: Entry) -> bool {
        false
    }

    /// Matches the oldest unexpected put that fits, or else appends to the priority list.
    fn append(&self, selector: Selector, entry: Entry, events: &impl Events);

    /// Removes an entry from the priority list, unless it has matched.
    fn unlink(&self, selector: Selector, user: usize) -> bool;

    /// Finds the oldest unexpected put that fits.
    fn search(&self, selector: Selector) -> Option<Envelope>;

    /// Like [`search`](Self::search), but takes the put off the list.
    fn claim(&self, selector: Selector) -> Option<(Envelope, Self::Claimed)>;

    /// Matches a claimed put with `entry`.
    fn deliver(&self, claimed: Self::Claimed, entry: Entry, events: &impl Events);

    /// Enables the receive portal again.
    fn enable(&self);
}

/// A peer's rank, which is its address on a logical interface.
fn logical_rank(runtime: &dyn Runtime, peer: PeerId) -> Result<u32, String> {
    let name = runtime.name(peer);
    if name.job == runtime.me().job {
        return Ok(name.rank);
    }
    Err(format!(
        "use_logical is 1, which admits no process of another job, such as {}; set it to 0",
        runtime.describe(peer)
    ))
}
