//! The trees, on made-up hosts.

use super::spread;
use crate::coll::tree::{FAN, groups, order};

#[test]
fn a_tree_reaches_every_rank_and_crosses_each_boundary_once() {
    let shapes = [[1, 1, 1], [2, 1, 1], [2, 2, 1], [1, 4, 2], [2, 4, 3], [2, 1, 12]];
    for (ranks, shape) in
        [9, 17, 64, 96, 130, 384, 512].into_iter().flat_map(|n| shapes.map(|it| (n, it)))
    {
        // Consecutive ranks are dealt to the sockets in turn.
        let bound = spread(ranks, shape);
        let dealt: Vec<_> =
            (0..ranks).map(|at| bound[at / 2 + at % 2 * ranks.div_ceil(2)]).collect();
        let places: Vec<_> = order(&dealt).into_iter().map(|at| dealt[at]).collect();
        let nodes = groups(&places);
        let node = |rank| nodes.iter().find(|node| node.group.contains(&rank)).unwrap();
        assert!(nodes.iter().flat_map(|node| node.group.clone()).eq(0..ranks));
        assert!(nodes.iter().all(|node| node.group.len() <= FAN));
        for rank in 0..ranks {
            assert!(node(rank).children(rank).all(|child| node(child).parent(child) == Some(rank)));
            assert!(node(rank).children(rank).count() <= 3 * FAN);
            let way = |to| {
                let next = move |&at: &usize| (at != to).then(|| node(at).towards(at, to).0);
                std::iter::successors(Some(rank), next).take(20).count() - 1
            };
            assert!(way(0) <= 5 && way(ranks - 1) <= 10, "{ranks} on {shape:?}");
        }
        let edges =
            || (1..ranks).map(|rank| (places[rank], places[node(rank).parent(rank).unwrap()]));
        for depth in 1..=3 {
            let domains = usize::from(shape[..depth].iter().product::<u16>());
            let crossings = edges().filter(|(a, b)| a[..depth] != b[..depth]).count();
            // A group is not cut up where few ranks are in each domain.
            assert!(crossings == domains - 1 || ranks / domains <= FAN / 2, "{ranks} on {shape:?}");
        }
    }
}
