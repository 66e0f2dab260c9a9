//! The local memory of a put or get, whole or as one rail's part.

#![forbid(unsafe_code)]

use std::sync::Arc;

use ferrule_base::{Action, Fault, LocalBuffer, ReceiveBuffer, Span, Token};
use once_cell::sync::OnceCell;
use smallvec::SmallVec;

/// What the stripes of one transfer have in common. The last to finish takes it apart.
struct Joint {
    whole: LocalBuffer,
    fault: OnceCell<Fault>,
}

pub struct Stripe {
    joint: Arc<Joint>,
    pub(super) offset: usize,
    len: usize,
}

impl Stripe {
    /// All stripes exist before any can finish.
    pub fn cut(whole: LocalBuffer, lengths: &[usize]) -> SmallVec<[Self; 4]> {
        let (joint, mut end) = (Arc::new(Joint { whole, fault: OnceCell::new() }), 0);
        let next = |&len| {
            end += len;
            Self { joint: joint.clone(), offset: end - len, len }
        };
        lengths.iter().map(next).collect()
    }
}

pub enum Local {
    Whole(LocalBuffer),
    /// It is registered, so only the adapter touches it.
    Stripe(Stripe),
}

impl Local {
    pub fn action(&self) -> Action {
        match self {
            Self::Whole(whole) => whole.action(),
            Self::Stripe(stripe) => stripe.joint.whole.action(),
        }
    }

    pub fn span(&self) -> Span {
        match self {
            Self::Whole(whole) => whole.span(),
            Self::Stripe(Stripe { joint, offset, len }) => {
                joint.whole.span().skip(*offset).take(*len)
            }
        }
    }

    pub fn source(&self) -> Option<&[u8]> {
        if let Self::Whole(whole) = self { whole.source() } else { None }
    }

    pub fn result(&mut self) -> Option<&mut ReceiveBuffer> {
        if let Self::Whole(whole) = self { whole.result() } else { None }
    }

    /// Gives up the memory. Returns what to report, once all of the transfer is over.
    pub fn finish(self, outcome: Result<(), Fault>) -> Option<(Token, Result<(), Fault>)> {
        let joint = match self {
            Self::Whole(whole) => return Some((whole.finish()?, outcome)),
            Self::Stripe(stripe) => stripe.joint,
        };
        if let Err(fault) = outcome {
            joint.fault.get_or_init(|| fault);
        }
        let Joint { whole, fault } = Arc::into_inner(joint)?;
        Some((whole.finish()?, fault.into_inner().map_or(Ok(()), Err)))
    }
}

#[cfg(test)]
mod tests {
    use ferrule_base::testing::Leaked;

    use super::*;

    #[test]
    fn the_last_stripe_reports_the_transfer_with_any_stripes_fault() {
        let memory = Leaked::new(vec![0; 10]);
        let mut stripes =
            Stripe::cut(memory.lend(Action::Get), &[3, 7]).into_iter().map(Local::Stripe);
        let (first, second) = (stripes.next().unwrap(), stripes.next().unwrap());
        assert_eq!(second.span(), memory.span().skip(3));
        assert!(second.finish(Err(Fault::PeerLost)).is_none());
        assert_eq!(first.finish(Ok(())).unwrap().1, Err(Fault::PeerLost));
    }
}
