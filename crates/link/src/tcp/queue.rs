//! The bytes of one stream, from when they are queued until the peer's kernel has acknowledged them.
//!
//! What is written and not acknowledged is kept to be written again on another connection. The
//! socket's send buffer bounds how much that is.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::io::IoSlice;

use ferrule_base::Fault;
use ferrule_proto::tcp::Wire;
use ferrule_proto::tcp::frame::{Frame, INTACT, MAX_MESSAGE, SPOILED, TRAILER};
use rustix::io::Errno;
use smallvec::SmallVec;

use super::body::Body;

/// The most parts in one write.
const PARTS: usize = 64;
/// A long body is released when all but this much is acknowledged, and that is copied. A kernel
/// delays the acknowledgement of the last segment, which on loopback has 64 KiB.
const TAIL: usize = 96 << 10;
/// Stands in for the rest of a body that cannot be read.
static ZEROS: [u8; 4096] = [0; 4096];

/// A body that is written from where its owner keeps it.
struct Lent {
    /// How many copied bytes go before it, counted from the start of the stream.
    at: usize,
    len: usize,
    /// `None` once its owner has it back.
    body: Option<Body>,
    /// Its last bytes, if they were not acknowledged by then.
    tail: Vec<u8>,
    outcome: Result<(), Fault>,
}

impl Lent {
    fn from(&self, offset: usize) -> &[u8] {
        let held = self.body.as_deref().unwrap_or(&self.tail);
        &held[held.len() - (self.len - offset)..]
    }
}

/// A place in the stream.
#[derive(Clone, Copy, Default)]
struct Cursor {
    offset: u64,
    /// The copied bytes before it, counted from the start of the stream.
    copied: usize,
    /// The entries of `lent` before it, and the bytes of the next.
    bodies: usize,
    within: usize,
}

impl Cursor {
    #[inline(always)]
    fn advance(&mut self, lent: &VecDeque<Lent>, mut count: usize) {
        self.offset += count as u64;
        while let Some(next) = lent.get(self.bodies) {
            let before = (next.at - self.copied).min(count);
            let within = (next.len - self.within).min(count - before);
            self.copied += before;
            self.within += within;
            count -= before + within;
            if self.within < next.len || next.at > self.copied {
                break;
            }
            (self.bodies, self.within) = (self.bodies + 1, 0);
        }
        self.copied += count;
    }
}

/// A stream of copied bytes, with lent bodies between them.
#[derive(Default)]
pub struct SendQueue {
    copied: Vec<u8>,
    /// The copied bytes before `copied[0]`.
    base: usize,
    lent: VecDeque<Lent>,
    /// The bytes of all bodies so far, and the bodies that are not released.
    lent_bytes: u64,
    borrowed: usize,
    acknowledged: Cursor,
    written: Cursor,
    has_written_body: bool,
}

impl SendQueue {
    /// Whether all is written. Every body is followed by a trailer, which is copied.
    #[inline]
    pub fn is_written(&self) -> bool {
        self.backlog() == 0
    }

    /// The copied bytes that are still to be written.
    #[inline]
    pub fn backlog(&self) -> usize {
        self.base + self.copied.len() - self.written.copied
    }

    #[inline]
    pub fn unwritten_bodies(&self) -> usize {
        self.lent.len() - self.written.bodies
    }

    /// The bodies that their owners wait for.
    pub fn borrowed(&self) -> usize {
        self.borrowed
    }

    /// Whether one of those is written, and waits for [`acknowledge`](Self::acknowledge).
    #[inline]
    pub fn has_written_body(&self) -> bool {
        self.has_written_body
    }

    /// The offsets up to which the stream is acknowledged, written and queued.
    #[inline]
    pub fn acknowledged(&self) -> u64 {
        self.acknowledged.offset
    }

    #[inline]
    pub fn written(&self) -> u64 {
        self.written.offset
    }

    pub fn end(&self) -> u64 {
        (self.base + self.copied.len()) as u64 + self.lent_bytes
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
        let (at, len) = (self.base + self.copied.len(), body.len());
        self.lent.push_back(Lent { at, len, body: Some(body), tail: Vec::new(), outcome: Ok(()) });
        self.copied.extend_from_slice(&INTACT);
        self.lent_bytes += len as u64;
        self.borrowed += 1;
    }

    /// Writes a frame past a queue that [`is_written`](Self::is_written), and copies it only then.
    /// Says whether the wire took all.
    pub fn write_through(
        &mut self,
        wire: &impl Wire,
        frame: Frame,
        [head, body, trailer]: [&[u8]; 3],
    ) -> Result<bool, Errno> {
        debug_assert!(self.is_written());
        self.copy(frame, &[head]);
        let start = &self.copied[self.written.copied - self.base..];
        let result = wire.push(&[start, body, trailer].map(IoSlice::new));
        self.copied.extend_from_slice(body);
        self.copied.extend_from_slice(trailer);
        self.written.advance(&self.lent, result?);
        Ok(self.is_written())
    }

    /// Makes one write, and says whether the wire took all that it was offered.
    #[inline]
    pub fn write(&mut self, wire: &impl Wire) -> Result<bool, Errno> {
        let (offered, taken) = if self.unwritten_bodies() == 0 {
            let bytes = &self.copied[self.written.copied - self.base..];
            (bytes.len(), wire.push(&[IoSlice::new(bytes)])?)
        } else {
            self.write_parts(wire)?
        };
        let bodies = self.written.bodies;
        self.written.advance(&self.lent, taken);
        self.has_written_body |= self.written.bodies > bodies;
        Ok(taken == offered)
    }

    fn write_parts(&mut self, wire: &impl Wire) -> Result<(usize, usize), Errno> {
        let mut most = PARTS;
        loop {
            let parts = self.parts(most);
            let offered = parts.iter().map(|part| part.len()).sum();
            let result = wire.push(&parts);
            drop(parts);
            let first = &mut self.lent[self.written.bodies];
            let is_next = first.at == self.written.copied && first.outcome.is_ok();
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

    /// The start of what is to be written, in at most `most` slices.
    fn parts(&self, most: usize) -> SmallVec<[IoSlice<'_>; PARTS]> {
        let (mut from, mut within) = (self.written.copied - self.base, self.written.within);
        let mut parts = SmallVec::new();
        let mut add = |bytes| {
            let part = IoSlice::new(bytes);
            parts.extend((!part.is_empty()).then_some(part));
            parts.len() < most
        };
        let all = self.lent.range(self.written.bodies..).all(|lent| {
            let before = &self.copied[from..lent.at - self.base];
            from += before.len();
            let offset = std::mem::take(&mut within);
            let len = lent.len - offset;
            match lent.outcome {
                Ok(()) => add(before) && add(lent.from(offset)),
                Err(_) => add(before) && add(&ZEROS[..len.min(ZEROS.len())]) && len <= ZEROS.len(),
            }
        });
        if all {
            add(&self.copied[from..]);
        }
        parts
    }

    /// Forgets what is written, but for the last `outstanding` bytes, and releases bodies.
    ///
    /// A body as short as a message is copied rather than waited for: its receiver may be computing
    /// with a full window.
    pub fn acknowledge(
        &mut self,
        outstanding: usize,
        mut release: impl FnMut(Body, Result<(), Fault>),
    ) {
        let kept = (self.written.offset - self.acknowledged.offset) as usize;
        self.acknowledged.advance(&self.lent, kept.saturating_sub(outstanding));
        let Cursor { bodies: over, within, copied, .. } = self.acknowledged;
        self.has_written_body = false;
        for (index, lent) in self.lent.range_mut(..self.written.bodies).enumerate() {
            let left = match index.cmp(&over) {
                _ if lent.outcome.is_err() => 0,
                std::cmp::Ordering::Less => 0,
                std::cmp::Ordering::Equal => lent.len - within,
                std::cmp::Ordering::Greater => lent.len,
            };
            let is_ripe = |body: &mut Body| {
                left <= if matches!(body, Body::Whole(_)) && body.len() <= MAX_MESSAGE {
                    MAX_MESSAGE
                } else {
                    TAIL
                }
            };
            if let Some(body) = lent.body.take_if(is_ripe) {
                lent.tail = body[lent.len - left..].to_vec();
                self.borrowed -= 1;
                release(body, lent.outcome);
            }
            self.has_written_body |= lent.body.is_some();
        }
        self.lent.drain(..over);
        (self.acknowledged.bodies, self.written.bodies) = (0, self.written.bodies - over);
        if 2 * (copied - self.base) >= self.copied.len() {
            self.copied.drain(..copied - self.base);
            self.base = copied;
        }
    }

    /// Frees the memory of an empty queue.
    pub fn shrink(&mut self) {
        if self.copied.is_empty() {
            (self.copied, self.lent) = Default::default();
        }
    }

    /// Has the next write start at the first byte that is not acknowledged.
    pub fn rewind(&mut self) {
        (self.written, self.has_written_body) = (self.acknowledged, false);
    }

    /// Empties the queue, and returns the bodies that were not released.
    pub fn abandon(&mut self) -> impl Iterator<Item = Body> + use<> {
        let offset = self.acknowledged.offset;
        let here = Cursor { offset, ..Cursor::default() };
        let empty =
            Self { lent_bytes: offset, acknowledged: here, written: here, ..Self::default() };
        std::mem::replace(self, empty).lent.into_iter().filter_map(|lent| lent.body)
    }
}
