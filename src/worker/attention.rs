//! What a polling rank does on the side: it says what it waits for when asked, and naps.

use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use ferrule_base::{Runtime, inquiry};
use once_cell::sync::Lazy;
use parking_lot::Mutex;

use super::{Options, progress};
use crate::ompi::shim::shim;
use crate::ompi::{self, RUNTIME};
use crate::report::tally::{self, Activity};

const UNATTENDED_POLLS: u32 = 1000;
const BETWEEN_INQUIRIES: Duration = Duration::from_millis(250);
/// How long a rank spins before it naps.
const SPIN: Duration = Duration::from_millis(1);
/// A rank that has not polled for so long was computing, and has not stalled. It is well under the
/// watchdog's shortest limit.
const BREAK: Duration = Duration::from_millis(500);

/// Whether every poll is attended.
static ATTENTIVE: AtomicBool = AtomicBool::new(false);
static DUMP_WANTED: AtomicBool = AtomicBool::new(false);
/// Something has moved that the worker knows nothing of.
static ACTIVE: AtomicBool = AtomicBool::new(false);
static LONGEST_NAP_US: AtomicU32 = AtomicU32::new(0);
static WATCHDOG_SECONDS: AtomicU32 = AtomicU32::new(0);
static CLOCK: Lazy<Mutex<Clock>> = Lazy::new(|| Clock::new(Instant::now()).into());

struct Clock {
    polled_at: Instant,
    idle_since: Instant,
    next_inquiry: Instant,
    /// The watchdog has reported this stall.
    barked: bool,
}

impl Clock {
    fn new(now: Instant) -> Self {
        let next_inquiry = now + BETWEEN_INQUIRIES;
        Self { polled_at: now, idle_since: now, next_inquiry, barked: false }
    }

    /// Notes a poll, and says once for each stall that it has lasted `limit` seconds, unless that is 0.
    fn has_stalled(&mut self, now: Instant, has_moved: bool, limit: u32) -> bool {
        if now - std::mem::replace(&mut self.polled_at, now) > BREAK || has_moved {
            (self.idle_since, self.barked) = (now, false);
        }
        let is_over = limit > 0 && (now - self.idle_since).as_secs() >= limit.into();
        is_over && !std::mem::replace(&mut self.barked, true)
    }
}

pub fn configure(options: &Options) {
    extern "C" fn ask_for_dump(_: c_int) {
        DUMP_WANTED.store(true, Relaxed);
    }

    let signal = match options.dump_signal {
        "usr1" => Some(libc::SIGUSR1),
        "usr2" => Some(libc::SIGUSR2),
        "urg" => Some(libc::SIGURG),
        "winch" => Some(libc::SIGWINCH),
        _ => None,
    };
    if let Some(signal) = signal {
        // SAFETY: the handler only stores to an atomic, and the library is never unloaded.
        unsafe { libc::signal(signal, ask_for_dump as *const () as libc::sighandler_t) };
    }
    LONGEST_NAP_US.fetch_max(options.idle_sleep, Relaxed);
    WATCHDOG_SECONDS.fetch_max(options.watchdog, Relaxed);
    let times = options.idle_sleep > 0 || options.watchdog > 0 || tally::is_on();
    ATTENTIVE.fetch_or(signal.is_some() || times, Relaxed);
}

pub fn polls_to_skip() -> u32 {
    if ATTENTIVE.load(Relaxed) { 0 } else { UNATTENDED_POLLS }
}

/// Has the time spent idle count from now.
pub fn note_activity() {
    ACTIVE.store(true, Relaxed);
}

/// Prints what this rank waits for, unless another thread is polling. Returns whether it did.
pub fn dump() -> bool {
    let rank = RUNTIME.me().rank;
    let print = |state| ompi::print(&format!("ferrule: state of rank {rank}\n{state}"));
    progress::state().map(print).is_some()
}

/// Runs `poll`, which returns its number of events.
pub fn attend(poll: impl FnOnce() -> c_int) -> c_int {
    tally::timed(Activity::Poll, || {
        let events = poll();
        let (idle, is_inquiry_due) = keep_time(ACTIVE.swap(false, Relaxed) || events > 0);
        if is_inquiry_due {
            static QUESTION: Lazy<Option<PathBuf>> =
                Lazy::new(|| Some(Path::new("/").join(inquiry::question("/proc/self".as_ref())?)));
            QUESTION.iter().for_each(|question| inquiry::answer(question, progress::state));
        }
        if DUMP_WANTED.load(Relaxed) && DUMP_WANTED.swap(false, Relaxed) {
            match dump() {
                true => (shim().dump_matching)(),
                false => DUMP_WANTED.store(true, Relaxed),
            }
        }
        // Naps grow with the time spent idle, so that they add at most a quarter to a wait.
        let longest = Duration::from_micros(LONGEST_NAP_US.load(Relaxed).into());
        if idle > SPIN && !longest.is_zero() {
            std::thread::sleep(longest.min(idle / 4));
            CLOCK.lock().polled_at = Instant::now();
        }
        events
    })
}

/// Returns how long nothing has moved, and whether to look for a question.
fn keep_time(has_moved: bool) -> (Duration, bool) {
    let (mut clock, now, limit) = (CLOCK.lock(), Instant::now(), WATCHDOG_SECONDS.load(Relaxed));
    if clock.has_stalled(now, has_moved, limit) {
        let rank = RUNTIME.me().rank;
        ompi::print(&format!("ferrule: rank {rank} has waited for {limit} s with nothing moving"));
        DUMP_WANTED.store(true, Relaxed);
    }
    let is_inquiry_due = now >= clock.next_inquiry;
    if is_inquiry_due {
        clock.next_inquiry = now + BETWEEN_INQUIRIES;
    }
    (now - clock.idle_since, is_inquiry_due)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_time_spent_polling_makes_a_stall_and_each_is_reported_once() {
        let start = Instant::now();
        let mut clock = Clock::new(start);
        let mut stalls = |ms| clock.has_stalled(start + Duration::from_millis(ms), false, 1);
        assert!(!stalls(1200));
        let reports: Vec<_> = (1300..4000).step_by(100).filter(|&ms| stalls(ms)).collect();
        assert_eq!(reports, [2200]);
    }
}
