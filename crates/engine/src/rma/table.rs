//! A table whose keys cannot be guessed, and go stale when their entry is removed.

#![forbid(unsafe_code)]

use ferrule_base::Shrink;
use slab::Slab;

pub struct Table<T> {
    entries: Slab<(u32, T)>,
    /// The state of a xorshift generator; zero until it is seeded.
    state: u32,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { entries: Slab::new(), state: 0 }
    }
}

impl<T> Table<T> {
    pub fn insert(&mut self, value: T) -> u64 {
        while self.state == 0 {
            self.state = u32::from_ne_bytes(ferrule_base::random());
        }
        self.state ^= self.state << 13;
        self.state ^= self.state >> 17;
        self.state ^= self.state << 5;
        u64::from(self.state) << 32 | self.entries.insert((self.state, value)) as u64
    }

    /// The part of a key that is enough while its entry is known to exist.
    pub fn index(key: u64) -> usize {
        key as u32 as usize
    }

    pub fn key_at(&self, index: usize) -> Option<u64> {
        self.entries.get(index).map(|(check, _)| u64::from(*check) << 32 | index as u64)
    }

    pub fn get_mut(&mut self, key: u64) -> Option<&mut T> {
        let (check, value) = self.entries.get_mut(Self::index(key))?;
        (u64::from(*check) == key >> 32).then_some(value)
    }

    pub fn remove(&mut self, key: u64) -> Option<T> {
        self.get_mut(key)?;
        let (_, value) = self.entries.remove(Self::index(key));
        self.entries.shrink_after_flood();
        Some(value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        self.entries.iter().filter_map(|(index, (_, value))| Some((self.key_at(index)?, value)))
    }
}
