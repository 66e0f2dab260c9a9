//! Which of a peer's addresses to dial, and in what order.

use std::cmp::Reverse;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::record::{Address, Record};

/// Loopback beats every network.
const LOOPBACK_SPEED: u32 = u32::MAX;

/// An item of `if_include` or `if_exclude`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// An interface's name, where `*` stands for any characters and `?` for one.
    Name(String),
    Subnet(IpNet),
}

impl Pattern {
    /// `None` for a subnet that is misspelt; no interface has a slash in its name.
    pub fn parse(item: &str) -> Option<Self> {
        match item.parse::<IpAddr>() {
            Ok(ip) => Some(Self::Subnet(ip.into())),
            Err(_) if item.contains('/') => item.parse().ok().map(Self::Subnet),
            Err(_) => Some(Self::Name(item.into())),
        }
    }

    pub fn matches(&self, interface: &str, ip: IpAddr) -> bool {
        match self {
            Self::Subnet(net) => net.contains(&ip),
            Self::Name(pattern) => {
                // "eth0" covers its alias "eth0:1".
                let device = interface.split(':').next().unwrap_or(interface);
                [interface, device].iter().any(|name| glob(pattern.as_bytes(), name.as_bytes()))
            }
        }
    }
}

fn glob(pattern: &[u8], name: &[u8]) -> bool {
    match (pattern, name) {
        ([], _) => name.is_empty(),
        ([b'*', b'*', ..], _) => glob(&pattern[1..], name),
        ([b'*', rest @ ..], _) => (0..=name.len()).any(|skip| glob(rest, &name[skip..])),
        ([wanted, rest @ ..], [got, more @ ..]) => {
            (*wanted == b'?' || wanted == got) && glob(rest, more)
        }
        (_, []) => false,
    }
}

/// One way to dial a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    pub to: SocketAddr,
    /// Of the slower end, in Mbit/s; through a router, the best that can be hoped for.
    pub speed: u32,
    /// This host's interface, if the address is in one of its subnets.
    pub from_interface: Option<u32>,
    pub to_interface: u32,
}

/// This host, as far as it decides which paths exist.
#[derive(Clone, Debug, Default)]
pub struct Here {
    /// As in a [`Record`].
    pub stack: u64,
    /// What this rank publishes.
    pub addresses: Vec<Address>,
    /// The host's other addresses: loopback, and what the user excluded.
    pub unpublished: Vec<IpNet>,
}

/// The paths to a peer, the best first, and its addresses that are no path, each with the reason.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub paths: Vec<Path>,
    pub skipped: Vec<(IpAddr, &'static str)>,
}

impl Here {
    /// The address at which ranks of this host meet.
    pub fn loopback(&self) -> Option<IpAddr> {
        self.unpublished.iter().map(IpNet::addr).filter(IpAddr::is_loopback).min()
    }

    /// `neighbour` says that the launcher put the peer on this host.
    pub fn plan(&self, peer: &Record, neighbour: bool) -> Plan {
        let mut plan = Plan::default();
        if neighbour || peer.stack == self.stack {
            plan.paths.extend(self.loopback().map(|ip| Path {
                to: (ip, peer.port).into(),
                speed: LOOPBACK_SPEED,
                from_interface: Some(0),
                to_interface: 0,
            }));
        }
        for address in &peer.addresses {
            match self.path(address, peer.port) {
                Ok(path) => plan.paths.push(path),
                Err(reason) => plan.skipped.push((address.net.addr(), reason)),
            }
        }
        plan.paths.sort_by_key(|path| (path.from_interface.is_none(), Reverse(path.speed)));
        plan
    }

    fn path(&self, theirs: &Address, port: u16) -> Result<Path, &'static str> {
        let ip = theirs.net.addr();
        let mut all = self.addresses.iter().map(|mine| &mine.net).chain(&self.unpublished);
        if all.any(|net| net.addr() == ip) {
            return Err("this host has the same address");
        }
        let family = self.addresses.iter().filter(|mine| mine.net.addr().is_ipv4() == ip.is_ipv4());
        let shared = family.clone().filter(|mine| mine.net.contains(&ip));
        let direct = shared.max_by_key(|mine| mine.net.prefix_len());
        if direct.is_none() && self.unpublished.iter().any(|net| net.contains(&ip)) {
            return Err(
                "if_include or if_exclude, of btl_mx or btl_tcp, rules out its subnet here",
            );
        }
        let mine = direct.or(family.max_by_key(|mine| mine.speed));
        let mine = mine.ok_or("this host has no usable address of that IP version")?;
        Ok(Path {
            to: (ip, port).into(),
            speed: mine.speed.min(theirs.speed),
            from_interface: direct.map(|mine| mine.interface),
            to_interface: theirs.interface,
        })
    }

    /// What `path` turned out to be, now that the kernel has chosen to leave from `source`.
    pub fn settle(&self, path: Path, source: IpAddr) -> Path {
        let Some(mine) = self.addresses.iter().find(|mine| mine.net.addr() == source) else {
            return path;
        };
        Path { speed: path.speed.min(mine.speed), from_interface: Some(mine.interface), ..path }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addresses(list: &[(&str, u32)]) -> Vec<Address> {
        let numbered = (1..).zip(list);
        numbered
            .map(|(interface, &(net, speed))| Address {
                net: net.parse().unwrap(),
                interface,
                speed,
            })
            .collect()
    }

    /// The addresses to dial, in order, from a host that has excluded 10.9.0.0/24.
    fn order(mine: &[(&str, u32)], theirs: &[(&str, u32)], stack: u64) -> Vec<String> {
        let unpublished = ["::1/128", "127.0.0.1/8", "10.9.0.1/24"].map(|net| net.parse().unwrap());
        let here = Here { stack: 1, addresses: addresses(mine), unpublished: unpublished.into() };
        let peer =
            Record { secret: [0; 16], seed: None, stack, port: 9, addresses: addresses(theirs) };
        here.plan(&peer, false).paths.iter().map(|path| path.to.ip().to_string()).collect()
    }

    #[test]
    fn shared_subnets_come_first_and_the_fastest_of_them() {
        let mine = [("10.1.0.1/24", 1000), ("10.2.0.1/24", 25000)];
        let theirs = [("10.3.0.2/24", 40000), ("10.1.0.2/24", 40000), ("10.2.0.2/24", 10000)];
        assert_eq!(order(&mine, &theirs, 2), ["10.2.0.2", "10.1.0.2", "10.3.0.2"]);
    }

    #[test]
    fn own_excluded_and_unspeakable_addresses_are_never_dialled() {
        let theirs = [("172.17.0.1/16", 10), ("10.9.0.2/24", 10), ("fd00::2/64", 10)];
        assert_eq!(order(&[("172.17.0.1/16", 10)], &theirs, 2), [""; 0]);
    }

    #[test]
    fn ranks_of_one_host_use_loopback_alone() {
        let both = [("10.1.0.1/24", 1000)];
        assert_eq!(order(&both, &both, 1), ["127.0.0.1"]);
        assert_eq!(order(&[], &[], 1), ["127.0.0.1"]);
    }

    #[test]
    fn patterns_are_names_globs_addresses_or_subnets() {
        let matches = |item| Pattern::parse(item).unwrap().matches("eth10:1", [10, 1, 2, 3].into());
        for item in ["eth10", "eth10:1", "eth*", "e?h*0", "10.1.2.3", "10.1.0.9/16"] {
            assert!(matches(item), "{item}");
        }
        for item in ["eth1", "eth?", "*x*", "10.1.2.4", "10.2.0.0/16", "::/0"] {
            assert!(!matches(item), "{item}");
        }
        assert_eq!(Pattern::parse("10.1/16"), None);
    }
}
