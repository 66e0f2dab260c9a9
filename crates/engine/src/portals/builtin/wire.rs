//! The frames of the built-in provider, and the tokens of its operations.

#![forbid(unsafe_code)]

use ferrule_base::{Channel, Completion, Label, Token, Word};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned};

use crate::portals::{Envelope, Process, RemoteKey, Rendezvous};

/// A put with no rendezvous: a [`Pair`] of match bits and header data, then the payload.
pub const PLAIN: u8 = 0;
/// Any put: a [`Full`] head, then the payload.
pub const FULL: u8 = 1;
/// A [`Pair`] made from a signal.
pub const SIGNAL: u8 = 2;
/// The answer to a put that asked for one: a [`Pair`] of its receipt, and 1 if it was accepted.
pub const VERDICT: u8 = 3;
/// An empty frame that the test mode sends in place of a get.
pub const DROPPED_GET: u8 = 4;

#[inline(always)]
pub const fn label(tag: u8) -> Label {
    Label::new(Channel::Tagged, tag)
}

pub type Pair = [U64; 2];

#[derive(FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub struct Full {
    bits: U64,
    header: U64,
    key: U32,
    /// What the verdict must quote, or 0 if none is wanted.
    pub receipt: U32,
    remote_key: RemoteKey,
}

// It fits a slot of a shared-memory ring.
const _: () = assert!(size_of::<Full>() == 56);

impl Full {
    pub fn new(envelope: Envelope, rendezvous: Rendezvous, receipt: u32) -> Self {
        Self {
            bits: envelope.bits.into(),
            header: envelope.header.into(),
            key: rendezvous.key.into(),
            receipt: receipt.into(),
            remote_key: rendezvous.remote_key,
        }
    }

    pub fn envelope(&self, process: Process) -> Envelope {
        Envelope { process, bits: self.bits.get(), header: self.header.get() }
    }

    pub fn rendezvous(&self) -> Rendezvous {
        Rendezvous { key: self.key.get(), remote_key: self.remote_key }
    }
}

/// What the link has finished.
#[derive(Clone, Copy)]
pub enum Step {
    /// A put, with its user pointer.
    Put(usize),
    /// A get, with its user pointer.
    Get(usize),
    /// The arrival of a payload, with its place in the table of those.
    Arrival(usize),
    DroppedGet(usize),
}

impl Step {
    /// User pointers are addresses or small numbers, so the top two bits are free.
    const SHIFT: u32 = usize::BITS - 2;

    pub fn token(self) -> Option<Token> {
        Some(Token::new(self))
    }
}

impl Completion for Step {
    const CHANNEL: Channel = Channel::Tagged;

    fn into_word(self) -> usize {
        let (kind, value) = match self {
            Self::Put(user) => (0, user),
            Self::Get(user) => (1, user),
            Self::Arrival(index) => (2, index),
            Self::DroppedGet(user) => (3, user),
        };
        debug_assert!(value >> Self::SHIFT == 0);
        kind << Self::SHIFT | value
    }

    fn from_word(word: Word<Self>) -> Self {
        let word = word.get();
        let value = word & (usize::MAX >> 2);
        match word >> Self::SHIFT {
            0 => Self::Put(value),
            1 => Self::Get(value),
            2 => Self::Arrival(value),
            _ => Self::DroppedGet(value),
        }
    }
}
