//! The progress hook, which polls every open port.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};

use ferrule_base::sync::{Published, Reentrant, threaded};
use ferrule_base::{PeerId, Runtime};
use parking_lot::Mutex;

use super::Options;
use crate::ompi::shim::shim;
use crate::ompi::{self, RUNTIME, entry};

/// A port, whatever its link.
pub trait Polled: Sync {
    fn poll(&self) -> usize;
    fn start(&self, local: &[PeerId]) -> Result<(), String>;
    fn is_drained(&self) -> bool;
    fn dump(&self) -> String;
}

/// The ports, as a list that can grow while another thread walks it.
struct Entry {
    port: &'static dyn Polled,
    next: Published<Entry>,
}

static FIRST: Published<Entry> = Published::null();
/// One thread polls at a time, which keeps deliveries in order. Its callbacks may poll again.
static POLLER: Reentrant = Reentrant::free();
/// Whether [`attend`] has a job: naps are on, or a dump can be asked for.
static ATTENTIVE: AtomicBool = AtomicBool::new(false);
static DUMP_WANTED: AtomicBool = AtomicBool::new(false);
static LONGEST_NAP_US: AtomicU32 = AtomicU32::new(0);
static CLOSING: AtomicBool = AtomicBool::new(false);

#[inline(always)]
fn entries() -> impl Iterator<Item = &'static Entry> {
    // SAFETY: `add` made each entry, and only `stop` frees them.
    let follow = |next: &Published<Entry>| unsafe { next.get().as_ref() };
    std::iter::successors(follow(&FIRST), move |entry| follow(&entry.next))
}

/// The node's lock keeps two threads from adding at once.
pub fn add(port: &'static dyn Polled) {
    let entry = Box::into_raw(Box::new(Entry { port, next: Published::null() }));
    entries().last().map_or(&FIRST, |last| &last.next).set(entry);
}

pub fn start() {
    CLOSING.store(false, Ordering::Relaxed);
    (shim().set_progress)(progress, true);
}

pub fn stop() {
    (shim().set_progress)(progress, false);
    let mut next = FIRST.get();
    FIRST.set(ptr::null());
    while !next.is_null() {
        // SAFETY: `add` made the box, and MPI is finalizing, so that no other thread polls.
        next = unsafe { Box::from_raw(next.cast_mut()) }.next.get();
    }
}

/// From now on a peer that vanishes has only finished first.
pub fn stop_reporting_losses() {
    CLOSING.store(true, Ordering::Relaxed);
}

pub fn is_closing() -> bool {
    CLOSING.load(Ordering::Relaxed)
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

pub extern "C" fn progress() -> c_int {
    entry(|| {
        let events = if threaded() { poll_in_turn() } else { poll() };
        if ATTENTIVE.load(Ordering::Relaxed) {
            attend(events);
        }
        events as c_int
    })
}

#[inline(always)]
fn poll() -> usize {
    entries().map(|entry| entry.port.poll()).sum()
}

#[inline(never)]
fn poll_in_turn() -> usize {
    POLLER.take(poll).unwrap_or(0)
}

#[cold]
fn attend(events: usize) {
    if DUMP_WANTED.load(Ordering::Relaxed) {
        POLLER.take(|| DUMP_WANTED.swap(false, Ordering::Relaxed).then(dump));
    }
    let longest = LONGEST_NAP_US.load(Ordering::Relaxed);
    if longest > 0 {
        nap_if_idle(events, Duration::from_micros(longest.into()));
    }
}

fn dump() {
    let ports: String = entries().map(|entry| entry.port.dump()).collect();
    let lists = crate::mtl::frames::dump();
    ompi::print(&format!("ferrule: state of rank {}\n{ports}{lists}", RUNTIME.me().rank));
    (shim().dump_matching)();
}

/// Naps grow with the time spent idle, so that they add at most a quarter to a wait.
fn nap_if_idle(events: usize, longest: Duration) {
    const SPIN: Duration = Duration::from_millis(1);
    static IDLE_SINCE: Mutex<Option<Instant>> = Mutex::new(None);

    let mut since = IDLE_SINCE.lock();
    if events > 0 {
        *since = None;
        return;
    }
    let idle = since.get_or_insert_with(Instant::now).elapsed();
    drop(since);
    if idle > SPIN {
        std::thread::sleep(longest.min(idle / 4));
    }
}
