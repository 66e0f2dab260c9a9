//! The fuzzing scenarios of the links.

#[cfg(feature = "verbs")]
pub mod connected;
mod records;
mod tcp;

pub use self::records::records;
pub use self::tcp::{tcp_encrypted, tcp_handshake, tcp_stream};
pub use crate::shm::fuzz::shared_memory;

ferrule_base::replays!(records shared_memory tcp_encrypted tcp_handshake tcp_stream);
