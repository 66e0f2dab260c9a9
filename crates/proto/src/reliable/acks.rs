//! Which of a peer's packets have arrived, and when to tell it so.

use std::collections::VecDeque;

use super::frames::Aligned;
use super::packet::{Header, Kind, Seq, URGENT};
use super::timers::ACK_DELAY;
use super::{MAX_WINDOW, Micros};

/// A packet that waits for its turn.
#[derive(Debug)]
pub struct Held {
    pub kind: Kind,
    pub label: u16,
    pub payload: Aligned,
}

/// What became of a data packet.
pub enum Verdict {
    /// It is the next one, and the caller deals with it.
    Next,
    Held,
    Duplicate,
}

/// The acknowledgement that the peer is owed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Debt {
    None,
    /// A packet came since the last tick. Data going the other way can carry the answer.
    New,
    Due(Micros),
    /// The peer is waiting, or something went missing: it needs the full picture at once.
    Urgent,
}

#[derive(Debug)]
pub struct Arrivals {
    /// The first packet that has not arrived.
    expected: Seq,
    /// The number of the transmission that arrived last.
    echo: u16,
    /// Bit `i` says that packet `expected + i` is held.
    ahead: u128,
    /// The `ready` packets before `expected`, and then those from `expected` on.
    held: VecDeque<Option<Held>>,
    ready: usize,
    debt: Debt,
}

impl Arrivals {
    pub fn new(expected: Seq, echo: u16) -> Self {
        Self { expected, echo, ahead: 0, held: VecDeque::new(), ready: 0, debt: Debt::None }
    }

    #[inline(always)]
    pub fn expected(&self) -> Seq {
        self.expected
    }

    #[inline(always)]
    pub fn echo(&self) -> u16 {
        self.echo
    }

    pub fn ahead(&self) -> u128 {
        self.ahead
    }

    #[inline(always)]
    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// Whether a data packet is the next one, with none held.
    #[inline(always)]
    pub fn is_next(&self, header: &Header) -> bool {
        Seq(header.seq.get()) == self.expected && !self.is_holding()
    }

    /// Takes a packet that [is next](Self::is_next).
    #[inline(always)]
    pub fn advance(&mut self, header: &Header, urgent: bool) {
        self.echo = header.number.get();
        self.expected = self.expected.plus(1);
        if !matches!(self.debt, Debt::Urgent) {
            self.debt = if urgent { Debt::Urgent } else { Debt::New };
        }
    }

    #[inline(always)]
    pub fn admit(&mut self, header: &Header, kind: Kind, payload: &[u8]) -> Verdict {
        if self.is_next(header) {
            self.advance(header, header.kind & URGENT != 0);
            return Verdict::Next;
        }
        self.echo = header.number.get();
        self.hold(Seq(header.seq.get()).since(self.expected), kind, header.label.get(), payload)
    }

    #[cold]
    fn hold(&mut self, distance: usize, kind: Kind, label: u16, payload: &[u8]) -> Verdict {
        self.debt = Debt::Urgent;
        if distance >= MAX_WINDOW || self.ahead >> distance & 1 == 1 {
            return Verdict::Duplicate;
        }
        let index = self.ready + distance;
        if index >= self.held.len() {
            self.held.resize_with(index + 1, || None);
        }
        self.held[index] = Some(Held { kind, label, payload: Aligned::copy(payload) });
        self.ahead |= 1 << distance;
        let run = self.ahead.trailing_ones();
        self.ahead = self.ahead.unbounded_shr(run);
        self.expected = self.expected.plus(run as usize);
        self.ready += run as usize;
        Verdict::Held
    }

    /// The next held packet whose turn has come.
    pub fn release(&mut self) -> Option<Held> {
        self.ready = self.ready.checked_sub(1)?;
        self.held.pop_front().flatten()
    }

    /// A data packet left, with `expected` and `echo` in its header.
    #[inline(always)]
    pub fn on_piggy_back(&mut self) {
        if !matches!(self.debt, Debt::Urgent) {
            self.debt = Debt::None;
        }
    }

    pub fn on_ack_sent(&mut self) {
        self.debt = Debt::None;
    }

    /// When an acknowledgement must go by itself. Each new packet puts it off.
    #[inline(always)]
    pub fn ack_time(&mut self, now: Micros) -> Option<Micros> {
        if self.debt == Debt::New {
            self.debt = Debt::Due(now + ACK_DELAY);
        }
        match self.debt {
            Debt::None => None,
            Debt::Due(at) => Some(at),
            Debt::New | Debt::Urgent => Some(now),
        }
    }
}
