//! What the algorithms cost: messages, simulated time, and transfers of cache lines.

use super::simulation::{Rank, Traffic, World};
use super::{flat, spread};
use crate::coll::cost::{Exchange, Fanout, LATENCY, Pipeline};
use crate::coll::network::{Leaders, all, family};
use crate::coll::{Blocks, Op, Operands, tree};

const ANY: Op = Op { element: 8, ..Op::NONE };

#[test]
fn a_short_collective_crosses_the_network_once_for_each_host() {
    // The ranks alternate between the hosts, of which the first is fuller.
    let world = World::new([0, 1, 0, 1, 0, 1, 0, 0].map(|host| (host, [0; 3])));
    let (mut teams, starts) = (world.teams(), Vec::from_iter((0..=8).map(|rank| 8 * rank)));
    for (collective, ways) in
        [[1, 1], [1, 1], [0, 1], [1, 0], [1, 1], [1, 1], [1, 0], [0, 1]].iter().enumerate()
    {
        world.each(0, &mut teams, async |team, at| {
            let (mut own, mut out, mut back) = ([0; 8], [0; 64], [0; 64]);
            let (out, mut back) =
                (Blocks::packed(&mut out, &starts), Blocks::packed(&mut back, &starts));
            let operands = Operands { input: Some(&[1; 8]), output: &mut own };
            match (collective, at.me == 3) {
                (0, _) => team.barrier(&at).await,
                (1, _) => team.allreduce(&at, operands, ANY).await,
                (2, true) => team.give(&at, &own).await,
                (2, false) => team.take(&at, 3, &mut own).await,
                (3, _) => team.reduce(&at, 3, operands, ANY).await,
                (4, _) => team.allgather(&at, None, &mut back).await,
                (5, _) => team.alltoall(&at, &out, &mut back).await,
                (6, true) => team.gather(&at, None, &mut back).await,
                (6, false) => team.contribute(&at, 3, &own).await,
                (_, true) => team.scatter(&at, &out, None).await,
                (_, false) => team.collect(&at, 3, &mut own).await,
            }
        });
        let log = world.log.borrow();
        let from = |host| log.iter().filter(|message| world.homes[message.0].0 == host).count();
        assert_eq!([from(0), from(1)], *ways, "collective {collective}");
    }
}

/// When the last of `hosts` ends `script`.
fn simulated(
    hosts: usize,
    script: impl AsyncFn(Leaders<'_, Rank<'_>, fn(usize) -> usize>),
) -> usize {
    let mut world = flat(&vec![1; hosts]);
    world.is_eager = true;
    let ranks = Vec::from_iter((0..hosts).map(|me| world.rank(me)));
    let rank_of: fn(usize) -> usize = |host| host;
    world.run(0, ranks.iter().map(|at| script(Leaders { network: at, hosts, me: at.me, rank_of })));
    world.clocks.borrow().iter().map(|clock| clock.0).max().unwrap()
}

#[test]
fn the_model_of_an_allreduce_holds_up_to_1000_hosts() {
    let cases = [
        (2, 8),
        (3, 1 << 20),
        (8, 8),
        (8, 1 << 20),
        (13, 64 << 10),
        (100, 1 << 19),
        (1000, 8),
        (1000, 48 << 10),
    ];
    for (hosts, len) in cases {
        let time = |how: Exchange| {
            let time = simulated(hosts, async |leaders| {
                leaders.allreduce(how, &mut vec![0; len], &mut vec![0; len], ANY).await;
            });
            let model = how.cost(hosts, len);
            assert!(
                time <= model + model / 100 && 4 * time >= 3 * model,
                "{how:?}, {hosts}, {len}: {time} and {model}"
            );
            time
        };
        // A ring's rounds alone outlast the others, and take too long to simulate.
        let ways = Exchange::ALL.into_iter().filter(|&how| how != Exchange::Ring || hosts <= 100);
        let times: Vec<_> = ways.map(|how| (how, time(how))).collect();
        let chosen = times.iter().find(|it| it.0 == Exchange::best(hosts, len, true)).unwrap().1;
        assert!(times.iter().all(|it| 10 * chosen <= 12 * it.1), "{hosts}, {len}: {times:?}");
    }
}

#[test]
fn the_model_of_a_broadcast_holds_up_to_1000_hosts() {
    for (hosts, len) in [(2, 8), (5, 8 << 20), (16, 1 << 20), (1000, 8), (1000, 128 << 10)] {
        let time = |Pipeline { fanout, segment }| {
            simulated(hosts, async |leaders| {
                let (parent, children) = family(fanout, hosts, hosts / 3, leaders.me);
                for part in vec![0; len].chunks_mut(segment) {
                    all(parent.map(|parent| leaders.receive(parent, part))).await;
                    all(Vec::from_iter(children.iter().map(|&to| leaders.send(to, part)))).await;
                }
            })
        };
        let best = Pipeline::best(hosts, len, false);
        let (chosen, plain) =
            (time(best), time(Pipeline { fanout: Fanout::Binomial, segment: len }));
        let model = best.cost(hosts, len);
        assert!(chosen <= model && 2 * chosen >= model, "{best:?}, {hosts}: {chosen} and {model}");
        assert!(chosen <= plain, "{best:?}, {hosts}: {chosen} and {plain}");
        assert!(len < 8 << 20 || chosen < len + len / 4 + hosts * LATENCY, "{best:?}: {chosen}");
    }
}

#[test]
fn long_data_leaves_each_host_less_than_twice() {
    let (world, len) = (flat(&[2, 1, 3, 1]), 1 << 20);
    world.each(0, &mut world.teams(), async |team, at| {
        team.allreduce(&at, Operands { input: None, output: &mut vec![0; len] }, ANY).await;
    });
    for host in 0..4 {
        let log = world.log.borrow();
        let sent = log.iter().filter(|message| world.homes[message.0].0 == host).map(|it| it.2);
        assert!(sent.clone().count() > 6 && sent.sum::<usize>() <= 2 * len * 3 / 4);
    }
}

/// The steps, the transfers and the most readers of a line, in an allreduce on one host.
fn traffic(places: Vec<tree::Place>, len: usize) -> [usize; 3] {
    let world = World::new(places.into_iter().map(|place| (0, place)));
    let (mut teams, file) = (world.teams(), world.files.borrow()[0].clone());
    file.traffic.replace(Some(Traffic::default()));
    world.each(0, &mut teams, async |team, at| {
        team.allreduce(&at, Operands { input: None, output: &mut vec![0; len] }, ANY).await;
    });
    let traffic = file.traffic.take().unwrap();
    [*traffic.depths.values().max().unwrap(), traffic.transfers, traffic.most_readers]
}

/// docs/collectives.md has these numbers.
#[test]
fn the_transfers_of_128_ranks_are_as_documented() {
    let counted = [8, 256, 4096].map(|len| traffic(spread(128, [2, 1, 8]), len));
    assert_eq!(counted, [[6, 254, 15], [6, 1270, 15], [6, 68464, 15]]);
}

#[test]
fn no_line_has_many_readers_at_512_ranks() {
    for shape in [[1, 1, 1], [2, 4, 4]] {
        for len in [8, 2048] {
            let [_, _, readers] = traffic(spread(512, shape), len);
            assert!(readers <= 24, "{shape:?}, {len}: {readers}");
        }
    }
}
