//! What a link carries, and how it reports back.

#![forbid(unsafe_code)]

use std::ops::Deref;

use crate::{PeerId, ReceiveBuffer, SendBuffer, Token, Transfer};

/// The most bytes in a frame's head. Open MPI's largest header has 80.
pub const MAX_HEAD: usize = 96;

/// The part of Ferrule that a frame or a completion belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Channel {
    Btl = 0,
    /// Emulated put, get and atomics.
    Rma = 1,
    /// Matched messages, for the PML and the MTL.
    Tagged = 2,
    Window = 3,
}

impl Channel {
    pub const COUNT: usize = 4;
}

/// A channel and a tag within it. Links carry it unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub channel: Channel,
    pub tag: u8,
}

impl Label {
    #[inline(always)]
    pub const fn new(channel: Channel, tag: u8) -> Self {
        Self { channel, tag }
    }

    #[inline(always)]
    pub const fn to_wire(self) -> u16 {
        (self.channel as u16) << 8 | self.tag as u16
    }

    #[inline(always)]
    pub const fn from_wire(bits: u16) -> Option<Self> {
        let channel = match bits >> 8 {
            0 => Channel::Btl,
            1 => Channel::Rma,
            2 => Channel::Tagged,
            3 => Channel::Window,
            _ => return None,
        };
        Some(Self { channel, tag: bits as u8 })
    }
}

/// Why an operation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("a buffer is not mapped, or not with the needed rights; check its address and size")]
    BadBuffer,
    #[error("the target has not registered that memory for that use; check the window's bounds")]
    Refused,
    #[error("the peer is gone")]
    PeerLost,
}

/// The first bytes of a frame, held by value so that a queued frame owns them.
#[derive(Clone, Copy, Debug)]
pub struct Head {
    bytes: [u8; MAX_HEAD],
    len: u8,
}

impl Head {
    pub const EMPTY: Self = Self { bytes: [0; MAX_HEAD], len: 0 };

    #[inline]
    pub fn new(bytes: &[u8]) -> Self {
        let mut head = Self { len: bytes.len() as u8, ..Self::EMPTY };
        head.bytes[..bytes.len()].copy_from_slice(bytes);
        head
    }
}

impl Deref for Head {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[..usize::from(self.len)]
    }
}

/// How a frame is delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// Whole and in the link's memory, through [`Sink::message`].
    Message,
    /// With a body of any length, written where [`Sink::place`] says.
    Bulk,
}

/// A frame on its way out.
#[derive(Debug)]
pub struct Outgoing {
    pub label: Label,
    pub shape: Shape,
    /// Later frames may overtake this one, and it may take another path.
    pub background: bool,
    pub head: Head,
    pub body: SendBuffer,
}

impl Outgoing {
    /// A message that is all head, so that nobody waits for it.
    pub fn control(label: Label, head: &[u8]) -> Self {
        Self {
            label,
            shape: Shape::Message,
            background: false,
            head: Head::new(head),
            body: SendBuffer::EMPTY,
        }
    }

    /// Head and body together, in bytes.
    pub fn size(&self) -> usize {
        self.head.len() + self.body.len()
    }
}

/// Takes what a link receives and completes.
pub trait Sink {
    /// A message arrived. `bytes` is its head and body, aligned to 8 bytes.
    fn message(&self, from: PeerId, label: Label, bytes: &mut [u8]);

    /// A bulk frame began to arrive: says where its `len` body bytes go. It never polls.
    fn place(&self, from: PeerId, label: Label, head: &[u8], len: usize) -> ReceiveBuffer;

    /// A send, a transfer or the filling of a receive buffer is over, and its memory is the owner's again.
    fn done(&self, token: Token, outcome: Result<(), Fault>);

    /// Takes back a put or get that the link began and cannot finish by its own means, to do all of
    /// it over frames. A sink that cannot has it refused.
    fn emulate(&self, _peer: PeerId, transfer: Transfer) {
        if let Some(token) = transfer.local.finish() {
            self.done(token, Err(Fault::Refused));
        }
    }

    /// There is evidence that `peer` is gone or cannot be reached; `cause` is for the user.
    ///
    /// If this returns, the job goes on: the link fails that peer's present and future frames
    /// with [`Fault::PeerLost`]. A peer that closes in good order is not lost.
    fn lost(&self, peer: PeerId, cause: &str);
}
