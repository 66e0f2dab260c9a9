//! Chooses the address that a port sends from, and finds what the host knows about its network.

#![forbid(unsafe_code)]

use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

use ferrule_base::params::Owner;
use if_addrs::{IfAddr, Interface};
use ipnet::IpNet;

use super::{Config, PortRecord, Protocol};

/// `struct ibv_gid_entry`, which rdma-sys lacks.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub(super) struct GidEntry {
    pub gid: [u8; 16],
    pub index: u32,
    port: u32,
    kind: u32,
    interface: u32,
}

impl GidEntry {
    fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.gid).to_canonical()
    }

    pub fn is_roce_v2(&self) -> bool {
        self.kind == 2
    }
}

/// The addresses that the user allows.
#[derive(Default)]
pub struct Filter {
    subnets: Vec<IpNet>,
    vlan: Option<u16>,
    index: Option<u8>,
}

impl Filter {
    pub fn new(config: &Config, owner: Owner) -> Result<Self, String> {
        let parse = |text: &String| {
            text.parse().map_err(|_| {
                let name = owner.full_name("subnet");
                format!("\"{text}\" in {name} is no subnet; write it like 10.1.0.0/16")
            })
        };
        let subnets = config.subnet.iter().map(parse).collect::<Result<_, _>>()?;
        Ok(Self { subnets, vlan: config.vlan, index: config.gid_index })
    }

    fn allows(&self, entry: &GidEntry, interface: Option<&Interface>) -> bool {
        let mut ips = [entry.ip()].into_iter().chain(interface.map(Interface::ip));
        self.index.is_none_or(|index| entry.index == index.into())
            && self.vlan.is_none_or(|vlan| vlan == interface.map_or(0, vlan_of))
            && (self.subnets.is_empty()
                || ips.any(|ip| self.subnets.iter().any(|subnet| subnet.contains(&ip))))
    }
}

/// The index of the GID to send from, and a record with its address. Either kind of RoCE stands
/// for both. The error says why there is none.
pub(super) fn choose(
    protocol: Protocol,
    table: &[GidEntry],
    filter: &Filter,
) -> Result<(u8, PortRecord), &'static str> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let is_roce = matches!(protocol, Protocol::RoceV1 | Protocol::RoceV2);
    let interface_of = |entry: &GidEntry| {
        best_address(&interfaces, |it| match protocol {
            Protocol::RoceV1 | Protocol::RoceV2 => it.ip() == entry.ip(),
            Protocol::Iwarp => {
                it.index == Some(entry.interface)
                    || hardware_address(it).as_deref() == Some(&entry.gid[..6])
            }
            // The hardware address of an IP-over-InfiniBand interface ends with its port's GUID.
            Protocol::InfiniBand => {
                hardware_address(it).is_some_and(|address| address.ends_with(&entry.gid[8..]))
            }
            Protocol::Efa => false,
        })
    };
    let all = table.iter().map(|entry| (entry, interface_of(entry)));
    let all: Vec<_> = all.filter(|it| protocol != Protocol::Iwarp || it.1.is_some()).collect();
    let allowed = all.iter().filter(|(entry, interface)| filter.allows(entry, *interface));
    let best = allowed.min_by_key(|(entry, it)| is_roce.then(|| order(entry, it.is_some())));
    let &(entry, interface) = best.ok_or(match all.len() {
        0 => "it has no address",
        _ => "none of its addresses fits the parameters subnet, vlan and gid_index",
    })?;
    let protocol = match entry.is_roce_v2() {
        _ if !is_roce => protocol,
        true => Protocol::RoceV2,
        false => Protocol::RoceV1,
    };
    let network = interface.map(|interface| match &interface.addr {
        IfAddr::V4(v4) => (interface.ip(), v4.prefixlen),
        IfAddr::V6(v6) => (interface.ip(), v6.prefixlen),
    });
    let mut record = PortRecord::new(protocol, entry.gid, network);
    record.has_gateway = interface.is_some_and(has_gateway).into();
    Ok((entry.index as u8, record))
}

/// Sorts the best GID of a RoCE port first. Its table has other network namespaces' addresses too.
fn order(entry: &GidEntry, is_ours: bool) -> impl Ord + use<> {
    (!is_ours, rank(entry.ip()), !entry.is_roce_v2())
}

const LINK_LOCAL: u8 = 3;

/// Orders addresses by how likely a peer is to reach them, the best first.
fn rank(ip: IpAddr) -> u8 {
    match ip {
        IpAddr::V4(v4) if v4.is_link_local() => 2,
        IpAddr::V4(_) => 0,
        IpAddr::V6(v6) if v6.is_unicast_link_local() => LINK_LOCAL,
        IpAddr::V6(_) => 1,
    }
}

fn best_address(all: &[Interface], ours: impl Fn(&Interface) -> bool) -> Option<&Interface> {
    all.iter().filter(|it| rank(it.ip()) != LINK_LOCAL && ours(it)).min_by_key(|it| rank(it.ip()))
}

/// A file about the interface's device, in a directory that has one for each.
fn read_about(interface: &Interface, directory: &str, file: &str) -> Option<String> {
    let name = interface.name.split(':').next()?;
    std::fs::read_to_string(format!("{directory}/{name}{file}")).ok()
}

fn hardware_address(interface: &Interface) -> Option<Vec<u8>> {
    let text = read_about(interface, "/sys/class/net", "/address")?;
    text.trim().split(':').map(|byte| u8::from_str_radix(byte, 16).ok()).collect()
}

fn vlan_of(interface: &Interface) -> u16 {
    let text = read_about(interface, "/proc/net/vlan", "").unwrap_or_default();
    number_after(&text, "VID:").unwrap_or(0)
}

/// Whether any routing table leads through the interface to a router.
fn has_gateway(interface: &Interface) -> bool {
    let gateways = getifs::gateway_addrs().unwrap_or_default();
    let is_v4 = interface.ip().is_ipv4();
    gateways.iter().any(|it| Some(it.index()) == interface.index && it.addr().is_ipv4() == is_v4)
}

fn number_after<T: std::str::FromStr>(text: &str, label: &str) -> Option<T> {
    text.split_once(label)?.1.split_whitespace().next()?.parse().ok()
}

/// The traffic class that the site has given a RoCE v2 port, for the driver or for rdma_cm. Where
/// it has none, switches commonly keep DSCP 26 lossless; 106 is that with ECN.
pub(super) fn traffic_class(device: &Path, port: u8) -> u8 {
    let name = device.file_name().unwrap_or_default().display();
    let manager = format!("/sys/kernel/config/rdma_cm/{name}/ports/{port}/default_roce_tos");
    let read = |path: &Path, label| number_after(&std::fs::read_to_string(path).ok()?, label);
    read(&device.join(format!("tc/{port}/traffic_class")), "Global tclass=")
        .or_else(|| read(manager.as_ref(), "").filter(|&class| class != 0))
        .unwrap_or(106)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table() -> Vec<GidEntry> {
        let addresses = ["fe80::1", "::ffff:203.0.113.1", "2001:db8::2", "::ffff:198.51.100.2"];
        let entry = |index: u32| GidEntry {
            gid: addresses[index as usize / 2].parse::<Ipv6Addr>().unwrap().octets(),
            kind: 1 + index % 2,
            index,
            ..GidEntry::default()
        };
        (0..8).map(entry).collect()
    }

    #[test]
    fn a_gid_of_this_namespace_comes_first_then_ipv4_then_roce_v2() {
        let chosen = table().into_iter().min_by_key(|it| order(it, it.gid[15] == 2));
        assert_eq!(chosen.map(|it| it.index), Some(7));
    }

    #[test]
    fn parameters_choose_the_gid() {
        let chosen = |settings: &[(&str, &str)]| {
            let filter = Filter::new(&Config::load(settings, Owner::MVAPI)?, Owner::MVAPI)?;
            Ok::<_, String>(choose(Protocol::RoceV2, &table(), &filter)?.0)
        };
        assert_eq!(chosen(&[]), Ok(3));
        assert_eq!(chosen(&[("gid_index", "4")]), Ok(4));
        assert_eq!(chosen(&[("subnet", "2001:db8::/32, 10.0.0.0/8")]), Ok(5));
        assert!(chosen(&[("vlan", "7")]).is_err_and(|why| why.contains("none of its addresses")));
        assert!(chosen(&[("subnet", "eth0")]).is_err_and(|why| why.contains("is no subnet")));
    }
}
