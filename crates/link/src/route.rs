//! The routing link: shared memory for the peers that it serves, and a remote link for the rest.
//!
//! It only sends. Frames arrive through the two links, which are polled by themselves.

#![forbid(unsafe_code)]

use std::sync::Arc;

use ferrule_base::{
    Access, Atomics, Label, LocalBuffer, Outgoing, PeerId, Pin, Shape, Sink, Span, Transfer,
};

use crate::Link;
use crate::shm::Shm;

pub struct Route<R> {
    near: Option<Arc<Shm>>,
    far: Arc<R>,
}

impl<R: Link> Route<R> {
    pub fn new(near: Option<Arc<Shm>>, far: Arc<R>) -> Self {
        Self { near, far }
    }

    /// Shared memory, if it serves `peer`.
    #[inline(always)]
    pub fn near(&self, peer: PeerId) -> Option<&Shm> {
        self.near.as_deref().filter(|shm| shm.serves(peer))
    }
}

/// Calls a method of the link that serves the peer.
macro_rules! routed {
    ($route:ident.$method:ident($peer:ident $(, $argument:expr)*)) => {
        match $route.near($peer) {
            Some(near) => near.$method($peer $(, $argument)*),
            None => $route.far.$method($peer $(, $argument)*),
        }
    };
}

impl<R: Link> Link for Route<R> {
    #[inline(always)]
    fn max_message(&self) -> usize {
        self.far.max_message().min(self.near.as_deref().map_or(usize::MAX, Shm::max_message))
    }

    fn reach(&self, peer: PeerId) -> Result<String, String> {
        routed!(self.reach(peer))
    }

    #[inline(always)]
    fn try_send(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        match self
            .near
            .as_deref()
            .and_then(|near| near.try_frame(peer, Shape::Message, label, head, body))
        {
            Some(sent) => sent,
            None => self.far.try_send(peer, label, head, body),
        }
    }

    #[inline(always)]
    fn try_send_in_line(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        // The far link declines a peer that it has not been given.
        self.near.as_deref().is_some_and(|near| near.try_send_in_line(peer, label, head, body))
            || self.far.try_send_in_line(peer, label, head, body)
    }

    #[inline]
    fn try_send_bulk(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        match self
            .near
            .as_deref()
            .and_then(|near| near.try_frame(peer, Shape::Bulk, label, head, body))
        {
            Some(sent) => sent,
            None => self.far.try_send_bulk(peer, label, head, body),
        }
    }

    fn send(&self, peer: PeerId, frame: Outgoing) {
        routed!(self.send(peer, frame));
    }

    fn send_ack(&self, peer: PeerId, frame: Outgoing) {
        routed!(self.send_ack(peer, frame));
    }

    /// Shared memory holds nothing back.
    #[inline]
    fn flush(&self, peer: PeerId) {
        self.far.flush(peer);
    }

    fn poll<S: Sink>(&self, _: &S) -> usize {
        0
    }

    /// Shared memory needs no pins.
    fn pin(&self, memory: Span, access: Access) -> Option<Pin> {
        self.far.pin(memory, access)
    }

    fn unpin(&self, pin: Pin) {
        self.far.unpin(pin);
    }

    fn transfer(&self, peer: PeerId, transfer: Transfer) -> Result<(), Transfer> {
        // An adapter's atomics are atomic only against each other, so it does those of this host too.
        if matches!(transfer.local, LocalBuffer::Atomic(..)) && self.atomics() == Atomics::Adapter {
            return self.far.transfer(peer, transfer);
        }
        routed!(self.transfer(peer, transfer))
    }

    fn atomics(&self) -> Atomics {
        self.far.atomics()
    }

    fn has_closed(&self, peer: PeerId) -> bool {
        routed!(self.has_closed(peer))
    }

    fn is_drained(&self) -> bool {
        self.far.is_drained() && self.near.as_deref().is_none_or(Shm::is_drained)
    }

    fn dump(&self, peer: Option<PeerId>) -> String {
        self.near.as_deref().map(|near| near.dump(peer)).unwrap_or_default() + &self.far.dump(peer)
    }
}
