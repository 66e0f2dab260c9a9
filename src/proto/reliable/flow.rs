//! The traffic with one peer: what goes out next, and when to look at it again.

use std::collections::VecDeque;
use std::fmt;

use zerocopy::{FromBytes, IntoBytes};

use super::acks::Arrivals;
use super::frames::{Assembly, Parts};
use super::packet::{HEADER, Header, Kind, Seq, URGENT};
use super::pool::Pool;
use super::retransmit::{Flight, TINY};
use super::timers::{self, Departures, LINGER, MAX_TIMEOUT, RoundTrip};
use super::window::{self, SHORT, Window};
use super::{Event, MAX_WINDOW, MIN_MTU, Micros, Path, Settings, Wire};
use crate::link::{Fault, Outgoing, PeerId, Shape, Span, Token};
use crate::stats::Stats;

/// The window of each peer while the pool's budget is spent.
const RATION: usize = 4;
/// After a long silence, one timeout in so many sends a nudge in place of a long packet.
const NUDGE_EVERY: u64 = 4;
/// The nudges that are answered in a row before the long packet counts as blocked. A peer that
/// computes in spells behind a lossy link can answer a few by chance.
const NUDGES: u8 = 10;

/// What all flows share.
pub struct Common {
    pub settings: Settings,
    pub stats: &'static Stats,
    pub pool: Pool,
    pub events: VecDeque<Event>,
    /// Peers that owe an answer, and for how long they have.
    pub silent: Vec<(PeerId, Micros)>,
    /// Peers that get short packets but not one of this length.
    pub blocked: Vec<(PeerId, usize)>,
    /// The window that peers are offered.
    pub offer: u8,
    busy_senders: usize,
    /// The times of the last tick, and of the one before.
    pub now: Micros,
    pub before: Micros,
}

impl Common {
    pub fn new(settings: Settings, stats: &'static Stats) -> Self {
        let offer = window::share(settings.receive_queue, 0);
        let (pool, events) = (Pool::default(), VecDeque::new());
        let (silent, blocked) = (Vec::new(), Vec::new());
        Self {
            settings,
            stats,
            pool,
            events,
            silent,
            blocked,
            offer,
            busy_senders: 0,
            now: 0,
            before: 0,
        }
    }

    pub fn count_busy_senders(&mut self, change: isize) {
        self.busy_senders = self.busy_senders.saturating_add_signed(change);
        self.offer = window::share(self.settings.receive_queue, self.busy_senders);
    }

    /// Reports that the peer of an operation is gone.
    pub fn fail(&mut self, token: Option<Token>) {
        self.events.extend(token.map(|token| Event::Done(token, Err(Fault::PeerLost))));
    }
}

/// All that is kept of an idle peer.
#[derive(Clone, Copy, Debug)]
pub struct Resting {
    path: Path,
    next: Seq,
    expected: Seq,
    number: u64,
    echo: u16,
    round_trip: RoundTrip,
}

impl Resting {
    pub fn new(path: Path, own_secret: u64) -> Self {
        let (next, expected) = (Seq::first(path.secret), Seq::first(own_secret));
        Self { path, next, expected, number: 0, echo: 0, round_trip: RoundTrip::default() }
    }

    pub fn expected(&self) -> Seq {
        self.expected
    }
}

/// What the peer's last packet said about those sent from here.
#[derive(Clone, Copy)]
struct Heard {
    ack: Seq,
    echo: u16,
    offer: u8,
    /// It has not been [taken in](Flow::take_in) yet.
    is_new: bool,
}

pub struct Flow {
    peer: PeerId,
    path: Path,
    pub arrivals: Arrivals,
    pub assembly: Assembly,
    /// Frames that wait for the window, and how much of the first one's body has left.
    queue: VecDeque<Outgoing>,
    sent: Option<usize>,
    flight: Flight,
    window: Window,
    heard: Heard,
    /// Packets sent since all were acknowledged, or an acknowledgement was asked for.
    unasked: usize,
    /// The last transmission made, the last one dated, the last one echoed, and the last one
    /// that a timeout caused.
    number: u64,
    dated: u64,
    echoed: u64,
    after_pause: Option<u64>,
    departures: Departures,
    round_trip: RoundTrip,
    /// When a packet last left, or the peer last made progress; `None` until the next tick.
    active_at: Option<Micros>,
    /// The sum of the timeouts since the peer was heard. This process's own absences add little.
    silence: Micros,
    /// The last nudge's number, and how many were answered since the peer made progress.
    nudge: Option<u64>,
    nudges_answered: u8,
    /// The engine's notes: whether the next tick will serve this flow, when its timer is set for,
    /// and whether the peer counts as a busy sender.
    pub listed: bool,
    pub timer: Micros,
    pub busy: bool,
}

/// What a flow needs after it has been served.
pub enum Need {
    /// Room on the wire.
    Room,
    Timer(Micros),
    /// Nothing: it has been idle for long.
    Rest,
}

impl Flow {
    pub fn wake(peer: PeerId, resting: Resting, offer: u8) -> Self {
        Self {
            peer,
            path: resting.path,
            arrivals: Arrivals::new(resting.expected, resting.echo),
            assembly: Assembly::Between,
            queue: VecDeque::new(),
            sent: None,
            flight: Flight::new(resting.next),
            window: Window::new(offer),
            heard: Heard { ack: resting.next, echo: 0, offer, is_new: false },
            unasked: 0,
            number: resting.number,
            dated: resting.number,
            echoed: resting.number,
            after_pause: None,
            departures: Departures::default(),
            round_trip: resting.round_trip,
            active_at: None,
            silence: 0,
            nudge: None,
            nudges_answered: 0,
            listed: false,
            timer: Micros::MAX,
            busy: false,
        }
    }

    pub fn rest(&self) -> Resting {
        Resting {
            path: self.path,
            next: self.flight.next_seq(),
            expected: self.arrivals.expected(),
            number: self.number,
            echo: self.arrivals.echo(),
            round_trip: self.round_trip,
        }
    }

    /// Frees everything, and fails what was not done.
    pub fn abandon(mut self, common: &mut Common) {
        self.flight.acknowledge(self.flight.next_seq(), &mut common.pool);
        self.queue.iter().for_each(|frame| common.fail(frame.done));
        if let Assembly::Bulk { landing, .. } = self.assembly {
            common.fail(landing.done);
        }
    }

    pub fn is_silent(&self) -> bool {
        self.silence > 0
    }

    /// Whether packets wait for the window.
    #[inline(always)]
    pub fn has_backlog(&self) -> bool {
        !self.queue.is_empty() || self.flight.has_lost()
    }

    /// Sends a short message if nothing at all is in its way.
    #[inline(always)]
    pub fn try_send_short(
        &mut self,
        frame: Parts,
        common: &mut Common,
        wire: &mut impl Wire,
    ) -> bool {
        let (size, limit) = (frame.size(), self.window.size_for(SHORT));
        let is_clear = size <= TINY - HEADER
            && frame.shape == Shape::Message
            && self.queue.is_empty()
            && self.flight.len() < limit
            && !common.pool.is_spent();
        if !is_clear || !wire.has_room(1) {
            return false;
        }
        self.flight.make_room();
        let header = self.data_header(Kind::Whole, frame, limit, common);
        let packet = self.flight.push_tiny(HEADER + size, self.number, &mut common.pool);
        packet[..HEADER].copy_from_slice(header.as_bytes());
        let (head, body) = packet[HEADER..].split_at_mut(frame.head.len());
        Span::copy(frame.head, head);
        Span::copy(frame.body, body);
        common.stats.count_sent(size);
        wire.transmit_alone(self.peer, packet);
        true
    }

    /// Sends all of a frame or none of it.
    pub fn try_send(&mut self, frame: Parts, common: &mut Common, wire: &mut impl Wire) -> bool {
        let packets = frame.packets(self.path.mtu.into());
        if !self.queue.is_empty() || !self.admits(packets, frame, common) || !wire.has_room(packets)
        {
            return false;
        }
        let mut sent = None;
        (0..packets).for_each(|_| self.send_next(frame, &mut sent, common, wire));
        common.stats.count_sent(frame.size());
        true
    }

    pub fn send(&mut self, frame: Outgoing, common: &mut Common, wire: &mut impl Wire) {
        self.queue.push_back(frame);
        self.pump(common, wire);
        common.stats.stalls.add(usize::from(!self.queue.is_empty()));
    }

    #[inline(always)]
    fn limit(&self, frame: Parts, common: &Common) -> usize {
        let size = self.window.size_for(frame.size());
        if common.pool.is_spent() { size.min(RATION) } else { size }
    }

    #[inline(always)]
    fn admits(&self, packets: usize, frame: Parts, common: &Common) -> bool {
        self.flight.travelling() + packets <= self.limit(frame, common)
            && self.flight.len() + packets <= MAX_WINDOW
    }

    /// Sends lost packets and then new ones, as the window allows. False if the wire filled up.
    fn pump(&mut self, common: &mut Common, wire: &mut impl Wire) -> bool {
        while self.flight.has_lost() && self.flight.travelling() < self.window.size() {
            if !wire.has_room(1) {
                return false;
            }
            self.repeat(common, wire);
        }
        while self.queue.front().is_some_and(|frame| self.admits(1, Parts::of(frame), common))
            && let Some(frame) = self.queue.pop_front()
        {
            let (parts, mut sent) = (Parts::of(&frame), self.sent.take());
            while sent != Some(parts.body.len()) {
                let admitted = self.admits(1, parts, common);
                if !admitted || !wire.has_room(1) {
                    self.sent = sent;
                    self.queue.push_front(frame);
                    return !admitted;
                }
                self.send_next(parts, &mut sent, common, wire);
            }
            common.stats.count_sent(frame.size());
            common.events.extend(frame.done.map(|token| Event::Done(token, Ok(()))));
        }
        true
    }

    fn send_next(
        &mut self,
        frame: Parts,
        sent: &mut Option<usize>,
        common: &mut Common,
        wire: &mut impl Wire,
    ) {
        let mtu = self.path.mtu.into();
        let (len, limit) = (frame.next_len(*sent, mtu), self.limit(frame, common));
        let header = self.data_header(frame.next_kind(*sent, mtu), frame, limit, common);
        let packet = self.flight.push(len, self.number, &mut common.pool);
        packet[..HEADER].copy_from_slice(header.as_bytes());
        frame.cut(sent, mtu, &mut packet[HEADER..]);
        wire.transmit(self.peer, packet);
    }

    /// Numbers a new packet, which must then join the flight.
    #[inline(always)]
    fn data_header(&mut self, kind: Kind, frame: Parts, limit: usize, common: &Common) -> Header {
        let mut kind = kind as u8;
        // Two answers for each window keep it moving, and one of them may be lost.
        self.unasked = if self.heard.ack == self.flight.next_seq() { 1 } else { self.unasked + 1 };
        if self.unasked > 1 && self.unasked >= limit / 2 {
            kind |= URGENT;
            self.unasked = 0;
        }
        self.number += 1;
        self.arrivals.on_piggy_back();
        self.header(kind, frame.label.to_wire(), self.flight.next_seq(), common)
    }

    #[cold]
    fn repeat(&mut self, common: &Common, wire: &mut impl Wire) {
        self.number += 1;
        let fresh = self.header(0, 0, Seq(0), common);
        // The wire may not have read the original yet.
        let packet = &mut self.flight.repeat(self.number).to_vec();
        let (header, _) = Header::mut_from_prefix(packet).expect("a kept packet has a header");
        *header =
            Header { kind: header.kind | URGENT, label: header.label, seq: header.seq, ..fresh };
        wire.transmit(self.peer, packet);
        common.stats.retransmissions.add(1);
    }

    /// Sends a bare header that passes for a duplicate, and so is answered. That tells a path which
    /// drops long packets from a peer that is not listening.
    fn send_nudge(&mut self, common: &Common, wire: &mut impl Wire) {
        self.number += 1;
        self.nudge = Some(self.number);
        let past = Seq(self.flight.oldest().0.0.wrapping_sub(1));
        wire.transmit(
            self.peer,
            self.header(Kind::More as u8 | URGENT, 0, past, common).as_bytes(),
        );
        common.stats.retransmissions.add(1);
    }

    /// Sends a [`Kind::Ack`] or a [`Kind::Bye`].
    pub fn signal(&mut self, kind: Kind, common: &Common, wire: &mut impl Wire) {
        let mut packet = [0; HEADER + size_of::<u128>()];
        let header = self.header(kind as u8, 0, self.flight.next_seq(), common);
        packet[..HEADER].copy_from_slice(header.as_bytes());
        packet[HEADER..].copy_from_slice(&self.arrivals.ahead().to_le_bytes());
        wire.transmit(self.peer, &packet);
        self.arrivals.on_ack_sent();
    }

    #[inline(always)]
    fn header(&self, kind: u8, label: u16, seq: Seq, common: &Common) -> Header {
        Header {
            secret: self.path.secret.into(),
            job: common.settings.me.job.into(),
            rank: common.settings.me.rank.into(),
            seq: seq.0.into(),
            ack: self.arrivals.expected().0.into(),
            number: (self.number as u16).into(),
            echo: self.arrivals.echo().into(),
            label: label.into(),
            kind,
            offer: common.offer,
        }
    }

    /// Notes what a packet says about those sent from here, in place of what the last one said.
    #[inline(always)]
    pub fn hear(&mut self, header: &Header) {
        let (ack, echo) = (Seq(header.ack.get()), header.echo.get());
        self.heard = Heard { ack, echo, offer: header.offer, is_new: true };
    }

    /// Acts on what was heard, if that is still to do. `arrived` comes with an `Ack`.
    ///
    /// A round trip ends at `tick`, the last one before the packet came, which leaves out any time
    /// spent away from MPI since.
    #[inline]
    pub fn take_in(&mut self, arrived: Option<u128>, tick: Micros, common: &mut Common) {
        if !std::mem::take(&mut self.heard.is_new) {
            return;
        }
        self.silence = 0;
        let Some(freed) = self.flight.acknowledge(self.heard.ack, &mut common.pool) else { return };
        self.window.on_offer(self.heard.offer);
        self.window.on_acked(freed);
        // Data alone must not put off a retransmission: the peer may not be hearing this side.
        if freed > 0 || self.flight.is_empty() {
            (self.active_at, self.nudge, self.nudges_answered) = (None, None, 0);
        }
        let age = (self.number as u16).wrapping_sub(self.heard.echo);
        let echo = self.number.saturating_sub(age.into());
        if echo > self.echoed {
            self.echoed = echo;
            if let Some(left) = self.departures.take(echo).filter(|&left| left < tick) {
                self.round_trip.add(tick - left);
            }
        }
        let Some(arrived) = arrived else { return };
        if let Some(lost) = self.flight.review(arrived, echo, self.after_pause) {
            self.window.on_loss(lost, self.number);
        }
        if self.nudge.take_if(|nudge| *nudge == echo).is_some() {
            self.nudges_answered = self.nudges_answered.saturating_add(1);
            if self.nudges_answered == NUDGES {
                common.blocked.push((self.peer, self.flight.oldest().1));
            }
        }
    }

    /// Does all that is due at this tick.
    #[inline(always)]
    pub fn serve(&mut self, common: &mut Common, wire: &mut impl Wire) -> Need {
        let now = common.now;
        self.take_in(None, common.before, common);
        let had_room = !self.has_backlog() || self.pump(common, wire);
        let mut ack_time = self.arrivals.ack_time(now);
        if ack_time.is_some_and(|at| at <= now) {
            if !wire.has_room(1) {
                return Need::Room;
            }
            self.signal(Kind::Ack, common, wire);
            ack_time = None;
        }
        if !had_room {
            return Need::Room;
        }
        let mut deadline = self.date(now) + self.patience(common);
        if deadline <= now {
            if self.is_idle() {
                return ack_time.map_or(Need::Rest, Need::Timer);
            }
            if !wire.has_room(1) {
                return Need::Room;
            }
            self.time_out(common, wire);
            deadline = self.date(now) + self.patience(common);
        }
        Need::Timer(ack_time.map_or(deadline, |at| at.min(deadline)))
    }

    /// Dates what happened since the last tick, and returns the time of the last activity.
    #[inline(always)]
    fn date(&mut self, now: Micros) -> Micros {
        if self.dated != self.number {
            self.dated = self.number;
            self.departures.note(self.number, now);
            self.active_at = None;
        }
        *self.active_at.get_or_insert(now)
    }

    #[inline(always)]
    fn is_idle(&self) -> bool {
        self.flight.is_empty() && !self.assembly.is_open() && !self.arrivals.is_holding()
    }

    /// How long nothing may happen.
    #[inline(always)]
    fn patience(&self, common: &Common) -> Micros {
        if self.flight.is_empty() {
            return if self.is_idle() { LINGER } else { MAX_TIMEOUT };
        }
        let base = if self.flight.has_gap() {
            self.round_trip.prompt_timeout()
        } else {
            self.round_trip.timeout().max(common.settings.min_timeout)
        };
        timers::back_off(base, self.silence, common.settings.secret ^ self.number)
    }

    #[cold]
    fn time_out(&mut self, common: &mut Common, wire: &mut impl Wire) {
        self.silence += self.patience(common);
        self.active_at = None;
        if !self.flight.is_empty() {
            let suspicious = self.silence >= MAX_TIMEOUT && self.flight.oldest().1 > MIN_MTU.into();
            if suspicious && self.number.is_multiple_of(NUDGE_EVERY) {
                self.send_nudge(common, wire);
            } else {
                self.repeat(common, wire);
            }
            self.after_pause = Some(self.number);
        }
        if self.silence >= MAX_TIMEOUT / 2 {
            common.silent.push((self.peer, self.silence));
        }
    }
}

impl fmt::Display for Flow {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "queued={} unacknowledged={} window={} early={} timeout_us={} silent_us={}",
            self.queue.len(),
            self.flight.len(),
            self.window.size(),
            self.arrivals.ahead().count_ones(),
            self.round_trip.timeout(),
            self.silence,
        )
    }
}
