//! Whom a port calls, and what becomes of a route whose call is refused.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use ferrule_base::PeerId;
use ferrule_proto::connect::RouteId;
use zerocopy::{FromBytes, IntoBytes};

use super::connection::{Connection, Phase};
use super::dialer::Order;
use super::state::{State, Step};
use super::wire::{HIGH, LOW, Listing};
use super::{RECORD, Rc};
use crate::rdma::Contact;
use crate::verbs::{self, Partner};

const LONGEST_ANSWERED: Duration = Duration::from_secs(3);

impl Rc {
    /// The port of `peer` that this one talks to.
    pub(super) fn partner(&self, peer: PeerId) -> Result<(Listing, Partner), String> {
        let name = self.runtime.name(peer);
        if let Some(&known) = self.enrolled.lock().get(&peer) {
            return Ok(known);
        }
        let own = (name == self.runtime.me()).then(|| self.listings.as_bytes().to_vec());
        let record =
            own.or_else(|| self.runtime.lookup(peer, RECORD)).ok_or("it does not run mvapi")?;
        let theirs = <[Listing]>::ref_from_bytes(&record).map_err(|_| "its record is malformed")?;
        let ports = |all: &[Listing]| all.iter().map(|listing| listing.port).collect::<Vec<_>>();
        let mine = (self.runtime.me(), &ports(&self.listings)[..]);
        let partner = verbs::partner(self.index, mine, (name, &ports(theirs)))?;
        self.listings[self.index].way_to(&theirs[partner.index])?;
        Ok((theirs[partner.index], partner))
    }

    /// The two ports, and how they connect.
    pub(crate) fn describe(&self, peer: PeerId) -> Result<String, String> {
        let (theirs, _) = self.partner(peer)?;
        let way = self.listings[self.index].way_to(&theirs)?;
        Ok(format!("{} to {}, connected by {way}", self.port_name(), theirs.port))
    }

    /// Remembers the port of a peer that this one may come to serve. The helper thread may have to
    /// call it, and cannot ask the launcher.
    pub(crate) fn enrol(&self, peer: PeerId) -> Result<Partner, String> {
        let known = self.partner(peer).map_err(|why| format!("on {}, {why}", self.port_name()))?;
        self.enrolled.lock().insert(peer, known);
        Ok(known.1)
    }

    pub(crate) fn enrolled(&self, peer: PeerId) -> Option<Partner> {
        self.enrolled.lock().get(&peer).map(|known| known.1)
    }

    #[cold]
    pub(super) fn dial(&self, peer: PeerId, priority: usize) {
        let route = RouteId { peer: self.runtime.name(peer), priority: priority as u8 };
        let partner = self.partner(peer);
        let mut state = self.state.lock();
        let routes = &state.peer(peer).routes;
        let is_optional = routes[priority].awaited.is_some()
            || priority == LOW && routes[HIGH].connection.is_some();
        match partner {
            Ok((listing, _)) => state.dialer.order(Order::Dial { route, listing, is_optional }),
            Err(cause) => state.lose(peer, &cause),
        }
    }

    /// Connects to a peer that has other ways, so that a failure does not lose it.
    pub(crate) fn contact(&self, id: PeerId, priority: usize) -> Contact {
        let mut state = self.state.lock();
        let peer = state.peer(id);
        let (is_over, connection) = (peer.gone || peer.left, peer.routes[priority].connection);
        // What stopped the first connection would stop the second.
        let refusal = peer.routes[..=priority].iter().find_map(|route| route.refusal.clone());
        if is_over || state.is_open(id, priority) {
            state.route(id, priority).awaited = None;
            return Contact::Made;
        }
        if let Some(refusal) = refusal {
            return refusal;
        }
        let route = state.route(id, priority);
        if route.awaited.get_or_insert_with(Wait::new).has_lasted(self.common.plan.patience) {
            let peer = self.runtime.name(id);
            state.dialer.order(Order::GiveUp(RouteId { peer, priority: priority as u8 }));
        } else if connection.is_none() && !std::mem::replace(&mut route.dialled, true) {
            drop(state);
            self.dial(id, priority);
        }
        Contact::Pending
    }
}

/// Time spent polling for something. While the rank computes, nobody looks whether it has come.
pub struct Wait {
    looked_at: Instant,
    spent: Duration,
}

impl Wait {
    pub fn new() -> Self {
        Self { looked_at: Instant::now(), spent: Duration::ZERO }
    }

    /// Looks once more. Once that is true, the wait starts over.
    pub fn has_lasted(&mut self, limit: Duration) -> bool {
        let pause = std::mem::replace(&mut self.looked_at, Instant::now()).elapsed();
        self.spent += pause.min(Duration::from_secs(1));
        let is_over = self.spent > limit;
        self.spent *= u32::from(!is_over);
        is_over
    }
}

impl State {
    fn is_open(&mut self, peer: PeerId, priority: usize) -> bool {
        self.route(peer, priority)
            .connection
            .is_some_and(|index| self.connections[index].is_usable())
    }

    /// Long messages share the short ones' connection where they cannot have their own.
    pub fn priority_for(&mut self, peer: PeerId, is_long: bool) -> usize {
        if !is_long {
            return HIGH;
        }
        let [high, low] = &self.peer(peer).routes;
        let is_refused = low.refusal.is_some() && high.connection.is_some();
        if is_refused && !self.is_open(peer, LOW) { HIGH } else { LOW }
    }

    /// A caller that gives up does not say so, and one that is silent may only be stopped. So its
    /// connection stays, and long messages that wait for it soon share the other one.
    #[cold]
    pub fn await_caller(&mut self, index: usize) {
        let Connection { peer: id, phase: Phase::Answered, .. } = self.connections[index] else {
            return;
        };
        let [high, low] = &mut self.peer(id).routes;
        if low.connection != Some(index) || low.is_idle() || high.connection.is_none() {
            return;
        }
        match low.awaited.get_or_insert_with(Wait::new).has_lasted(LONGEST_ANSWERED) {
            true => self.refused(id, LOW, Contact::Full),
            false => self.touch(index),
        }
    }

    /// No connection was made, because of `refusal`.
    pub fn refused(&mut self, id: PeerId, priority: usize, mut refusal: Contact) {
        if self.is_open(id, priority) {
            return;
        }
        let name = self.common.port.name.clone();
        let cause = match &mut refusal {
            Contact::Failed(cause) => Some(std::mem::replace(cause, format!("on {name}, {cause}"))),
            _ => None,
        };
        let routes = &mut self.peer(id).routes;
        let route = &mut routes[priority];
        (route.dialled, route.awaited, route.refusal) = (false, None, Some(refusal));
        let [high, low] = routes;
        if priority == LOW && high.connection.is_some() {
            high.frames.append(&mut low.frames);
            high.operations.append(&mut low.operations);
            self.dispatch(id, HIGH);
        }
        match (cause, self.route(id, priority).is_idle()) {
            (Some(cause), false) => self.lose(id, &cause),
            // What waits here has no other way, so this time the call is not optional.
            (None, false) => {
                let call = self.dispatch(id, priority);
                self.ready.extend(call.map(|priority| Step::Dial(id, priority)));
            }
            (Some(cause), true) if priority == LOW && !self.peer(id).left => {
                let message =
                    format!("long messages to a peer go without a connection: on {name}, {cause}");
                self.ready.push_back(Step::Detour(message));
            }
            (_, true) => {}
        }
    }
}
