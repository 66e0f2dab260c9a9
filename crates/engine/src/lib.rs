//! The worker, and MPI's protocols on its links. Nothing here knows Open MPI.

pub mod datatype;
pub mod op;
