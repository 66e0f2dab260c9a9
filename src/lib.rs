//! The part of Ferrule that knows Open MPI. `docs/architecture.md` maps the layers.

pub mod btl;
pub mod component;
mod exports;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod mtl;
pub mod node;
pub mod ompi;
pub mod portals;
#[cfg(all(test, feature = "verbs"))]
mod reference;
pub mod rma;
