//! The TCP link's parameters, and the addresses and ports that they select.

#![forbid(unsafe_code)]

use std::ops::RangeInclusive;
use std::time::Duration;

use ferrule_proto::tcp::paths::Pattern;

use crate::net::Interface;

ferrule_base::params! {
    /// The parameters of the TCP link.
    pub struct Config {
        if_include: Vec<String> = "", List,
            "The only interfaces to use between hosts: names, globs such as eth*, or subnets";
        if_exclude: Vec<String> = "", List,
            "Interfaces not to use between hosts: names, globs such as docker*, or subnets";
        port_min: Option<u16> = "auto", Number(1, 65535),
            "The lowest TCP port to listen on; each rank takes one";
        port_range: Option<u32> = "auto", Number(1, 65535),
            "How many ports from port_min up may be used";
        timeout: u32 = "10000", Number(0, 0xffff_ffff),
            "Milliseconds that one TCP connect may take, with 0 for the kernel's own limit";
        retries: u32 = "3", Number(0, 1_000_000),
            "Attempts to connect to each address of a peer";
        filter: u32 = "0xdeadbeef", Number(0, 0xffff_ffff),
            "A number that two ranks must share to connect over TCP";
        bonding: bool = "1", Flag,
            "Whether large messages are striped over equally fast paths";
        max_btls: usize = "8", Number(1, 64),
            "The most paths to one peer that bonding uses";
        dead_peer_seconds: u32 = "60", Number(3, 43200),
            "Seconds for which a peer's host may answer nothing before the peer counts as lost";
        congestion: Option<&'static str> = "auto", Choice(&["system", "cubic", "reno", "dctcp"]),
            "TCP congestion control; auto is Reno in place of CUBIC or BBR, else the system's";
    }
}

/// The first port that needs no privilege.
const FIRST_PORT: u16 = 1024;

impl Config {
    pub(super) fn ports(&self) -> RangeInclusive<u16> {
        if self.port_min.is_none() && self.port_range.is_none() {
            return 0..=0;
        }
        let first = self.port_min.unwrap_or(FIRST_PORT);
        let last = self.port_range.and_then(|count| (u32::from(first) + count - 1).try_into().ok());
        first..=last.unwrap_or(u16::MAX)
    }

    pub(super) fn most_lanes(&self) -> usize {
        if self.bonding { self.max_btls } else { 1 }
    }

    pub(super) fn connect_limit(&self) -> Option<Duration> {
        (self.timeout > 0).then(|| Duration::from_millis(self.timeout.into()))
    }

    pub(super) fn dead_time(&self) -> Duration {
        Duration::from_secs(self.dead_peer_seconds.into())
    }

    /// A test for the interfaces that the user allows. The error is a message for the user.
    pub(super) fn selector(
        &self,
        warn: impl Fn(&str),
    ) -> Result<impl Fn(&Interface) -> bool, String> {
        let include = patterns("if_include", &self.if_include, &warn)?;
        let exclude = patterns("if_exclude", &self.if_exclude, &warn)?;
        Ok(move |found: &Interface| {
            let matches = |pattern: &Pattern| pattern.matches(&found.name, found.net.addr());
            (include.is_empty() || include.iter().any(matches)) && !exclude.iter().any(matches)
        })
    }
}

fn patterns(name: &str, items: &[String], warn: impl Fn(&str)) -> Result<Vec<Pattern>, String> {
    let (mappers, items): (Vec<_>, Vec<_>) = items.iter().partition(|item| is_mac(item));
    if let Some(mapper) = mappers.first() {
        warn(&format!("mx: btl_mx_{name} names the Myrinet mapper {mapper}, which has no effect"));
    }
    let parse = |item: &String| {
        Pattern::parse(item).ok_or_else(|| {
            format!("btl_mx_{name} holds \"{item}\", which is no subnet; write one as 10.1.0.0/16")
        })
    };
    items.into_iter().map(parse).collect()
}

fn is_mac(item: &str) -> bool {
    let is_octet = |part: &str| part.len() == 2 && u8::from_str_radix(part, 16).is_ok();
    item.split(':').count() == 6 && item.split(':').all(is_octet)
}

#[cfg(test)]
mod tests {
    use super::*;
    use ferrule_base::params::Owner;

    fn load(set: &[(&str, &str)]) -> Config {
        Config::load(set, Owner::MX).unwrap()
    }

    #[test]
    fn a_port_range_stays_within_the_ports_that_exist() {
        assert_eq!(load(&[]).ports(), 0..=0);
        assert_eq!(load(&[("port_min", "5000"), ("port_range", "2")]).ports(), 5000..=5001);
        assert_eq!(load(&[("port_min", "65000"), ("port_range", "999")]).ports(), 65000..=65535);
        assert_eq!(load(&[("port_range", "1")]).ports(), 1024..=1024);
    }

    #[test]
    fn exclusion_narrows_inclusion_and_a_myrinet_mapper_selects_nothing() {
        let allows = |set: &[(&str, &str)], name: &str| {
            let net = "10.1.0.1/24".parse().unwrap();
            let found = Interface { name: name.into(), index: 1, net, speed: 1 };
            load(set).selector(|_| ()).map(|allowed| allowed(&found))
        };
        let both = [("if_include", "eth*"), ("if_exclude", "eth1")];
        assert_eq!(
            ["eth0", "eth1", "ib0"].map(|name| allows(&both, name).unwrap()),
            [true, false, false]
        );
        assert_eq!(allows(&[("if_include", "00:60:dd:47:b0:1c")], "eth0"), Ok(true));
        assert!(allows(&[("if_exclude", "10.1/8")], "eth0").unwrap_err().contains("no subnet"));
    }
}
