//! The protocol on the simulated network. `FERRULE_SEED=N` replays one random run, and
//! `FERRULE_SEEDS=N` tries more of them.

use std::panic::catch_unwind;

use ferrule_base::testing::{Random, Recorder, numbered};
use ferrule_base::{Channel, MAX_HEAD, Outgoing, Shape};

use super::simulation::{Conditions, Network, Switch, engine, feed};
use super::*;

type Net = Network<Recorder>;

const SECOND: Micros = 1_000_000;
const LABEL: Label = Label::new(Channel::Btl, 7);

fn frame(shape: Shape, body: &'static [u8], token: usize) -> Outgoing {
    Outgoing { shape, body: numbered(body, token), ..Outgoing::control(LABEL, b"head") }
}

fn bulk(len: usize) -> Outgoing {
    frame(Shape::Bulk, vec![5; len].leak(), 0)
}

fn settle(net: &mut Net) {
    let drained = |net: &Net| net.processes.iter().all(|process| process.engine.is_drained());
    assert!(net.run_until(3600 * SECOND, drained), "it stalled");
}

fn random_run(seed: u64) {
    let mut random = Random(seed);
    let conditions = Conditions {
        loss: [0, 1, 10, 30][random.below(4)],
        duplication: random.below(10),
        reordering: random.below(30),
        lateness: [10, 1000, 100_000][random.below(3)],
        congestion: [0, 30][random.below(2)],
        receive_queue: [4, 32, 1024][random.below(3)],
        mtu: MIN_MTU << random.below(5),
        ..Conditions::CLEAN
    };
    let size = 2 + random.below(3);
    let mut net = Net::new(size, seed, conditions);
    for _ in 0..random.below(8) {
        net.processes[0].engine.lend(vec![0; conditions.mtu.into()].leak());
    }
    let bytes = &*Vec::leak((0..100_000).map(|_| random.below(256) as u8).collect());
    let mut expected = vec![vec![Vec::new(); size]; size];
    let mut tokens = vec![Vec::new(); size];
    for token in 0..400 {
        let (from, to) = (random.below(size), random.below(size));
        let mtu = usize::from(conditions.mtu);
        let len = match random.below(10) {
            0 => random.below(MAX_MESSAGE - MAX_HEAD),
            1..=3 => mtu * (1 + random.below(2)) - random.below(2 * HEADER + MAX_HEAD + 16),
            _ => random.below(3) * random.below(32),
        };
        let shape = if random.percent(30) { Shape::Bulk } else { Shape::Message };
        let mut frame = frame(shape, &bytes[random.below(1000)..][..len], token);
        frame.head = Head::new(&bytes[token..][..random.below(MAX_HEAD + 1)]);
        frame.label.tag = token as u8;
        expected[to][from].push((frame.label, [&frame.head[..], &frame.body].concat()));
        if random.percent(50) || !net.try_send(from, to, Parts::of(&frame)) {
            tokens[from].push(token);
            net.send(from, to, frame);
        }
        if random.percent(2) {
            net.pause(random.below(size), random.below(3 * SECOND as usize) as Micros);
        }
        net.run_for([0, 0, 5, 300, 50_000][random.below(5)]);
    }
    settle(&mut net);
    net.run_for(5 * SECOND);
    for (rank, process) in net.processes.iter_mut().enumerate() {
        assert_eq!(process.engine.next_blocked(), None);
        let mut got = vec![Vec::new(); size];
        for (from, label, bytes) in process.sink.frames.take() {
            got[from.0 as usize].push((label, bytes));
        }
        assert!(got == expected[rank], "process {rank} got other frames than were sent");
        let mut done = process.sink.done.take();
        done.sort_by_key(|it| it.0);
        assert!(done.into_iter().eq(tokens[rank].iter().map(|&token| (token, Ok(())))));
        assert!(process.sink.has(0) && process.sink.lost.borrow().is_empty());
        assert_eq!(process.engine.deadline(), None, "an idle engine has a timer");
    }
}

#[test]
fn every_frame_arrives_once_and_in_order_on_a_bad_network() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let all = 0..number("FERRULE_SEEDS").unwrap_or(60);
    for seed in number("FERRULE_SEED").map_or(all, |seed| seed..seed + 1) {
        assert!(catch_unwind(|| random_run(seed)).is_ok(), "replay with FERRULE_SEED={seed}");
    }
}

#[test]
fn pauses_amid_heavy_loss_do_not_pass_for_a_narrow_path() {
    random_run(2051);
}

#[test]
fn transmission_numbers_wrap_under_loss() {
    let mut net = Net::new(2, 1, Conditions { loss: 2, mtu: MIN_MTU, ..Conditions::CLEAN });
    let (packets, len) = (70_000, 70_000 * (usize::from(MIN_MTU) - HEADER));
    net.send(0, 1, bulk(len));
    settle(&mut net);
    assert!(net.processes[1].sink.frames.borrow()[0].2[4..] == vec![5; len]);
    assert!(net.processes[0].stats.retransmissions.get() < packets * 3 / 100);
}

#[test]
fn a_clean_network_sees_no_retransmission_even_if_the_sender_computes() {
    let mut net = Net::new(2, 1, Conditions::CLEAN);
    for round in 0..20 {
        net.send(0, 1, bulk(round * 50_000));
        net.run_for(round as Micros % 3);
        net.pause(0, SECOND);
        net.run_for(2 * SECOND);
    }
    assert!(net.processes[1].sink.has(20));
    assert_eq!(net.processes[0].stats.retransmissions.get(), 0);
}

#[test]
fn replies_carry_the_acknowledgements() {
    let (mut wire, sink) = (Switch::new(1, Conditions::CLEAN), Recorder::default());
    let mut engines = [0, 1].map(|rank| engine(rank, 1024).0);
    let ping = Outgoing::control(LABEL, b"ping");
    for (now, from) in (0..5000).step_by(5).zip([0, 1].into_iter().cycle()) {
        assert!(engines[from].try_send(&mut wire, PeerId(1 - from as u32), Parts::of(&ping)));
        engines.iter_mut().for_each(|engine| engine.tick(&mut wire, now));
        let [(_, packet)] = &std::mem::take(&mut wire.sent)[..] else { panic!("an extra packet") };
        feed(&mut engines[1 - from], &mut wire, packet, &sink);
    }
    assert!(sink.has(1000));
}

#[test]
fn a_loss_amid_a_stream_is_repaired_without_a_timeout() {
    let mut net = Net::new(2, 1, Conditions::CLEAN);
    net.act(0, |engine, wire| {
        engine.send(wire, PeerId(1), bulk(40_000));
        wire.sent.remove(3);
    });
    assert!(net.run_until(100, |net| net.processes[1].sink.has(1)));
    assert_eq!(net.processes[0].stats.retransmissions.get(), 1);
}

#[test]
fn a_fabric_that_sprays_packets_soon_causes_no_repeats() {
    let mut net = Net::new(2, 1, Conditions { reordering: 50, lateness: 30, ..Conditions::CLEAN });
    net.send(0, 1, bulk(10_000 * 4000));
    settle(&mut net);
    let repeats = net.processes[0].stats.retransmissions.get();
    assert!(repeats < 100, "{repeats} of 10,000 packets were repeated");
}

#[test]
fn timeouts_follow_a_slow_network() {
    let mut net = Net::new(2, 1, Conditions { latency: 40_000, ..Conditions::CLEAN });
    let mut resent = |rounds| {
        for _ in 0..rounds {
            net.send(0, 1, bulk(1));
            settle(&mut net);
        }
        net.processes[0].stats.retransmissions.get()
    };
    assert_eq!(resent(10), resent(50));
}

#[test]
fn a_rank_that_computes_for_an_hour_is_neither_lost_nor_flooded() {
    let mut net = Net::new(2, 1, Conditions::CLEAN);
    net.pause(1, 3600 * SECOND);
    net.send(0, 1, bulk(1 << 20));
    net.run_for(3600 * SECOND);
    assert!(net.processes[0].stats.retransmissions.get() < 3600 * 3 / 2);
    assert!(
        net.processes[0].silence > 3590 * SECOND && net.processes[0].sink.lost.borrow().is_empty()
    );
    assert!(net.run_until(2 * SECOND, |net| net.processes[1].sink.has(1)));
}

#[test]
fn a_path_that_drops_long_packets_is_reported_once_and_used_when_mended() {
    let mut net = Net::new(2, 1, Conditions { path_mtu: 1500, ..Conditions::CLEAN });
    net.pause(1, 60 * SECOND);
    net.send(0, 1, bulk(100_000));
    let mut blocked_after = |seconds| {
        net.run_for(seconds * SECOND);
        net.processes[0].engine.next_blocked()
    };
    assert_eq!([59, 40, 600].map(&mut blocked_after), [None, Some((PeerId(1), 4096)), None]);
    net.switch.conditions.path_mtu = 4096;
    assert!(net.run_until(2 * SECOND, |net| net.processes[1].sink.has(1)));
}

#[test]
fn a_ranks_own_absence_is_not_the_peers_silence() {
    let mut net = Net::new(2, 1, Conditions { loss: 100, ..Conditions::CLEAN });
    net.send(0, 1, bulk(1));
    net.run_for(10);
    net.pause(0, 600 * SECOND);
    net.run_for(602 * SECOND);
    assert!((1..3 * SECOND).contains(&net.processes[0].silence));
}

#[test]
fn sleeping_peers_do_not_hold_up_a_waking_one() {
    let mut net = Net::new(200, 1, Conditions { mtu: MIN_MTU, ..Conditions::CLEAN });
    for sleeper in 2..200 {
        net.pause(sleeper, 60 * SECOND);
        net.send(0, sleeper, bulk(10_000));
    }
    net.send(0, 1, bulk(100_000));
    assert!(net.run_until(5000, |net| net.processes[1].sink.has(1)));
}

#[test]
fn many_senders_back_off_at_one_receiver() {
    let mut net = Net::new(101, 1, Conditions { mtu: 1024, ..Conditions::CLEAN });
    let (body, packets) = (&*vec![0; 200 * 992].leak(), 100 * 200);
    (1..=100).for_each(|from| net.send(from, 0, frame(Shape::Bulk, body, 0)));
    assert!(net.run_until(packets * 5 / 4, |net| net.processes[0].sink.has(100)));
    assert!((1..packets / 5).contains(&(net.processes[0].overflows as u64)));
}

#[test]
fn a_receiver_stays_busy_although_its_queue_drops_most_first_bursts() {
    let mut net =
        Net::new(1001, 1, Conditions { receive_queue: 512, mtu: 256, ..Conditions::CLEAN });
    let (body, packets) = (&*vec![0; 15 * 224].leak(), 1000 * 16);
    (1..=1000).for_each(|from| net.send(from, 0, frame(Shape::Bulk, body, 0)));
    assert!(net.run_until(packets * 5 / 4, |net| net.processes[0].sink.has(1000)));
}

#[test]
fn only_a_packet_that_asks_for_nothing_lets_the_tick_wait() {
    let (mut wire, sink) = (Switch::new(1, Conditions::CLEAN), Recorder::default());
    let [mut sender, mut receiver] = [0, 1].map(|rank| engine(rank, 16).0);
    (0..8).for_each(|_| sender.send(&mut wire, PeerId(1), Outgoing::control(LABEL, b"ping")));
    let presses = std::mem::take(&mut wire.sent).into_iter().map(|(_, packet)| {
        feed(&mut receiver, &mut wire, &packet, &sink);
        let pressed = receiver.is_pressed();
        receiver.tick(&mut wire, 0);
        pressed
    });
    // The first wakes the flow, and every half window asks for an acknowledgement.
    assert_eq!(presses.collect::<Vec<_>>(), [true, false, false, true, false, false, false, true]);
}

#[test]
fn packets_without_the_secret_are_dropped() {
    let (mut wire, sink) = (Switch::new(1, Conditions::CLEAN), Recorder::default());
    engine(0, 64).0.send(&mut wire, PeerId(1), bulk(10));
    let (_, packet) = wire.sent.remove(0);
    let (mut stranger, stats) = engine(2, 64);
    for packet in [&packet[..], &packet[..HEADER - 1], &[]] {
        feed(&mut stranger, &mut wire, packet, &sink);
    }
    assert!(sink.has(0) && stranger.deadline().is_none());
    assert_eq!(stats.dropped.get(), 3);
}

#[test]
fn an_acknowledgement_passes_a_backlog_but_not_a_frame_that_has_begun() {
    let mut net = Net::new(2, 1, Conditions::CLEAN);
    (0..3).for_each(|_| net.send(0, 1, bulk(1 << 20)));
    let ack = Outgoing::control(LABEL, b"ack");
    net.act(0, |engine, wire| engine.send_ahead(wire, PeerId(1), ack));
    settle(&mut net);
    let frames = net.processes[1].sink.frames.take();
    let are_acks: Vec<_> = frames.iter().map(|(.., bytes)| bytes == b"ack").collect();
    assert_eq!(are_acks, [false, true, false, false]);
}

#[test]
fn a_farewell_ends_the_wait_for_a_lost_acknowledgement() {
    let mut net = Net::new(2, 1, Conditions::CLEAN);
    net.send(0, 1, bulk(10));
    net.run_for(10);
    net.act(1, |engine, wire| engine.say_farewell(wire));
    net.pause(1, 3600 * SECOND);
    assert!(net.run_until(10, |net| net.processes[0].engine.is_drained()));
    assert!(net.processes[0].sink.lost.borrow().is_empty());
}

#[test]
fn a_peer_that_leaves_with_a_frame_undelivered_is_lost() {
    let mut net = Net::new(2, 1, Conditions::CLEAN);
    net.act(0, |engine, wire| {
        engine.send(wire, PeerId(1), bulk(10));
        wire.sent.clear();
        engine.say_farewell(wire);
    });
    net.run_for(10);
    assert_eq!(net.processes[1].sink.lost.borrow().len(), 1);
}

#[test]
fn both_ends_of_a_broken_transfer_notice_and_can_fail_it() {
    let mut net = Net::new(2, 1, Conditions::CLEAN);
    net.send(0, 1, bulk(4 << 20));
    net.run_for(50);
    net.switch.conditions.loss = 100;
    net.run_for(5 * SECOND);
    for (at, peer) in [(0, PeerId(1)), (1, PeerId(0))] {
        assert!(net.processes[at].silence > SECOND && net.processes[at].engine.is_silent(peer));
        net.act(at, |engine, _| engine.lose(peer, "gone".into()));
    }
    net.send(0, 1, bulk(1));
    settle(&mut net);
    let outcomes: Vec<_> = net.processes[0].sink.done.take().iter().map(|done| done.1).collect();
    assert_eq!(outcomes, [Err(Fault::PeerLost); 2]);
    assert_eq!(*net.processes[1].sink.unfilled.borrow(), 0);
    assert!(net.processes.iter().all(|process| process.sink.lost.borrow().len() == 1));
}
