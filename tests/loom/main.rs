//! The real code of what processes and threads share, in every interleaving and with the weakest
//! memory that its orderings allow. The orderings are then weakened, to show that they are needed.
//!
//! The scenarios for shared memory are here.

#![allow(dead_code)]

// The code under test then finds the model in place of the real primitives.
extern crate self as ferrule_base;

#[path = "../../crates/engine/src/coll/board.rs"]
mod board;
#[path = "../../crates/link/src/shm/claim.rs"]
mod claim;
mod collectives;
mod explore;
#[path = "../../crates/link/src/shm/fragment.rs"]
mod fragment;
#[path = "../../crates/base/src/gate.rs"]
mod gate;
#[path = "../../crates/link/src/shm/inbox.rs"]
mod inbox;
#[path = "../../crates/link/src/shm/layout.rs"]
mod layout;
mod memory;
mod primitives;
#[path = "../../crates/link/src/rc/released.rs"]
mod released;
#[path = "../../crates/link/src/shm/ring/mod.rs"]
mod ring;
#[path = "../../crates/base/src/sync.rs"]
mod sync;
mod threads;

use std::collections::VecDeque;

use fragment::{Fragment, Kind, LINE};
use inbox::{Capacity, Inbox};
use layout::{Geometry, View};
use loom::thread;
use memory::{Model, Shared};
use ring::{Consumer, Dimensions, Producer, Style};

const RING: Dimensions = Dimensions { slots: 2, data: 512 };
const SEGMENT: Geometry =
    Geometry { blocks: 1, reserve: 0, lists: 1, rings: 1, slots: RING.slots, data: RING.data };
const INBOX: Capacity = Capacity { lists: 1, blocks: 1, reserve: 0 };
/// Short and long fragments, enough to use a slot a second time.
const LENGTHS: [usize; 3] = [8, 100, 56];

fn retry<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(result) => return result,
            None => thread::yield_now(),
        }
    }
}

fn ring_traffic(memory: Shared) {
    let sender = thread::spawn(move || {
        let mut producer = Producer::new(memory, RING);
        for len in LENGTHS {
            let body = vec![len as u8; len];
            retry(|| {
                producer
                    .push(Fragment::new(Kind::Message, 0, &[], &body), Style::default())
                    .then_some(())
            });
        }
    });
    let consumer = Consumer::new(memory, RING);
    for len in LENGTHS {
        assert_eq!(retry(|| consumer.next()).1.read(), vec![len as u8; len]);
        consumer.release();
    }
    sender.join().unwrap();
}

/// A second sender wants the only ring while the receiver finishes with the first one's fragment.
fn hand_over(memory: Shared) {
    let view = View { memory, geometry: SEGMENT };
    let send = move |byte: u8| {
        let mut producer = Producer::new(view.ring(view.take_ring()?), RING);
        assert!(producer.push(Fragment::new(Kind::Message, 0, &[], &[byte]), Style::default()));
        Some(vec![byte])
    };
    let consumer = Consumer::new(view.ring(0), RING);
    let receive = || consumer.next().map(|(_, bytes)| bytes.read());
    let first = send(1);
    let second = thread::spawn(move || send(2));
    assert_eq!(receive(), first);
    consumer.reset();
    view.free_ring(0);
    let early = receive();
    assert_eq!(second.join().unwrap(), early.or_else(receive));
}

/// Two senders, one of which sends twice, so that cells can be used again.
fn inbox_traffic(memory: Shared) {
    let inbox = Inbox::new(memory, INBOX);
    let send = move |sender: u32, count: u8| {
        thread::spawn(move || {
            for serial in 0..count {
                assert!(inbox.push(1, sender, Fragment::new(Kind::Message, 0, &[], &[serial])));
            }
        })
    };
    let senders = [send(0, 2), send(1, 1)];
    let mut seen = [Vec::new(), Vec::new()];
    let mut read = || {
        let mut entries = VecDeque::new();
        inbox.collect(&mut entries);
        for entry in entries {
            seen[entry.sender as usize].extend(entry.bytes.read());
            inbox.discard(entry);
        }
    };
    read();
    senders.into_iter().for_each(|sender| sender.join().unwrap());
    read();
    assert_eq!(seen, [vec![0, 1], vec![0]]);
}

#[test]
fn a_ring_delivers_whole_fragments_in_order() {
    Model::check("ring/", RING.size(), ring_traffic);
}

#[test]
fn a_ring_has_one_sender_at_a_time() {
    Model::check("layout.rs", SEGMENT.size(), hand_over);
}

#[test]
fn an_inbox_delivers_each_fragment_once_and_in_its_senders_order() {
    Model::check("inbox.rs", INBOX.size(1), inbox_traffic);
}

#[test]
fn each_unit_of_a_get_is_taken_once_and_none_by_a_stale_request() {
    Model::check("claim.rs", LINE, |memory| {
        let (stale, claim) = (claim::Claim::new(memory, 1), claim::Claim::new(memory, 2));
        claim.open(4);
        let owner = thread::spawn(move || {
            assert_eq!(stale.take_first(1), None);
            let returned = claim.take_first(2).inspect(|units| claim.give_back(units.len()));
            assert!(returned.is_none_or(|units| units.start == 0));
            std::iter::from_fn(|| claim.take_first(1)).flatten().collect::<Vec<_>>()
        });
        let mut units: Vec<_> = std::iter::from_fn(|| claim.take_last(2)).flatten().collect();
        units.extend(owner.join().unwrap());
        units.sort_unstable();
        assert_eq!(units, [0, 1, 2, 3]);
    });
}

/// The target writes a unit of a put, unless the origin takes it back. Then the origin reads it.
#[test]
fn a_confirmed_unit_has_been_written() {
    Model::check("claim.rs", 2 * LINE, |memory| {
        let (claim, unit) = (claim::Claim::new(memory, 1), memory.part(LINE, 1));
        claim.open(1);
        let target = thread::spawn(move || {
            if let Some(units) = claim.take_first(1) {
                unit.write(0, &[7]);
                claim.confirm(units.end);
            }
        });
        match claim.take_last(1) {
            Some(_) => unit.write(0, &[7]),
            None => retry(|| (claim.confirmed() == 1).then_some(())),
        }
        assert_eq!(unit.read(), [7]);
        target.join().unwrap();
    });
}
