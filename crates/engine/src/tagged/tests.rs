//! The protocols among many ranks on the simulated link.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use ferrule_base::PeerId;
use ferrule_base::params::Owner;
use ferrule_base::testing::Random;
use ferrule_link::simulated::Simulated;

use super::testing::{Operation, Outcome, Started};
use super::{Builtin, Comm, Config, Context, Peer, Status, Tagged, builtin};
use crate::simulation::Job;

type Protocols = Tagged<Builtin<Simulated>, Started>;

const SENT: Option<&Outcome> = Some(&Outcome::Sent(Ok(())));
/// Room for 64 KiB of unexpected messages.
const TIGHT: &[(&str, &str)] = &[
    ("short_recv_num", "2"),
    ("short_recv_size", "32k"),
    ("short_limit", "12k"),
    ("eager_limit", "1k"),
];

/// Ranks start at their first use, so that a huge job costs only what it does.
struct World {
    job: Job,
    config: Config,
    ranks: BTreeMap<usize, (Arc<Protocols>, Comm)>,
}

impl World {
    fn new(ranks: usize, seed: u64, settings: &[(&str, &str)]) -> Self {
        let config = Config::load(settings, Owner::MX).unwrap();
        Self { job: Job::new(ranks, seed), config, ranks: BTreeMap::new() }
    }

    fn start(&mut self, rank: usize) {
        self.ranks.entry(rank).or_insert_with(|| {
            let (own, settings) =
                (&self.job.ranks[rank], builtin::Settings { logical: false, fault_period: 0 });
            let protocols = Protocols::on_links(&own.worker, own.route(), &self.config, settings);
            let (context, size) =
                (Context::Index { index: 0, generation: 0 }, self.job.ranks.len());
            let comm = protocols.open_comm(context, rank as u32, size as u32);
            (protocols, comm)
        });
    }

    fn pair(&mut self, rank: usize, other: usize) -> (&Protocols, &Comm, &Peer) {
        self.start(rank);
        self.start(other);
        let (protocols, comm) = &self.ranks[&rank];
        (protocols, comm, protocols.meet(comm, other as i32, PeerId(other as u32)))
    }

    fn send_as(
        &mut self,
        from: usize,
        to: usize,
        tag: i32,
        bytes: Vec<u8>,
        mode: [bool; 2],
    ) -> Operation {
        let ((operation, request, data), (protocols, comm, peer)) =
            (Operation::start(bytes, mode[0]), self.pair(from, to));
        protocols.send(comm, peer, tag, data, mode[1], request);
        operation
    }

    fn send(&mut self, from: usize, to: usize, tag: i32, bytes: Vec<u8>) -> Operation {
        self.send_as(from, to, tag, bytes, [false; 2])
    }

    fn receive(
        &mut self,
        at: usize,
        from: usize,
        tag: Option<i32>,
        room: usize,
        gaps: bool,
    ) -> Operation {
        let ((operation, request, data), (protocols, comm, peer)) =
            (Operation::start(vec![0; room], gaps), self.pair(at, from));
        protocols.receive(comm.selector(Some(peer), tag), Some(peer), data, request);
        operation
    }

    /// Receives the next message with `tag`, and waits for it.
    fn expect(&mut self, at: usize, from: usize, tag: i32, bytes: &[u8]) {
        let receive = self.receive(at, from, Some(tag), bytes.len(), false);
        while receive.outcome().is_none() && self.job.step() {}
        assert!(receive.outcome() == Some(&received(from, tag, bytes)), "tag {tag} from {from}");
    }
}

fn received(from: usize, tag: i32, bytes: &[u8]) -> Outcome {
    Outcome::Received(Status { rank: from as i32, tag, length: bytes.len() }, bytes.into(), None)
}

fn bytes(key: usize, len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|at| (at * 7 + key) as u8).collect();
    period.repeat(len.div_ceil(251))[..len].into()
}

#[test]
fn messages_of_every_kind_arrive_whole_and_in_order_among_hundreds_of_ranks() {
    for (seed, ranks, settings) in [(1, 300, TIGHT), (2, 300, &[]), (3, 3, TIGHT), (4, 2, TIGHT)] {
        let (mut world, mut random) = (World::new(ranks, seed, settings), Random(seed));
        let (mut sends, mut receives, mut unposted) = (Vec::new(), Vec::new(), VecDeque::new());
        let mut post = |world: &mut World, (from, to, tag, data): (_, _, _, Vec<u8>), gaps| {
            receives.push((
                world.receive(to, from, None, data.len() + 1, gaps),
                received(from, tag, &data),
            ));
        };
        for tag in 0..3000 {
            let (from, to) = (random.below(ranks), random.below(ranks.min(1 + tag as usize % 40)));
            let longest = [1, 100, 3000, 14_000, 50_000][random.below(5)];
            let (data, mode) = (
                bytes(tag as usize, random.below(longest)),
                [random.percent(30), random.percent(10)],
            );
            sends.push(world.send_as(from, to, tag, data.clone(), mode));
            unposted.push_back((from, to, tag, data));
            // Receives fall behind, and catch up.
            for _ in 0..random.below(if tag % 1000 < 500 { 2 } else { 5 }).min(unposted.len()) {
                post(&mut world, unposted.pop_front().unwrap(), random.percent(30));
            }
            (0..random.below(12)).for_each(|_| _ = world.job.step());
        }
        unposted.into_iter().for_each(|message| post(&mut world, message, false));
        world.job.settle();
        assert!(sends.iter().all(|send| send.outcome() == SENT), "seed {seed}");
        assert!(receives.iter().all(|(it, wanted)| it.outcome() == Some(wanted)), "seed {seed}");
    }
}

#[test]
fn among_100_000_ranks_a_short_send_completes_while_its_receiver_has_room() {
    const LENGTH: usize = 65_000;
    let mut world = World::new(100_000, 1, &[]);
    // More senders than the budget could leave credit with, of which 400 at a time are unreceived.
    for round in 0..4 {
        let senders = (1..=400).map(|index| index * 240 + round);
        let sends: Vec<_> =
            senders.clone().map(|from| world.send(from, 0, 1, bytes(from, LENGTH))).collect();
        world.job.settle();
        assert!(sends.iter().all(|send| send.outcome() == SENT), "round {round}");
        senders.for_each(|from| world.expect(0, from, 1, &bytes(from, LENGTH)));
    }
    let crossed =
        [(7, 99_999), (99_999, 7)].map(|(from, to)| world.send(from, to, 1, bytes(0, LENGTH)));
    world.job.settle();
    assert!(crossed.iter().all(|send| send.outcome() == SENT));
}

#[test]
fn a_full_receiver_holds_sends_back_lets_any_be_matched_and_takes_them_when_room_returns() {
    for len in [0, 10_000] {
        let mut world = World::new(3, 5, TIGHT);
        let filling: Vec<_> = (0..5).map(|key| world.send(2, 0, 1, bytes(key, 10_500))).collect();
        world.job.settle();
        assert!(filling.iter().all(|send| send.outcome() == SENT));

        let count = if len == 0 { 100 } else { 3 };
        let held: Vec<_> = (0..count).map(|tag| world.send(1, 0, tag, bytes(1, len))).collect();
        world.job.settle();
        let last = held.len() - 1;
        assert_eq!(held[last - 1].outcome(), None);
        world.expect(0, 1, count - 1, &bytes(1, len));
        world.job.settle();
        assert_eq!((held[last - 1].outcome(), held[last].outcome()), (None, SENT));

        (0..5).for_each(|key| world.expect(0, 2, 1, &bytes(key, 10_500)));
        world.job.settle();
        assert!(held.iter().all(|send| send.outcome() == SENT));
        (0..count - 1).for_each(|tag| world.expect(0, 1, tag, &bytes(1, len)));
    }
}

#[test]
fn a_burst_far_past_the_credit_takes_hardly_more_than_a_frame_for_each_message() {
    const COUNT: usize = 20_000;
    let mut world = World::new(2, 6, &[("short_recv_num", "1"), ("short_recv_size", "400k")]);
    let sends: Vec<_> =
        (0..COUNT).map(|key| world.send(1, 0, 1, key.to_le_bytes().into())).collect();
    (0..COUNT).for_each(|key| world.expect(0, 1, 1, &key.to_le_bytes()));
    world.job.settle();
    assert!(sends.iter().all(|send| send.outcome() == SENT));
    assert!(world.job.cables.frames() < COUNT * 11 / 10, "{}", world.job.cables.frames());
}

#[test]
fn a_freed_communicators_messages_leave_nothing_behind() {
    let mut world = World::new(2, 7, TIGHT);
    let kinds = [(10_000, true), (10_000, false), (50_000, true), (0, false), (50_000, false)];
    for generation in 1..10 {
        let send = |&(len, gaps): &(_, _)| world.send_as(1, 0, 1, bytes(1, len), [gaps, false]);
        let sends: Vec<_> = kinds.iter().cycle().take(20).map(send).collect();
        world.job.settle();
        for (rank, (protocols, comm)) in &mut world.ranks {
            let next =
                protocols.open_comm(Context::Index { index: 0, generation }, *rank as u32, 2);
            protocols.close_comm(std::mem::replace(comm, next));
        }
        world.job.settle();
        assert!(sends.iter().all(|send| send.outcome() == SENT), "generation {generation}");
        let state = world.ranks[&0].0.provider.dump();
        assert!(state.contains("unexpected messages, oldest first: 0"), "{state}");
    }
}

#[test]
fn a_closing_rank_waits_for_its_sends_until_their_target_closes_too() {
    let mut world = World::new(3, 8, TIGHT);
    for from in 0..3 {
        (0..20).for_each(|_| _ = world.send(from, (from + 1) % 3, 1, bytes(1, 10_000)));
    }
    let may_close = |ranks: usize| {
        (0..3).fold(Vec::new(), |_, _| {
            world.job.settle();
            (0..ranks).map(|rank| world.ranks[&rank].0.may_close()).collect()
        })
    };
    assert_eq!(may_close(1), [false]);
    assert_eq!(may_close(2), [true, false]);
    assert_eq!(may_close(3), [true; 3]);
}
