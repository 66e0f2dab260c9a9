//! Short blocking collectives among the ranks of one flat host, each in one step and one straight line.
//!
//! Their time is little more than one transfer of a cache line, so the state of an `async`
//! function would show. A broadcast is the same on the board as a [`Team`]'s; the others are not,
//! and all ranks have to choose them alike.

#![forbid(unsafe_code)]

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use super::board::{Memory, Step, View};
use super::cost::{self, Within};
use super::data::{Blocks, Op, Operands};
use super::host::Host;
use super::team::{Team, Truncated};

/// A collective that is under way. It calls `idle` whenever it gives way.
pub struct Short<'a, M, I> {
    host: &'a mut Host<M>,
    idle: I,
}

impl<M: Memory> Team<M> {
    /// Whether a rank can post `len` bytes in a [`Short`] collective, which all then read.
    #[inline(always)]
    pub fn is_short(&self, len: usize) -> bool {
        self.host.as_ref().is_some_and(|host| {
            host.ranks == self.layout.ranks()
                && host.within(len) == Within::Direct
                && len <= cost::fragment(0, host.fragment)
        })
    }

    /// Takes the place of [`enter`](Self::enter) and [`leave`](Self::leave).
    #[inline(always)]
    pub fn short<I: FnMut()>(
        &mut self,
        idle: I,
        work: impl FnOnce(&mut Short<'_, M, I>),
    ) -> Result<(), Truncated> {
        let host = self.host.as_mut().expect("the ranks share a host");
        host.board.enter();
        work(&mut Short { host, idle });
        if host.mismatch.0.take() { Err(Truncated) } else { Ok(()) }
    }
}

#[inline(always)]
fn until<T>(mut wait: impl Future<Output = T> + Unpin, idle: &mut impl FnMut()) -> T {
    loop {
        match Pin::new(&mut wait).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(value) => return value,
            Poll::Pending => idle(),
        }
    }
}

impl<M: Memory, I: FnMut()> Short<'_, M, I> {
    #[inline(always)]
    fn post(&mut self, len: usize, fill: impl FnOnce(&mut [u8], &View<M>)) -> Step {
        let board = &mut self.host.board;
        let step = board.begin();
        until(board.room(len), &mut self.idle);
        board.post(len, false, fill);
        board.prefetch(len.min(cost::PREFETCHED));
        step
    }

    #[inline(always)]
    pub fn barrier(&mut self) {
        let (step, me) = (self.post(0, |_, _| {}), self.host.me);
        for rank in (0..self.host.ranks).filter(|&rank| rank != me) {
            until(self.host.board.view.wait(rank, step), &mut self.idle);
        }
        self.host.board.finish();
    }

    #[inline(always)]
    pub fn allreduce(&mut self, data: Operands<'_>, op: Op<'_>) {
        let len = data.output.len();
        let step = self.post(len, |to, view| view.write(data.input(), to));
        let Host { board, mismatch, ranks, me, .. } = &*self.host;
        for rank in (0..*ranks).rev() {
            let operand = match data.input {
                Some(input) if rank == *me => input,
                _ => mismatch.exactly(until(board.view.wait(rank, step), &mut self.idle), len),
            };
            op.fold(operand, data.output, rank == ranks - 1);
        }
        self.host.board.finish();
    }

    #[inline(always)]
    pub fn give(&mut self, bytes: &[u8]) {
        self.post(bytes.len(), |to, view| view.write(bytes, to));
        self.host.board.finish();
    }

    #[inline(always)]
    pub fn take(&mut self, root: usize, mut to: &mut [u8]) {
        let Host { board, mismatch, .. } = &mut *self.host;
        loop {
            let step = board.begin();
            let post = until(board.view.wait(root, step), &mut self.idle);
            mismatch.deliver(post.bytes, to);
            let continued = post.continued;
            board.finish();
            if !continued {
                return;
            }
            to = &mut [];
        }
    }

    /// Without `own`, this rank's block is in place.
    #[inline(always)]
    pub fn allgather(&mut self, own: Option<&[u8]>, blocks: &mut Blocks<'_>) {
        let me = self.host.me;
        let len = blocks.get(me).len();
        if let Some(own) = own {
            self.host.mismatch.deliver(own, blocks.get_mut(me));
        }
        let step = self.post(len, |to, view| view.write(blocks.get(me), to));
        for rank in (0..self.host.ranks).filter(|&rank| rank != me) {
            let post = until(self.host.board.view.wait(rank, step), &mut self.idle);
            self.host.mismatch.deliver(post.bytes, blocks.get_mut(rank));
        }
        self.host.board.finish();
    }

    /// The blocks are equally long, and a rank posts all but its own.
    #[inline(always)]
    pub fn alltoall(&mut self, out: &Blocks<'_>, back: &mut Blocks<'_>) {
        let (me, ranks) = (self.host.me, self.host.ranks);
        let (block, others) = (out.get(me).len(), (0..ranks).filter(|&rank| rank != me));
        let (len, place) = ((ranks - 1) * block, |of, by| (of - usize::from(of > by)) * block);
        let step = self.post(len, |to, view| {
            others.clone().for_each(|rank| view.write(out.get(rank), &mut to[place(rank, me)..]));
        });
        let Host { board, mismatch, .. } = &*self.host;
        mismatch.deliver(out.get(me), back.get_mut(me));
        for rank in others {
            let bytes = mismatch.exactly(until(board.view.wait(rank, step), &mut self.idle), len);
            mismatch.deliver(&bytes[place(me, rank)..][..block], back.get_mut(rank));
        }
        self.host.board.finish();
    }
}
