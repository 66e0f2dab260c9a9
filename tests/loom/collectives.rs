//! The board, on which the ranks of a host run their collectives.

use std::pin::pin;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Waker};

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::thread;

use crate::board::{Board, Geometry, INLINE, LINE, Memory};
use crate::explore::{granted, needs_each_ordering};

const GEOMETRY: Geometry = Geometry { slots: 2, fragment: 2 * LINE };

/// Bytes, with a cell for each line through which loom watches them, and its first and last word.
struct Model {
    bytes: *mut u8,
    lines: Vec<(UnsafeCell<()>, [AtomicU64; 2])>,
}

#[derive(Clone, Copy)]
struct Shared(&'static Model);

// SAFETY: loom fails the test at any access to the bytes that is not ordered with the others.
unsafe impl Send for Shared {}

impl Shared {
    fn word(self, at: usize) -> Option<&'static AtomicU64> {
        [0, INLINE].iter().position(|&it| it == at % LINE).map(|it| &self.0.lines[at / LINE].1[it])
    }

    fn lines(self, at: usize, len: usize) -> impl Iterator<Item = &'static UnsafeCell<()>> {
        self.0.lines[at / LINE..(at + len).div_ceil(LINE)].iter().map(|line| &line.0)
    }
}

// SAFETY: `lines` checks the bounds of bytes that outlive the scenario's threads.
unsafe impl Memory for Shared {
    #[track_caller]
    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.word(at).unwrap().load(granted(order))
    }

    /// The other words only serve the dump.
    #[track_caller]
    fn store(&self, at: usize, value: u64, order: Ordering) {
        if let Some(word) = self.word(at) {
            word.store(value, granted(order));
        }
    }

    fn readable(&self, at: usize, len: usize) -> *const u8 {
        self.lines(at, len).for_each(|line| line.with(|_| ()));
        self.0.bytes.wrapping_add(at)
    }

    fn writable(&self, at: usize, len: usize) -> *mut u8 {
        self.lines(at, len).for_each(|line| line.with_mut(|_| ()));
        self.0.bytes.wrapping_add(at)
    }
}

fn finish<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(value) => return value,
            Poll::Pending => thread::yield_now(),
        }
    }
}

/// Two ranks take three steps, so that a slot is used again. In each, those that `post` are read.
fn steps(posts: fn(usize, u8) -> bool) {
    let size = 2 * GEOMETRY.section();
    let mut bytes = vec![0; size];
    let lines = (0..size / LINE).map(|_| (UnsafeCell::new(()), Default::default())).collect();
    let model = Box::into_raw(Box::new(Model { bytes: bytes.as_mut_ptr(), lines }));
    // SAFETY: the model is freed only after both ranks have ended.
    let memory = Shared(unsafe { &*model });
    let rank = move |me: usize| {
        let mut board = Board::new(memory, GEOMETRY, GEOMETRY.section(), 2, me);
        for (round, len) in (0..).zip([8, 100, INLINE]) {
            let step = board.begin();
            if posts(me, round) {
                finish(board.room(len));
                board.post(len, false, |to, _| to.fill(round + 10 * me as u8));
            }
            if posts(1 - me, round) {
                let post = finish(board.view.wait(1 - me, step));
                assert_eq!(post.bytes, vec![round + 10 * (1 - me as u8); len]);
            }
            board.finish();
        }
    };
    let other = thread::spawn(move || rank(1));
    rank(0);
    other.join().unwrap();
    // SAFETY: nothing refers to the model any more.
    drop(unsafe { Box::from_raw(model) });
}

#[test]
fn a_root_never_writes_over_a_post_that_is_being_read() {
    needs_each_ordering("board.rs", || steps(|rank, _| rank == 0));
}

#[test]
fn ranks_that_exchange_posts_read_each_whole() {
    crate::explore::needs_ordering(|| steps(|_, _| true));
}
