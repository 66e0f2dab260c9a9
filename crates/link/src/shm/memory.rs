//! Bounds-checked access to memory that other processes map too.
//!
//! The rings and the inbox touch memory through this type alone, so that `tests/loom` can run
//! them on a model of it.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use ferrule_base::Span;

use super::fragment::LINE;

/// Part of a mapped segment, aligned to 8 bytes.
#[derive(Clone, Copy)]
pub struct Shared(Span);

/// Lines that are used in a circle, and so need no check of their bounds.
#[derive(Clone, Copy)]
pub struct Lines {
    all: Shared,
    mask: usize,
}

impl Lines {
    #[inline(always)]
    pub fn get(&self, count: u32) -> Shared {
        // SAFETY: the mask is the offset of the last line.
        Shared(unsafe {
            Span::new(self.all.0.start().add((count as usize * LINE) & self.mask), LINE)
        })
    }
}

impl Shared {
    /// # Safety
    /// `memory` is aligned to 8 bytes, and mapped for writing while this or a part is in use.
    pub unsafe fn new(memory: Span) -> Self {
        Self(memory)
    }

    #[inline(always)]
    fn range(self, at: usize, len: usize) -> Span {
        assert!(at.checked_add(len).is_some_and(|end| end <= self.0.len()));
        // SAFETY: the range lies within this memory.
        unsafe { Span::new(self.0.start().add(at), len) }
    }

    #[inline(always)]
    pub fn part(self, at: usize, len: usize) -> Self {
        assert!(at.is_multiple_of(8));
        Self(self.range(at, len))
    }

    /// The `count` lines at `at`, where `count` is a power of two.
    pub fn lines(self, at: usize, count: usize) -> Lines {
        assert!(count.is_power_of_two());
        Lines { all: self.part(at, count * LINE), mask: (count - 1) * LINE }
    }

    #[inline(always)]
    pub fn span(self) -> Span {
        self.0
    }

    /// # Safety
    /// This is a fragment that was received. It is not released, and its bytes are not asked for again,
    /// while the slice lives.
    #[inline(always)]
    pub unsafe fn bytes<'a>(self) -> &'a mut [u8] {
        // SAFETY: the caller's promise. A sender stays out of a fragment until it is released.
        unsafe { std::slice::from_raw_parts_mut(self.0.start(), self.0.len()) }
    }

    #[inline(always)]
    fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: `part` checks the bounds and the alignment of memory that stays mapped.
        unsafe { AtomicU64::from_ptr(self.part(at, 8).0.start().cast()) }
    }

    /// The first four bytes, which a futex can wait on.
    pub fn futex(&self) -> &AtomicU32 {
        // SAFETY: as in `word`.
        unsafe { AtomicU32::from_ptr(self.part(0, 4).0.start().cast()) }
    }

    #[inline(always)]
    pub fn load(self, at: usize, order: Ordering) -> u64 {
        self.word(at).load(order)
    }

    #[inline(always)]
    pub fn store(self, at: usize, value: u64, order: Ordering) {
        self.word(at).store(value, order);
    }

    pub fn swap(self, at: usize, value: u64, order: Ordering) -> u64 {
        self.word(at).swap(value, order)
    }

    pub fn fetch_and(self, at: usize, value: u64, order: Ordering) -> u64 {
        self.word(at).fetch_and(value, order)
    }

    pub fn fetch_add(self, at: usize, value: u64, order: Ordering) -> u64 {
        self.word(at).fetch_add(value, order)
    }

    /// `order` applies on success.
    pub fn compare_exchange(
        self,
        at: usize,
        old: u64,
        new: u64,
        order: Ordering,
    ) -> Result<u64, u64> {
        self.word(at).compare_exchange(old, new, order, Ordering::Relaxed)
    }

    /// Starts to fetch the lines of a range, for writing if `EXCLUSIVE`. It is only a hint.
    #[inline(always)]
    pub fn prefetch<const EXCLUSIVE: bool>(self, at: usize, len: usize) {
        for line in (0..len).step_by(LINE).map(|offset| self.0.start().wrapping_add(at + offset)) {
            prefetch::<EXCLUSIVE>(line);
        }
    }

    #[inline(always)]
    pub fn write(self, at: usize, bytes: &[u8]) {
        // SAFETY: the memory is mapped for writing, and only a received fragment is ever borrowed.
        unsafe { self.range(at, bytes.len()).write(bytes) };
    }

    /// Writes runs of lines one after the other, by non-temporal stores where there are such. `at` is
    /// the start of a line. A later store with `Release` covers them, as it does other writes.
    #[inline(always)]
    pub fn write_non_temporal(self, mut at: usize, runs: [&[[u8; LINE]]; 3]) {
        for bytes in runs.map(<[_]>::as_flattened) {
            #[cfg(target_arch = "x86_64")]
            {
                use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_stream_si128};
                let to = self.range(at, bytes.len()).start().cast::<__m128i>();
                assert!(to.is_aligned());
                for (index, from) in bytes.as_chunks::<16>().0.iter().enumerate() {
                    // SAFETY: the range and its alignment were checked, and the fence follows.
                    unsafe {
                        _mm_stream_si128(to.add(index), _mm_loadu_si128(from.as_ptr().cast()))
                    };
                }
            }
            #[cfg(not(target_arch = "x86_64"))]
            self.write(at, bytes);
            at += bytes.len();
        }
        // SAFETY: every x86-64 has the instruction.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::x86_64::_mm_sfence();
        }
    }
}

/// Copies to the start of `to`, with [non-temporal stores](Shared::write_non_temporal) for whole lines.
pub fn copy_non_temporal(from: &[u8], to: &mut [u8]) {
    let (lead, rest) = from.split_at(to.as_ptr().align_offset(LINE).min(from.len()));
    let ((lines, tail), to) = (rest.as_chunks(), &mut to[..from.len()]);
    to[..lead.len()].copy_from_slice(lead);
    to[from.len() - tail.len()..].copy_from_slice(tail);
    if !lines.is_empty() {
        let to = &mut to[lead.len()..];
        // SAFETY: the slice starts a line, and outlives this use of it.
        unsafe { Shared::new(Span::new(to.as_mut_ptr(), to.len())) }
            .write_non_temporal(0, [lines, &[], &[]]);
    }
}

#[inline(always)]
fn prefetch<const EXCLUSIVE: bool>(line: *mut u8) {
    macro_rules! hint {
        ($to_read:literal, $to_write:literal) => {
            // SAFETY: a prefetch never faults, and changes nothing that a program can see.
            unsafe {
                match EXCLUSIVE {
                    true => std::arch::asm!($to_write, in(reg) line, options(nostack, readonly, preserves_flags)),
                    false => std::arch::asm!($to_read, in(reg) line, options(nostack, readonly, preserves_flags)),
                }
            }
        };
    }
    #[cfg(target_arch = "x86_64")]
    hint!("prefetcht0 [{}]", "prefetchw [{}]");
    #[cfg(target_arch = "aarch64")]
    hint!("prfm pldl1keep, [{}]", "prfm pstl1keep, [{}]");
    let _ = line;
}
