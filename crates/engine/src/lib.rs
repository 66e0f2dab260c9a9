//! The worker, and MPI's protocols on its links. Nothing here knows Open MPI.

pub mod coll;
pub mod datatype;
pub mod op;

mod portals;
pub mod rma;
pub mod simulation;
pub mod tagged;
pub mod window;
pub mod worker;

/// The fuzzing scenarios of the engine.
#[cfg(any(test, fuzzing))]
pub mod fuzz {
    pub use crate::portals::fuzz::portals;
    pub use crate::rma::fuzz::one_sided;
    pub use crate::tagged::fuzz::mtl;

    ferrule_base::replays!(mtl one_sided portals);
}
