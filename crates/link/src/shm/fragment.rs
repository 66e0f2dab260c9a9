//! Fragments: what rings and inboxes carry. A frame is one fragment, or a first one and some more.

#![forbid(unsafe_code)]

use super::memory::Shared;

pub const LINE: usize = 64;
/// A fragment of this size shares one cache line with its ready flag.
pub const INLINE: usize = LINE - 8;
/// What the length field holds.
pub const LONGEST: usize = (1 << 20) - LINE;
/// What the field for a prefix's length holds.
pub const LONGEST_PREFIX: usize = 2 * LINE - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// A whole message, all of it body.
    Message = 1,
    /// A whole bulk frame.
    Bulk,
    /// The start of a message. The prefix is the body's length and the head.
    MessageStart,
    /// The start of a bulk frame, likewise.
    BulkStart,
    /// More of the frame that this sender started last.
    More,
    /// The sender goes on in the ring whose number is the label.
    RingTaken,
    /// The last fragment in a ring.
    RingReturned,
    /// It belongs to the layer above, which gives the label its meaning.
    Upper,
}

/// A fragment's kind, label and lengths.
///
/// ```text
/// | length 20 | label 12 | 3 | padded 1 | prefix length 7 | starts a lap 1 | kind 4 | count 16 |
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Header(pub u64);

impl Header {
    const STARTS_LAP: u64 = 1 << 20;
    const PADDED: u64 = 1 << 28;

    /// Whether its bytes lie at the start of a ring's data area, and not behind the last fragment's.
    #[inline(always)]
    pub fn starts_lap(self) -> bool {
        self.0 & Self::STARTS_LAP != 0
    }

    #[inline(always)]
    pub fn starting_lap(self) -> Self {
        Self(self.0 | Self::STARTS_LAP)
    }

    /// Whether padding follows its bytes in a ring's data area.
    #[inline(always)]
    pub fn is_padded(self) -> bool {
        self.0 & Self::PADDED != 0
    }

    #[inline(always)]
    pub fn padded(self) -> Self {
        Self(self.0 | Self::PADDED)
    }

    #[inline(always)]
    pub fn is(self, kind: Kind) -> bool {
        (self.0 >> 16) as u8 & 0xf == kind as u8
    }

    #[inline(always)]
    pub fn label(self) -> u16 {
        (self.0 >> 32) as u16 & 0xfff
    }

    /// Whether this is a message that lies within its slot, and the ring's fragment number `count`.
    #[inline(always)]
    pub fn is_inline_message(self, count: u16) -> bool {
        self.0 as u32 == (Kind::Message as u32) << 16 | u32::from(count) && self.len() <= INLINE
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        (self.0 >> 44) as usize
    }

    /// The prefix and the body within the fragment's `bytes`.
    #[inline(always)]
    pub fn split(self, bytes: &[u8]) -> Option<(&[u8], &[u8])> {
        let prefix = (self.0 >> 21) as usize & LONGEST_PREFIX;
        Some((bytes.get(..prefix)?, bytes.get(body_offset(prefix, bytes.len())..)?))
    }
}

/// A body that leaves the first line starts on a line of its own.
#[inline(always)]
fn body_offset(prefix: usize, len: usize) -> usize {
    if len <= INLINE { prefix } else { prefix.next_multiple_of(LINE) }
}

/// A fragment about to be written.
#[derive(Clone, Copy)]
pub struct Fragment<'a> {
    pub header: Header,
    prefix: &'a [u8],
    body_at: usize,
    body: &'a [u8],
}

impl<'a> Fragment<'a> {
    #[inline(always)]
    pub fn new(kind: Kind, label: u16, prefix: &'a [u8], body: &'a [u8]) -> Self {
        let (split, body_at) = match kind {
            Kind::Message => (0, prefix.len()),
            _ => (prefix.len(), body_offset(prefix.len(), prefix.len() + body.len())),
        };
        let len = body_at + body.len();
        let fields = u64::from(label) << 32 | (kind as u64) << 16 | (split as u64) << 21;
        Self { header: Header(fields | (len as u64) << 44), prefix, body_at, body }
    }

    /// The length, which a header can hold only up to [`LONGEST`].
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.body_at + self.body.len()
    }

    #[inline(always)]
    pub fn write(&self, memory: Shared, at: usize) {
        memory.write(at, self.prefix);
        memory.write(at + self.body_at, self.body);
    }

    /// [`write`](Self::write), in whole lines of non-temporal stores. `at` is the start of a line, and
    /// the fragment is longer than any prefix.
    #[inline(never)]
    pub fn write_non_temporal(self, memory: Shared, at: usize) {
        let lead = self.body_at.next_multiple_of(LINE);
        let (start, rest) = self.body.split_at(lead - self.body_at);
        let (middle, end) = rest.as_chunks();
        let (mut first, mut last) = ([0; LONGEST_PREFIX + 1], [0; LINE]);
        first[..self.prefix.len()].copy_from_slice(self.prefix);
        first[self.body_at..lead].copy_from_slice(start);
        last[..end.len()].copy_from_slice(end);
        memory.write_non_temporal(
            at,
            [first[..lead].as_chunks().0, middle, &[last][..end.len().min(1)]],
        );
    }
}
