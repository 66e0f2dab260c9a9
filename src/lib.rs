//! Open MPI transports written in Rust. `docs/architecture.md` maps the layers.

pub mod link;
pub mod params;
pub mod proto;
pub mod stats;
pub mod sync;
#[cfg(feature = "verbs")]
pub mod verbs;
