//! A hash table of first-in, first-out queues, one for each selector.
//!
//! A bucket chains only the heads of its queues, so a long queue costs its neighbours nothing.
//! Nodes are recycled, and the table allocates only when it holds more than ever before.

#![forbid(unsafe_code)]

use super::upkeep::count_step;
use crate::portals::Selector;

/// No node. It is out of bounds, so one test finds the end of a list and checks the index.
const END: u32 = u32::MAX;
const FIRST_BUCKETS: usize = 64;

/// Where a value is kept, for as long as it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Position(u32);

impl Position {
    pub const NOWHERE: Self = Self(END);
}

#[derive(Clone, Copy)]
struct Node<T> {
    /// [`Selector::NOTHING`] in a free node.
    key: Selector,
    value: T,
    /// The next node of this queue, or of the free list.
    next: u32,
    /// The previous node of this queue, which for its head is the last.
    previous: u32,
    /// In a head: the head of the bucket's next queue.
    chain: u32,
}

pub struct Queues<T> {
    nodes: Vec<Node<T>>,
    /// A power of two of them, and at least twice as many as there are nodes.
    buckets: Vec<u32>,
    /// Turns a hash into a bucket's index.
    shift: u32,
    free: u32,
}

/// Walks a bucket's chain from `head`. Returns the head before that of `key`, and that of `key`.
#[inline(always)]
fn find<T>(nodes: &[Node<T>], mut head: u32, key: Selector) -> Option<(u32, u32)> {
    let mut before = END;
    loop {
        count_step();
        let node = nodes.get(head as usize)?;
        if node.key == key {
            return Some((before, head));
        }
        (before, head) = (head, node.chain);
    }
}

impl<T: Copy + Default> Queues<T> {
    pub fn new() -> Self {
        let shift = u64::BITS - FIRST_BUCKETS.ilog2();
        Self { nodes: Vec::new(), buckets: vec![END; FIRST_BUCKETS], shift, free: END }
    }

    #[inline(always)]
    fn bucket(&self, key: Selector) -> usize {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let mixed = key.source.0.wrapping_mul(0x2545_f491).wrapping_add(key.bits);
        (mixed.wrapping_mul(GOLDEN_RATIO) >> self.shift) as usize
    }

    pub fn push(&mut self, key: Selector, value: T) -> Position {
        if self.free == END {
            self.grow();
        }
        let (bucket, index) = (self.bucket(key), self.free);
        let (nodes, first) = (&mut self.nodes[..], &mut self.buckets[bucket]);
        let previous = match find(nodes, *first, key) {
            Some((_, head)) => {
                let last = std::mem::replace(&mut nodes[head as usize].previous, index);
                nodes[last as usize].next = index;
                last
            }
            None => index,
        };
        let node = Node { key, value, next: END, previous, chain: *first };
        self.free = std::mem::replace(&mut nodes[index as usize], node).next;
        if previous == index {
            *first = index;
        }
        Position(index)
    }

    #[inline(always)]
    fn head(&self, key: Selector) -> Option<u32> {
        Some(find(&self.nodes, self.buckets[self.bucket(key)], key)?.1)
    }

    #[inline(always)]
    pub fn front(&self, key: Selector) -> Option<&T> {
        Some(&self.nodes[self.head(key)? as usize].value)
    }

    #[inline(always)]
    pub fn pop(&mut self, key: Selector) -> Option<T> {
        let bucket = self.bucket(key);
        let (nodes, first) = (&mut self.nodes[..], &mut self.buckets[bucket]);
        let (before, head) = find(nodes, *first, key)?;
        let node = &mut nodes[head as usize];
        let Node { value, next, previous, chain, .. } = *node;
        (node.key, node.next) = (Selector::NOTHING, std::mem::replace(&mut self.free, head));
        let successor = match nodes.get_mut(next as usize) {
            Some(heir) => {
                (heir.previous, heir.chain) = (previous, chain);
                next
            }
            None => chain,
        };
        *nodes.get_mut(before as usize).map_or(first, |before| &mut before.chain) = successor;
        Some(value)
    }

    /// Removes the value at `position`, if that is one of `key`'s and is `wanted`.
    pub fn remove(
        &mut self,
        key: Selector,
        Position(index): Position,
        wanted: impl FnOnce(&T) -> bool,
    ) -> Option<T> {
        let head = self.head(key)?;
        let node = self.nodes.get_mut(index as usize);
        let node = node.filter(|node| node.key == key && wanted(&node.value))?;
        if index == head {
            return self.pop(key);
        }
        let Node { value, next, previous, .. } = *node;
        (node.key, node.next) = (Selector::NOTHING, std::mem::replace(&mut self.free, index));
        self.nodes[previous as usize].next = next;
        self.nodes[if next == END { head } else { next } as usize].previous = previous;
        Some(value)
    }

    /// Every value with its position and its key, in no order.
    pub fn iter(&self) -> impl Iterator<Item = (Position, Selector, T)> {
        let nodes = (0..).zip(&self.nodes).inspect(|_| count_step());
        let used = nodes.filter(|(_, node)| node.key != Selector::NOTHING);
        used.map(|(index, node)| (Position(index), node.key, node.value))
    }

    /// How many values there is memory for.
    pub fn capacity(&self) -> usize {
        self.nodes.len()
    }

    /// Adds a free node.
    #[cold]
    fn grow(&mut self) {
        let (key, value) = (Selector::NOTHING, T::default());
        assert!(self.nodes.len() < END as usize, "too many receives or messages are waiting");
        self.free = self.nodes.len() as u32;
        self.nodes.push(Node { key, value, next: END, previous: END, chain: END });
        if self.nodes.len() * 2 <= self.buckets.len() {
            return;
        }
        let doubled = vec![END; self.buckets.len() * 2];
        self.shift -= 1;
        for mut head in std::mem::replace(&mut self.buckets, doubled) {
            while let Some(&Node { key, chain, .. }) = self.nodes.get(head as usize) {
                let bucket = self.bucket(key);
                self.nodes[head as usize].chain = self.buckets[bucket];
                self.buckets[bucket] = head;
                head = chain;
            }
        }
    }
}
