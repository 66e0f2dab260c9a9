//! Memory for the longer packets that are kept until they are acknowledged.
//!
//! Such a packet is made in a buffer that the wire lent, and leaves from there. When those are all
//! taken it is made on the heap and the wire copies it, so silent peers starve nobody.

use std::ops::{Deref, DerefMut};

/// The packets kept for all peers together, beyond a few for each.
const BUDGET: usize = 4096;
/// The heap buffers that are kept for reuse.
const SPARE: usize = 512;

#[derive(Debug)]
pub enum Buffer {
    Lent(&'static mut [u8]),
    Heap(Box<[u8]>),
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Lent(bytes) => bytes,
            Self::Heap(bytes) => bytes,
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Lent(bytes) => bytes,
            Self::Heap(bytes) => bytes,
        }
    }
}

#[derive(Default)]
pub struct Pool {
    lent: Vec<&'static mut [u8]>,
    heap: Vec<Box<[u8]>>,
    /// The packets that are kept for all peers, with a buffer or without.
    pub kept: usize,
}

impl Pool {
    /// A buffer of at least `len` bytes.
    pub fn take(&mut self, len: usize) -> Buffer {
        if let Some(lent) = self.lent.pop_if(|lent| lent.len() >= len) {
            return Buffer::Lent(lent);
        }
        let spare = self.heap.pop().filter(|spare| spare.len() >= len);
        Buffer::Heap(spare.unwrap_or_else(|| vec![0; len].into()))
    }

    pub fn give(&mut self, buffer: Buffer) {
        match buffer {
            Buffer::Lent(lent) => self.lent.push(lent),
            Buffer::Heap(heap) if self.heap.len() < SPARE => self.heap.push(heap),
            Buffer::Heap(_) => {}
        }
    }

    #[inline(always)]
    pub fn is_spent(&self) -> bool {
        self.kept >= BUDGET
    }
}
