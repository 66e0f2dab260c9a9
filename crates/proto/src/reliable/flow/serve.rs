//! What a flow makes of its peer's answers, and of their absence.

use super::{Flow, Heard};
use crate::reliable::common::Common;
use crate::reliable::packet::{Header, Kind, Seq};
use crate::reliable::retransmit::MOST_REORDERING;
use crate::reliable::timers::{self, LINGER, MAX_TIMEOUT};
use crate::reliable::{MIN_MTU, Micros, Wire};

/// After a long silence, one timeout in so many sends a nudge in place of a long packet.
const NUDGE_EVERY: u64 = 4;
/// The nudges that are answered in a row before the long packet counts as blocked. A peer that
/// computes in spells behind a lossy link can answer a few by chance.
const NUDGES: u8 = 10;

/// What a flow needs after it has been served.
pub enum Need {
    /// Room on the wire.
    Room,
    Timer(Micros),
    /// Nothing: it has been idle for long.
    Rest,
}

impl Flow {
    /// Notes what a packet says about those sent from here, in place of what the last one said.
    #[inline(always)]
    pub fn hear(&mut self, header: &Header) {
        let (ack, echo) = (Seq(header.ack.get()), header.echo.get());
        self.heard = Heard { ack, echo, advertised: header.advertised, is_new: true };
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
        self.window.on_advertised(self.heard.advertised);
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
        if self.flight.has_repeated_needlessly(echo) {
            common.reordering = (2 * common.reordering).min(MOST_REORDERING);
        }
        let Some(arrived) = arrived else { return };
        if let Some(lost) = self.flight.review(arrived, echo, self.after_pause, common.reordering) {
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
