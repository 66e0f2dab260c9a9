//! Every collective against a naive result.

use proptest::prelude::*;

use super::simulation::{Mapped, Rank, World};
use super::{flat, spread};
use crate::coll::{Blocks, Kind, Op, Operands, Team, Truncated};

/// Elements of 12 bytes: maps `x -> a x + b`, whose composition does not commute, and a sum.
fn compose(left: &[u8], right: &mut [u8]) {
    let word =
        |bytes: &[u8], at: usize| u32::from_ne_bytes(*bytes[4 * at..].first_chunk().unwrap());
    for (l, r) in left.chunks_exact(12).zip(right.chunks_exact_mut(12)) {
        let a = word(l, 0).wrapping_mul(word(r, 0));
        let b = word(l, 0).wrapping_mul(word(r, 1)).wrapping_add(word(l, 1));
        let words = [a, b, word(l, 2).wrapping_add(word(r, 2))];
        r.copy_from_slice(words.map(u32::to_ne_bytes).as_flattened());
    }
}

fn add(left: &[u8], right: &mut [u8]) {
    assert!(left.len() == right.len() && left.len().is_multiple_of(12));
    left.iter().zip(right).for_each(|(l, r)| *r = r.wrapping_add(*l));
}

const ORDERED: Op = Op { element: 12, commutes: false, apply: &compose };
const SUM: Op = Op { element: 12, commutes: true, apply: &add };

/// Odd bytes, so that no product vanishes.
fn data(key: usize, len: usize) -> Vec<u8> {
    let word = |at: usize| {
        (key * 7919 + at + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) | 0x0101_0101_0101_0101
    };
    let mut bytes: Vec<_> =
        (0..len.div_ceil(8)).map(|at| word(at).to_ne_bytes()).collect::<Vec<_>>().into_flattened();
    bytes.truncate(len);
    bytes
}

fn combined(ranks: usize, len: usize, op: Op) -> Vec<u8> {
    let mut result = data(ranks - 1, len);
    (0..ranks - 1).rev().for_each(|rank| (op.apply)(&data(rank, len), &mut result));
    result
}

async fn reductions(team: &mut Team<Mapped<'_>>, at: Rank<'_>, root: usize, wanted: &[Vec<u8>; 2]) {
    for (op, wanted) in [SUM, ORDERED].into_iter().zip(wanted) {
        if !team.takes(Kind::Reduce { commutes: op.commutes }) {
            continue;
        }
        let (own, in_place) = (data(at.me, wanted.len()), root.is_multiple_of(2) == op.commutes);
        let input = Some(&own[..]).filter(|_| !in_place);
        let mut output = own.clone();
        team.allreduce(&at, Operands { input, output: &mut output }, op).await;
        assert!(output == *wanted, "allreduce");
        let mut output = if at.me == root { own.clone() } else { Vec::new() };
        let input = if at.me == root { input } else { Some(&own[..]) };
        team.reduce(&at, root, Operands { input, output: &mut output }, op).await;
        assert!(at.me != root || output == *wanted, "reduce");
    }
}

async fn broadcast(team: &mut Team<Mapped<'_>>, at: Rank<'_>, root: usize, len: usize) {
    let (wanted, mut got) = (data(root, len), vec![0; len]);
    if at.me == root {
        return team.give(&at, &wanted).await;
    }
    team.take(&at, root, &mut got).await;
    assert!(got == wanted, "bcast");
}

/// The blocks with these keys, and where they start. Their lengths vary up to `len`.
fn blocks(keys: impl Iterator<Item = usize>, len: usize) -> (Vec<u8>, Vec<usize>) {
    let (mut bytes, mut starts) = (Vec::new(), vec![0]);
    for key in keys {
        bytes.extend(data(key, [len, len / 3, 0, len, len.min(7)][key % 5]));
        starts.push(bytes.len());
    }
    (bytes, starts)
}

async fn moves(team: &mut Team<Mapped<'_>>, at: Rank<'_>, root: usize, len: usize) {
    let (ranks, me) = (team.layout.ranks(), at.me);
    let ((mut all, starts), (own, _)) = (blocks(0..ranks, len), blocks(me..me + 1, len));
    let mut got = vec![0; all.len()];
    team.allgather(&at, Some(&own), &mut Blocks::packed(&mut got, &starts)).await;
    assert!(got == all, "allgather");
    let (mut got, mut back) = (vec![0; all.len()], vec![0; own.len()]);
    if me == root {
        team.gather(&at, Some(&own), &mut Blocks::packed(&mut got, &starts)).await;
        assert!(got == all, "gather");
        team.scatter(&at, &Blocks::packed(&mut all, &starts), Some(&mut back)).await;
    } else {
        team.contribute(&at, root, &own).await;
        team.collect(&at, root, &mut back).await;
    }
    assert!(back == own, "scatter");
    if team.takes(Kind::Alltoall(None)) {
        let (mut out, outs) = blocks((0..ranks).map(|to| me * 101 + to), len);
        let (wanted, backs) = blocks((0..ranks).map(|from| from * 101 + me), len);
        let mut got = vec![0; wanted.len()];
        let (out, mut back) = (Blocks::packed(&mut out, &outs), Blocks::packed(&mut got, &backs));
        team.alltoall(&at, &out, &mut back).await;
        assert!(got == wanted, "alltoall");
    }
}

fn check(world: &World, seed: u64, rounds: &[(usize, usize)]) {
    let (ranks, mut teams) = (world.homes.len(), world.teams());
    let wanted = |elements| [SUM, ORDERED].map(|op| combined(ranks, 12 * elements, op));
    let wanted: Vec<_> = rounds.iter().map(|&(_, elements)| wanted(elements)).collect();
    world.each(seed, &mut teams, async |team, at| {
        for (&(root, elements), wanted) in rounds.iter().zip(&wanted) {
            broadcast(team, at, root % ranks, 12 * elements + 1).await;
            reductions(team, at, root % ranks, wanted).await;
            moves(team, at, root % ranks, 24 * elements / ranks).await;
            team.barrier(&at).await;
            assert_eq!(team.leave(), Ok(()));
        }
    });
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, ..ferrule_base::seeded!() })]

    #[test]
    fn any_ranks_on_any_hosts_get_the_naive_results(
        homes in prop::collection::vec((0..5u64, 0..2u16, 0..3u16), 2..24),
        (hosts, in_order, is_eager, seed) in (1..=5u64, any::<bool>(), any::<bool>(), any::<u64>()),
        rounds in prop::collection::vec((0..24usize, prop_oneof![1..6usize, 1..120usize, 1..1500usize]), 3),
    ) {
        let mut homes: Vec<_> = homes.iter().map(|&(host, socket, cache)| (host % hosts, [socket, socket, cache])).collect();
        if in_order {
            homes.sort_unstable();
        }
        let mut world = World::new(homes);
        world.is_eager = is_eager;
        check(&world, seed, &rounds);
    }
}

#[test]
fn long_data_crosses_uneven_hosts_in_segments() {
    for sizes in [&[2, 1][..], &[1, 3, 1], &[2, 1, 1, 1, 1]] {
        let homes = (0..).zip(sizes).flat_map(|(host, &size)| vec![(host, [0; 3]); size]);
        check(&World::new(homes), 3, &[(2, 30_001)]);
    }
}

#[test]
fn a_host_of_512_ranks_on_two_sockets_gets_the_naive_results() {
    let world = World::new(spread(512, [2, 2, 4]).into_iter().map(|place| (0, place)));
    let mut teams = world.teams();
    for elements in [2, 400] {
        let wanted = [SUM, ORDERED].map(|op| combined(512, 12 * elements, op));
        world.each(1, &mut teams, async |team, at| {
            assert!(team.layout.is_in_rank_order);
            reductions(team, at, 301, &wanted).await;
            broadcast(team, at, 77, 12 * elements).await;
        });
    }
}

#[test]
fn crowded_hosts_get_the_naive_results_without_a_tree() {
    for sizes in [&[40][..], &[19, 3]] {
        let mut world = flat(sizes);
        world.is_crowded = true;
        assert!(world.teams()[0].takes(Kind::Alltoall(Some(8))));
        check(&world, 5, &[(0, 1), (17, 60), (20, 300), (9, 900)]);
    }
}

#[test]
fn a_root_runs_ahead_only_as_far_as_the_board_allows() {
    let world = flat(&[3]);
    world.each(7, &mut world.teams(), async |team, at| {
        for round in 0..700 {
            broadcast(team, at, 1, [1, 60, 3000][round % 7 % 3] + round).await;
        }
    });
}

#[test]
fn one_rank_without_memory_leaves_all_to_messages() {
    let mut world = flat(&[3, 2]);
    world.without_memory.push(4);
    assert!(world.teams().iter().all(|team| !team.shares_memory()));
    check(&world, 0, &[(1, 3), (4, 900)]);
}

#[test]
fn a_broadcast_may_be_shorter_than_its_buffer_but_not_longer() {
    let world = flat(&[3]);
    world.each(0, &mut world.teams(), async |team, at| {
        let mut room = vec![0; [0, 9000, 4000][at.me]];
        match at.me {
            0 => team.give(&at, &[7; 5000]).await,
            _ => team.take(&at, 0, &mut room).await,
        }
        assert!(room.iter().enumerate().all(|(at, &byte)| byte == if at < 5000 { 7 } else { 0 }));
        assert_eq!(team.leave(), if at.me == 2 { Err(Truncated) } else { Ok(()) });
        broadcast(team, at, 2, 100).await;
    });
}
