//! The boundary with Open MPI: its structs, its services and the way out on a fatal error.

mod alarms;
pub mod btl;
pub mod coll;
mod convertor;
pub mod datatype;
pub mod device;
pub mod handover;
pub mod layout;
pub mod messages;
pub mod mtl;
pub mod osc;
pub mod pml;
mod report;
pub mod request;
mod runtime;
mod settings;
pub mod shim;

pub use convertor::{Convertor, Walk};
pub use report::{contain, entry, fatal, print, warn};
pub use runtime::{OmpiRuntime, RUNTIME};
pub use settings::{check_spelling, register};

/// A count in the entries of collectives and windows, and the displacement unit of a window.
#[cfg(not(ompi6))]
pub type Count = std::ffi::c_int;
#[cfg(ompi6)]
pub type Count = isize;

/// Open MPI's return code for success.
pub const SUCCESS: i32 = 0;
