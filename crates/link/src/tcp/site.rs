//! The interfaces and ports that a rank may use, by Ferrule's parameters or else by btl/tcp's.

#![forbid(unsafe_code)]

use std::ops::RangeInclusive;

use ferrule_base::Runtime;
use ferrule_base::params::{FromValue, Rule};
use ferrule_proto::tcp::paths::{Here, Pattern};
use ferrule_proto::tcp::record::Address;

use super::{Config, sys};
use crate::net::{self, Interface, Scope};

/// The first port that needs no privilege.
const FIRST_PORT: u16 = 1024;

/// What was set for a parameter of btl/tcp, given its short name and whether it is a number.
type Stock<'a> = &'a dyn Fn(&str, bool) -> Option<String>;

/// This host, as the settings leave it.
pub struct Site {
    pub here: Here,
    pub scope: Scope,
    pub ports: Ports,
    /// Set if a job of several hosts has no interface here.
    pub complaint: Option<Complaint>,
}

pub enum Complaint {
    /// About Ferrule's own parameters.
    Error(String),
    /// About btl/tcp's, which were not written for Ferrule; another link may serve.
    Warning(String),
}

impl Site {
    /// The error is a message for the user.
    pub fn survey(runtime: &dyn Runtime, config: &Config) -> Result<Self, String> {
        let stock = |name: &str, is_number| runtime.btl_tcp_setting(name, is_number);
        let filter = Filter::new(config, &stock, &|warning| runtime.warn(warning))?;
        let all = sys::with_descriptor(net::interfaces).map_err(|error| {
            format!("cannot list the network interfaces: {}", sys::explain(&error))
        })?;
        let has_other_hosts = runtime.job_size() > runtime.local_size();
        let complaint = (has_other_hosts && !all.iter().any(|it| filter.allows(it))).then(|| {
            let all: Vec<_> = all.iter().map(|it| format!("{} {}", it.name, it.net)).collect();
            let (prefix, all) = (filter.prefix, all.join(", "));
            let kind = if prefix == OWN { Complaint::Error } else { Complaint::Warning };
            kind(format!(
                "{prefix}_if_include and {prefix}_if_exclude leave no interface; this host has {all}"
            ))
        });
        let mut here = Here { stack: net::stack_id().unwrap_or(0), ..Here::default() };
        for found in all {
            let Interface { net, index: interface, speed, .. } = found;
            if filter.allows(&found) && !net.addr().is_loopback() {
                here.addresses.push(Address { net, interface, speed });
            } else {
                here.unpublished.push(net);
            }
        }
        let scope = Scope {
            chosen: here.addresses.iter().map(|address| address.net.addr()).collect(),
            loopback: here.loopback(),
            is_all: filter.include.is_empty() && filter.exclude.is_empty(),
            has_other_hosts,
        };
        Ok(Self { here, scope, ports: Ports::new(config, &stock), complaint })
    }
}

const OWN: &str = "btl_mx";

pub struct Ports {
    pub range: RangeInclusive<u16>,
    /// The parameters that set the first port and the count.
    pub names: [&'static str; 2],
}

impl Ports {
    fn new(config: &Config, stock: Stock) -> Self {
        let (first, count, names) = match (config.port_min, config.port_range) {
            (None, None) => {
                let number = |name| stock(name, true)?.parse::<u16>().ok().filter(|it| *it > 0);
                let names = ["btl_tcp_port_min_v4", "btl_tcp_port_range_v4"];
                (number("port_min_v4"), number("port_range_v4").map(u32::from), names)
            }
            (first, count) => (first, count, ["btl_mx_port_min", "btl_mx_port_range"]),
        };
        if first.is_none() && count.is_none() {
            return Self { range: 0..=0, names };
        }
        let first = first.unwrap_or(FIRST_PORT);
        let last = count.and_then(|count| (u32::from(first) + count - 1).try_into().ok());
        Self { range: first..=last.unwrap_or(u16::MAX), names }
    }
}

/// The interfaces that are allowed.
struct Filter {
    /// The component whose parameters say so.
    prefix: &'static str,
    include: Vec<Pattern>,
    exclude: Vec<Pattern>,
}

impl Filter {
    fn new(config: &Config, stock: Stock, warn: &dyn Fn(&str)) -> Result<Self, String> {
        let is_own = !(config.if_include.is_empty() && config.if_exclude.is_empty());
        let prefix = if is_own { OWN } else { "btl_tcp" };
        let list = |name, own: &Vec<String>| {
            let set = || Rule::List.parse(&stock(name, false)?, "").map(Vec::from_value);
            let items = if is_own { own.clone() } else { set().unwrap_or_default() };
            patterns(&format!("{prefix}_{name}"), &items, warn)
        };
        let include = list("if_include", &config.if_include)?;
        Ok(Self { prefix, include, exclude: list("if_exclude", &config.if_exclude)? })
    }

    fn allows(&self, found: &Interface) -> bool {
        let matches = |pattern: &Pattern| pattern.matches(&found.name, found.net.addr());
        (self.include.is_empty() || self.include.iter().any(matches))
            && !self.exclude.iter().any(matches)
    }
}

fn patterns(name: &str, items: &[String], warn: &dyn Fn(&str)) -> Result<Vec<Pattern>, String> {
    let (mappers, items): (Vec<_>, Vec<_>) = items.iter().partition(|item| is_mac(item));
    if let Some(mapper) = mappers.first() {
        warn(&format!("mx: {name} names the Myrinet mapper {mapper}, which has no effect"));
    }
    let parse = |item: &String| {
        Pattern::parse(item).ok_or_else(|| {
            format!("{name} holds \"{item}\", which is no subnet; write one as 10.1.0.0/16")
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
    use ferrule_base::params::Owner;

    use super::*;

    type Settings<'a> = &'a [(&'a str, &'a str)];

    fn with<T>(own: Settings, stock: Settings, make: impl Fn(&Config, Stock) -> T) -> T {
        let find = |name: &str, _| stock.iter().find(|set| set.0 == name).map(|set| set.1.into());
        make(&Config::load(own, Owner::MX).unwrap(), &find)
    }

    fn ports(own: Settings, stock: Settings) -> RangeInclusive<u16> {
        with(own, stock, Ports::new).range
    }

    /// Which of eth0, eth1 and ib0 are allowed.
    fn allowed(own: Settings, stock: Settings) -> Result<[bool; 3], String> {
        let filter = with(own, stock, |config, stock| Filter::new(config, stock, &|_| ()))?;
        let net = "10.1.0.1/24".parse().unwrap();
        let found = |name: &str| Interface { name: name.into(), index: 1, net, speed: 1 };
        Ok(["eth0", "eth1", "ib0"].map(|name| filter.allows(&found(name))))
    }

    #[test]
    fn a_port_range_stays_within_the_ports_that_exist() {
        assert_eq!(ports(&[], &[]), 0..=0);
        assert_eq!(ports(&[("port_min", "5000"), ("port_range", "2")], &[]), 5000..=5001);
        assert_eq!(ports(&[("port_min", "65000"), ("port_range", "999")], &[]), 65000..=65535);
        assert_eq!(ports(&[("port_range", "1")], &[]), 1024..=1024);
    }

    #[test]
    fn exclusion_narrows_inclusion_and_a_myrinet_mapper_selects_nothing() {
        let both = [("if_include", "eth*"), ("if_exclude", "eth1")];
        assert_eq!(allowed(&both, &[]), Ok([true, false, false]));
        assert_eq!(allowed(&[("if_include", "00:60:dd:47:b0:1c")], &[]), Ok([true; 3]));
        assert!(allowed(&[("if_exclude", "10.1/8")], &[]).unwrap_err().contains("no subnet"));
    }

    #[test]
    fn the_settings_of_btl_tcp_apply_unless_one_of_ferrules_is_set() {
        let stock = [("if_include", "eth1,ib0"), ("port_min_v4", "6000"), ("port_range_v4", "10")];
        assert_eq!(allowed(&[], &stock), Ok([false, true, true]));
        assert_eq!(allowed(&[("if_exclude", "ib0")], &stock), Ok([true, true, false]));
        assert_eq!(ports(&[], &stock), 6000..=6009);
        assert_eq!(ports(&[("port_min", "7000")], &stock), 7000..=65535);
    }
}
