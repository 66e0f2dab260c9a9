//! Turns the bytes of one stream back into frames.
//!
//! A message is handed out where it lies in a buffer. The sink may poll again while it holds one,
//! so bytes that were handed out are never touched again: a buffer that is still on loan is not
//! refilled but replaced.

use std::cell::UnsafeCell;
use std::rc::Rc;
use std::slice;

use ferrule_base::{Fault, Head, Label, ReceiveBuffer, Token};
use ferrule_proto::tcp::frame::{Frame, INTACT, MAX_MESSAGE, Malformed, TRAILER};
use rustc_hash::FxHashMap;
use rustix::io::Errno;

const BUFFER: usize = 2 * MAX_MESSAGE;
/// The size of a first read. It bounds how much of a large body is copied twice.
const FIRST_READ: usize = 17 << 10;
/// What is read past the end of a large body, as the next is likely to be large too.
const READ_AHEAD: usize = 512;
const SPARE_BUFFERS: usize = 4;

/// `BUFFER` bytes, aligned to 8.
#[derive(Clone)]
struct Buffer(Rc<[UnsafeCell<u64>]>);

impl Buffer {
    /// # Safety
    /// Nothing else uses the bytes from `start` to `end` while the slice lives.
    #[inline(always)]
    #[expect(clippy::mut_from_ref)]
    unsafe fn part(&self, start: usize, end: usize) -> &mut [u8] {
        assert!(start <= end && end <= BUFFER);
        let first = UnsafeCell::raw_get(self.0.as_ptr()).cast::<u8>();
        // SAFETY: the range lies within the cells, and the caller has it to itself.
        unsafe { slice::from_raw_parts_mut(first.add(start), end - start) }
    }

    /// All of the buffer, unless a message in it is on loan.
    #[inline(always)]
    fn whole(&mut self) -> Option<&mut [u8]> {
        // SAFETY: this is the only handle, and it is borrowed for as long as the slice lives.
        (Rc::strong_count(&self.0) == 1).then(|| unsafe { self.part(0, BUFFER) })
    }
}

/// Buffers that no stream is using. A stream holds one only while it has part of a frame.
#[derive(Default)]
pub struct Pool(Vec<Buffer>);

// SAFETY: the handles of a buffer are in the pool, in readers and in loans. All of those are
// used by `poll` alone, which runs on one thread at a time and outlasts its loans.
unsafe impl Send for Pool {}
// SAFETY: as for `Pool`.
unsafe impl Send for Reader {}

impl Pool {
    #[inline]
    fn take(&mut self) -> Buffer {
        // SAFETY: zero is a valid integer.
        let fresh = || Buffer(unsafe { Rc::new_zeroed_slice(BUFFER / 8).assume_init() });
        self.0.pop().unwrap_or_else(fresh)
    }
}

/// A message, which keeps its buffer alive.
pub struct Loan {
    buffer: Buffer,
    start: usize,
    end: usize,
}

impl Loan {
    #[inline(always)]
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the reader has moved past these bytes, and lends them once.
        unsafe { self.buffer.part(self.start, self.end) }
    }
}

pub enum Event {
    Message(Label, Loan),
    /// A bulk frame with a body of this length. [`Reader::receive_into`] is the next call.
    Place(Label, Head, usize),
    Done(Token, Result<(), Fault>),
    /// Nothing more until [`Reader::fill`].
    Starved,
    /// Nothing more until another stream has delivered.
    Waiting,
    /// The stream carries nothing more.
    Retired,
    /// Nor does the peer, on any stream, after what it has already sent.
    Closed,
}

/// What the streams from one peer share.
#[derive(Default)]
pub struct Order {
    /// The ordered frames so far.
    count: u64,
    stripes: FxHashMap<u64, Stripe>,
}

struct Stripe {
    buffer: ReceiveBuffer,
    len: usize,
    /// Bytes that no fragment has begun to bring, and those that have not arrived.
    unclaimed: usize,
    missing: usize,
    outcome: Result<(), Fault>,
}

impl Order {
    fn stripe(&mut self, number: u64) -> &mut Stripe {
        self.stripes.get_mut(&number).expect("a fragment of it is missing")
    }

    /// Has what is still to come discarded.
    pub fn discard(&mut self) {
        self.stripes.values_mut().for_each(|stripe| stripe.buffer.truncate(0));
    }

    /// The receive buffers that will now never be filled.
    pub fn abandon(self) -> impl Iterator<Item = Token> {
        self.stripes.into_values().filter_map(|stripe| stripe.buffer.finish())
    }
}

enum Whole {
    Bulk(ReceiveBuffer),
    Fragment { number: u64, len: usize },
}

/// A body that is arriving: `left` bytes, which go to `at` in a receive buffer, and the trailer.
struct Body {
    at: usize,
    left: usize,
    outcome: Result<(), Fault>,
    whole: Whole,
}

impl Body {
    /// Where the next bytes go. Those that it cannot take are discarded.
    fn room<'a>(&'a mut self, order: &'a mut Order) -> &'a mut [u8] {
        let buffer = match &mut self.whole {
            _ if self.outcome.is_err() => return &mut [],
            Whole::Bulk(buffer) => buffer,
            Whole::Fragment { number, .. } => &mut order.stripe(*number).buffer,
        };
        buffer.room(self.at, self.left)
    }

    fn advance(&mut self, count: usize) {
        (self.at, self.left) = (self.at + count, self.left - count);
    }
}

#[derive(Default)]
enum State {
    #[default]
    BetweenFrames,
    Placing {
        len: usize,
        striped: bool,
    },
    Body(Body),
}

#[derive(Default)]
pub struct Reader {
    buffer: Option<Buffer>,
    /// The bytes of `buffer` that have been read and not yet used.
    start: usize,
    end: usize,
    state: State,
}

impl Reader {
    #[inline(always)]
    fn unused(&self) -> &[u8] {
        // SAFETY: loans lie before `start`, and writing takes `&mut self`.
        self.buffer.as_ref().map_or(&[], |buffer| unsafe { buffer.part(self.start, self.end) })
    }

    /// The next thing that the bytes read so far amount to.
    #[inline(always)]
    pub fn next(&mut self, order: &mut Order) -> Result<Event, Malformed> {
        loop {
            let event = match self.state {
                State::BetweenFrames => self.next_frame(order)?,
                _ => self.next_of_body(order),
            };
            if let Some(event) = event {
                return Ok(event);
            }
        }
    }

    #[inline(always)]
    fn next_frame(&mut self, order: &mut Order) -> Result<Option<Event>, Malformed> {
        let unused = self.unused();
        let Some((frame, used)) = Frame::decode(unused)? else { return Ok(Some(Event::Starved)) };
        let event = match frame {
            Frame::Message { label, len, trailer } => {
                let whole = used + len + if trailer { TRAILER } else { 0 };
                let Some(bytes) = unused.get(..whole) else { return Ok(Some(Event::Starved)) };
                // The sender of a spoiled message has been told, and nobody here expects it.
                let is_intact = !trailer || bytes.ends_with(&INTACT);
                let event = is_intact.then(|| Event::Message(label, self.lend(used, len)));
                self.start += whole;
                order.count += 1;
                return Ok(event);
            }
            Frame::Bulk { label, head, len } | Frame::Striped { label, head, len } => {
                let (len, striped) = (len as usize, matches!(frame, Frame::Striped { .. }));
                if len > isize::MAX as usize || (striped && len == 0) {
                    return Err(Malformed);
                }
                let event = Event::Place(label, Head::new(head), len);
                self.state = State::Placing { len, striped };
                Some(event)
            }
            Frame::Fragment { number, .. } if number >= order.count => {
                return Ok(Some(Event::Waiting));
            }
            Frame::Fragment { number, offset, len } => {
                let (offset, len) = (offset as usize, len as usize);
                let stripe = order.stripes.get_mut(&number).ok_or(Malformed)?;
                if len == 0 || len > stripe.unclaimed || offset > stripe.len - len {
                    return Err(Malformed);
                }
                stripe.unclaimed -= len;
                self.expect_body(offset, len, Whole::Fragment { number, len });
                None
            }
            Frame::After { count } if count > order.count => return Ok(Some(Event::Waiting)),
            Frame::After { .. } => None,
            Frame::Retire => Some(Event::Retired),
            Frame::Close => Some(Event::Closed),
        };
        self.start += used;
        Ok(event)
    }

    /// Lends the `len` bytes after a header, first moving them over it if they are not aligned.
    #[inline(always)]
    fn lend(&mut self, header: usize, len: usize) -> Loan {
        let buffer = self.buffer.clone().expect("a frame was found in it");
        let found = self.start + header;
        let start = found & !7;
        if start != found {
            // SAFETY: the header has 8 bytes, so all of these are this frame's, and not yet lent.
            unsafe { buffer.part(start, found + len) }.copy_within(found - start.., 0);
        }
        Loan { buffer, start, end: start + len }
    }

    /// Says where the body of the frame in the last [`Event::Place`] goes.
    pub fn receive_into(&mut self, order: &mut Order, buffer: ReceiveBuffer) {
        let State::Placing { len, striped } = std::mem::take(&mut self.state) else {
            unreachable!("nothing is being placed")
        };
        if striped {
            let stripe = Stripe { buffer, len, unclaimed: len, missing: len, outcome: Ok(()) };
            order.stripes.insert(order.count, stripe);
            order.count += 1;
        } else {
            self.expect_body(0, len, Whole::Bulk(buffer));
        }
    }

    fn expect_body(&mut self, at: usize, len: usize, whole: Whole) {
        self.state = State::Body(Body { at, left: len, outcome: Ok(()), whole });
    }

    fn next_of_body(&mut self, order: &mut Order) -> Option<Event> {
        let State::Body(mut body) = std::mem::take(&mut self.state) else {
            unreachable!("a bulk frame was not placed")
        };
        let (bytes, after) = self.unused().split_at(body.left.min(self.end - self.start));
        let room = body.room(order);
        let kept = bytes.len().min(room.len());
        room[..kept].copy_from_slice(&bytes[..kept]);
        let (count, is_intact) = (bytes.len(), after.get(..TRAILER).map(|end| end == INTACT));
        self.start += count;
        let Some(is_intact) = is_intact else {
            body.advance(count);
            self.state = State::Body(body);
            return Some(Event::Starved);
        };
        self.start += TRAILER;
        let outcome = if is_intact { body.outcome } else { Err(Fault::BadBuffer) };
        match body.whole {
            Whole::Bulk(buffer) => {
                order.count += 1;
                Some(Event::Done(buffer.finish()?, outcome))
            }
            Whole::Fragment { number, len } => {
                let stripe = order.stripe(number);
                stripe.missing -= len;
                stripe.outcome = stripe.outcome.and(outcome);
                if stripe.missing > 0 {
                    return None;
                }
                let stripe = order.stripes.remove(&number)?;
                Some(Event::Done(stripe.buffer.finish()?, stripe.outcome))
            }
        }
    }

    /// Makes one read, after [`Event::Starved`], and says whether more bytes may be there.
    /// `again` says that the last one did. The end of the stream is [`Errno::PIPE`].
    #[inline]
    pub fn fill(
        &mut self,
        pull: impl FnOnce(&mut [u8], &mut [u8]) -> Result<usize, Errno>,
        order: &mut Order,
        pool: &mut Pool,
        again: bool,
    ) -> Result<bool, Errno> {
        let kept = self.end - self.start;
        if self.buffer.as_mut().is_none_or(|buffer| buffer.whole().is_none()) {
            let mut fresh = pool.take();
            fresh.whole().expect("pooled buffers are free")[..kept].copy_from_slice(self.unused());
            (self.buffer, self.start, self.end) = (Some(fresh), 0, kept);
        }
        let bytes = self.buffer.as_mut().and_then(Buffer::whole).expect("it was just made free");
        if self.start > 0 {
            bytes.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, kept);
        }
        let mut body = if let State::Body(body) = &mut self.state { Some(body) } else { None };
        let direct = body.as_mut().map(|body| body.room(order)).unwrap_or_default();
        let room = direct.len();
        let limit = match room {
            1.. => READ_AHEAD,
            0 if again || kept > 0 => BUFFER,
            0 => FIRST_READ,
        };
        let count = match (pull(direct, &mut bytes[kept..limit]), body) {
            (Ok(0), _) => return Err(Errno::PIPE),
            (Ok(count), Some(body)) => {
                body.advance(count.min(room));
                count
            }
            (Err(Errno::FAULT), Some(body)) => {
                body.outcome = Err(Fault::BadBuffer);
                return Ok(true);
            }
            (result, _) => result?,
        };
        self.end += count.saturating_sub(room);
        Ok(self.end == limit)
    }

    /// Gives the buffer back if nothing in it is needed.
    #[inline]
    pub fn rest(&mut self, pool: &mut Pool) {
        if self.start == self.end
            && let Some(mut buffer) = self.buffer.take()
            && buffer.whole().is_some()
            && pool.0.len() < SPARE_BUFFERS
        {
            pool.0.push(buffer);
        }
    }

    /// Has the rest of the body that is arriving discarded.
    pub fn discard(&mut self) {
        if let State::Body(Body { whole: Whole::Bulk(buffer), .. }) = &mut self.state {
            buffer.truncate(0);
        }
    }

    /// The receive buffer that will now never be filled.
    pub fn abandon(self) -> Option<Token> {
        match self.state {
            State::Body(Body { whole: Whole::Bulk(buffer), .. }) => buffer.finish(),
            _ => None,
        }
    }
}
