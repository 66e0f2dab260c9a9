//! The priority list: entries that wait for puts, searched from the oldest, in constant time.
//!
//! Puts mostly arrive in the order in which their entries were appended. So new entries wait in a
//! plain queue, and are filed in a hash table only when a put passes its front, or one is
//! unlinked. Every filed entry is thus older than every queued one.

#![forbid(unsafe_code)]

use rustc_hash::FxHashMap;

use super::fifo::Fifo;
use super::queues::{Position, Queues};
use super::upkeep::{count_step, rebuild_below};
use crate::portals::{Entry, Process, Selector};

/// An entry that can be told from all others in the list.
pub trait Identified: Copy + Default {
    fn id(&self) -> usize;
}

impl Identified for Entry {
    fn id(&self) -> usize {
        self.user
    }
}

pub struct Entries<E> {
    queued: Fifo<(Selector, E)>,
    /// Each entry with its place in the order of filing.
    filed: Queues<(E, u64)>,
    ever_filed: u64,
    /// How many entries are filed, and how many of those have a wildcard.
    filed_count: usize,
    wildcards: usize,
    rebuild_below: usize,
    /// Made for unlinking an entry that is not the oldest of its selector.
    directory: Option<Directory>,
}

/// Where each filed entry is, by id. A match leaves it alone, so it also names entries that are
/// gone, and is dropped once it has taken enough new ones to pay for the next.
struct Directory {
    positions: FxHashMap<usize, Position>,
    room: usize,
}

impl<E: Identified> Entries<E> {
    pub fn new() -> Self {
        Self {
            queued: Fifo::new(),
            filed: Queues::new(),
            ever_filed: 0,
            filed_count: 0,
            wildcards: 0,
            rebuild_below: 0,
            directory: None,
        }
    }

    #[inline]
    pub fn append(&mut self, selector: Selector, entry: E) {
        if !self.append_now(selector, entry) {
            self.queued.push((selector, entry));
            self.rebuild_below = rebuild_below(self.capacity());
        }
    }

    /// Appends unless that takes memory.
    #[inline(always)]
    pub fn append_now(&mut self, selector: Selector, entry: E) -> bool {
        self.queued.push_now((selector, entry))
    }

    /// Like [`take`](Self::take), but it may find nothing where finding it takes more than a look.
    #[inline(always)]
    pub fn take_now(&mut self, source: Process, bits: u64) -> Option<E> {
        if self.filed_count | self.rebuild_below != 0 {
            std::hint::cold_path();
            if self.wildcards > 0 || self.len() < self.rebuild_below {
                return None;
            }
            if self.filed_count > 0
                && let Some((entry, _)) = self.filed.pop(Selector::new(source, bits))
            {
                self.filed_count -= 1;
                return Some(entry);
            }
        }
        self.take_queued(source, bits)
    }

    /// Removes the oldest entry that accepts a put.
    #[inline]
    pub fn take(&mut self, source: Process, bits: u64) -> Option<E> {
        self.shrink();
        self.take_filed(source, bits)
            .or_else(|| self.take_queued(source, bits))
            .or_else(|| self.file_queued().then(|| self.take_filed(source, bits)).flatten())
    }

    /// Removes the entry with this `id`, if it was appended with `selector` and is still there.
    pub fn unlink(&mut self, selector: Selector, id: usize) -> bool {
        self.shrink();
        self.file_queued();
        let found = match self.filed.front(selector) {
            None => None,
            Some((oldest, _)) if oldest.id() == id => self.filed.pop(selector),
            Some(_) => {
                let position = self.position(id);
                self.filed.remove(selector, position, |(entry, _)| entry.id() == id)
            }
        };
        found.inspect(|_| self.count_removal(selector)).is_some()
    }

    /// Where the entry is filed, if it still is.
    fn position(&mut self, id: usize) -> Position {
        let directory = self.directory.get_or_insert_with(|| Directory {
            positions: self.filed.iter().map(|(at, _, (entry, _))| (entry.id(), at)).collect(),
            room: self.filed.capacity(),
        });
        directory.positions.remove(&id).unwrap_or(Position::NOWHERE)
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
        } else if self.filed_count == 0 {
            return None;
        }
        let (entry, _) = self.filed.pop(best)?;
        self.count_removal(best);
        Some(entry)
    }

    fn count_removal(&mut self, selector: Selector) {
        self.filed_count -= 1;
        self.wildcards -= usize::from(!selector.is_exact());
    }

    /// Returns whether there were any.
    fn file_queued(&mut self) -> bool {
        if self.queued.len() == 0 {
            return false;
        }
        while let Some((selector, entry)) = self.queued.pop_if(|_| true) {
            count_step();
            self.ever_filed += 1;
            self.filed_count += 1;
            self.wildcards += usize::from(!selector.is_exact());
            let position = self.filed.push(selector, (entry, self.ever_filed));
            if let Some(directory) = &mut self.directory {
                directory.positions.insert(entry.id(), position);
                directory.room -= 1;
                self.directory.take_if(|directory| directory.room == 0);
            }
        }
        self.rebuild_below = rebuild_below(self.capacity());
        true
    }

    #[inline(always)]
    fn len(&self) -> usize {
        self.filed_count + self.queued.len()
    }

    /// How many entries the larger of the two tables has memory for.
    pub fn capacity(&self) -> usize {
        self.queued.capacity().max(self.filed.capacity())
    }

    #[inline(always)]
    fn shrink(&mut self) {
        if self.len() < self.rebuild_below {
            self.rebuild();
        }
    }

    #[cold]
    fn rebuild(&mut self) {
        let old = std::mem::replace(self, Self::new());
        old.oldest_first().for_each(|(selector, entry)| self.append(selector, entry));
    }

    fn oldest_first(&self) -> impl Iterator<Item = (Selector, E)> {
        let mut filed: Vec<_> = self.filed.iter().collect();
        filed.sort_unstable_by_key(|&(_, _, (_, order))| order);
        filed
            .into_iter()
            .map(|(_, selector, (entry, _))| (selector, entry))
            .chain(self.queued.iter())
    }

    /// Those of all entries, oldest first.
    pub fn selectors(&self) -> Vec<Selector> {
        self.oldest_first().map(|(selector, _)| selector).collect()
    }

    #[cfg(test)]
    pub fn wildcards(&self) -> usize {
        self.wildcards + self.queued.iter().filter(|(selector, _)| !selector.is_exact()).count()
    }
}
