//! A first-in, first-out queue that takes half the instructions of `VecDeque`, because its size is
//! a power of two and its items need no dropping.

#![forbid(unsafe_code)]

pub struct Fifo<T> {
    items: Box<[T]>,
    /// How many items have ever been removed, and ever been added.
    removed: usize,
    added: usize,
}

impl<T: Copy> Fifo<T> {
    pub fn new() -> Self {
        Self { items: Box::default(), removed: 0, added: 0 }
    }

    #[inline(always)]
    fn index(&self, count: usize) -> usize {
        count & self.items.len().wrapping_sub(1)
    }

    #[inline]
    pub fn push(&mut self, item: T) {
        while !self.push_now(item) {
            self.grow(item);
        }
    }

    /// Pushes unless that takes memory.
    #[inline(always)]
    pub fn push_now(&mut self, item: T) -> bool {
        let has_room = self.len() < self.items.len();
        if has_room {
            self.items[self.index(self.added)] = item;
            self.added += 1;
        }
        has_room
    }

    /// Removes the oldest item if it is `wanted`.
    #[inline(always)]
    pub fn pop_if(&mut self, wanted: impl FnOnce(&T) -> bool) -> Option<T> {
        let front = self.items.get(self.index(self.removed))?;
        (self.removed != self.added && wanted(front)).then(|| {
            self.removed += 1;
            *front
        })
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.added - self.removed
    }

    pub fn capacity(&self) -> usize {
        self.items.len()
    }

    /// Oldest first.
    pub fn iter(&self) -> impl Iterator<Item = T> {
        (self.removed..self.added).map(|count| self.items[self.index(count)])
    }

    #[cold]
    fn grow(&mut self, filler: T) {
        let mut items: Vec<T> = self.iter().collect();
        (self.removed, self.added) = (0, items.len());
        items.resize((2 * items.len()).max(16), filler);
        self.items = items.into();
    }
}
