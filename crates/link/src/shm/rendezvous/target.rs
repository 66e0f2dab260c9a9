//! What a target does to its own memory for a peer's put or get, and the streaming of units.
//!
//! A peer asks only once it has read and written this process directly, and so could do all of this
//! by itself. It names memory that it was given, and its transfer cannot end while the target holds
//! a unit of it.

use ferrule_base::{Action, LocalBuffer, Span};

use super::wire::{self, COPY_UNIT, CopyRequest, GET_DATA, PUT_DATA, Request, Unit, bytes_of};
use crate::shm::claim::Claim;
use crate::shm::endpoint::Endpoint;
use crate::shm::fragment::LINE;
use crate::shm::layout::View;
use crate::shm::transport::Neighbour;
use crate::shm::tuning::LONGEST_FRAGMENT;

/// # Safety
/// The range is that of units which were just taken, and is not used once they are confirmed.
unsafe fn own_memory(address: u64, len: usize) -> Span {
    // SAFETY: the caller's promise, and see the module's documentation.
    unsafe { Span::new(std::ptr::with_exposed_provenance_mut(address as usize), len) }
}

/// Writes a unit of a put, unless its origin has taken it back.
pub fn store(unit: Unit, origin: View, data: &[u8]) {
    let claim = unit.name.claim(origin);
    // Units come in order and none is left out, so the first that is left is this one.
    if let Some(taken) = claim.take_first(1) {
        // SAFETY: the unit is confirmed only below.
        unsafe { own_memory(unit.address, data.len()).write(data) };
        claim.confirm(taken.end);
    }
}

/// Makes the next single copy for `origin`, and returns whether there may be more to do.
pub fn copy_some(asked: CopyRequest, origin: &Neighbour) -> bool {
    let Request { address, len, name } = asked.request;
    let claim = name.claim(origin.view);
    let Some(units) = claim.take_first(asked.stride as usize) else { return false };
    let bytes = bytes_of(units.clone(), COPY_UNIT, len as usize);
    let (here, there) = [address, asked.there].map(|it| it.wrapping_add(bytes.start as u64)).into();
    let action = if asked.is_put == 1 { Action::Get } else { Action::Put };
    // SAFETY: the units are confirmed only below.
    let mut local = unsafe { LocalBuffer::new(action, own_memory(here, bytes.len()), None) };
    if origin.single_copy.copy(&mut local, 0..bytes.len(), there).is_err() {
        // The origin may reach what this rank cannot, and knows what to do if not.
        claim.give_back(units.len());
        return false;
    }
    claim.confirm(units.end);
    bytes.end < len as usize
}

/// The unit of a stream, which fits one fragment in a grown ring of the rank that the data goes to.
pub fn stream_unit(receiver: View) -> usize {
    (receiver.geometry.ring().longest_fragment() - LINE).min(LONGEST_FRAGMENT)
}

/// Data that this rank sends through a ring, unit by unit: for a peer's get, or a put of its own.
pub struct Stream {
    request: Request,
    claim: Claim,
    unit: usize,
    /// How many units of a put have left.
    sent: usize,
}

impl Stream {
    pub fn new(request: Request, origin: View, receiver: View) -> Self {
        Self { request, claim: request.name.claim(origin), unit: stream_unit(receiver), sent: 0 }
    }

    /// Sends units of a get, or of the data of a `put`, while there is room. Returns how many, and
    /// whether the stream is over.
    pub fn run(&mut self, to: &mut Endpoint, put: Option<&[u8]>) -> (usize, bool) {
        const MOST_FRAGMENTS: usize = 32;
        let (Request { address, name, .. }, len) = (self.request, self.request.len as usize);
        let longest = LINE + self.unit.min(len);
        // Without a ring, a single copy beats the inbox.
        let Some(ring) = to.ring_for_stream(longest) else { return (0, true) };
        for sent in 0..MOST_FRAGMENTS {
            if !ring.has_room(1, longest, longest) {
                return (sent, self.claim.left().is_none());
            }
            let Some(next) = self.next_unit(put.is_some()) else { return (sent, true) };
            let bytes = bytes_of(next..next + 1, self.unit, len);
            let unit = Unit { address: address + bytes.start as u64, name };
            let (label, data) = match put {
                Some(data) => (PUT_DATA, &data[bytes.clone()]),
                // SAFETY: the get cannot end before the unit just taken has arrived.
                None => (GET_DATA, unsafe { own_memory(unit.address, bytes.len()).bytes() }),
            };
            assert!(ring.push(wire::fragment(label, &unit, data)));
            if bytes.end == len {
                return (sent + 1, true);
            }
        }
        (MOST_FRAGMENTS, false)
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
