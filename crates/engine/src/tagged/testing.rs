//! A front end for tests: requests that own their buffers.

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use ferrule_base::Span;

use super::{Data, Failure, Request, Slot, Status, Walk};

/// How an operation ended.
#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Sent(Result<(), Failure>),
    /// The message, and what was stored of it.
    Received(Status, Vec<u8>, Option<Failure>),
    Cancelled,
}

/// The program's handle of a send or a receive.
pub struct Operation(Arc<OnceLock<Outcome>>);

/// It is freed when it is finished, so that a sanitizer sees any later use.
#[repr(C)]
struct Body {
    slot: MaybeUninit<Slot<Cursor>>,
    buffer: Vec<u8>,
    outcome: Arc<OnceLock<Outcome>>,
}

pub struct Started(NonNull<Body>);

// SAFETY: the body has one owner, whichever thread that is.
unsafe impl Send for Started {}

/// Walks contiguous bytes as if they had gaps.
pub struct Cursor(Span);

impl Operation {
    pub fn start(mut buffer: Vec<u8>, gaps: bool) -> (Self, Started, Data<Cursor>) {
        // SAFETY: the body keeps the vector, unchanged, until the request is finished.
        let span = unsafe { Span::new(buffer.as_mut_ptr(), buffer.len()) };
        let outcome = Arc::<OnceLock<Outcome>>::default();
        let body = Box::new(Body { slot: MaybeUninit::uninit(), buffer, outcome: outcome.clone() });
        let data = if gaps { Data::Gaps(Cursor(span)) } else { Data::Contiguous(span) };
        (Self(outcome), Started(Box::leak(body).into()), data)
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        self.0.get()
    }
}

impl Started {
    fn finish(self, outcome: impl FnOnce(&[u8]) -> Outcome) {
        let finished = self.body().outcome.set(outcome(&self.body().buffer));
        finished.expect("a request is finished once");
    }

    fn body(&self) -> &Body {
        // SAFETY: the request owns its body.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        // SAFETY: `Operation::start` made the box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

// SAFETY: the slot is the first field of a box that only this request has.
unsafe impl Request for Started {
    type Walk = Cursor;

    fn slot(&self) -> NonNull<Slot<Cursor>> {
        self.0.cast()
    }

    unsafe fn from_slot(slot: NonNull<Slot<Cursor>>) -> Self {
        Self(slot.cast())
    }

    fn finish_send(self, outcome: Result<(), Failure>) {
        self.finish(|_| Outcome::Sent(outcome));
    }

    fn finish_receive(self, message: Status, stored: usize, failure: Option<Failure>) {
        self.finish(|buffer| Outcome::Received(message, buffer[..stored].into(), failure));
    }

    fn finish_cancelled(self) {
        self.finish(|_| Outcome::Cancelled);
    }
}

impl Cursor {
    fn advance(&mut self, most: usize) -> Span {
        let part = self.0.take(most);
        self.0 = self.0.skip(most);
        part
    }
}

impl Walk for Cursor {
    fn size(&self) -> usize {
        self.0.len()
    }

    fn pack(&mut self, buffer: Span) -> usize {
        let part = self.advance(buffer.len());
        // SAFETY: the operation that walks the data is not over.
        unsafe { buffer.write(part.bytes()) };
        part.len()
    }

    fn unpack(&mut self, bytes: &[u8]) -> usize {
        let part = self.advance(bytes.len());
        // SAFETY: the operation that walks the data is not over.
        unsafe { part.write(&bytes[..part.len()]) };
        part.len()
    }
}
