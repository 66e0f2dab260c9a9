//! Which ranks of a communicator share a host.

#![forbid(unsafe_code)]

use rustc_hash::FxHashMap;

use super::tree::{self, Place};

/// Every rank has the same, but for `me` and `host`.
pub struct Layout {
    /// The ranks, host by host, each host's in the order of its tree. Hosts are in the order of
    /// their lowest ranks.
    order: Box<[u32]>,
    /// Where each host starts in `order`, and the end.
    starts: Box<[u32]>,
    /// The host and the local rank of each rank.
    homes: Box<[(u32, u32)]>,
    pub me: usize,
    pub host: usize,
    /// The ranks on the fullest host.
    pub fullest: usize,
    /// Whether combining by hosts and trees keeps the order of the ranks.
    pub is_in_rank_order: bool,
}

impl Layout {
    /// Ranks with equal keys share a host. One without a key is alone.
    pub fn new(ranks: &[(Option<u64>, Place)], me: usize) -> Self {
        let (mut hosts, mut known) = (Vec::<Vec<u32>>::new(), FxHashMap::default());
        for (rank, (key, _)) in (0..).zip(ranks) {
            let host = key.map_or(hosts.len(), |key| *known.entry(key).or_insert(hosts.len()));
            hosts.resize_with(hosts.len().max(host + 1), Vec::new);
            hosts[host].push(rank);
        }
        let (mut order, mut starts) = (Vec::with_capacity(ranks.len()), vec![0]);
        let mut homes = vec![(0, 0); ranks.len()];
        for (host, members) in (0..).zip(&hosts) {
            let local = match &members[..] {
                [_] => vec![0],
                _ => tree::order(&Vec::from_iter(members.iter().map(|&it| ranks[it as usize].1))),
            };
            for (local, index) in (0..).zip(local) {
                homes[members[index] as usize] = (host, local);
                order.push(members[index]);
            }
            starts.push(order.len() as u32);
        }
        Self {
            me,
            host: homes[me].0 as usize,
            fullest: hosts.iter().map(Vec::len).max().unwrap_or(0),
            is_in_rank_order: order.is_sorted(),
            order: order.into(),
            starts: starts.into(),
            homes: homes.into(),
        }
    }

    #[inline(always)]
    pub fn ranks(&self) -> usize {
        self.order.len()
    }

    #[inline(always)]
    pub fn hosts(&self) -> usize {
        self.starts.len() - 1
    }

    /// The ranks of `host`, by local rank. The first is its leader.
    #[inline]
    pub fn on(&self, host: usize) -> impl ExactSizeIterator<Item = usize> + Clone {
        let ranks = &self.order[self.starts[host] as usize..self.starts[host + 1] as usize];
        ranks.iter().map(|&rank| rank as usize)
    }

    #[inline(always)]
    pub fn leader(&self, host: usize) -> usize {
        self.order[self.starts[host] as usize] as usize
    }

    #[inline(always)]
    pub fn host_of(&self, rank: usize) -> usize {
        self.homes[rank].0 as usize
    }

    #[inline(always)]
    pub fn local(&self, rank: usize) -> usize {
        self.homes[rank].1 as usize
    }

    /// Who speaks for `host` in a collective that has a root.
    #[inline]
    pub fn speaker(&self, host: usize, root: usize) -> usize {
        if self.host_of(root) == host { root } else { self.leader(host) }
    }
}
