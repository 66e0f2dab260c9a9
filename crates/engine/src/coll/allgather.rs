//! Allgather, with blocks of any lengths.

#![forbid(unsafe_code)]

use smallvec::SmallVec;

use super::board::Memory;
use super::cost;
use super::data::{Blocks, chunk, copy};
use super::host::Host;
use super::layout::Layout;
use super::network::{Network, join};
use super::team::{Team, leaders, spread};

impl<M: Memory> Host<M> {
    /// Every rank shows its block, and those that `read` copy the others'.
    #[inline(always)]
    async fn trade(
        &mut self,
        layout: &Layout,
        own: Option<&[u8]>,
        blocks: &mut Blocks<'_>,
        reads: bool,
    ) {
        let longest = layout.on(layout.host).map(|rank| blocks.get(rank).len()).max().unwrap_or(0);
        let (fragment, mut index) = (cost::fragment(longest, self.fragment), 0);
        loop {
            let block = own.unwrap_or(blocks.get(layout.me));
            let step = self.show(&block[chunk(block.len(), fragment, index)], false).await;
            for (local, rank) in layout.on(layout.host).enumerate().filter(|_| reads) {
                let to = blocks.get_mut(rank);
                let range = chunk(to.len(), fragment, index);
                let part = match own {
                    _ if local != self.me => self.board.view.wait(local, step).await.bytes,
                    Some(own) => &own[chunk(own.len(), fragment, index)],
                    None => continue,
                };
                self.mismatch.deliver(part, &mut to[range]);
            }
            index += 1;
            if index * fragment >= longest {
                return self.finish(longest);
            }
            self.board.finish();
        }
    }
}

/// Copies the blocks of `ranks` to `bytes`, one after the other.
fn pack(blocks: &Blocks<'_>, ranks: impl Iterator<Item = usize>, mut bytes: &mut [u8]) {
    for block in ranks.map(|rank| blocks.get(rank)) {
        copy(block, bytes.split_off_mut(..block.len()).expect("there is room for all"));
    }
}

fn unpack(mut bytes: &[u8], ranks: impl Iterator<Item = usize>, blocks: &mut Blocks<'_>) {
    for rank in ranks {
        let to = blocks.get_mut(rank);
        copy(bytes.split_off(..to.len()).expect("it holds them all"), to);
    }
}

impl<M: Memory> Team<M> {
    /// Without `own`, this rank's block is in place.
    #[inline(always)]
    pub async fn allgather(
        &mut self,
        network: &impl Network,
        own: Option<&[u8]>,
        blocks: &mut Blocks<'_>,
    ) {
        match &mut self.host {
            Some(host) if self.layout.hosts() == 1 && host.is_flat => {
                host.trade(&self.layout, own, blocks, true).await;
            }
            _ => self.allgather_by_leaders(network, own, blocks).await,
        }
    }

    async fn allgather_by_leaders(
        &mut self,
        network: &impl Network,
        own: Option<&[u8]>,
        blocks: &mut Blocks<'_>,
    ) {
        let Self { layout, host, scratch, mismatch, .. } = self;
        let (leaders, leads) = (leaders(layout, network, 0), layout.local(layout.me) == 0);
        match (&mut *host, own) {
            (Some(host), _) => host.trade(layout, own, blocks, leads).await,
            (None, Some(own)) => mismatch.deliver(own, blocks.get_mut(layout.me)),
            (None, None) => {}
        }
        // The hosts are taken from this one on.
        let (hosts, ranks) = (layout.hosts(), |index| layout.on(leaders.after(index)));
        let mut ends = SmallVec::<[usize; 16]>::from_elem(0, hosts + 1);
        for index in 0..hosts {
            ends[index + 1] =
                ends[index] + ranks(index).map(|it| blocks.get(it).len()).sum::<usize>();
        }
        if !cost::gathers_in_a_ring(hosts, ends[hosts]) {
            let whole = scratch.get(ends[hosts]);
            if leads {
                pack(blocks, ranks(0), whole);
                leaders.allgather(whole, |count| ends[count]).await;
            }
            spread(host, 0, whole).await;
            return unpack(whole, (0..hosts).flat_map(ranks), blocks);
        }
        let len = |index: usize| ends.get(index + 1).map_or(0, |end| end - ends[index]);
        let longest = (0..hosts).map(len).max().unwrap_or(0);
        let (mut current, mut next) = scratch.get(2 * longest).split_at_mut(longest);
        if leads {
            pack(blocks, ranks(0), current);
        }
        for index in 0..hosts {
            if let Some(host) = host.as_mut().filter(|_| !leads) {
                host.take(0, &mut current[..len(index)]).await;
            }
            let (bytes, room) = (&current[..len(index)], &mut next[..len(index + 1)]);
            let between = async {
                if leads && index + 1 < hosts {
                    leaders.shift(leaders.before(1), bytes, leaders.after(1), room).await;
                }
            };
            let within = async {
                if let Some(host) = host.as_mut().filter(|_| leads) {
                    host.give(bytes).await;
                }
                unpack(bytes, ranks(index), blocks);
            };
            join(between, within).await;
            (current, next) = (next, current);
        }
    }
}
