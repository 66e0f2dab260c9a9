//! This host's IP addresses, and the sockets that listen on them and dial a peer's.

#![forbid(unsafe_code)]

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::{fs, io};

use if_addrs::IfAddr;
use ipnet::IpNet;
use socket2::{Domain, Socket, Type};

/// What an interface that does not state its speed is taken to carry, in Mbit/s.
const UNKNOWN_SPEED: u32 = 1000;

/// One address of an interface that is running.
#[derive(Clone, Debug)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    /// The address with the length of its subnet's prefix.
    pub net: IpNet,
    /// In Mbit/s.
    pub speed: u32,
}

/// Every address in use on this host, loopback included. IPv6 link-local ones are left out,
/// since they mean nothing without an interface.
pub fn interfaces() -> io::Result<Vec<Interface>> {
    let running = if_addrs::get_if_addrs()?.into_iter().filter(if_addrs::Interface::is_oper_up);
    let usable = running.filter_map(|found| {
        let prefix = match &found.addr {
            IfAddr::V4(v4) => v4.prefixlen,
            IfAddr::V6(v6) if v6.ip.is_unicast_link_local() => return None,
            IfAddr::V6(v6) => v6.prefixlen,
        };
        Some(Interface {
            net: IpNet::new(found.ip(), prefix).ok()?,
            index: found.index.unwrap_or(0),
            speed: speed(&found.name).unwrap_or(UNKNOWN_SPEED),
            name: found.name,
        })
    });
    Ok(usable.collect())
}

fn speed(name: &str) -> Option<u32> {
    // An alias such as "eth0:1" has no folder of its own.
    let device = name.split(':').next()?;
    let text = fs::read_to_string(format!("/sys/class/net/{device}/speed")).ok()?;
    text.trim().parse().ok().filter(|speed| (1..u32::MAX).contains(speed))
}

/// Names the running kernel and this network namespace, if /proc tells.
pub fn stack_id() -> Option<u64> {
    let mut hasher = DefaultHasher::new();
    fs::read("/proc/sys/kernel/random/boot_id").ok()?.hash(&mut hasher);
    fs::read_link("/proc/self/ns/net").ok()?.hash(&mut hasher);
    Some(hasher.finish())
}

/// Listens without blocking on every IPv4 and IPv6 address, at the first free port of `ports`,
/// and returns that port too. With `0..=0` the kernel chooses it.
pub fn listen(ports: RangeInclusive<u16>) -> io::Result<(Socket, u16)> {
    let mut last = io::ErrorKind::AddrInUse.into();
    for port in ports {
        let both = listen_at(Ipv6Addr::UNSPECIFIED.into(), port);
        let either = both.or_else(|error| match error.kind() {
            io::ErrorKind::AddrInUse => Err(error),
            _ => listen_at(Ipv4Addr::UNSPECIFIED.into(), port),
        });
        match either {
            Ok(listening) => return Ok(listening),
            Err(error) => last = error,
        }
    }
    Err(last)
}

fn listen_at(ip: IpAddr, port: u16) -> io::Result<(Socket, u16)> {
    let address = SocketAddr::new(ip, port);
    let socket = open(address)?;
    if ip.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // The connections of a job that has just ended must not keep its ports from the next one.
    socket.set_reuse_address(port != 0)?;
    socket.bind(&address.into())?;
    socket.listen(i32::MAX)?;
    let port = socket.local_addr()?.as_socket().map_or(port, |bound| bound.port());
    Ok((socket, port))
}

/// Starts to connect. The socket becomes writable once that is over, and `take_error` says how.
pub fn dial(address: SocketAddr) -> io::Result<Socket> {
    let socket = open(address)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

/// A socket that never blocks and that no program started by this one inherits.
fn open(address: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_is_listed() {
        assert!(interfaces().unwrap().iter().any(|found| found.net.addr().is_loopback()));
    }

    #[test]
    fn a_port_that_is_taken_is_refused() {
        let (_held, port) = listen(0..=0).unwrap();
        assert_eq!(listen(port..=port).unwrap_err().kind(), io::ErrorKind::AddrInUse);
    }
}
