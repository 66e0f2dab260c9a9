//! The progress hook, which polls the worker, prints its state when asked, and naps.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};

use ferrule_base::Runtime;
use ferrule_base::sync::Published;
use ferrule_engine::worker::Worker;
use parking_lot::Mutex;

use super::Options;
use crate::ompi::shim::shim;
use crate::ompi::{self, RUNTIME, entry};

static POLLED: Published<Worker> = Published::null();
/// Whether [`attend`] has a job: naps are on, or a dump can be asked for.
static ATTENTIVE: AtomicBool = AtomicBool::new(false);
static DUMP_WANTED: AtomicBool = AtomicBool::new(false);
/// Something has moved that the worker knows nothing of.
static ACTIVE: AtomicBool = AtomicBool::new(false);
static LONGEST_NAP_US: AtomicU32 = AtomicU32::new(0);

/// # Safety
/// `worker` lives until [`stop`], which is called when no other thread is inside MPI.
pub unsafe fn start(worker: &Worker) {
    POLLED.set(worker);
    (shim().set_progress)(progress, true);
}

pub fn stop() {
    (shim().set_progress)(progress, false);
    POLLED.set(ptr::null());
}

#[inline(always)]
fn polled<'a>() -> Option<&'a Worker> {
    // SAFETY: the promise of `start`'s caller, and this module keeps the reference for one call.
    unsafe { POLLED.get().as_ref() }
}

pub fn configure(options: &Options) {
    extern "C" fn ask_for_dump(_: c_int) {
        DUMP_WANTED.store(true, Ordering::Relaxed);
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
    LONGEST_NAP_US.fetch_max(options.idle_sleep, Ordering::Relaxed);
    ATTENTIVE.fetch_or(signal.is_some() || options.idle_sleep > 0, Ordering::Relaxed);
}

/// Has the time spent idle count from now.
pub fn note_activity() {
    ACTIVE.store(true, Ordering::Relaxed);
}

pub extern "C" fn progress() -> c_int {
    entry(|| {
        let Some(worker) = polled() else { return 0 };
        let events = worker.progress();
        if events == 0 {
            worker.review_departures();
        }
        if ATTENTIVE.load(Ordering::Relaxed) {
            attend(events);
        }
        events as c_int
    })
}

/// Prints what this rank waits for, unless another thread is polling. Returns whether it did.
pub fn dump() -> bool {
    let rank = RUNTIME.me().rank;
    let state = polled().and_then(Worker::dump).map(|links| links + &crate::coll::dump());
    state.map(|state| ompi::print(&format!("ferrule: state of rank {rank}\n{state}"))).is_some()
}

#[cold]
fn attend(events: usize) {
    if DUMP_WANTED.load(Ordering::Relaxed) && DUMP_WANTED.swap(false, Ordering::Relaxed) {
        match dump() {
            true => (shim().dump_matching)(),
            false => DUMP_WANTED.store(true, Ordering::Relaxed),
        }
    }
    let longest = LONGEST_NAP_US.load(Ordering::Relaxed);
    if longest > 0 {
        nap_if_idle(events, Duration::from_micros(longest.into()));
    }
}

/// Naps grow with the time spent idle, so that they add at most a quarter to a wait.
fn nap_if_idle(events: usize, longest: Duration) {
    const SPIN: Duration = Duration::from_millis(1);
    static IDLE_SINCE: Mutex<Option<Instant>> = Mutex::new(None);

    let mut since = IDLE_SINCE.lock();
    if ACTIVE.swap(false, Ordering::Relaxed) || events > 0 {
        *since = None;
        return;
    }
    let idle = since.get_or_insert_with(Instant::now).elapsed();
    drop(since);
    if idle > SPIN {
        std::thread::sleep(longest.min(idle / 4));
    }
}
