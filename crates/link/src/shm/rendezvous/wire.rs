//! The fragments of the rendezvous.

#![forbid(unsafe_code)]

use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::shm::claim::Claim;
use crate::shm::fragment::{Fragment, Kind};
use crate::shm::layout::{CLAIMS, View};

/// Asks the target to stream a get: a [`Request`].
pub const STREAM_REQUEST: u16 = 0;
/// A unit of a get: a [`Unit`] and its data.
pub const GET_DATA: u16 = 1;
/// A unit of a put, likewise.
pub const PUT_DATA: u16 = 2;
/// Asks the target to make single copies too: a [`CopyRequest`].
pub const COPY_REQUEST: u16 = 3;
/// Its sender would rather get long bodies than be sent them.
pub const WANTS_RTS: u16 = 4;
/// A request to send: an [`Rts`], and the head of a bulk frame whose body the receiver gets.
pub const RTS: u16 = 5;

/// What a receiver confirms in the claim of an [`Rts`] once it has the body.
pub const FETCHED: usize = 1;
/// It cannot reach the body, and expects a bulk frame with that, whose head is the [`Name`].
pub const DECLINED: usize = 2;

/// The unit of a transfer in which both ranks make single copies.
pub const COPY_UNIT: usize = 8 << 10;

#[inline(always)]
pub fn fragment<'a>(
    label: u16,
    prefix: &'a (impl IntoBytes + Immutable),
    body: &'a [u8],
) -> Fragment<'a> {
    Fragment::new(Kind::Upper, label, prefix.as_bytes(), body)
}

/// Which of its origin's claims a transfer uses, and with which serial.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Name(u64);

impl Name {
    pub fn new(index: usize, serial: u64) -> Self {
        Self(serial * CLAIMS as u64 + index as u64)
    }

    pub fn index(self) -> usize {
        self.0 as usize % CLAIMS
    }

    pub fn claim(self, origin: View) -> Claim {
        origin.claim(self.index(), self.0 / CLAIMS as u64)
    }
}

/// A transfer's range in its target's memory, or that of a body in its sender's.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Request {
    pub address: u64,
    pub len: u64,
    pub name: Name,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Unit {
    /// In the target's memory.
    pub address: u64,
    pub name: Name,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CopyRequest {
    pub request: Request,
    /// The address of the origin's buffer.
    pub there: u64,
    /// The units to copy at a time.
    pub stride: u32,
    pub is_put: u32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Rts {
    pub body: Request,
    pub label: u64,
}

/// The bytes in these `units` of a transfer of `len` bytes.
pub fn bytes_of(units: Range<usize>, unit: usize, len: usize) -> Range<usize> {
    units.start * unit..len.min(units.end * unit)
}
