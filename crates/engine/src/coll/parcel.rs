//! Several short blocks in one post or message: where each ends, and then their bytes.
//!
//! Its maker leaves out a block that is too long, and sends that in a message of its own. So no
//! rank has to know the lengths of blocks that it only passes on.

#![forbid(unsafe_code)]

use super::data::copy;

/// The bytes that say where a block ends.
const ENTRY: usize = 4;
const LEFT_OUT: u32 = 1 << 31;

/// A block, or `None` for one that is left out.
pub type Item<'a> = Option<&'a [u8]>;

#[inline(always)]
pub fn item(block: &[u8], longest: usize) -> Item<'_> {
    (block.len() <= longest).then_some(block)
}

/// The most that `count` blocks take.
#[inline(always)]
pub fn room(count: usize, longest: usize) -> usize {
    count * (ENTRY + longest)
}

#[inline(always)]
pub fn size<'a>(items: impl Iterator<Item = Item<'a>>) -> usize {
    items.map(|item| ENTRY + item.map_or(0, <[u8]>::len)).sum()
}

/// Writes a parcel of `count` items at the front of `to`, and returns its size.
#[inline(always)]
pub fn write<'a>(count: usize, items: impl Iterator<Item = Item<'a>>, to: &mut [u8]) -> usize {
    let mut end = count * ENTRY;
    for (index, item) in items.enumerate() {
        let block = item.unwrap_or_default();
        copy(block, &mut to[end..]);
        end += block.len();
        let entry = end as u32 | if item.is_some() { 0 } else { LEFT_OUT };
        to[index * ENTRY..][..ENTRY].copy_from_slice(&entry.to_ne_bytes());
    }
    end
}

/// One of the `count` items in `parcel`. Only ranks that disagree on which collective they are in
/// see something else than a parcel, and for them the block is empty.
#[inline(always)]
pub fn read(parcel: &[u8], count: usize, index: usize) -> Item<'_> {
    let entry = |index: usize| {
        let bytes = parcel.get(index * ENTRY..).and_then(|rest| rest.first_chunk());
        bytes.map_or(0, |bytes| u32::from_ne_bytes(*bytes))
    };
    let start = index.checked_sub(1).map_or(count * ENTRY, |it| (entry(it) & !LEFT_OUT) as usize);
    let end = entry(index);
    (end & LEFT_OUT == 0).then(|| parcel.get(start..end as usize).unwrap_or_default())
}
