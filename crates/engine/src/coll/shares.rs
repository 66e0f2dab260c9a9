//! Long reductions within a host, in which each rank reduces a share of every fragment.
//!
//! A rank combines its share of its group's inputs and of what the groups below it have combined.
//! The top group's shares are the result, which goes down again in shares. So the work is spread
//! over all ranks, and a cache line is read only within a group and its neighbours in the tree.

#![forbid(unsafe_code)]

use std::ops::Range;

use super::board::{Memory, Step, View};
use super::data::{Op, Operands, chunk, copy};
use super::host::{Host, Mismatch, To};

/// A fragment of `len` bytes, of which each member of `group` posts its share in `step`.
struct Shares<'a> {
    group: &'a Range<usize>,
    step: Step,
    len: usize,
    op: &'a Op<'a>,
}

impl Shares<'_> {
    fn of(&self, rank: usize) -> Range<usize> {
        self.op.share(self.len, rank - self.group.start, self.group.len())
    }

    fn holders(&self, wanted: &Range<usize>) -> impl Iterator<Item = usize> {
        let overlaps =
            |share: Range<usize>| share.start.max(wanted.start) < share.end.min(wanted.end);
        self.group.clone().filter(move |&rank| overlaps(self.of(rank)))
    }

    async fn wait<M: Memory>(&self, view: &View<M>, wanted: &Range<usize>) {
        for rank in self.holders(wanted) {
            view.wait(rank, self.step).await;
        }
    }

    /// Gives `visit` each part of the `wanted` bytes, with its place in `to`, which is as long.
    fn read<M: Memory>(
        &self,
        (view, mismatch): (&View<M>, &Mismatch),
        wanted: &Range<usize>,
        to: &mut [u8],
        visit: impl Fn(&[u8], &mut [u8]),
    ) {
        for rank in self.holders(wanted) {
            let (share, post) = (self.of(rank), view.read(rank, self.step));
            let bytes = mismatch.exactly(post.expect("it was waited for"), share.len());
            let (start, end) = (share.start.max(wanted.start), share.end.min(wanted.end));
            let part = &bytes[start - share.start..end - share.start];
            visit(part, &mut to[start - wanted.start..end - wanted.start]);
        }
    }
}

impl<M: Memory> Host<M> {
    pub(super) async fn reduce_by_shares(&mut self, to: To, data: Operands<'_>, op: Op<'_>) {
        let len = data.input().len();
        let fragment = op.whole(self.fragment);
        let mut inputs = self.offer(&data.input()[chunk(len, fragment, 0)], &op).await;
        for index in 0..len.div_ceil(fragment) {
            let range = chunk(len, fragment, index);
            let up = self.combine(&data.input()[range.clone()], inputs, &op).await;
            let next = chunk(len, fragment, index + 1);
            inputs = self.offer(&data.input()[next], &op).await;
            if to == To::All {
                let step = self.pass_down(range.len(), up, &op).await;
                self.collect(self.node.group.clone(), step, &mut data.output[range], &op).await;
            } else if to == To::One(self.me) {
                self.collect(self.top.clone(), up, &mut data.output[range], &op).await;
            }
            self.board.finish_before(inputs);
        }
        self.board.finish();
    }

    fn own_share(&self, len: usize, op: &Op<'_>) -> Range<usize> {
        op.share(len, self.me - self.node.group.start, self.node.group.len())
    }

    /// Posts a fragment of the input, of which it leaves out its own share.
    async fn offer(&mut self, input: &[u8], op: &Op<'_>) -> Step {
        let (step, own) = (self.board.begin(), self.own_share(input.len(), op));
        self.board.room(input.len()).await;
        self.board.post(input.len(), false, |to, view| {
            view.write(&input[..own.start], to);
            view.write(&input[own.end..], &mut to[own.end..]);
        });
        step
    }

    /// Posts its share of all the inputs in and below its group.
    async fn combine(&mut self, input: &[u8], inputs: Step, op: &Op<'_>) -> Step {
        let (step, len, own) = (self.board.begin(), input.len(), self.own_share(input.len(), op));
        for rank in self.node.group.clone() {
            self.board.view.wait(rank, inputs).await;
        }
        let below = || self.node.below.iter().map(|it| Shares { group: &it.group, step, len, op });
        for shares in below() {
            shares.wait(&self.board.view, &own).await;
        }
        self.board.room(own.len()).await;
        self.board.post(own.len(), false, |result, view| {
            let mut is_last = true;
            for shares in below().rev() {
                let fold = |operand: &[u8], to: &mut [u8]| op.fold(operand, to, is_last);
                shares.read((view, &self.mismatch), &own, result, fold);
                is_last = false;
            }
            for rank in self.node.group.clone().rev() {
                let post = || view.read(rank, inputs).expect("it was waited for");
                let whole =
                    if rank == self.me { input } else { self.mismatch.exactly(post(), len) };
                op.fold(&whole[own.clone()], result, std::mem::take(&mut is_last));
            }
        });
        step
    }

    /// Returns the step in which this rank's group shows the result.
    async fn pass_down(&mut self, len: usize, up: Step, op: &Op<'_>) -> Step {
        let (down, own) = (self.board.begin(), self.own_share(len, op));
        let Some(group) = &self.node.above else { return up };
        let shares = Shares { group, step: if *group == self.top { up } else { down }, len, op };
        shares.wait(&self.board.view, &own).await;
        self.board.room(own.len()).await;
        self.board.post(own.len(), false, |to, view| {
            shares.read((view, &self.mismatch), &own, to, copy);
        });
        down
    }

    async fn collect(&self, group: Range<usize>, step: Step, to: &mut [u8], op: &Op<'_>) {
        let (shares, all) = (Shares { group: &group, step, len: to.len(), op }, 0..to.len());
        shares.wait(&self.board.view, &all).await;
        shares.read((&self.board.view, &self.mismatch), &all, to, copy);
    }
}
