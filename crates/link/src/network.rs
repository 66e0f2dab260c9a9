//! The way between hosts: TCP, or on a host with an adapter all that it has, of which TCP is the last.
//!
//! It only sends. Frames arrive through the links, which are polled by themselves.

#![forbid(unsafe_code)]

use std::sync::Arc;

use ferrule_base::{Label, Outgoing, PeerId, Sink};
#[cfg(feature = "verbs")]
use {
    crate::rdma::Rdma,
    ferrule_base::{Access, Pin, Span, Transfer},
};

use crate::Link;
use crate::tcp::Tcp;

/// One type for every choice keeps the layers above to one copy of their code.
pub struct Network {
    #[cfg(feature = "verbs")]
    pub rdma: Option<Arc<Rdma>>,
    pub tcp: Option<Arc<Tcp>>,
}

/// Calls a method of the link that there is, or else evaluates `$none`.
macro_rules! routed {
    ($network:ident.$method:ident($($argument:expr),*), $none:expr) => {
        match $network {
            #[cfg(feature = "verbs")]
            Network { rdma: Some(rdma), .. } => rdma.$method($($argument),*),
            Network { tcp: Some(tcp), .. } => tcp.$method($($argument),*),
            _ => $none,
        }
    };
    ($network:ident.$method:ident($($argument:expr),*)) => {
        routed!($network.$method($($argument),*), unreachable!("frames go only to peers that are reached"))
    };
}

impl Link for Network {
    fn max_message(&self) -> usize {
        routed!(self.max_message(), usize::MAX)
    }

    fn reach(&self, peer: PeerId) -> Result<String, String> {
        routed!(self.reach(peer), Err("this host has none of the links that were asked for".into()))
    }

    #[inline(never)]
    fn try_send(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        routed!(self.try_send(peer, label, head, body))
    }

    #[cfg(feature = "verbs")]
    #[inline(always)]
    fn try_send_in_line(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        let (Some(rdma), Ok(head)) = (&self.rdma, <[u8; 16]>::try_from(head)) else { return false };
        std::hint::cold_path();
        rdma.try_send_short(peer, label, u128::from_ne_bytes(head), body)
    }

    fn try_send_bulk(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        routed!(self.try_send_bulk(peer, label, head, body))
    }

    fn send(&self, peer: PeerId, frame: Outgoing) {
        routed!(self.send(peer, frame));
    }

    fn send_ack(&self, peer: PeerId, frame: Outgoing) {
        routed!(self.send_ack(peer, frame));
    }

    /// Adapters hold nothing back.
    #[inline]
    fn flush(&self, peer: PeerId) {
        self.tcp.as_deref().inspect(|tcp| tcp.flush(peer));
    }

    fn poll<S: Sink>(&self, _: &S) -> usize {
        0
    }

    #[cfg(feature = "verbs")]
    fn pin(&self, memory: Span, access: Access) -> Option<Pin> {
        self.rdma.as_ref()?.pin(memory, access)
    }

    #[cfg(feature = "verbs")]
    fn unpin(&self, pin: Pin) {
        self.rdma.as_ref().inspect(|rdma| rdma.unpin(pin));
    }

    #[cfg(feature = "verbs")]
    fn transfer(&self, peer: PeerId, transfer: Transfer) -> Result<(), Transfer> {
        routed!(self.transfer(peer, transfer))
    }

    fn has_closed(&self, peer: PeerId) -> bool {
        routed!(self.has_closed(peer))
    }

    fn is_drained(&self) -> bool {
        routed!(self.is_drained(), true)
    }

    fn dump(&self, peer: Option<PeerId>) -> String {
        routed!(self.dump(peer), String::new())
    }
}
