//! What every layer of Ferrule uses: ids, buffers, frames, locks, counters and parameter tables.

mod buffer;
mod frame;
pub mod fuzz;
pub mod gate;
mod ids;
pub mod inquiry;
pub mod mappings;
mod memory;
pub mod params;
pub mod place;
pub mod primitives;
mod runtime;
mod shrink;
pub mod stats;
pub mod sync;
pub mod testing;
mod token;

pub use buffer::{LocalBuffer, ReceiveBuffer, SendBuffer};
pub use frame::{Channel, Fault, Head, Label, MAX_HEAD, Outgoing, Shape, Sink};
pub use ids::{PeerId, PeerMap, ProcName};
pub use memory::{
    Access, Action, Atomic, AtomicOp, Atomics, Keys, NO_KEY, Pin, RemoteAddress, Span, Transfer,
    only_key,
};
pub use runtime::{Alarm, Runtime, WIRE_VERSION};
pub use shrink::Shrink;
pub use token::{Completion, Token, Word};

/// Bytes that a stranger cannot guess, for secrets, keys and names.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    let fill = || rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty());
    let filled = rustix::io::retry_on_intr(fill).expect("the kernel offers getrandom");
    assert_eq!(filled, N, "the kernel fills up to 256 bytes at once");
    bytes
}

/// The numbers in a list of the kernel's, such as `4-7,12`.
pub fn number_list(list: &str) -> impl Iterator<Item = usize> {
    let runs = list.trim().split(',').filter_map(|run| {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        Some(first.parse().ok()?..=last.parse().ok()?)
    });
    runs.flatten()
}
