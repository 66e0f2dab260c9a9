//! The structures that the threads of one process share.

use std::ptr;
use std::rc::Rc;

use loom::cell::Cell;
use loom::thread;

use super::explore::{needs_each_ordering, needs_ordering};
use super::gate::Gate;
use super::primitives::Stock;
use super::released::Log;
use super::sync::{Amount, Lock, Published, Reentrant, wait_until};

/// Runs `first` and `second` at once on a structure, and on a number that only it can protect.
fn race<T: 'static>(structure: T, first: fn(&T, &Cell<u32>), second: fn(&T, &Cell<u32>)) -> u32 {
    Stock::up();
    let shared = Rc::new((structure, Cell::new(0)));
    let other = shared.clone();
    let other = thread::spawn(move || second(&other.0, &other.1));
    first(&shared.0, &shared.1);
    other.join().unwrap();
    shared.1.get()
}

fn count(number: &Cell<u32>) {
    number.set(number.get() + 1);
}

#[test]
fn a_lock_admits_one_thread_at_a_time() {
    needs_each_ordering("sync.rs", || {
        let add = |lock: &Lock<()>, number: &Cell<u32>| {
            let _guard = lock.lock();
            count(number);
        };
        assert_eq!(race(Lock::new(()), add, add), 2);
    });
}

#[test]
fn a_turn_admits_one_thread_and_admits_it_again() {
    needs_each_ordering("sync.rs", || {
        let add = |turn: &Reentrant, number: &Cell<u32>| {
            turn.take(|| {
                assert!(turn.take(|| count(number)).is_some());
                count(number);
            });
        };
        assert!(race(Reentrant::free(), add, add) >= 2);
    });
}

/// The rank makes two calls while the helper tries for one turn, in which it may leave mail.
fn hand_over<const MAIL: bool>() {
    let rank = |gate: &Gate, number: &Cell<u32>| {
        for _ in 0..2 {
            let has_mail = !gate.enter() && {
                wait_until(|| !gate.is_lent());
                gate.take_mail()
            };
            assert_eq!(number.replace(0) > 0 && MAIL, has_mail);
            gate.leave();
            thread::yield_now();
        }
    };
    race(Gate::open(), rank, |gate, number| {
        if let Some(_loan) = gate.borrow() {
            count(number);
            if MAIL {
                gate.post();
            }
        }
    });
}

#[test]
fn a_rank_and_its_helper_take_turns() {
    needs_each_ordering("gate.rs", hand_over::<false>);
}

#[test]
fn a_rank_finds_its_helpers_mail_at_its_next_call() {
    needs_ordering(hand_over::<true>);
}

/// This is how a request that the program has freed is retired once it is complete.
#[test]
fn the_last_holder_of_an_amount_sees_the_work_of_the_first() {
    fn is_last(holders: &Amount) -> bool {
        holders.get() != 2 || holders.update(|_| Some(1)) != Some(2)
    }
    needs_each_ordering("sync.rs", || {
        let let_go = |holders: &Amount, number: &Cell<u32>| {
            assert_eq!(number.get(), 0);
            if is_last(holders) {
                count(number);
            }
        };
        assert_eq!(race(Amount::new(2), let_go, let_go), 1);
    });
}

#[test]
fn a_published_pointer_leads_to_what_was_written_before() {
    needs_each_ordering("sync.rs", || {
        let follow = |pointer: &Published<Cell<u32>>, number: &Cell<u32>| {
            assert!(pointer.get().is_null() || number.get() == 1);
        };
        race(Published::null(), follow, |pointer, number| {
            count(number);
            pointer.set(ptr::from_ref(number));
        });
    });
}

/// The log has one entry, which the second range takes over while the first is being read.
#[test]
fn a_reader_of_released_memory_gets_a_true_range_or_everything() {
    needs_ordering(|| {
        let read = |log: &Log<1>, _: &Cell<u32>| {
            log.read(&mut 0, |range| assert!([10..11, 0..usize::MAX].contains(&range)));
        };
        race(Log::new(), read, |log, _| [10, 20].into_iter().for_each(|at| log.record(at, 1)));
    });
}

#[test]
fn a_reader_that_was_lapped_gets_everything_once() {
    loom::model(|| {
        Stock::up();
        let (log, mut place) = (Log::<2>::new(), 0);
        let mut read = |count: usize| {
            (0..count).for_each(|at| log.record(at, 1));
            let mut ranges = Vec::new();
            log.read(&mut place, |range| ranges.push((range.start, range.end)));
            ranges
        };
        assert_eq!(read(2), [(0, 1), (1, 2)]);
        assert_eq!(read(3), [(0, usize::MAX)]);
        assert_eq!(read(1), [(0, 1)]);
    });
}
