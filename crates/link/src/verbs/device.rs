//! An open port: its device context, protection domain, limits and address.

use std::ffi::{CStr, c_char};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

use rdma_sys::ibv_transport_type::{IBV_TRANSPORT_IB, IBV_TRANSPORT_IWARP};
use rdma_sys::*;

use super::address::{self, Filter, GidEntry};
use super::{Blank, Event, Handle, PortRecord, Protocol, Result, check, locality};

const LINK_LAYER_ETHERNET: u8 = 2;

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
    list: Handle<*mut ibv_device>,
    count: usize,
}

impl Devices {
    /// It fails on a kernel without RDMA.
    pub fn list() -> Result<Self> {
        let mut count = 0;
        // SAFETY: plain calls. Before Linux 5.12 a fork takes pinned pages from the parent unless
        // `ibv_fork_init` came first; it fails harmlessly if another library has pinned memory.
        let list = unsafe {
            if ibv_is_fork_initialized() == 0 {
                ibv_fork_init();
            }
            ibv_get_device_list(&mut count)
        };
        Ok(Self { list: Handle::new("ibv_get_device_list", list)?, count: count as usize })
    }

    pub fn iter(&self) -> impl Iterator<Item = Device<'_>> {
        // SAFETY: the list holds `count` devices, which live as long as it does.
        (0..self.count).map(|at| Device(unsafe { &**self.list.raw().add(at) }))
    }
}

impl Drop for Devices {
    fn drop(&mut self) {
        // SAFETY: no `Device` outlives the list, and open contexts do not need it.
        unsafe { ibv_free_device_list(self.list.raw()) };
    }
}

fn text(field: &[c_char]) -> String {
    let bytes: Vec<_> = field.iter().map(|byte| byte.to_ne_bytes()[0]).collect();
    CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into_owned()
}

#[derive(Clone, Copy)]
pub(super) struct Device<'a>(&'a ibv_device);

impl Device<'_> {
    pub fn name(self) -> String {
        text(&self.0.name)
    }

    pub fn open(self) -> Result<Context> {
        // SAFETY: the device is in a live list, and the call does not change it.
        let raw = unsafe { ibv_open_device(std::ptr::from_ref(self.0).cast_mut()) };
        let mut context = Context {
            handle: Handle::new("ibv_open_device", raw)?,
            limits: Blank::blank(),
            transport: self.0.transport_type,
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
    transport: ibv_transport_type::Type,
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

    pub fn has_active_port(&self) -> bool {
        let is_active = |port: ibv_port_attr| port.state == ibv_port_state::IBV_PORT_ACTIVE;
        (1..=self.port_count()).any(|number| self.port(number).is_ok_and(is_active))
    }

    /// The entries that are in use. Kernels refuse an empty one with one error or another.
    fn gids(&self, number: u8, port: &ibv_port_attr) -> Result<Vec<GidEntry>> {
        let entry = |index| {
            let (mut entry, size) = (GidEntry::default(), size_of::<GidEntry>());
            // SAFETY: the context is open, and the entry has the size given.
            let code = unsafe {
                _ibv_query_gid_ex(self.handle.raw(), number.into(), index, &mut entry, 0, size)
            };
            let is_empty = [libc::ENODATA, libc::ENOENT, libc::EINVAL].contains(&code);
            (!is_empty).then(|| check("ibv_query_gid_ex", code).map(|()| entry))
        };
        (0..port.gid_tbl_len.min(256) as u32).filter_map(entry).collect()
    }

    /// For RoCE, the version follows from the GID.
    fn protocol(&self, port: &ibv_port_attr) -> Protocol {
        match self.transport {
            IBV_TRANSPORT_IWARP => Protocol::Iwarp,
            _ if port.link_layer == LINK_LAYER_ETHERNET => Protocol::RoceV2,
            IBV_TRANSPORT_IB => Protocol::InfiniBand,
            _ => Protocol::Efa,
        }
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

/// What the device says it can do. The [trial](super::try_out) finds the rest.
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
    /// This port's part of the device's queue pairs, and of the reads that they can be serving.
    pub max_qp: u32,
    pub read_pool: u32,
    /// The first partition that the port is a full member of, or else 0.
    pub pkey_index: u16,
    /// The site's, on RoCE v2, and otherwise 0.
    pub traffic_class: u8,
}

/// An active port with a protection domain of its own.
pub struct Port {
    /// `device:port`.
    pub name: String,
    pub number: u8,
    pub caps: Caps,
    /// What peers need to know.
    pub record: PortRecord,
    /// From the processors that this rank may run on, as the kernel counts NUMA distances.
    pub distance: u32,
    /// It changes when the address is removed and added again.
    pub(super) gid_index: AtomicU8,
    gid_is_gone: AtomicBool,
    pub(super) flags: u8,
    pub(super) domain: Handle<ibv_pd>,
    pub(super) context: Context,
}

impl Port {
    /// The error says why the port cannot be used.
    pub(super) fn open(
        device: Device,
        number: u8,
        filter: &Filter,
    ) -> std::result::Result<Self, String> {
        let context = device.open().map_err(|error| error.to_string())?;
        let port = context.port(number).map_err(|error| error.to_string())?;
        if port.state != ibv_port_state::IBV_PORT_ACTIVE {
            let waiting = port.state == ibv_port_state::IBV_PORT_INIT;
            return Err(if waiting { "it waits for a subnet manager" } else { "it is down" }.into());
        }
        let table = context.gids(number, &port).map_err(|error| error.to_string())?;
        let (gid_index, mut record) = address::choose(context.protocol(&port), &table, filter)?;
        (record.speed, record.mtu) =
            (speed(&port).into(), (128 << port.active_mtu.clamp(1, 5)).into());
        if record.is(Protocol::InfiniBand) {
            (record.lid, record.manager) = (port.lid.into(), port.sm_lid.into());
        }
        let (limits, directory) = (&context.limits, PathBuf::from(text(&device.0.ibdev_path)));
        // A driver that leaves a total unset has no such limit.
        let part = |total: i32| match total {
            1.. => total as u32 / u32::from(context.port_count()),
            _ => u32::MAX,
        };
        let caps = Caps {
            max_qp_wr: limits.max_qp_wr as u32,
            max_cqe: limits.max_cqe as u32,
            max_srq_wr: if limits.max_srq > 0 { limits.max_srq_wr as u32 } else { 0 },
            max_reads_out: limits.max_qp_init_rd_atom.min(255) as u8,
            max_reads_in: limits.max_qp_rd_atom.min(255) as u8,
            // Some iWARP drivers leave it unset.
            max_message: if port.max_msg_sz == 0 { 1 << 30 } else { port.max_msg_sz },
            // iWARP's connection manager never grants a queue pair the right to them.
            atomics: !record.is(Protocol::Iwarp)
                && limits.atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE,
            max_qp: part(limits.max_qp),
            read_pool: part(limits.max_res_rd_atom),
            traffic_class: match record.is(Protocol::RoceV2) {
                true => address::traffic_class(&directory, number),
                false => 0,
            },
            pkey_index: full_membership(context.partition_keys(number, &port)),
        };
        // SAFETY: the context is open.
        let domain = Handle::new("ibv_alloc_pd", unsafe { ibv_alloc_pd(context.handle.raw()) })
            .map_err(|error| error.to_string())?;
        let name = format!("{}:{number}", device.name());
        Ok(Self {
            name,
            distance: locality::distance(&directory),
            number,
            caps,
            record,
            gid_index: gid_index.into(),
            gid_is_gone: false.into(),
            flags: port.flags,
            domain,
            context,
        })
    }

    /// Looks whether the port still has the address that it published.
    pub(super) fn check_address(&self) -> Option<Event> {
        let port = self.context.port(self.number).ok()?;
        if self.record.is(Protocol::InfiniBand) && ![0, self.record.lid.get()].contains(&port.lid) {
            return Some(Event::Fatal("the subnet manager gave the port another LID"));
        }
        let v2 = self.record.is(Protocol::RoceV2);
        let ours = |it: &GidEntry| it.gid == self.record.gid && it.is_roce_v2() == v2;
        let found = self.context.gids(self.number, &port).ok()?.into_iter().find(ours);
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

/// In Mbit/s.
fn speed(port: &ibv_port_attr) -> u32 {
    // Width and speed each have one bit set.
    const LANES: [u32; 5] = [1, 4, 8, 12, 2];
    const MBITS: [u32; 8] = [2000, 4000, 8000, 10_000, 14_000, 25_000, 50_000, 100_000];
    let pick =
        |table: &[u32], bit: u8| *table.get(bit.trailing_zeros() as usize).unwrap_or(&table[0]);
    pick(&LANES, port.active_width) * pick(&MBITS, port.active_speed)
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
}
