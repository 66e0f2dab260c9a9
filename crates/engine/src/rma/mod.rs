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
pub use target::{Handle, Registration, Target, is_window, perform};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use ferrule_base::{
    Channel, Completion, Fault, Head, Label, Outgoing, PeerId, ReceiveBuffer, SendBuffer, Shape,
    Sink, Token, Word,
};
use ferrule_link::Link;
use ferrule_proto::rma::{ATOMIC, Answer, DATA, DONE, FIND, FOUND, GET, PUT, Range, Update};

/// Longer data lets later frames pass it.
const LONGEST_FOREGROUND: usize = 16 << 10;

/// Leaves an atomic's old value in a buffer of its width.
fn store_old(local: &mut ReceiveBuffer, old: u64) {
    match local.len() {
        4 => local.store(0, (old as u32).as_bytes()),
        _ => local.store(0, old.as_bytes()),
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
        Some(Token::new(self))
    }
}

impl Completion for Step {
    const CHANNEL: Channel = Channel::Rma;

    fn into_word(self) -> usize {
        match self {
            Self::Origin(index) => index << 1,
            Self::Target(index) => index << 1 | 1,
        }
    }

    fn from_word(word: Word<Self>) -> Self {
        let word = word.get();
        if word & 1 == 0 { Self::Origin(word >> 1) } else { Self::Target(word >> 1) }
    }
}

fn send_control<L: Link>(link: &L, peer: PeerId, tag: u8, head: &(impl IntoBytes + Immutable)) {
    let label = Label::new(Channel::Rma, tag);
    if !link.try_send(peer, label, head.as_bytes(), &[]) {
        link.send(peer, Outgoing::control(label, head.as_bytes()));
    }
}

fn send_answer<L: Link>(link: &L, peer: PeerId, answer: &Answer) {
    let label = Label::new(Channel::Rma, DONE);
    if !link.try_send(peer, label, answer.as_bytes(), &[]) {
        link.send_ack(peer, Outgoing::control(label, answer.as_bytes()));
    }
}

fn data_frame(tag: u8, head: &[u8], body: SendBuffer) -> Outgoing {
    Outgoing {
        label: Label::new(Channel::Rma, tag),
        shape: Shape::Bulk,
        background: body.len() > LONGEST_FOREGROUND,
        head: Head::new(head),
        body,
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
            FIND if let Ok(range) = Range::read_from_bytes(bytes) => {
                self.target.find(link, from, range);
            }
            FOUND if let Ok(answer) = Answer::read_from_bytes(bytes) => {
                self.origin.found(link, sink, from, answer);
            }
            _ => {}
        }
    }

    /// Says where a bulk frame of [`Channel::Rma`] goes.
    pub(crate) fn place(&self, from: PeerId, tag: u8, head: &[u8], len: usize) -> ReceiveBuffer {
        match tag {
            PUT if let Ok(range) = Range::read_from_bytes(head) => {
                self.target.put(from, range, len)
            }
            DATA if let Ok(answer) = Answer::read_from_bytes(head) => {
                self.origin.data(from, answer, len)
            }
            _ => ReceiveBuffer::DISCARD,
        }
    }

    /// Takes a token of [`Channel::Rma`].
    pub(crate) fn done<L: Link>(
        &self,
        link: &L,
        sink: &impl Sink,
        token: Token,
        outcome: Result<(), Fault>,
    ) {
        match token.redeem() {
            Step::Origin(index) => self.origin.released(sink, index, outcome),
            Step::Target(index) => self.target.released(link, index, outcome),
        }
    }
}
