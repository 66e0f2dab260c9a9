//! A model of shared memory, with the interface of the real one. Loom watches every access.

use std::sync::atomic::Ordering;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;

use super::explore::{granted, needs_each_ordering};
use super::fragment::LINE;

struct Line {
    /// Only the first two words of a line are ever used as atomics.
    words: [AtomicU64; 2],
    bytes: UnsafeCell<[u8; LINE]>,
}

// SAFETY: loom fails the test at any access to `bytes` that is not ordered with the others.
unsafe impl Sync for Line {}

pub struct Model {
    lines: Vec<Line>,
}

impl Model {
    /// Explores `test` on new memory. It joins its threads before it returns.
    pub fn check(file: &str, size: usize, test: fn(Shared)) {
        needs_each_ordering(file, move || {
            let line = |_| Line { words: Default::default(), bytes: UnsafeCell::new([0; LINE]) };
            let model = Self { lines: (0..size.div_ceil(LINE)).map(line).collect() };
            let model = Box::into_raw(Box::new(model));
            // SAFETY: the model is freed only after the test and its threads are over.
            unsafe {
                test(Shared { model: &*model, start: 0, len: size });
                drop(Box::from_raw(model));
            }
        });
    }
}

#[derive(Clone, Copy)]
pub struct Shared {
    model: &'static Model,
    start: usize,
    len: usize,
}

pub struct Lines(Shared);

impl Lines {
    pub fn get(&self, count: u32) -> Shared {
        self.0.part(count as usize * LINE % self.0.len, LINE)
    }
}

impl Shared {
    pub fn lines(self, at: usize, count: usize) -> Lines {
        Lines(self.part(at, count * LINE))
    }

    pub fn part(self, at: usize, len: usize) -> Self {
        assert!(at + len <= self.len);
        Self { start: self.start + at, len, ..self }
    }

    #[track_caller]
    fn word(self, at: usize, order: Ordering) -> (&'static AtomicU64, Ordering) {
        let at = self.part(at, 8).start;
        (&self.model.lines[at / LINE].words[at % LINE / 8], granted(order))
    }

    #[track_caller]
    pub fn load(self, at: usize, order: Ordering) -> u64 {
        let (word, order) = self.word(at, order);
        word.load(order)
    }

    #[track_caller]
    pub fn store(self, at: usize, value: u64, order: Ordering) {
        let (word, order) = self.word(at, order);
        word.store(value, order);
    }

    #[track_caller]
    pub fn swap(self, at: usize, value: u64, order: Ordering) -> u64 {
        let (word, order) = self.word(at, order);
        word.swap(value, order)
    }

    #[track_caller]
    pub fn fetch_add(self, at: usize, value: u64, order: Ordering) -> u64 {
        let (word, order) = self.word(at, order);
        word.fetch_add(value, order)
    }

    #[track_caller]
    pub fn fetch_and(self, at: usize, value: u64, order: Ordering) -> u64 {
        let (word, order) = self.word(at, order);
        word.fetch_and(value, order)
    }

    #[track_caller]
    pub fn compare_exchange(
        self,
        at: usize,
        old: u64,
        new: u64,
        order: Ordering,
    ) -> Result<u64, u64> {
        let (word, order) = self.word(at, order);
        word.compare_exchange(old, new, order, Ordering::Relaxed)
    }

    /// The cell and the range within it of each line that this memory touches.
    fn cells(
        self,
    ) -> impl Iterator<Item = (&'static UnsafeCell<[u8; LINE]>, std::ops::Range<usize>)> {
        let end = self.start + self.len;
        (self.start / LINE..end.div_ceil(LINE)).filter(move |_| self.len > 0).map(move |line| {
            let within = self.start.saturating_sub(line * LINE)..LINE.min(end - line * LINE);
            (&self.model.lines[line].bytes, within)
        })
    }

    pub fn prefetch<const EXCLUSIVE: bool>(self, _at: usize, _len: usize) {}

    pub fn write(self, at: usize, mut bytes: &[u8]) {
        for (cell, within) in self.part(at, bytes.len()).cells() {
            let source = bytes.split_off(..within.len()).expect("the lines cover the bytes");
            // SAFETY: loom checks that nobody else can be using the line.
            cell.with_mut(|line| unsafe { &mut *line }[within].copy_from_slice(source));
        }
    }

    pub fn write_non_temporal(self, at: usize, runs: [&[[u8; LINE]]; 3]) {
        self.write(at, runs.concat().as_flattened());
    }

    pub fn read(self) -> Vec<u8> {
        // SAFETY: loom checks that nobody can be writing the line.
        self.cells()
            .flat_map(|(cell, within)| cell.with(|line| unsafe { *line }[within].to_vec()))
            .collect()
    }
}
