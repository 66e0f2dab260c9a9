//! The table by itself, on a clock that the test turns.

use std::time::{Duration, Instant};

use ferrule_base::testing::{Leaked, leak_span};
use ferrule_base::{Action, RemoteAddress};

use super::table::{Due, Method, Operation, Role, Table};
use super::wire::Name;
use crate::shm::claim::Claim;
use crate::shm::layout::{Geometry, View};
use crate::shm::memory::Shared;
use crate::shm::single_copy::Failure;
use crate::shm::tuning::rendezvous::patience;

const UNIT: usize = 32 << 10;
const MICROSECOND: Duration = Duration::from_micros(1);

/// A put of 20 units, streamed.
fn started(now: Instant) -> (Table, Name, Claim) {
    // SAFETY: the allocator aligns it, and it is never freed.
    let memory = unsafe { Shared::new(leak_span(vec![0; 4096])) };
    let view = View { memory, geometry: Geometry::default() };
    let (mut table, method) = (Table::new(view, 2, now), Method::Stream { unit: UNIT });
    let name = table.propose(0, 20 * UNIT, method).unwrap().name;
    let local = Leaked::new(vec![0; 20 * UNIT]).lend(Action::Put);
    let remote = RemoteAddress { address: 0, key: 0, pinned: None };
    table.start(
        name,
        Operation { rank: 1, local, remote, role: Role::Transfer },
        method,
        None,
        now,
    );
    (table, name, name.claim(view))
}

#[test]
fn an_origin_steps_in_from_the_back_only_once_its_target_is_silent() {
    let mut now = Instant::now();
    let (mut table, name, claim) = started(now);
    let patience = patience(20 * UNIT);
    for _ in 0..5 {
        claim.confirm(claim.take_first(1).unwrap().end);
        now += patience * 3 / 4;
        table.reap();
        assert_eq!(table.take_due(now), []);
    }
    let due = |units: std::ops::Range<usize>| {
        [Due { name, bytes: units.start * UNIT..units.end * UNIT, is_overdue: true }]
    };
    assert_eq!(table.take_due(now + patience * 3 / 2), due(12..20));
    assert_eq!(table.take_due(now + 9000 * MICROSECOND), due(5..12));
}

#[test]
fn a_transfer_that_failed_ends_only_when_its_target_has_let_go() {
    let now = Instant::now();
    let (mut table, _, claim) = started(now);
    let held = claim.take_first(1).unwrap();
    for due in table.take_due(now + 9000 * MICROSECOND) {
        table.finish(&due, |_| (Err(Failure::Unreachable(1..2)), now));
    }
    table.reap();
    assert!(table.ended.is_empty());
    claim.confirm(held.end);
    table.reap();
    assert!(table.is_empty() && table.ended[0].1 == Err(Failure::Unreachable(1..2)));
}
