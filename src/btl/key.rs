//! The remote key that Open MPI copies to peers.
//!
//! osc/rdma keeps the keys of a dynamic window in a sorted table, and within a host passes a pointer
//! into the owner's own. While the owner attaches or detaches memory, that may lead to another
//! block's key, or to parts of two. So a window's key says which pages it is for, under a checksum.

use std::hash::BuildHasher;

use ferrule_base::{Access, RemoteAddress, Span};
use ferrule_engine::rma::{self, Handle, Registration};
use rustc_hash::FxBuildHasher;
use zerocopy::IntoBytes;

/// Open MPI may round a get outwards by this much.
const PAGE: u64 = 4096;

/// Open MPI's copies have no alignment.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub struct RemoteKey {
    handle: Handle,
    pages: [u64; 2],
    /// Zero unless the memory is a window's.
    checksum: u64,
}

/// What Open MPI holds for registered memory.
#[repr(C)]
pub struct Registered {
    /// First, where Open MPI copies it from.
    key: RemoteKey,
    pub registration: Registration,
}

impl Registered {
    pub fn new(registration: Registration, memory: Span, access: Access) -> Self {
        let (start, end) = (memory.address(), memory.address() + memory.len() as u64);
        let pages = [start / PAGE * PAGE, end.next_multiple_of(PAGE)];
        let mut key = RemoteKey { handle: registration.handle, pages, checksum: 0 };
        if rma::is_window(access) {
            key.checksum = key.sum();
        }
        Self { key, registration }
    }
}

impl RemoteKey {
    /// Copies a key that its owner may be overwriting.
    ///
    /// # Safety
    /// `raw` is null, or points to as many readable bytes as a key has.
    #[inline]
    pub unsafe fn read(raw: *const Self) -> Option<Self> {
        // SAFETY: the caller's promise; any bytes make a key.
        (!raw.is_null()).then(|| unsafe { raw.read_volatile() })
    }

    #[inline]
    fn sum(self) -> u64 {
        FxBuildHasher.hash_one((self.handle.as_bytes(), { self.pages })) | 1
    }

    #[inline]
    pub fn is_window(self) -> bool {
        self.checksum != 0
    }

    /// The way to `len` bytes at `address`. If the key is not theirs, the target has to find them.
    #[inline]
    pub fn at(self, address: u64, len: usize) -> RemoteAddress {
        let [start, end] = self.pages;
        let covers = start <= address && address.saturating_add(len as u64) <= end;
        let fits = !self.is_window() || covers && self.checksum == self.sum();
        if fits { self.handle } else { Handle::ANY_WINDOW }.at(address)
    }
}

#[cfg(test)]
mod tests {
    use ferrule_base::testing::Leaked;
    use zerocopy::FromBytes;

    use super::*;

    #[test]
    fn the_key_of_another_block_or_of_two_is_not_used() {
        let block = |mark: u8| {
            let memory = Leaked::new(vec![0; 4 * PAGE as usize]).span();
            let handle = Handle::read_from_bytes(&[mark; size_of::<Handle>()]).unwrap();
            let registered =
                Registered::new(Registration { handle, pin: None }, memory, Access::all());
            (registered.key, memory.address() + 2 * PAGE)
        };
        let ((own, address), (other, _)) = (block(1), block(2));
        assert_eq!(own.at(address, 8), own.handle.at(address));
        for wrong in [other, RemoteKey { handle: other.handle, ..own }] {
            assert_eq!(wrong.at(address, 8), Handle::ANY_WINDOW.at(address));
        }
    }
}
