//! A place in a buffer of items.

use std::ops::Range;
use std::ptr;

use super::Layout;
use super::copy::Copier;

/// Moves through the packed bytes of `count` items at an address. It keeps its layout alive.
#[derive(Debug)]
pub struct Walker {
    layout: Layout,
    /// An exposed address, since offsets from `MPI_BOTTOM` lead into any allocation.
    buffer: isize,
    count: usize,
    position: usize,
}

impl Walker {
    /// # Safety
    /// While the walker is used, the items' blocks stay mapped and nothing else writes them or
    /// borrows them mutably. If it unpacks, they are writable and nothing else uses them.
    #[inline(always)]
    pub unsafe fn new(buffer: *mut u8, count: usize, layout: Layout) -> Self {
        assert!(layout.size_of(count).is_some(), "a message is larger than the address space");
        Self { layout, buffer: buffer.expose_provenance() as isize, count, position: 0 }
    }

    /// The length of all the data, packed.
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.count * self.layout.size()
    }

    /// The packed bytes that are behind it.
    #[inline(always)]
    pub fn position(&self) -> usize {
        self.position
    }

    #[inline(always)]
    pub fn left(&self) -> usize {
        self.size() - self.position
    }

    /// Goes to any packed byte, or to the end. That costs nothing.
    #[inline(always)]
    pub fn seek(&mut self, position: usize) {
        self.position = position.min(self.size());
    }

    /// Packs as much as fits `to`, and returns how much that was.
    #[inline]
    pub fn pack(&mut self, to: &mut [u8]) -> usize {
        // SAFETY: the slice can be written.
        unsafe { self.pack_raw(to.as_mut_ptr(), to.len()) }
    }

    /// [`pack`](Self::pack), into memory that need not be initialised.
    ///
    /// # Safety
    /// `to` has `len` bytes that can be written, apart from the items.
    pub unsafe fn pack_raw(&mut self, to: *mut u8, len: usize) -> usize {
        let bytes = self.advance(len);
        // SAFETY: the promises of this caller and of `new`'s, and the blocks add up to `bytes`.
        let mut copier = unsafe { Copier::<true>::new(to) };
        self.layout.visit(self.buffer, self.count, bytes.clone(), &mut copier);
        bytes.len()
    }

    /// Unpacks as much of `from` as there is room for, and returns how much that was.
    pub fn unpack(&mut self, from: &[u8]) -> usize {
        let bytes = self.advance(from.len());
        // SAFETY: the promise of `new`'s caller. The blocks add up to `bytes`, and `from` is read.
        let mut copier = unsafe { Copier::<false>::new(from.as_ptr().cast_mut()) };
        self.layout.visit(self.buffer, self.count, bytes.clone(), &mut copier);
        bytes.len()
    }

    /// Moves past up to `len` bytes, gives `visit` the address and length of each of their
    /// [runs](Layout::runs), and returns their sum.
    pub fn runs(&mut self, len: usize, mut visit: impl FnMut(*mut u8, usize)) -> usize {
        let bytes = self.advance(len);
        let mut visit = |at: isize, len| visit(ptr::with_exposed_provenance_mut(at as usize), len);
        self.layout.visit(self.buffer, self.count, bytes.clone(), &mut visit);
        bytes.len()
    }

    /// Moves past the next run, or `most` bytes of it, and returns their address and length.
    /// Each call costs a search, which [`runs`](Self::runs) makes once.
    pub fn next_run(&mut self, most: usize) -> Option<(*mut u8, usize)> {
        (self.left() > 0).then(|| {
            let (at, rest) = self.locate(self.position);
            let len = self.advance(rest.len().min(most)).len();
            (ptr::with_exposed_provenance_mut(at as usize), len)
        })
    }

    /// How many of the next `most` bytes to take, so as to stop between basic elements. It stops a
    /// multiple of the largest element into a block, which splits none unless their sizes differ.
    pub fn whole_elements(&self, most: usize) -> usize {
        const LARGEST: usize = 32;
        match most {
            most if most < LARGEST || most >= self.left() => most.min(self.left()),
            most => most - self.locate(self.position + most).1.start % LARGEST,
        }
    }

    fn locate(&self, position: usize) -> (isize, Range<usize>) {
        self.layout.tree().locate(&self.layout.items(self.count), self.buffer, position)
    }

    #[inline(always)]
    fn advance(&mut self, len: usize) -> Range<usize> {
        let start = self.position;
        self.position += len.min(self.left());
        start..self.position
    }
}
