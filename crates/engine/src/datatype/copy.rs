//! The inner loops of packing and unpacking.

use std::ptr;

use super::tree::{Loop, Tree, Visitor};

/// Turns that are this short and this close together are copied a field at a time.
const RECORD: usize = 256;
/// How many such turns at once. They stay in the first-level cache from field to field.
const BATCH: usize = 32;

/// Copies the blocks that it visits to packed memory if `PACK`, and else from there.
pub(super) struct Copier<const PACK: bool> {
    packed: *mut u8,
}

impl<const PACK: bool> Copier<PACK> {
    /// # Safety
    /// It visits only blocks that are mapped, and `packed` has as many bytes as they do, apart from
    /// them. The side that `PACK` makes the target can be written.
    #[inline(always)]
    pub unsafe fn new(packed: *mut u8) -> Self {
        Self { packed }
    }

    /// Copies `count` blocks, each side with its own stride.
    #[inline(always)]
    fn copy(&self, (at, stride): (isize, isize), step: usize, len: usize, count: usize) {
        let spread = (ptr::with_exposed_provenance_mut(at as usize), stride);
        let packed = (self.packed, step as isize);
        let (from, to) = if PACK { (spread, packed) } else { (packed, spread) };
        // SAFETY: the promise of `new`'s caller. These are visited blocks and their packed places.
        unsafe { strided(from.0, from.1, to.0, to.1, len, count) }
    }
}

impl<const PACK: bool> Visitor for Copier<PACK> {
    #[inline(always)]
    fn block(&mut self, at: isize, len: usize) {
        let spread = ptr::with_exposed_provenance_mut(at as usize);
        let (from, to) = if PACK { (spread, self.packed) } else { (self.packed, spread) };
        // SAFETY: the promise of `new`'s caller, and each arm's lengths suit it.
        unsafe {
            match len {
                8..=16 => ends::<8>(from, to, len),
                4..8 => ends::<4>(from, to, len),
                17..=32 => ends::<16>(from, to, len),
                _ => ptr::copy_nonoverlapping(from, to, len),
            }
        }
        self.packed = self.packed.wrapping_add(len);
    }

    #[inline(always)]
    fn blocks(&mut self, at: isize, len: usize, count: usize, stride: isize) {
        match count {
            1 => self.block(at, len),
            2 => {
                self.block(at, len);
                self.block(at.wrapping_add(stride), len);
            }
            _ => {
                self.copy((at, stride), len, len, count);
                self.packed = self.packed.wrapping_add(len * count);
            }
        }
    }

    /// An array of small records has few blocks to a turn, so it pays to exchange the loops.
    #[inline(always)]
    fn turns(&mut self, tree: Tree, outer: &Loop, mut base: isize, mut count: usize) -> bool {
        let Loop { size, stride, .. } = *outer;
        if count < 4 || size > RECORD || stride.unsigned_abs() > RECORD {
            return false;
        }
        while count > 0 {
            let batch = count.min(BATCH);
            let first = Self { packed: self.packed };
            tree.each(tree.body(outer), base, &mut Fields { first, batch, size, stride });
            self.packed = self.packed.wrapping_add(batch * size);
            base = base.wrapping_add(batch as isize * stride);
            count -= batch;
        }
        true
    }
}

/// Visits the first of `batch` turns, and copies each of its blocks in all of them.
struct Fields<const PACK: bool> {
    first: Copier<PACK>,
    batch: usize,
    size: usize,
    stride: isize,
}

impl<const PACK: bool> Visitor for Fields<PACK> {
    #[inline(always)]
    fn block(&mut self, at: isize, len: usize) {
        self.first.copy((at, self.stride), self.size, len, self.batch);
        self.first.packed = self.first.packed.wrapping_add(len);
    }
}

/// Copies `count` blocks of `len` bytes, which is not zero. The length is looked at once, so that
/// a short block takes a move or two in place of a call.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`], of every block.
#[inline(never)]
unsafe fn strided(
    mut from: *const u8,
    from_stride: isize,
    mut to: *mut u8,
    to_stride: isize,
    len: usize,
    count: usize,
) {
    macro_rules! each {
        ($copy:expr, $len:expr) => {
            for _ in 0..count {
                $copy(from, to, $len);
                (from, to) = (from.wrapping_offset(from_stride), to.wrapping_offset(to_stride));
            }
        };
    }
    // SAFETY: the caller's promise, and each arm's lengths suit it.
    unsafe {
        match len {
            1 => each!(ptr::copy_nonoverlapping, 1),
            4 => each!(ptr::copy_nonoverlapping, 4),
            8 => each!(ptr::copy_nonoverlapping, 8),
            16 => each!(ptr::copy_nonoverlapping, 16),
            2 | 3 => each!(ends::<2>, len),
            5..8 => each!(ends::<4>, len),
            9..16 => each!(ends::<8>, len),
            17..=32 => each!(ends::<16>, len),
            33..=64 => each!(ends::<32>, len),
            65..=128 => each!(ends::<64>, len),
            _ => each!(ptr::copy_nonoverlapping, len),
        }
    }
}

/// Covers from `N` to `2 * N` bytes with `N` at each end.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`], and `len` is in that range.
#[inline(always)]
unsafe fn ends<const N: usize>(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        ptr::copy_nonoverlapping(from, to, N);
        ptr::copy_nonoverlapping(from.add(len - N), to.add(len - N), N);
    }
}
