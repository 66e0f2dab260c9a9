//! A hash table of first-in, first-out queues, one for each selector.
//!
//! A bucket chains only the heads of its queues, so a long queue costs its neighbours nothing.
//! Nodes are recycled, and the table allocates only when it holds more than ever before.

#![forbid(unsafe_code)]

use crate::portals::Selector;

/// No node. It is out of bounds, so one test finds the end of a list and checks the index.
const END: u32 = u32::MAX;
const FIRST_BUCKETS: usize = 64;

#[derive(Clone, Copy)]
struct Node<T> {
    key: Selector,
    value: T,
    /// The next node of this queue, or of the free list.
    next: u32,
    /// In a head: the last node of this queue.
    last: u32,
    /// In a head: the head of the bucket's next queue.
    chain: u32,
}

pub struct Queues<T> {
    nodes: Vec<Node<T>>,
    /// A power of two of them, and at least as many as there are nodes.
    buckets: Vec<u32>,
    /// Turns a hash into a bucket's index.
    shift: u32,
    free: u32,
}

impl<T: Copy> Queues<T> {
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

    /// The head before that of `key` in the bucket's chain, and the head of `key`.
    #[inline(always)]
    fn find(&self, bucket: usize, key: Selector) -> Option<(u32, u32)> {
        let (mut before, mut head) = (END, self.buckets[bucket]);
        loop {
            let node = self.nodes.get(head as usize)?;
            if node.key == key {
                return Some((before, head));
            }
            (before, head) = (head, node.chain);
        }
    }

    #[inline(always)]
    pub fn push(&mut self, key: Selector, value: T) {
        if self.free as usize >= self.nodes.len() {
            self.grow(key, value);
        }
        let bucket = self.bucket(key);
        let found = self.find(bucket, key);
        let index = self.free;
        let node = &mut self.nodes[index as usize];
        self.free = node.next;
        *node = Node { key, value, next: END, last: index, chain: self.buckets[bucket] };
        match found {
            Some((_, head)) => {
                let last = std::mem::replace(&mut self.nodes[head as usize].last, index);
                self.nodes[last as usize].next = index;
            }
            None => self.buckets[bucket] = index,
        }
    }

    #[inline(always)]
    pub fn front(&self, key: Selector) -> Option<&T> {
        let (_, head) = self.find(self.bucket(key), key)?;
        Some(&self.nodes[head as usize].value)
    }

    #[inline(always)]
    pub fn pop(&mut self, key: Selector) -> Option<T> {
        let bucket = self.bucket(key);
        let (before, head) = self.find(bucket, key)?;
        let Node { value, next, last, chain, .. } = self.nodes[head as usize];
        self.release(head);
        let successor = match self.nodes.get_mut(next as usize) {
            Some(heir) => {
                (heir.last, heir.chain) = (last, chain);
                next
            }
            None => chain,
        };
        match self.nodes.get_mut(before as usize) {
            Some(before) => before.chain = successor,
            None => self.buckets[bucket] = successor,
        }
        Some(value)
    }

    /// Removes the oldest value of `key` that is `wanted`.
    pub fn remove(&mut self, key: Selector, wanted: impl Fn(&T) -> bool) -> Option<T> {
        let (_, head) = self.find(self.bucket(key), key)?;
        if wanted(&self.nodes[head as usize].value) {
            return self.pop(key);
        }
        let mut before = head;
        loop {
            let index = self.nodes[before as usize].next;
            let Node { value, next, .. } = *self.nodes.get(index as usize)?;
            if wanted(&value) {
                self.nodes[before as usize].next = next;
                if next == END {
                    self.nodes[head as usize].last = before;
                }
                self.release(index);
                return Some(value);
            }
            before = index;
        }
    }

    #[inline(always)]
    fn release(&mut self, index: u32) {
        self.nodes[index as usize].next = self.free;
        self.free = index;
    }

    /// Adds a free node. The arguments only fill it.
    #[cold]
    fn grow(&mut self, key: Selector, value: T) {
        assert!(self.nodes.len() < END as usize, "too many receives or messages are waiting");
        self.free = self.nodes.len() as u32;
        self.nodes.push(Node { key, value, next: END, last: END, chain: END });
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
