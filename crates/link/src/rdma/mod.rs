//! All of a rank's ways between hosts as one link, on a host with an adapter. A peer gets the first
//! that works of the fast rails, datagrams, the slow rails, and TCP.
//!
//! Frames arrive through those links, which are polled by themselves. This one's poll sends on what
//! waited for a first contact.

#![forbid(unsafe_code)]

mod contacts;
mod rails;
mod survey;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ferrule_base::sync::{Guard, Lock};
use ferrule_base::{Access, Label, Outgoing, PeerId, Pin, Runtime, Sink, Span, Transfer};

pub(crate) use self::contacts::Contact;
use self::contacts::{Contacts, Links, Way};
use self::rails::{Rails, Unstarted};
pub use self::survey::{PortReport, survey};
use crate::Link;
use crate::rc::{HIGH, Rc};
use crate::tcp::Tcp;
use crate::ud::Ud;
pub use crate::verbs::{Config, has_active_port};

/// Says whether a rank has the links over RC and UD. Asking the launcher for a record that does not
/// exist can take long.
const RECORD: &str = "network";

pub struct Rdma {
    runtime: &'static dyn Runtime,
    rails: Rails,
    /// The most wanted first.
    datagrams: Vec<Arc<Ud>>,
    tcp: Option<Arc<Tcp>>,
    contacts: Lock<Contacts>,
    transfers: Lock<Vec<(PeerId, Transfer)>>,
    /// Whether either of those may have something for a poll.
    is_waiting: AtomicBool,
}

/// Evaluates `$call` with `$link` as the link of a way.
macro_rules! on_way {
    ($rdma:expr, $way:expr, $link:ident => $call:expr) => {
        match $way {
            Way::Rc { rail, .. } => {
                let $link = &$rdma.rails.links[usize::from(rail)];
                $call
            }
            Way::Ud { rail } => {
                let $link = &$rdma.datagrams[usize::from(rail)];
                $call
            }
            Way::Tcp => {
                let $link = $rdma.tcp.as_ref().expect("a way has its link");
                $call
            }
        }
    };
}

impl Rdma {
    /// Publishes what this rank has, and makes one link of that if it has any port.
    pub fn new(
        runtime: &'static dyn Runtime,
        rails: Vec<Arc<Rc>>,
        mut datagrams: Vec<Arc<Ud>>,
        tcp: Option<Arc<Tcp>>,
    ) -> Option<Self> {
        let has = [!rails.is_empty(), !datagrams.is_empty()];
        runtime.publish(RECORD, &has.map(u8::from));
        datagrams.sort_by_key(|link| link.preference());
        has.contains(&true).then(|| Self {
            runtime,
            rails: Rails::new(rails),
            datagrams,
            tcp,
            contacts: Lock::default(),
            transfers: Lock::default(),
            is_waiting: false.into(),
        })
    }

    /// The ways to `peer` in the order in which they are tried, and why the first is not better.
    fn ways(&self, peer: PeerId) -> (Vec<Way>, String) {
        let is_me = self.runtime.name(peer) == self.runtime.me();
        let has =
            if is_me { vec![1, 1] } else { self.runtime.lookup(peer, RECORD).unwrap_or_default() };
        let mut why_not = String::from("it has no link of this kind");
        let rails =
            if has.first() == Some(&1) { self.rails.ways(peer, &mut why_not) } else { vec![] };
        let rails = |spare| rails.iter().filter(move |it| it.1 == spare).map(|it| it.0);
        let reaches = |link: &Arc<Ud>| link.reach(peer).map_err(|it| why_not = it).is_ok();
        let datagrams = (has.get(1) == Some(&1)).then(|| self.datagrams.iter().position(reaches));
        let datagrams = datagrams.flatten().map(|rail| Way::Ud { rail: rail as u8 });
        let tcp = self.tcp.as_ref().filter(|tcp| tcp.reach(peer).is_ok()).map(|_| Way::Tcp);
        (rails(false).chain(datagrams).chain(rails(true)).chain(tcp).collect(), why_not)
    }

    /// For a peer that nothing reaches. Its link says why.
    fn last_resort(&self) -> Way {
        match self.tcp {
            Some(_) => Way::Tcp,
            None if self.datagrams.is_empty() => Way::Rc { rail: 0, partner: u8::MAX },
            None => Way::Ud { rail: 0 },
        }
    }

    #[inline(always)]
    fn way(&self, peer: PeerId) -> Option<Way> {
        self.contacts.lock().way(peer)
    }

    /// [`Link::try_send_in_line`] as one call, so that shared memory's caller stays short. The head
    /// is that of a matched message, which travels in registers.
    #[inline(never)]
    pub(crate) fn try_send_short(
        &self,
        peer: PeerId,
        label: Label,
        head: u128,
        body: &[u8],
    ) -> bool {
        let Some(Way::Rc { rail, .. }) = self.contacts.try_lock().and_then(|it| it.way(peer))
        else {
            return false;
        };
        self.rails.links[usize::from(rail)].try_send_in_line(peer, label, &head.to_ne_bytes(), body)
    }

    /// The contacts, with a plan for `peer`, to do something that may have to wait for a poll.
    #[cold]
    fn planned(&self, peer: PeerId) -> Guard<'_, Contacts> {
        let is_known = self.contacts.lock().knows(peer);
        if !is_known {
            _ = self.reach(peer);
        }
        let mut contacts = self.contacts.lock();
        contacts.plan(peer, vec![self.last_resort()]);
        self.is_waiting.store(true, Relaxed);
        contacts
    }

    fn send_any(&self, peer: PeerId, frame: Outgoing, is_ack: bool) {
        match self.way(peer) {
            Some(way) => Links::send(self, way, peer, frame, is_ack),
            None => self.planned(peer).send(self, peer, frame, is_ack),
        }
    }

    #[inline(never)]
    fn resume(&self, sink: &impl Sink) -> usize {
        let mut contacts = self.contacts.lock();
        let made = contacts.advance(self);
        let mut transfers = self.transfers.lock();
        self.is_waiting.store(!contacts.is_idle(), Relaxed);
        let waiting = std::mem::take(&mut *transfers);
        drop((contacts, transfers));
        for (peer, transfer) in waiting {
            if let Err(transfer) = self.transfer(peer, transfer) {
                sink.emulate(peer, transfer);
            }
        }
        made
    }
}

/// One broken path causes many detours, so only a rank's first is a warning.
pub(crate) fn report_detour(runtime: &dyn Runtime, message: &str) {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    match HAS_WARNED.swap(true, Relaxed) {
        false => runtime.warn(&format!("ferrule: {message}")),
        true => runtime.trace(message),
    }
}

impl Links for Rdma {
    fn contact(&self, way: Way, peer: PeerId) -> Contact {
        match way {
            Way::Rc { rail, .. } => self.rails.links[usize::from(rail)].contact(peer, HIGH),
            Way::Ud { rail } => self.datagrams[usize::from(rail)].contact(peer),
            Way::Tcp => Contact::Made,
        }
    }

    fn send(&self, way: Way, peer: PeerId, frame: Outgoing, is_ack: bool) {
        on_way!(self, way, link => match is_ack {
            true => link.send_ack(peer, frame),
            false => link.send(peer, frame),
        });
    }

    fn fell_back(&self, way: Way, cause: &str) {
        let name = match way {
            Way::Rc { rail, .. } => {
                self.rails.note_use(rail);
                self.rails.links[usize::from(rail)].port_name()
            }
            Way::Ud { .. } => "datagrams",
            Way::Tcp => "TCP",
        };
        report_detour(
            self.runtime,
            &format!("RDMA does not reach a peer, so {name} serves it: {cause}"),
        );
    }
}

impl Link for Rdma {
    fn max_message(&self) -> usize {
        let rails = self.rails.links.iter().map(|link| link.max_message());
        let datagrams = self.datagrams.iter().map(|link| link.max_message());
        let all = rails.chain(datagrams).chain(self.tcp.as_deref().map(Tcp::max_message));
        all.min().expect("it has a port")
    }

    fn reach(&self, peer: PeerId) -> Result<String, String> {
        let (ways, why_not) = self.ways(peer);
        let first = ways.first().copied();
        if first.is_some() {
            self.contacts.lock().plan(peer, ways);
        }
        match (first, &self.tcp) {
            (Some(Way::Rc { rail, .. }), _) => self.rails.links[usize::from(rail)].describe(peer),
            (Some(Way::Ud { rail }), _) => self.datagrams[usize::from(rail)].reach(peer),
            (_, Some(tcp)) => Ok(format!("{} (no RDMA: {why_not})", tcp.reach(peer)?)),
            (_, None) => Err(why_not),
        }
    }

    #[inline(always)]
    fn try_send(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        let Some(way) = self.way(peer) else { return false };
        on_way!(self, way, link => link.try_send(peer, label, head, body))
    }

    fn try_send_bulk(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        let Some(way) = self.way(peer) else { return false };
        on_way!(self, way, link => link.try_send_bulk(peer, label, head, body))
    }

    fn send(&self, peer: PeerId, frame: Outgoing) {
        self.send_any(peer, frame, false);
    }

    fn send_ack(&self, peer: PeerId, frame: Outgoing) {
        self.send_any(peer, frame, true);
    }

    #[inline]
    fn poll<S: Sink>(&self, sink: &S) -> usize {
        if self.is_waiting.load(Relaxed) { self.resume(sink) } else { 0 }
    }

    fn pin(&self, memory: Span, access: Access) -> Option<Pin> {
        self.rails.pin(memory, access)
    }

    fn unpin(&self, pin: Pin) {
        self.rails.unpin(pin);
    }

    fn transfer(&self, peer: PeerId, transfer: Transfer) -> Result<(), Transfer> {
        let started = match self.way(peer).or_else(|| self.planned(peer).pursue(self, peer)) {
            Some(Way::Rc { rail, partner }) => {
                self.rails.transfer(peer, (rail.into(), partner.into()), transfer)
            }
            Some(Way::Ud { .. } | Way::Tcp) => Err(Unstarted::Never(transfer)),
            None => Err(Unstarted::Later(transfer)),
        };
        match started {
            Ok(()) => {}
            Err(Unstarted::Never(transfer)) => return Err(transfer),
            Err(Unstarted::Later(transfer)) => {
                let mut transfers = self.transfers.lock();
                transfers.push((peer, transfer));
                self.is_waiting.store(true, Relaxed);
            }
        }
        Ok(())
    }

    /// The peer may have said so on another link than the one that serves it.
    fn has_closed(&self, peer: PeerId) -> bool {
        self.rails.links.iter().any(|link| link.has_closed(peer))
            || self.way(peer).is_some_and(|way| on_way!(self, way, link => link.has_closed(peer)))
    }

    fn is_drained(&self) -> bool {
        self.contacts.lock().is_idle() && self.transfers.lock().is_empty()
    }

    fn dump(&self, only: Option<PeerId>) -> String {
        let held: Vec<_> = self.contacts.lock().held().collect();
        let line = |(peer, frames): (PeerId, usize)| {
            format!("first contact with rank {}: frames={frames}\n", self.runtime.name(peer).rank)
        };
        held.into_iter().filter(|it| only.is_none_or(|only| only == it.0)).map(line).collect()
    }
}
