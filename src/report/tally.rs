//! What a rank counts only for the report: the sizes of its messages, and where it waits.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ferrule_base::stats::Counter;
use once_cell::sync::Lazy;

/// The longest message of each class but the last.
pub const SIZES: [usize; 5] = [64, 1 << 10, 16 << 10, 256 << 10, 4 << 20];
/// Polls that follow each other this closely belong to one wait.
const SAME_WAIT: Duration = Duration::from_micros(20);

static IS_ON: AtomicBool = AtomicBool::new(false);
pub static TALLY: Lazy<Tally> = Lazy::new(Tally::default);

#[derive(Default)]
pub struct Tally {
    /// The messages of each class, and their bytes.
    pub sizes: [[Counter; 2]; SIZES.len() + 1],
    /// By [`Activity`].
    pub nanoseconds: [Counter; 3],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    /// Outside the other two, polls are how a rank waits for messages.
    Poll,
    Collective,
    Window,
}

pub(super) fn turn_on() {
    IS_ON.store(true, Relaxed);
}

#[inline(always)]
pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

/// Counts a send. Those with negative tags are Open MPI's own.
#[inline(always)]
pub fn message(tag: i32, bytes: usize) {
    if is_on() && tag >= 0 {
        let class = &TALLY.sizes[SIZES.partition_point(|&longest| longest < bytes)];
        class[0].add_shared(1);
        class[1].add_shared(bytes);
    }
}

/// Counts its lifetime for an activity, unless the thread is in one already.
pub struct Timer(Activity, Instant);

thread_local! {
    static IS_TIMING: Cell<bool> = const { Cell::new(false) };
    static LAST_POLL: Cell<Option<Instant>> = const { Cell::new(None) };
}

impl Timer {
    #[cold]
    fn start(activity: Activity) -> Option<Self> {
        (!IS_TIMING.replace(true)).then(|| {
            let now = Instant::now();
            let last =
                LAST_POLL.take().filter(|&it| activity == Activity::Poll && now - it < SAME_WAIT);
            Self(activity, last.unwrap_or(now))
        })
    }
}

impl Drop for Timer {
    #[cold]
    fn drop(&mut self) {
        let now = Instant::now();
        TALLY.nanoseconds[self.0 as usize].add_shared((now - self.1).as_nanos() as usize);
        LAST_POLL.set((self.0 == Activity::Poll).then_some(now));
        IS_TIMING.set(false);
    }
}

#[inline(always)]
pub fn timed<T>(activity: Activity, work: impl FnOnce() -> T) -> T {
    let _timer = if is_on() { Timer::start(activity) } else { None };
    work()
}
