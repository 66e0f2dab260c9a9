//! Nested loops of blocks, and the way through any range of their packed bytes.
//!
//! No loop is empty, and only the outermost may have a single turn. So each level at least doubles
//! the size, and the recursion here is at most 65 deep. A walk keeps no stack: it finds its place
//! again from the packed offset, by a division and a binary search at each level.

#![forbid(unsafe_code)]

use std::ops::Range;

/// `count` turns, `stride` bytes apart. Each is one block, or else the loops of `body` in order.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Loop {
    pub count: usize,
    pub stride: isize,
    /// The packed bytes of one turn.
    pub size: usize,
    /// Where the block lies in the first turn of this loop and of all those around it.
    pub offset: isize,
    /// The packed bytes that precede this loop in a turn of the one around it.
    pub before: usize,
    /// The start and end of a range of the [`Tree`].
    pub body: (u32, u32),
}

impl Loop {
    #[inline(always)]
    pub fn is_leaf(&self) -> bool {
        self.body.1 == 0
    }

    #[inline(always)]
    pub fn total(&self) -> usize {
        self.count * self.size
    }

    /// This loop `count` times over, if that needs no second loop. The total size must fit.
    #[inline(always)]
    pub fn repeated(mut self, count: usize, stride: isize) -> Option<Self> {
        if count == 1 {
            return Some(self);
        } else if self.count == 1 {
            self.stride = stride;
        } else if self.stride.checked_mul(self.count as isize) != Some(stride) {
            return None;
        }
        self.count *= count;
        if self.is_leaf() && self.stride == self.size as isize {
            (self.count, self.size) = (1, self.total());
        }
        Some(self)
    }

    #[inline(always)]
    fn after(&self, turns: usize, base: isize) -> isize {
        base.wrapping_add(self.stride.wrapping_mul(turns as isize))
    }
}

/// Takes blocks in their packed order.
pub(super) trait Visitor {
    fn block(&mut self, at: isize, len: usize);

    #[inline(always)]
    fn blocks(&mut self, mut at: isize, len: usize, count: usize, stride: isize) {
        for _ in 0..count {
            self.block(at, len);
            at = at.wrapping_add(stride);
        }
    }

    /// May take whole turns of a loop with a body in a way of its own, and says whether it did.
    #[inline(always)]
    fn turns(&mut self, _tree: Tree, _outer: &Loop, _base: isize, _count: usize) -> bool {
        false
    }
}

impl<F: FnMut(isize, usize)> Visitor for F {
    #[inline(always)]
    fn block(&mut self, at: isize, len: usize) {
        self(at, len);
    }
}

/// The loops that bodies refer to.
#[derive(Clone, Copy)]
pub(super) struct Tree<'a>(pub &'a [Loop]);

impl<'a> Tree<'a> {
    #[inline(always)]
    pub fn body(self, outer: &Loop) -> &'a [Loop] {
        &self.0[outer.body.0 as usize..outer.body.1 as usize]
    }

    /// The offsets that a loop touches, unless they overflow.
    pub fn bounds(self, of: &Loop) -> Option<Range<isize>> {
        let mut turn = Range { start: isize::MAX, end: isize::MIN };
        if of.is_leaf() {
            turn = of.offset..of.offset.checked_add_unsigned(of.size)?;
        }
        for inner in self.body(of) {
            let inner = self.bounds(inner)?;
            turn = turn.start.min(inner.start)..turn.end.max(inner.end);
        }
        spread(turn, of.count, of.stride)
    }

    /// Visits the first `count` turns.
    #[inline(always)]
    pub fn turns(self, of: &Loop, base: isize, count: usize, visitor: &mut impl Visitor) {
        if of.is_leaf() {
            visitor.blocks(base.wrapping_add(of.offset), of.size, count, of.stride);
        } else {
            self.nested(of, base, count, visitor);
        }
    }

    #[inline(never)]
    fn nested(self, of: &Loop, mut base: isize, count: usize, visitor: &mut impl Visitor) {
        if !visitor.turns(self, of, base, count) {
            let body = self.body(of);
            for _ in 0..count {
                self.each(body, base, visitor);
                base = of.after(1, base);
            }
        }
    }

    #[inline(always)]
    pub fn each(self, loops: &[Loop], base: isize, visitor: &mut impl Visitor) {
        for inner in loops {
            self.turns(inner, base, inner.count, visitor);
        }
    }

    /// Visits a range of a loop's packed bytes, which is not empty.
    #[inline(never)]
    pub fn part(self, of: &Loop, base: isize, bytes: Range<usize>, visitor: &mut impl Visitor) {
        let (mut turn, start) = (bytes.start / of.size, bytes.start % of.size);
        let (last, end) = (bytes.end / of.size, bytes.end % of.size);
        if turn == last {
            return self.within_turn(of, of.after(turn, base), start..end, visitor);
        }
        if start > 0 {
            self.within_turn(of, of.after(turn, base), start..of.size, visitor);
            turn += 1;
        }
        self.turns(of, of.after(turn, base), last - turn, visitor);
        if end > 0 {
            self.within_turn(of, of.after(last, base), 0..end, visitor);
        }
    }

    fn within_turn(self, of: &Loop, base: isize, bytes: Range<usize>, visitor: &mut impl Visitor) {
        if of.is_leaf() {
            let at = base.wrapping_add(of.offset).wrapping_add_unsigned(bytes.start);
            return visitor.block(at, bytes.len());
        }
        let body = self.body(of);
        let within = |inner: &Loop| {
            bytes.start.saturating_sub(inner.before)..inner.total().min(bytes.end - inner.before)
        };
        let (first, last) = (holder(body, bytes.start), holder(body, bytes.end - 1));
        self.part(&body[first], base, within(&body[first]), visitor);
        if first < last {
            self.each(&body[first + 1..last], base, visitor);
            self.part(&body[last], base, within(&body[last]), visitor);
        }
    }

    /// Where a loop's packed byte lies, and the part of its block that begins there.
    pub fn locate(self, of: &Loop, base: isize, byte: usize) -> (isize, Range<usize>) {
        let (base, byte) = (of.after(byte / of.size, base), byte % of.size);
        if of.is_leaf() {
            return (base.wrapping_add(of.offset).wrapping_add_unsigned(byte), byte..of.size);
        }
        let body = self.body(of);
        let inner = &body[holder(body, byte)];
        self.locate(inner, base, byte - inner.before)
    }
}

/// The index of the loop that holds a packed byte of a turn.
fn holder(body: &[Loop], byte: usize) -> usize {
    body.partition_point(|inner| inner.before <= byte) - 1
}

/// What one or more copies of `first` cover, `stride` bytes apart, unless that overflows.
pub(super) fn spread(first: Range<isize>, count: usize, stride: isize) -> Option<Range<isize>> {
    let reach = stride.checked_mul(isize::try_from(count - 1).ok()?)?;
    Some(first.start.checked_add(reach.min(0))?..first.end.checked_add(reach.max(0))?)
}
