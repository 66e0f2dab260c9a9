//! The messages of a window. Each starts with a [`Header`].

#![forbid(unsafe_code)]

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

use super::{Action, Mode};
use crate::op::{Element, Op, Reduction};

/// Records, each followed by its operand.
pub const BATCH: u8 = 0;
/// For each record of one batch that fetches: [`FETCHED`] and the data, or another byte.
pub const REPLY: u8 = 1;
/// The sender has exposed its memory to the receiver.
pub const POST: u8 = 2;
/// The sender has changed the receiver's lock, for which others wait there.
pub const WAKE: u8 = 3;

pub const FETCHED: u8 = 1;

/// What a batch asks for after its records, and what a reply reports.
pub mod flag {
    pub const UNLOCK: u8 = 1;
    pub const COMPLETE: u8 = 2;
    pub const ANSWER: u8 = 4;
    pub const GRANTED: u8 = 8;
    /// A record since the last reply lay outside the window.
    pub const REFUSED: u8 = 16;
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Header {
    /// The receiver's number for the window.
    pub window: U32,
    /// The sender's rank.
    pub rank: U32,
    /// How far the origin's stream has come with this batch. The reply repeats it.
    pub mark: U32,
    /// A [`Mode`] to lock in before the records, or 0.
    pub lock: u8,
    pub flags: u8,
    pub unused: [u8; 2],
}

impl Header {
    pub fn mode(&self) -> Option<Mode> {
        Mode::try_read_from_bytes(&[self.lock]).ok()
    }
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Record {
    pub kind: u8,
    op: u8,
    element: u8,
    pub form: u8,
    /// The bytes of the window that it works on.
    pub len: U32,
    pub address: U64,
}

/// Follows a record that is not [`form::WHOLE`].
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Part {
    /// The operation's bytes, or its items if it is [`form::SPREAD`].
    pub count: U64,
    /// Where among its packed bytes this record starts.
    pub position: U64,
}

const _: () = assert!(size_of::<Header>() == 16 && size_of::<Record>() == 16);

/// The most bytes before a record's operand.
pub const LONGEST_HEAD: usize = size_of::<Header>() + size_of::<Record>() + size_of::<Part>();

pub mod form {
    /// One run of bytes, all in this record.
    pub const WHOLE: u8 = 0;
    /// A part of one run of bytes.
    pub const PART: u8 = 1;
    /// A part of some items of the stream's layout.
    pub const SPREAD: u8 = 2;
}

/// The kind of record whose operand is a part of the stream's next layout. Its address is the
/// length of the whole.
pub const LAYOUT: u8 = 0x7f;
const FETCHES: u8 = 0x80;

impl Record {
    #[inline(always)]
    pub fn new(action: Action, fetches: bool, form: u8, address: usize, len: usize) -> Self {
        let (kind, op, element) = match action {
            Action::Put => (0, 0, 0),
            Action::Get => (1, 0, 0),
            Action::Replace => (2, 0, 0),
            Action::Keep => (3, 0, 0),
            Action::CompareSwap => (4, 0, 0),
            Action::Reduce(op, element) => (5, op as u8, element as u8),
        };
        let (len, address) = ((len as u32).into(), (address as u64).into());
        Self { kind: kind | if fetches { FETCHES } else { 0 }, op, element, form, len, address }
    }

    pub fn layout(whole: usize, len: usize) -> Self {
        Self { kind: LAYOUT, ..Self::new(Action::Put, false, form::WHOLE, whole, len) }
    }

    #[inline(always)]
    pub fn fetches(&self) -> bool {
        self.kind & FETCHES != 0
    }

    #[inline(always)]
    pub fn action(&self) -> Option<Action> {
        Some(match self.kind & !FETCHES {
            0 => Action::Put,
            1 => Action::Get,
            2 => Action::Replace,
            3 => Action::Keep,
            4 if self.fetches() => Action::CompareSwap,
            5 => {
                let op = Op::try_read_from_bytes(&[self.op]).ok()?;
                let element = Element::try_read_from_bytes(&[self.element]).ok()?;
                Reduction::new(op, element).map(|_| Action::Reduce(op, element))?
            }
            _ => return None,
        })
    }
}
