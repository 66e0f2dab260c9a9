//! Memory that belongs to the caller, and the one-sided operations on it.

use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::slice;

use crate::LocalBuffer;

/// Where an operation's memory lies. A copy can outlive the operation, so a span gives safe code no
/// access: a link gets a [`SendBuffer`](crate::SendBuffer) or a
/// [`ReceiveBuffer`](crate::ReceiveBuffer) instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    start: *mut u8,
    len: usize,
}

// SAFETY: whoever made the span lent the memory to the operation, whichever thread drives it.
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

impl Span {
    pub const EMPTY: Self = Self { start: NonNull::dangling().as_ptr(), len: 0 };

    /// # Safety
    /// The bytes stay mapped, and writable if they are a destination, until the operation that
    /// takes the span is reported done. No operation is given the span after that.
    #[inline(always)]
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    #[inline(always)]
    pub fn start(self) -> *mut u8 {
        self.start
    }

    #[inline(always)]
    pub fn address(self) -> u64 {
        self.start as u64
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// What follows the first `count` bytes, if anything.
    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        let count = count.min(self.len);
        Self { start: self.start.wrapping_add(count), len: self.len - count }
    }

    /// The first `count` bytes, or all there are.
    #[inline(always)]
    pub fn take(self, count: usize) -> Self {
        Self { start: self.start, len: count.min(self.len) }
    }

    /// The `len` bytes at `address`, if all of them lie within this span.
    pub fn part(self, address: u64, len: u64) -> Option<Self> {
        let offset = address.checked_sub(self.address())?;
        (offset.checked_add(len)? <= self.len as u64)
            .then(|| self.skip(offset as usize).take(len as usize))
    }

    /// # Safety
    /// The operation that the span was made for lasts, and nothing writes here, while the slice
    /// lives.
    #[inline(always)]
    pub unsafe fn bytes<'a>(self) -> &'a [u8] {
        // SAFETY: the caller's promise.
        unsafe { slice::from_raw_parts(self.slice_start(), self.len) }
    }

    /// # Safety
    /// As for [`write`](Self::write), while the slice lives.
    #[inline(always)]
    pub unsafe fn bytes_mut<'a>(self) -> &'a mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { slice::from_raw_parts_mut(self.slice_start(), self.len) }
    }

    /// An empty span may start at NULL, which a slice may not.
    #[inline(always)]
    fn slice_start(self) -> *mut u8 {
        if self.len == 0 { Self::EMPTY.start } else { self.start }
    }

    /// Copies `bytes` to the start of the span.
    ///
    /// # Safety
    /// The span is the destination of an operation that is not over, and nothing else uses it.
    #[inline(always)]
    pub unsafe fn write(self, bytes: &[u8]) {
        assert!(bytes.len() <= self.len);
        // SAFETY: the caller's promise, and the length was just checked.
        unsafe { copy(bytes.as_ptr(), self.start, bytes.len()) };
    }

    /// [`write`](Self::write), to the start of a slice.
    #[inline(always)]
    pub fn copy(bytes: &[u8], to: &mut [u8]) {
        // SAFETY: the slice is borrowed for the call.
        unsafe { Self::new(to.as_mut_ptr(), to.len()).write(bytes) };
    }
}

/// `memmove`, but without the call for the lengths of short messages.
///
/// # Safety
/// As for [`ptr::copy`].
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    /// Covers from one to two `T`s with a `T` at each end.
    #[inline(always)]
    unsafe fn ends<T>(from: *const u8, to: *mut u8, len: usize) {
        let last = len - size_of::<T>();
        // SAFETY: both `T`s lie within the `len` bytes, and are read before either is written.
        unsafe {
            let first_end = from.cast::<T>().read_unaligned();
            let last_end = from.add(last).cast::<T>().read_unaligned();
            to.cast::<T>().write_unaligned(first_end);
            to.add(last).cast::<T>().write_unaligned(last_end);
        }
    }

    // SAFETY: the caller's promise, and each arm's lengths suit its type.
    unsafe {
        if (8..=16).contains(&len) {
            ends::<MaybeUninit<u64>>(from, to, len);
        } else if len > 64 {
            ptr::copy(from, to, len);
        } else if len > 32 {
            // A type of 32 bytes would pass through the stack.
            let read = |at| from.add(at).cast::<MaybeUninit<u128>>().read_unaligned();
            let write = |at, part| to.add(at).cast::<MaybeUninit<u128>>().write_unaligned(part);
            let parts = (read(0), read(16), read(len - 32), read(len - 16));
            write(0, parts.0);
            write(16, parts.1);
            write(len - 32, parts.2);
            write(len - 16, parts.3);
        } else if len > 16 {
            ends::<MaybeUninit<u128>>(from, to, len);
        } else if len >= 4 {
            ends::<MaybeUninit<u32>>(from, to, len);
        } else if len >= 2 {
            ends::<MaybeUninit<u16>>(from, to, len);
        } else if len == 1 {
            ends::<MaybeUninit<u8>>(from, to, len);
        }
    }
}

bitflags::bitflags! {
    /// What may be done to registered memory, beyond reading it here. The bits are Open MPI's.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u32 {
        const LOCAL_WRITE = 1;
        const REMOTE_READ = 2;
        const REMOTE_WRITE = 4;
        const REMOTE_ATOMIC = 8;
    }
}

/// An adapter's key to registered memory, for each of a link's first ports.
pub type Keys = [u32; 4];
/// Stands for a port that has not registered the memory.
pub const NO_KEY: u32 = u32::MAX;

/// The keys of a link with one port.
pub fn only_key(key: u32) -> Keys {
    [key, NO_KEY, NO_KEY, NO_KEY]
}

/// Memory that a link has made ready for its own transfers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pin {
    /// The link's own name for it.
    pub local: u64,
    /// What a peer needs.
    pub remote: Keys,
}

/// An address in a peer's registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteAddress {
    pub address: u64,
    /// The key that the peer checks for emulated operations.
    pub key: u64,
    /// [`Pin::remote`], if the peer's link pinned the memory.
    pub pinned: Option<Keys>,
}

/// Who performs a link's atomics. It is never both, as neither is atomic against the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomics {
    /// The target's processor, with every [`AtomicOp`] at both widths.
    Emulated,
    /// The adapter, with 64-bit add and compare-and-swap alone. [`Link::transfer`] takes every
    /// atomic, and registering memory for them fails if it cannot be pinned.
    ///
    /// [`Link::transfer`]: super::Link::transfer
    Adapter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum AtomicOp {
    Add,
    And,
    Or,
    Xor,
    Swap,
    CompareSwap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    pub op: AtomicOp,
    pub operand: u64,
    /// What [`AtomicOp::CompareSwap`] expects to find.
    pub compare: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Put,
    Get,
    Atomic(Atomic),
}

/// A one-sided operation of any size and alignment.
#[derive(Debug)]
pub struct Transfer {
    pub local: LocalBuffer,
    /// [`Pin::local`] of what covers `local`, if the caller registered it and the link pinned it.
    pub local_pin: Option<u64>,
    pub remote: RemoteAddress,
}
