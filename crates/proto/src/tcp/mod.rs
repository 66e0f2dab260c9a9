//! The protocols of the TCP link.
//!
//! Each rank publishes a [`record`]. A sender ranks the [`paths`] to its peer, runs a [`race`]
//! among them, and keeps those that pass the [`handshake`]. Each kept connection is a lane; two
//! ranks may have several, and [`lanes`] says what goes on which. Lanes carry [`frame`]s.

pub mod frame;
pub mod handshake;
pub mod lanes;
pub mod paths;
pub mod race;
pub mod record;
