//! A hash table of first-in, first-out queues, one for each selector.
//!
//! A bucket chains only the heads of its queues, so a long queue costs its neighbours nothing.
//! Nodes are recycled, and the table allocates only when it holds more than ever before.

#![forbid(unsafe_code)]

use std::iter::successors;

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

    pub fn push(&mut self, key: Selector, value: T) {
        while !self.push_now(key, value) {
            self.grow();
        }
    }

    /// Pushes unless there is no free node.
    #[inline(always)]
    fn push_now(&mut self, key: Selector, value: T) -> bool {
        let (bucket, index) = (self.bucket(key), self.free);
        let (nodes, first) = (&mut self.nodes[..], &mut self.buckets[bucket]);
        let Some(node) = nodes.get_mut(index as usize) else { return false };
        self.free = node.next;
        *node = Node { key, value, next: END, last: index, chain: *first };
        match find(nodes, *first, key) {
            Some((_, head)) => {
                let last = std::mem::replace(&mut nodes[head as usize].last, index);
                nodes[last as usize].next = index;
            }
            None => *first = index,
        }
        true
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
        let Node { value, next, last, chain, .. } = nodes[head as usize];
        nodes[head as usize].next = std::mem::replace(&mut self.free, head);
        let successor = match nodes.get_mut(next as usize) {
            Some(heir) => {
                (heir.last, heir.chain) = (last, chain);
                next
            }
            None => chain,
        };
        *nodes.get_mut(before as usize).map_or(first, |before| &mut before.chain) = successor;
        Some(value)
    }

    /// Removes the oldest value of `key` that is `wanted`.
    pub fn remove(&mut self, key: Selector, wanted: impl Fn(&T) -> bool) -> Option<T> {
        let head = self.head(key)?;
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
                self.nodes[index as usize].next = std::mem::replace(&mut self.free, index);
                return Some(value);
            }
            before = index;
        }
    }

    /// Every value with its key, in no order.
    pub fn iter(&self) -> impl Iterator<Item = (Selector, T)> {
        let node = |index: u32| self.nodes.get(index as usize);
        let heads =
            self.buckets.iter().flat_map(move |&it| successors(node(it), move |it| node(it.chain)));
        let nodes = heads.flat_map(move |head| successors(Some(head), move |it| node(it.next)));
        nodes.map(|it| (it.key, it.value))
    }

    /// Adds a free node.
    #[cold]
    fn grow(&mut self) {
        let (key, value) = (Selector::NOTHING, T::default());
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
