//! The process's one [`Worker`], and Open MPI's progress hook for it.
//!
//! Each front end holds a [`Lease`]. The worker is made for the first and closes when the last
//! goes, so any front end may start first or finish last.

mod attention;
pub mod helper;
mod options;
mod progress;

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub use attention::{dump, note_activity};
use ferrule_base::params::Owner;
use ferrule_base::{Runtime, sync};
use ferrule_engine::worker::Worker;
pub use options::Options;
use parking_lot::Mutex;
pub use progress::{set_hook, step};

use crate::ompi::shim::shim;
use crate::ompi::{self, RUNTIME};

static OPEN: Mutex<Option<Open>> = Mutex::new(None);

struct Open {
    worker: Arc<Worker>,
    leases: usize,
    /// Whether links have read the records of their peers.
    started: bool,
    summary: bool,
}

impl Open {
    fn new(threads: bool) -> Self {
        // The gate cannot recover from several threads, so a later session has them too.
        static HAD_THREADS: AtomicBool = AtomicBool::new(false);
        let threads = HAD_THREADS.fetch_or(threads, Ordering::Relaxed) || threads;
        // SAFETY: the flag is a static of Open MPI's. No link is open, so no lock is held, and
        // MPI holds the program to the thread level that it asked for.
        unsafe { sync::follow((!threads).then(|| AtomicBool::from_ptr(shim().uses_threads))) };
        ompi::device::start();
        let worker = Arc::new(Worker::new(&RUNTIME));
        // SAFETY: `close` stops the hook before it lets the worker go.
        unsafe { progress::start(&worker) };
        Self { worker, leases: 0, started: false, summary: false }
    }

    fn close(self) {
        self.worker.drain();
        progress::stop();
        ompi::device::stop();
        if RUNTIME.is_verbose() {
            let idle = self.worker.idle_links();
            idle.iter().for_each(|link| RUNTIME.trace(&format!("{link} carried nothing")));
        }
        if self.summary {
            self.worker.summary().iter().for_each(|line| ompi::print(line));
        }
        if self.started {
            RUNTIME.outdate_records();
        }
    }
}

/// A front end's share in the worker, which it drops when Open MPI finalizes it.
pub struct Lease(Arc<Worker>);

impl Lease {
    /// Joins the worker as `owner`, and applies its [`Options`]. A bad one ends the job.
    pub fn new(owner: Owner, threads: bool, verbose: bool) -> Self {
        ompi::check_spelling(owner);
        let options = Options::load(&RUNTIME, owner)
            .unwrap_or_else(|cause| ompi::fatal(&format!("{}: {cause}", owner.component)));
        let mut open = OPEN.lock();
        let open = open.get_or_insert_with(|| Open::new(threads));
        open.leases += 1;
        open.summary |= options.summary;
        if verbose || options.verbose {
            RUNTIME.set_verbose();
        }
        if options.ranks_may_leave {
            RUNTIME.let_ranks_leave();
        }
        if options.report != "off" {
            crate::report::request(options.report == "json");
        }
        attention::configure(&options);
        Self(open.worker.clone())
    }
}

impl Deref for Lease {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        &self.0
    }
}

impl Clone for Lease {
    fn clone(&self) -> Self {
        OPEN.lock().as_mut().expect("a lease keeps the worker open").leases += 1;
        Self(self.0.clone())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let last = OPEN.lock().take_if(|open| {
            open.leases -= 1;
            open.leases == 0
        });
        if let Some(open) = last {
            open.close();
        }
    }
}

/// Lets the links meet this host's ranks. A front end calls it when Open MPI adds procs, which is
/// the first moment at which their records can be read.
pub fn start() {
    if let Some(open) = OPEN.lock().as_mut() {
        let started = open.worker.start(|| RUNTIME.local_peers());
        open.started |= started.unwrap_or_else(|cause| ompi::fatal(&format!("ferrule: {cause}")));
    }
}
