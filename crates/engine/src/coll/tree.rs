//! The tree of a host's ranks, which follows its sockets, NUMA nodes and caches.
//!
//! Ranks form groups of at most [`FAN`], and the groups form a tree. Each subtree is a run of
//! local ranks that starts with its own group, so that going through it keeps their order.

#![forbid(unsafe_code)]

use std::ops::Range;

pub use ferrule_base::place::{ANYWHERE, Place};
use rustc_hash::FxHashMap;

/// The most ranks in a group, and the most branches at one level.
pub const FAN: usize = 8;

/// The order of a host's ranks in which those of one place are together, and that otherwise stays.
pub fn order(places: &[Place]) -> Vec<usize> {
    let mut first = FxHashMap::default();
    let mut key = |index: usize, depth| *first.entry(&places[index][..depth]).or_insert(index);
    let mut keys: Vec<_> =
        (0..places.len()).map(|at| ([key(at, 1), key(at, 2), key(at, 3)], at)).collect();
    if places.len() > FAN {
        keys.sort_unstable();
    }
    keys.into_iter().map(|(_, index)| index).collect()
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Branch {
    pub group: Range<usize>,
    /// The end of the ranks in and below the group.
    pub end: usize,
}

/// One rank's surroundings in the tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub group: Range<usize>,
    pub above: Option<Range<usize>>,
    /// In the order of their ranks.
    pub below: Vec<Branch>,
}

/// The groups of ranks with these places, which are in [`order`]. The first is the top.
pub fn groups(places: &[Place]) -> Vec<Node> {
    let mut nodes = Vec::new();
    grow(places, 0..places.len(), &mut nodes);
    nodes
}

fn grow(places: &[Place], ranks: Range<usize>, nodes: &mut Vec<Node>) {
    if ranks.len() <= FAN {
        return nodes.push(Node { group: ranks, above: None, below: Vec::new() });
    }
    let top = nodes.len();
    for part in split(places, ranks) {
        let index = nodes.len();
        grow(places, part.clone(), nodes);
        if index != top {
            nodes[index].above = Some(nodes[top].group.clone());
            let branch = Branch { group: nodes[index].group.clone(), end: part.end };
            nodes[top].below.push(branch);
        }
    }
}

/// Cuts `ranks` into two to [`FAN`] parts, along the widest boundary that lies within them.
fn split(places: &[Place], ranks: Range<usize>) -> Vec<Range<usize>> {
    let starts_at = |depth: usize| {
        let differs =
            |&at: &usize| at == ranks.start || places[at][..depth] != places[at - 1][..depth];
        Some(ranks.clone().filter(differs).collect::<Vec<_>>()).filter(|starts| starts.len() > 1)
    };
    let starts = (1..=3).find_map(starts_at).unwrap_or_else(|| ranks.clone().collect());
    let parts = starts.len().min(ranks.len().div_ceil(FAN).max(2));
    let parts = if starts.len() <= FAN { starts.len() } else { parts.min(FAN) };
    let start = |part: usize| starts.get(part * starts.len() / parts).copied().unwrap_or(ranks.end);
    (0..parts).map(|part| start(part)..start(part + 1)).collect()
}

impl Node {
    /// Where each group's first rank speaks for it: the rank that `me` reports to.
    pub fn parent(&self, me: usize) -> Option<usize> {
        let above = || self.above.as_ref().map(|above| above.start);
        if me == self.group.start { above() } else { Some(self.group.start) }
    }

    /// The ranks that report to `me`, in order.
    pub fn children(&self, me: usize) -> impl DoubleEndedIterator<Item = usize> + Clone {
        let speaks = me == self.group.start;
        let members = me + 1..if speaks { self.group.end } else { 0 };
        let below = if speaks { &self.below[..] } else { &[] };
        members.chain(below.iter().map(|branch| branch.group.start))
    }

    /// The neighbour of `me` on the way to `root`, and whether it has any other.
    pub fn towards(&self, me: usize, root: usize) -> (usize, bool) {
        if me != self.group.start {
            return (self.group.start, false);
        }
        let leads_there = |branch: &&Branch| (branch.group.start..branch.end).contains(&root);
        let next = match self.below.iter().find(leads_there) {
            Some(branch) => branch.group.start,
            None if self.group.contains(&root) => root,
            None => self.parent(me).expect("the top has all ranks below it"),
        };
        (next, self.children(me).chain(self.parent(me)).any(|other| other != next))
    }
}
