//! The priority list: entries that wait for puts, searched from the oldest, in constant time.
//!
//! Puts mostly arrive in the order in which their entries were appended. So new entries wait in a
//! plain queue, and are filed in a hash table only when a put passes its front. Every filed entry
//! is thus older than every queued one.

#![forbid(unsafe_code)]

use super::fifo::Fifo;
use super::queues::Queues;
use crate::portals::{Process, Selector};

pub struct Entries<E> {
    queued: Fifo<(Selector, E)>,
    /// Each entry with its place in the order of filing.
    filed: Queues<(E, u64)>,
    ever_filed: u64,
    /// How many of the filed entries are exact, and how many have a wildcard.
    exact: usize,
    wildcards: usize,
}

impl<E: Copy + Default> Entries<E> {
    pub fn new() -> Self {
        Self { queued: Fifo::new(), filed: Queues::new(), ever_filed: 0, exact: 0, wildcards: 0 }
    }

    #[inline]
    pub fn append(&mut self, selector: Selector, entry: E) {
        self.queued.push((selector, entry));
    }

    /// Appends unless that takes memory.
    #[inline(always)]
    pub fn append_now(&mut self, selector: Selector, entry: E) -> bool {
        self.queued.push_now((selector, entry))
    }

    /// Like [`take`](Self::take), but it may find nothing where finding it takes more than a look.
    #[inline(always)]
    pub fn take_now(&mut self, source: Process, bits: u64) -> Option<E> {
        if self.exact | self.wildcards != 0 {
            std::hint::cold_path();
            if self.wildcards > 0 {
                return None;
            }
            if let Some((entry, _)) = self.filed.pop(Selector::new(source, bits)) {
                self.exact -= 1;
                return Some(entry);
            }
        }
        self.take_queued(source, bits)
    }

    /// Removes the oldest entry that accepts a put.
    #[inline]
    pub fn take(&mut self, source: Process, bits: u64) -> Option<E> {
        self.take_filed(source, bits)
            .or_else(|| self.take_queued(source, bits))
            .or_else(|| self.file_queued().then(|| self.take_filed(source, bits)).flatten())
    }

    /// Removes an entry that was appended with `selector`.
    pub fn unlink(&mut self, selector: Selector, wanted: impl Fn(&E) -> bool) -> bool {
        self.file_queued();
        let found = self.filed.remove(selector, |(entry, _)| wanted(entry)).is_some();
        *self.count_of(selector) -= usize::from(found);
        found
    }

    #[inline(always)]
    fn take_queued(&mut self, source: Process, bits: u64) -> Option<E> {
        let exact = Selector::new(source, bits);
        let accepts = |(front, _): &(Selector, E)| *front == exact || front.accepts(source, bits);
        Some(self.queued.pop_if(accepts)?.1)
    }

    #[inline]
    fn take_filed(&mut self, source: Process, bits: u64) -> Option<E> {
        let mut best = Selector::new(source, bits);
        if self.wildcards > 0 {
            let fitting = [best, best.any_source(), best.any_tag(), best.any_tag().any_source()];
            let age = |selector| Some((self.filed.front(selector)?.1, selector));
            best = fitting.into_iter().filter_map(age).min_by_key(|&(order, _)| order)?.1;
        } else if self.exact == 0 {
            return None;
        }
        let (entry, _) = self.filed.pop(best)?;
        *self.count_of(best) -= 1;
        Some(entry)
    }

    /// Returns whether there were any.
    fn file_queued(&mut self) -> bool {
        let before = self.ever_filed;
        while let Some((selector, entry)) = self.queued.pop_if(|_| true) {
            self.ever_filed += 1;
            *self.count_of(selector) += 1;
            self.filed.push(selector, (entry, self.ever_filed));
        }
        self.ever_filed != before
    }

    /// Those of all entries, oldest first.
    pub fn selectors(&self) -> Vec<Selector> {
        let mut filed: Vec<_> = self.filed.iter().collect();
        filed.sort_by_key(|&(_, (_, order))| order);
        let filed = filed.into_iter().map(|(selector, _)| selector);
        filed.chain(self.queued.iter().map(|(selector, _)| selector)).collect()
    }

    #[cfg(test)]
    pub fn wildcards(&self) -> usize {
        self.wildcards + self.queued.iter().filter(|(selector, _)| !selector.is_exact()).count()
    }

    fn count_of(&mut self, selector: Selector) -> &mut usize {
        if selector.is_exact() { &mut self.exact } else { &mut self.wildcards }
    }
}
