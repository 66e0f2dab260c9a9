//! coll/ferrule: MPI's collectives on the engine's teams. docs/collectives.md describes it.
//!
//! A communicator has one team for its blocking collectives and one for its non-blocking ones,
//! since Open MPI starts some of those at moments that differ between ranks. Each persistent
//! request has its own, since MPI lets ranks start them in different orders.

mod blocking;
mod buffer;
mod calls;
pub mod component;
mod exports;
mod lane;
mod member;
mod module;
mod network;
mod reduction;
mod request;
mod short;
mod vigil;

use std::ffi::c_void;

use ferrule_base::stats::{Counter, Stats};
use ferrule_base::sync::threaded;
pub use lane::advance;
pub use vigil::dump;

static STATS: Stats = Stats::new("coll");

#[inline(always)]
fn count(counter: &Counter, amount: usize) {
    if threaded() { counter.add_shared(amount) } else { counter.add(amount) }
}

/// A live `ompi_communicator_t` of at least two ranks.
#[derive(Clone, Copy)]
pub struct Comm {
    pub raw: *mut c_void,
    pub rank: usize,
    pub size: usize,
}

// SAFETY: Open MPI's objects belong to no thread.
unsafe impl Send for Comm {}
// SAFETY: as for `Send`.
unsafe impl Sync for Comm {}
