//! Memory that is lent to a link.
//!
//! A buffer holds the token of its operation, and every access borrows from the buffer. So a link
//! can report an operation done only by giving up its memory:
//!
//! ```compile_fail,E0382
//! # use ferrule_base::{ReceiveBuffer, Sink};
//! fn late(sink: &impl Sink, mut buffer: ReceiveBuffer) {
//!     buffer.report(sink, Ok(()));
//!     buffer.store(0, b"too late");
//! }
//! ```

use std::ops::Deref;

use crate::{Action, Atomic, Fault, Sink, Span, Token};

/// Bytes to read, and who hears when that is over.
#[derive(Debug)]
pub struct SendBuffer {
    memory: Span,
    done: Option<Token>,
}

impl SendBuffer {
    pub const EMPTY: Self = Self { memory: Span::EMPTY, done: None };

    /// # Safety
    /// `memory` stays readable and unchanged until `done` is redeemed or the buffer is dropped.
    #[inline(always)]
    pub unsafe fn new(memory: Span, done: Option<Token>) -> Self {
        Self { memory, done }
    }

    #[inline(always)]
    pub fn from_static(bytes: &'static [u8], done: Option<Token>) -> Self {
        // SAFETY: the bytes last for good, and a send buffer only reads.
        unsafe { Self::new(Span::new(bytes.as_ptr().cast_mut(), bytes.len()), done) }
    }

    /// Whether somebody hears when it is over.
    #[inline(always)]
    pub fn is_awaited(&self) -> bool {
        self.done.is_some()
    }

    /// Gives up the memory.
    #[inline(always)]
    pub fn finish(self) -> Option<Token> {
        self.done
    }
}

impl Deref for SendBuffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the token is still here, so the promise to `new` holds.
        unsafe { self.memory.bytes() }
    }
}

/// Where the body of a bulk frame, or the result of a get, goes. Its token is reported once all has
/// arrived, also when that is nothing.
#[derive(Debug)]
pub struct ReceiveBuffer {
    memory: Span,
    done: Option<Token>,
}

impl ReceiveBuffer {
    pub const DISCARD: Self = Self::discarding(None);

    /// # Safety
    /// `memory` stays writable, and nothing else uses it, until `done` is redeemed or the buffer is
    /// dropped.
    #[inline(always)]
    pub unsafe fn new(memory: Span, done: Option<Token>) -> Self {
        Self { memory, done }
    }

    /// A buffer without room.
    pub const fn discarding(done: Option<Token>) -> Self {
        Self { memory: Span::EMPTY, done }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.memory.len()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.memory.is_empty()
    }

    /// Keeps at most `len` bytes.
    #[inline(always)]
    pub fn truncate(&mut self, len: usize) {
        self.memory = self.memory.take(len);
    }

    /// Stores the bytes that start at `offset`, and discards those past the end.
    #[inline]
    pub fn store(&mut self, offset: usize, bytes: &[u8]) {
        let room = self.memory.skip(offset).take(bytes.len());
        // SAFETY: the token is still here, so the promise to `new` holds.
        unsafe { room.write(&bytes[..room.len()]) };
    }

    /// As many of the `len` bytes at `offset` as there are, for the kernel to fill.
    #[inline(always)]
    pub fn room(&mut self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: as in `store`.
        unsafe { self.memory.skip(offset).take(len).bytes_mut() }
    }

    /// Gives up the memory.
    #[inline(always)]
    pub fn finish(self) -> Option<Token> {
        self.done
    }

    /// Gives up the memory, and tells `sink`.
    #[inline]
    pub fn report(self, sink: &impl Sink, outcome: Result<(), Fault>) {
        if let Some(token) = self.done {
            sink.done(token, outcome);
        }
    }
}

/// The origin's memory in a one-sided operation, with the rights that the operation needs.
#[derive(Debug)]
pub enum LocalBuffer {
    Put(SendBuffer),
    Get(ReceiveBuffer),
    /// Takes the old value. Its length, 4 or 8, is the width.
    Atomic(Atomic, ReceiveBuffer),
}

impl LocalBuffer {
    /// # Safety
    /// As for [`SendBuffer::new`] with a put, and for [`ReceiveBuffer::new`] otherwise.
    #[inline]
    pub unsafe fn new(action: Action, memory: Span, done: Option<Token>) -> Self {
        match action {
            Action::Put => Self::Put(SendBuffer { memory, done }),
            Action::Get => Self::Get(ReceiveBuffer { memory, done }),
            Action::Atomic(atomic) => Self::Atomic(atomic, ReceiveBuffer { memory, done }),
        }
    }

    #[inline]
    pub fn action(&self) -> Action {
        match *self {
            Self::Put(_) => Action::Put,
            Self::Get(_) => Action::Get,
            Self::Atomic(atomic, _) => Action::Atomic(atomic),
        }
    }

    /// Where it lies, for an adapter or a peer.
    #[inline(always)]
    pub fn span(&self) -> Span {
        match self {
            Self::Put(SendBuffer { memory, .. })
            | Self::Get(ReceiveBuffer { memory, .. })
            | Self::Atomic(_, ReceiveBuffer { memory, .. }) => *memory,
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.span().len()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.span().is_empty()
    }

    /// The data, if this is a put.
    #[inline(always)]
    pub fn source(&self) -> Option<&[u8]> {
        if let Self::Put(data) = self { Some(data) } else { None }
    }

    /// Where the result goes, unless this is a put.
    #[inline(always)]
    pub fn result(&mut self) -> Option<&mut ReceiveBuffer> {
        match self {
            Self::Put(_) => None,
            Self::Get(buffer) | Self::Atomic(_, buffer) => Some(buffer),
        }
    }

    /// Gives up the memory.
    #[inline(always)]
    pub fn finish(self) -> Option<Token> {
        match self {
            Self::Put(data) => data.finish(),
            Self::Get(buffer) | Self::Atomic(_, buffer) => buffer.finish(),
        }
    }
}
