//! What a port publishes, and what that tells about the way to another.

#![forbid(unsafe_code)]

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

/// Ports of different kinds cannot talk to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Protocol {
    InfiniBand = 1,
    RoceV1 = 2,
    RoceV2 = 3,
    Iwarp = 4,
    /// AWS's fabric, which has datagrams alone, addressed by GID.
    Efa = 5,
}

/// A port's address, as peers see it.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned,
)]
#[repr(C)]
pub struct PortRecord {
    pub(super) gid: [u8; 16],
    /// All zero without one; IPv4 is mapped into IPv6.
    ip: [u8; 16],
    /// In Mbit/s.
    pub(super) speed: U32,
    pub(super) lid: U16,
    /// The LID of its subnet manager.
    pub(super) manager: U16,
    pub(super) mtu: U16,
    protocol: u8,
    prefix_len: u8,
    pub(super) has_gateway: u8,
    /// Counts a host's ports that nothing else tells to be on one fabric or on several.
    position: u8,
}

const _: () = assert!(size_of::<PortRecord>() == 46);
const DEFAULT_PREFIX: [u8; 8] = [0xfe, 0x80, 0, 0, 0, 0, 0, 0];

impl PortRecord {
    pub fn new(protocol: Protocol, gid: [u8; 16], net: Option<(IpAddr, u8)>) -> Self {
        let (ip, prefix_len) = match net {
            Some((IpAddr::V4(v4), len)) => (v4.to_ipv6_mapped().octets(), len),
            Some((IpAddr::V6(v6), len)) => (v6.octets(), len),
            None => ([0; 16], 0),
        };
        Self { gid, ip, protocol: protocol as u8, prefix_len, ..Self::new_zeroed() }
    }

    /// The nominal rate, in Mbit/s.
    pub fn speed(&self) -> u32 {
        self.speed.get()
    }

    /// Whether it would add little to the best of `all`. One that is slower and on another kind of
    /// network is taken to be for management.
    pub fn is_slow_among<'a>(&self, all: impl IntoIterator<Item = &'a Self>) -> bool {
        all.into_iter().filter(|other| !other.is_unconfigured()).any(|other| {
            other.speed() / 3 > self.speed()
                || other.speed() > self.speed() && other.protocol != self.protocol
        })
    }

    pub fn is(&self, protocol: Protocol) -> bool {
        self.protocol == protocol as u8
    }

    /// The most payload bytes in a packet: 256 to 4096.
    pub fn mtu(&self) -> usize {
        1 << usize::from(self.mtu.get()).clamp(256, 4096).ilog2()
    }

    /// The port's IP address, unless it has none or only a link-local IPv6 one.
    pub fn ip(&self) -> Option<IpAddr> {
        (self.ip != [0; 16]).then(|| Ipv6Addr::from(self.ip).to_canonical())
    }

    fn network(&self) -> Option<IpNet> {
        IpNet::new(self.ip()?, self.prefix_len).ok()
    }

    /// Equal for ports that surely reach each other, and in the same order on all hosts.
    pub fn subnet(&self) -> impl Ord + use<> {
        let prefix = self.is(Protocol::InfiniBand).then(|| self.gid[..8].to_vec());
        let network = self.network().map(|it| it.trunc());
        (self.protocol, prefix, self.manager.get(), network, self.position)
    }

    /// Separate InfiniBand fabrics often all keep it.
    pub fn has_default_prefix(&self) -> bool {
        self.is(Protocol::InfiniBand) && self.gid[..8] == DEFAULT_PREFIX
    }

    /// Notes the host's `earlier` ports. Hosts are most likely cabled alike, so where fabrics cannot be
    /// told apart, a port pairs with those in the same position.
    pub(super) fn number_among<'a>(&mut self, earlier: impl IntoIterator<Item = &'a Self>) {
        if self.has_default_prefix() && self.network().is_none() {
            let is_alike = |it: &&Self| Self { position: 0, ..**it }.subnet() == self.subnet();
            self.position = earlier.into_iter().filter(is_alike).count() as u8;
        }
    }

    /// An Ethernet port is active once it has a cable, and then nothing tells where that leads.
    pub(super) fn is_unconfigured(&self) -> bool {
        !self.is(Protocol::InfiniBand) && !self.is(Protocol::Efa) && self.network().is_none()
    }

    pub(super) fn is_same_port(&self, other: &Self) -> bool {
        Self { position: other.position, ..*self } == *other
    }

    pub(super) fn shares_subnet(&self, other: &Self) -> bool {
        self.protocol == other.protocol
            && match (self.network(), other.network()) {
                _ if self.is(Protocol::InfiniBand) => {
                    self.gid[..8] == other.gid[..8] && self.manager == other.manager
                }
                (Some(a), Some(b)) => a.contains(&b.addr()) && b.contains(&a.addr()),
                _ => self.is(Protocol::Efa),
            }
    }

    pub(super) fn shares_network(&self, other: &Self) -> bool {
        self.shares_subnet(other) && self.subnet() == other.subnet()
    }

    pub(super) fn may_be_routed(&self, other: &Self) -> bool {
        self.protocol == other.protocol
            && (self.is(Protocol::RoceV2) || self.is(Protocol::Iwarp))
            && self.ip().zip(other.ip()).is_some_and(|(a, b)| a.is_ipv4() == b.is_ipv4())
    }

    pub(super) fn may_share_a_segment(&self, other: &Self) -> bool {
        self.protocol == other.protocol && self.is_unconfigured() && other.is_unconfigured()
    }
}

impl fmt::Display for PortRecord {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let kinds = ["unknown", "InfiniBand", "RoCE v1", "RoCE v2", "iWARP", "EFA"];
        let kind = kinds.get(usize::from(self.protocol)).unwrap_or(&kinds[0]);
        match self.network().filter(|_| !self.is(Protocol::InfiniBand)) {
            Some(network) => write!(out, "{kind} {network}"),
            None => write!(out, "{kind} {}", Ipv6Addr::from(self.gid)),
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// On InfiniBand, subnet 0 has the default prefix.
    pub fn port(protocol: Protocol, subnet: u8, host: u8, gigabits: u32) -> PortRecord {
        let mut gid = [0; 16];
        (gid[0], gid[1], gid[7], gid[15]) = (0xfe, 0x80, subnet, host);
        let net =
            (protocol != Protocol::InfiniBand).then_some((IpAddr::from([10, 0, subnet, host]), 24));
        PortRecord { speed: (gigabits * 1000).into(), ..PortRecord::new(protocol, gid, net) }
    }
}
