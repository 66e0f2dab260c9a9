//! The part of Ferrule that knows Open MPI. `docs/architecture.md` maps the layers.

pub mod btl;
pub mod coll;
pub mod component;
mod exports;
mod matching;
pub mod mtl;
pub mod ompi;
pub mod osc;
pub mod pml;
#[cfg(all(test, feature = "verbs"))]
mod reference;
pub mod report;
mod worker;
