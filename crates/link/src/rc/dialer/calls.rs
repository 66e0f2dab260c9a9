//! Carries out the [`ConnectionManager`]'s decisions, through rdma_cm or by datagram.
//!
//! A caller posts its receives only once it is answered, so that a call that is given up leaves
//! nothing in a completion queue.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrule_base::ProcName;
use ferrule_proto::connect::{ConnectionManager, Due, Evidence, RouteId, Serial};
use zerocopy::IntoBytes;

use super::datagram::DatagramQp;
use super::{Mailbox, News};
use crate::rc::Config;
use crate::rc::connection::{Common, Cqs, Endpoint, WorkId};
use crate::rc::wire::{HEADER, HIGH, Handshake, Hello, Listing, Refusal, RemoteBuffer};
use crate::rdma::Contact;
use crate::verbs::{self, CmChannel, CmEvent, CmId, RcTuning, Work};

/// How long a peer may be silent before the user is told.
const PATIENCE: Duration = Duration::from_secs(120);
/// How long datagrams are tried on InfiniBand before rdma_cm is, which may know a better path.
const DATAGRAMS_ALONE: Duration = Duration::from_secs(10);
/// How long a port that may be on another fabric can be silent, if it has never answered.
const OTHER_FABRIC: Duration = Duration::from_secs(300);
/// An adapter has few doorbell pages, and a queue pair without locks needs one to itself.
const MOST_UNLOCKED: usize = 16;
/// Calls pause while so many ends of failed ones wait for the rank to free them.
const MOST_DISCARDED: usize = 16;

/// What is known about the cached registrations, which a connection may need the memory of.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reserve {
    Untried,
    Asked,
    Empty,
}

/// A call under way.
struct Call {
    route: RouteId,
    id: Option<CmId>,
    end: Endpoint,
}

/// Whom a route's calls go to.
pub(super) struct Callee {
    pub listing: Listing,
    pub is_optional: bool,
    by_manager: bool,
    /// Whether the other means of calling is still to be tried.
    may_switch: bool,
    /// Why the last call failed, if that is known.
    cause: Option<String>,
}

/// A connection that the MPI threads have been given.
pub(super) struct Live {
    pub route: RouteId,
    /// Dropping it disconnects.
    pub id: Option<CmId>,
    pub qp: u32,
}

pub struct Calls {
    pub common: Arc<Common>,
    pub mailbox: Arc<Mailbox>,
    pub(super) me: ProcName,
    pub(super) own: Listing,
    channel: Option<Arc<CmChannel>>,
    pub(super) datagrams: Option<DatagramQp>,
    timeout: Option<Duration>,
    epoch: Instant,
    pub(super) manager: ConnectionManager,
    cqs: Cqs,
    pub(super) callees: BTreeMap<RouteId, Callee>,
    calls: BTreeMap<Serial, Call>,
    pub(super) live: BTreeMap<Serial, Live>,
    silent: BTreeSet<ProcName>,
    /// The ports that have answered, and whether rdma_cm has reached one that datagrams did not.
    heard: BTreeSet<Vec<u8>>,
    needs_manager: bool,
    /// Since when no reply could be sent.
    pub(super) mute_since: Option<Instant>,
    reserve: Reserve,
}

impl Calls {
    pub fn new(
        common: &Arc<Common>,
        mailbox: &Arc<Mailbox>,
        config: &Config,
        (me, own): (ProcName, Listing),
        channel: Option<Arc<CmChannel>>,
        datagrams: Option<DatagramQp>,
    ) -> Self {
        Self {
            common: common.clone(),
            mailbox: mailbox.clone(),
            me,
            own,
            channel,
            datagrams,
            timeout: (config.connect_timeout > 0)
                .then(|| Duration::from_secs(config.connect_timeout)),
            epoch: Instant::now(),
            manager: ConnectionManager::new(me),
            cqs: Cqs::default(),
            callees: BTreeMap::new(),
            calls: BTreeMap::new(),
            live: BTreeMap::new(),
            silent: BTreeSet::new(),
            heard: BTreeSet::new(),
            needs_manager: false,
            mute_since: None,
            reserve: Reserve::Untried,
        }
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let rdma_cm = self.channel.iter().map(|channel| channel.fd());
        rdma_cm.chain(self.datagrams.iter().filter_map(DatagramQp::fd))
    }

    pub fn dial(&mut self, route: RouteId, listing: Listing, is_optional: bool) {
        if self.manager.want(route, self.epoch.elapsed()) {
            let (has_manager, usually) =
                (self.own.ip_route(&listing).is_some(), self.own.starts_with_manager(&listing));
            let (by_manager, may_switch) =
                (usually || has_manager && self.needs_manager, has_manager && !usually);
            let callee = Callee { listing, is_optional, by_manager, may_switch, cause: None };
            self.callees.entry(route).or_insert(callee);
        }
    }

    pub fn hang_up(&mut self, serial: Serial) {
        if let Some(live) = self.live.remove(&serial) {
            self.manager.answer_ended(live.route, serial);
        }
    }

    pub(super) fn disconnected(&mut self, serial: Serial) {
        if self.live.contains_key(&serial) {
            self.hang_up(serial);
            self.mailbox.outgoing().push(News::Disconnected(serial));
        }
    }

    /// Handles all that has arrived.
    pub fn listen(&mut self) -> verbs::Result<()> {
        while let Some((serial, event)) =
            self.channel.as_ref().map_or(Ok(None), CmChannel::next_event)?
        {
            self.on_cm_event(serial, event);
        }
        self.datagrams.iter().try_for_each(DatagramQp::arm)?;
        while let Some((it, from)) =
            self.datagrams.as_mut().map_or(Ok(None), DatagramQp::receive)?
        {
            self.on_handshake(&it, from);
        }
        Ok(())
    }

    /// Does all that is due, and returns how long it may sleep.
    pub fn attend(&mut self) -> Option<Duration> {
        for (route, due, waited) in self.manager.due(self.epoch.elapsed()) {
            let callee = self.callees.get_mut(&route).expect("a route that is called has one");
            let port = callee.listing.port;
            let is_strange = port.has_default_prefix() && !self.heard.contains(port.as_bytes());
            match (due, self.timeout) {
                (_, Some(timeout)) if waited > timeout => {
                    self.give_up(route, "it did not answer within btl_mvapi_connect_timeout");
                }
                (_, None) if is_strange && waited > OTHER_FABRIC => self.give_up(
                    route,
                    "that port has never answered; give separate fabrics separate subnet prefixes, \
                     or if the peer is only stopped set btl_mvapi_connect_timeout",
                ),
                (Due::Repeat(serial), _)
                    if callee.may_switch && !callee.by_manager && waited > DATAGRAMS_ALONE =>
                {
                    callee.by_manager = true;
                    self.failed(serial, Evidence::None, None);
                }
                (Due::Start(serial), _) => self.start(route, serial),
                (Due::Repeat(serial), _) => self.post_request(serial),
            }
            if waited > PATIENCE && self.silent.insert(route.peer) {
                self.mailbox.outgoing().push(News::Silent(route.peer));
            }
        }
        self.manager.deadline().map(|deadline| deadline.saturating_sub(self.epoch.elapsed()))
    }

    pub(super) fn hello(&self, route: RouteId, callee: &Listing, call: Serial) -> Hello {
        let Common { plan, zeros, port, .. } = &*self.common;
        let priority = &plan.priorities[usize::from(route.priority)];
        Hello {
            secret: callee.secret,
            call: call.into(),
            job: self.me.job.into(),
            rank: self.me.rank.into(),
            buffer_size: (priority.buffer_size as u32).into(),
            fence: RemoteBuffer {
                address: zeros.span(0).address().into(),
                rkey: zeros.region().rkey.into(),
            },
            mtu: (plan.tuning.max_mtu.min(port.record.mtu()) as u16).into(),
            priority: route.priority,
            receives: priority.window.receives as u8,
            reads_in: plan.tuning.reads_in,
            is_optional: self.callees.get(&route).is_some_and(|it| it.is_optional).into(),
        }
    }

    /// The settings that both ends can live with.
    pub(super) fn tuning(&self, peer: &Hello) -> RcTuning {
        let own = self.common.plan.tuning;
        let max_mtu = own.max_mtu.min(peer.mtu.get().into());
        RcTuning { max_mtu, reads_out: own.reads_out.min(peer.reads_in), ..own }
    }

    pub(super) fn connect_by_handshake(
        &self,
        end: &Endpoint,
        handshake: &Handshake,
    ) -> verbs::Result<()> {
        let psn =
            (handshake.hello.secret.get() as u32 ^ handshake.hello.call.get() << 12) & 0xff_ffff;
        end.qp.connect(&handshake.port, handshake.qp.get(), psn, &self.tuning(&handshake.hello))
    }

    /// Whether `count` connections of this priority exist or are being made.
    fn has_as_many(&self, priority: u8, count: usize) -> bool {
        let routes =
            self.calls.values().map(|it| it.route).chain(self.live.values().map(|it| it.route));
        routes.filter(|it| it.priority == priority).take(count).count() == count
    }

    pub(super) fn endpoint(
        &mut self,
        RouteId { priority, .. }: RouteId,
        serial: Serial,
        is_optional: bool,
    ) -> Result<Endpoint, Refusal> {
        let plan = &self.common.plan;
        if is_optional && self.has_as_many(priority, plan.most_peers) {
            return Err(Refusal::Full);
        }
        let is_high = usize::from(priority) == HIGH;
        let unlocked = plan.able.unlocked && is_high && !self.has_as_many(priority, MOST_UNLOCKED);
        let made = Endpoint::new(&self.common, &mut self.cqs, serial, priority.into(), unlocked);
        match (made, std::mem::replace(&mut self.reserve, Reserve::Untried)) {
            (Ok(end), _) => Ok(end),
            (Err(unmade), reserve) if !unmade.is_shortage || reserve == Reserve::Empty => {
                Err(Refusal::Failed(unmade.cause))
            }
            (Err(_), reserve) => {
                self.reserve = Reserve::Asked;
                if reserve == Reserve::Untried {
                    self.mailbox.outgoing().push(News::Shortage);
                }
                Err(Refusal::NotNow)
            }
        }
    }

    pub fn released(&mut self, any: bool) {
        if self.reserve == Reserve::Asked {
            self.reserve = if any { Reserve::Untried } else { Reserve::Empty };
        }
    }

    fn start(&mut self, route: RouteId, serial: Serial) {
        let Callee { listing, is_optional, by_manager, .. } = self.callees[&route];
        let is_clogged = self.mailbox.discarded() >= MOST_DISCARDED;
        let end = if is_clogged {
            Err(Refusal::NotNow)
        } else {
            self.endpoint(route, serial, is_optional)
        };
        let end = match end {
            Ok(end) => end,
            Err(refusal) => return self.refused(route, refusal),
        };
        let call = self.calls.entry(serial).or_insert(Call { route, id: None, end });
        let ends = self.own.ip_route(&listing).filter(|_| by_manager);
        let Some((channel, (from, to))) = self.channel.as_ref().zip(ends) else {
            return self.post_request(serial);
        };
        match channel.resolve(serial, from, SocketAddr::new(to, listing.service.get())) {
            Ok(id) => call.id = Some(id),
            Err(error) => self.unreachable(serial, format!("there is no route to it: {error}")),
        }
    }

    fn post_request(&mut self, serial: Serial) {
        let Some(call @ Call { id: None, .. }) = self.calls.get(&serial) else { return };
        let callee = self.callees[&call.route].listing;
        let hello = self.hello(call.route, &callee, serial);
        let request =
            Handshake::new(Handshake::REQUEST, hello, self.own.port, call.end.qp.number());
        let datagrams = self.datagrams.as_mut().expect("`reach` found a way to call");
        if let Err(error) = datagrams.send(&request, &callee.port, callee.datagram_qp.get()) {
            self.unreachable(serial, format!("there is no route to it: {error}"));
        }
    }

    /// Ends a call, and returns its route. The rank destroys its queue pair, since that touches a
    /// completion queue which may have no lock.
    pub(super) fn discard(&mut self, serial: Serial) -> Option<RouteId> {
        let Call { route, end, .. } = self.calls.remove(&serial)?;
        self.mailbox.outgoing().push(News::Discarded(end.into()));
        Some(route)
    }

    fn unreachable(&mut self, serial: Serial, cause: String) {
        self.failed(serial, Evidence::Unreachable, Some(cause));
    }

    fn failed(&mut self, serial: Serial, evidence: Evidence, cause: Option<String>) {
        match self.discard(serial) {
            Some(route) => self.weigh(route, evidence, cause),
            None => self.disconnected(serial),
        }
    }

    /// One of the two ends would not, or could not, do its part of the call under way.
    fn refused(&mut self, route: RouteId, refusal: Refusal) {
        self.discard_on(route);
        match refusal {
            Refusal::NotNow => self.weigh(route, Evidence::None, None),
            Refusal::Full => self.report(route, Contact::Full),
            Refusal::Failed(cause) => self.weigh(route, Evidence::Refused, Some(cause)),
            Refusal::Hindered(cause) => self.weigh(route, Evidence::Unreachable, Some(cause)),
        }
    }

    fn discard_on(&mut self, route: RouteId) {
        let serial = self.calls.iter().find(|(_, call)| call.route == route).map(|it| *it.0);
        serial.and_then(|serial| self.discard(serial));
    }

    /// A call is over. `cause` is for the user, should it be the last.
    fn weigh(&mut self, route: RouteId, mut evidence: Evidence, cause: Option<String>) {
        let callee = self.callees.get_mut(&route).expect("a route that is called has one");
        // Two InfiniBand ports may reach each other while their IP addresses do not.
        if callee.may_switch && callee.by_manager && evidence == Evidence::Unreachable {
            (callee.may_switch, callee.by_manager, evidence) = (false, false, Evidence::None);
        } else if cause.is_some() {
            callee.cause = cause;
        }
        if !self.manager.failed(route, evidence, self.epoch.elapsed()) {
            self.give_up(route, "");
        }
    }

    /// `otherwise` is the cause, unless a call has failed with one.
    pub fn give_up(&mut self, route: RouteId, otherwise: &str) {
        let callee = self.callees.get(&route);
        let to = callee.map(|it| format!(" to {}", it.listing.port)).unwrap_or_default();
        let cause = callee.and_then(|it| it.cause.as_deref()).unwrap_or(otherwise);
        self.report(route, Contact::Failed(format!("cannot connect{to}: {cause}")));
    }

    fn report(&mut self, route: RouteId, refusal: Contact) {
        self.manager.give_up(route);
        self.callees.remove(&route);
        self.discard_on(route);
        self.mailbox.outgoing().push(News::Refused(route, refusal));
    }

    fn on_cm_event(&mut self, serial: Serial, event: CmEvent) {
        if let CmEvent::Request(id, data) = event {
            return self.on_request(id, &data);
        }
        let Some(Call { route, id: Some(id), end }) = self.calls.get(&serial) else {
            let is_late = matches!(
                event,
                CmEvent::AddressResolved | CmEvent::RouteResolved | CmEvent::Accepted(_)
            );
            if !is_late {
                self.disconnected(serial);
            }
            return;
        };
        let (route, plan) = (*route, &self.common.plan);
        let listing = self.callees[&route].listing;
        let gone = |cause: &str| Err(Refusal::Failed(cause.into()));
        let outcome = match event {
            CmEvent::AddressResolved => id.resolve_route(plan.manager_class).map_err(Refusal::from),
            CmEvent::RouteResolved => {
                self.heard.insert(listing.port.as_bytes().into());
                let hello = self.hello(route, &listing, serial);
                id.connect(&end.qp, &plan.tuning, hello.as_bytes()).map_err(Refusal::from)
            }
            CmEvent::Accepted(data) => match Hello::parse(&data) {
                Some(hello) if self.is_answer(&hello, route, serial) => {
                    let ready = id.establish(&end.qp, &self.tuning(&hello));
                    ready.map(|()| self.connected(serial, hello)).map_err(Refusal::from)
                }
                _ => gone("another program has its port"),
            },
            CmEvent::Rejected(data) => Refusal::from_wire(&data)
                .map_or(gone("it refuses connections, so it has probably exited"), Err),
            CmEvent::NoRoute(cause) => Err(Refusal::Hindered(format!(
                "its address does not answer ({cause}); check the network"
            ))),
            CmEvent::Request(..) | CmEvent::Silence | CmEvent::Disconnected => Err(Refusal::NotNow),
        };
        outcome.unwrap_or_else(|refusal| self.refused(route, refusal));
    }

    fn on_handshake(&mut self, handshake: &Handshake, from: u32) {
        let Some(hello) = Hello::parse(handshake.hello.as_bytes()) else { return };
        if handshake.step == Handshake::REQUEST {
            if hello.secret == self.own.secret {
                self.on_datagram_request(handshake, hello, from);
            }
            return;
        }
        let serial = hello.call.get();
        let call = self.calls.get(&serial).filter(|it| self.is_answer(&hello, it.route, serial));
        let Some(&Call { route, ref end, .. }) = call else { return };
        let outcome = match Refusal::from_wire(&handshake.refusal) {
            Some(refusal) => Err(refusal),
            None => self.connect_by_handshake(end, handshake).map_err(Refusal::from),
        };
        match outcome {
            Ok(()) => self.connected(serial, hello),
            Err(refusal) => self.refused(route, refusal),
        }
    }

    fn is_answer(&self, hello: &Hello, route: RouteId, serial: Serial) -> bool {
        (hello.sender(), hello.priority, hello.call.get()) == (route.peer, route.priority, serial)
            && hello.secret == self.callees[&route].listing.secret
    }

    /// Hands over a call that was answered, after sending its first packet.
    fn connected(&mut self, serial: Serial, hello: Hello) {
        let Call { route, id, mut end } = self.calls.remove(&serial).expect("a call under way");
        let Common { zeros, plan, .. } = &*self.common;
        let first = Work::send(WorkId::pack(serial, WorkId::SEND, 0), zeros.sge(0, HEADER));
        let mailbox = self.mailbox.clone();
        let mut news = mailbox.outgoing();
        let first = &mut [first.signalled(!plan.able.unsignalled)];
        if let Err(error) = end.restock().and_then(|()| end.qp.post(first)) {
            news.push(News::Discarded(end.into()));
            drop(news);
            return self.refused(route, Refusal::Failed(error.to_string()));
        }
        self.manager.connected(route);
        let callee = self.callees.remove(&route).expect("a route that is called has one");
        self.heard.insert(callee.listing.port.as_bytes().into());
        self.needs_manager |= callee.may_switch && callee.by_manager;
        self.live.insert(serial, Live { route, id, qp: end.qp.number() });
        news.push(News::Connected { end: end.into(), hello, called: true });
    }
}
