//! The word that a process's helper thread sleeps on. In shared memory, other ranks can ring it.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};

const RUNG: u32 = 0;
const LISTENING: u32 = 1;
const DEAF: u32 = 2;

#[derive(Clone)]
pub struct Bell {
    word: &'static AtomicU32,
    /// What `word` lies in. The reference never leaves this module.
    _home: Arc<dyn Any + Send + Sync>,
}

impl Default for Bell {
    /// One that only this process can ring.
    fn default() -> Self {
        let word = Arc::new(AtomicU32::new(RUNG));
        // SAFETY: the word is its own home.
        unsafe { Self::within(word.as_ptr(), word) }
    }
}

impl Bell {
    /// # Safety
    /// `word` is only used atomically, and lasts as long as `home`.
    pub unsafe fn within(word: *mut u32, home: Arc<dyn Any + Send + Sync>) -> Self {
        // SAFETY: the caller's promise.
        Self { word: unsafe { AtomicU32::from_ptr(word) }, _home: home }
    }

    /// Sleeps for as long as `plan` says, where `None` is for ever. Whatever happens after that was
    /// called cuts the sleep short: a [`wake`](Self::wake), or a [`ring`](Self::ring) if it `listens`.
    pub fn sleep(&self, listens: bool, plan: impl FnOnce() -> Option<Duration>) {
        let state = if listens { LISTENING } else { DEAF };
        self.word.swap(state, SeqCst);
        let limit = plan().and_then(|limit| Timespec::try_from(limit).ok());
        // However it ends, the caller looks for work.
        let _ = futex::wait(self.word, Flags::empty(), state, limit.as_ref());
        self.word.store(RUNG, Relaxed);
    }

    pub fn ring(&self) {
        ring(self.word);
    }

    pub fn wake(&self) {
        if self.word.swap(RUNG, SeqCst) != RUNG {
            let _ = futex::wake(self.word, Flags::empty(), 1);
        }
    }
}

/// Rings the bell that has this word.
pub fn ring(word: &AtomicU32) {
    if word.load(SeqCst) == LISTENING
        && word.compare_exchange(LISTENING, RUNG, SeqCst, Relaxed).is_ok()
    {
        let _ = futex::wake(word, Flags::empty(), 1);
    }
}
