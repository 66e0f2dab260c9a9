//! What the RC link publishes, says while connecting, and puts before each packet.

#![forbid(unsafe_code)]

use std::net::IpAddr;

use ferrule_base::ProcName;
use ferrule_proto::credit::Stamp;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::verbs::{CM_DATA_BYTES, PortRecord};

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

    /// How a connection to a port on the same fabric is made, or why none can be.
    pub fn way_to(&self, to: &Self) -> Result<&'static str, String> {
        if self.atomics != to.atomics {
            Err("only one of the two adapters does atomics; set btl_mvapi_use_atomics to 0".into())
        } else if self.ip_route(to).is_some() {
            Ok("rdma_cm")
        } else if self.datagram_qp != 0 && to.datagram_qp != 0 {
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
    pub is_reply: u8,
}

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
