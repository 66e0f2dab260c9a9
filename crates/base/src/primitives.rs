//! What the structures that threads share are made of. `tests/loom` puts a model in its place.

pub use std::hint::spin_loop;
pub use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize};
pub use std::thread::{sleep, yield_now};

pub use parking_lot::Mutex;
use rustix::thread::{MembarrierCommand, membarrier};

/// Acts as a full fence against a [`heavy_fence`], and costs nothing.
#[inline(always)]
pub fn light_fence() {
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
}

/// Whether the kernel offers [`heavy_fence`]. The first call can take milliseconds.
pub fn prepare_heavy_fence() -> bool {
    membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
        && membarrier(MembarrierCommand::PrivateExpedited).is_ok()
}

/// Runs a full fence on every thread of the process.
pub fn heavy_fence() {
    membarrier(MembarrierCommand::PrivateExpedited).expect("it was prepared");
}

/// A number for the calling thread, which is never 0 and which no other living thread has.
#[inline(always)]
pub fn this_thread() -> usize {
    // SAFETY: the call has no conditions.
    unsafe { libc::pthread_self() as usize }
}

#[cfg(test)]
mod tests {
    use crate::sync::{Lock, Reentrant};

    #[test]
    fn contending_threads_lose_no_update() {
        let (lock, turn, turns) = (Lock::new(0), Reentrant::free(), Lock::new(0));
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    for round in 0..2000 {
                        let mut count = lock.lock();
                        let seen = *count;
                        if round % 500 == 0 {
                            std::thread::yield_now();
                        }
                        *count = seen + 1;
                        drop(count);
                        turn.take(|| {
                            let nested = turn.take(|| *turns.try_lock().unwrap() += 1);
                            assert!(nested.is_some());
                        });
                    }
                });
            }
        });
        assert_eq!(*lock.lock(), 16_000);
        assert!(*turns.lock() > 0);
    }
}
