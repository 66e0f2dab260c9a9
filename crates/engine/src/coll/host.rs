//! Broadcast and reduction among the ranks of one host, on their board.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::ops::Range;

use super::board::{Board, Memory, Post, Step};
use super::cost::{self, LARGEST_FRAGMENT, Within};
use super::data::{Op, Operands, chunk, copy};
use super::tree::Node;

/// Notes that the ranks gave lengths that do not agree. The collective goes on, and then fails.
#[derive(Default)]
pub struct Mismatch(pub Cell<bool>);

impl Mismatch {
    /// The bytes of `post`, which should be `len`.
    #[inline(always)]
    pub fn exactly<'a>(&self, post: Post<'a>, len: usize) -> &'a [u8] {
        static NOTHING: [u8; LARGEST_FRAGMENT] = [0; LARGEST_FRAGMENT];
        if post.bytes.len() == len {
            return post.bytes;
        }
        std::hint::cold_path();
        self.0.set(true);
        &NOTHING[..len]
    }

    /// Copies as much as fits. As with a message, less than was expected is no error.
    #[inline(always)]
    pub fn deliver(&self, bytes: &[u8], to: &mut [u8]) {
        if bytes.len() > to.len() {
            self.0.set(true);
        }
        copy(&bytes[..bytes.len().min(to.len())], to);
    }
}

/// Who gets the result of a reduction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum To {
    All,
    One(usize),
}

/// One rank's share in a host of two or more. Ranks are local ones here.
pub struct Host<M> {
    pub board: Board<M>,
    pub node: Node,
    /// The ranks of the tree's top group.
    pub top: Range<usize>,
    pub ranks: usize,
    pub me: usize,
    pub fragment: usize,
    /// The ranks read each other directly, wherever the data is short enough.
    pub is_flat: bool,
    pub is_crowded: bool,
    pub mismatch: Mismatch,
}

impl<M: Memory> Host<M> {
    /// How the ranks reduce `len` bytes.
    #[inline(always)]
    pub fn within(&self, len: usize) -> Within {
        cost::within(self.ranks, len, self.is_flat, self.is_crowded)
    }

    /// Begins a step, and posts `bytes` in it.
    #[inline(always)]
    pub async fn show(&mut self, bytes: &[u8], continued: bool) -> Step {
        let step = self.board.begin();
        self.board.room(bytes.len()).await;
        self.board.post(bytes.len(), continued, |to, view| view.write(bytes, to));
        step
    }

    /// Ends the steps so far, and prepares for a next post like the last one.
    #[inline(always)]
    pub fn finish(&mut self, len: usize) {
        self.board.finish();
        self.board.prefetch(len.min(cost::PREFETCHED));
    }

    /// The root's side of a broadcast.
    #[inline(always)]
    pub async fn give(&mut self, mut bytes: &[u8]) {
        let fragment = cost::fragment(bytes.len(), self.fragment);
        loop {
            let part;
            (part, bytes) = bytes.split_at(fragment.min(bytes.len()));
            self.show(part, !bytes.is_empty()).await;
            if bytes.is_empty() {
                return self.finish(part.len());
            }
            self.board.finish();
        }
    }

    /// Reads what `root` gives in the next step. If others depend on this rank, it passes that on.
    #[inline(always)]
    pub async fn hear(&mut self, root: usize) -> Post<'_> {
        let step = self.board.begin();
        let (from, relays) =
            if self.is_flat { (root, false) } else { self.node.towards(self.me, root) };
        if relays {
            let Post { bytes, continued } = self.board.view.wait(from, step).await;
            let len = bytes.len();
            self.board.room(len).await;
            self.board.post(len, continued, |to, view| {
                view.write(view.read(from, step).expect("it was waited for").bytes, to);
            });
        }
        self.board.view.wait(from, step).await
    }

    /// Every other rank's side of a broadcast.
    #[inline(always)]
    pub async fn take(&mut self, root: usize, mut to: &mut [u8]) {
        loop {
            let Post { bytes, continued } = self.hear(root).await;
            let (len, part) = (bytes.len(), to.split_off_mut(..bytes.len().min(to.len())));
            let part = part.expect("it is within the slice");
            copy(&bytes[..part.len()], part);
            if part.len() < len {
                self.mismatch.0.set(true);
            }
            if !continued {
                return self.finish(len);
            }
            self.board.finish();
        }
    }

    /// Combines the inputs in the order of the local ranks.
    #[inline(always)]
    pub async fn reduce(&mut self, to: To, data: Operands<'_>, op: Op<'_>) {
        match self.within(data.input().len()) {
            Within::Direct => self.reduce_directly(to, data, op).await,
            Within::Tree => self.reduce_by_tree(to, data, op).await,
            Within::Shares => self.reduce_by_shares(to, data, op).await,
        }
    }

    /// Whoever wants the result reads every input. The next fragment is posted before this one is
    /// read, so that nobody waits at each.
    #[inline(always)]
    async fn reduce_directly(&mut self, to: To, data: Operands<'_>, op: Op<'_>) {
        let len = data.input().len();
        let fragment = cost::fragment(len, self.fragment);
        let fragment = if len <= fragment { len } else { op.whole(fragment) };
        let (gets, gives) = match to {
            To::All => (true, true),
            To::One(root) => (root == self.me, root != self.me || data.input.is_none()),
        };
        let mut earlier: Option<(Step, Range<usize>)> = None;
        for index in 0.. {
            let range = chunk(len, fragment, index);
            let now = match index == 0 || !range.is_empty() {
                true if gives => Some(self.show(&data.input()[range.clone()], false).await),
                true => Some(self.board.begin()),
                false => None,
            };
            if let Some((step, range)) = earlier.filter(|_| gets) {
                for rank in (0..self.ranks).rev() {
                    let operand = match data.input {
                        Some(input) if rank == self.me => &input[range.clone()],
                        _ => {
                            let post = self.board.view.wait(rank, step).await;
                            self.mismatch.exactly(post, range.len())
                        }
                    };
                    op.fold(operand, &mut data.output[range.clone()], rank == self.ranks - 1);
                }
            }
            let Some(step) = now else { break };
            self.board.finish_before(step);
            earlier = Some((step, range));
        }
        self.finish(fragment);
    }

    /// One fragment goes up the tree, and the result comes down it or straight to its rank. On a
    /// flat host, all ranks are the first one's children.
    async fn reduce_by_tree(&mut self, to: To, data: Operands<'_>, op: Op<'_>) {
        let (step, len) = (self.board.begin(), data.input().len());
        let star = Node { group: 0..self.ranks, above: None, below: Vec::new() };
        let node = if self.is_flat { &star } else { &self.node };
        for child in node.children(self.me) {
            self.board.view.wait(child, step).await;
        }
        self.board.room(len).await;
        self.board.post(len, false, |result, view| {
            let read = |child| view.read(child, step).expect("it was waited for");
            let below = node.children(self.me).rev().map(read);
            let operands = below.map(|post| self.mismatch.exactly(post, len)).chain([data.input()]);
            operands.enumerate().for_each(|(index, it)| op.fold(it, result, index == 0));
        });
        if to == To::One(self.me) || to == To::All && self.me == 0 {
            let result = self.board.view.wait(0, step).await;
            copy(self.mismatch.exactly(result, len), data.output);
        }
        match to {
            To::One(_) => self.finish(len),
            To::All if self.me == 0 => self.give(data.output).await,
            To::All => self.take(0, data.output).await,
        }
    }
}
