//! The bytes that wait to go out on one lane, and the writing of them.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::{Deref, Range};
use std::sync::{Arc, OnceLock};

use ferrule_base::{Fault, SendBuffer, Token};
use ferrule_proto::tcp::frame::{Frame, INTACT, SPOILED, TRAILER};
use rustix::io::Errno;
use smallvec::SmallVec;

use super::sys::Wire;

/// The most parts in one write.
const PARTS: usize = 64;
/// An empty outbox keeps no more memory than this.
const KEPT_CAPACITY: usize = 128 << 10;
/// Stands in for the rest of a body that cannot be read.
static ZEROS: [u8; 4096] = [0; 4096];

/// What a lane writes of a frame's body.
pub enum Body {
    Whole(SendBuffer),
    /// One piece of a striped frame. The last to finish has the token.
    Piece(Arc<Striped>, Range<usize>),
}

pub struct Striped {
    body: SendBuffer,
    fault: OnceLock<Fault>,
}

impl Body {
    /// Cuts `body` into pieces of these lengths. They share it until the iterator is dropped.
    pub fn stripe(
        body: SendBuffer,
        lens: impl Iterator<Item = usize>,
    ) -> impl Iterator<Item = Self> {
        let striped = Arc::new(Striped { body, fault: OnceLock::new() });
        lens.scan(0, move |end, len| {
            *end += len;
            Some(Self::Piece(striped.clone(), *end - len..*end))
        })
    }

    /// The frame's token and outcome, if this was the last of it.
    #[inline]
    pub fn finish(self, outcome: Result<(), Fault>) -> Option<(Token, Result<(), Fault>)> {
        match self {
            Self::Whole(body) => Some((body.finish()?, outcome)),
            Self::Piece(striped, _) => {
                if let Err(fault) = outcome {
                    striped.fault.get_or_init(|| fault);
                }
                let Striped { body, fault } = Arc::into_inner(striped)?;
                Some((body.finish()?, fault.into_inner().map_or(Ok(()), Err)))
            }
        }
    }
}

impl Deref for Body {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Whole(body) => body,
            Self::Piece(striped, bytes) => &striped.body[bytes.clone()],
        }
    }
}

/// A body that is written from where its owner keeps it.
struct Lent {
    /// How many copied bytes go before it, counted from the start of the stream.
    at: usize,
    body: Body,
    /// How much of the body has been written.
    written: usize,
    outcome: Result<(), Fault>,
}

/// A stream of copied bytes, with lent bodies between them.
#[derive(Default)]
pub struct Outbox {
    copied: Vec<u8>,
    /// The place in the stream of `copied[0]`.
    base: usize,
    /// How much of `copied` has been written.
    written: usize,
    lent: VecDeque<Lent>,
}

impl Outbox {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.copied.is_empty() && self.lent.is_empty()
    }

    /// The copied bytes that are still to be written.
    #[inline]
    pub fn backlog(&self) -> usize {
        self.copied.len() - self.written
    }

    pub fn lent_bodies(&self) -> usize {
        self.lent.len()
    }

    /// Appends a frame and copies of the `parts` that follow it.
    #[inline(always)]
    pub fn copy(&mut self, frame: Frame, parts: &[&[u8]]) {
        frame.encode(&mut self.copied);
        for part in parts {
            self.copied.extend_from_slice(part);
        }
    }

    /// Appends a frame that has a trailer, a copy of `head`, and `body` in place.
    pub fn lend(&mut self, frame: Frame, head: &[u8], body: Body) {
        self.copy(frame, &[head]);
        let at = self.base + self.copied.len();
        self.lent.push_back(Lent { at, body, written: 0, outcome: Ok(()) });
        self.copied.extend_from_slice(&INTACT);
    }

    /// Writes a frame past an empty outbox, and keeps a copy of what the wire did not take. Says
    /// whether it took all.
    pub fn write_through(
        &mut self,
        wire: &impl Wire,
        frame: Frame,
        [head, body, trailer]: [&[u8]; 3],
    ) -> Result<bool, Errno> {
        debug_assert!(self.is_empty());
        self.copy(frame, &[head]);
        let result = wire.push(&[&self.copied, body, trailer].map(IoSlice::new));
        let mut left = result.unwrap_or(0);
        self.written = left.min(self.copied.len());
        left -= self.written;
        for part in [body, trailer] {
            let (taken, rest) = part.split_at(left.min(part.len()));
            self.copied.extend_from_slice(rest);
            left -= taken.len();
        }
        self.forget_written();
        result.map(|_| self.is_empty())
    }

    /// Makes one write, and says whether the wire took all that it was offered.
    #[inline]
    pub fn write(
        &mut self,
        wire: &impl Wire,
        mut finish: impl FnMut(Body, Result<(), Fault>),
    ) -> Result<bool, Errno> {
        let (offered, taken) = if self.lent.is_empty() {
            (self.backlog(), wire.push(&[IoSlice::new(&self.copied[self.written..])])?)
        } else {
            self.write_parts(wire)?
        };
        let mut left = taken;
        while let Some(lent) = self.lent.front_mut() {
            let before = (lent.at - self.base - self.written).min(left);
            let within = (lent.body.len() - lent.written).min(left - before);
            self.written += before;
            lent.written += within;
            left -= before + within;
            if lent.written < lent.body.len() || lent.at > self.base + self.written {
                break;
            }
            self.lent.pop_front().into_iter().for_each(|lent| finish(lent.body, lent.outcome));
        }
        self.written += left;
        if self.written >= self.backlog() {
            self.forget_written();
        }
        Ok(taken == offered)
    }

    fn write_parts(&mut self, wire: &impl Wire) -> Result<(usize, usize), Errno> {
        let mut most = PARTS;
        loop {
            let parts = self.parts(most);
            let offered = parts.iter().map(|part| part.len()).sum();
            let result = wire.push(&parts);
            drop(parts);
            let first = &mut self.lent[0];
            let is_next = first.at == self.base + self.written && first.outcome.is_ok();
            match result {
                // The kernel does not say which part it could not read, so offer one alone.
                Err(Errno::FAULT) if most > 1 => most = 1,
                Err(Errno::FAULT) if is_next => {
                    first.outcome = Err(Fault::BadBuffer);
                    self.copied[first.at - self.base..][..TRAILER].copy_from_slice(&SPOILED);
                }
                _ => return Ok((offered, result?)),
            }
        }
    }

    /// The start of the stream, in at most `most` slices.
    fn parts(&self, most: usize) -> SmallVec<[IoSlice<'_>; PARTS]> {
        let mut from = self.written;
        let mut parts = SmallVec::new();
        let mut add = |bytes| {
            let part = IoSlice::new(bytes);
            parts.extend((!part.is_empty()).then_some(part));
            parts.len() < most
        };
        let all = self.lent.iter().all(|lent| {
            let before = &self.copied[from..lent.at - self.base];
            from += before.len();
            let (rest, len) = (&lent.body[lent.written..], lent.body.len() - lent.written);
            match lent.outcome {
                Ok(()) => add(before) && add(rest),
                Err(_) => add(before) && add(&ZEROS[..len.min(ZEROS.len())]) && len <= ZEROS.len(),
            }
        });
        if all {
            add(&self.copied[from..]);
        }
        parts
    }

    #[inline]
    fn forget_written(&mut self) {
        self.copied.drain(..self.written);
        self.base += std::mem::take(&mut self.written);
        if self.copied.is_empty() && self.copied.capacity() > KEPT_CAPACITY {
            *self = Self::default();
        }
    }

    /// Empties the outbox, and returns the bodies that were not written.
    pub fn abandon(&mut self) -> impl Iterator<Item = Body> + use<> {
        std::mem::take(self).lent.into_iter().map(|lent| lent.body)
    }
}
