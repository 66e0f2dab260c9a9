//! Put, get and atomics on any link: by the link's own means where it has them, and otherwise
//! emulated over frames, with the data read and written in place.

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod mapping;
mod origin;
mod table;
mod target;
#[cfg(test)]
mod tests;

pub use origin::Origin;
use table::Table;
pub use target::{Handle, Registration, Target, perform};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use ferrule_base::{
    Channel, Fault, Head, Label, Landing, Outgoing, PeerId, Shape, Sink, Span, Token,
};
use ferrule_link::Link;
use ferrule_proto::rma::{ATOMIC, Answer, DATA, DONE, GET, PUT, Range, Update};

/// Longer data lets later frames pass it.
const LONGEST_FOREGROUND: usize = 16 << 10;

/// Leaves an atomic's old value in a buffer of its width.
fn store_old(local: Span, old: u64) {
    match local.len() {
        4 => local.write((old as u32).as_bytes()),
        _ => local.write(old.as_bytes()),
    }
}

/// What a token on [`Channel::Rma`] stands for: the low bit, above which is a table's index.
#[derive(Clone, Copy)]
enum Step {
    /// The link has finished with an operation's local buffer.
    Origin(usize),
    /// The link has finished with the target's memory.
    Target(usize),
}

impl Step {
    fn token(self) -> Option<Token> {
        let value = match self {
            Self::Origin(index) => index << 1,
            Self::Target(index) => index << 1 | 1,
        };
        Some(Token { channel: Channel::Rma, value })
    }
}

fn send_control<L: Link>(link: &L, peer: PeerId, tag: u8, head: &(impl IntoBytes + Immutable)) {
    let label = Label::new(Channel::Rma, tag);
    if !link.try_send(peer, label, head.as_bytes(), &[]) {
        link.send(peer, Outgoing::control(label, head.as_bytes()));
    }
}

fn data_frame(tag: u8, head: &[u8], body: Span, step: Step) -> Outgoing {
    Outgoing {
        label: Label::new(Channel::Rma, tag),
        shape: Shape::Bulk,
        background: body.len() > LONGEST_FOREGROUND,
        head: Head::new(head),
        body,
        done: step.token(),
    }
}

/// A worker's one-sided operations, on all of its links.
#[derive(Default)]
pub struct Rma {
    /// Starts operations.
    pub origin: Origin,
    /// Registers memory, and serves the operations on it.
    pub target: Target,
}

impl Rma {
    /// Takes a message of [`Channel::Rma`]. One that makes no sense is ignored.
    pub(crate) fn message<L: Link>(
        &self,
        link: &L,
        sink: &impl Sink,
        from: PeerId,
        tag: u8,
        bytes: &[u8],
    ) {
        match tag {
            GET if let Ok(range) = Range::read_from_bytes(bytes) => {
                self.target.get(link, from, range)
            }
            ATOMIC if let Ok(update) = Update::read_from_bytes(bytes) => {
                self.target.update(link, from, update);
            }
            DONE if let Ok(answer) = Answer::read_from_bytes(bytes) => {
                self.origin.answered(sink, from, answer);
            }
            _ => {}
        }
    }

    /// Says where a bulk frame of [`Channel::Rma`] goes.
    pub(crate) fn place(&self, from: PeerId, tag: u8, head: &[u8], len: usize) -> Landing {
        match tag {
            PUT if let Ok(range) = Range::read_from_bytes(head) => {
                self.target.put(from, range, len)
            }
            DATA if let Ok(answer) = Answer::read_from_bytes(head) => {
                self.origin.data(from, answer, len)
            }
            _ => Landing::DISCARD,
        }
    }

    /// Takes a token of [`Channel::Rma`].
    pub(crate) fn done<L: Link>(
        &self,
        link: &L,
        sink: &impl Sink,
        value: usize,
        outcome: Result<(), Fault>,
    ) {
        match value & 1 {
            0 => self.origin.released(sink, value >> 1, outcome),
            _ => self.target.released(link, value >> 1, outcome),
        }
    }
}
