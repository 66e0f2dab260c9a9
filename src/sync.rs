//! Locks that cost no atomic operation unless the job runs MPI from several threads at once.

use std::cell::{Cell, UnsafeCell};
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use parking_lot::{Mutex, MutexGuard};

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
// caller of `follow` promised.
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
