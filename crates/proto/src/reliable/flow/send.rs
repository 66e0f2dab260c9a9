//! Makes and numbers a flow's packets, as far as its window allows.

use ferrule_base::{Outgoing, Shape, Span};
use zerocopy::{FromBytes, IntoBytes};

use super::Flow;
use crate::reliable::acks::Arrivals;
use crate::reliable::common::Common;
use crate::reliable::packet::{HEADER, Header, Kind, Seq, URGENT};
use crate::reliable::retransmit::TINY;
use crate::reliable::window::SHORT;
use crate::reliable::{Event, MAX_WINDOW, Parts, Path, Wire};

/// The window of each peer while the pool's budget is spent.
const RATION: usize = 4;

impl Flow {
    /// Sends a short message if nothing at all is in its way.
    #[inline(always)]
    pub fn try_send_short(
        &mut self,
        frame: Parts,
        common: &mut Common,
        wire: &mut impl Wire,
    ) -> bool {
        let (size, limit) = (frame.size(), self.window.size_for(SHORT));
        let is_clear = frame.head.len() <= TINY - HEADER
            && frame.body.len() <= TINY - HEADER - frame.head.len()
            && frame.shape == Shape::Message
            && self.queue.is_empty()
            && self.flight.len() < limit
            && !common.pool.is_spent();
        if !is_clear || !wire.has_room_at_once() {
            return false;
        }
        self.flight.make_room();
        let outline = self.begin_packet(Kind::Whole, frame, limit);
        let packet = self.flight.push_tiny(HEADER + size, self.number, &mut common.pool);
        let header = outline.header(&self.path, &self.arrivals, self.number, common);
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

    pub fn send(
        &mut self,
        frame: Outgoing,
        ahead: bool,
        common: &mut Common,
        wire: &mut impl Wire,
    ) {
        match ahead {
            true => self.queue.insert(self.sent.is_some().into(), frame),
            false => self.queue.push_back(frame),
        }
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
    pub(super) fn pump(&mut self, common: &mut Common, wire: &mut impl Wire) -> bool {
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
            common.events.extend(frame.body.finish().map(|token| Event::Done(token, Ok(()))));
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
        let outline = self.begin_packet(frame.next_kind(*sent, mtu), frame, limit);
        let packet = self.flight.push(len, self.number, &mut common.pool);
        let header = outline.header(&self.path, &self.arrivals, self.number, common);
        packet[..HEADER].copy_from_slice(header.as_bytes());
        frame.cut(sent, mtu, &mut packet[HEADER..]);
        wire.transmit(self.peer, packet);
    }

    /// Numbers a new packet, which must then join the flight.
    #[inline(always)]
    fn begin_packet(&mut self, kind: Kind, frame: Parts, limit: usize) -> Outline {
        let kind = kind as u8 | if self.asks(limit) { URGENT } else { 0 };
        self.number += 1;
        self.arrivals.on_piggy_back();
        Outline { kind, label: frame.label.to_wire(), seq: self.flight.next_seq() }
    }

    /// Whether a new packet asks for an answer. Two for each window keep it moving, and one of
    /// them may be lost.
    #[inline(always)]
    fn asks(&mut self, limit: usize) -> bool {
        if self.heard.ack == self.flight.next_seq() {
            self.unasked = 1;
            return false;
        }
        self.unasked += 1;
        let asks = self.unasked >= (limit / 2).max(2);
        if asks {
            std::hint::cold_path();
            self.unasked = 0;
        }
        asks
    }

    #[cold]
    pub(super) fn repeat(&mut self, common: &Common, wire: &mut impl Wire) {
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
    pub(super) fn send_nudge(&mut self, common: &Common, wire: &mut impl Wire) {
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

    fn header(&self, kind: u8, label: u16, seq: Seq, common: &Common) -> Header {
        Outline { kind, label, seq }.header(&self.path, &self.arrivals, self.number, common)
    }
}

/// The part of a header that says what its packet is.
struct Outline {
    kind: u8,
    label: u16,
    seq: Seq,
}

impl Outline {
    /// The header of transmission `number`.
    #[inline(always)]
    fn header(self, path: &Path, arrivals: &Arrivals, number: u64, common: &Common) -> Header {
        Header {
            secret: path.secret.into(),
            sender: common.settings.me.into(),
            seq: self.seq.0.into(),
            ack: arrivals.expected().0.into(),
            number: (number as u16).into(),
            echo: arrivals.echo().into(),
            label: self.label.into(),
            kind: self.kind,
            advertised: common.advertised,
        }
    }
}
