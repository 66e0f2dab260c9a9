//! Locks that cost no atomic operation unless the job runs MPI from several threads at once.

use std::cell::{Cell, UnsafeCell};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, MutexGuard};

static THREADED: AtomicBool = AtomicBool::new(true);

/// Whether several threads may be inside Ferrule at once.
#[inline(always)]
pub fn threaded() -> bool {
    THREADED.load(Ordering::Relaxed)
}

/// Turns the locking of every [`Lock`] on or off.
///
/// # Safety
/// No `Lock` is held, and with `false` none is ever used by two threads at once.
pub unsafe fn set_threaded(on: bool) {
    THREADED.store(on, Ordering::Relaxed);
}

/// A mutex under `MPI_THREAD_MULTIPLE`, and a checked cell otherwise.
///
/// It serves the threads that call MPI. State shared with a private thread needs a real mutex.
/// Never hold one across a call into Open MPI or a [`Sink`](crate::link::Sink).
pub struct Lock<T> {
    mutex: Mutex<()>,
    held: Cell<bool>,
    value: UnsafeCell<T>,
}

// SAFETY: `held` and `value` are reached only under the mutex, or by one thread at a time as the
// caller of `set_threaded` promised.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self { mutex: Mutex::new(()), held: Cell::new(false), value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        let exclusive = threaded().then(|| self.mutex.lock());
        assert!(!self.held.replace(true), "a lock was taken again by the code that holds it");
        Guard { lock: self, _exclusive: exclusive }
    }

    /// The lock, unless the job has threads. A fast path that uses it has no call to wait in.
    #[inline(always)]
    pub fn unshared(&self) -> Option<Guard<'_, T>> {
        (!threaded() && !self.held.replace(true)).then(|| Guard { lock: self, _exclusive: None })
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
    _exclusive: Option<MutexGuard<'a, ()>>,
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
        self.lock.held.set(false);
    }
}
