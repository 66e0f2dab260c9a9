//! An open port: its device context, protection domain, limits and address.

use std::ffi::CStr;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

use if_addrs::{IfAddr, Interface};
use rdma_sys::*;

use super::{Blank, Event, Handle, PortRecord, Protocol, Result, check};

const LINK_LAYER_ETHERNET: u8 = 2;
const GID_TYPE_ROCE_V2: u32 = 2;

/// `struct ibv_gid_entry`, which rdma-sys lacks.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
struct GidEntry {
    gid: [u8; 16],
    index: u32,
    port: u32,
    kind: u32,
    interface: u32,
}

unsafe extern "C" {
    fn _ibv_query_gid_ex(
        context: *mut ibv_context,
        port: u32,
        index: u32,
        entry: *mut GidEntry,
        flags: u32,
        entry_size: usize,
    ) -> i32;
}

/// The host's RDMA devices.
pub(super) struct Devices {
    list: Option<Handle<*mut ibv_device>>,
    count: usize,
}

impl Devices {
    pub fn list() -> Self {
        let mut count = 0;
        // SAFETY: plain calls. Before Linux 5.12 a fork takes pinned pages from the parent unless
        // `ibv_fork_init` came first; it fails harmlessly if another library has pinned memory.
        let list = unsafe {
            if ibv_is_fork_initialized() == 0 {
                ibv_fork_init();
            }
            ibv_get_device_list(&mut count)
        };
        let list = Handle::new("ibv_get_device_list", list).ok();
        Self { count: if list.is_some() { count as usize } else { 0 }, list }
    }

    pub fn iter(&self) -> impl Iterator<Item = Device<'_>> {
        let list = self.list.iter();
        // SAFETY: the list holds `count` devices, which live as long as it does.
        list.flat_map(|list| (0..self.count).map(|at| Device(unsafe { &**list.raw().add(at) })))
    }
}

impl Drop for Devices {
    fn drop(&mut self) {
        if let Some(list) = &self.list {
            // SAFETY: no `Device` outlives the list, and open contexts do not need it.
            unsafe { ibv_free_device_list(list.raw()) };
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Device<'a>(&'a ibv_device);

impl Device<'_> {
    pub fn name(self) -> String {
        // SAFETY: libibverbs ends the name with a zero.
        unsafe { CStr::from_ptr(self.0.name.as_ptr()) }.to_string_lossy().into_owned()
    }

    pub fn open(self) -> Result<Context> {
        // SAFETY: the device is in a live list, and the call does not change it.
        let raw = unsafe { ibv_open_device(std::ptr::from_ref(self.0).cast_mut()) };
        let mut context = Context {
            handle: Handle::new("ibv_open_device", raw)?,
            limits: Blank::blank(),
            iwarp: self.0.transport_type == ibv_transport_type::IBV_TRANSPORT_IWARP,
        };
        // SAFETY: the context is open, and owns its descriptor.
        unsafe {
            check("ibv_query_device", ibv_query_device(raw, &mut context.limits))?;
            check("fcntl", libc::fcntl((*raw).async_fd, libc::F_SETFL, libc::O_NONBLOCK))?;
        }
        Ok(context)
    }
}

/// An open device. Each port has its own, so that it has its own stream of events.
pub(super) struct Context {
    pub handle: Handle<ibv_context>,
    limits: ibv_device_attr,
    iwarp: bool,
}

impl Context {
    pub fn port_count(&self) -> u8 {
        self.limits.phys_port_cnt
    }

    fn port(&self, number: u8) -> Result<ibv_port_attr> {
        let mut port = ibv_port_attr::blank();
        // SAFETY: the context is open, and this entry point fills a prefix of the struct.
        let code = unsafe { ibv_query_port(self.handle.raw(), number, (&raw mut port).cast()) };
        check("ibv_query_port", code).map(|()| port)
    }

    fn gid(&self, port: u8, index: u32) -> Option<GidEntry> {
        let (mut entry, size) = (GidEntry::default(), size_of::<GidEntry>());
        // SAFETY: the context is open, and the entry has the size given.
        let code = unsafe {
            _ibv_query_gid_ex(self.handle.raw(), port.into(), index, &mut entry, 0, size)
        };
        (code == 0).then_some(entry)
    }

    fn gids(&self, number: u8, port: &ibv_port_attr) -> impl Iterator<Item = GidEntry> {
        (0..port.gid_tbl_len.min(256) as u32).filter_map(move |at| self.gid(number, at))
    }

    /// Empty entries, and those that cannot be read, are zero.
    fn partition_keys(&self, number: u8, port: &ibv_port_attr) -> impl Iterator<Item = u16> {
        (0..port.pkey_tbl_len).map(move |index| {
            let mut key = 0;
            // SAFETY: the context is open.
            unsafe { ibv_query_pkey(self.handle.raw(), number, index.into(), &mut key) };
            u16::from_be(key)
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: everything made from the context holds the `Port` that owns it.
        unsafe { ibv_close_device(self.handle.raw()) };
    }
}

/// What the device says it can do. Inline data has no query: see [`Qp::sizes`](super::Qp::sizes).
#[derive(Clone, Copy, Debug)]
pub struct Caps {
    /// Work requests in one send or receive queue.
    pub max_qp_wr: u32,
    pub max_cqe: u32,
    /// Zero without shared receive queues.
    pub max_srq_wr: u32,
    /// Reads and atomics that a queue pair may have started.
    pub max_reads_out: u8,
    /// Reads and atomics that a queue pair can be serving.
    pub max_reads_in: u8,
    pub max_message: u32,
    pub atomics: bool,
    /// The port's nominal rate, in Mbit/s.
    pub bandwidth: u32,
    /// The first partition that the port is a full member of, or else 0.
    pub pkey_index: u16,
}

/// An active port with a protection domain of its own.
pub struct Port {
    /// `device:port`.
    pub name: String,
    pub number: u8,
    pub caps: Caps,
    /// What peers need to know.
    pub record: PortRecord,
    /// It changes when the address is removed and added again.
    pub(super) gid_index: AtomicU8,
    gid_is_gone: AtomicBool,
    pub(super) flags: u8,
    pub(super) domain: Handle<ibv_pd>,
    pub(super) context: Context,
}

impl Port {
    /// The error says why the port cannot be used.
    pub(super) fn open(device: Device, number: u8) -> std::result::Result<Arc<Self>, String> {
        let context = device.open().map_err(|error| error.to_string())?;
        let port = context.port(number).map_err(|error| error.to_string())?;
        if port.state != ibv_port_state::IBV_PORT_ACTIVE {
            let waiting = port.state == ibv_port_state::IBV_PORT_INIT;
            return Err(if waiting { "it waits for a subnet manager" } else { "it is down" }.into());
        }
        let (gid_index, record) = address(&context, number, &port).ok_or("it has no address")?;
        let limits = &context.limits;
        let caps = Caps {
            max_qp_wr: limits.max_qp_wr as u32,
            max_cqe: limits.max_cqe as u32,
            max_srq_wr: if limits.max_srq > 0 { limits.max_srq_wr as u32 } else { 0 },
            max_reads_out: limits.max_qp_init_rd_atom.min(255) as u8,
            max_reads_in: limits.max_qp_rd_atom.min(255) as u8,
            // Some iWARP drivers leave it unset.
            max_message: if port.max_msg_sz == 0 { 1 << 30 } else { port.max_msg_sz },
            // iWARP's connection manager never grants a queue pair the right to them.
            atomics: !context.iwarp && limits.atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE,
            bandwidth: bandwidth(&port),
            pkey_index: full_membership(context.partition_keys(number, &port)),
        };
        // SAFETY: the context is open.
        let domain = Handle::new("ibv_alloc_pd", unsafe { ibv_alloc_pd(context.handle.raw()) })
            .map_err(|error| error.to_string())?;
        let name = format!("{}:{number}", device.name());
        Ok(Arc::new(Self {
            name,
            number,
            caps,
            record,
            gid_index: gid_index.into(),
            gid_is_gone: false.into(),
            flags: port.flags,
            domain,
            context,
        }))
    }

    /// Looks whether the port still has the address that it published.
    pub(super) fn check_address(&self) -> Option<Event> {
        let port = self.context.port(self.number).ok()?;
        if self.record.is(Protocol::InfiniBand) && ![0, self.record.lid.get()].contains(&port.lid) {
            return Some(Event::Fatal("the subnet manager gave the port another LID"));
        }
        let v2 = self.record.is(Protocol::RoceV2);
        let ours = |it: &GidEntry| it.gid == self.record.gid && (it.kind == GID_TYPE_ROCE_V2) == v2;
        let found = self.context.gids(self.number, &port).find(ours);
        let was_gone = self.gid_is_gone.swap(found.is_none(), Relaxed);
        match found.map(|entry| entry.index as u8) {
            Some(index) => (self.gid_index.swap(index, Relaxed) != index || was_gone)
                .then_some(Event::AddressBack),
            None => (!was_gone).then_some(Event::AddressGone),
        }
    }
}

/// Two limited members of a partition cannot talk to each other.
fn full_membership(mut keys: impl Iterator<Item = u16>) -> u16 {
    const FULL: u16 = 0x8000;
    keys.position(|key| key > FULL).unwrap_or(0) as u16
}

impl Drop for Port {
    fn drop(&mut self) {
        // SAFETY: everything made in the domain holds this port.
        unsafe { ibv_dealloc_pd(self.domain.raw()) };
    }
}

fn bandwidth(port: &ibv_port_attr) -> u32 {
    // Width and speed each have one bit set.
    const LANES: [u32; 5] = [1, 4, 8, 12, 2];
    const MBITS: [u32; 8] = [2000, 4000, 8000, 10_000, 14_000, 25_000, 50_000, 100_000];
    let pick =
        |table: &[u32], bit: u8| *table.get(bit.trailing_zeros() as usize).unwrap_or(&table[0]);
    pick(&LANES, port.active_width) * pick(&MBITS, port.active_speed)
}

/// The index of the GID to send from, and the port's record.
fn address(context: &Context, number: u8, port: &ibv_port_attr) -> Option<(u8, PortRecord)> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let (protocol, entry, interface) = if context.iwarp {
        let entry = context.gid(number, 0)?;
        let interface = best_address(&interfaces, |it| {
            it.index == Some(entry.interface)
                || hardware_address(it).as_deref() == Some(&entry.gid[..6])
        });
        (Protocol::Iwarp, entry, Some(interface?))
    } else if port.link_layer == LINK_LAYER_ETHERNET {
        let entry = best_gid(context.gids(number, port), |ip| {
            best_address(&interfaces, |it| it.ip() == ip).is_some()
        })?;
        let protocol =
            if entry.kind == GID_TYPE_ROCE_V2 { Protocol::RoceV2 } else { Protocol::RoceV1 };
        (protocol, entry, best_address(&interfaces, |it| it.ip() == gid_ip(&entry)))
    } else {
        // The hardware address of an IP-over-InfiniBand interface ends with its port's GUID.
        let entry = context.gid(number, 0)?;
        let ours =
            |it: &Interface| hardware_address(it).is_some_and(|a| a.ends_with(&entry.gid[8..]));
        (Protocol::InfiniBand, entry, best_address(&interfaces, ours))
    };
    let network = interface.map(|interface| match &interface.addr {
        IfAddr::V4(v4) => (interface.ip(), v4.prefixlen),
        IfAddr::V6(v6) => (interface.ip(), v6.prefixlen),
    });
    let mtu = 128 << port.active_mtu.clamp(1, 5);
    Some((entry.index as u8, PortRecord::new(protocol, entry.gid, port.lid, mtu, network)))
}

/// A RoCE port's table has the addresses of other network namespaces too.
fn best_gid(
    table: impl Iterator<Item = GidEntry>,
    is_ours: impl Fn(IpAddr) -> bool,
) -> Option<GidEntry> {
    table.min_by_key(|it| (!is_ours(gid_ip(it)), rank(gid_ip(it)), it.kind != GID_TYPE_ROCE_V2))
}

fn gid_ip(entry: &GidEntry) -> IpAddr {
    Ipv6Addr::from(entry.gid).to_canonical()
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

fn hardware_address(interface: &Interface) -> Option<Vec<u8>> {
    let name = interface.name.split(':').next()?;
    let text = std::fs::read_to_string(format!("/sys/class/net/{name}/address")).ok()?;
    text.trim().split(':').map(|byte| u8::from_str_radix(byte, 16).ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_full_membership_is_chosen() {
        let index = |keys: &[u16]| full_membership(keys.iter().copied());
        assert_eq!(index(&[0xffff, 0x8001]), 0);
        assert_eq!(index(&[0x7fff, 0x8000, 0, 0x8012]), 3);
        assert_eq!(index(&[0x7fff, 0x0012]), 0);
    }

    #[test]
    fn a_gid_of_this_namespace_comes_first_then_ipv4_then_roce_v2() {
        let addresses = ["fe80::1", "::ffff:10.0.0.1", "fd00::2", "::ffff:10.0.0.2"];
        let table = (0..8).map(|index| GidEntry {
            gid: addresses[index as usize / 2].parse::<Ipv6Addr>().unwrap().octets(),
            kind: 1 + index % 2,
            index,
            ..GidEntry::default()
        });
        let chosen = best_gid(table, |ip| ip.to_string().ends_with('2'));
        assert_eq!(chosen.map(|it| it.index), Some(7));
    }
}
