//! The registration cache.
//!
//! Entries cover whole pages and may overlap; none is ever widened, since a neighbour may be
//! read-only. One whose memory was released is found no more, and goes when its last user does.
//!
//! Whether its memory can be watched is asked when it is first used again, so that buffers which are
//! used once do not pay for that.
//!
//! A region that peers could read lingers for a moment after that. A read request that the adapter
//! repeated may still be on its way, and would break the connection if its region were gone.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use ferrule_base::Access;
use slab::Slab;

use super::STATS;
use super::released::Log;

const LINGER: Duration = Duration::from_secs(1);
const MOST_LINGERING: usize = 1024;

struct Lingering<R> {
    _region: R,
    len: usize,
    until: Instant,
}

struct Entry<R> {
    region: R,
    pages: Range<usize>,
    access: Access,
    users: usize,
    last_used: u64,
    is_watched: bool,
}

/// Why the kernel did not register memory.
pub enum Refusal {
    Shortage,
    Other,
}

/// Registrations of type `R`, which ends one when dropped.
pub struct Cache<R> {
    entries: Slab<Entry<R>>,
    /// The start and the key of each entry that may be handed out.
    index: BTreeSet<(usize, usize)>,
    /// No indexed entry is longer.
    longest: usize,
    /// The keys of entries without users, by when they were last used.
    idle: BTreeMap<u64, usize>,
    /// Oldest first. Their bytes count as idle.
    lingering: VecDeque<Lingering<R>>,
    looks: u8,
    clock: u64,
    pinned: usize,
    idle_bytes: usize,
    most_idle: usize,
    pub most_pinned: usize,
    /// Without it, nothing is shared or kept.
    log: Option<&'static Log>,
    position: usize,
}

impl<R> Cache<R> {
    pub fn new(log: Option<&'static Log>, most_idle: usize) -> Self {
        Self {
            entries: Slab::new(),
            index: BTreeSet::new(),
            longest: 0,
            idle: BTreeMap::new(),
            lingering: VecDeque::new(),
            looks: 0,
            clock: 0,
            pinned: 0,
            idle_bytes: 0,
            most_idle,
            most_pinned: usize::MAX,
            log,
            position: log.map_or(0, Log::count),
        }
    }

    pub fn region(&self, key: usize) -> &R {
        &self.entries[key].region
    }

    /// The keys of indexed entries that could reach `reaching`, and start before `before`.
    fn near(&self, reaching: usize, before: usize) -> impl Iterator<Item = usize> {
        let first = reaching.saturating_sub(self.longest).min(before);
        self.index.range((first, 0)..(before, 0)).rev().map(|&(_, key)| key)
    }

    /// Forgets the memory that has been released.
    #[inline(always)]
    pub fn refresh(&mut self) {
        if let Some(log) = self.log.filter(|log| log.count() != self.position) {
            self.catch_up(log);
        }
        if !self.lingering.is_empty() {
            self.end_lingering();
        }
    }

    /// Reads the clock only now and then.
    #[cold]
    fn end_lingering(&mut self) {
        self.looks = self.looks.wrapping_add(1);
        if self.looks.is_multiple_of(32) {
            let now = Instant::now();
            while self.lingering.front().is_some_and(|it| it.until <= now) && self.drop_lingering()
            {
            }
        }
    }

    fn drop_lingering(&mut self) -> bool {
        let Some(Lingering { len, .. }) = self.lingering.pop_front() else { return false };
        self.idle_bytes -= len;
        self.unpinned(len);
        true
    }

    fn unpinned(&mut self, len: usize) {
        self.pinned -= len;
        STATS.bytes_pinned.sub(len);
    }

    #[cold]
    fn catch_up(&mut self, log: &Log) {
        let mut position = self.position;
        log.read(&mut position, |gone| {
            let near = self.near(gone.start, gone.end);
            let hit: Vec<_> =
                near.filter(|&key| self.entries[key].pages.end > gone.start).collect();
            hit.into_iter().for_each(|key| self.retire(key));
        });
        self.position = position;
    }

    fn retire(&mut self, key: usize) {
        let entry = &self.entries[key];
        self.index.remove(&(entry.pages.start, key));
        if self.index.is_empty() {
            self.longest = 0;
        }
        if entry.users == 0 {
            let len = entry.pages.len();
            if self.idle.remove(&entry.last_used).is_some() {
                self.idle_bytes -= len;
            }
            let Entry { region, access, .. } = self.entries.remove(key);
            if self.log.is_none() || !access.contains(Access::REMOTE_READ) {
                return self.unpinned(len);
            }
            self.idle_bytes += len;
            let until = Instant::now() + LINGER;
            self.lingering.push_back(Lingering { _region: region, len, until });
            if self.lingering.len() > MOST_LINGERING {
                self.drop_lingering();
            }
        }
    }

    /// Takes a step towards pinning less, if there is one to take.
    fn evict(&mut self) -> bool {
        self.drop_lingering() || self.retire_oldest()
    }

    fn retire_oldest(&mut self) -> bool {
        self.idle.values().next().copied().map(|key| self.retire(key)).is_some()
    }

    /// Leaves half of what is pinned to others from now on. Returns whether any was released.
    pub fn shrink(&mut self) -> bool {
        let before = self.pinned;
        self.most_pinned = self.most_pinned.min(before / 2);
        while self.pinned > self.most_pinned && self.evict() {}
        self.pinned < before
    }

    /// The key of an entry that covers `pages`, made by `register` if need be. An `essential` one
    /// may exceed `most_pinned`.
    pub fn acquire(
        &mut self,
        pages: Range<usize>,
        access: Access,
        essential: bool,
        is_watched: impl Fn(&Range<usize>) -> bool,
        mut register: impl FnMut() -> Result<R, Refusal>,
    ) -> Option<usize> {
        self.refresh();
        let covers =
            |entry: &Entry<R>| entry.pages.end >= pages.end && entry.access.contains(access);
        let found = self.near(pages.end, pages.start + 1).find(|&key| covers(&self.entries[key]));
        let found = found.filter(|&key| {
            let entry = &mut self.entries[key];
            entry.is_watched = entry.is_watched || is_watched(&entry.pages);
            entry.is_watched || {
                self.retire(key);
                false
            }
        });
        if let Some(key) = found {
            let entry = &mut self.entries[key];
            if entry.users == 0 {
                self.idle.remove(&entry.last_used);
                self.idle_bytes -= entry.pages.len();
            }
            entry.users += 1;
            STATS.registration_hits.add(1);
            return Some(key);
        }
        if !essential && self.pinned - self.idle_bytes + pages.len() > self.most_pinned {
            return None;
        }
        while self.pinned + pages.len() > self.most_pinned && self.evict() {}
        let region = loop {
            match register() {
                Ok(region) => break region,
                Err(Refusal::Shortage) if self.evict() => {}
                Err(_) => return None,
            }
        };
        STATS.registration_misses.add(1);
        STATS.bytes_pinned.add(pages.len());
        self.pinned += pages.len();
        let (start, len) = (pages.start, pages.len());
        let entry = Entry { region, pages, access, users: 1, last_used: 0, is_watched: false };
        let key = self.entries.insert(entry);
        if self.log.is_some() {
            self.index.insert((start, key));
            self.longest = self.longest.max(len);
        }
        Some(key)
    }

    pub fn release(&mut self, key: usize) {
        let entry = &mut self.entries[key];
        entry.users -= 1;
        if entry.users > 0 {
            return;
        }
        if !self.index.contains(&(entry.pages.start, key)) {
            return self.retire(key);
        }
        self.clock += 1;
        entry.last_used = self.clock;
        self.idle.insert(self.clock, key);
        self.idle_bytes += entry.pages.len();
        while self.idle.len() > self.most_idle && self.retire_oldest() {}
        while self.pinned > self.most_pinned && self.evict() {}
    }
}

impl<R> Drop for Cache<R> {
    fn drop(&mut self) {
        STATS.bytes_pinned.sub(self.pinned);
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use proptest::prelude::*;

    use super::*;

    const PAGES: usize = 24;

    /// The generation of each page when it was registered, and a count of live registrations.
    struct Snapshot {
        start: usize,
        generations: Vec<u32>,
        access: Access,
        _live: Rc<()>,
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn no_stale_registration_is_handed_out_and_the_limits_hold(
            steps in prop::collection::vec((0..5u8, 0..PAGES - 6, 1..7usize, 0..8u32), 0..200),
        ) {
            let log = &*Box::leak(Box::new(Log::new()));
            let mut cache = Cache::new(Some(log), 4);
            cache.most_pinned = 20;
            let (mut memory, mut held, live) = ([0; PAGES], Vec::new(), Rc::new(()));
            for (choice, start, len, bits) in steps {
                let (pages, access) = (start..start + len, Access::from_bits_truncate(bits));
                match choice {
                    0 => {
                        log.record(start, len);
                        memory[pages].iter_mut().for_each(|generation| *generation += 1);
                    }
                    1 | 2 if !held.is_empty() => cache.release(held.swap_remove(start % held.len())),
                    _ => {
                        let now = &memory[pages.clone()];
                        let made = || Ok(Snapshot { start, generations: now.into(), access, _live: live.clone() });
                        let key = cache.acquire(pages.clone(), access, false, |_| true, made);
                        prop_assert!(key.is_some() || !held.is_empty());
                        if let Some(region) = key.map(|key| cache.region(key)) {
                            prop_assert_eq!(&region.generations[start - region.start..][..len], now);
                            prop_assert!(region.access.contains(access));
                        }
                        held.extend(key);
                    }
                }
                prop_assert!(cache.pinned <= 20 && Rc::strong_count(&live) - 1 <= held.len() + 4 + cache.lingering.len());
            }
            held.into_iter().for_each(|key| cache.release(key));
            log.record(0, PAGES);
            cache.refresh();
            cache.lingering.iter_mut().for_each(|it| it.until -= LINGER);
            (0..32).for_each(|_| cache.refresh());
            prop_assert_eq!((cache.pinned, Rc::strong_count(&live)), (0, 1));
        }
    }

    #[test]
    fn registrations_are_kept_only_when_releases_are_reported() {
        let log = Some(&*Box::leak(Box::new(Log::new())));
        for (log, is_watched, expected) in [(log, true, 1), (log, false, 3), (None, true, 3)] {
            let (mut cache, mut made) = (Cache::new(log, 4), 0);
            for pages in [0..8, 0..8, 2..4] {
                let count = || {
                    made += 1;
                    Ok(())
                };
                let key =
                    cache.acquire(pages, Access::empty(), false, |_| is_watched, count).unwrap();
                cache.release(key);
            }
            assert_eq!(made, expected);
        }
    }

    #[test]
    fn a_region_that_peers_could_read_lingers_until_its_room_is_needed() {
        let (mut cache, live) = (Cache::new(Some(Box::leak(Box::new(Log::new()))), 0), Rc::new(()));
        cache.most_pinned = 10;
        let mut left_after = |pages, access| {
            let key = cache.acquire(pages, access, false, |_| true, || Ok(live.clone())).unwrap();
            cache.release(key);
            Rc::strong_count(&live) - 1
        };
        assert_eq!(left_after(0..6, Access::REMOTE_READ), 1);
        assert_eq!(left_after(6..8, Access::LOCAL_WRITE), 1);
        assert_eq!(left_after(8..16, Access::LOCAL_WRITE), 0);
    }

    #[test]
    fn a_shortage_in_the_kernel_evicts_what_is_unused() {
        let (mut cache, live) = (Cache::new(Some(Box::leak(Box::new(Log::new()))), 4), Rc::new(()));
        let only_one =
            || (Rc::strong_count(&live) == 1).then(|| live.clone()).ok_or(Refusal::Shortage);
        let first = cache.acquire(0..1, Access::empty(), false, |_| true, only_one).unwrap();
        assert!(cache.acquire(1..2, Access::empty(), false, |_| true, only_one).is_none());
        cache.release(first);
        assert!(cache.acquire(1..2, Access::empty(), false, |_| true, only_one).is_some());
    }
}
