//! The part of a put or get that streams through a ring, unit by unit, so that both cores copy.

use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::claim::Claim;
use super::direct;
use super::layout::{CLAIMS, View};
use super::outlet::Outlet;
use super::piece::{Kind, LINE, Piece};

/// Which of its origin's claims a transfer uses, and with which serial.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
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

/// A transfer's range in its target's memory, which is the prefix of a [`Kind::Pull`] piece. In a
/// [`Kind::Offer`], it is the range of the frame's body.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Request {
    pub address: u64,
    pub len: u64,
    pub name: Name,
}

/// The prefix of a piece that carries a unit.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Part {
    /// The unit's place in the target's memory.
    pub address: u64,
    pub name: Name,
}

impl Part {
    /// Writes a unit of a put, unless its origin has taken it back.
    pub fn store(self, origin: View, data: &[u8]) {
        let claim = self.name.claim(origin);
        // Units come in order and none is left out, so the first that is left is this one.
        if let Some(unit) = claim.take_first(1) {
            // SAFETY: a peer puts only once it has written to this process directly, and its put
            // cannot end before the unit just taken is confirmed.
            unsafe { direct::own_memory(self.address, data.len()).write(data) };
            claim.confirm(unit.end);
        }
    }
}

/// The size of a unit, which fits one piece in a grown ring of the rank that the data goes to.
pub fn unit_size(receiver: View) -> usize {
    (receiver.geometry.ring().longest_piece() - LINE).min(32 << 10)
}

pub fn bytes_of(units: Range<usize>, unit: usize, len: usize) -> Range<usize> {
    units.start * unit..len.min(units.end * unit)
}

/// Data that this rank streams: for a peer's get, or for a put of its own.
pub struct Errand {
    request: Request,
    claim: Claim,
    /// How many units of a put have left.
    sent: usize,
}

impl Errand {
    pub fn new(request: Request, origin: View) -> Self {
        Self { request, claim: request.name.claim(origin), sent: 0 }
    }

    /// Streams units of a get, or of the data of a `put`, while there is room. Returns how many, and
    /// whether the errand is over.
    pub fn run(&mut self, outlet: &mut Outlet, put: Option<&[u8]>) -> (usize, bool) {
        const MOST_PIECES: usize = 32;
        let Request { address, len, name } = self.request;
        let (unit, len) = (unit_size(outlet.view()), len as usize);
        let longest = LINE + unit.min(len);
        // Without a ring, a single copy beats the inbox.
        let Some(ring) = outlet.ring_for(longest) else { return (0, true) };
        for sent in 0..MOST_PIECES {
            if !ring.has_room(1, longest, longest) {
                return (sent, self.claim.left().is_none());
            }
            let Some(next) = self.next_unit(put.is_some()) else { return (sent, true) };
            let bytes = bytes_of(next..next + 1, unit, len);
            let part = Part { address: address + bytes.start as u64, name };
            let (kind, data) = match put {
                Some(data) => (Kind::Pushed, &data[bytes.clone()]),
                None => {
                    // SAFETY: a peer asks only once it has read this process directly, and its get
                    // cannot end before the unit just taken has arrived.
                    (Kind::Pulled, unsafe { direct::own_memory(part.address, bytes.len()).bytes() })
                }
            };
            assert!(ring.push(Piece::new(kind, 0, part.as_bytes(), data)));
            if bytes.end == len {
                return (sent + 1, true);
            }
        }
        (MOST_PIECES, false)
    }

    /// A get's unit is taken before it is read. A put's is taken by the target, when it arrives.
    fn next_unit(&mut self, is_put: bool) -> Option<usize> {
        if !is_put {
            return Some(self.claim.take_first(1)?.start);
        }
        self.claim.left().filter(|left| left.contains(&self.sent))?;
        self.sent += 1;
        Some(self.sent - 1)
    }
}
