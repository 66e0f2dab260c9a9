//! Eager rings: slots that a peer writes short packets into, and that are polled in memory.
//!
//! A packet is padded to 8 bytes and followed by a footer, and is written so that the footer ends
//! the slot. The footer's last byte is never zero. On an adapter that places a write's bytes in
//! order, that byte shows that the whole packet is there.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ferrule_base::{Access, Span};

use super::wire::{RemoteBuffer, RingGrant};
use crate::verbs::{Buffers, PinError, Port};

const FOOTER: usize = 8;
const PRESENT: u64 = 1 << 56;

/// The bytes that a packet of `len` bytes takes in a slot.
#[inline(always)]
pub fn framed(len: usize) -> usize {
    len.next_multiple_of(8) + FOOTER
}

/// Ends `frame`, which starts with a packet of `len` bytes.
#[inline(always)]
pub fn seal(frame: &mut [u8], len: usize) {
    *frame.last_chunk_mut().expect("room for a footer") = (PRESENT | len as u64).to_le_bytes();
}

pub struct Ring {
    slots: Buffers,
    next: usize,
    oldest: usize,
    /// Slots that were released before an older one, as happens when polls nest.
    released: Box<[bool]>,
    /// Packets taken so far.
    pub taken: u64,
}

impl Ring {
    pub fn new(port: &Arc<Port>, count: u32, slot_size: usize) -> Result<Self, PinError> {
        let slots = Buffers::new(port, count as usize, slot_size / 64 * 64, Access::REMOTE_WRITE)?;
        let released = vec![false; count as usize].into();
        Ok(Self { slots, next: 0, oldest: 0, released, taken: 0 })
    }

    pub fn grant(&self) -> RingGrant {
        let (address, rkey) =
            (self.slots.span(0).address().into(), self.slots.region().rkey.into());
        let (slot_size, slots) = ((self.slots.size() as u32).into(), self.slots.count() as u8);
        RingGrant { start: RemoteBuffer { address, rkey }, slot_size, slots }
    }

    pub fn pinned(&self) -> usize {
        self.slots.pinned()
    }

    #[inline(always)]
    fn footer(&self) -> &AtomicU64 {
        let footer = self.slots.span(self.next).start().wrapping_add(self.slots.size() - FOOTER);
        // SAFETY: slots are aligned multiples of 64 bytes that live as long as `self`, and this
        // process reaches a footer only from here.
        unsafe { AtomicU64::from_ptr(footer.cast()) }
    }

    /// The next packet, if it has arrived. It is empty if the footer makes no sense.
    #[inline(always)]
    pub fn peek(&self) -> Option<Span> {
        // Acquire keeps the reads of the packet after that of the byte that the adapter wrote last.
        let len = u64::from_le(self.footer().load(Ordering::Acquire)).checked_sub(PRESENT)? as u32;
        let start = self.slots.size().checked_sub(framed(len as usize));
        let packet = |start| self.slots.span(self.next).skip(start).take(len as usize);
        Some(start.map_or(Span::EMPTY, packet))
    }

    /// Moves past the packet that `peek` gave, and returns its slot.
    #[inline(always)]
    pub fn advance(&mut self) -> u32 {
        self.footer().store(0, Ordering::Relaxed);
        self.taken += 1;
        let slot = self.next;
        self.next = if slot + 1 == self.slots.count() { 0 } else { slot + 1 };
        slot as u32
    }

    /// Returns how many slots the peer may now write again.
    #[inline(always)]
    pub fn release(&mut self, slot: u32) -> u32 {
        if slot as usize != self.oldest {
            self.released[slot as usize] = true;
            return 0;
        }
        let mut count = 0;
        loop {
            self.oldest = if self.oldest + 1 == self.released.len() { 0 } else { self.oldest + 1 };
            count += 1;
            if !std::mem::take(&mut self.released[self.oldest]) {
                return count;
            }
        }
    }
}

/// The writer's view of a peer's ring. The default one fits nothing.
#[derive(Default)]
pub struct RemoteRing {
    start: u64,
    pub rkey: u32,
    slot_size: usize,
    /// The longest packet that this side writes into a slot.
    pub room: usize,
    slots: usize,
    next: usize,
}

impl RemoteRing {
    pub fn new(grant: &RingGrant, packet_size: usize) -> Self {
        let slot_size = grant.slot_size.get() as usize;
        let (start, rkey) = (grant.start.address.get(), grant.start.rkey.get());
        let room = slot_size.min(packet_size).saturating_sub(FOOTER) / 8 * 8;
        Self { start, rkey, slot_size, room, slots: grant.slots.into(), next: 0 }
    }

    /// Takes the next slot, and returns where `framed` bytes go in it.
    #[inline(always)]
    pub fn take(&mut self, framed: usize) -> u64 {
        let end = (self.next + 1) * self.slot_size;
        self.next = if self.next + 1 == self.slots { 0 } else { self.next + 1 };
        self.start.wrapping_add((end - framed) as u64)
    }
}
