mod counts;
mod results;
mod simulation;
mod trees;

use simulation::World;

use super::tree::Place;

/// Hosts with these numbers of ranks, which are not bound.
fn flat(sizes: &[usize]) -> World {
    World::new((0..).zip(sizes).flat_map(|(host, &size)| vec![(host, [0; 3]); size]))
}

/// Ranks in order over sockets, NUMA nodes in each socket, and caches in each node.
fn spread(ranks: usize, [sockets, nodes, caches]: [u16; 3]) -> Vec<Place> {
    let domain = |rank: usize, count: u16| (rank * usize::from(count) / ranks) as u16;
    let counts = [sockets, sockets * nodes, sockets * nodes * caches];
    (0..ranks).map(|rank| counts.map(|count| domain(rank, count))).collect()
}
