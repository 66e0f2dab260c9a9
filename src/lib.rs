//! Open MPI transports written in Rust. `docs/architecture.md` maps the layers.

pub mod btl;
pub mod component;
mod exports;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod link;
pub mod mtl;
pub mod node;
pub mod ompi;
pub mod params;
pub mod portals;
mod primitives;
pub mod proto;
pub mod rma;
pub mod stats;
pub mod sync;
#[cfg(feature = "verbs")]
pub mod verbs;
