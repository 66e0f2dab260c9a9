//! What the RC link publishes, says while connecting, and puts before each packet.

#![forbid(unsafe_code)]

use std::net::IpAddr;

use ferrule_base::ProcName;
use ferrule_proto::credit::Stamp;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::verbs::{self, CM_DATA_BYTES, PortRecord, Protocol};

/// The priority, with its own queue pair, of all that must stay in order.
pub const HIGH: usize = 0;
/// The priority of background frames and long transfers.
pub const LOW: usize = 1;

/// A process publishes one of these for each port.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Listing {
    pub port: PortRecord,
    /// Callers must repeat it.
    pub secret: U64,
    /// The rdma_cm listener's port, or 0.
    pub service: U16,
    /// The queue pair that takes calls by datagram, or 0.
    pub datagram_qp: U32,
    pub atomics: u8,
}

impl Listing {
    /// The two addresses between which rdma_cm can connect, if it can.
    pub fn ip_route(&self, to: &Self) -> Option<(IpAddr, IpAddr)> {
        let listening = self.service != 0 && to.service != 0;
        self.port.ip().zip(to.port.ip()).filter(|(a, b)| listening && a.is_ipv4() == b.is_ipv4())
    }

    pub fn shares_datagrams(&self, to: &Self) -> bool {
        self.datagram_qp != 0 && to.datagram_qp != 0
    }

    /// On InfiniBand, rdma_cm asks the subnet's one administrator for every connection's path.
    pub fn starts_with_manager(&self, to: &Self) -> bool {
        self.ip_route(to).is_some()
            && !(self.port.is(Protocol::InfiniBand) && self.shares_datagrams(to))
    }

    /// How a connection to a port on the same fabric is made, or why none can be.
    pub fn way_to(&self, to: &Self) -> Result<&'static str, String> {
        if self.starts_with_manager(to) {
            Ok("rdma_cm")
        } else if self.shares_datagrams(to) {
            Ok("datagrams")
        } else {
            Err("the two ports have neither rdma_cm nor datagrams in common; give both an IP \
                 address, and the same btl_mvapi_connect"
                .into())
        }
    }
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct RemoteBuffer {
    pub address: U64,
    pub rkey: U32,
}

/// One end's half of a handshake.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Hello {
    /// The callee's secret, in both directions.
    pub secret: U64,
    /// The caller's serial, in both directions.
    pub call: U32,
    pub job: U32,
    pub rank: U32,
    pub buffer_size: U32,
    /// Eight bytes that may be read, to learn that earlier work has taken effect.
    pub fence: RemoteBuffer,
    pub mtu: U16,
    pub priority: u8,
    /// Credits, or 0 for a shared queue.
    pub receives: u8,
    pub reads_in: u8,
    /// The caller has another way, so a callee that has spent its budget may refuse.
    pub is_optional: u8,
}

const _: () = assert!(size_of::<Hello>() <= CM_DATA_BYTES);

impl Hello {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (hello, _) = Self::read_from_prefix(bytes).ok()?;
        let sound = usize::from(hello.priority) <= LOW
            && hello.buffer_size.get() as usize >= crate::MIN_MESSAGE
            && hello.mtu.get() >= 256
            && hello.reads_in > 0;
        sound.then_some(hello)
    }

    pub fn sender(&self) -> ProcName {
        ProcName { job: self.job.get(), rank: self.rank.get() }
    }
}

/// A handshake by datagram, which must carry what rdma_cm would.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Handshake {
    pub hello: Hello,
    pub port: PortRecord,
    pub qp: U32,
    pub step: u8,
    pub refusal: [u8; Refusal::BYTES],
}

impl Handshake {
    pub const REQUEST: u8 = 0;
    pub const REPLY: u8 = 1;
    pub const REFUSAL: u8 = 2;

    pub fn new(step: u8, hello: Hello, port: PortRecord, qp: u32) -> Self {
        Self { hello, port, qp: qp.into(), step, refusal: [0; Refusal::BYTES] }
    }

    pub fn refusing(hello: Hello, port: PortRecord, refusal: &Refusal) -> Self {
        Self { refusal: refusal.to_wire(), ..Self::new(Self::REFUSAL, hello, port, 0) }
    }
}

/// Why an end makes no connection.
#[derive(Debug, PartialEq, Eq)]
pub enum Refusal {
    /// No fault: its own call wins, or it waits for memory.
    NotNow,
    /// It has spent its budget.
    Full,
    /// A call failed, for the cause given, which waiting will not mend.
    Failed(String),
    /// A call failed as it might in an outage.
    Hindered(String),
}

impl Refusal {
    /// With the rest of a handshake, that fits the smallest MTU.
    pub const BYTES: usize = 140;

    pub fn to_wire(&self) -> [u8; Self::BYTES] {
        let (kind, text) = match self {
            Self::NotNow => (1, ""),
            Self::Full => (2, ""),
            Self::Failed(text) => (3, &**text),
            Self::Hindered(text) => (4, &**text),
        };
        let mut bytes = [kind].into_iter().chain(text.bytes());
        std::array::from_fn(|_| bytes.next().unwrap_or(0))
    }

    /// `None` for what a kernel or a stranger said.
    pub fn from_wire(bytes: &[u8]) -> Option<Self> {
        let (kind, text) = bytes.split_first()?;
        let text = String::from_utf8_lossy(text).replace(char::is_control, "");
        let text = format!("at that end, {text}");
        [Self::NotNow, Self::Full, Self::Failed(text.clone()), Self::Hindered(text)]
            .into_iter()
            .nth(usize::from(*kind).checked_sub(1)?)
    }
}

impl From<verbs::Error> for Refusal {
    fn from(error: verbs::Error) -> Self {
        if error.is_refusal() {
            Self::Failed(error.to_string())
        } else {
            Self::Hindered(error.to_string())
        }
    }
}

const _: () = assert!(size_of::<Handshake>() <= 256);

/// What a packet holds after its header.
pub mod kind {
    /// Nothing: it returns credits. All zero, it is the caller's first packet.
    pub const UPDATE: u8 = 0;
    /// Nothing: the sender is closing in good order.
    pub const FAREWELL: u8 = 1;
    /// A whole message.
    pub const MESSAGE: u8 = 2;
    /// The length of a body, a head, and the start of the body, of a message.
    pub const LONG: u8 = 3;
    /// The same, of a bulk frame.
    pub const BULK: u8 = 4;
    /// More of the body.
    pub const MORE: u8 = 5;
    /// A [`RingGrant`](super::RingGrant).
    pub const RING: u8 = 6;
}

#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Header {
    pub stamp: Stamp,
    pub what: What,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct What {
    pub label: U16,
    pub kind: u8,
    pub head_len: u8,
}

impl What {
    pub const fn bare(kind: u8) -> Self {
        Self { label: U16::ZERO, kind, head_len: 0 }
    }
}

pub const HEADER: usize = size_of::<Header>();
const _: () = assert!(HEADER == 8);

#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct RingGrant {
    pub start: RemoteBuffer,
    pub slot_size: U32,
    pub slots: u8,
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn infiniband_connects_by_datagram_although_it_has_ip() {
        for (protocol, way) in [(Protocol::InfiniBand, "datagrams"), (Protocol::RoceV2, "rdma_cm")]
        {
            let port = PortRecord::new(protocol, [1; 16], Some(([10, 0, 0, 1].into(), 24)));
            let both =
                Listing { port, service: 1.into(), datagram_qp: 1.into(), ..Listing::new_zeroed() };
            assert_eq!(both.way_to(&both), Ok(way));
            assert_eq!(both.way_to(&Listing { datagram_qp: 0.into(), ..both }), Ok("rdma_cm"));
        }
    }
}
