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
use ferrule_proto::connect::{ConnectionManager, Due, Evidence, RouteId, Serial, Verdict};
use zerocopy::IntoBytes;

use super::datagram::DatagramQp;
use super::{Mailbox, News};
use crate::rc::Config;
use crate::rc::connection::{Common, Cqs, Endpoint, WorkId};
use crate::rc::wire::{HEADER, Handshake, Hello, Listing, RemoteBuffer};
use crate::verbs::{self, CmChannel, CmEvent, CmId, Protocol, RcTuning, Work};

/// How long a peer may be silent before the user is told.
const PATIENCE: Duration = Duration::from_secs(120);
/// A refusal that is no fault: this side's own call wins, or it waits for memory.
const NOT_NOW: &[u8] = b"crossed";
const STRANGER: &[u8] = b"stranger";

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

/// A connection that the MPI threads have been given.
struct Live {
    route: RouteId,
    /// Dropping it disconnects.
    _id: Option<CmId>,
    qp: u32,
}

pub struct Calls {
    pub common: Arc<Common>,
    pub mailbox: Arc<Mailbox>,
    me: ProcName,
    own: Listing,
    channel: Option<Arc<CmChannel>>,
    datagrams: Option<DatagramQp>,
    timeout: Option<Duration>,
    epoch: Instant,
    manager: ConnectionManager,
    cqs: Cqs,
    callees: BTreeMap<RouteId, Listing>,
    calls: BTreeMap<Serial, Call>,
    live: BTreeMap<Serial, Live>,
    silent: BTreeSet<ProcName>,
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
            reserve: Reserve::Untried,
        }
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let rdma_cm = self.channel.iter().map(|channel| channel.fd());
        rdma_cm.chain(self.datagrams.iter().filter_map(DatagramQp::fd))
    }

    pub fn dial(&mut self, route: RouteId, callee: Listing) {
        if self.manager.want(route, self.epoch.elapsed()) {
            self.callees.insert(route, callee);
        }
    }

    pub fn hang_up(&mut self, serial: Serial) {
        if let Some(live) = self.live.remove(&serial) {
            self.manager.answer_ended(live.route, serial);
        }
    }

    fn disconnected(&mut self, serial: Serial) {
        if self.live.contains_key(&serial) {
            self.hang_up(serial);
            self.mailbox.outgoing().push(News::Disconnected(serial));
        }
    }

    /// Handles all that has arrived or is due, and returns how long it may sleep.
    pub fn attend(&mut self) -> Option<Duration> {
        while let Some((serial, event)) = self.channel.as_ref().and_then(CmChannel::next_event) {
            self.on_cm_event(serial, event);
        }
        self.datagrams.iter().for_each(DatagramQp::arm);
        while let Some((handshake, from)) = self.datagrams.as_mut().and_then(DatagramQp::receive) {
            self.on_handshake(&handshake, from);
        }
        for (route, due, waited) in self.manager.due(self.epoch.elapsed()) {
            if self.timeout.is_some_and(|timeout| waited > timeout) {
                self.give_up(route, "it did not answer within btl_mvapi_connect_timeout".into());
                continue;
            }
            if waited > PATIENCE && self.silent.insert(route.peer) {
                self.mailbox.outgoing().push(News::Silent(route.peer));
            }
            match due {
                Due::Start(serial) => self.start(route, serial),
                Due::Repeat(serial) => self.post_request(serial),
            }
        }
        self.manager.deadline().map(|deadline| deadline.saturating_sub(self.epoch.elapsed()))
    }

    fn hello(&self, route: RouteId, callee: &Listing, call: Serial) -> Hello {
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
        }
    }

    /// The settings that both ends can live with.
    fn tuning(&self, peer: &Hello) -> RcTuning {
        let own = self.common.plan.tuning;
        let max_mtu = own.max_mtu.min(peer.mtu.get().into());
        RcTuning { max_mtu, reads_out: own.reads_out.min(peer.reads_in), ..own }
    }

    fn connect_by_handshake(&self, end: &Endpoint, handshake: &Handshake) -> verbs::Result<()> {
        let psn =
            (handshake.hello.secret.get() as u32 ^ handshake.hello.call.get() << 12) & 0xff_ffff;
        end.qp.connect(&handshake.port, handshake.qp.get(), psn, &self.tuning(&handshake.hello))
    }

    /// Without one, either the route has been given up, or memory has been asked for.
    fn endpoint(&mut self, route: RouteId, serial: Serial) -> Option<Endpoint> {
        let made = Endpoint::new(&self.common, &mut self.cqs, serial, route.priority.into());
        match (made, std::mem::replace(&mut self.reserve, Reserve::Untried)) {
            (Ok(end), _) => return Some(end),
            (Err(unmade), reserve) if !unmade.is_shortage || reserve == Reserve::Empty => {
                self.give_up(route, unmade.cause);
            }
            (Err(_), reserve) => {
                self.reserve = Reserve::Asked;
                if reserve == Reserve::Untried {
                    self.mailbox.outgoing().push(News::Shortage);
                }
            }
        }
        None
    }

    pub fn released(&mut self, any: bool) {
        if self.reserve == Reserve::Asked {
            self.reserve = if any { Reserve::Untried } else { Reserve::Empty };
        }
    }

    fn start(&mut self, route: RouteId, serial: Serial) {
        let Some(end) = self.endpoint(route, serial) else {
            self.manager.failed(route, Evidence::None, self.epoch.elapsed());
            return;
        };
        let call = self.calls.entry(serial).or_insert(Call { route, id: None, end });
        let callee = &self.callees[&route];
        let Some((channel, (from, to))) = self.channel.as_ref().zip(self.own.ip_route(callee))
        else {
            return self.post_request(serial);
        };
        match channel.resolve(serial, from, SocketAddr::new(to, callee.service.get())) {
            Ok(id) => call.id = Some(id),
            Err(error) => self.unreachable(serial, format!("there is no route to {to}: {error}")),
        }
    }

    fn post_request(&mut self, serial: Serial) {
        let Some(call @ Call { id: None, .. }) = self.calls.get(&serial) else { return };
        let callee = self.callees[&call.route];
        let hello = self.hello(call.route, &callee, serial);
        let handshake =
            Handshake { hello, port: self.own.port, qp: call.end.qp.number().into(), is_reply: 0 };
        let datagrams = self.datagrams.as_mut().expect("`reach` found a way to call");
        if let Err(error) = datagrams.send(&handshake, &callee.port, callee.datagram_qp.get()) {
            self.unreachable(serial, format!("there is no route to {}: {error}", callee.port));
        }
    }

    fn unreachable(&mut self, serial: Serial, cause: String) {
        self.failed(serial, Evidence::Unreachable, cause);
    }

    /// A call is over. `cause` is for the user, should it be the last.
    fn failed(&mut self, serial: Serial, evidence: Evidence, cause: String) {
        let Some(Call { route, .. }) = self.calls.remove(&serial) else {
            return self.disconnected(serial);
        };
        // Two InfiniBand ports may reach each other while their IP addresses do not.
        let mut callee = self.callees[&route];
        let other_way = callee.service != 0 && callee.datagram_qp != 0 && self.datagrams.is_some();
        let other_way = other_way && callee.port.is(Protocol::InfiniBand);
        // With another way to try, an outage is not waited out.
        let evidence = match evidence {
            Evidence::Unreachable if other_way => Evidence::Refused,
            evidence => evidence,
        };
        if self.manager.failed(route, evidence, self.epoch.elapsed()) {
            return;
        }
        if other_way {
            callee.service = 0.into();
            self.manager.give_up(route);
            self.dial(route, callee);
        } else {
            self.give_up(route, cause);
        }
    }

    fn give_up(&mut self, route: RouteId, cause: String) {
        self.manager.give_up(route);
        self.callees.remove(&route);
        self.calls.retain(|_, call| call.route != route);
        self.mailbox.outgoing().push(News::Unreachable(route.peer, cause));
    }

    fn on_cm_event(&mut self, serial: Serial, event: CmEvent) {
        let call = self.calls.get(&serial).and_then(|call| Some((call, call.id.as_ref()?)));
        let outcome = match (event, call) {
            (CmEvent::Request(id, data), _) => return self.on_request(id, &data),
            (CmEvent::AddressResolved, Some((_, id))) => {
                id.resolve_route(self.common.plan.tuning.path.traffic_class)
            }
            (CmEvent::RouteResolved, Some((call, id))) => {
                let hello = self.hello(call.route, &self.callees[&call.route], serial);
                id.connect(&call.end.qp, &self.common.plan.tuning, hello.as_bytes())
            }
            (CmEvent::Accepted(data), Some((call, id))) => {
                match Hello::parse(&data).filter(|hello| self.is_answer(hello, call.route, serial))
                {
                    Some(hello) => {
                        let ready = id.establish(&call.end.qp, &self.tuning(&hello));
                        ready.map(|()| self.connected(serial, hello))
                    }
                    None => {
                        return self.failed(
                            serial,
                            Evidence::Refused,
                            "another program has its port".into(),
                        );
                    }
                }
            }
            (CmEvent::AddressResolved | CmEvent::RouteResolved | CmEvent::Accepted(_), None) => {
                return;
            }
            (CmEvent::Rejected(data), _) if !data.starts_with(NOT_NOW) => {
                let cause = "it refuses connections, so it has probably exited";
                return self.failed(serial, Evidence::Refused, cause.into());
            }
            (CmEvent::NoRoute(cause), _) => {
                let cause = format!("its address does not answer ({cause}); check the network");
                return self.unreachable(serial, cause);
            }
            (CmEvent::Rejected(_) | CmEvent::Silence | CmEvent::Disconnected, _) => {
                return self.failed(serial, Evidence::None, String::new());
            }
        };
        if let Err(error) = outcome {
            self.unreachable(serial, error.to_string());
        }
    }

    fn is_answer(&self, hello: &Hello, route: RouteId, serial: Serial) -> bool {
        (hello.sender(), hello.priority, hello.call.get()) == (route.peer, route.priority, serial)
            && hello.secret == self.callees[&route].secret
    }

    /// Hands over a call that was answered, after sending its first packet.
    fn connected(&mut self, serial: Serial, hello: Hello) {
        let Call { route, id, mut end } = self.calls.remove(&serial).expect("a call under way");
        self.manager.connected(route);
        self.callees.remove(&route);
        let first =
            Work::send(WorkId::pack(serial, WorkId::SEND, 0), self.common.zeros.sge(0, HEADER));
        let mut news = self.mailbox.outgoing();
        match end.restock().and_then(|()| end.qp.post(&mut [first])) {
            Ok(()) => {
                self.live.insert(serial, Live { route, _id: id, qp: end.qp.number() });
                news.push(News::Connected { end: end.into(), hello, called: true });
            }
            Err(error) => news.push(News::Unreachable(route.peer, error.to_string())),
        }
    }

    /// Decides on a call, and clears away what it displaces.
    fn judge(&mut self, hello: &Hello) -> (RouteId, Verdict) {
        let route = RouteId { peer: hello.sender(), priority: hello.priority };
        let verdict = self.manager.incoming(route, hello.call.get());
        if let Verdict::Answer { displaced, .. } = verdict {
            if route.peer != self.me {
                self.callees.remove(&route);
            }
            if let Some(displaced) = displaced {
                self.calls.remove(&displaced);
                self.disconnected(displaced);
            }
        }
        (route, verdict)
    }

    /// Without one, the caller has to call again.
    fn answering_end(&mut self, route: RouteId, serial: Serial) -> Option<Endpoint> {
        let end = self.endpoint(route, serial);
        if end.is_none() {
            self.manager.answer_ended(route, serial);
        }
        end
    }

    /// Has `answer` connect the answering end and reply, and hands that end over.
    fn answer(
        &mut self,
        (route, mut end): (RouteId, Endpoint),
        hello: Hello,
        answer: impl FnOnce(&mut Self, &mut Endpoint) -> verbs::Result<Option<CmId>>,
    ) {
        let serial = end.serial;
        let mailbox = self.mailbox.clone();
        let mut news = mailbox.outgoing();
        let (outcome, qp) = (answer(self, &mut end), end.qp.number());
        news.push(News::Connected { end: end.into(), hello, called: false });
        match outcome {
            Ok(id) => _ = self.live.insert(serial, Live { route, _id: id, qp }),
            // The caller may have given up. If this side has need of the route, it calls in turn.
            Err(_) => {
                self.manager.answer_ended(route, serial);
                news.push(News::Disconnected(serial));
            }
        }
    }

    fn on_request(&mut self, id: CmId, data: &[u8]) {
        let Some(hello) = Hello::parse(data).filter(|hello| hello.secret == self.own.secret) else {
            return id.reject(STRANGER);
        };
        let (route, Verdict::Answer { serial, .. }) = self.judge(&hello) else {
            return id.reject(NOT_NOW);
        };
        let Some(end) = self.answering_end(route, serial) else { return id.reject(NOT_NOW) };
        let (reply, tuning) = (self.hello(route, &self.own, hello.call.get()), self.tuning(&hello));
        self.answer((route, end), hello, |_, end| {
            id.take_request(serial, &end.qp, &tuning)?;
            end.restock()?;
            id.accept(&end.qp, &tuning, reply.as_bytes()).map(|()| Some(id))
        });
    }

    fn on_handshake(&mut self, handshake: &Handshake, from: u32) {
        let Some(hello) = Hello::parse(handshake.hello.as_bytes()) else { return };
        if handshake.is_reply != 0 {
            let serial = hello.call.get();
            let call =
                self.calls.get(&serial).filter(|call| self.is_answer(&hello, call.route, serial));
            match call.map(|call| self.connect_by_handshake(&call.end, handshake)) {
                Some(Ok(())) => self.connected(serial, hello),
                Some(Err(error)) => self.unreachable(serial, error.to_string()),
                None => {}
            }
        } else if hello.secret == self.own.secret {
            let (route, verdict) = self.judge(&hello);
            let (own, port) = (self.hello(route, &self.own, hello.call.get()), self.own.port);
            // A reply that cannot be sent is as good as lost, and the caller asks again.
            let reply = |calls: &mut Self, qp: u32| {
                let reply = Handshake { hello: own, port, qp: qp.into(), is_reply: 1 };
                _ = calls
                    .datagrams
                    .as_mut()
                    .map(|datagrams| datagrams.send(&reply, &handshake.port, from));
            };
            match verdict {
                Verdict::Answer { serial, .. } => {
                    let Some(end) = self.answering_end(route, serial) else { return };
                    self.answer((route, end), hello, |calls, end| {
                        calls.connect_by_handshake(end, handshake)?;
                        end.restock()?;
                        reply(calls, end.qp.number());
                        Ok(None)
                    })
                }
                Verdict::Again(serial) => reply(self, self.live[&serial].qp),
                Verdict::Refuse => {}
            }
        }
    }
}
