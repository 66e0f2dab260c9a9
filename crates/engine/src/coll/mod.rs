//! Collectives: through shared memory within a host, and once for each host between hosts.
//!
//! Each is an `async` function of a [`Team`], which does no I/O of its own and needs no waker: a
//! front end polls it until it ends, at once for a blocking call or from its progress hook.

mod allgather;
mod board;
mod cost;
mod data;
mod host;
mod layout;
mod network;
mod parcel;
mod personal;
mod setup;
mod shares;
mod short;
mod store;
mod team;
#[cfg(test)]
mod tests;
mod tree;

pub use board::Onlooker;
pub use cost::Kind;
pub use data::{Blocks, Numbers, Op, Operands, Shape};
pub use network::Network;
pub use short::Short;
pub use store::{Pool, Region, Seat};
pub use team::{Team, Truncated};

/// The most packed bytes of one element of a reduction.
pub const LARGEST_ELEMENT: usize = 1 << 10;
