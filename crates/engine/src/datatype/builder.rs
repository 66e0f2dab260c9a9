//! Turns a description into a layout with few loops and long blocks.

#![forbid(unsafe_code)]

use super::Layout;
use super::layout::Shape;
use super::tree::{Loop, Tree};

/// Why a description is no layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadLayout {
    #[error("a datatype reaches beyond the address space; check its counts and strides")]
    TooLarge,
    #[error("a datatype's description is damaged")]
    Malformed,
}

/// Takes an item's blocks in their packed order. Offsets count from the item's address, and are
/// those of the first turn of every open loop.
#[derive(Default)]
pub struct Builder {
    /// The bodies of the loops that are closed.
    closed: Vec<Loop>,
    /// The bodies so far of the item and of the loops that are open, outermost first.
    pending: Vec<Loop>,
    open: Vec<Open>,
    fault: Option<BadLayout>,
}

struct Open {
    count: usize,
    stride: isize,
    /// The lengths of the builder's lists when the loop began.
    pending: usize,
    closed: usize,
}

impl Builder {
    /// Adds `count` blocks of `len` bytes, `stride` bytes apart.
    pub fn blocks(&mut self, offset: isize, len: usize, count: usize, stride: isize) -> &mut Self {
        let block = Loop { count: 1, size: len, offset, ..Loop::default() };
        if product(len, count).is_none() {
            self.fail(BadLayout::TooLarge);
        } else if len > 0 && count > 0 {
            self.push(block.repeated(count, stride).expect("one block repeats as one loop"));
        }
        self
    }

    /// Repeats what is added until [`end`](Self::end) `count` times, `stride` bytes apart.
    pub fn begin(&mut self, count: usize, stride: isize) -> &mut Self {
        let (pending, closed) = (self.pending.len(), self.closed.len());
        self.open.push(Open { count, stride, pending, closed });
        self
    }

    pub fn end(&mut self) -> &mut Self {
        match self.open.pop() {
            None => self.fail(BadLayout::Malformed),
            Some(Open { count: 1, .. }) => {}
            Some(open) if open.count == 0 || open.pending == self.pending.len() => {
                self.pending.truncate(open.pending);
                self.closed.truncate(open.closed);
            }
            Some(open) => match self.close(open.pending, open.count, open.stride) {
                Some(closed) => self.push(closed),
                None => self.fail(BadLayout::TooLarge),
            },
        }
        self
    }

    /// The layout of items that follow each other at `extent` bytes.
    pub fn finish(&mut self, extent: isize) -> Result<Layout, BadLayout> {
        if let Some(fault) = self.fault.or(self.open.first().map(|_| BadLayout::Malformed)) {
            return Err(fault);
        }
        let item = match self.pending.is_empty() {
            true => Loop { count: 1, ..Loop::default() },
            false => self.close(0, 1, 0).ok_or(BadLayout::TooLarge)?,
        };
        self.closed.push(item);
        let loops = std::mem::take(&mut self.closed).into_boxed_slice();
        let bounds = Tree(&loops).bounds(&item).ok_or(BadLayout::TooLarge)?;
        Ok(Layout::new(Shape { item, size: item.total(), extent, bounds, loops }))
    }

    fn fail(&mut self, fault: BadLayout) {
        self.fault.get_or_insert(fault);
    }

    /// Adds to the innermost open body, where a block that touches the last one lengthens it.
    fn push(&mut self, new: Loop) {
        let is_block = |of: &Loop| of.is_leaf() && of.count == 1;
        let body = &mut self.pending[self.open.last().map_or(0, |open| open.pending)..];
        if let Some(last) = body.last_mut().filter(|last| is_block(last) && is_block(&new))
            && last.offset.checked_add_unsigned(last.size) == Some(new.offset)
            && let Some(size) = product(last.size + new.size, 1)
        {
            last.size = size;
        } else {
            self.pending.push(new);
        }
    }

    /// Makes a loop of the pending ones from `first` on, unless it is too large.
    fn close(&mut self, first: usize, count: usize, stride: isize) -> Option<Loop> {
        let mut body = self.pending.split_off(first);
        let size = body.iter().try_fold(0, |sum, inner| product(sum + inner.total(), 1))?;
        product(size, count)?;
        body.dedup_by(|next, last| continues(last, next));
        if let [only] = body[..]
            && let Some(merged) = only.repeated(count, stride)
        {
            return Some(merged);
        }
        let start = u32::try_from(self.closed.len()).ok()?;
        let mut before = 0;
        for inner in body {
            self.closed.push(Loop { before, ..inner });
            before += inner.total();
        }
        let end = u32::try_from(self.closed.len()).ok().filter(|&end| end < u32::MAX)?;
        Some(Loop { count, stride, size, body: (start, end), ..Loop::default() })
    }
}

/// Makes `next`'s blocks further turns of `last` if they keep its spacing, and says whether.
fn continues(last: &mut Loop, next: &Loop) -> bool {
    let Some(distance) = next.offset.checked_sub(last.offset) else { return false };
    let stride = if last.count > 1 { last.stride } else { distance };
    let fits = last.is_leaf()
        && next.is_leaf()
        && last.size == next.size
        && stride.checked_mul(last.count as isize) == Some(distance)
        && (next.count == 1 || next.stride == stride);
    if fits {
        (last.count, last.stride) = (last.count + next.count, stride);
    }
    fits
}

/// The size of `count` things, if memory could hold that. Two such sizes add without overflow.
#[inline(always)]
pub(super) fn product(size: usize, count: usize) -> Option<usize> {
    size.checked_mul(count).filter(|&total| total <= isize::MAX as usize)
}
