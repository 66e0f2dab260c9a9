//! The choice of algorithms and sizes. It uses only what all ranks know alike, and no choice
//! affects whether a result is right.

#![forbid(unsafe_code)]

use super::board::Geometry;
use super::layout::Layout;
use super::tree::FAN;

pub const SMALLEST_FRAGMENT: usize = 4 << 10;
pub const LARGEST_FRAGMENT: usize = 32 << 10;
/// The most bytes of a post whose lines are taken over ahead of time.
pub const PREFETCHED: usize = 4 << 10;

pub const fn geometry(fragment: usize) -> Geometry {
    Geometry { slots: 256, fragment }
}

/// The fragments in which `len` bytes cross a host. Short ones let a reader start early.
#[inline(always)]
pub fn fragment(len: usize, longest: usize) -> usize {
    if len <= 128 << 10 { longest.min(8 << 10) } else { longest }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Within {
    Direct,
    Tree,
    Shares,
}

/// Shares spare each rank all but two passes over the data, and cost a second wait, which on a
/// crowded host is a turn of the scheduler. Many ranks that each read all others take longer than that.
#[inline(always)]
pub fn within(ranks: usize, len: usize, is_flat: bool, is_crowded: bool) -> Within {
    let wait = if is_crowded && ranks <= FAN { 32 << 10 } else { 4 << 10 };
    let by_tree = if is_crowded { SMALLEST_FRAGMENT } else { 1 << 10 };
    if is_flat && (ranks - 2) * len <= wait {
        Within::Direct
    } else if ranks > FAN && len <= by_tree {
        Within::Tree
    } else {
        Within::Shares
    }
}

/// Costs between hosts are in the time that a byte takes on the wire. A message's latency is worth
/// about this many, on TCP (8 µs at 2 GB/s) as on InfiniBand (1.4 µs at 12 GB/s).
pub const LATENCY: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exchange {
    /// Recursive doubling: all the data in each of few rounds.
    Doubling,
    /// Recursive halving and then doubling.
    Halving,
    /// It needs an operation that commutes.
    Ring,
}

impl Exchange {
    pub const ALL: [Self; 3] = [Self::Doubling, Self::Halving, Self::Ring];

    /// Hosts beyond a power of two hand their data to a neighbour, and get the result back.
    pub fn cost(self, hosts: usize, len: usize) -> usize {
        let rounds = hosts.ilog2() as usize;
        let extra = if hosts.is_power_of_two() { 0 } else { 2 * (LATENCY + len) };
        match self {
            Self::Doubling => extra + rounds * (LATENCY + len),
            Self::Halving => extra + 2 * (rounds * LATENCY + len - (len >> rounds)),
            Self::Ring => 2 * (hosts - 1) * (LATENCY + len / hosts),
        }
    }

    pub fn best(hosts: usize, len: usize, commutes: bool) -> Self {
        let allowed = Self::ALL.into_iter().filter(|&it| commutes || it != Self::Ring);
        allowed.min_by_key(|it| it.cost(hosts, len)).expect("two need nothing")
    }
}

/// The segments of an allreduce between hosts. Each pays the latencies again, while the hosts'
/// own steps hide behind the network for all but one.
pub fn allreduce_segment(hosts: usize, len: usize, commutes: bool) -> usize {
    let cost = |&segments: &usize| {
        let segment = len.div_ceil(segments);
        segments * Exchange::best(hosts, segment, commutes).cost(hosts, segment) + segment
    };
    let choices = (0..).map(|power| 1 << power).take_while(|&it| it == 1 || len / it >= LATENCY);
    len.div_ceil(choices.min_by_key(cost).expect("one segment is a choice"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fanout {
    /// The only one that keeps the order of the hosts.
    Binomial,
    Binary,
    Chain,
}

/// How a broadcast or a reduction flows between hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pipeline {
    pub fanout: Fanout,
    pub segment: usize,
}

impl Pipeline {
    /// The first segment crosses the tree, and the others follow at the pace of its busiest host.
    /// Only one segment's pass through a host's memory is not hidden.
    pub fn cost(self, hosts: usize, len: usize) -> usize {
        let levels = hosts.next_power_of_two().ilog2() as usize;
        let (depth, copies, children) = match self.fanout {
            Fanout::Binomial => (levels, levels, levels),
            Fanout::Binary => (hosts.ilog2() as usize, 2 * hosts.ilog2() as usize, 2),
            Fanout::Chain => (hosts - 1, hosts - 1, 1),
        };
        let later = len.div_ceil(self.segment).saturating_sub(1);
        let first = depth * LATENCY + copies * self.segment + self.segment / 2;
        first + later * (LATENCY + children * self.segment)
    }

    pub fn choices(len: usize, in_order: bool) -> impl Iterator<Item = Self> {
        let fanouts = [Fanout::Binomial, Fanout::Binary, Fanout::Chain];
        let counts =
            (0..).map(|power| 1 << power).take_while(move |&it| it == 1 || len / it >= LATENCY);
        counts.flat_map(move |segments: usize| {
            let segment = len.div_ceil(segments).max(1);
            let fanouts = fanouts.into_iter().take(if in_order { 1 } else { 3 });
            fanouts.map(move |fanout| Self { fanout, segment })
        })
    }

    pub fn best(hosts: usize, len: usize, in_order: bool) -> Self {
        let choices = Self::choices(len, in_order);
        choices.min_by_key(|it| it.cost(hosts, len)).expect("one segment is a choice")
    }
}

/// Whether an allgather between hosts goes round a ring, whose many latencies the hosts' own
/// steps then outweigh.
pub fn gathers_in_a_ring(hosts: usize, total: usize) -> bool {
    total / hosts >= 4 * LATENCY
}

/// The longest block that travels with others, where `blocks` share a fragment. Between hosts each
/// is copied more often, and a longer one is better off in a message of its own.
pub fn longest_short(layout: &Layout, fragment: usize, blocks: usize) -> usize {
    let longest = (fragment / blocks).saturating_sub(4);
    if layout.hosts() == 1 { longest } else { longest.min(1 << 10) }
}

/// The kinds of collective, with their bytes where all ranks know them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Bcast,
    Reduce {
        commutes: bool,
    },
    /// With the bytes of all blocks.
    ReduceScatter {
        commutes: bool,
        total: usize,
    },
    Allgather {
        total: usize,
    },
    /// A gather or a scatter, with the bytes of one block.
    Rooted(Option<usize>),
    Alltoall(Option<usize>),
}

/// Whether a team does better at this than messages between its ranks would. It `is_flat` if all
/// its ranks read each other directly.
#[inline(always)]
pub fn pays(layout: &Layout, fragment: usize, is_flat: bool, kind: Kind) -> bool {
    let is_short = |block: Option<usize>, blocks| {
        let longest = longest_short(layout, fragment, blocks);
        block.unwrap_or(8) <= longest
    };
    match kind {
        Kind::Bcast => true,
        Kind::Reduce { commutes } => commutes || layout.is_in_rank_order,
        // Every rank gets the whole result, which only latency repays.
        Kind::ReduceScatter { commutes, total } => {
            total <= 16 << 10 && (commutes || layout.is_in_rank_order)
        }
        // Where ranks cannot read each other, a leader copies everything twice more.
        Kind::Allgather { total } => is_flat || total <= 1 << 20 || layout.hosts() > 1,
        // The root exchanges a message with every host.
        Kind::Rooted(block) if is_short(block, layout.fullest) => {
            block.is_none() || layout.hosts() <= 64
        }
        // Or with every rank, which costs no more than a tree if they are few or its link is the
        // limit. That also avoids coll/han, which reads the root's own block with the wrong datatype.
        Kind::Rooted(block) => {
            layout.hosts() > 1 && (layout.ranks() <= 64 || block >= Some(8 << 10))
        }
        // Every rank of a host reads every other, and every host sends to every other.
        Kind::Alltoall(block) => {
            let are_few = is_flat || layout.fullest <= 4 * FAN && layout.hosts() <= 32;
            are_few && is_short(block, layout.ranks())
        }
    }
}
