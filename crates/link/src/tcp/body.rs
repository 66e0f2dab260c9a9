//! The part of a frame's body that one stream writes.

#![forbid(unsafe_code)]

use std::ops::{Deref, Range};
use std::sync::{Arc, OnceLock};

use ferrule_base::{Fault, SendBuffer, Token};

pub enum Body {
    Whole(SendBuffer),
    /// Of a striped frame. The last to finish has the token.
    Fragment(Arc<Striped>, Range<usize>),
}

pub struct Striped {
    body: SendBuffer,
    fault: OnceLock<Fault>,
}

impl Body {
    /// Takes off the first `len` bytes, and returns what is left too, if anything.
    pub fn split(self, len: usize) -> (Self, Option<Self>) {
        let (striped, bytes) = match self {
            whole if len >= whole.len() => return (whole, None),
            Self::Fragment(striped, bytes) => (striped, bytes),
            Self::Whole(body) => {
                let bytes = 0..body.len();
                (Arc::new(Striped { body, fault: OnceLock::new() }), bytes)
            }
        };
        let middle = bytes.start + len;
        let first = Self::Fragment(striped.clone(), bytes.start..middle);
        (first, Some(Self::Fragment(striped, middle..bytes.end)))
    }

    /// Where it starts in the frame's body.
    pub fn offset(&self) -> usize {
        if let Self::Fragment(_, bytes) = self { bytes.start } else { 0 }
    }

    /// The frame's token and outcome, if this was the last of it.
    #[inline]
    pub fn finish(self, outcome: Result<(), Fault>) -> Option<(Token, Result<(), Fault>)> {
        match self {
            Self::Whole(body) => Some((body.finish()?, outcome)),
            Self::Fragment(striped, _) => {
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
            Self::Fragment(striped, bytes) => &striped.body[bytes.clone()],
        }
    }
}
