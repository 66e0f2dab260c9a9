//! All of one port's peers. Only those with traffic have queues or timers, or cost any time.

use std::collections::VecDeque;

use ferrule_base::stats::Stats;
use ferrule_base::{Label, Outgoing, PeerId, PeerMap, ReceiveBuffer};
use rustc_hash::FxHashMap;
use zerocopy::FromBytes;

use super::acks::Verdict;
use super::common::Common;
use super::flow::{Flow, Need, Resting};
use super::frames::{Malformed, Parts};
use super::packet::{Header, Kind, Name, Seq, URGENT};
use super::pool::Buffer;
use super::timers::Timers;
use super::{Event, Micros, Settings, Whole, Wire};

/// Nothing answers a farewell, so it goes this many times.
const FAREWELLS: usize = 3;
/// The most timers that one tick looks at.
const TIMERS_PER_TICK: usize = 64;

enum Dormant {
    Resting(Resting),
    /// Lost, or closed in good order.
    Gone,
}

/// The protocol's state for one port. The module's documentation says how to drive it.
pub struct Engine {
    common: Common,
    ids: FxHashMap<Name, PeerId>,
    /// The entry that was last looked up, since packets come in runs.
    last_heard: Option<(Name, PeerId)>,
    /// A known peer is in exactly one of these two.
    flows: PeerMap<Flow>,
    dormant: PeerMap<Dormant>,
    /// The flows that the next tick serves.
    listed: VecDeque<PeerId>,
    timers: Timers,
    /// The peer whose held packets may have become the next.
    releasing: Option<PeerId>,
    pressed: bool,
}

impl Engine {
    pub fn new(settings: Settings, stats: &'static Stats) -> Self {
        Self {
            common: Common::new(settings, stats),
            ids: FxHashMap::default(),
            last_heard: None,
            flows: PeerMap::new(),
            dormant: PeerMap::new(),
            listed: VecDeque::new(),
            timers: Timers::default(),
            releasing: None,
            pressed: false,
        }
    }

    /// Takes a buffer that the wire can send from without a copy.
    pub fn lend(&mut self, buffer: &'static mut [u8]) {
        self.common.pool.give(Buffer::Lent(buffer));
    }

    /// [`try_send`](Self::try_send) for the commonest case alone: a short message, to a peer that
    /// has traffic and keeps up with it.
    #[inline(always)]
    pub fn try_send_short(&mut self, wire: &mut impl Wire, peer: PeerId, frame: Parts) -> bool {
        let Some(flow) = self.flows.get_mut(peer) else { return false };
        let sent = flow.try_send_short(frame, &mut self.common, wire);
        if sent {
            list(&mut self.listed, peer, flow);
        }
        sent
    }

    /// Sends all of a frame now, or does nothing and returns false.
    pub fn try_send(&mut self, wire: &mut impl Wire, peer: PeerId, frame: Parts) -> bool {
        self.touch(wire, peer).is_some_and(|(flow, common)| flow.try_send(frame, common, wire))
    }

    /// Sends or queues a frame. It is done once its last packet has been copied and sent.
    pub fn send(&mut self, wire: &mut impl Wire, peer: PeerId, frame: Outgoing) {
        self.enqueue(wire, peer, frame, false);
    }

    /// [`send`](Self::send), ahead of the frames that have not begun to leave.
    pub fn send_ahead(&mut self, wire: &mut impl Wire, peer: PeerId, frame: Outgoing) {
        self.enqueue(wire, peer, frame, true);
    }

    fn enqueue(&mut self, wire: &mut impl Wire, peer: PeerId, frame: Outgoing, ahead: bool) {
        self.pressed = true;
        match self.touch(wire, peer) {
            Some((flow, common)) => flow.send(frame, ahead, common, wire),
            None => self.common.fail(frame.body.finish()),
        }
    }

    /// Takes a packet, once [`next_event`](Self::next_event) has nothing left.
    #[inline(always)]
    pub fn receive<'a>(&mut self, wire: &mut impl Wire, packet: &'a [u8]) -> Option<Whole<'a>> {
        self.receive_usual(wire, packet).or_else(|| self.receive_any(wire, packet))
    }

    /// [`receive`](Self::receive) for the commonest case alone: a whole message that is next in
    /// turn and asks for nothing. With `None` the packet has not been taken.
    #[inline(always)]
    pub fn receive_usual<'a>(
        &mut self,
        wire: &mut impl Wire,
        packet: &'a [u8],
    ) -> Option<Whole<'a>> {
        debug_assert!(self.releasing.is_none());
        let (header, payload) = self.parse(packet).filter(|it| it.0.kind == Kind::Whole as u8)?;
        let from = self.sender(wire, header);
        let label = Label::from_wire(header.label.get())?;
        let flow = self.flows.get_mut(from)?;
        if !flow.arrivals.is_next(header) || flow.assembly.is_open() {
            return None;
        }
        flow.arrivals.advance(header, false);
        flow.hear(header);
        if flow.has_backlog() {
            std::hint::cold_path();
            self.pressed = true;
        }
        self.common.stats.count_received(payload.len());
        list(&mut self.listed, from, flow);
        Some(Whole { from, label, bytes: payload })
    }

    #[inline(never)]
    fn receive_any<'a>(&mut self, wire: &mut impl Wire, packet: &'a [u8]) -> Option<Whole<'a>> {
        let stats = self.common.stats;
        let parsed = self.parse(packet).and_then(|it| Some((it.0.kind()?, it)));
        let Some((kind, (header, payload))) = parsed else {
            stats.dropped.add(1);
            return None;
        };
        let from = self.sender(wire, header);
        self.pressed = true;
        if kind == Kind::Bye {
            self.on_farewell(from, Seq(header.seq.get()));
            return None;
        }
        let (flow, common) = self.touch(wire, from)?;
        let arrived = payload.try_into().ok().filter(|_| kind == Kind::Ack);
        flow.hear(header);
        flow.take_in(arrived.map(u128::from_le_bytes), common.now, common);
        if kind == Kind::Ack {
            return None;
        }
        if header.kind & URGENT != 0 && !std::mem::replace(&mut flow.busy, true) {
            common.count_busy_senders(1);
        }
        match flow.arrivals.admit(header, kind, payload) {
            Verdict::Next => match Label::from_wire(header.label.get()) {
                Some(label) if kind == Kind::Whole && !flow.assembly.is_open() => {
                    stats.count_received(payload.len());
                    return Some(Whole { from, label, bytes: payload });
                }
                _ => {
                    let step = flow.assembly.add(from, kind, header.label.get(), payload, stats);
                    self.advance(from, step);
                }
            },
            Verdict::Held => self.releasing = Some(from),
            Verdict::Duplicate => stats.dropped.add(1),
        }
        None
    }

    /// The header and payload of a packet that is meant for this process.
    #[inline(always)]
    fn parse<'a>(&self, packet: &'a [u8]) -> Option<(&'a Header, &'a [u8])> {
        let parsed = Header::ref_from_prefix(packet).ok();
        parsed.filter(|(header, _)| header.secret.get() == self.common.settings.secret)
    }

    #[inline(always)]
    fn sender(&mut self, wire: &mut impl Wire, header: &Header) -> PeerId {
        match self.last_heard {
            Some((name, id)) if name == header.sender => id,
            _ => self.identify(wire, header.sender),
        }
    }

    #[cold]
    #[inline(never)]
    fn identify(&mut self, wire: &mut impl Wire, name: Name) -> PeerId {
        let id = *self.ids.entry(name).or_insert_with(|| wire.identify(name.into()));
        self.last_heard = Some((name, id));
        id
    }

    #[inline(always)]
    pub fn has_events(&self) -> bool {
        !self.common.events.is_empty() || self.releasing.is_some()
    }

    pub fn next_event(&mut self) -> Option<Event> {
        loop {
            if let Some(event) = self.common.events.pop_front() {
                return Some(event);
            }
            let from = self.releasing.take()?;
            let flow = self.flows.get_mut(from)?;
            let held = flow.arrivals.release()?;
            self.releasing = Some(from);
            let stats = self.common.stats;
            let step = flow.assembly.add(from, held.kind, held.label, &held.payload, stats);
            self.advance(from, step);
        }
    }

    /// Answers an [`Event::Place`].
    pub fn receive_into(&mut self, from: PeerId, buffer: ReceiveBuffer) {
        let Some(flow) = self.flows.get_mut(from) else { return self.common.fail(buffer.finish()) };
        let step = flow.assembly.receive_into(from, buffer);
        self.advance(from, step);
    }

    fn advance(&mut self, from: PeerId, step: Result<Option<Event>, Malformed>) {
        match step {
            Ok(event) => self.common.events.extend(event),
            Err(Malformed) => {
                let cause = "it sent packets that form no message; check the fabric for \
                             corruption, and that all ranks run the same Ferrule";
                self.lose(from, cause.into());
            }
        }
    }

    /// Whether anything was sent or received that no tick has dealt with.
    #[inline(always)]
    pub fn has_news(&self) -> bool {
        !self.listed.is_empty()
    }

    /// Whether a peer, or a queued frame, may be waiting for the next tick.
    #[inline(always)]
    pub fn is_pressed(&self) -> bool {
        self.pressed
    }

    /// When the next tick is needed, unless something is sent or received first.
    #[inline(always)]
    pub fn deadline(&self) -> Option<Micros> {
        if self.has_news() { Some(self.common.now) } else { self.timers.earliest() }
    }

    /// Sends the acknowledgements, retransmissions and queued packets whose time has come.
    #[inline(always)]
    pub fn tick(&mut self, wire: &mut impl Wire, now: Micros) {
        (self.common.before, self.common.now, self.pressed) = (self.common.now, now, false);
        if self.deadline().is_some_and(|at| at <= now) {
            self.serve(wire, now);
        }
    }

    fn serve(&mut self, wire: &mut impl Wire, now: Micros) {
        for _ in 0..TIMERS_PER_TICK {
            let Some((at, peer)) = self.timers.pop_due(now) else { break };
            if let Some(flow) = self.flows.get_mut(peer).filter(|flow| flow.timer == at) {
                flow.timer = Micros::MAX;
                list(&mut self.listed, peer, flow);
            }
        }
        while let Some(peer) = self.listed.pop_front() {
            let Some(flow) = self.flows.get_mut(peer) else { continue };
            flow.listed = false;
            match flow.serve(&mut self.common, wire) {
                Need::Timer(at) if at < flow.timer => {
                    flow.timer = at;
                    self.timers.set(at, peer);
                }
                Need::Timer(_) => {}
                Need::Room => {
                    self.pressed = true;
                    return list(&mut self.listed, peer, flow);
                }
                Need::Rest => {
                    let resting = flow.rest();
                    self.retire(peer, Dormant::Resting(resting));
                }
            }
        }
    }

    /// A peer that has owed an answer for long, and for how long. It comes up about once a second.
    #[inline(always)]
    pub fn next_silent(&mut self) -> Option<(PeerId, Micros)> {
        self.common.silent.pop()
    }

    /// A peer that short packets reach, and the length of one that keeps failing to.
    pub fn next_blocked(&mut self) -> Option<(PeerId, usize)> {
        self.common.blocked.pop()
    }

    /// Whether `peer` has left a timeout unanswered.
    pub fn is_silent(&self, peer: PeerId) -> bool {
        self.flows.get(peer).is_some_and(Flow::is_silent)
    }

    /// Whether `peer` has been sent something, and has never shown that a packet reached it.
    pub fn is_unreached(&self, peer: PeerId) -> bool {
        self.flows.get(peer).is_some_and(Flow::is_unreached)
    }

    /// Whether `peer` has no traffic now, and is not gone.
    pub fn is_quiet(&self, peer: PeerId) -> bool {
        self.flows.get(peer).is_none() && !matches!(self.dormant.get(peer), Some(Dormant::Gone))
    }

    /// The quiet peers that once had traffic, in the order of their ids.
    pub fn idle_peers(&self) -> impl Iterator<Item = PeerId> {
        self.dormant.iter().map(|(peer, _)| peer).filter(|&peer| self.is_quiet(peer))
    }

    /// Gives up on `peer`: reports it, and fails its present and future frames.
    #[cold]
    pub fn lose(&mut self, peer: PeerId, cause: String) {
        if !matches!(self.dormant.get(peer), Some(Dormant::Gone)) {
            self.common.events.push_back(Event::Lost(peer, cause));
            self.retire(peer, Dormant::Gone);
        }
    }

    /// Gives up on every peer known so far.
    pub fn lose_all(&mut self, cause: &str) {
        let flows = self.flows.iter().map(|(peer, _)| peer);
        let peers: Vec<_> = flows.chain(self.dormant.iter().map(|(peer, _)| peer)).collect();
        peers.into_iter().for_each(|peer| self.lose(peer, cause.into()));
    }

    #[cold]
    fn on_farewell(&mut self, from: PeerId, end: Seq) {
        let expected = match (self.flows.get(from), self.dormant.get(from)) {
            (Some(flow), _) => flow.arrivals.expected(),
            (_, Some(Dormant::Resting(resting))) => resting.expected(),
            _ => Seq::first(self.common.settings.secret),
        };
        if end == expected {
            self.retire(from, Dormant::Gone);
        } else {
            let cause = "it ended before its last messages could be delivered; have the ranks \
                         synchronise before MPI_Finalize";
            self.lose(from, cause.into());
        }
    }

    /// Tells every peer that this process is closing, so that none waits for an acknowledgement
    /// or takes it for lost. It skips whatever the wire has no room for.
    pub fn say_farewell(&mut self, wire: &mut impl Wire) {
        for _ in 0..FAREWELLS {
            let mut tell = |flow: &mut Flow| {
                if wire.has_room(1) {
                    flow.signal(Kind::Bye, &self.common, wire);
                }
            };
            self.flows.iter_mut().for_each(|(_, flow)| tell(flow));
            for (peer, dormant) in self.dormant.iter() {
                if let Dormant::Resting(resting) = dormant {
                    tell(&mut Flow::wake(peer, *resting, 0));
                }
            }
        }
    }

    pub fn is_gone(&self, peer: PeerId) -> bool {
        matches!(self.dormant.get(peer), Some(Dormant::Gone))
    }

    /// Whether every frame has been acknowledged and reported.
    pub fn is_drained(&self) -> bool {
        self.common.pool.kept == 0 && !self.has_news() && !self.has_events()
    }

    /// Each peer that has traffic, with its state in words.
    pub fn describe(&self) -> impl Iterator<Item = (PeerId, String)> {
        self.flows.iter().map(|(peer, flow)| (peer, flow.to_string()))
    }

    /// The flow of a peer that is not gone, which the next tick will serve.
    #[inline(always)]
    fn touch(&mut self, wire: &mut impl Wire, peer: PeerId) -> Option<(&mut Flow, &mut Common)> {
        if self.flows.get(peer).is_none() {
            self.wake(wire, peer);
        }
        let flow = self.flows.get_mut(peer)?;
        list(&mut self.listed, peer, flow);
        flow.take_in(None, self.common.now, &mut self.common);
        Some((flow, &mut self.common))
    }

    #[cold]
    fn wake(&mut self, wire: &mut impl Wire, peer: PeerId) {
        let resting = match self.dormant.get(peer) {
            Some(Dormant::Gone) => return,
            Some(Dormant::Resting(resting)) => *resting,
            None => match wire.open(peer) {
                Ok(path) => Resting::new(path, self.common.settings.secret),
                Err(cause) => return self.lose(peer, cause),
            },
        };
        self.dormant.remove(peer);
        self.flows.get_or_insert_with(peer, || Flow::wake(peer, resting, self.common.advertised));
    }

    #[cold]
    fn retire(&mut self, peer: PeerId, state: Dormant) {
        if let Some(flow) = self.flows.remove(peer) {
            self.common.count_busy_senders(-isize::from(flow.busy));
            flow.abandon(&mut self.common);
        }
        *self.dormant.get_or_insert_with(peer, || Dormant::Gone) = state;
    }
}

#[inline(always)]
fn list(listed: &mut VecDeque<PeerId>, peer: PeerId, flow: &mut Flow) {
    if !flow.listed {
        flow.listed = true;
        listed.push_back(peer);
    }
}
