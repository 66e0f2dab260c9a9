//! The PML: the engine's matched messages, taken straight from the MPI call.
//!
//! Safety, for all entries: Open MPI calls them with the checked arguments of an MPI call, between
//! the PML's start and its end, and the program keeps a buffer until its operation is over.

mod buffer;
pub mod component;
mod config;
pub mod direct;
mod module;
mod persistent;
mod receive;
mod request;
mod send;
mod wait;

use ferrule_engine::tagged::{Builtin, Tagged};
use ferrule_link::network::Network;

pub use self::module::finalize;
use self::request::Request;
pub use self::wait::poll;

type Provider = Builtin<Network>;

/// # Safety
/// As for the entries.
#[inline(always)]
unsafe fn running<'a>() -> &'a Tagged<Provider, Request> {
    // SAFETY: the caller's promise.
    unsafe { crate::matching::running() }
}
