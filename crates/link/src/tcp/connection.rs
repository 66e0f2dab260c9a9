//! One TCP connection, as the stream on it sees it.

#![forbid(unsafe_code)]

use std::io::IoSlice;
use std::net::{IpAddr, Shutdown};

use ferrule_proto::tcp::Wire;
use ferrule_proto::tcp::tls::Tls;
use parking_lot::Mutex;
use rustix::io::Errno;
use socket2::Socket;

use super::sys::{self, Health, Raw};

pub struct Connection {
    /// Never reused.
    pub id: u64,
    pub socket: Socket,
    /// Of the other end.
    pub address: IpAddr,
    tls: Option<Box<Mutex<Tls>>>,
}

impl Connection {
    pub fn new(id: u64, socket: Socket, address: IpAddr, tls: Option<Tls>) -> Self {
        Self {
            id,
            socket,
            address: address.to_canonical(),
            tls: tls.map(|tls| Box::new(tls.into())),
        }
    }

    pub fn health(&self) -> Health {
        Health::of(&self.socket)
    }

    /// At least as many of the last bytes pushed as the peer's kernel has not acknowledged.
    #[inline]
    pub fn unacknowledged(&self) -> usize {
        let outstanding = || sys::unacknowledged(&self.socket);
        self.tls.as_ref().map_or_else(outstanding, |tls| tls.lock().unacknowledged(outstanding()))
    }

    /// Whether there may be bytes to pull that the socket no longer has.
    #[inline]
    pub fn has_unread(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.lock().has_unread())
    }

    /// Writes a few bytes while there is room. If the other side has gone, a read tells why.
    pub fn say(&self, bytes: &[u8]) -> Result<(), Errno> {
        if bytes.is_empty() {
            return Ok(());
        }
        match self.push(&[IoSlice::new(bytes)]) {
            Ok(count) if count < bytes.len() => Err(Errno::NOBUFS),
            Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Has the kernel acknowledge nothing more. What it has can still be read, and then ends.
    pub fn stop(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

impl Wire for Connection {
    #[inline]
    fn pull(&self, direct: &mut [u8], rest: &mut [u8]) -> Result<usize, Errno> {
        match &self.tls {
            None => Raw(&self.socket).pull(direct, rest),
            Some(tls) => tls.lock().pull(&Raw(&self.socket), direct, rest),
        }
    }

    #[inline]
    fn push(&self, parts: &[IoSlice]) -> Result<usize, Errno> {
        match &self.tls {
            None => Raw(&self.socket).push(parts),
            Some(tls) => tls.lock().push(&Raw(&self.socket), parts),
        }
    }
}
