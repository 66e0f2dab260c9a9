//! How an MPI message's envelope fills the match bits and the header data.
//!
//! ```text
//! match bits   | protocol 4 | context 28 | tag 32 |
//! header data  | source rank 24 | length 40 |
//! ```

#![forbid(unsafe_code)]

use crate::portals::{Envelope, HEADER_ONLY};

/// The put holds at most the start of the data. The receiver gets the rest.
pub const LONG: u64 = HEADER_ONLY;
/// The sender waits for [`Signal::Finished`](crate::portals::Signal::Finished).
pub const ANSWER: u64 = 1 << 62;
/// The data follows in fragments, which are messages in [`FRAGMENTS`] tagged with this one's key.
pub const STREAM: u64 = 1 << 61;
/// The put used none of the sender's credit.
pub const FREE: u64 = 1 << 60;

/// Marks a context made from an extended id. Those below it are Open MPI's own numbers.
const EXTENDED: u32 = 1 << 27;
/// The context of fragments, as match bits.
pub const FRAGMENTS: u64 = context_bits(EXTENDED - 1);
/// The bits that a communicator's index and generation share. Five more give the index's length.
const INDEX_BITS: u32 = 22;
pub const MAX_INDEX: u32 = (1 << INDEX_BITS) - 1;

const LENGTH_BITS: u32 = 40;
pub const MAX_LENGTH: usize = (1 << LENGTH_BITS) - 1;
pub const MAX_RANKS: usize = 1 << (u64::BITS - LENGTH_BITS);

pub const fn context_bits(context: u32) -> u64 {
    (context as u64) << 32
}

/// The context of one of the communicators that have had `index`. Indices are mostly small, and the
/// generation gets all the bits that they leave.
pub fn indexed_context(index: u32, generation: u32) -> u32 {
    let length = u32::BITS - index.leading_zeros();
    length << INDEX_BITS | generation << length & MAX_INDEX | index
}

/// The context of a communicator whose number differs between its ranks.
///
/// The launcher counts `base` up or down, so communicators made within 2^27 of each other differ.
pub fn extended_context(base: u64, sub: u64) -> u32 {
    let spread = sub.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 37;
    EXTENDED | (base ^ base >> 32 ^ spread) as u32 & (EXTENDED - 1)
}

#[inline(always)]
pub const fn tag_bits(tag: i32) -> u64 {
    tag as u32 as u64
}

pub const fn rank_header(rank: u32) -> u64 {
    (rank as u64) << LENGTH_BITS
}

#[inline(always)]
pub const fn tag(envelope: Envelope) -> i32 {
    envelope.bits as i32
}

#[inline(always)]
pub const fn rank(envelope: Envelope) -> i32 {
    (envelope.header >> LENGTH_BITS) as i32
}

#[inline(always)]
pub const fn length(envelope: Envelope) -> usize {
    envelope.header as usize & MAX_LENGTH
}

pub const fn is_fragment(envelope: Envelope) -> bool {
    envelope.bits & context_bits((EXTENDED << 1) - 1) == FRAGMENTS
}
