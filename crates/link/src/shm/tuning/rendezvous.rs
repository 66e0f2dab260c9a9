//! How a transfer is shared between its two ranks, and how long one waits for the other.

use std::time::Duration;

/// A shorter transfer is not worth a system call in each rank.
pub const SHORTEST_SINGLE_COPY: usize = (32 << 10) + 1;
/// Either rank copies at most this much in one call, so that the faster one gets more.
const LONGEST_SINGLE_COPY: usize = 512 << 10;
/// What an origin takes from a stream at a time, so that a target who comes back finds work left.
pub const TAKEN_FROM_STREAM: usize = 256 << 10;
/// An origin that was away for this long may not be back soon, and finishes all at once.
pub const ABSENCE: Duration = Duration::from_micros(500);
/// How long the poll that finds a request to send waits for the sender to copy its share.
pub const LONGEST_STALL: Duration = Duration::from_micros(50);

/// How much to copy in one call. A lone transfer is halved; of several, each rank takes whole ones,
/// which saves calls.
pub fn single_copy_size(len: usize, is_alone: bool) -> usize {
    len.div_ceil(if is_alone { 2 } else { 1 }).min(LONGEST_SINGLE_COPY)
}

/// A target that has done nothing for this long is taken to be computing. It is a few times what
/// a single copy of a fragment would cost, or what that of a long transfer would. A target that is
/// only writing its next message is then waited for, which halves an exchange of 1 MiB between
/// distant cores of a Zen 3.
pub fn patience(len: usize) -> Duration {
    Duration::from_nanos((4_000 + len as u64 / 2).min(20_000).max(len as u64 / 4).min(1_000_000))
}
