//! What one rank sends to one target of one window, and waits for.
//!
//! A stream counts the bytes that it has sent and asked for. Each batch carries that *mark*, and a
//! reply repeats it, which says that the batch and all before it have been applied. That completes
//! operations, and also bounds what is on its way.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::mem;

use ferrule_base::{Fault, Token};
use ferrule_link::Link;
use zerocopy::IntoBytes;

use super::outbox::{Address, Loan, Outbox};
use super::policy::{BEFORE_GRANT, IN_FLIGHT, LOANS, Sizes};
use super::wire::{self, Header, LONGEST_HEAD, Part, Record, flag, form};
use super::{Error, Memory, Mode, Operation, Result};
use crate::datatype::Layout;

/// The target's lock, where that is taken by messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    None,
    /// It rides with the next batch.
    Unsent(Mode),
    Asked,
    Held,
}

/// How far a stream must have come.
#[derive(Clone, Copy, Default)]
pub struct Goal {
    answered: u64,
    returned: u64,
}

/// What ends a batch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Close {
    /// The origin's buffers are free again.
    Local,
    /// All has been applied.
    Remote,
    Unlock,
    /// `MPI_Win_complete`, which waits for the target only if it `confirms`.
    Complete {
        confirms: bool,
    },
}

/// A part of a result that a reply will bring.
struct Fetch {
    result: Memory,
    position: usize,
    len: usize,
}

/// What the link has of a stream's memory, numbered in order.
struct Loans {
    window: usize,
    rank: usize,
    /// All below this number are back.
    returned: u64,
    /// Whether each later one is.
    later: VecDeque<bool>,
}

impl Loans {
    fn made(&self) -> u64 {
        self.returned + self.later.len() as u64
    }

    fn add(&mut self) -> Loan {
        let number = self.made();
        self.later.push_back(false);
        Loan { window: self.window, rank: self.rank, number }
    }
}

pub struct Stream {
    pub to: Address,
    pub sizes: Sizes,
    pub claim: Claim,
    /// Whether the windows will look for a batch here when the program waits.
    pub is_listed: bool,
    batch: Vec<u8>,
    /// The bytes that the batch asks for.
    reply_len: usize,
    /// The marks of the last batch, of the last that gets a reply, of the last that fetches, and of
    /// the last reply.
    sent: u64,
    asked: u64,
    fetching: u64,
    answered: u64,
    fetches: VecDeque<Fetch>,
    /// The layout that the target has.
    layout: Option<Layout>,
    loans: Loans,
    requests: VecDeque<(Goal, usize)>,
    failure: Option<Error>,
}

impl Stream {
    #[cold]
    pub fn new(window: usize, to: Address, max_message: usize) -> Self {
        Self {
            to,
            sizes: Sizes::new(to.near, max_message - LONGEST_HEAD),
            claim: Claim::None,
            is_listed: false,
            batch: Vec::new(),
            reply_len: 0,
            sent: 0,
            asked: 0,
            fetching: 0,
            answered: 0,
            fetches: VecDeque::new(),
            layout: None,
            loans: Loans { window, rank: to.rank as usize, returned: 0, later: VecDeque::new() },
            requests: VecDeque::new(),
            failure: None,
        }
    }

    /// Whether a lock is needed and not yet known to be held.
    #[inline]
    pub fn awaits_lock(&self) -> bool {
        matches!(self.claim, Claim::Unsent(_) | Claim::Asked)
    }

    #[inline]
    fn limit(&self) -> u64 {
        if self.awaits_lock() { BEFORE_GRANT } else { IN_FLIGHT }
    }

    /// Whether more may be added. If not, a reply or a token is on its way.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.sent - self.answered < self.limit() && self.loans.later.len() < LOANS
    }

    /// The header of the next batch, which has `len` more bytes.
    #[inline]
    fn next_header(&mut self, len: usize, mut flags: u8) -> Header {
        let reply_len = mem::take(&mut self.reply_len);
        self.sent += (size_of::<Header>() + len + reply_len) as u64;
        if reply_len > 0 {
            self.fetching = self.sent;
        }
        let mut lock = 0;
        if let Claim::Unsent(mode) = self.claim {
            (lock, self.claim) = (mode as u8, Claim::Asked);
        }
        if reply_len > 0 || lock != 0 || self.sent - self.asked >= self.limit() / 2 {
            flags |= flag::ANSWER;
        }
        if flags & flag::ANSWER != 0 {
            self.asked = self.sent;
        }
        Header { mark: (self.sent as u32).into(), lock, ..self.to.header(flags) }
    }

    fn send<L: Link>(&mut self, outbox: &mut Outbox<L>, flags: u8) {
        let (header, batch) =
            (self.next_header(self.batch.len(), flags), mem::take(&mut self.batch));
        outbox.send(self.to.peer, wire::BATCH, header, batch, || Some(self.loans.add()));
    }

    /// Sends what has been held back.
    #[inline]
    pub fn push<L: Link>(&mut self, outbox: &mut Outbox<L>) {
        if !self.batch.is_empty() || matches!(self.claim, Claim::Unsent(_)) {
            self.send(outbox, 0);
        }
    }

    /// Makes room in the batch for a record of `len` bytes that asks for `reply_len`.
    #[inline]
    fn reserve<L: Link>(&mut self, outbox: &mut Outbox<L>, len: usize, reply_len: usize) {
        let longest = self.sizes.fragment + LONGEST_HEAD - size_of::<Header>();
        if self.batch.len() + len > longest || self.reply_len + reply_len > longest {
            self.send(outbox, 0);
        }
        if self.batch.capacity() == 0 {
            self.batch = outbox.buffer();
        }
    }

    #[inline(never)]
    fn describe<L: Link>(&mut self, outbox: &mut Outbox<L>, layout: &Layout) {
        let mut bytes = Vec::new();
        layout.write(&mut bytes);
        for part in bytes.chunks(self.sizes.fragment) {
            self.reserve(outbox, size_of::<Record>() + part.len(), 0);
            self.batch.extend_from_slice(Record::layout(bytes.len(), part.len()).as_bytes());
            self.batch.extend_from_slice(part);
        }
        self.layout = Some(layout.clone());
    }

    /// Adds the fragment at `position` of an operation of `size` bytes, and returns its length.
    #[inline]
    pub fn add<L: Link>(
        &mut self,
        outbox: &mut Outbox<L>,
        operation: &Operation,
        address: usize,
        (position, size): (usize, usize),
    ) -> usize {
        let Operation { action, ref operand, ref result, shape, .. } = *operation;
        let len = self.sizes.fragment.min(size - position);
        let (form, count) = match shape.spread {
            Some((layout, count)) => {
                if !self.layout.as_ref().is_some_and(|known| known.is(layout)) {
                    self.describe(outbox, layout);
                }
                (form::SPREAD, count)
            }
            None => (if len == size { form::WHOLE } else { form::PART }, size),
        };
        let address = address.wrapping_add_signed(shape.offset);
        let record = Record::new(action, result.is_some(), form, address, len);
        let part = Part { count: (count as u64).into(), position: (position as u64).into() };
        let part = if form == form::WHOLE { &[] } else { part.as_bytes() };
        let (at, operand_len) = (action.operand_len(position), action.operand_len(len));
        let (len_here, reply_len) = (
            size_of::<Record>() + part.len() + operand_len,
            result.as_ref().map_or(0, |_| 1 + len),
        );

        let in_place = operand.span(at, operand_len).filter(|it| it.len() >= self.sizes.in_place);
        match in_place {
            Some(_) if self.batch.is_empty() => {}
            Some(_) => self.send(outbox, 0),
            None => self.reserve(outbox, len_here, reply_len),
        }
        if let Some(result) = result {
            self.reply_len += reply_len;
            self.fetches.push_back(Fetch { result: result.clone(), position, len });
        }
        if let Some(operand) = in_place {
            let mut head = smallvec::SmallVec::<[u8; LONGEST_HEAD]>::new();
            let header = self.next_header(len_here, 0);
            [header.as_bytes(), record.as_bytes(), part]
                .into_iter()
                .for_each(|it| head.extend_from_slice(it));
            outbox.send_in_place(self.to.peer, wire::BATCH, &head, operand, || self.loans.add());
        } else {
            self.batch.extend_from_slice(record.as_bytes());
            self.batch.extend_from_slice(part);
            operand.append(at, operand_len, &mut self.batch);
        }
        len
    }

    /// The token for a transfer.
    pub fn lend<L: Link>(&mut self, outbox: &mut Outbox<L>) -> Token {
        outbox.lend(self.loans.add())
    }

    /// What is reached when the link has finished all that it has now.
    #[inline]
    pub fn lent(&self) -> Goal {
        Goal { answered: 0, returned: self.loans.made() }
    }

    /// Sends what `close` needs. Before an unlock or a complete, all transfers must be over.
    #[inline]
    pub fn close<L: Link>(&mut self, outbox: &mut Outbox<L>, close: Close) -> Goal {
        let is_held_back = !self.batch.is_empty() || matches!(self.claim, Claim::Unsent(_));
        let flags = match close {
            Close::Local => (self.reply_len > 0).then_some(0),
            Close::Unlock if self.claim != Claim::None => Some(flag::UNLOCK | flag::ANSWER),
            Close::Remote | Close::Unlock => {
                (is_held_back || self.asked < self.sent).then_some(flag::ANSWER)
            }
            Close::Complete { confirms: true } => Some(flag::COMPLETE | flag::ANSWER),
            Close::Complete { confirms: false } => Some(flag::COMPLETE),
        };
        if let Some(flags) = flags {
            self.send(outbox, flags);
        }
        if close == Close::Unlock {
            self.claim = Claim::None;
        }
        let is_local = matches!(close, Close::Local | Close::Complete { confirms: false });
        Goal { answered: if is_local { self.fetching } else { self.sent }, ..self.lent() }
    }

    #[inline]
    pub fn has_reached(&self, goal: Goal) -> bool {
        self.answered >= goal.answered && self.loans.returned >= goal.returned
    }

    /// What went wrong since the last call.
    #[inline]
    pub fn take_outcome(&mut self) -> Result {
        self.failure.take().map_or(Ok(()), Err)
    }

    /// Has `request` finish when `goal` is reached. Goals only grow.
    pub fn watch(&mut self, goal: Goal, request: usize) {
        self.requests.push_back((goal, request));
    }

    #[inline]
    pub fn next_finished(&mut self) -> Option<(usize, Result)> {
        let &(_, request) = self.requests.front().filter(|it| self.has_reached(it.0))?;
        self.requests.pop_front();
        Some((request, self.failure.map_or(Ok(()), Err)))
    }

    #[inline]
    pub fn reply(&mut self, header: Header, mut body: &[u8]) {
        while let Some((&status, rest)) = body.split_first()
            && let Some(Fetch { mut result, position, len }) = self.fetches.pop_front()
        {
            body = rest;
            if status == wire::FETCHED
                && let Some(data) = body.split_off(..len)
            {
                result.write(position, data);
            }
        }
        let behind = u64::from((self.sent as u32).wrapping_sub(header.mark.get()));
        self.answered = self.answered.max(self.sent.saturating_sub(behind));
        if header.flags & flag::GRANTED != 0 && self.claim == Claim::Asked {
            self.claim = Claim::Held;
        }
        if header.flags & flag::REFUSED != 0 {
            self.failure = Some(Error::Range);
        }
    }

    pub fn returned(&mut self, number: u64, outcome: std::result::Result<(), Fault>) {
        let Loans { returned, later, .. } = &mut self.loans;
        later[(number - *returned) as usize] = true;
        while later.pop_front_if(|back| *back).is_some() {
            *returned += 1;
        }
        match outcome {
            Ok(()) => {}
            Err(Fault::PeerLost) => self.failure = Some(Error::PeerLost),
            Err(_) => self.failure = Some(Error::Range),
        }
    }

    /// What it waits for, if anything.
    pub fn dump(&self) -> Option<String> {
        let (unanswered, lent) =
            (self.asked - self.answered.min(self.asked), self.loans.later.len());
        (unanswered > 0 || lent > 0).then(|| {
            let (rank, claim) = (self.to.rank, self.claim);
            format!(
                "to rank {rank}: lock {claim:?}, {unanswered} bytes unanswered, {lent} in the link"
            )
        })
    }
}
