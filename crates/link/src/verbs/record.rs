//! What a port publishes, and which ports of two processes talk to each other.

#![forbid(unsafe_code)]

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use ferrule_base::ProcName;
use ipnet::IpNet;
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// Ports of different kinds cannot talk to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Protocol {
    InfiniBand = 1,
    RoceV1 = 2,
    RoceV2 = 3,
    Iwarp = 4,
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
    pub(super) lid: U16,
    mtu: U16,
    protocol: u8,
    prefix_len: u8,
}

const _: () = assert!(size_of::<PortRecord>() == 38);

impl PortRecord {
    pub fn new(
        protocol: Protocol,
        gid: [u8; 16],
        lid: u16,
        mtu: u16,
        net: Option<(IpAddr, u8)>,
    ) -> Self {
        let (ip, prefix_len) = match net {
            Some((IpAddr::V4(v4), len)) => (v4.to_ipv6_mapped().octets(), len),
            Some((IpAddr::V6(v6), len)) => (v6.octets(), len),
            None => ([0; 16], 0),
        };
        Self { gid, ip, lid: lid.into(), mtu: mtu.into(), protocol: protocol as u8, prefix_len }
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

    /// Sorts ports alike on all hosts that are on the same subnets, and unconfigured ones last.
    pub fn subnet(&self) -> impl Ord + use<> {
        let prefix = self.is(Protocol::InfiniBand).then(|| self.gid[..8].to_vec());
        (self.is_unconfigured(), self.protocol, prefix, self.network().map(|it| it.trunc()))
    }

    /// An Ethernet port is active once it has a cable, and then nothing tells where that leads.
    fn is_unconfigured(&self) -> bool {
        !self.is(Protocol::InfiniBand) && self.network().is_none()
    }

    fn is_same_port(&self, other: &Self) -> bool {
        self == other
    }

    fn shares_subnet(&self, other: &Self) -> bool {
        self.protocol == other.protocol
            && match (self.network(), other.network()) {
                _ if self.is(Protocol::InfiniBand) => self.gid[..8] == other.gid[..8],
                (Some(a), Some(b)) => a.contains(&b.addr()) && b.contains(&a.addr()),
                _ => false,
            }
    }

    /// InfiniBand fabrics often keep the default prefix, so that only IP tells them apart.
    fn shares_subnet_and_network(&self, other: &Self) -> bool {
        let network = |port: &Self| port.network().map(|network| network.trunc());
        self.shares_subnet(other) && network(self) == network(other)
    }

    fn may_be_routed(&self, other: &Self) -> bool {
        self.protocol == other.protocol
            && (self.is(Protocol::RoceV2) || self.is(Protocol::Iwarp))
            && self.ip().zip(other.ip()).is_some_and(|(a, b)| a.is_ipv4() == b.is_ipv4())
    }

    fn may_share_a_segment(&self, other: &Self) -> bool {
        self.protocol == other.protocol && self.is_unconfigured() && other.is_unconfigured()
    }
}

impl fmt::Display for PortRecord {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let kinds = ["unknown", "InfiniBand", "RoCE v1", "RoCE v2", "iWARP"];
        let kind = kinds.get(usize::from(self.protocol)).unwrap_or(&kinds[0]);
        match self.network().filter(|_| !self.is(Protocol::InfiniBand)) {
            Some(network) => write!(out, "{kind} {network}"),
            None => write!(out, "{kind} {}", Ipv6Addr::from(self.gid)),
        }
    }
}

/// For each of `mine`, the index in `theirs` of the one port it talks to, if any.
///
/// The two processes get the same pairs. A port pairs with itself before any other. IP routers
/// are relied on only between processes that share no subnet, and unconfigured ports only after them.
fn pair_ports(
    (me, mine): (ProcName, &[PortRecord]),
    (peer, theirs): (ProcName, &[PortRecord]),
) -> Vec<Option<usize>> {
    let (first, second) = if me <= peer { (mine, theirs) } else { (theirs, mine) };
    let pair_by = |pairs: &mut Vec<(usize, usize)>, fits: fn(&PortRecord, &PortRecord) -> bool| {
        for (a, port) in first.iter().enumerate() {
            let free = |b: usize| pairs.iter().all(|pair| pair.0 != a && pair.1 != b);
            let found = (0..second.len()).find(|&b| free(b) && fits(port, &second[b]));
            pairs.extend(found.map(|b| (a, b)));
        }
    };
    let mut pairs = Vec::new();
    pair_by(&mut pairs, PortRecord::is_same_port);
    pair_by(&mut pairs, PortRecord::shares_subnet_and_network);
    pair_by(&mut pairs, PortRecord::shares_subnet);
    for guess in [PortRecord::may_be_routed, PortRecord::may_share_a_segment] {
        if pairs.is_empty() {
            pair_by(&mut pairs, guess);
        }
    }
    let mut partners = vec![None; mine.len()];
    for (a, b) in pairs {
        let (my, their) = if me <= peer { (a, b) } else { (b, a) };
        partners[my] = Some(their);
    }
    partners
}

/// The partner of this process's port `index` by `pair_ports`, or why it has none.
pub fn partner(
    index: usize,
    mine: (ProcName, &[PortRecord]),
    theirs: (ProcName, &[PortRecord]),
) -> Result<usize, String> {
    pair_ports(mine, theirs)[index].ok_or_else(|| {
        let ports: Vec<_> = theirs.1.iter().map(PortRecord::to_string).collect();
        if ports.is_empty() {
            return "it has no usable RDMA port".into();
        }
        format!("none of its ports ({}) is left to pair with {}", ports.join(", "), mine.1[index])
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const A: ProcName = ProcName { job: 1, rank: 0 };
    const B: ProcName = ProcName { job: 1, rank: 1 };

    fn port(protocol: Protocol, subnet: u8, host: u8) -> PortRecord {
        let mut gid = [0; 16];
        (gid[7], gid[15]) = (subnet, host);
        let net =
            (protocol != Protocol::InfiniBand).then_some((IpAddr::from([10, 0, subnet, host]), 24));
        PortRecord::new(protocol, gid, host.into(), 1024, net)
    }

    #[test]
    fn ports_pair_within_their_subnet_whatever_their_order_and_number() {
        let mine = [1, 2, 3].map(|subnet| port(Protocol::RoceV2, subnet, 1));
        let theirs = [3, 1].map(|subnet| port(Protocol::RoceV2, subnet, 2));
        assert_eq!(pair_ports((A, &mine), (B, &theirs)), [Some(1), None, Some(0)]);
    }

    #[test]
    fn only_ip_fabrics_of_one_kind_pair_across_subnets() {
        use Protocol::*;
        for (a, b, expected) in [
            (RoceV2, RoceV2, Some(0)),
            (Iwarp, Iwarp, Some(0)),
            (RoceV1, RoceV1, None),
            (InfiniBand, InfiniBand, None),
            (RoceV2, Iwarp, None),
        ] {
            assert_eq!(pair_ports((A, &[port(a, 1, 1)]), (B, &[port(b, 2, 2)])), [expected]);
        }
    }

    #[test]
    fn ethernet_ports_with_no_address_are_the_last_resort() {
        let [(bare_a, routed_a), (bare_b, routed_b)] = [1, 2].map(|host| {
            let bare = PortRecord::new(Protocol::RoceV2, [host; 16], 0, 1024, None);
            (bare, port(Protocol::RoceV2, host, host))
        });
        assert_eq!(pair_ports((A, &[bare_a, routed_a]), (B, &[bare_b, routed_b])), [None, Some(1)]);
        assert_eq!(pair_ports((A, &[bare_a, routed_a]), (B, &[bare_b])), [Some(0), None]);
        assert!(port(Protocol::Iwarp, 1, 1).subnet() < bare_a.subnet());
    }

    fn ports() -> impl Strategy<Value = Vec<PortRecord>> {
        let protocol = prop_oneof![Just(Protocol::InfiniBand), Just(Protocol::RoceV2)];
        prop::collection::vec((protocol, 0..3u8, 1..4u8).prop_map(|(f, s, h)| port(f, s, h)), 0..5)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn both_sides_agree_and_a_process_pairs_each_port_with_itself(a in ports(), b in ports()) {
            let (there, back) = (pair_ports((A, &a), (B, &b)), pair_ports((B, &b), (A, &a)));
            prop_assert_eq!(there.iter().flatten().count(), back.iter().flatten().count());
            for (mine, theirs) in there.iter().enumerate() {
                prop_assert!(theirs.is_none_or(|theirs| back[theirs] == Some(mine)));
            }
            let own: Vec<_> = (0..a.len()).map(Some).collect();
            prop_assert_eq!(pair_ports((A, &a), (A, &a)), own);
        }
    }
}
