//! Gather, scatter and alltoall, in which each block has one sender and one receiver.
//!
//! Short blocks travel in parcels: on the board within a host, and in one message for each host
//! between them. Long ones then go straight from rank to rank.

#![forbid(unsafe_code)]

use smallvec::SmallVec;

use super::board::{Memory, Step, View};
use super::cost::longest_short;
use super::data::Blocks;
use super::host::{Host, Mismatch};
use super::layout::Layout;
use super::network::{Network, Transfers, all};
use super::parcel::{self, Item};
use super::team::Team;

/// Fills a rank's blocks, and remembers those that are still to come.
struct Inbox<'a, 'b> {
    blocks: &'a mut Blocks<'b>,
    mismatch: &'a Mismatch,
    long: SmallVec<[usize; 8]>,
}

impl<'a, 'b> Inbox<'a, 'b> {
    #[inline(always)]
    fn new(blocks: &'a mut Blocks<'b>, mismatch: &'a Mismatch) -> Self {
        Self { blocks, mismatch, long: SmallVec::new() }
    }

    #[inline(always)]
    fn put(&mut self, from: usize, item: Item<'_>) {
        match item {
            Some(block) => self.mismatch.deliver(block, self.blocks.get_mut(from)),
            None => self.long.push(from),
        }
    }

    fn receive_long<'c, N: Network>(&'c mut self, network: &'c N) -> Transfers<'c, N> {
        self.long.sort_unstable();
        self.blocks
            .several_mut(&self.long)
            .map(|(from, room)| network.receive(from, room))
            .collect()
    }
}

impl<M: Memory> Host<M> {
    /// Begins a step, and posts a parcel of `count` items in it.
    #[inline(always)]
    async fn show_parcel<'a>(
        &mut self,
        count: usize,
        items: impl Iterator<Item = Item<'a>> + Clone,
    ) -> Step {
        let (step, size) = (self.board.begin(), parcel::size(items.clone()));
        self.board.room(size).await;
        self.board.post(size, false, |to, _| _ = parcel::write(count, items, to));
        step
    }

    async fn wait_for_all(&self, step: Step) {
        for local in 0..self.ranks {
            self.board.view.wait(local, step).await;
        }
    }
}

fn posted<M: Memory>(view: &View<M>, local: usize, step: Step) -> &[u8] {
    view.read(local, step).expect("it was waited for").bytes
}

fn other_hosts(layout: &Layout) -> impl Iterator<Item = usize> + Clone {
    (1..layout.hosts()).map(|distance| (layout.host + distance) % layout.hosts())
}

impl<M: Memory> Team<M> {
    /// The root's side of a gather. Without `own`, its block is in place.
    pub async fn gather(
        &mut self,
        network: &impl Network,
        own: Option<&[u8]>,
        blocks: &mut Blocks<'_>,
    ) {
        let Self { layout, host, scratch, mismatch, fragment } = self;
        let (longest, mut inbox) =
            (longest_short(layout, *fragment, layout.fullest), Inbox::new(blocks, mismatch));
        own.inspect(|_| inbox.put(layout.me, own));
        if let Some(host) = host {
            let step = host.board.begin();
            for (local, rank) in layout.on(layout.host).enumerate().filter(|it| it.0 != host.me) {
                inbox.put(rank, parcel::read(host.board.view.wait(local, step).await.bytes, 1, 0));
            }
            host.board.finish();
        }
        for ranks in other_hosts(layout).map(|other| layout.on(other)) {
            let (count, leader) = (ranks.len(), ranks.clone().next().expect("a host has ranks"));
            let bytes = scratch.get(parcel::room(count, longest));
            network.receive(leader, bytes).await;
            ranks
                .enumerate()
                .for_each(|(at, rank)| inbox.put(rank, parcel::read(bytes, count, at)));
        }
        all(inbox.receive_long(network)).await;
    }

    /// Every other rank's side.
    pub async fn contribute(&mut self, network: &impl Network, root: usize, own: &[u8]) {
        let Self { layout, host, scratch, fragment, .. } = self;
        let longest = longest_short(layout, *fragment, layout.fullest);
        let (item, count) = (parcel::item(own, longest), layout.on(layout.host).len());
        let speaks = layout.speaker(layout.host, root) == layout.me;
        let bytes = scratch.get(if speaks { parcel::room(count, longest) } else { 0 });
        let mut size = 0;
        if let Some(host) = host {
            let step = host.show_parcel(1, [item].into_iter()).await;
            if speaks {
                host.wait_for_all(step).await;
                let posts = (0..count).map(|local| posted(&host.board.view, local, step));
                size = parcel::write(count, posts.map(|it| parcel::read(it, 1, 0)), bytes);
            }
            host.finish(own.len().min(longest));
        } else {
            size = parcel::write(1, [item].into_iter(), bytes);
        }
        if speaks {
            network.send(root, &bytes[..size]).await;
        }
        if item.is_none() {
            network.send(root, own).await;
        }
    }

    /// The root's side of a scatter. Without `own`, its block stays in place.
    pub async fn scatter<N: Network>(
        &mut self,
        network: &N,
        blocks: &Blocks<'_>,
        own: Option<&mut [u8]>,
    ) {
        let Self { layout, host, scratch, mismatch, fragment } = self;
        let longest = longest_short(layout, *fragment, layout.fullest);
        let block = |rank| if rank == layout.me { &[] } else { blocks.get(rank) };
        let items = |host| layout.on(host).map(|rank| parcel::item(block(rank), longest));
        let mut room = scratch.get(other_hosts(layout).map(|it| parcel::size(items(it))).sum());
        let mut sends = Transfers::<N>::new();
        for other in other_hosts(layout) {
            let size = parcel::write(layout.on(other).len(), items(other), room);
            let bytes = room.split_off_mut(..size).expect("it was just written");
            sends.push(network.send(layout.leader(other), bytes));
        }
        if let Some(host) = host {
            host.show_parcel(host.ranks, items(layout.host)).await;
            host.finish(0);
        }
        let long = (0..layout.ranks()).filter(|&rank| block(rank).len() > longest);
        sends.extend(long.map(|rank| network.send(rank, block(rank))));
        if let Some(own) = own {
            mismatch.deliver(blocks.get(layout.me), own);
        }
        all(sends).await;
    }

    /// Every other rank's side.
    pub async fn collect(&mut self, network: &impl Network, root: usize, own: &mut [u8]) {
        let Self { layout, host, scratch, mismatch, fragment } = self;
        let (count, speaker) = (layout.on(layout.host).len(), layout.speaker(layout.host, root));
        let mut deliver = |bytes: &[u8]| {
            let item = parcel::read(bytes, count, layout.local(layout.me));
            item.map(|block| mismatch.deliver(block, own)).is_some()
        };
        let arrived = match host {
            Some(host) if speaker != layout.me => {
                let arrived = deliver(host.hear(layout.local(speaker)).await.bytes);
                host.board.finish();
                arrived
            }
            _ => {
                let longest = longest_short(layout, *fragment, layout.fullest);
                let bytes = scratch.get(parcel::room(count, longest));
                network.receive(root, bytes).await;
                if let Some(host) = host {
                    host.show_parcel(count, (0..count).map(|it| parcel::read(bytes, count, it)))
                        .await;
                    host.board.finish();
                }
                deliver(bytes)
            }
        };
        if !arrived {
            network.receive(root, own).await;
        }
    }

    #[inline(always)]
    pub async fn alltoall<N: Network>(
        &mut self,
        network: &N,
        out: &Blocks<'_>,
        back: &mut Blocks<'_>,
    ) {
        let Self { layout, host, scratch, mismatch, fragment } = self;
        let (ranks, longest) = (layout.ranks(), longest_short(layout, *fragment, layout.ranks()));
        let block = |rank| if rank == layout.me { &[] } else { out.get(rank) };
        let item = |rank| parcel::item(block(rank), longest);
        let mut inbox = Inbox::new(back, mismatch);
        let step = match host {
            Some(host) => Some(host.show_parcel(ranks, (0..ranks).map(item)).await),
            None => None,
        };
        inbox.put(layout.me, Some(out.get(layout.me)));
        let mut size = 0;
        if let Some((host, step)) = host.as_ref().zip(step) {
            for (local, rank) in layout.on(layout.host).enumerate().filter(|it| it.0 != host.me) {
                let bytes = host.board.view.wait(local, step).await.bytes;
                inbox.put(rank, parcel::read(bytes, ranks, layout.me));
                size = bytes.len();
            }
        }
        if layout.hosts() > 1 {
            let room = 2 * parcel::room(layout.on(layout.host).len() * ranks, longest);
            let room = scratch.get(if layout.local(layout.me) == 0 { room } else { 0 });
            let across = Across { layout, network, longest };
            across.trade(host.as_mut().zip(step), item, room, &mut inbox).await;
        }
        if let Some(host) = host {
            host.finish(size);
        }
        let long = (1..ranks).map(|it| (layout.me + it) % ranks).filter(|&to| item(to).is_none());
        if !inbox.long.is_empty() || (0..ranks).any(|to| item(to).is_none()) {
            let mut transfers = inbox.receive_long(network);
            transfers.extend(long.map(|to| network.send(to, block(to))));
            all(transfers).await;
        }
    }
}

/// The short blocks of an alltoall that leave their host.
struct Across<'a, N> {
    layout: &'a Layout,
    network: &'a N,
    longest: usize,
}

impl<N: Network> Across<'_, N> {
    /// Leaders trade what their ranks have posted in `step`. Each then posts what came for each.
    async fn trade<'a, M: Memory>(
        &self,
        mut host: Option<(&mut Host<M>, Step)>,
        own: impl Fn(usize) -> Item<'a>,
        room: &mut [u8],
        inbox: &mut Inbox<'_, '_>,
    ) {
        let Self { layout, network, longest } = *self;
        let (here, me) = (layout.on(layout.host).len(), layout.local(layout.me));
        let remote = other_hosts(layout).flat_map(|other| layout.on(other));
        let (count, pairs) = (layout.ranks() - here, |other| here * layout.on(other).len());
        if let Some((host, _)) = host.as_mut().filter(|_| me != 0) {
            for local in 1..here {
                host.board.finish();
                let step = host.board.begin();
                if local == me {
                    let bytes = host.board.view.wait(0, step).await.bytes;
                    let ranks = remote.clone().enumerate();
                    ranks.for_each(|(at, rank)| inbox.put(rank, parcel::read(bytes, count, at)));
                }
            }
            return;
        }
        let (mut leaving, arriving) = room.split_at_mut(room.len() / 2);
        let (mut transfers, mut free) = (Transfers::<N>::new(), &mut *arriving);
        for other in other_hosts(layout) {
            let room = free.split_off_mut(..parcel::room(pairs(other), longest));
            transfers.push(network.receive(layout.leader(other), room.expect("it holds all")));
        }
        for other in other_hosts(layout) {
            let item = |from, to| match &host {
                Some((host, step)) => {
                    parcel::read(posted(&host.board.view, from, *step), layout.ranks(), to)
                }
                None => own(to),
            };
            let items = layout.on(other).flat_map(|to| (0..here).map(move |from| item(from, to)));
            let size = parcel::write(pairs(other), items, leaving);
            let bytes = leaving.split_off_mut(..size).expect("it was just written");
            transfers.push(network.send(layout.leader(other), bytes));
        }
        all(transfers).await;
        let arrived = &*arriving;
        let items = |local: usize| {
            let parcels = other_hosts(layout).scan(0, move |start, other| {
                let bytes = &arrived[*start..];
                *start += parcel::room(pairs(other), longest);
                Some((bytes, layout.on(other).len()))
            });
            parcels.flat_map(move |(bytes, there)| {
                (0..there).map(move |from| parcel::read(bytes, here * there, local * there + from))
            })
        };
        if let Some((host, _)) = host {
            for local in 1..here {
                host.board.finish();
                host.show_parcel(count, items(local)).await;
            }
        }
        remote.zip(items(0)).for_each(|(rank, item)| inbox.put(rank, item));
    }
}
