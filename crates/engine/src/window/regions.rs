//! The memory that a rank has opened to a window's operations.

use std::ops::Range;

use super::{Error, Memory, Result, Shape};

#[derive(Default)]
pub struct Regions {
    /// In order, and without overlap.
    ranges: Vec<Range<usize>>,
    /// The addresses of regions without bytes.
    empty: Vec<usize>,
}

impl Regions {
    /// # Safety
    /// The addresses are exposed, and the memory is the window's until it is detached or the window
    /// is freed.
    pub unsafe fn attach(&mut self, range: Range<usize>) -> Result {
        if range.is_empty() {
            self.empty.push(range.start);
            return Ok(());
        }
        let at = self.ranges.partition_point(|it| it.end <= range.start);
        if self.ranges.get(at).is_some_and(|next| next.start < range.end) {
            return Err(Error::Overlap);
        }
        self.ranges.insert(at, range);
        Ok(())
    }

    pub fn detach(&mut self, start: usize) -> Result {
        if let Some(at) = self.empty.iter().position(|&it| it == start) {
            self.empty.swap_remove(at);
            return Ok(());
        }
        let found = self.ranges.binary_search_by_key(&start, |it| it.start);
        self.ranges.remove(found.map_err(|_| Error::NotAttached)?);
        Ok(())
    }

    /// Regions that touch count as one.
    #[inline]
    fn cover(&self, Range { mut start, end }: Range<usize>) -> bool {
        for region in &self.ranges[self.ranges.partition_point(|it| it.end <= start)..] {
            if region.start > start || region.end >= end {
                return region.start <= start;
            }
            start = region.end;
        }
        false
    }

    /// The data of `shape` at `address`, if that lies in the regions. Where it spreads over several,
    /// only the packed `bytes` are checked.
    ///
    /// # Safety
    /// No other part of the result is used, and none after the regions change.
    #[inline]
    pub unsafe fn find(&self, address: usize, shape: Shape, bytes: Range<usize>) -> Option<Memory> {
        let mut covered = self.cover(shape.bounds(address)?);
        if !covered && let Some((layout, count)) = shape.spread {
            covered = true;
            layout.runs(count, bytes, |offset, len| {
                let start = address.wrapping_add_signed(offset);
                covered &= self.cover(start..start + len);
            });
        }
        // SAFETY: the promises of this caller and of `attach`'s.
        covered.then(|| unsafe { Memory::new(address, shape) })
    }
}
