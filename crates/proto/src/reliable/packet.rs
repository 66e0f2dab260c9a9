//! The layout of a packet.

use ferrule_base::ProcName;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The bytes before a packet's payload. A multiple of 8, so that the payload stays aligned.
pub const HEADER: usize = size_of::<Header>();
const _: () = assert!(HEADER == 32);

/// InfiniBand's smallest MTU, which holds a header, an [`Opening`] and any frame's head.
pub const MIN_MTU: u16 = 256;
const _: () = assert!(HEADER + size_of::<Opening>() + ferrule_base::MAX_HEAD < MIN_MTU as usize);

/// A data packet's place in the stream to one peer. It wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seq(pub u32);

impl Seq {
    /// Where every stream to the holder of `secret` starts.
    pub fn first(secret: u64) -> Self {
        Self(secret as u32)
    }

    #[inline(always)]
    pub fn plus(self, count: usize) -> Self {
        Self(self.0.wrapping_add(count as u32))
    }

    /// How far this is past `earlier`: huge if it is in fact before it.
    #[inline(always)]
    pub fn since(self, earlier: Self) -> usize {
        self.0.wrapping_sub(earlier.0) as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// A message that fits one packet.
    Whole,
    /// An [`Opening`] and the first bytes of a longer message.
    Long,
    /// An [`Opening`], the head and the first bytes of a bulk frame.
    Bulk,
    /// The next bytes of the open frame.
    More,
    /// No data, but 128 bits: bit `i` says that packet `ack + i` has arrived.
    Ack,
    /// The sender closed in good order, and its stream ends before `seq`.
    Bye,
}

/// A [`ProcName`] as one word, with the job in its low half.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned,
)]
#[repr(C)]
pub struct Name(U64);

impl From<ProcName> for Name {
    #[inline(always)]
    fn from(name: ProcName) -> Self {
        Self((u64::from(name.rank) << 32 | u64::from(name.job)).into())
    }
}

impl From<Name> for ProcName {
    fn from(Name(word): Name) -> Self {
        Self { job: word.get() as u32, rank: (word.get() >> 32) as u32 }
    }
}

/// Added to a [`Kind`]: the sender is waiting for the acknowledgement.
pub const URGENT: u8 = 0x80;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Header {
    /// The receiver's secret.
    pub secret: U64,
    pub sender: Name,
    pub seq: U32,
    /// The first packet that the sender has not had from the receiver.
    pub ack: U32,
    /// The low bits of this transmission's number.
    pub number: U16,
    /// The `number` of the data packet that last reached the sender.
    pub echo: U16,
    pub label: U16,
    pub kind: u8,
    /// How many packets the receiver may have on their way.
    pub advertised: u8,
}

impl Header {
    #[inline(always)]
    pub fn kind(&self) -> Option<Kind> {
        Some(match self.kind & !URGENT {
            0 => Kind::Whole,
            1 => Kind::Long,
            2 => Kind::Bulk,
            3 => Kind::More,
            4 => Kind::Ack,
            5 => Kind::Bye,
            _ => return None,
        })
    }
}

/// Starts the payload of the first packet of a long message or a bulk frame.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Opening {
    pub body: U64,
    pub head: u8,
}
