//! The ranks of a communicator, and their barrier, broadcast and reductions.
//!
//! Between hosts, data moves in segments. While one is on the network, the host's ranks combine
//! the next and read the last.

#![forbid(unsafe_code)]

use super::board::{Memory, Onlooker};
use super::cost::{self, Exchange, Kind, Pipeline};
use super::data::{Op, Operands, chunk, copy};
use super::host::{Host, Mismatch, To};
use super::layout::Layout;
use super::network::{Leaders, Network, Transfers, all, family, join};

/// Memory for data on its way, of which a little is kept between collectives.
#[derive(Default)]
pub(super) struct Scratch(Vec<u8>);

impl Scratch {
    const KEPT: usize = 1 << 20;

    pub fn get(&mut self, len: usize) -> &mut [u8] {
        if self.0.len() < len {
            self.0 = vec![0; len];
        }
        &mut self.0[..len]
    }
}

/// One rank's share in a sequence of collectives. All ranks run the same ones in the same order,
/// one at a time, each between [`enter`](Self::enter) and [`leave`](Self::leave).
pub struct Team<M> {
    pub layout: Layout,
    /// `None` where this rank is alone.
    pub(super) host: Option<Host<M>>,
    /// The same on all hosts.
    pub(super) fragment: usize,
    pub(super) scratch: Scratch,
    pub(super) mismatch: Mismatch,
}

/// The ranks gave lengths that do not agree.
#[derive(Debug, PartialEq, Eq)]
pub struct Truncated;

pub(super) fn leaders<'a, N>(
    layout: &'a Layout,
    network: &'a N,
    root: usize,
) -> Leaders<'a, N, impl Fn(usize) -> usize> {
    let rank_of = move |host| layout.speaker(host, root);
    Leaders { network, hosts: layout.hosts(), me: layout.host, rank_of }
}

/// [`Host::reduce`], on a host of any size.
async fn reduce_on<M: Memory>(
    host: &mut Option<Host<M>>,
    root: usize,
    data: Operands<'_>,
    op: Op<'_>,
) {
    match (host, data.input) {
        (Some(host), _) => host.reduce(To::One(root), data, op).await,
        (None, Some(input)) => copy(input, data.output),
        (None, None) => {}
    }
}

/// A broadcast, on a host of any size.
pub(super) async fn spread<M: Memory>(host: &mut Option<Host<M>>, root: usize, data: &mut [u8]) {
    match host {
        Some(host) if host.me == root => host.give(data).await,
        Some(host) => host.take(root, data).await,
        None => {}
    }
}

impl<M: Memory> Team<M> {
    /// Whether any ranks share memory. If not, the team is no better than other messages.
    pub fn shares_memory(&self) -> bool {
        self.layout.fullest > 1
    }

    /// Whether it is right and worth while to run this here. All ranks answer alike.
    #[inline(always)]
    pub fn takes(&self, kind: Kind) -> bool {
        let is_flat = self.layout.hosts() == 1 && self.host.as_ref().is_none_or(|it| it.is_flat);
        cost::pays(&self.layout, self.fragment, is_flat, kind)
    }

    /// Has waits for this host's ranks look so many times more before they give way.
    pub fn set_patience(&mut self, looks: u32) {
        if let Some(host) = &mut self.host {
            host.board.view.patience = looks;
        }
    }

    pub fn onlooker(&self) -> Option<Onlooker<M>>
    where
        M: Clone,
    {
        self.host.as_ref().map(|host| host.board.onlooker())
    }

    #[inline(always)]
    pub fn enter(&mut self) {
        if let Some(host) = &mut self.host {
            host.board.enter();
        }
    }

    #[inline(always)]
    pub fn leave(&mut self) -> Result<(), Truncated> {
        if self.scratch.0.len() > Scratch::KEPT {
            self.scratch = Scratch::default();
        }
        let on_host = self.host.as_ref().is_some_and(|host| host.mismatch.0.take());
        if on_host | self.mismatch.0.take() { Err(Truncated) } else { Ok(()) }
    }

    /// The host, if it has all the ranks.
    #[inline(always)]
    pub(super) fn only_host(&mut self) -> Option<&mut Host<M>> {
        self.host.as_mut().filter(|_| self.layout.hosts() == 1)
    }

    #[inline(always)]
    pub async fn barrier(&mut self, network: &impl Network) {
        self.allreduce(network, Operands { input: Some(&[]), output: &mut [] }, Op::NONE).await;
    }

    #[inline(always)]
    pub async fn allreduce(&mut self, network: &impl Network, data: Operands<'_>, op: Op<'_>) {
        match self.only_host() {
            Some(host) => host.reduce(To::All, data, op).await,
            None => self.allreduce_across(network, data, op).await,
        }
    }

    async fn allreduce_across(&mut self, network: &impl Network, data: Operands<'_>, op: Op<'_>) {
        let Self { layout, host, scratch, .. } = self;
        let (Operands { input, output }, hosts) = (data, layout.hosts());
        let len = output.len();
        let segment = op.whole(cost::allreduce_segment(hosts, len, op.commutes) + op.element - 1);
        let how = Exchange::best(hosts, segment.min(len), op.commutes);
        let (leaders, leads) = (leaders(layout, network, 0), layout.local(layout.me) == 0);
        let spare = scratch.get(if leads { segment.min(len) } else { 0 });
        let mut segments = output.chunks_mut(segment).chain((len == 0).then_some(&mut [][..]));
        let (mut crossing, mut arrived) = (None::<&mut [u8]>, None::<&mut [u8]>);
        for index in 0..len.div_ceil(segment).max(1) + 2 {
            let mut fresh = segments.next();
            let within = async {
                if let Some(output) = fresh.as_deref_mut() {
                    let input = input.map(|input| &input[chunk(len, segment, index)]);
                    reduce_on(host, 0, Operands { input, output }, op).await;
                }
                if let Some(result) = arrived {
                    spread(host, 0, result).await;
                }
            };
            let between = async {
                if let Some(data) = crossing.as_deref_mut().filter(|_| leads) {
                    leaders.allreduce(how, data, &mut spare[..data.len()], op).await;
                }
            };
            join(between, within).await;
            (arrived, crossing) = (crossing, fresh);
        }
    }

    /// The root's side of a broadcast.
    #[inline(always)]
    pub async fn give(&mut self, network: &impl Network, data: &[u8]) {
        match self.only_host() {
            Some(host) => host.give(data).await,
            None => self.give_across(network, data).await,
        }
    }

    /// Every other rank's side.
    #[inline(always)]
    pub async fn take(&mut self, network: &impl Network, root: usize, data: &mut [u8]) {
        let local = self.layout.local(root);
        match self.only_host() {
            Some(host) => host.take(local, data).await,
            None => self.take_across(network, root, data).await,
        }
    }

    async fn give_across<N: Network>(&mut self, network: &N, data: &[u8]) {
        let Self { layout, host, .. } = self;
        let Pipeline { fanout, segment } = Pipeline::best(layout.hosts(), data.len(), false);
        let leaders = leaders(layout, network, layout.me);
        let (_, children) = family(fanout, leaders.hosts, leaders.me, leaders.me);
        for part in data.chunks(segment) {
            let sends: Transfers<N> = children.iter().map(|&to| leaders.send(to, part)).collect();
            if let Some(host) = host {
                host.give(part).await;
            }
            all(sends).await;
        }
    }

    async fn take_across<N: Network>(&mut self, network: &N, root: usize, data: &mut [u8]) {
        let Self { layout, host, .. } = self;
        let Pipeline { fanout, segment } = Pipeline::best(layout.hosts(), data.len(), false);
        let speaker = layout.speaker(layout.host, root);
        if speaker != layout.me {
            for part in data.chunks_mut(segment) {
                spread(host, layout.local(speaker), part).await;
            }
            return;
        }
        let leaders = leaders(layout, network, root);
        let (parent, children) = family(fanout, leaders.hosts, layout.host_of(root), leaders.me);
        let (parent, mut arrived) = (parent.expect("the root is elsewhere"), None::<&[u8]>);
        for mut next in data.chunks_mut(segment).map(Some).chain([None]) {
            let mut transfers = Transfers::<N>::new();
            transfers.extend(next.as_deref_mut().map(|room| leaders.receive(parent, room)));
            if let Some(part) = arrived {
                transfers.extend(children.iter().map(|&to| leaders.send(to, part)));
                if let Some(host) = host {
                    host.give(part).await;
                }
            }
            all(transfers).await;
            arrived = next.map(|part| &*part);
        }
    }

    #[inline(always)]
    pub async fn reduce(
        &mut self,
        network: &impl Network,
        root: usize,
        data: Operands<'_>,
        op: Op<'_>,
    ) {
        let local = self.layout.local(root);
        match self.only_host() {
            Some(host) => host.reduce(To::One(local), data, op).await,
            None => self.reduce_across(network, root, data, op).await,
        }
    }

    /// A speaker has three segments in hand: its host's, its children's, and the one that leaves.
    async fn reduce_across(
        &mut self,
        network: &impl Network,
        root: usize,
        data: Operands<'_>,
        op: Op<'_>,
    ) {
        let Self { layout, host, scratch, .. } = self;
        let len = data.input().len();
        let Pipeline { fanout, segment } = Pipeline::best(layout.hosts(), len, !op.commutes);
        let (segment, speaker) =
            (op.whole(segment + op.element - 1), layout.speaker(layout.host, root));
        if speaker != layout.me {
            for part in data.input().chunks(segment) {
                let data = Operands { input: Some(part), output: &mut [] };
                reduce_on(host, layout.local(speaker), data, op).await;
            }
            return;
        }
        let leaders = leaders(layout, network, root);
        let (parent, children) = family(fanout, leaders.hosts, layout.host_of(root), leaders.me);
        let mut buffers = scratch.get(4 * segment).chunks_mut(segment);
        let [mut fresh, mut merging, mut leaving, theirs] =
            std::array::from_fn(|_| buffers.next().expect("there are four"));
        for index in 0..len.div_ceil(segment) + 2 {
            let range = |age| index.checked_sub(age).map_or(0..0, |it| chunk(len, segment, it));
            let (merged, left) = (range(1).len(), &leaving[..range(2).len()]);
            let send = parent.filter(|_| !left.is_empty()).map(|to| leaders.send(to, left));
            let between = async {
                for &child in children.iter().rev().filter(|_| merged > 0) {
                    leaders.receive(child, &mut theirs[..merged]).await;
                    let is_left = op.commutes || child < leaders.me;
                    op.merge(&mut merging[..merged], &mut theirs[..merged], is_left);
                }
            };
            let within = async {
                let input = &data.input()[range(0)];
                if !input.is_empty() {
                    let data = Operands { input: Some(input), output: &mut fresh[..input.len()] };
                    reduce_on(host, layout.local(speaker), data, op).await;
                }
            };
            join(between, within).await;
            all(send).await;
            if parent.is_none() {
                copy(left, &mut data.output[range(2)]);
            }
            (fresh, merging, leaving) = (leaving, fresh, merging);
        }
    }

    /// Combines the whole inputs, and puts this rank's `own` bytes of that at the output's front.
    pub async fn reduce_scatter(
        &mut self,
        network: &impl Network,
        data: Operands<'_>,
        own: std::ops::Range<usize>,
        op: Op<'_>,
    ) {
        let mut whole = SmallBuffer::from_elem(0, data.input().len().div_ceil(16));
        let whole = &mut zerocopy::IntoBytes::as_mut_bytes(&mut whole[..])[..data.input().len()];
        self.allreduce(network, Operands { input: Some(data.input()), output: whole }, op).await;
        copy(&whole[own], data.output);
    }
}

/// Aligned for any element.
type SmallBuffer = smallvec::SmallVec<[u128; 16]>;
