//! The shared, unchanging form of a datatype.

use std::ops::Range;
use std::ptr::NonNull;

use ferrule_base::sync::Amount;

use super::Builder;
use super::builder::product;
use super::tree::{Loop, Tree, Visitor, spread};

/// Where the bytes of one item lie, and how far apart items are. Clones share one description.
///
/// It is an `Arc` whose count takes no atomic operation unless the job is threaded, so it is for
/// the threads that call MPI.
pub struct Layout(NonNull<(Amount, Shape)>);

// SAFETY: the shape never changes, and `Amount` is atomic whenever threads run at once.
unsafe impl Send for Layout {}
// SAFETY: as for `Send`.
unsafe impl Sync for Layout {}

#[derive(Debug)]
pub(super) struct Shape {
    pub item: Loop,
    pub size: usize,
    pub extent: isize,
    pub bounds: Range<isize>,
    /// Every body, and then `item` again.
    pub loops: Box<[Loop]>,
}

impl Layout {
    pub(super) fn new(shape: Shape) -> Self {
        Self(Box::leak(Box::new((Amount::new(1), shape))).into())
    }

    /// Items of `len` bytes with nothing between them.
    pub fn bytes(len: usize) -> Self {
        Builder::default().blocks(0, len, 1, 0).finish(len as isize).expect("a size in memory")
    }

    #[inline(always)]
    fn shared(&self) -> &(Amount, Shape) {
        // SAFETY: the box lives until the count of layouts that point at it reaches zero.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    pub(super) fn shape(&self) -> &Shape {
        &self.shared().1
    }

    #[inline(always)]
    pub(super) fn tree(&self) -> Tree<'_> {
        Tree(&self.shape().loops)
    }

    /// Whether the two are clones.
    #[inline(always)]
    pub fn is(&self, other: &Self) -> bool {
        self.0 == other.0
    }

    /// The packed bytes of one item.
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.shape().size
    }

    /// The packed bytes of `count` items, if memory could hold them.
    #[inline(always)]
    pub fn size_of(&self, count: usize) -> Option<usize> {
        product(self.size(), count)
    }

    /// The distance from one item to the next.
    #[inline(always)]
    pub fn extent(&self) -> isize {
        self.shape().extent
    }

    /// The offsets from the first item's address within which `count` items lie, unless they or
    /// the size overflow. It is `0..0` if there is no data.
    pub fn bounds(&self, count: usize) -> Option<Range<isize>> {
        match self.size_of(count)? {
            0 => Some(0..0),
            _ => spread(self.shape().bounds.clone(), count, self.extent()),
        }
    }

    /// The offset of `count` items' data, if it is in one piece.
    #[inline]
    pub fn contiguous(&self, count: usize) -> Option<isize> {
        if self.size_of(count)? == 0 {
            return Some(0);
        }
        let all = self.items(count);
        (all.is_leaf() && all.count == 1).then_some(all.offset)
    }

    /// Gives `visit` the offset and length of each run that holds some of the packed `bytes` of
    /// `count` items, in order. Runs may touch, and only the range's ends split a basic element.
    pub fn runs(&self, count: usize, bytes: Range<usize>, mut visit: impl FnMut(isize, usize)) {
        assert!(self.size_of(count).is_some_and(|size| bytes.end <= size));
        self.visit(0, count, bytes, &mut visit);
    }

    /// `count` items as one loop. Their size must fit, and not be zero.
    #[inline(always)]
    pub(super) fn items(&self, count: usize) -> Loop {
        let Shape { item, size, extent, ref loops, .. } = *self.shape();
        item.repeated(count, extent).unwrap_or_else(|| {
            let body = (loops.len() as u32 - 1, loops.len() as u32);
            Loop { count, stride: extent, size, body, ..Loop::default() }
        })
    }

    /// `bytes` must lie within the size of `count` items.
    #[inline(always)]
    pub(super) fn visit(
        &self,
        base: isize,
        count: usize,
        bytes: Range<usize>,
        visitor: &mut impl Visitor,
    ) {
        if bytes.is_empty() {
            return;
        }
        let all = self.items(count);
        if bytes.len() == all.total() {
            self.tree().turns(&all, base, all.count, visitor);
        } else {
            self.tree().part(&all, base, bytes, visitor);
        }
    }

    #[cold]
    fn free(&mut self) {
        // SAFETY: `new` leaked the box, and `drop` found that no other layout points at it.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl Clone for Layout {
    #[inline(always)]
    fn clone(&self) -> Self {
        self.shared().0.add(1);
        Self(self.0)
    }
}

impl Drop for Layout {
    #[inline(always)]
    fn drop(&mut self) {
        if self.shared().0.update(|holders| Some(holders - 1)) == Some(1) {
            self.free();
        }
    }
}

impl std::fmt::Debug for Layout {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.shape().fmt(formatter)
    }
}
