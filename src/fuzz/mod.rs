//! The fuzzing scenarios of the engine.

mod one_sided;
pub(crate) mod open_mpi;
mod portals;

pub use self::one_sided::one_sided;
pub use self::portals::portals;
pub use crate::mtl::fuzz::mtl;

ferrule_base::replays!(mtl one_sided portals);
