//! Two engines of the datagram protocol, whose packets are dropped, repeated, damaged or forged.

use ferrule_base::fuzz::{Input, Lender};
use ferrule_base::stats::Stats;
use ferrule_base::{Channel, Label, Outgoing, PeerId, Shape};

use crate::reliable::simulation::{Conditions, Switch, feed, secret, settings};
use crate::reliable::{Engine, HEADER, MIN_MTU};

static STATS: Stats = Stats::new("fuzzed");

/// Where a header names its sender's rank.
const RANK: std::ops::Range<usize> = 12..16;

pub fn datagrams(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    let mut wire = Switch::new(1, Conditions { mtu: MIN_MTU, ..Conditions::CLEAN });
    let mut engines = [0, 1].map(|rank| Engine::new(settings(rank, 64), &STATS));
    let (sink, mut now) = (Lender::default(), 0);
    while !input.is_empty() {
        let (choice, at) = (input.below(8), input.below(2));
        let mut packet = match choice {
            0 => {
                let body = sink.body(input.below(256) << input.below(6));
                let label = Label::new(Channel::Btl, input.byte());
                let shape = [Shape::Message, Shape::Bulk][input.below(2)];
                let head = Outgoing::control(label, input.chunk(16));
                let frame = Outgoing { shape, body, ..head };
                engines[at].send(&mut wire, PeerId(1 - at as u32), frame);
                continue;
            }
            1 => {
                now += 1 << input.below(21);
                engines[at].tick(&mut wire, now);
                continue;
            }
            2 => [&secret(at as u32).to_le_bytes(), input.chunk(200)].concat(),
            _ if wire.sent.is_empty() => continue,
            3 => wire.sent[input.below(wire.sent.len())].1.clone(),
            _ => wire.sent.remove(input.below(wire.sent.len())).1,
        };
        if choice == 4 {
            packet.extend(input.chunk(32));
            packet.truncate(HEADER + input.below(256));
            input.damage(&mut packet);
        }
        // The simulated wire takes a rank for an id, where a host gives out small ones.
        if let Some(rank) = packet.get_mut(RANK) {
            rank.copy_from_slice(&[rank[0] % 4, 0, 0, 0]);
        }
        engines.iter_mut().for_each(|engine| feed(engine, &mut wire, &packet, &sink));
    }
    for engine in &mut engines {
        engine.lose_all("the input has ended");
        engine.tick(&mut wire, now);
        feed(engine, &mut wire, &[], &sink);
        assert!(engine.is_drained());
    }
    sink.assert_all_returned();
}

ferrule_base::replays!(datagrams);
