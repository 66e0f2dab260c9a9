//! Runs a scenario in every interleaving, with the code's own memory orderings and with weaker ones.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::panic::Location;
use std::sync::atomic::Ordering;

/// Where the code makes an atomic access.
type Site = &'static Location<'static>;

#[derive(Clone, Copy, PartialEq)]
enum Weaken {
    Nothing,
    One(Site),
    All,
}

// Loom's threads all run on the thread that explores.
thread_local! {
    static WEAKEN: Cell<Weaken> = const { Cell::new(Weaken::Nothing) };
    static ORDERED: RefCell<BTreeSet<Site>> = const { RefCell::new(BTreeSet::new()) };
}

/// The ordering that the caller's access gets, when it asks for `order`.
#[track_caller]
pub fn granted(order: Ordering) -> Ordering {
    let site = Location::caller();
    if order != Ordering::Relaxed {
        ORDERED.with_borrow_mut(|sites| sites.insert(site));
    }
    if [Weaken::All, Weaken::One(site)].contains(&WEAKEN.get()) { Ordering::Relaxed } else { order }
}

pub trait Scenario: Fn() + Copy + Send + Sync + 'static {}
impl<F: Fn() + Copy + Send + Sync + 'static> Scenario for F {}

/// The accesses that asked for an ordering, or `None` if the scenario failed.
fn explore(weaken: Weaken, scenario: impl Scenario) -> Option<BTreeSet<Site>> {
    let explorer = std::thread::spawn(move || {
        WEAKEN.set(weaken);
        let mut explorer = loom::model::Builder::new();
        explorer.preemption_bound = Some(3);
        explorer.check(scenario);
        ORDERED.take()
    });
    explorer.join().ok()
}

/// The scenario holds, and fails if any one of its accesses in `file` is made Relaxed.
pub fn needs_each_ordering(file: &str, scenario: impl Scenario) {
    let mut sites = explore(Weaken::Nothing, scenario).expect("the scenario failed");
    sites.retain(|site| site.file().contains(file));
    for site in sites {
        let outcome = explore(Weaken::One(site), scenario);
        assert!(outcome.is_none(), "the scenario holds without the ordering at {site}");
    }
}

/// The scenario holds, and fails if all of its accesses are made Relaxed.
pub fn needs_ordering(scenario: impl Scenario) {
    explore(Weaken::Nothing, scenario).expect("the scenario failed");
    assert!(explore(Weaken::All, scenario).is_none(), "the scenario holds without any ordering");
}
