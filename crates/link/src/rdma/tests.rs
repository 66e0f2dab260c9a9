//! First contacts on made-up links, whose budgets are the real ones.

use std::cell::RefCell;

use ferrule_base::params::Owner;
use ferrule_base::testing::Random;
use ferrule_base::{Channel, Label, Outgoing, PeerId};
use rustc_hash::FxHashMap;

use super::Config;
use super::contacts::{Contact, Contacts, Links, Way};
use crate::rc::plan::{Plan, tests as plans};
use crate::verbs::{Caps, Host};

const UD: Way = Way::Ud { rail: 0 };

fn rail(rail: u8) -> Way {
    Way::Rc { rail, partner: rail }
}

/// A connection takes a few polls, and then is made while its rail has room.
struct Fabric {
    room: usize,
    broken: &'static [Way],
    state: RefCell<State>,
}

struct State {
    random: Random,
    connections: [usize; 4],
    /// For each peer, its way and the number of its next frame.
    sent: FxHashMap<PeerId, (Way, u32)>,
    warnings: Vec<(Way, String)>,
}

impl Links for Fabric {
    fn contact(&self, way: Way, _: PeerId) -> Contact {
        let state = &mut *self.state.borrow_mut();
        match way {
            _ if state.random.percent(60) => Contact::Pending,
            _ if self.broken.contains(&way) => Contact::Failed(format!("{way:?}")),
            Way::Rc { rail, .. } => {
                let count = &mut state.connections[usize::from(rail)];
                let has_room = *count < self.room;
                *count += usize::from(has_room);
                if has_room { Contact::Made } else { Contact::Full }
            }
            _ => Contact::Made,
        }
    }

    fn send(&self, way: Way, peer: PeerId, frame: Outgoing, _: bool) {
        let mut state = self.state.borrow_mut();
        let (first, next) = state.sent.entry(peer).or_insert((way, 0));
        assert_eq!((way, &*frame.head), (*first, &next.to_le_bytes()[..]));
        *next += 1;
    }

    fn fell_back(&self, way: Way, cause: &str) {
        self.state.borrow_mut().warnings.push((way, cause.into()));
    }
}

/// Sends three frames to each peer, with polls between, and checks that all leave in order.
fn exchange(peers: u32, ways: &[Way], room: usize, broken: &'static [Way]) -> State {
    let (sent, warnings) = Default::default();
    let state = State { random: Random(1), connections: [0; 4], sent, warnings };
    let (fabric, mut contacts) =
        (Fabric { room, broken, state: state.into() }, Contacts::default());
    for peer in (0..peers).map(PeerId) {
        contacts.plan(peer, ways.into());
        for number in 0..3u32 {
            let frame = Outgoing::control(Label::new(Channel::Tagged, 0), &number.to_le_bytes());
            contacts.send(&fabric, peer, frame, false);
            contacts.advance(&fabric);
        }
    }
    while !contacts.is_idle() {
        contacts.advance(&fabric);
    }
    let state = fabric.state.into_inner();
    assert!(state.sent.len() == peers as usize && state.sent.values().all(|it| it.1 == 3));
    state
}

#[test]
fn a_broken_rail_gives_way_to_the_next_and_then_to_tcp_but_not_to_datagrams() {
    const BROKEN: [Way; 2] = [Way::Rc { rail: 0, partner: 0 }, Way::Rc { rail: 1, partner: 1 }];
    for (broken, way) in [(&BROKEN[..1], rail(1)), (&BROKEN[..], Way::Tcp)] {
        let state = exchange(1, &[rail(0), rail(1), UD, Way::Tcp], 1, broken);
        assert_eq!(state.sent[&PeerId(0)].0, way);
        assert_eq!(state.warnings, [(way, format!("{:?}", rail(0)))]);
    }
}

#[test]
fn a_full_host_with_ten_thousand_peers_stays_within_its_budgets() {
    const RANKS: usize = 128;
    let config = Config::load::<[(&str, &str)]>(&[], Owner::MVAPI).unwrap();
    for (name, ports, max_qp, read_pool) in [
        ("mlx5", 4, 1 << 17, 1 << 21),
        ("hfi1", 1, 1 << 15, u32::MAX),
        ("cxgb4", 2, 1 << 15, 1 << 12),
    ] {
        let host = Host { memory: 256 << 30, ranks: RANKS, ports };
        let caps = Caps { max_qp, read_pool, ..plans::CAPS };
        let budget = host.share(&config, &caps);
        let plan =
            Plan::fit(&plans::config(), &caps, plans::ABLE, true, 10_001, None, budget).unwrap();
        let ways: Vec<_> = (0..ports as u8).map(rail).chain([UD, Way::Tcp]).collect();
        let state = exchange(10_000, &ways, plan.most_peers, &[]);

        let connected = &state.connections[..ports];
        let by_datagram = state.sent.values().filter(|it| it.0 == UD).count();
        let pinned = connected.iter().map(|&peers| plan.need(peers) + budget.datagram_bytes);
        let (pinned, queue_pairs) = (RANKS * pinned.sum::<usize>(), RANKS * 2 * connected[0]);
        println!(
            "{name}: {connected:?} connected, {} MiB, {queue_pairs} queue pairs",
            pinned >> 20
        );
        assert!(pinned <= host.memory / 16 && queue_pairs <= max_qp as usize, "{name}");
        assert!(queue_pairs * usize::from(plan.tuning.reads_in) <= read_pool as usize, "{name}");
        assert_eq!(connected.iter().sum::<usize>() + by_datagram, 10_000);
        assert!(connected[0] > 0 && by_datagram > 0 && state.warnings.is_empty(), "{name}");
    }
}
