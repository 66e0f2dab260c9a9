//! The protocols of the TCP link.
//!
//! Each rank publishes a [`record`]. A sender ranks the [`paths`] to its peer, runs a [`race`]
//! among them, and keeps the connections that pass the [`handshake`]. Each starts a stream of
//! [`frame`]s, which can [`resume`] on another connection. Two ranks may have several: [`streams`]
//! says what goes on which, and [`growth`] how many share one path. With encryption, [`tls`] lies
//! under all that is on a connection.

pub mod frame;
pub mod growth;
pub mod handshake;
pub mod paths;
pub mod race;
pub mod record;
pub mod resume;
pub mod streams;
pub mod tls;

use std::io::IoSlice;
use std::sync::Arc;

use rustix::io::Errno;

/// A connection that never blocks. Tests put a script in the socket's place.
pub trait Wire {
    /// Fills `direct` and then `rest`, as far as bytes have arrived. 0 is the end.
    fn pull(&self, direct: &mut [u8], rest: &mut [u8]) -> Result<usize, Errno>;

    fn push(&self, parts: &[IoSlice]) -> Result<usize, Errno>;
}

impl<W: Wire> Wire for Arc<W> {
    #[inline(always)]
    fn pull(&self, direct: &mut [u8], rest: &mut [u8]) -> Result<usize, Errno> {
        W::pull(self, direct, rest)
    }

    #[inline(always)]
    fn push(&self, parts: &[IoSlice]) -> Result<usize, Errno> {
        W::push(self, parts)
    }
}
