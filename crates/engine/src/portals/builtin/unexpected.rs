//! The list of unexpected puts, searched from the oldest, in constant time.
//!
//! Every put is indexed under its exact selector. Only when a search with a wildcard gets past the
//! first few are the puts filed under the three wildcards that fit them too, each put once.

#![forbid(unsafe_code)]

use std::iter::successors;

use slab::Slab;

use super::queues::{Position, Queues};
use super::upkeep::{count_step, rebuild_below};
use crate::portals::Selector;

/// Looking at this many puts is cheaper than filing them.
const GLANCE: usize = 8;
const NONE: u32 = u32::MAX;

pub struct Unexpected<M> {
    puts: Slab<Put<M>>,
    /// Keys of `puts`.
    by_exact: Queues<u32>,
    by_wildcard: Queues<u32>,
    oldest: u32,
    newest: u32,
    /// This put and all older ones are in `by_wildcard`.
    newest_filed: u32,
}

/// An item of a doubly linked list in order of arrival.
struct Put<M> {
    exact: Selector,
    older: u32,
    newer: u32,
    /// Where it is under each of its [`wildcards`], once it is filed.
    filed: [Position; 3],
    message: M,
}

fn wildcards(exact: Selector) -> [Selector; 3] {
    [exact.any_source(), exact.any_tag(), exact.any_tag().any_source()]
}

impl<M> Unexpected<M> {
    pub fn new() -> Self {
        Self {
            puts: Slab::new(),
            by_exact: Queues::new(),
            by_wildcard: Queues::new(),
            oldest: NONE,
            newest: NONE,
            newest_filed: NONE,
        }
    }

    /// False only if no put fits.
    #[inline(always)]
    pub fn may_fit(&self, selector: Selector) -> bool {
        self.oldest != NONE && {
            std::hint::cold_path();
            !selector.is_exact() || self.by_exact.front(selector).is_some()
        }
    }

    pub fn push(&mut self, exact: Selector, message: M) {
        let (older, filed) = (self.newest, [Position::NOWHERE; 3]);
        self.newest = self.puts.insert(Put { exact, older, newer: NONE, filed, message }) as u32;
        match self.puts.get_mut(older as usize) {
            Some(older) => older.newer = self.newest,
            None => self.oldest = self.newest,
        }
        self.by_exact.push(exact, self.newest);
    }

    /// The exact selectors of the puts, oldest first.
    pub fn selectors(&self) -> impl Iterator<Item = Selector> {
        let put = |key: u32| self.puts.get(key as usize).inspect(|_| count_step());
        successors(put(self.oldest), move |it| put(it.newer)).map(|it| it.exact)
    }

    /// The exact selector of the oldest put that fits, if `selector` is not one itself.
    #[inline(always)]
    fn narrow(&mut self, selector: Selector) -> Option<Selector> {
        if selector.is_exact() { Some(selector) } else { self.narrow_wildcard(selector) }
    }

    fn narrow_wildcard(&mut self, selector: Selector) -> Option<Selector> {
        let fits = |exact: &Selector| selector.accepts(exact.source, exact.match_bits());
        let found = self.selectors().take(GLANCE).find(fits);
        if found.is_some() || self.puts.len() <= GLANCE {
            return found;
        }
        self.file();
        Some(self.puts[*self.by_wildcard.front(selector)? as usize].exact)
    }

    fn file(&mut self) {
        let mut key = self.puts.get(self.newest_filed as usize).map_or(self.oldest, |it| it.newer);
        while let Some(put) = self.puts.get_mut(key as usize) {
            count_step();
            put.filed = wildcards(put.exact).map(|wildcard| self.by_wildcard.push(wildcard, key));
            key = put.newer;
        }
        self.newest_filed = self.newest;
    }

    /// The oldest put that fits.
    #[inline(always)]
    pub fn search(&mut self, selector: Selector) -> Option<&M> {
        if self.oldest == NONE { None } else { self.search_all(selector) }
    }

    fn search_all(&mut self, selector: Selector) -> Option<&M> {
        let exact = self.narrow(selector)?;
        Some(&self.puts[*self.by_exact.front(exact)? as usize].message)
    }

    /// Removes the oldest put that fits.
    #[inline]
    pub fn claim(&mut self, selector: Selector) -> Option<M> {
        let exact = self.narrow(selector)?;
        let key = self.by_exact.pop(exact)?;
        let Put { older, newer, filed, message, .. } = self.puts.remove(key as usize);
        match self.puts.get_mut(older as usize) {
            Some(put) => put.newer = newer,
            None => self.oldest = newer,
        }
        match self.puts.get_mut(newer as usize) {
            Some(put) => put.older = older,
            None => self.newest = older,
        }
        if filed[0] != Position::NOWHERE {
            self.unfile(exact, filed);
            if self.newest_filed == key {
                self.newest_filed = older;
            }
        }
        if self.puts.len() < rebuild_below(self.capacity()) {
            self.rebuild();
        }
        Some(message)
    }

    #[inline(never)]
    fn unfile(&mut self, exact: Selector, filed: [Position; 3]) {
        for (wildcard, position) in wildcards(exact).into_iter().zip(filed) {
            self.by_wildcard.remove(wildcard, position, |_| true).expect("the put is filed");
        }
    }

    /// How many puts there is memory for.
    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.puts.capacity()
    }

    #[cold]
    fn rebuild(&mut self) {
        let Self { mut puts, oldest: mut key, .. } = std::mem::replace(self, Self::new());
        while let Some(put) = puts.try_remove(key as usize) {
            self.push(put.exact, put.message);
            key = put.newer;
        }
    }
}
