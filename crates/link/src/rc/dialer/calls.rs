//! Carries out the [`Switchboard`]'s decisions, through rdma_cm or by datagram.
//!
//! A caller posts its receives only once it is answered, so that a call that is given up leaves
//! nothing in a completion queue.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrule_base::ProcName;
use ferrule_proto::switchboard::{Due, Line, Serial, Switchboard, Verdict};
use zerocopy::IntoBytes;

use super::datagram::Postbox;
use super::{Mailbox, News};
use crate::rc::Config;
use crate::rc::connection::{Common, Cqs, Endpoint, WorkId};
use crate::rc::wire::{HEADER, Hello, Listing, Place, Postcard};
use crate::verbs::{self, CmChannel, CmEvent, CmId, Fabric, RcTuning, Work};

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
    line: Line,
    id: Option<CmId>,
    end: Endpoint,
}

/// A connection that the MPI threads have been given.
struct Live {
    line: Line,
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
    postbox: Option<Postbox>,
    timeout: Option<Duration>,
    epoch: Instant,
    board: Switchboard,
    cqs: Cqs,
    callees: BTreeMap<Line, Listing>,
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
        postbox: Option<Postbox>,
    ) -> Self {
        Self {
            common: common.clone(),
            mailbox: mailbox.clone(),
            me,
            own,
            channel,
            postbox,
            timeout: (config.connect_timeout > 0)
                .then(|| Duration::from_secs(config.connect_timeout)),
            epoch: Instant::now(),
            board: Switchboard::new(me),
            cqs: Cqs::default(),
            callees: BTreeMap::new(),
            calls: BTreeMap::new(),
            live: BTreeMap::new(),
            silent: BTreeSet::new(),
            reserve: Reserve::Untried,
        }
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let manager = self.channel.iter().map(|channel| channel.fd());
        manager.chain(self.postbox.iter().filter_map(Postbox::fd))
    }

    pub fn dial(&mut self, line: Line, callee: Listing) {
        if self.board.want(line, self.epoch.elapsed()) {
            self.callees.insert(line, callee);
        }
    }

    pub fn hang_up(&mut self, serial: Serial) {
        if let Some(live) = self.live.remove(&serial) {
            self.board.answer_ended(live.line, serial);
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
            self.on_manager(serial, event);
        }
        self.postbox.iter().for_each(Postbox::arm);
        while let Some((card, from)) = self.postbox.as_mut().and_then(Postbox::receive) {
            self.on_postcard(&card, from);
        }
        for (line, due, waited) in self.board.due(self.epoch.elapsed()) {
            if self.timeout.is_some_and(|timeout| waited > timeout) {
                self.give_up(line, "it did not answer within btl_mvapi_connect_timeout".into());
                continue;
            }
            if waited > PATIENCE && self.silent.insert(line.peer) {
                self.mailbox.outgoing().push(News::Silent(line.peer));
            }
            match due {
                Due::Place(serial) => self.place(line, serial),
                Due::Repeat(serial) => self.post_request(serial),
            }
        }
        self.board.deadline().map(|deadline| deadline.saturating_sub(self.epoch.elapsed()))
    }

    fn hello(&self, line: Line, callee: &Listing, call: Serial) -> Hello {
        let Common { plan, zeros, port, .. } = &*self.common;
        let lane = &plan.lanes[usize::from(line.lane)];
        Hello {
            secret: callee.secret,
            call: call.into(),
            job: self.me.job.into(),
            rank: self.me.rank.into(),
            buffer_size: (lane.buffer_size as u32).into(),
            fence: Place {
                address: zeros.span(0).address().into(),
                rkey: zeros.region().rkey.into(),
            },
            mtu: (plan.tuning.max_mtu.min(port.record.mtu()) as u16).into(),
            lane: line.lane,
            receives: lane.window.receives as u8,
            reads_in: plan.tuning.reads_in,
        }
    }

    /// The settings that both ends can live with.
    fn tuning(&self, peer: &Hello) -> RcTuning {
        let own = self.common.plan.tuning;
        let max_mtu = own.max_mtu.min(peer.mtu.get().into());
        RcTuning { max_mtu, reads_out: own.reads_out.min(peer.reads_in), ..own }
    }

    fn connect_by_card(&self, end: &Endpoint, card: &Postcard) -> verbs::Result<()> {
        let psn = (card.hello.secret.get() as u32 ^ card.hello.call.get() << 12) & 0xff_ffff;
        end.qp.connect(&card.port, card.qp.get(), psn, &self.tuning(&card.hello))
    }

    /// Without one, either the line has been given up, or memory has been asked for.
    fn endpoint(&mut self, line: Line, serial: Serial) -> Option<Endpoint> {
        let made = Endpoint::new(&self.common, &mut self.cqs, serial, line.lane.into());
        match (made, std::mem::replace(&mut self.reserve, Reserve::Untried)) {
            (Ok(end), _) => return Some(end),
            (Err(unmade), reserve) if !unmade.is_shortage || reserve == Reserve::Empty => {
                self.give_up(line, unmade.cause);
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

    fn place(&mut self, line: Line, serial: Serial) {
        let Some(end) = self.endpoint(line, serial) else {
            self.board.failed(line, false);
            return;
        };
        let call = self.calls.entry(serial).or_insert(Call { line, id: None, end });
        let callee = &self.callees[&line];
        let Some((channel, (from, to))) = self.channel.as_ref().zip(self.own.ip_route(callee))
        else {
            return self.post_request(serial);
        };
        match channel.resolve(serial, from, SocketAddr::new(to, callee.service.get())) {
            Ok(id) => call.id = Some(id),
            Err(error) => self.failed(serial, Some(format!("there is no route to {to}: {error}"))),
        }
    }

    fn post_request(&mut self, serial: Serial) {
        let Some(call @ Call { id: None, .. }) = self.calls.get(&serial) else { return };
        let callee = self.callees[&call.line];
        let hello = self.hello(call.line, &callee, serial);
        let card =
            Postcard { hello, port: self.own.port, qp: call.end.qp.number().into(), is_reply: 0 };
        let postbox = self.postbox.as_mut().expect("`reach` found a way to call");
        if let Err(error) = postbox.send(&card, &callee.port, callee.datagram_qp.get()) {
            self.failed(serial, Some(format!("there is no route to {}: {error}", callee.port)));
        }
    }

    /// A call is over. `evidence` says why the peer seems out of reach, if it does.
    fn failed(&mut self, serial: Serial, evidence: Option<String>) {
        let Some(Call { line, .. }) = self.calls.remove(&serial) else {
            return self.disconnected(serial);
        };
        if self.board.failed(line, evidence.is_some()) {
            return;
        }
        // Two InfiniBand ports may reach each other while their IP addresses do not.
        let mut callee = self.callees[&line];
        let other_way = callee.service != 0 && callee.datagram_qp != 0 && self.postbox.is_some();
        if other_way && callee.port.is(Fabric::InfiniBand) {
            callee.service = 0.into();
            self.board.give_up(line);
            self.dial(line, callee);
        } else {
            self.give_up(line, evidence.unwrap_or_default());
        }
    }

    fn give_up(&mut self, line: Line, cause: String) {
        self.board.give_up(line);
        self.callees.remove(&line);
        self.calls.retain(|_, call| call.line != line);
        self.mailbox.outgoing().push(News::Unreachable(line.peer, cause));
    }

    fn on_manager(&mut self, serial: Serial, event: CmEvent) {
        let call = self.calls.get(&serial).and_then(|call| Some((call, call.id.as_ref()?)));
        let outcome = match (event, call) {
            (CmEvent::Request(id, data), _) => return self.on_request(id, &data),
            (CmEvent::AddressResolved, Some((_, id))) => {
                id.resolve_route(self.common.plan.tuning.path.traffic_class)
            }
            (CmEvent::RouteResolved, Some((call, id))) => {
                let hello = self.hello(call.line, &self.callees[&call.line], serial);
                id.connect(&call.end.qp, &self.common.plan.tuning, hello.as_bytes())
            }
            (CmEvent::Accepted(data), Some((call, id))) => {
                match Hello::parse(&data).filter(|hello| self.is_answer(hello, call.line, serial)) {
                    Some(hello) => {
                        let ready = id.establish(&call.end.qp, &self.tuning(&hello));
                        ready.map(|()| self.connected(serial, hello))
                    }
                    None => {
                        return self.failed(serial, Some("another program has its port".into()));
                    }
                }
            }
            (CmEvent::AddressResolved | CmEvent::RouteResolved | CmEvent::Accepted(_), None) => {
                return;
            }
            (CmEvent::Rejected(data), _) if !data.starts_with(NOT_NOW) => {
                let cause = "it refuses connections, so it has probably exited";
                return self.failed(serial, Some(cause.into()));
            }
            (CmEvent::NoRoute(cause), _) => {
                let cause = format!("its address does not answer ({cause}); check the network");
                return self.failed(serial, Some(cause));
            }
            (CmEvent::Rejected(_) | CmEvent::Silence | CmEvent::Disconnected, _) => {
                return self.failed(serial, None);
            }
        };
        if let Err(error) = outcome {
            self.failed(serial, Some(error.to_string()));
        }
    }

    fn is_answer(&self, hello: &Hello, line: Line, serial: Serial) -> bool {
        (hello.sender(), hello.lane, hello.call.get()) == (line.peer, line.lane, serial)
            && hello.secret == self.callees[&line].secret
    }

    /// Hands over a call that was answered, after sending its first packet.
    fn connected(&mut self, serial: Serial, hello: Hello) {
        let Call { line, id, mut end } = self.calls.remove(&serial).expect("a call under way");
        self.board.connected(line);
        self.callees.remove(&line);
        let first =
            Work::send(WorkId::pack(serial, WorkId::SEND, 0), self.common.zeros.sge(0, HEADER));
        let mut news = self.mailbox.outgoing();
        match end.restock().and_then(|()| end.qp.post(&mut [first])) {
            Ok(()) => {
                self.live.insert(serial, Live { line, _id: id, qp: end.qp.number() });
                news.push(News::Connected { end: end.into(), hello, called: true });
            }
            Err(error) => news.push(News::Unreachable(line.peer, error.to_string())),
        }
    }

    /// Decides on a call, and clears away what it displaces.
    fn judge(&mut self, hello: &Hello) -> (Line, Verdict) {
        let line = Line { peer: hello.sender(), lane: hello.lane };
        let verdict = self.board.incoming(line, hello.call.get());
        if let Verdict::Answer { displaced, .. } = verdict {
            if line.peer != self.me {
                self.callees.remove(&line);
            }
            if let Some(displaced) = displaced {
                self.calls.remove(&displaced);
                self.disconnected(displaced);
            }
        }
        (line, verdict)
    }

    /// Without one, the caller has to call again.
    fn answering_end(&mut self, line: Line, serial: Serial) -> Option<Endpoint> {
        let end = self.endpoint(line, serial);
        if end.is_none() {
            self.board.answer_ended(line, serial);
        }
        end
    }

    /// Has `answer` connect the answering end and reply, and hands that end over.
    fn answer(
        &mut self,
        (line, mut end): (Line, Endpoint),
        hello: Hello,
        answer: impl FnOnce(&mut Self, &mut Endpoint) -> verbs::Result<Option<CmId>>,
    ) {
        let serial = end.serial;
        let mailbox = self.mailbox.clone();
        let mut news = mailbox.outgoing();
        let (outcome, qp) = (answer(self, &mut end), end.qp.number());
        news.push(News::Connected { end: end.into(), hello, called: false });
        match outcome {
            Ok(id) => _ = self.live.insert(serial, Live { line, _id: id, qp }),
            // The caller may have given up. If this side has need of the line, it calls in turn.
            Err(_) => {
                self.board.answer_ended(line, serial);
                news.push(News::Disconnected(serial));
            }
        }
    }

    fn on_request(&mut self, id: CmId, data: &[u8]) {
        let Some(hello) = Hello::parse(data).filter(|hello| hello.secret == self.own.secret) else {
            return id.reject(STRANGER);
        };
        let (line, Verdict::Answer { serial, .. }) = self.judge(&hello) else {
            return id.reject(NOT_NOW);
        };
        let Some(end) = self.answering_end(line, serial) else { return id.reject(NOT_NOW) };
        let (reply, tuning) = (self.hello(line, &self.own, hello.call.get()), self.tuning(&hello));
        self.answer((line, end), hello, |_, end| {
            id.take_request(serial, &end.qp, &tuning)?;
            end.restock()?;
            id.accept(&end.qp, &tuning, reply.as_bytes()).map(|()| Some(id))
        });
    }

    fn on_postcard(&mut self, card: &Postcard, from: u32) {
        let Some(hello) = Hello::parse(card.hello.as_bytes()) else { return };
        if card.is_reply != 0 {
            let serial = hello.call.get();
            let call =
                self.calls.get(&serial).filter(|call| self.is_answer(&hello, call.line, serial));
            match call.map(|call| self.connect_by_card(&call.end, card)) {
                Some(Ok(())) => self.connected(serial, hello),
                Some(Err(error)) => self.failed(serial, Some(error.to_string())),
                None => {}
            }
        } else if hello.secret == self.own.secret {
            let (line, verdict) = self.judge(&hello);
            let (own, port) = (self.hello(line, &self.own, hello.call.get()), self.own.port);
            // A reply that cannot be sent is as good as lost, and the caller asks again.
            let reply = |calls: &mut Self, qp: u32| {
                let reply = Postcard { hello: own, port, qp: qp.into(), is_reply: 1 };
                _ = calls.postbox.as_mut().map(|postbox| postbox.send(&reply, &card.port, from));
            };
            match verdict {
                Verdict::Answer { serial, .. } => {
                    let Some(end) = self.answering_end(line, serial) else { return };
                    self.answer((line, end), hello, |calls, end| {
                        calls.connect_by_card(end, card)?;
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
