//! The RDMA connection manager, for queue pairs that were made without it.

use std::ffi::CStr;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{io, ptr, slice};

use rdma_sys::ibv_qp_state::*;
use rdma_sys::rdma_cm_event_type::*;
use rdma_sys::*;
use socket2::SockAddr;

use super::{Blank, Error, Handle, Port, Protocol, Qp, RcTuning, Result, check};

const RESOLVE_MS: i32 = 4000;
/// The most private bytes in a request.
pub const CM_DATA_BYTES: usize = 56;

/// What happened to a [`CmId`].
pub enum CmEvent {
    AddressResolved,
    RouteResolved,
    /// A call to a listener, with the caller's private bytes.
    Request(CmId, Vec<u8>),
    /// A call was accepted, with the callee's private bytes.
    Accepted(Vec<u8>),
    /// The peer, or its kernel, refused, with any private bytes.
    Rejected(Vec<u8>),
    /// The peer's address has no route, or its host does not answer for it.
    NoRoute(io::Error),
    /// The other side's process did not take its next step in time, or has too many calls waiting.
    Silence,
    Disconnected,
}

/// On InfiniBand and RoCE, a kernel refuses in its listener's name when the backlog is full. Our
/// own refusals have private bytes, and a port with no listener gives another reason.
fn rejection(reason: i32, data: Vec<u8>) -> CmEvent {
    const BY_CONSUMER: i32 = 28;
    let is_backlog = reason == BY_CONSUMER && data.iter().all(|&byte| byte == 0);
    if is_backlog { CmEvent::Silence } else { CmEvent::Rejected(data) }
}

/// A stream of events. It never blocks.
pub struct CmChannel {
    handle: Handle<rdma_event_channel>,
    port: Arc<Port>,
}

impl CmChannel {
    pub fn new(port: &Arc<Port>) -> Result<Arc<Self>> {
        // SAFETY: a plain call.
        let raw = unsafe { rdma_create_event_channel() };
        let channel =
            Self { handle: Handle::new("rdma_create_event_channel", raw)?, port: port.clone() };
        // SAFETY: the channel is open, and owns its descriptor.
        check("fcntl", unsafe { libc::fcntl((*raw).fd, libc::F_SETFL, libc::O_NONBLOCK) })?;
        Ok(Arc::new(channel))
    }

    /// Readable while an event waits.
    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps its descriptor until it is dropped.
        unsafe { BorrowedFd::borrow_raw((*self.handle.raw()).fd) }
    }

    fn id(self: &Arc<Self>, tag: u32) -> Result<CmId> {
        let (mut raw, space) = (ptr::null_mut(), rdma_port_space::RDMA_PS_TCP);
        let tag = ptr::without_provenance_mut(tag as usize);
        // SAFETY: the channel is open.
        check("rdma_create_id", unsafe {
            rdma_create_id(self.handle.raw(), &mut raw, tag, space)
        })?;
        Ok(CmId { handle: Handle::new("rdma_create_id", raw)?, channel: self.clone() })
    }

    /// Listens on `ip`, which must lead to this channel's port. Returns the service's number too.
    pub fn listen(self: &Arc<Self>, ip: IpAddr) -> Result<(CmId, u16)> {
        let (id, address) = (self.id(0)?, SockAddr::from(SocketAddr::new(ip, 0)));
        let raw = id.handle.raw();
        // SAFETY: the id is live, and the address is only read.
        unsafe {
            check("rdma_bind_addr", rdma_bind_addr(raw, address.as_ptr().cast_mut().cast()))?;
            id.check_port()?;
            check("rdma_listen", rdma_listen(raw, 1024))?;
            Ok((id, u16::from_be(rdma_get_src_port(raw))))
        }
    }

    /// Starts a call, whose events carry `tag`.
    pub fn resolve(self: &Arc<Self>, tag: u32, from: IpAddr, to: SocketAddr) -> Result<CmId> {
        let id = self.id(tag)?;
        let addresses = [SocketAddr::new(from, 0), to].map(SockAddr::from);
        let [from, to] = addresses.each_ref().map(|address| address.as_ptr().cast_mut().cast());
        // SAFETY: the id is live, and the addresses are only read.
        check("rdma_resolve_addr", unsafe {
            rdma_resolve_addr(id.handle.raw(), from, to, RESOLVE_MS)
        })?;
        Ok(id)
    }

    /// The next event that matters, with the tag of its id.
    pub fn next_event(self: &Arc<Self>) -> Result<Option<(u32, CmEvent)>> {
        loop {
            let mut raw = ptr::null_mut();
            // SAFETY: the channel is open. An event and its id live until it is acknowledged.
            let event = unsafe {
                match check("rdma_get_cm_event", rdma_get_cm_event(self.handle.raw(), &mut raw)) {
                    Err(error) if error.cause.kind() == io::ErrorKind::WouldBlock => {
                        return Ok(None);
                    }
                    outcome => outcome?,
                }
                let tag = (*(*raw).id).context.addr() as u32;
                let event = self.interpret(&*raw).map(|event| (tag, event));
                rdma_ack_cm_event(raw);
                event
            };
            if event.is_some() {
                return Ok(event);
            }
        }
    }

    fn interpret(self: &Arc<Self>, event: &rdma_cm_event) -> Option<CmEvent> {
        // SAFETY: events of connected ids hold this variant, whose bytes live as long as they do.
        let data = || unsafe {
            let rdma_conn_param { private_data, private_data_len, .. } = event.param.conn;
            let bytes = |start| slice::from_raw_parts(start, private_data_len.into()).to_vec();
            if private_data.is_null() { Vec::new() } else { bytes(private_data.cast::<u8>()) }
        };
        let cause = || io::Error::from_raw_os_error(event.status.abs());
        let iwarp = self.port.record.is(Protocol::Iwarp);
        Some(match event.event {
            RDMA_CM_EVENT_ADDR_RESOLVED => CmEvent::AddressResolved,
            RDMA_CM_EVENT_ROUTE_RESOLVED => CmEvent::RouteResolved,
            RDMA_CM_EVENT_ADDR_ERROR | RDMA_CM_EVENT_ROUTE_ERROR => CmEvent::NoRoute(cause()),
            RDMA_CM_EVENT_CONNECT_REQUEST => {
                let handle = Handle::new("rdma_get_cm_event", event.id).ok()?;
                CmEvent::Request(CmId { handle, channel: self.clone() }, data())
            }
            RDMA_CM_EVENT_CONNECT_RESPONSE => CmEvent::Accepted(data()),
            RDMA_CM_EVENT_ESTABLISHED if iwarp => CmEvent::Accepted(data()),
            RDMA_CM_EVENT_REJECTED => rejection(event.status, data()),
            RDMA_CM_EVENT_UNREACHABLE | RDMA_CM_EVENT_CONNECT_ERROR => match -event.status {
                libc::EHOSTUNREACH | libc::ENETUNREACH => CmEvent::NoRoute(cause()),
                _ => CmEvent::Silence,
            },
            RDMA_CM_EVENT_DISCONNECTED | RDMA_CM_EVENT_DEVICE_REMOVAL => CmEvent::Disconnected,
            _ => return None,
        })
    }
}

impl Drop for CmChannel {
    fn drop(&mut self) {
        // SAFETY: each id holds its channel.
        unsafe { rdma_destroy_event_channel(self.handle.raw()) };
    }
}

/// A listener, or one end of a connection. Dropping it refuses or disconnects.
pub struct CmId {
    handle: Handle<rdma_cm_id>,
    channel: Arc<CmChannel>,
}

impl CmId {
    /// An IP address may belong to several devices, of which the kernel picks one.
    fn check_port(&self) -> Result<()> {
        // SAFETY: the id is live, and so are its device and the name, if it has one.
        let name = unsafe {
            let id = &*self.handle.raw();
            let name =
                |it: &ibv_context| CStr::from_ptr((*it.device).name.as_ptr()).to_string_lossy();
            id.verbs.as_ref().map(|context| format!("{}:{}", name(context), id.port_num))
        };
        if name.as_ref() == Some(&self.channel.port.name) {
            return Ok(());
        }
        let cause = io::Error::other("the port's IP address leads to another device");
        Err(Error { call: "rdma_bind_addr", cause })
    }

    /// A `traffic_class` of 0 leaves the administrator's default. The callee takes the caller's.
    pub fn resolve_route(&self, mut traffic_class: u8) -> Result<()> {
        const OPTION_ID: i32 = 0;
        const OPTION_ID_TOS: i32 = 0;
        self.check_port()?;
        if traffic_class != 0 {
            let value = (&raw mut traffic_class).cast();
            // SAFETY: the id is live, and the option's value is one byte.
            check("rdma_set_option", unsafe {
                rdma_set_option(self.handle.raw(), OPTION_ID, OPTION_ID_TOS, value, 1)
            })?;
        }
        // SAFETY: the id is live.
        check("rdma_resolve_route", unsafe { rdma_resolve_route(self.handle.raw(), RESOLVE_MS) })
    }

    fn is_iwarp(&self) -> bool {
        self.channel.port.record.is(Protocol::Iwarp)
    }

    /// Takes `qp` through `states` on the path that the manager found.
    fn advance(&self, qp: &Qp, states: &[u32], tuning: &RcTuning) -> Result<()> {
        for &qp_state in states {
            let (mut attr, mut mask) = (ibv_qp_attr { qp_state, ..Blank::blank() }, 0);
            // SAFETY: the id is live.
            check("rdma_init_qp_attr", unsafe {
                rdma_init_qp_attr(self.handle.raw(), &mut attr, &mut mask)
            })?;
            if !self.is_iwarp() {
                qp.tune(&mut attr, tuning);
                attr.path_mtu = attr.path_mtu.min(tuning.max_mtu.ilog2() - 7);
            }
            qp.modify(&mut attr, mask)?;
        }
        Ok(())
    }

    fn parameters(qp: &Qp, tuning: &RcTuning, data: &[u8]) -> rdma_conn_param {
        assert!(data.len() <= CM_DATA_BYTES);
        rdma_conn_param {
            private_data: data.as_ptr().cast(),
            private_data_len: data.len() as u8,
            responder_resources: tuning.reads_in,
            initiator_depth: tuning.reads_out,
            flow_control: 0,
            retry_count: tuning.retry_count,
            rnr_retry_count: tuning.rnr_retry,
            srq: qp.shares_receives().into(),
            qp_num: qp.number(),
        }
    }

    /// Sends the request of a call whose route is resolved.
    pub fn connect(&self, qp: &Qp, tuning: &RcTuning, data: &[u8]) -> Result<()> {
        self.advance(qp, &[IBV_QPS_INIT], tuning)?;
        let mut parameters = Self::parameters(qp, tuning, data);
        // SAFETY: the id is live, and `data` outlives the call.
        check("rdma_connect", unsafe { rdma_connect(self.handle.raw(), &mut parameters) })
    }

    /// Completes a call that was accepted.
    pub fn establish(&self, qp: &Qp, tuning: &RcTuning) -> Result<()> {
        if self.is_iwarp() {
            return Ok(());
        }
        self.ready(qp, tuning)?;
        // SAFETY: the id is live.
        check("rdma_establish", unsafe { rdma_establish(self.handle.raw()) })
    }

    /// Readies `qp` for the request that made this id. Its later events carry `tag`.
    pub fn take_request(&self, tag: u32, qp: &Qp, tuning: &RcTuning) -> Result<()> {
        // SAFETY: the id is live, and the field is its user's.
        unsafe { (*self.handle.raw()).context = ptr::without_provenance_mut(tag as usize) };
        self.ready(qp, tuning)
    }

    fn ready(&self, qp: &Qp, tuning: &RcTuning) -> Result<()> {
        self.advance(qp, &[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS], tuning)
    }

    pub fn accept(&self, qp: &Qp, tuning: &RcTuning, data: &[u8]) -> Result<()> {
        let mut parameters = Self::parameters(qp, tuning, data);
        // SAFETY: the id is live, and `data` outlives the call.
        check("rdma_accept", unsafe { rdma_accept(self.handle.raw(), &mut parameters) })
    }

    /// `data` has at most 148 bytes. A failure is ignored, since it means that the caller has gone.
    pub fn reject(self, data: &[u8]) {
        // SAFETY: the id is live, and `data` outlives the call.
        unsafe { rdma_reject(self.handle.raw(), data.as_ptr().cast(), data.len() as u8) };
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // SAFETY: the id is live, and `next_event` has acknowledged each of its events.
        unsafe { rdma_destroy_id(self.handle.raw()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_backlog_is_no_refusal() {
        assert!(matches!(rejection(28, vec![0; 148]), CmEvent::Silence));
        for (reason, byte) in [(28, b'x'), (8, 0), (-libc::ECONNREFUSED, 0)] {
            assert!(matches!(rejection(reason, vec![byte; 148]), CmEvent::Rejected(_)));
        }
    }
}
