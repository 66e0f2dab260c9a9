//! Memory for the packets that are kept until they are acknowledged.
//!
//! A long packet is made in a buffer that the wire lent, and leaves from there. When those are all
//! taken it is made on the heap and the wire copies it, so silent peers starve nobody.

use std::ops::{Deref, DerefMut};

use super::MIN_MTU;

/// The packets kept for all peers together, beyond a few for each.
const BUDGET: usize = 4096;
/// The heap buffers of each size that are kept for reuse.
const SPARE: usize = 512;

/// Room for a packet that fits every MTU.
pub type Short = Box<[u8; MIN_MTU as usize]>;

#[derive(Debug)]
pub enum Buffer {
    Short(Short),
    Lent(&'static mut [u8]),
    Heap(Box<[u8]>),
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Short(bytes) => &bytes[..],
            Self::Lent(bytes) => bytes,
            Self::Heap(bytes) => bytes,
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Short(bytes) => &mut bytes[..],
            Self::Lent(bytes) => bytes,
            Self::Heap(bytes) => bytes,
        }
    }
}

#[derive(Default)]
pub struct Pool {
    short: Vec<Short>,
    lent: Vec<&'static mut [u8]>,
    heap: Vec<Box<[u8]>>,
    in_use: usize,
}

impl Pool {
    pub fn lend(&mut self, buffer: &'static mut [u8]) {
        self.lent.push(buffer);
    }

    #[inline(always)]
    pub fn take_short(&mut self) -> Short {
        #[cold]
        fn make() -> Short {
            Box::new([0; _])
        }

        self.in_use += 1;
        self.short.pop().unwrap_or_else(make)
    }

    /// A buffer of at least `len` bytes.
    pub fn take(&mut self, len: usize) -> Buffer {
        if len <= MIN_MTU.into() {
            return Buffer::Short(self.take_short());
        }
        self.in_use += 1;
        if let Some(lent) = self.lent.pop_if(|lent| lent.len() >= len) {
            return Buffer::Lent(lent);
        }
        let spare = self.heap.pop().filter(|spare| spare.len() >= len);
        Buffer::Heap(spare.unwrap_or_else(|| vec![0; len].into()))
    }

    #[inline(always)]
    pub fn give(&mut self, buffer: Buffer) {
        self.in_use -= 1;
        match buffer {
            Buffer::Short(short) if self.short.len() < SPARE => self.short.push(short),
            buffer => self.give_other(buffer),
        }
    }

    #[inline(never)]
    fn give_other(&mut self, buffer: Buffer) {
        match buffer {
            Buffer::Lent(lent) => self.lent.push(lent),
            Buffer::Heap(heap) if self.heap.len() < SPARE => self.heap.push(heap),
            Buffer::Short(_) | Buffer::Heap(_) => {}
        }
    }

    pub fn in_use(&self) -> usize {
        self.in_use
    }

    #[inline(always)]
    pub fn is_spent(&self) -> bool {
        self.in_use >= BUDGET
    }
}
