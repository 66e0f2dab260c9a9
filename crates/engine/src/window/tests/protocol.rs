//! What the protocol sends, what it refuses, and who gets a lock. Rank 2 is on another host than 0.

use ferrule_base::PeerId;
use ferrule_base::testing::Random;
use zerocopy::IntoBytes;

use super::super::{Error, Mode, policy, wire};
use super::{Action, Flavour, Lab, Operation, SUM, Shape, lend};
use crate::datatype::Builder;
use crate::worker::Receiver;

impl Lab {
    fn frames_of(&self, work: impl FnOnce()) -> usize {
        let before = self.job.cables.frames();
        work();
        self.job.settle();
        self.job.cables.frames() - before
    }
}

#[test]
fn a_lock_its_operations_and_the_unlock_take_one_round_trip() {
    let (lab, mut one) = (Lab::new(Flavour::Created, 3, 8, 1), [1]);
    let frames = lab.frames_of(|| {
        lab.windows[0].lock(2, true, true).unwrap();
        (0..100).for_each(|_| lab.run(0, SUM, (2, 0), &mut one).unwrap());
        lab.windows[0].unlock(2).unwrap();
    });
    assert_eq!((frames, lab.memory(2)[0]), (2, 100));
}

#[test]
fn ranks_of_a_host_send_nothing_for_an_allocated_window_that_spans_hosts() {
    let lab = Lab::new(Flavour::Allocated, 3, 8, 1);
    let frames = lab.frames_of(|| {
        lab.windows[0].lock(1, true, true).unwrap();
        lab.run(0, SUM, (1, 3), &mut [7]).unwrap();
        lab.windows[0].unlock(1).unwrap();
    });
    assert_eq!((frames, lab.memory(1)[3]), (0, 7));
}

#[test]
fn a_strided_put_is_one_message() {
    let (lab, mut words) = (Lab::new(Flavour::Created, 3, 1000, 1), [9; 500]);
    let layout = Builder::default().blocks(0, 4, 500, 8).finish(4000).unwrap();
    let frames = lab.frames_of(|| {
        lab.windows[0].lock_all(true).unwrap();
        let put = lab.operation(Action::Put, 2, 0, Shape::items(&layout, 1).unwrap());
        let operand = lend(&mut words, Shape::bytes(2000));
        lab.windows[0].start(Operation { operand, ..put }).unwrap();
        lab.windows[0].flush(2, false).unwrap();
    });
    assert_eq!((frames, lab.memory(2)), (2, [9, 0].repeat(500)));
}

#[test]
fn a_long_accumulate_waits_for_its_target() {
    const WORDS: usize = policy::IN_FLIGHT as usize;
    let (lab, mut words) = (Lab::new(Flavour::Created, 3, WORDS, 1), vec![1; WORDS]);
    lab.windows[0].lock_all(false).unwrap();
    lab.run(0, SUM, (2, 0), &mut words).unwrap();
    let applied = lab.memory(2).iter().sum::<u32>() as usize;
    assert!(4 * (WORDS - applied) <= policy::IN_FLIGHT as usize + 4096);
    lab.windows[0].unlock_all().unwrap();
}

#[test]
fn a_request_finishes_when_its_data_is_here() {
    let (lab, mut word, mut finished) = (Lab::new(Flavour::Created, 3, 8, 1), [5], Vec::new());
    let window = &lab.windows[0];
    window.lock_all(true).unwrap();
    lab.run(0, Action::Get, (2, 0), &mut word).unwrap();
    assert_eq!(window.watch(2, || 42), Ok(Some(42)));
    assert_eq!(window.all.progress(|_, _| ()), 0);
    lab.job.settle();
    window.all.progress(|request, outcome| finished.push((request, outcome)));
    assert_eq!((finished, word), (vec![(42, Ok(()))], [0]));
}

#[test]
fn calls_in_the_wrong_epoch_are_refused() {
    let lab = Lab::new(Flavour::Allocated, 3, 8, 1);
    let (window, refused) = (&lab.windows[0], Err(Error::Epoch));
    let put = |rank| lab.run(0, Action::Put, (rank, 0), &mut [1]);
    assert_eq!([put(1), put(2), window.flush(2, false), window.flush_all(true)], [refused; 4]);
    assert_eq!(
        [window.unlock(2), window.unlock_all(), window.complete(), window.wait()],
        [refused; 4]
    );
    window.lock(0, false, true).unwrap();
    assert_eq!([put(1), window.lock(0, false, true), window.lock_all(true)], [refused; 3]);
    assert_eq!([window.fence(false, || ()), window.access(&[], true)], [refused; 2]);
    assert_eq!(lab.job.cables.frames(), 0);
    assert!((0..3).all(|rank| lab.memory(rank) == [0; 8]));
}

#[test]
fn an_operation_that_ends_beyond_the_window_touches_nothing() {
    for flavour in [Flavour::Created, Flavour::Allocated, Flavour::Dynamic] {
        let (lab, mut words) = (Lab::new(flavour, 3, 5000, 1), [1; 5000]);
        lab.windows[0].lock_all(true).unwrap();
        for (rank, action) in
            (0..3).flat_map(|it| [(it, Action::Put), (it, SUM), (it, Action::Get)])
        {
            let outcome = lab.run(0, action, (rank, 1), &mut words);
            assert_eq!(outcome.and(lab.windows[0].flush(rank, false)), Err(Error::Range));
            assert!(lab.memory(rank) == [0; 5000] && words == [1; 5000]);
        }
    }
}

#[test]
fn a_lock_excludes_ranks_of_its_own_host_and_of_others() {
    const TURNS: u32 = 100;
    for flavour in [Flavour::Created, Flavour::Allocated] {
        let lab = &Lab::new(flavour, 5, 1, 1);
        let count = move |origin: usize| {
            let (window, mut word) = (&lab.windows[origin], [0]);
            for _ in 0..TURNS {
                window.lock(0, true, true).unwrap();
                lab.run(origin, Action::Get, (0, 0), &mut word).unwrap();
                window.flush(0, false).unwrap();
                word[0] += 1;
                lab.run(origin, Action::Put, (0, 0), &mut word).unwrap();
                window.unlock(0).unwrap();
            }
        };
        std::thread::scope(|scope| (0..5).for_each(|it| _ = scope.spawn(move || count(it))));
        assert_eq!(lab.memory(0), [5 * TURNS]);
    }
}

#[test]
fn an_unlock_on_the_host_lets_another_host_in() {
    let (lab, mut one) = (Lab::new(Flavour::Allocated, 3, 1, 1), [1]);
    lab.windows[1].lock(0, true, true).unwrap();
    lab.windows[2].lock(0, true, true).unwrap();
    lab.run(2, SUM, (0, 0), &mut one).unwrap();
    lab.windows[2].all.progress(|_, _| ());
    lab.job.settle();
    assert_eq!(lab.memory(0), [0]);
    lab.windows[1].unlock(0).unwrap();
    lab.job.settle();
    assert_eq!(lab.memory(0), [1]);
}

#[test]
fn a_rank_that_locks_again_and_again_starves_nobody() {
    let lab = Lab::new(Flavour::Allocated, 1, 1, 1);
    let control = lab.windows[0].segment.control(0);
    assert!(control.lock(Mode::Exclusive).is_ok());
    let Err(waiter) = control.lock(Mode::Exclusive) else { panic!("two hold the lock") };
    let again = |_: &u32| {
        control.unlock(Mode::Exclusive);
        control.lock(Mode::Exclusive).is_ok()
    };
    assert_eq!((0..1000).take_while(again).count(), policy::PASSES as usize);
    assert!(control.retry(&waiter));
}

#[test]
fn nonsense_from_a_peer_stays_within_the_window() {
    let (lab, mut random) = (Lab::new(Flavour::Dynamic, 3, 64, 1), Random(7));
    let base = lab.starts[0].0;
    lab.windows[0].detach(base + 4).unwrap();
    // SAFETY: these are some of the words that were just detached.
    unsafe { lab.windows[0].attach(base + 4, 124) }.unwrap();
    for _ in 0..20_000 {
        let mut small = |limit| random.below(limit) as u8;
        let header = wire::Header { rank: 2.into(), flags: small(32), ..Default::default() };
        let mut frame = header.as_bytes().to_vec();
        let kind = [small(7), 0x80 | small(7), wire::LAYOUT][usize::from(small(3))];
        frame.extend([kind, small(13), small(30), small(4), small(48), 0, 0, 0]);
        frame.extend((base + usize::from(small(200))).to_le_bytes());
        (0..small(12))
            .for_each(|_| frame.extend([small(99), 0, 0, 0, 0, 0, 0, small(9) / 8 * 255]));
        lab.windows[0].all.message(PeerId(2), small(5), &mut frame);
    }
    lab.job.settle();
    assert!(lab.memory(0)[..32] != [0; 32] && lab.memory(0)[32..] == [0; 32]);
}
