//! Bounds-checked access to memory that other processes map too.
//!
//! The rings and the inbox touch memory through this type alone, so that `tests/loom` can run
//! them on a model of it.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::link::Span;

/// Part of a mapped segment, aligned to 8 bytes.
#[derive(Clone, Copy)]
pub struct Shared(Span);

impl Shared {
    /// # Safety
    /// `memory` is aligned to 8 bytes, and mapped for writing while this or a part is in use.
    pub unsafe fn new(memory: Span) -> Self {
        Self(memory)
    }

    #[inline(always)]
    fn range(self, at: usize, len: usize) -> Span {
        assert!(at <= self.0.len() && len <= self.0.len() - at);
        self.0.skip(at).take(len)
    }

    #[inline(always)]
    pub fn part(self, at: usize, len: usize) -> Self {
        assert!(at.is_multiple_of(8));
        Self(self.range(at, len))
    }

    #[inline(always)]
    pub fn span(self) -> Span {
        self.0
    }

    /// Lends the bytes of a piece that was received and not yet released.
    #[inline(always)]
    pub fn lend<T>(self, borrower: impl FnOnce(&mut [u8]) -> T) -> T {
        // SAFETY: a piece is handed out once, and its sender stays out of it until it is released.
        borrower(unsafe { std::slice::from_raw_parts_mut(self.0.start(), self.0.len()) })
    }

    #[inline(always)]
    fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: `part` checks the bounds and the alignment of memory that stays mapped.
        unsafe { AtomicU64::from_ptr(self.part(at, 8).0.start().cast()) }
    }

    #[inline(always)]
    pub fn load(self, at: usize, order: Ordering) -> u64 {
        self.word(at).load(order)
    }

    #[inline(always)]
    pub fn store(self, at: usize, value: u64, order: Ordering) {
        self.word(at).store(value, order);
    }

    pub fn swap(self, at: usize, value: u64, order: Ordering) -> u64 {
        self.word(at).swap(value, order)
    }

    pub fn fetch_and(self, at: usize, value: u64, order: Ordering) -> u64 {
        self.word(at).fetch_and(value, order)
    }

    pub fn fetch_add(self, at: usize, value: u64, order: Ordering) -> u64 {
        self.word(at).fetch_add(value, order)
    }

    /// `order` applies on success.
    pub fn compare_exchange(
        self,
        at: usize,
        old: u64,
        new: u64,
        order: Ordering,
    ) -> Result<u64, u64> {
        self.word(at).compare_exchange(old, new, order, Ordering::Relaxed)
    }

    #[inline(always)]
    pub fn write(self, at: usize, bytes: &[u8]) {
        self.range(at, bytes.len()).write(bytes);
    }
}
