//! What the PML and the MTL share: the engine's protocols behind Open MPI's handles.
//!
//! Safety, for the whole module: a process runs one [`Tagged`] at a time, between [`run`] and
//! [`stop`], and only the entries that were made for its type ask for it.

pub mod comm;
pub mod probe;

use std::any::Any;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use ferrule_base::params::Owner;
use ferrule_base::sync::threaded;
use ferrule_base::{Channel, Runtime};
use ferrule_engine::tagged::{Failure, Provider, Request, STATS, Status, Tagged};
use ferrule_engine::worker::Worker;
use parking_lot::Mutex;

use crate::ompi::messages::{self, MessageShim, RawStatus};
use crate::ompi::shim::shim;
use crate::ompi::{self, RUNTIME, SUCCESS, layout};
use crate::worker::{self, Lease};

static RUNNING: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());
/// What keeps that alive.
static OWNED: Mutex<Option<(Arc<dyn Any + Send + Sync>, Lease)>> = Mutex::new(None);

/// An error ends the job, so that it does not slide onto another transport.
pub fn or_end<T>(owner: Owner, result: Result<T, String>) -> T {
    result.unwrap_or_else(|cause| ompi::fatal(&format!("{}: {cause}", owner.component)))
}

/// Joins the worker as `owner`, whose counters are called `name`.
pub fn join(
    owner: Owner,
    name: &'static str,
    services: &'static MessageShim,
    threads: bool,
    verbose: bool,
) -> Lease {
    messages::attach(services);
    // Under it, Open MPI reads every request as one of pml/ob1's.
    if (services.is_fault_tolerant)() {
        ompi::fatal(&format!(
            "{}: mpi_ft_enable is set, which only pml/ob1 supports; use Ferrule's BTLs, with --mca \
             pml ob1 --mca btl self,mx (or mvapi, or ofud)",
            owner.component
        ));
    }
    let lease = Lease::new(owner, threads, verbose);
    lease.summarize(name, &STATS);
    lease
}

pub fn run<P: Provider, R: Request>(tagged: Arc<Tagged<P, R>>, lease: Lease) {
    if RUNTIME.is_verbose() && RUNTIME.me().rank == 0 {
        RUNTIME.trace(&tagged.describe());
    }
    RUNNING.store(Arc::as_ptr(&tagged).cast_mut().cast(), Ordering::Relaxed);
    *OWNED.lock() = Some((tagged, lease));
}

/// Follows a non-blocking send that lacked credit. A burst of those would not notice the credit that
/// came back, and would queue whole. Open MPI's own sends may be made under its locks, so they never poll.
#[cold]
pub fn look_for_credit(tag: c_int) {
    static STALLS: AtomicUsize = AtomicUsize::new(0);
    if tag >= 0 && !threaded() && STALLS.fetch_add(1, Ordering::Relaxed) % 8 == 7 {
        worker::step(Worker::progress);
    }
}

/// # Safety
/// See the module's documentation.
#[inline(always)]
pub unsafe fn running<'a, P: Provider, R: Request>() -> &'a Tagged<P, R> {
    // SAFETY: the caller's promise.
    unsafe { &*RUNNING.load(Ordering::Relaxed).cast() }
}

/// A further share in the worker, while that runs the protocols.
pub fn lease() -> Option<Lease> {
    OWNED.lock().as_ref().map(|(_, lease)| lease.clone())
}

fn is_running() -> bool {
    OWNED.lock().is_some()
}

/// Makes progress until `tagged` may close. A session ends with no fence, so a buffered message
/// may not have been fetched yet.
pub fn finish_sending<P: Provider, R: Request>(tagged: &Tagged<P, R>) {
    let is_done = || RUNTIME.all_are_finalizing() || tagged.may_close();
    let poll = || {
        (shim().progress)();
        0
    };
    ferrule_engine::worker::finish_sending(&RUNTIME, is_done, poll, String::new);
}

pub fn stop() {
    let owned = OWNED.lock().take();
    if let Some((_, lease)) = &owned {
        lease.close(Channel::Tagged);
    }
}

/// # Safety
/// See the module's documentation, and `procs` holds `count` live procs.
pub unsafe fn add_procs<P: Provider, R: Request>(procs: *const *const c_void, count: usize) {
    worker::start();
    // SAFETY: the caller's promise.
    unsafe {
        let peers: Vec<_> = (0..count).map(|index| RUNTIME.peer_of(*procs.add(index))).collect();
        running::<P, R>().introduce(&peers);
    }
}

/// The status of a receive that holds `stored` bytes of `message`.
#[inline(always)]
pub fn received(message: Status, stored: usize, failure: Option<Failure>) -> RawStatus {
    let error = match failure {
        Some(failure) => error_class(failure),
        None if stored < message.length => layout::ERR_TRUNCATE as c_int,
        None => SUCCESS,
    };
    RawStatus { source: message.rank, tag: message.tag, error, cancelled: 0, count: stored }
}

/// The status of an operation that has no message to report.
#[inline(always)]
pub fn ended(outcome: Result<(), Failure>, cancelled: bool) -> RawStatus {
    let (source, tag) = (layout::ANY_SOURCE, layout::ANY_TAG);
    let error = outcome.map_or_else(error_class, |()| SUCCESS);
    RawStatus { source, tag, error, cancelled: cancelled.into(), count: 0 }
}

/// MPI's error class for a failure. The class says little, so the cause is printed.
#[cold]
fn error_class(failure: Failure) -> c_int {
    ompi::warn(&format!("ferrule: a message failed: {failure}"));
    let class = match failure {
        Failure::BadBuffer | Failure::NoBuffer => layout::ERR_BUFFER,
        Failure::NoSpace => layout::ERR_NO_MEM,
        Failure::Forbidden => layout::ERR_ACCESS,
        Failure::Undeliverable | Failure::Dropped | Failure::Disabled => layout::ERR_OTHER,
    };
    class as c_int
}
