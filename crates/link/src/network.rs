//! The choice among the links between hosts: an adapter for the peers that it reaches, and TCP for
//! the rest. Both ends choose alike, from what both have published.
//!
//! It only sends. Frames arrive through the links, which are polled by themselves.

#![forbid(unsafe_code)]

use std::sync::Arc;

use ferrule_base::sync::Lock;
use ferrule_base::{Access, Label, Outgoing, PeerId, Pin, Runtime, Sink, Span, Transfer};

use crate::Link;
use crate::tcp::Tcp;

/// The record that names the kind of link on a rank's adapter.
const RECORD: &str = "network";

/// One type for every choice keeps the layers above to one copy of their code.
pub struct Network {
    runtime: &'static dyn Runtime,
    adapter: Option<Adapter>,
    tcp: Option<Arc<Tcp>>,
    /// Whether the adapter reaches each peer that has been asked about, by id.
    by_adapter: Lock<Vec<Option<bool>>>,
}

/// A port of an RDMA adapter.
pub enum Adapter {
    #[cfg(feature = "verbs")]
    Rc(Arc<crate::rc::Rc>),
    #[cfg(feature = "verbs")]
    Ud(Arc<crate::ud::Ud>),
}

/// Evaluates `$call` with `$link` as the adapter's link.
macro_rules! on_adapter {
    ($adapter:expr, $link:ident => $call:expr) => {
        match *$adapter {
            #[cfg(feature = "verbs")]
            Adapter::Rc(ref $link) => $call,
            #[cfg(feature = "verbs")]
            Adapter::Ud(ref $link) => $call,
        }
    };
}

/// Calls a method of the link that serves the peer.
macro_rules! routed {
    ($network:ident.$method:ident($peer:ident $(, $argument:expr)*)) => {
        match ($network.adapter_to($peer), &$network.tcp) {
            (Some(adapter), _) => on_adapter!(adapter, link => link.$method($peer $(, $argument)*)),
            (None, Some(tcp)) => tcp.$method($peer $(, $argument)*),
            (None, None) => unreachable!("frames go only to peers that are reached"),
        }
    };
}

impl Network {
    pub fn new(
        runtime: &'static dyn Runtime,
        adapter: Option<Adapter>,
        tcp: Option<Arc<Tcp>>,
    ) -> Self {
        runtime.publish(RECORD, adapter.as_ref().map_or("", Adapter::kind).as_bytes());
        Self { runtime, adapter, tcp, by_adapter: Lock::default() }
    }

    /// The adapter, if it serves `peer`.
    #[inline(always)]
    fn adapter_to(&self, peer: PeerId) -> Option<&Adapter> {
        let adapter = self.adapter.as_ref()?;
        if self.tcp.is_none() {
            return Some(adapter);
        }
        let known = self.by_adapter.lock().get(peer.0 as usize).copied().flatten();
        known.unwrap_or_else(|| self.choose(adapter, peer)).then_some(adapter)
    }

    #[cold]
    fn choose(&self, adapter: &Adapter, peer: PeerId) -> bool {
        let (index, reaches) = (peer.0 as usize, adapter.reach(self.runtime, peer).is_ok());
        let mut by_adapter = self.by_adapter.lock();
        if by_adapter.len() <= index {
            by_adapter.resize(index + 1, None);
        }
        *by_adapter[index].insert(reaches)
    }
}

#[cfg_attr(not(feature = "verbs"), allow(unused_variables))]
impl Adapter {
    fn kind(&self) -> &'static str {
        match *self {
            #[cfg(feature = "verbs")]
            Self::Rc(_) => "rc",
            #[cfg(feature = "verbs")]
            Self::Ud(_) => "ud",
        }
    }

    /// A peer that does not use this kind of link may have published nothing for it, and asking
    /// the launcher for a record that does not exist can take long.
    fn reach(&self, runtime: &dyn Runtime, peer: PeerId) -> Result<String, String> {
        let is_me = runtime.name(peer) == runtime.me();
        if !is_me && runtime.lookup(peer, RECORD).is_none_or(|it| it != self.kind().as_bytes()) {
            return Err(format!("it has no {} link", self.kind()));
        }
        #[cfg(feature = "verbs")]
        if let Self::Rc(rc) = self {
            // Each end registers memory with its first port alone.
            return rc.reach_first_port(peer);
        }
        on_adapter!(self, link => link.reach(peer))
    }
}

#[cfg_attr(not(feature = "verbs"), allow(unused_variables))]
impl Link for Network {
    fn max_message(&self) -> usize {
        let adapter = self.adapter.iter().map(|it| on_adapter!(it, link => link.max_message()));
        adapter.chain(self.tcp.as_deref().map(Tcp::max_message)).min().unwrap_or(usize::MAX)
    }

    fn reach(&self, peer: PeerId) -> Result<String, String> {
        match (self.adapter.as_ref().map(|adapter| adapter.reach(self.runtime, peer)), &self.tcp) {
            (Some(Err(why)), Some(tcp)) => Ok(format!("{} (no RDMA: {why})", tcp.reach(peer)?)),
            (Some(by_adapter), _) => by_adapter,
            (None, Some(tcp)) => tcp.reach(peer),
            (None, None) => Err("this host has none of the links that were asked for".into()),
        }
    }

    #[inline(never)]
    fn try_send(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        routed!(self.try_send(peer, label, head, body))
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

    /// TCP needs no pins.
    fn pin(&self, memory: Span, access: Access) -> Option<Pin> {
        on_adapter!(self.adapter.as_ref()?, link => link.pin(memory, access))
    }

    fn unpin(&self, pin: Pin) {
        if let Some(adapter) = &self.adapter {
            on_adapter!(adapter, link => link.unpin(pin));
        }
    }

    fn transfer(&self, peer: PeerId, transfer: Transfer) -> Result<(), Transfer> {
        routed!(self.transfer(peer, transfer))
    }

    fn has_closed(&self, peer: PeerId) -> bool {
        routed!(self.has_closed(peer))
    }

    fn is_drained(&self) -> bool {
        self.adapter.as_ref().is_none_or(|it| on_adapter!(it, link => link.is_drained()))
            && self.tcp.as_deref().is_none_or(Tcp::is_drained)
    }

    fn dump(&self, peer: Option<PeerId>) -> String {
        let adapter = self.adapter.iter().map(|it| on_adapter!(it, link => link.dump(peer)));
        adapter.chain(self.tcp.iter().map(|tcp| tcp.dump(peer))).collect::<Vec<String>>().concat()
    }
}
