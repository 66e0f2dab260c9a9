//! The arguments of a collective: packed bytes, and an operation on them.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

/// A reduction. It is associative.
#[derive(Clone, Copy)]
pub struct Op<'a> {
    /// The packed bytes of one element, at most [`LARGEST_ELEMENT`](super::LARGEST_ELEMENT).
    pub element: usize,
    pub commutes: bool,
    /// Computes `right = left op right`, for equally many elements and at least one.
    pub apply: &'a dyn Fn(&[u8], &mut [u8]),
}

impl Op<'_> {
    /// For a barrier, which is an allreduce of nothing.
    pub const NONE: Op<'static> = Op { element: 1, commutes: true, apply: &|_, _| {} };

    #[inline(always)]
    pub(super) fn prepend(&self, left: &[u8], right: &mut [u8]) {
        if !right.is_empty() {
            (self.apply)(left, right);
        }
    }

    /// Takes one more operand into a result that is built from the last operand to the first.
    #[inline(always)]
    pub(super) fn fold(&self, operand: &[u8], result: &mut [u8], is_last: bool) {
        if is_last { copy(operand, result) } else { self.prepend(operand, result) }
    }

    /// Leaves the two combined in `mine`. Both sides of an exchange make the very same call.
    pub(super) fn merge(&self, mine: &mut [u8], theirs: &mut [u8], theirs_is_left: bool) {
        if theirs_is_left {
            self.prepend(theirs, mine);
        } else {
            self.prepend(mine, theirs);
            copy(theirs, mine);
        }
    }

    /// The most whole elements in `bytes`, and at least one.
    #[inline(always)]
    pub(super) fn whole(&self, bytes: usize) -> usize {
        (bytes - bytes % self.element).max(self.element)
    }

    /// One of `parts` nearly equal parts of `len` bytes.
    pub(super) fn share(&self, len: usize, part: usize, parts: usize) -> Range<usize> {
        let cut = |part: usize| len / self.element * part / parts * self.element;
        cut(part)..cut(part + 1)
    }
}

/// Copies to the start of `to`.
#[inline(always)]
pub(super) fn copy(from: &[u8], to: &mut [u8]) {
    ferrule_base::Span::copy(from, to);
}

/// The part with this index of `len` bytes that are cut every `size`. Those past the end are empty.
#[inline(always)]
pub(super) fn chunk(len: usize, size: usize, index: usize) -> Range<usize> {
    (index * size).min(len)..((index + 1) * size).min(len)
}

/// A rank's side of a reduction.
pub struct Operands<'a> {
    /// `None` if the input is in `output`.
    pub input: Option<&'a [u8]>,
    /// Empty on a rank that gets no result.
    pub output: &'a mut [u8],
}

impl Operands<'_> {
    #[inline(always)]
    pub(super) fn input(&self) -> &[u8] {
        self.input.unwrap_or(self.output)
    }
}

/// One of MPI's arrays of counts or displacements.
#[derive(Clone, Copy)]
pub enum Numbers<'a> {
    Narrow(&'a [i32]),
    Wide(&'a [isize]),
}

impl Numbers<'_> {
    #[inline(always)]
    pub fn at(self, index: usize) -> isize {
        match self {
            Self::Narrow(numbers) => numbers[index] as isize,
            Self::Wide(numbers) => numbers[index],
        }
    }
}

/// Where the block of each rank lies in a buffer.
#[derive(Clone, Copy)]
pub enum Shape<'a> {
    /// They have this length, and follow each other.
    Even(usize),
    /// They follow each other, and these are their starts and the end.
    Packed(&'a [usize]),
    /// MPI's arrays, in units of some bytes.
    Listed { counts: Numbers<'a>, starts: Numbers<'a>, unit: usize },
}

impl Shape<'_> {
    #[inline(always)]
    fn locate(self, rank: usize) -> (isize, usize) {
        match self {
            Self::Even(len) => ((rank * len) as isize, len),
            Self::Packed(starts) => (starts[rank] as isize, starts[rank + 1] - starts[rank]),
            Self::Listed { counts, starts, unit } => {
                (starts.at(rank) * unit as isize, counts.at(rank) as usize * unit)
            }
        }
    }
}

/// A buffer with one block for each rank.
pub struct Blocks<'a> {
    base: *mut u8,
    ranks: usize,
    shape: Shape<'a>,
    memory: PhantomData<&'a mut [u8]>,
}

impl<'a> Blocks<'a> {
    /// # Safety
    /// The blocks are valid for `'a`, and nothing else writes them. If the result is used mutably,
    /// they are writable, do not overlap, and nothing else reads them.
    #[inline(always)]
    pub unsafe fn new(base: *mut u8, ranks: usize, shape: Shape<'a>) -> Self {
        Self { base, ranks, shape, memory: PhantomData }
    }

    /// Blocks that follow each other from these `starts`, the last of which is the end.
    pub fn packed(bytes: &'a mut [u8], starts: &'a [usize]) -> Self {
        assert!(starts.is_sorted() && starts.last().is_some_and(|&end| end <= bytes.len()));
        // SAFETY: the blocks were just found to lie within `bytes`, one after the other.
        unsafe { Self::new(bytes.as_mut_ptr(), starts.len() - 1, Shape::Packed(starts)) }
    }

    #[inline(always)]
    fn locate(&self, rank: usize) -> (*mut u8, usize) {
        assert!(rank < self.ranks);
        match self.shape.locate(rank) {
            (_, 0) => (std::ptr::dangling_mut(), 0),
            (start, len) => (self.base.wrapping_offset(start), len),
        }
    }

    #[inline(always)]
    pub fn get(&self, rank: usize) -> &[u8] {
        let (start, len) = self.locate(rank);
        // SAFETY: the promise of `new`'s caller.
        unsafe { slice::from_raw_parts(start, len) }
    }

    #[inline(always)]
    pub fn get_mut(&mut self, rank: usize) -> &mut [u8] {
        let (start, len) = self.locate(rank);
        // SAFETY: the promise of `new`'s caller.
        unsafe { slice::from_raw_parts_mut(start, len) }
    }

    /// The blocks of these ranks at once.
    pub(super) fn several_mut(
        &mut self,
        ranks: &[usize],
    ) -> impl Iterator<Item = (usize, &mut [u8])> {
        assert!(ranks.is_sorted_by(|a, b| a < b));
        ranks.iter().map(|&rank| {
            let (start, len) = self.locate(rank);
            // SAFETY: the promise of `new`'s caller, and no rank comes twice.
            (rank, unsafe { slice::from_raw_parts_mut(start, len) })
        })
    }
}
