//! The flag protocol: how the ranks of a host show each other data, with no matching.
//!
//! All ranks count the same steps. In a step a rank may post once, in a section of the shared
//! memory that it alone writes, and any rank may read that. A post is one cache line, with a flag
//! and either short data or the place of longer data in the section's ring. Each rank says up to
//! which step it has finished reading, and nobody writes over a post that somebody may yet read.

use std::cell::Cell;
use std::future::poll_fn;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};
use std::task::Poll;

pub const LINE: usize = 64;
/// The data that shares a line with its flag.
pub const INLINE: usize = LINE - 8;
/// Processors fetch lines in pairs.
const PAIR: usize = 2 * LINE;

/// The words at the start of a section.
const FINISHED: usize = 0;
const ENTERED: usize = 8;
const AWAITED: usize = 16;
const OWNER: usize = 24;

/// A flag holds the lap of the slots, this bit, and the length.
const CONTINUED: u64 = 1 << 19;
const LAP_SHIFT: u32 = 20;

/// Memory that all ranks of a board map, and that starts as zeros. Every access is checked.
///
/// # Safety
/// The pointers are valid for `len` bytes as long as `self` is, and only boards use the memory.
pub unsafe trait Memory {
    fn load(&self, at: usize, order: Ordering) -> u64;
    fn store(&self, at: usize, value: u64, order: Ordering);
    fn readable(&self, at: usize, len: usize) -> *const u8;
    fn writable(&self, at: usize, len: usize) -> *mut u8;
    /// A hint that these bytes will soon be written.
    fn prefetch_write(&self, _at: usize, _len: usize) {}
    /// A hint that another rank has changed this word, so that a load shows how far away it is.
    fn sample(&mut self, _at: usize) {}
    /// Copies to the start of a post that only other ranks will read.
    #[inline(always)]
    fn write(&self, from: &[u8], to: &mut [u8]) {
        to[..from.len()].copy_from_slice(from);
    }
}

/// The sizes of one rank's section. Both numbers are powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// How many steps a rank can be ahead of the slowest.
    pub slots: usize,
    /// The longest post.
    pub fragment: usize,
}

impl Geometry {
    /// An algorithm may have five posts that it has not finished with, and one may wrap.
    const fn ring(self) -> usize {
        8 * self.fragment
    }

    const fn ring_at(self) -> usize {
        PAIR + self.slots * LINE
    }

    pub const fn section(self) -> usize {
        self.ring_at() + self.ring()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Step(u64);

#[derive(Clone, Copy)]
pub struct Post<'a> {
    pub bytes: &'a [u8],
    /// The next step holds more of the same data.
    pub continued: bool,
}

/// What a rank sees of a board.
pub struct View<M> {
    memory: M,
    geometry: Geometry,
    /// The distance between sections.
    stride: usize,
    ranks: usize,
    me: usize,
    /// This rank reads no step before this one.
    finished: u64,
    /// How often a wait looks again before it gives way.
    pub patience: u32,
    /// A wait has given way in this step. Others may be waiting for that, so it now does so at once.
    is_restless: Cell<bool>,
}

impl<M: Memory> View<M> {
    /// Successive slots lie far apart, so that a reader's prefetcher does not take the next one
    /// from its writer.
    #[inline(always)]
    fn slot(&self, rank: usize, step: Step) -> usize {
        let slot = (step.0 as usize).wrapping_mul(75) & (self.geometry.slots - 1);
        rank * self.stride + PAIR + slot * LINE
    }

    #[inline(always)]
    fn lap(&self, step: Step) -> u64 {
        ((step.0 >> self.geometry.slots.trailing_zeros()) + 1) << LAP_SHIFT
    }

    /// What `rank` posted in `step`, if it has.
    #[inline(always)]
    pub fn read(&self, rank: usize, step: Step) -> Option<Post<'_>> {
        assert!(step.0 >= self.finished);
        let mut at = self.slot(rank, step);
        // Pairs with the Release in `Board::post`.
        let flag = self.memory.load(at + INLINE, Acquire) ^ self.lap(step);
        if flag >> LAP_SHIFT != 0 {
            return None;
        }
        let len = (flag % CONTINUED) as usize;
        // SAFETY: the flag says that the post is written. Its writer stays out of it until this rank
        // has finished the step, which takes the board mutably and so ends the borrow.
        let bytes = unsafe {
            if len > INLINE {
                at = self.memory.readable(at, 8).cast::<u64>().read_unaligned() as usize;
            }
            std::slice::from_raw_parts(self.memory.readable(at, len), len)
        };
        Some(Post { bytes, continued: flag & CONTINUED != 0 })
    }

    /// See [`Memory::write`].
    #[inline(always)]
    pub fn write(&self, from: &[u8], to: &mut [u8]) {
        self.memory.write(from, to);
    }

    #[inline(always)]
    pub fn wait(&self, rank: usize, step: Step) -> impl Future<Output = Post<'_>> {
        poll_fn(move |_| self.spin(rank, || self.read(rank, step)))
    }

    #[inline(always)]
    fn spin<T>(&self, rank: usize, look: impl Fn() -> Option<T>) -> Poll<T> {
        let mut looks = 0;
        loop {
            if let Some(found) = look() {
                return Poll::Ready(found);
            }
            if looks == self.patience || self.is_restless.get() {
                self.is_restless.set(true);
                self.memory.store(self.me * self.stride + AWAITED, rank as u64 + 1, Relaxed);
                return Poll::Pending;
            }
            looks += 1;
            std::hint::spin_loop();
        }
    }
}

pub struct Board<M> {
    pub view: View<M>,
    /// The number of steps begun, and of those in which this rank can no longer post.
    begun: u64,
    posted: u64,
    /// Every rank has finished the steps before this one.
    horizon: u64,
    /// The bytes of the ring used so far, and that number at the start of each recent step.
    cursor: u64,
    starts: Box<[u64]>,
    entered: u64,
}

impl<M: Memory> Board<M> {
    /// Joins as `me` of `ranks`, whose sections lie `stride` apart.
    pub fn new(memory: M, geometry: Geometry, stride: usize, ranks: usize, me: usize) -> Self {
        assert!(me < ranks && geometry.section() <= stride);
        assert!(geometry.slots.is_power_of_two() && geometry.fragment.is_power_of_two());
        assert!((geometry.fragment as u64) < CONTINUED);
        let view = View {
            memory,
            geometry,
            stride,
            ranks,
            me,
            finished: 0,
            patience: 0,
            is_restless: false.into(),
        };
        let starts = vec![0; geometry.slots].into();
        Self { view, begun: 0, posted: 0, horizon: 0, cursor: 0, starts, entered: 0 }
    }

    #[inline(always)]
    fn own(&self, at: usize) -> usize {
        self.view.me * self.view.stride + at
    }

    #[inline(always)]
    fn start_of(&mut self, step: u64) -> &mut u64 {
        &mut self.starts[step as usize & (self.view.geometry.slots - 1)]
    }

    /// Counts a collective, for the [`Onlooker`].
    #[inline(always)]
    pub fn enter(&mut self) {
        self.entered += 1;
        self.view.memory.store(self.own(ENTERED), self.entered, Relaxed);
    }

    #[inline(always)]
    pub fn begin(&mut self) -> Step {
        *self.start_of(self.begun) = self.cursor;
        self.begun += 1;
        self.view.is_restless.set(false);
        Step(self.begun - 1)
    }

    /// Says that this rank will read nothing more of the steps before `step`.
    #[inline(always)]
    pub fn finish_before(&mut self, step: Step) {
        assert!((self.view.finished..=self.begun).contains(&step.0));
        self.view.finished = step.0;
        // Pairs with the Acquire in `advance`.
        self.view.memory.store(self.own(FINISHED), step.0, Release);
    }

    /// The same, of all steps so far.
    #[inline(always)]
    pub fn finish(&mut self) {
        self.finish_before(Step(self.begun));
    }

    /// Where a post of `len` bytes starts and ends, in bytes of the ring used so far.
    #[inline(always)]
    fn place(&self, len: usize) -> (u64, u64) {
        if len <= INLINE {
            return (self.cursor, self.cursor);
        }
        let (ring, len) = (self.view.geometry.ring() as u64, len.next_multiple_of(PAIR) as u64);
        let left = ring - (self.cursor & (ring - 1));
        let start = if len > left { self.cursor + left } else { self.cursor };
        (start, start + len)
    }

    /// Whether a post in the current step, up to `end`, spares all from `horizon` on.
    #[inline(always)]
    fn fits(&self, horizon: u64, end: u64) -> bool {
        let Geometry { slots, .. } = self.view.geometry;
        self.begun - horizon <= slots as u64
            && end - self.starts[horizon as usize & (slots - 1)] <= self.view.geometry.ring() as u64
    }

    /// Moves the horizon far enough. It reads the other ranks' lines about once for each lap.
    #[cold]
    fn advance(&mut self, end: u64) -> Poll<()> {
        let mut horizon = self.view.finished;
        assert!(self.fits(horizon, end), "too many steps are unfinished");
        let neighbour = (self.view.me ^ 1).min(self.view.ranks - 1);
        let neighbour =
            if neighbour == self.view.me { neighbour.saturating_sub(1) } else { neighbour };
        self.view.memory.sample(neighbour * self.view.stride + FINISHED);
        for rank in 0..self.view.ranks {
            let finished = || self.view.memory.load(rank * self.view.stride + FINISHED, Acquire);
            let enough = || Some(finished().min(horizon)).filter(|&it| self.fits(it, end));
            horizon = std::task::ready!(self.view.spin(rank, enough));
        }
        self.horizon = horizon;
        Poll::Ready(())
    }

    /// Waits until a post of `len` bytes fits the step that was begun last.
    #[inline(always)]
    pub fn room(&mut self, len: usize) -> impl Future<Output = ()> {
        poll_fn(move |_| {
            let (_, end) = self.place(len);
            if self.fits(self.horizon, end) { Poll::Ready(()) } else { self.advance(end) }
        })
    }

    /// Posts `len` bytes, which `fill` writes and for which there is [`room`](Self::room).
    #[inline(always)]
    pub fn post(&mut self, len: usize, continued: bool, fill: impl FnOnce(&mut [u8], &View<M>)) {
        let (step, (start, end)) = (Step(self.begun - 1), self.place(len));
        assert!(len <= self.view.geometry.fragment && self.fits(self.horizon, end));
        assert!(step.0 >= self.posted.max(self.view.finished));
        (self.posted, self.cursor) = (self.begun, end);
        let View { memory, geometry, me, .. } = &self.view;
        let line = self.view.slot(*me, step);
        let in_ring = self.own(geometry.ring_at() + (start as usize & (geometry.ring() - 1)));
        let at = if len > INLINE { in_ring } else { line };
        // SAFETY: the bytes are in this rank's section, and all ranks have finished the steps that
        // used them, as `fits` found. Nobody reads them before the flag is set.
        unsafe {
            fill(std::slice::from_raw_parts_mut(memory.writable(at, len), len), &self.view);
            if len > INLINE {
                memory.writable(line, 8).cast::<u64>().write_unaligned(at as u64);
            }
        }
        let flag = self.view.lap(step) | if continued { CONTINUED } else { 0 } | len as u64;
        memory.store(line + INLINE, flag, Release);
    }

    /// Takes the lines for a post of `len` bytes in the next step from those who last read them.
    #[inline(always)]
    pub fn prefetch(&self, len: usize) {
        let View { memory, geometry, me, .. } = &self.view;
        memory.prefetch_write(self.view.slot(*me, Step(self.begun)), LINE);
        if len > INLINE {
            let start = self.place(len).0 as usize & (geometry.ring() - 1);
            memory.prefetch_write(self.own(geometry.ring_at() + start), len);
        }
    }

    /// Leaves a word by which the others can tell whether this process lives.
    pub fn sign(&self, owner: u64) {
        self.view.memory.store(self.own(OWNER), owner, Relaxed);
    }

    pub fn onlooker(&self) -> Onlooker<M>
    where
        M: Clone,
    {
        let View { ref memory, stride, me, .. } = self.view;
        Onlooker { memory: memory.clone(), stride, me }
    }
}

/// Tells what a rank is waiting for, while its board is in use.
pub struct Onlooker<M> {
    memory: M,
    stride: usize,
    me: usize,
}

impl<M: Memory> Onlooker<M> {
    fn word(&self, rank: usize, at: usize) -> u64 {
        self.memory.load(rank * self.stride + at, Relaxed)
    }

    /// The steps that this rank has finished.
    pub fn steps(&self) -> u64 {
        self.word(self.me, FINISHED)
    }

    /// Whether `rank` has yet to enter the collective that this rank is in.
    pub fn is_late(&self, rank: usize) -> bool {
        self.word(rank, ENTERED) < self.word(self.me, ENTERED)
    }

    /// The rank for which a wait gave way since the last call, and what it signed.
    pub fn take_awaited(&self) -> Option<(usize, u64)> {
        let rank = self.word(self.me, AWAITED).checked_sub(1)? as usize;
        self.memory.store(self.me * self.stride + AWAITED, 0, Relaxed);
        Some((rank, self.word(rank, OWNER)))
    }
}
