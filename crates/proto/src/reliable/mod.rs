//! Exact, ordered delivery of frames over datagrams that may be lost, repeated or reordered.
//!
//! Each data packet has a sequence number, and each transmission of it a new *number*. Every packet
//! acknowledges the sequence so far and echoes the last number seen, so the sender knows which copy
//! arrived: that gives it round trips, and tells lost packets from late ones.
//!
//! Silence is never taken for loss. After a timeout one packet goes again, at a falling rate, and
//! only the answer can shrink the window.
//!
//! A driver repeats three steps: take every [`Engine::next_event`], give one packet to
//! [`Engine::receive`], and after a batch of those call [`Engine::tick`]. Sending and receiving
//! need no clock, since what they do is dated by the next tick, which can wait for a few more
//! packets unless the engine [is pressed](Engine::is_pressed).

mod acks;
mod common;
mod engine;
mod flow;
mod frames;
mod packet;
mod pool;
mod retransmit;
pub mod simulation;
#[cfg(test)]
mod tests;
mod timers;
mod window;

pub use engine::Engine;
pub use frames::{Aligned, MAX_MESSAGE, Parts};
pub use packet::{HEADER, MIN_MTU};
pub use window::MAX_WINDOW;

use ferrule_base::{Fault, Head, Label, PeerId, ProcName, ReceiveBuffer, Sink, Token};

/// A time, from any origin, or a duration.
pub type Micros = u64;

/// The network under an [`Engine`].
pub trait Wire {
    /// The id of a process that has shown this one's secret.
    fn identify(&mut self, name: ProcName) -> PeerId;

    /// Prepares to send to `peer`, once. The error is the cause, for the user.
    fn open(&mut self, peer: PeerId) -> Result<Path, String>;

    /// Whether `packets` more can be transmitted now.
    fn has_room(&mut self, packets: usize) -> bool;

    /// Whether one can. It may say no where finding out takes any work.
    fn has_room_at_once(&mut self) -> bool {
        self.has_room(1)
    }

    /// Sends a packet, for which there is room. It may lose it.
    ///
    /// It takes a copy, unless the packet lies in a buffer that it [lent](Engine::lend): that stays
    /// as it is until the peer has the packet, or is gone.
    fn transmit(&mut self, peer: PeerId, packet: &[u8]);

    /// Like [`transmit`](Self::transmit), for a short packet that no other is about to follow.
    fn transmit_alone(&mut self, peer: PeerId, packet: &[u8]) {
        self.transmit(peer, packet);
    }
}

/// What must be known of a peer to send to it.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub secret: u64,
    /// The largest packet, of at least [`MIN_MTU`] bytes.
    pub mtu: u16,
}

/// Who an [`Engine`] is, and its limits.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub me: ProcName,
    /// Packets that lack it are dropped.
    pub secret: u64,
    /// The packets that can wait to be received. Senders share them.
    pub receive_queue: usize,
    /// The shortest wait before a packet is sent again with no sign that it was lost.
    pub min_timeout: Micros,
}

/// A peer's next message, in the packet that brought it.
pub struct Whole<'a> {
    pub from: PeerId,
    pub label: Label,
    /// All that follows the packet's [`HEADER`].
    pub bytes: &'a [u8],
}

/// What an [`Engine`] has to report.
#[derive(Debug)]
pub enum Event {
    Message {
        from: PeerId,
        label: Label,
        bytes: Aligned,
    },
    /// A bulk frame began. [`Engine::receive_into`] must answer before anything more is taken or received.
    Place {
        from: PeerId,
        label: Label,
        head: Head,
        len: usize,
    },
    Done(Token, Result<(), Fault>),
    Lost(PeerId, String),
}

impl Event {
    /// Tells `sink`, and returns its answer to an [`Event::Place`].
    pub fn report(self, sink: &impl Sink) -> Option<(PeerId, ReceiveBuffer)> {
        match self {
            Self::Message { from, label, mut bytes } => sink.message(from, label, &mut bytes),
            Self::Place { from, label, head, len } => {
                return Some((from, sink.place(from, label, &head, len)));
            }
            Self::Done(token, outcome) => sink.done(token, outcome),
            Self::Lost(peer, cause) => sink.lost(peer, &cause),
        }
        None
    }
}
