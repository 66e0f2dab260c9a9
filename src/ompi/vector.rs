//! Data in evenly spaced blocks, such as a matrix's column. Open MPI's convertor takes several
//! times as long to walk it.

use ferrule_base::Span;
use ferrule_engine::tagged::Walk;

use super::layout;
use super::messages::{RawDatatype, field};

const _: () = assert!(layout::ELEMENTS_USED_SIZE == 8 && layout::ELEMENT_COUNT_SIZE == 4);

/// The part of such data that has yet to be packed or unpacked.
#[derive(Clone, Copy)]
pub struct Vector {
    /// The current block, and how much of it is done.
    at: *mut u8,
    within: usize,
    block: usize,
    stride: isize,
    left: usize,
}

// SAFETY: the data belongs to one operation, whichever thread drives that.
unsafe impl Send for Vector {}

impl Vector {
    /// `count` items, if they are such data.
    ///
    /// # Safety
    /// The arguments are those of an MPI call on host memory, and the result is used only until
    /// that operation ends. The datatype need not last.
    pub unsafe fn new(buffer: *mut u8, count: usize, datatype: RawDatatype) -> Option<Self> {
        // SAFETY: the caller's promise, and the offsets come from the headers. A committed type's
        // description has as many elements as it says.
        unsafe {
            if *field::<usize>(datatype, layout::datatype_elements_used) != 1 {
                return None;
            }
            let element = *field::<RawDatatype>(datatype, layout::datatype_elements);
            let bound = |offset| *field::<isize>(datatype, offset);
            let size = *field::<usize>(datatype, layout::datatype_size);
            let blocks = *field::<u32>(element, layout::element_count) as usize;
            let first = *field::<isize>(element, layout::element_disp);
            let stride = match (blocks, count) {
                (1, _) => bound(layout::datatype_ub) - bound(layout::datatype_lb),
                (2.., 1) => *field(element, layout::element_extent),
                _ => return None,
            };
            let (block, last) = (size / blocks, first + (blocks as isize - 1) * stride);
            // The type's own bounds confirm how its description was read.
            let bounds = (bound(layout::datatype_true_lb), bound(layout::datatype_true_ub));
            let fits = block > 0 && bounds == (first.min(last), first.max(last) + block as isize);
            let at = buffer.wrapping_offset(first);
            fits.then_some(Self { at, within: 0, block, stride, left: count * size })
        }
    }
}

impl Walk for Vector {
    fn size(&self) -> usize {
        self.left
    }

    fn pack(&mut self, buffer: Span) -> usize {
        // SAFETY: a span is memory that can be written.
        unsafe { self.walk::<true>(buffer.start(), buffer.len()) }
    }

    fn unpack(&mut self, bytes: &[u8]) -> usize {
        // SAFETY: the slice is only read.
        unsafe { self.walk::<false>(bytes.as_ptr().cast_mut(), bytes.len()) }
    }
}

impl Vector {
    /// # Safety
    /// `packed` has `len` bytes of Ferrule's own, which are written if `PACK` and else read.
    unsafe fn walk<const PACK: bool>(&mut self, mut packed: *mut u8, len: usize) -> usize {
        let len = len.min(self.left);
        let rest = if self.within > 0 { len.min(self.block - self.within) } else { 0 };
        let (whole, start) = ((len - rest) / self.block, (len - rest) % self.block);
        // SAFETY: the three steps cover `len` bytes, which both sides have.
        unsafe {
            self.part::<PACK>(&mut packed, rest);
            // With a constant length, a block takes a move or two in place of a call.
            match self.block {
                4 => self.blocks::<PACK>(&mut packed, whole, 4),
                8 => self.blocks::<PACK>(&mut packed, whole, 8),
                16 => self.blocks::<PACK>(&mut packed, whole, 16),
                block => self.blocks::<PACK>(&mut packed, whole, block),
            }
            self.part::<PACK>(&mut packed, start);
        }
        self.left -= len;
        len
    }

    /// # Safety
    /// The current block and `packed` both have `len` more bytes.
    #[inline(always)]
    unsafe fn part<const PACK: bool>(&mut self, packed: &mut *mut u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { copy::<PACK>(self.at.wrapping_add(self.within), packed, len) };
        self.within += len;
        if self.within == self.block {
            (self.at, self.within) = (self.at.wrapping_offset(self.stride), 0);
        }
    }

    /// # Safety
    /// Both sides have `count` whole blocks, which are `block` long.
    #[inline(always)]
    unsafe fn blocks<const PACK: bool>(
        &mut self,
        packed: &mut *mut u8,
        count: usize,
        block: usize,
    ) {
        let (mut at, stride) = (self.at, self.stride);
        for _ in 0..count {
            // SAFETY: the caller's promise.
            unsafe { copy::<PACK>(at, packed, block) };
            at = at.wrapping_offset(stride);
        }
        self.at = at;
    }
}

/// # Safety
/// Both have `len` bytes, and the side that `PACK` makes the target can be written.
#[inline(always)]
unsafe fn copy<const PACK: bool>(spread: *mut u8, packed: &mut *mut u8, len: usize) {
    let (from, to) = if PACK { (spread, *packed) } else { (*packed, spread) };
    // SAFETY: the caller's promise.
    unsafe {
        Span::new(to, len).write(Span::new(from, len).bytes());
        *packed = packed.add(len);
    }
}
