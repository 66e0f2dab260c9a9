//! Locks that cost no atomic operation unless the job runs MPI from several threads at once.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::atomic::Ordering;
use std::time::Duration;

pub use crate::primitives::this_thread;
use crate::primitives::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize, Mutex};
use crate::primitives::{sleep, spin_loop, yield_now};

static ALWAYS: AtomicBool = AtomicBool::new(true);
static THREADED: AtomicPtr<AtomicBool> = AtomicPtr::new(ptr::from_ref(&ALWAYS).cast_mut());

/// Whether several threads may be inside Ferrule at once.
#[inline(always)]
pub fn threaded() -> bool {
    // SAFETY: the flag is a static, ours or that of `follow`'s caller.
    unsafe { &*THREADED.load(Ordering::Relaxed) }.load(Ordering::Relaxed)
}

/// Has every [`Lock`] lock only while `flag` is set, or always. The flag is followed and not
/// copied, because a later MPI session can ask for threads when the first did not.
///
/// # Safety
/// No `Lock` is held, and none is used by two threads at once while the flag is clear.
pub unsafe fn follow(flag: Option<&'static AtomicBool>) {
    THREADED.store(ptr::from_ref(flag.unwrap_or(&ALWAYS)).cast_mut(), Ordering::Relaxed);
}

/// What a thread does while it waits for a [`Lock`], whose holder may be waiting for that.
pub static WHILE_WAITING: std::sync::OnceLock<fn()> = std::sync::OnceLock::new();

/// Waits for another thread, which may need this one's core.
pub fn wait_until(mut is_over: impl FnMut() -> bool) {
    let mut tries = 0;
    while !is_over() {
        match tries {
            ..50 => spin_loop(),
            50..100 => yield_now(),
            _ => sleep(Duration::from_micros(20)),
        }
        tries = u8::saturating_add(tries, 1);
    }
}

/// A mutex under `MPI_THREAD_MULTIPLE`, and a checked cell otherwise.
///
/// It serves the threads that call MPI. State shared with a private thread needs a real mutex.
/// Never hold one across a call into Open MPI or a [`Sink`](crate::Sink).
///
/// It is released by a plain store. An atomic exchange there would wait for the stores that the
/// holder made to a peer's cache lines.
pub struct Lock<T> {
    held: AtomicBool,
    /// The threads that wait. Newcomers queue behind them, so that a polling thread starves nobody.
    waiting: AtomicU32,
    /// Its holder is next to get the lock; the other waiting threads sleep.
    queue: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: `held` admits one thread to `value`, or there is only one, as `follow`'s caller promised.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self {
            held: AtomicBool::new(false),
            waiting: AtomicU32::new(0),
            queue: Mutex::new(()),
            value: UnsafeCell::new(value),
        }
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.try_lock().unwrap_or_else(|| self.wait())
    }

    /// The lock, if that takes no waiting. A fast path that uses it has no call to make.
    #[inline(always)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        if threaded() {
            std::hint::cold_path();
            return (self.waiting.load(Ordering::Relaxed) == 0 && self.seize())
                .then(|| Guard { lock: self, access: PhantomData });
        }
        if self.held.load(Ordering::Relaxed) {
            std::hint::cold_path();
            return None;
        }
        self.held.store(true, Ordering::Relaxed);
        Some(Guard { lock: self, access: PhantomData })
    }

    #[inline(always)]
    fn seize(&self) -> bool {
        // Pairs with the Release in `Guard::drop`.
        !self.held.swap(true, Ordering::Acquire)
    }

    #[cold]
    fn wait(&self) -> Guard<'_, T> {
        assert!(threaded(), "a lock was taken again by the code that holds it");
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let _first = self.queue.lock();
        wait_until(|| {
            WHILE_WAITING.get().inspect(|serve| serve());
            !self.held.load(Ordering::Relaxed) && self.seize()
        });
        self.waiting.fetch_sub(1, Ordering::Relaxed);
        Guard { lock: self, access: PhantomData }
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }
}

impl<T: Default> Default for Lock<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

/// Access to the contents of a [`Lock`].
pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    /// Makes the guard shareable only where `T` is.
    access: PhantomData<&'a mut T>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: `held` admits one guard at a time.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: `held` admits one guard at a time.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.lock.held.store(false, Ordering::Release);
    }
}

/// Lets one thread at a time do something, which it may start again from within.
pub struct Reentrant(AtomicUsize);

impl Reentrant {
    pub const fn free() -> Self {
        Self(AtomicUsize::new(0))
    }

    /// Runs `work`, unless another thread has the turn.
    #[inline(always)]
    pub fn take<R>(&self, work: impl FnOnce() -> R) -> Option<R> {
        let (me, holder) = (this_thread(), self.0.load(Ordering::Relaxed));
        // Pairs with the Release below.
        let seize = || self.0.compare_exchange(0, me, Ordering::Acquire, Ordering::Relaxed).is_ok();
        (holder == me || holder == 0 && seize()).then(|| {
            let result = work();
            self.0.store(holder, Ordering::Release);
            result
        })
    }
}

/// A number that needs an atomic read-modify-write only when threads share it.
#[derive(Default)]
pub struct Amount(AtomicUsize);

impl Amount {
    pub const fn new(amount: usize) -> Self {
        Self(AtomicUsize::new(amount))
    }

    #[inline(always)]
    pub fn get(&self) -> usize {
        self.0.load(Ordering::Acquire)
    }

    /// Applies `change` unless it declines, and returns the old value.
    #[inline(always)]
    pub fn update(&self, change: impl Fn(usize) -> Option<usize>) -> Option<usize> {
        if threaded() {
            std::hint::cold_path();
            return self.0.try_update(Ordering::AcqRel, Ordering::Acquire, change).ok();
        }
        let old = self.0.load(Ordering::Relaxed);
        self.0.store(change(old)?, Ordering::Relaxed);
        Some(old)
    }

    /// Returns the sum.
    #[inline(always)]
    pub fn add(&self, amount: usize) -> usize {
        self.update(|old| Some(old.wrapping_add(amount))).unwrap_or(0).wrapping_add(amount)
    }

    pub fn replace(&self, new: usize) -> usize {
        self.update(|_| Some(new)).unwrap_or(0)
    }
}

/// A pointer that one thread sets and others follow. All zero, it is null.
#[repr(transparent)]
pub struct Published<T>(AtomicPtr<T>);

impl<T> Published<T> {
    pub const fn null() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// Whoever gets the pointer sees all that the caller has written.
    pub fn set(&self, pointer: *const T) {
        self.0.store(pointer.cast_mut(), Ordering::Release);
    }

    #[inline(always)]
    pub fn get(&self) -> *const T {
        self.0.load(Ordering::Acquire)
    }
}
