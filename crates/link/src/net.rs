//! This host's IP addresses, and the sockets that listen on them and dial a peer's.

#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::{Range, RangeInclusive};
use std::sync::atomic::{AtomicUsize, Ordering};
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

/// Where a rank may listen.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    /// The addresses of the chosen interfaces, without loopback's.
    pub chosen: Vec<IpAddr>,
    pub loopback: Option<IpAddr>,
    /// No interface is ruled out.
    pub is_all: bool,
    /// The job has ranks on other hosts.
    pub has_other_hosts: bool,
}

/// Sockets that share one port and never block. A job on one host listens on loopback alone, and
/// holds the port on the other addresses until it [`widen`](Self::widen)s.
pub struct Listeners {
    pub port: u16,
    sockets: Vec<Socket>,
    /// How many of `sockets` listen.
    listening: AtomicUsize,
}

impl Listeners {
    /// Takes the first port of `ports` that is free on every address. With `0..=0` the kernel
    /// chooses it.
    pub fn open(scope: &Scope, ports: RangeInclusive<u16>) -> io::Result<Self> {
        // The kernel's choice for one address may be taken on the next.
        let tries = if *ports.start() == 0 { 64 } else { 1 };
        let mut last = io::ErrorKind::AddrInUse.into();
        for port in ports.flat_map(|port| std::iter::repeat_n(port, tries)) {
            match Self::open_at(scope, port) {
                Ok(listeners) => return Ok(listeners),
                Err(error) => last = error,
            }
        }
        Err(last)
    }

    fn open_at(scope: &Scope, wanted: u16) -> io::Result<Self> {
        let mut this = Self { port: wanted, sockets: Vec::new(), listening: 0.into() };
        let mut bind = |ip| {
            let socket = bind(SocketAddr::new(ip, this.port), wanted != 0)?;
            this.port = socket.local_addr()?.as_socket().map_or(wanted, |bound| bound.port());
            this.sockets.push(socket);
            Ok::<_, io::Error>(())
        };
        if scope.is_all && scope.has_other_hosts {
            bind(Ipv6Addr::UNSPECIFIED.into()).or_else(|error| match error.kind() {
                io::ErrorKind::AddrInUse => Err(error),
                _ => bind(Ipv4Addr::UNSPECIFIED.into()),
            })?;
        } else {
            // Two interfaces may have one address.
            let chosen: BTreeSet<_> = scope.chosen.iter().copied().collect();
            scope.loopback.into_iter().chain(chosen).try_for_each(bind)?;
        }
        let count = if scope.has_other_hosts { usize::MAX } else { scope.loopback.iter().len() };
        this.listen_on_first(count)?;
        Ok(this)
    }

    fn listen_on_first(&self, count: usize) -> io::Result<Range<usize>> {
        let count = count.min(self.sockets.len());
        let new = self.listening.fetch_max(count, Ordering::Relaxed)..count;
        new.clone().try_for_each(|index| self.sockets[index].listen(i32::MAX))?;
        Ok(new)
    }

    /// Listens on every chosen address, and returns which [`sockets`](Self::sockets) that adds.
    pub fn widen(&self) -> io::Result<Range<usize>> {
        self.listen_on_first(usize::MAX)
    }

    /// Whether [`widen`](Self::widen) has nothing left to do.
    pub fn is_wide(&self) -> bool {
        self.sockets().len() == self.sockets.len()
    }

    /// Those that listen.
    pub fn sockets(&self) -> &[Socket] {
        &self.sockets[..self.listening.load(Ordering::Relaxed)]
    }
}

fn bind(address: SocketAddr, is_fixed: bool) -> io::Result<Socket> {
    let socket = open(address)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
        // An address whose duplicate detection is not over.
        socket.set_freebind_v6(true)?;
    }
    // The connections of a job that has just ended must not keep its ports from the next one.
    socket.set_reuse_address(is_fixed)?;
    socket.bind(&address.into())?;
    Ok(socket)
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

    /// Another loopback address stands in for an interface.
    fn scope(has_other_hosts: bool) -> Scope {
        let (loopback, chosen) = (Some([127, 0, 0, 1].into()), vec![[127, 0, 0, 2].into()]);
        Scope { chosen, loopback, is_all: false, has_other_hosts }
    }

    fn answering(listeners: &Listeners) -> [bool; 3] {
        let dial =
            |last| std::net::TcpStream::connect((Ipv4Addr::new(127, 0, 0, last), listeners.port));
        [1, 2, 3].map(|last| dial(last).is_ok())
    }

    #[test]
    fn a_port_that_is_taken_is_refused() {
        let held = Listeners::open(&scope(false), 0..=0).unwrap();
        let again = Listeners::open(&scope(false), held.port..=held.port);
        assert_eq!(again.err().map(|error| error.kind()), Some(io::ErrorKind::AddrInUse));
    }

    #[test]
    fn only_chosen_addresses_answer_and_on_one_host_only_when_needed() {
        assert_eq!(answering(&Listeners::open(&scope(true), 0..=0).unwrap()), [true, true, false]);
        let listeners = Listeners::open(&scope(false), 0..=0).unwrap();
        assert_eq!(answering(&listeners), [true, false, false]);
        assert_eq!(listeners.widen().unwrap(), 1..2);
        assert_eq!(answering(&listeners), [true, true, false]);
        assert!(listeners.is_wide() && listeners.widen().unwrap().is_empty());
    }
}
