//! Gives back the memory that a flood left in a collection.

#![forbid(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, Hash};

use slab::Slab;

/// Room for this many items is kept, as a program that fills it will do so again.
const KEPT: usize = 8 << 10;
/// With no more items than this, the flood is over.
const FEW: usize = 64;

pub trait Shrink {
    /// To be called after a removal. It costs two comparisons unless a flood has just drained.
    fn shrink_after_flood(&mut self);
}

macro_rules! shrink {
    () => {
        #[inline]
        fn shrink_after_flood(&mut self) {
            if self.capacity() > KEPT && self.len() <= FEW {
                std::hint::cold_path();
                self.shrink_to_fit();
            }
        }
    };
}

impl<T> Shrink for Slab<T> {
    shrink!();
}

impl<T> Shrink for VecDeque<T> {
    shrink!();
}

impl<K: Eq + Hash, V, S: BuildHasher> Shrink for HashMap<K, V, S> {
    shrink!();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slab_that_drains_from_its_oldest_item_shrinks_around_one_that_stays() {
        let mut slab: Slab<usize> = (0..10 * KEPT).enumerate().collect();
        for key in 1..10 * KEPT {
            assert_eq!(slab.remove(key), key);
            slab.shrink_after_flood();
        }
        assert!(slab.capacity() <= KEPT && slab[0] == 0);
    }
}
