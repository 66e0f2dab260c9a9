//! How the rank and its helper thread take turns, and what the helper leaves to the rank.
//!
//! Without `MPI_THREAD_MULTIPLE`, Ferrule's locks are only flags. So the helper works only between
//! the rank's calls, and a call that begins meanwhile waits for its turn to end. With it, the helper
//! is one more thread. Either way it never calls Open MPI: it [defers](defer) that, or has it done
//! [by the rank](by_rank).

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ferrule_base::gate::Gate;
use ferrule_base::sync::{WHILE_WAITING, this_thread, threaded, wait_until};
use parking_lot::{Condvar, Mutex};

pub static GATE: Gate = Gate::open();
/// The helper thread during its turn, or else 0.
static HELPER: AtomicUsize = AtomicUsize::new(0);
/// The thread that runs an errand, or else 0.
static SERVER: AtomicUsize = AtomicUsize::new(0);
static DEFERRED: Mutex<VecDeque<Deferred>> = Mutex::new(VecDeque::new());
static ERRAND: Mutex<Errand> = Mutex::new(Errand::None);
static ERRAND_DONE: Condvar = Condvar::new();

type Deferred = Box<dyn FnOnce() + Send>;

enum Errand {
    None,
    /// With whether it may call Ferrule.
    Posted(*mut dyn FnMut(), bool),
    Running,
}

// SAFETY: the helper waits while the rank has its closure, which so runs as if on one thread.
unsafe impl Send for Errand {}

/// Runs a call of the rank's.
#[inline(always)]
pub fn visit<T>(call: impl FnOnce() -> T) -> T {
    if !GATE.enter() {
        take_over();
    }
    let result = call();
    GATE.leave();
    result
}

#[cold]
#[inline(never)]
fn take_over() {
    if SERVER.load(Relaxed) == this_thread() || !threaded() && GATE.visits().depth() > 1 {
        return;
    }
    wait_until(|| {
        run_errand();
        !GATE.is_lent()
    });
    if GATE.take_mail() {
        catch_up();
    }
}

/// Does what the helper has left. It is for a thread in a [`visit`].
pub fn catch_up() {
    run_errand();
    let next = || DEFERRED.lock().pop_front();
    std::iter::from_fn(next).for_each(|work| work());
}

fn run_errand() {
    run_errand_if(true);
}

fn run_errand_if(may_call_back: bool) {
    let mut errand = ERRAND.lock();
    let Errand::Posted(work, calls_back) = *errand else { return };
    if calls_back && !may_call_back {
        return;
    }
    *errand = Errand::Running;
    drop(errand);
    SERVER.store(this_thread(), Relaxed);
    // SAFETY: the helper keeps the closure, and stays out of it, until the errand is done.
    unsafe { (*work)() };
    SERVER.store(0, Relaxed);
    *ERRAND.lock() = Errand::None;
    ERRAND_DONE.notify_one();
}

/// Runs `work` as the helper's turn, unless the rank is in a call that excludes it.
pub fn turn<T>(work: impl FnOnce() -> T) -> Option<T> {
    WHILE_WAITING.get_or_init(|| || run_errand_if(false));
    let _loan = if threaded() { None } else { Some(GATE.borrow()?) };
    HELPER.store(this_thread(), Relaxed);
    let result = work();
    HELPER.store(0, Relaxed);
    Some(result)
}

/// False on the helper thread, and perhaps on others during its turn.
#[inline(always)]
pub fn is_surely_rank() -> bool {
    HELPER.load(Relaxed) == 0
}

#[inline(always)]
pub fn is_helper() -> bool {
    !is_surely_rank() && HELPER.load(Relaxed) == this_thread()
}

/// Leaves `work` to the rank's next call.
pub fn defer(work: impl FnOnce() + Send + 'static) {
    DEFERRED.lock().push_back(Box::new(work));
    GATE.post();
}

/// Runs `work`, which calls Open MPI. The helper [defers](defer) it.
#[inline(always)]
pub fn now_or_later(work: impl FnOnce() + Send + 'static) {
    if is_helper() { defer(work) } else { work() }
}

/// Runs `work`, which calls Open MPI. The helper waits for the rank's next call to do that.
#[inline(always)]
pub fn by_rank<T>(work: impl FnOnce() -> T) -> T {
    if is_helper() { send_errand(work, false) } else { work() }
}

/// [`by_rank`], for work that may call Ferrule. The caller holds no lock.
#[inline(always)]
pub fn call_back<T>(work: impl FnOnce() -> T) -> T {
    if is_helper() { send_errand(work, true) } else { work() }
}

#[cold]
#[inline(never)]
fn send_errand<T>(work: impl FnOnce() -> T, calls_back: bool) -> T {
    let (mut work, mut result) = (Some(work), None);
    let mut run = || result = work.take().map(|work| work());
    // SAFETY: only the lifetime changes, and this waits until nobody has the pointer.
    let run = unsafe { std::mem::transmute::<&mut dyn FnMut(), *mut dyn FnMut()>(&mut run) };
    let mut errand = ERRAND.lock();
    *errand = Errand::Posted(run, calls_back);
    GATE.post();
    ERRAND_DONE.wait_while(&mut errand, |errand| !matches!(errand, Errand::None));
    result.expect("the errand has run")
}
