//! What a process publishes: one entry for each of its ports.

#![forbid(unsafe_code)]

use ferrule_base::{PeerId, ProcName, Runtime};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::probe::ProbeAddress;
use crate::verbs::{self, PortRecord};

const KEY: &str = "ud";

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Entry {
    pub port: PortRecord,
    pub qp_number: U32,
    pub qkey: U32,
    pub secret: U64,
    pub probe_address: ProbeAddress,
}

/// Finds the peers' ports that one port of this process talks to. It keeps nothing for a peer.
#[derive(Clone)]
pub struct Directory {
    pub runtime: &'static dyn Runtime,
    ports: Vec<PortRecord>,
    index: usize,
}

impl Directory {
    /// Publishes `entries`, and returns a directory for each.
    pub fn publish(runtime: &'static dyn Runtime, entries: &[Entry]) -> Vec<Self> {
        runtime.publish(KEY, entries.as_bytes());
        let ports: Vec<_> = entries.iter().map(|entry| entry.port).collect();
        (0..ports.len()).map(|index| Self { runtime, ports: ports.clone(), index }).collect()
    }

    /// The error says why `peer` has no such port.
    pub fn partner(&self, peer: PeerId) -> Result<Entry, String> {
        let record = self.runtime.lookup(peer, KEY).ok_or("it does not run ofud")?;
        choose(self.index, (self.runtime.me(), &self.ports), (self.runtime.name(peer), &record))
    }
}

/// The entry of a peer's record that pairs with port `index` of `mine`.
pub fn choose(
    index: usize,
    mine: (ProcName, &[PortRecord]),
    (peer, record): (ProcName, &[u8]),
) -> Result<Entry, String> {
    let entries = <[Entry]>::ref_from_bytes(record).map_err(|_| "its record is malformed")?;
    let ports: Vec<_> = entries.iter().map(|entry| entry.port).collect();
    Ok(entries[verbs::partner(index, mine, (peer, &ports))?.unless_spare()?.index])
}
