//! Which congestion control a connection gets. docs/tcp.md has the measurements.
//!
//! MPI's messages are bursts that someone waits for. BBR paces them, and CUBIC leaves slow start
//! early, so on a short round trip Reno is faster. On a long one it is too slow to recover from a
//! loss. Any other default is somebody's choice for this network.

#![forbid(unsafe_code)]

use std::io;
use std::time::Duration;

use socket2::Socket;

use super::connection::Connection;

/// From this round trip, a path is left to the system's choice.
const LONG_PATH: Duration = Duration::from_micros(500);

pub enum Congestion {
    System,
    Named(&'static str),
    /// Reno on short paths, and on the others the system's, which has this name.
    ByPath(Vec<u8>),
}

impl Congestion {
    /// `wanted` is the parameter, and `fresh` a socket that still has the system's choice.
    pub fn new(wanted: Option<&'static str>, fresh: &Socket) -> Self {
        let is_stock = |name: &Vec<u8>| name.starts_with(b"bbr") || name.starts_with(b"cubic");
        match wanted {
            Some("system") => Self::System,
            Some(name) => Self::Named(name),
            None => fresh.tcp_congestion().ok().filter(is_stock).map_or(Self::System, Self::ByPath),
        }
    }

    /// For a listener, or a connection whose round trip is not known yet.
    pub fn begin(&self, socket: &Socket) -> io::Result<()> {
        match self {
            Self::System => {}
            Self::Named(name) => socket.set_tcp_congestion(name.as_bytes())?,
            // Only speed is at stake.
            Self::ByPath(_) => _ = socket.set_tcp_congestion(b"reno"),
        }
        Ok(())
    }

    /// For a connection whose handshake has measured the round trip several times.
    pub fn fit(&self, connection: &Connection) {
        if let Self::ByPath(system) = self
            && connection.health().round_trip() >= LONG_PATH
        {
            let _ = connection.socket.set_tcp_congestion(system);
        }
    }
}
