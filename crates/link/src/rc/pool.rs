//! Registered buffers that all of a port's connections share, for sending and for receiving.

#![forbid(unsafe_code)]

use std::sync::Arc;

use ferrule_base::{Access, Span};
use ferrule_proto::credit::Repost;

use super::STATS;
use super::connection::WorkId;
use super::plan::QueueSizes;
use crate::verbs::{self, Buffers, PinError, Port, Receives, Sge, Srq};

/// Equal buffers, numbered from zero, in as many registrations as it took.
struct Shelf {
    port: Arc<Port>,
    size: usize,
    blocks: Vec<Buffers>,
    /// Each buffer's block, and its index there.
    places: Vec<(u16, u16)>,
}

impl Shelf {
    fn new(port: &Arc<Port>, size: usize) -> Self {
        Self { port: port.clone(), size, blocks: Vec::new(), places: Vec::new() }
    }

    /// Returns the numbers of the new buffers.
    fn add(&mut self, count: usize) -> Result<std::ops::Range<u32>, PinError> {
        let count = count.min(u16::MAX.into());
        let block = Buffers::new(&self.port, count, self.size, Access::empty())?;
        STATS.bytes_pinned.add(block.pinned());
        let first = self.places.len() as u32;
        self.places.extend((0..count).map(|index| (self.blocks.len() as u16, index as u16)));
        self.blocks.push(block);
        Ok(first..self.places.len() as u32)
    }

    #[inline(always)]
    fn find(&mut self, number: u32) -> (&mut Buffers, usize) {
        let (block, index) = self.places[number as usize];
        (&mut self.blocks[usize::from(block)], index.into())
    }
}

impl Drop for Shelf {
    fn drop(&mut self) {
        STATS.bytes_pinned.sub(self.blocks.iter().map(Buffers::pinned).sum());
    }
}

/// A fragment list: buffers that outgoing bytes are copied into.
pub struct SendPool {
    shelf: Shelf,
    free: Vec<u32>,
    step: usize,
    steps_left: usize,
}

impl SendPool {
    pub fn new(port: &Arc<Port>, size: usize, step: usize, steps: usize) -> Result<Self, PinError> {
        let mut shelf = Shelf::new(port, size);
        let free = shelf.add(step)?.collect();
        Ok(Self { shelf, free, step, steps_left: steps - 1 })
    }

    #[inline(always)]
    pub fn buffer_size(&self) -> usize {
        self.shelf.size
    }

    #[inline(always)]
    pub fn take(&mut self) -> Option<u32> {
        self.free.pop().or_else(|| self.grow())
    }

    #[cold]
    fn grow(&mut self) -> Option<u32> {
        self.steps_left = self.steps_left.checked_sub(1)?;
        self.free.extend(self.shelf.add(self.step).ok()?);
        self.free.pop()
    }

    #[inline(always)]
    pub fn give_back(&mut self, number: u32) {
        self.free.push(number);
    }

    /// Whether the request that took the last buffer must be signalled. Unsignalled ones keep
    /// their buffers until their connection is used again, so they get only half of them.
    #[inline(always)]
    pub fn is_low(&self) -> bool {
        self.free.len() < self.shelf.places.len() / 2
    }

    /// The first `len` bytes of a buffer.
    #[inline(always)]
    pub fn open(&mut self, number: u32, len: usize) -> (Sge, &mut [u8]) {
        let (block, index) = self.shelf.find(number);
        (block.sge(index, len), &mut block.bytes_mut(index)[..len])
    }
}

/// One priority's shared receive queue, with its buffers.
pub struct SharedReceives {
    srq: Arc<Srq>,
    shelf: Shelf,
    priority: u32,
    receives: Receives,
    /// Receives that were freed since the last post.
    unposted: usize,
    /// Times that the queue ran low.
    pub refills: u64,
}

impl SharedReceives {
    pub fn new(
        port: &Arc<Port>,
        srq: Arc<Srq>,
        priority: usize,
        plan: &QueueSizes,
    ) -> Result<Self, PinError> {
        let (shelf, receives) = (Shelf::new(port, plan.buffer_size), Receives::default());
        let mut queue =
            Self { srq, shelf, priority: priority as u32, receives, unposted: 0, refills: 0 };
        queue.grow_to(plan.shared_receives(1)).map(|()| queue)
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.receives.count()
    }

    pub fn grow_to(&mut self, count: u32) -> Result<(), PinError> {
        let more = (count as usize).saturating_sub(self.count());
        if more > 0 {
            self.shelf.add(more)?;
            let id = |number| WorkId::pack(0, WorkId::SHARED_RECEIVE + self.priority, number);
            let block = self.shelf.blocks.last().expect("just added");
            self.receives.add(block, block.count(), id);
            self.refill().map_err(|cause| PinError { need: more * self.shelf.size, cause })?;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn span(&self, number: u32) -> Span {
        self.receives.buffer(number)
    }

    /// A buffer is free. They are posted again in batches.
    #[inline(always)]
    pub fn give_back(&mut self, number: u32) -> Repost {
        self.receives.free(number);
        self.unposted += 1;
        match (self.count() / 8).min(16) {
            batch if self.unposted >= 2 * batch => Repost::Now,
            batch if self.unposted == batch => Repost::Soon,
            _ => Repost::NotYet,
        }
    }

    pub fn post(&mut self) -> verbs::Result<()> {
        self.unposted = 0;
        self.srq.restock(&mut self.receives)
    }

    /// Posts every free buffer, and asks to be told when the queue runs low.
    pub fn refill(&mut self) -> verbs::Result<()> {
        self.post()?;
        // Not every device has the event, and batches keep the queue going without it.
        _ = self.srq.arm(self.count() as u32 / 4);
        Ok(())
    }
}
