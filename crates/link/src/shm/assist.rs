//! The target's part of a put or get in which both ranks make single copies.

use ferrule_base::{Action, LocalBuffer};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::direct::{self, Direct};
use super::errand::{Request, bytes_of};
use super::layout::View;

/// The unit of such a transfer.
pub const UNIT: usize = 8 << 10;
/// A shorter transfer is not worth two system calls.
pub const SHORTEST: usize = (32 << 10) + 1;
/// Either rank copies at most this many units at a time, so that the faster one gets more.
const LONGEST_STRIDE: usize = 64;

/// How many units to copy at a time. A lone transfer is halved; of several, each rank takes
/// whole ones, which saves calls.
pub fn stride(len: usize, is_alone: bool) -> usize {
    len.div_ceil(if is_alone { 2 * UNIT } else { UNIT }).min(LONGEST_STRIDE)
}

/// The prefix of a [`Kind::Assist`](super::piece::Kind::Assist) piece.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Assist {
    request: Request,
    /// The address of the origin's buffer.
    there: u64,
    stride: u32,
    is_put: u32,
}

impl Assist {
    pub fn new(request: Request, there: u64, stride: usize, is_put: bool) -> Self {
        Self { request, there, stride: stride as u32, is_put: is_put.into() }
    }

    pub fn is_needed(self, origin: View) -> bool {
        self.request.name.claim(origin).left().is_some()
    }

    /// Copies the next stride, and returns whether there may be more to do.
    pub fn copy_some(self, origin: View, direct: &Direct) -> bool {
        let Request { address, len, name } = self.request;
        let claim = name.claim(origin);
        let Some(units) = claim.take_first(self.stride as usize) else { return false };
        let bytes = bytes_of(units.clone(), UNIT, len as usize);
        let (offset, action) =
            (bytes.start as u64, if self.is_put == 1 { Action::Get } else { Action::Put });
        // SAFETY: only the kernel touches it. The origin could do the same by itself, and its
        // transfer cannot end before the units just taken are confirmed.
        let mut here = unsafe {
            LocalBuffer::new(
                action,
                direct::own_memory(address.wrapping_add(offset), bytes.len()),
                None,
            )
        };
        if direct.copy(&mut here, 0..bytes.len(), self.there.wrapping_add(offset)).is_err() {
            // The origin will meet the same fault, and report it.
            claim.give_back(units.len());
            return false;
        }
        claim.confirm(units.end);
        bytes.end < len as usize
    }
}
