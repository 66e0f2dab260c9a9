//! One rank's share of what its host can pin, and of an adapter's limits.

#![forbid(unsafe_code)]

use super::{Caps, Config};

/// What one rank may take on one port.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// For the queues and buffers of connections.
    pub connected_bytes: usize,
    /// For those of datagrams.
    pub datagram_bytes: usize,
    pub queue_pairs: usize,
    /// The reads that all its queue pairs together can be serving.
    pub reads: usize,
}

/// Who shares a host.
#[derive(Clone, Copy, Debug)]
pub struct Host {
    pub memory: usize,
    pub ranks: usize,
    /// That each rank opens.
    pub ports: usize,
}

impl Host {
    pub fn here(ranks: usize, ports: usize) -> Self {
        let system = rustix::system::sysinfo();
        Self { memory: system.totalram as usize * system.mem_unit as usize, ranks, ports }
    }

    /// Any port may be taken by all ranks. A quarter of the adapter is left to its other users.
    pub fn share(self, config: &Config, caps: &Caps) -> Budget {
        let bytes = config.host_pinned_limit.unwrap_or(self.memory / 16);
        let bytes = bytes / self.ranks / self.ports.max(1);
        let queue_pairs = config.host_queue_pairs.unwrap_or(usize::MAX);
        Budget {
            connected_bytes: bytes / 4 * 3,
            datagram_bytes: bytes / 4,
            queue_pairs: queue_pairs.min(caps.max_qp as usize / 4 * 3) / self.ranks,
            reads: caps.read_pool as usize / 4 * 3 / self.ranks,
        }
    }
}
