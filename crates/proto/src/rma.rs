//! The heads of the frames that emulate put, get and atomics. All numbers are little-endian.
//!
//! | Request | Answer |
//! |---|---|
//! | `PUT`, bulk: [`Range`] and the data | `DONE`: [`Answer`] |
//! | `GET`: [`Range`] | `DATA`, bulk: [`Answer`] and the data; or `DONE` if refused |
//! | `ATOMIC`: [`Update`] | `DONE`: [`Answer`] with the old value |
//! | `FIND`: [`Range`] | `FOUND`: [`Answer`] with the adapter's key to that range |

use ferrule_base::{Atomic, AtomicOp};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub const PUT: u8 = 0;
pub const GET: u8 = 1;
pub const ATOMIC: u8 = 2;
pub const DATA: u8 = 3;
pub const DONE: u8 = 4;
pub const FIND: u8 = 5;
pub const FOUND: u8 = 6;

/// The key of a [`Range`] that lies in whichever window holds it. No region has this key.
pub const ANY_WINDOW: u64 = 0;

/// Bytes in the target's registered memory.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Range {
    /// The origin's name for the operation, which the answer repeats.
    pub operation: U64,
    pub key: U64,
    pub address: U64,
    pub len: U64,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Update {
    pub word: Range,
    operand: U64,
    compare: U64,
    op: u8,
}

impl Update {
    pub fn new(word: Range, atomic: Atomic) -> Self {
        let Atomic { op, operand, compare } = atomic;
        Self { word, operand: operand.into(), compare: compare.into(), op: op as u8 }
    }

    pub fn atomic(&self) -> Option<Atomic> {
        use AtomicOp::{Add, And, CompareSwap, Or, Swap, Xor};
        let op = [Add, And, Or, Xor, Swap, CompareSwap].into_iter().find(|&op| op as u8 == self.op);
        Some(Atomic { op: op?, operand: self.operand.get(), compare: self.compare.get() })
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Answer {
    pub operation: U64,
    value: U64,
    refused: u8,
}

impl Answer {
    /// `None` refuses the request.
    pub fn new(operation: U64, value: Option<u64>) -> Self {
        Self { operation, value: value.unwrap_or(0).into(), refused: value.is_none().into() }
    }

    pub fn value(&self) -> Option<u64> {
        (self.refused == 0).then(|| self.value.get())
    }
}

const _: () = assert!(size_of::<Range>() == 32 && size_of::<Update>() == 49);
const _: () = assert!(size_of::<Answer>() == 17);
