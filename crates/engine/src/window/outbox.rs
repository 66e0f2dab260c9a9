//! Hands a window's messages to the link, and keeps what the link has yet to read.

use std::sync::Arc;

use ferrule_base::{
    Channel, Completion, Head, Label, Outgoing, PeerId, SendBuffer, Shape, Span, Token, Word,
};
use ferrule_link::Link;
use slab::Slab;
use zerocopy::IntoBytes;

use super::STATS;
use super::wire::Header;

/// The way to one rank of one window.
#[derive(Clone, Copy)]
pub struct Address {
    pub peer: PeerId,
    pub rank: u32,
    /// That rank's number for the window.
    pub window: u32,
    /// This rank.
    pub sender: u32,
    /// Whether shared memory carries the messages.
    pub near: bool,
}

impl Address {
    #[inline(always)]
    pub fn header(self, flags: u8) -> Header {
        Header { window: self.window.into(), rank: self.sender.into(), flags, ..Header::default() }
    }
}

/// One of the things that a stream has lent to the link.
#[derive(Clone, Copy)]
pub struct Loan {
    pub window: usize,
    pub rank: usize,
    pub number: u64,
}

/// A key of [`Outbox::lent`].
struct Key(usize);

impl Completion for Key {
    const CHANNEL: Channel = Channel::Window;

    fn into_word(self) -> usize {
        self.0
    }

    fn from_word(word: Word<Self>) -> Self {
        Self(word.get())
    }
}

pub struct Outbox<L> {
    link: Arc<L>,
    lent: Slab<(Option<Loan>, Vec<u8>)>,
    spare: Vec<Vec<u8>>,
}

impl<L: Link> Outbox<L> {
    const SPARES: usize = 8;

    pub fn new(link: Arc<L>) -> Self {
        Self { link, lent: Slab::new(), spare: Vec::new() }
    }

    pub fn max_message(&self) -> usize {
        self.link.max_message()
    }

    /// An empty buffer.
    #[inline]
    pub fn buffer(&mut self) -> Vec<u8> {
        self.spare.pop().unwrap_or_default()
    }

    #[inline]
    pub fn recycle(&mut self, mut buffer: Vec<u8>) {
        if self.spare.len() < Self::SPARES && buffer.capacity() > 0 {
            buffer.clear();
            self.spare.push(buffer);
        }
    }

    /// The token that brings `loan` [back](Self::take_back).
    pub fn lend(&mut self, loan: Loan) -> Token {
        Token::new(Key(self.lent.insert((Some(loan), Vec::new()))))
    }

    pub fn take_back(&mut self, token: Token) -> Option<Loan> {
        let (loan, buffer) = self.lent.remove(token.redeem::<Key>().0);
        self.recycle(buffer);
        loan
    }

    #[inline(always)]
    fn try_send(&self, peer: PeerId, tag: u8, head: &[u8], body: &[u8]) -> bool {
        STATS.count_sent(head.len() + body.len());
        let label = Label::new(Channel::Window, tag);
        self.link.try_send_in_line(peer, label, head, body)
            || self.link.try_send(peer, label, head, body)
    }

    #[cold]
    fn queue(&self, peer: PeerId, tag: u8, head: &[u8], body: SendBuffer) {
        STATS.stalls.add(1);
        let (label, head) = (Label::new(Channel::Window, tag), Head::new(head));
        let frame = Outgoing { label, shape: Shape::Message, background: false, head, body };
        self.link.send(peer, frame);
    }

    /// Sends a message. If that has to wait in the link, `loan` is called.
    #[inline]
    pub fn send(
        &mut self,
        peer: PeerId,
        tag: u8,
        header: Header,
        mut body: Vec<u8>,
        loan: impl FnOnce() -> Option<Loan>,
    ) {
        if self.try_send(peer, tag, header.as_bytes(), &body) {
            return self.recycle(body);
        }
        let (start, len) = (body.as_mut_ptr(), body.len());
        let token = Token::new(Key(self.lent.insert((loan(), body))));
        // SAFETY: the bytes stay in `lent`, untouched, until the token is back.
        let body = unsafe { SendBuffer::new(Span::new(start, len), Some(token)) };
        self.queue(peer, tag, header.as_bytes(), body);
    }

    /// Sends a message that is only a header.
    pub fn notify(&mut self, to: Address, tag: u8) {
        self.send(to.peer, tag, to.header(0), Vec::new(), || None);
    }

    /// [`send`](Self::send) for a part of an operand, which is complete only when its loan is back.
    pub fn send_in_place(
        &mut self,
        peer: PeerId,
        tag: u8,
        head: &[u8],
        operand: Span,
        loan: impl FnOnce() -> Loan,
    ) {
        // SAFETY: an operand is left to its operation until that is complete.
        unsafe {
            if !self.try_send(peer, tag, head, operand.bytes()) {
                let token = self.lend(loan());
                self.queue(peer, tag, head, SendBuffer::new(operand, Some(token)));
            }
        }
    }
}
