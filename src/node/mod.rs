//! What the front ends of one process share: one instance of each link, and one progress hook.
//!
//! Each front end holds a [`Lease`]. Links open at first demand and all close when the last lease
//! goes, so either front end may start first or finish last.

mod dispatch;
mod options;
mod progress;

use std::any::Any;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

pub use dispatch::Port;
pub use options::Options;
use parking_lot::Mutex;
use progress::Polled;
pub use progress::progress;

use crate::ompi::shim::shim;
use crate::ompi::{self, RUNTIME};
use crate::rma;
use ferrule_base::Runtime;
use ferrule_base::params::Owner;
use ferrule_base::stats::Stats;
use ferrule_base::sync;
use ferrule_link::Open;

/// Peers may vanish at any time after the last fence, so the wait for them is bounded.
const DRAIN_LIMIT: Duration = Duration::from_secs(5);

static NODE: Mutex<Node> = Mutex::new(Node::new());

struct Node {
    leases: usize,
    /// A `Vec<Port<L>>` for each kind of link that is open.
    kinds: Vec<Box<dyn Any + Send>>,
    ports: Vec<&'static dyn Polled>,
    /// How many of `ports` have been started.
    started: usize,
    /// What must outlive the links, because queued frames point into it.
    kept: Vec<Box<dyn Any + Send>>,
    stats: Vec<&'static Stats>,
    summary: bool,
}

impl Node {
    const fn new() -> Self {
        Self {
            leases: 0,
            kinds: Vec::new(),
            ports: Vec::new(),
            started: 0,
            kept: Vec::new(),
            stats: Vec::new(),
            summary: false,
        }
    }

    fn close(self) {
        progress::stop_reporting_losses();
        let deadline = Instant::now() + DRAIN_LIMIT;
        while !self.ports.iter().all(|port| port.is_drained()) && Instant::now() < deadline {
            if progress::progress() == 0 {
                std::thread::yield_now();
            }
        }
        progress::stop();
        if self.summary {
            self.stats.iter().for_each(|stats| ompi::print(&stats.summary(RUNTIME.me().rank)));
        }
        if self.started > 0 {
            RUNTIME.outdate_records();
        }
        drop(self.kinds);
        drop(self.kept);
        rma::reset();
    }
}

/// A front end's share in the links.
///
/// The `'static` references that it hands out last only until the last lease is dropped. A front
/// end drops its lease when Open MPI finalizes it, and is not called after that.
pub struct Lease(());

impl Lease {
    /// Joins the node as `owner`, and applies its [`Options`]. A bad one ends the job.
    pub fn new(owner: Owner, threads: bool, verbose: bool) -> Self {
        ompi::check_spelling(owner);
        let options = Options::load(&RUNTIME, owner)
            .unwrap_or_else(|cause| ompi::fatal(&format!("{}: {cause}", owner.component)));
        let mut node = NODE.lock();
        if node.leases == 0 {
            // SAFETY: the flag is a static of Open MPI's. No link is open, so no lock is held, and
            // MPI holds the program to the thread level that it asked for.
            unsafe { sync::follow((!threads).then(|| AtomicBool::from_ptr(shim().uses_threads))) };
            progress::start();
        }
        node.leases += 1;
        node.summary |= options.summary;
        if verbose || options.verbose {
            RUNTIME.set_verbose();
        }
        progress::configure(&options);
        Self(())
    }

    /// The ports of one kind of link, opened now unless they are open.
    pub fn open<L: Open>(&self) -> Result<&'static [Port<L>], String> {
        let mut node = NODE.lock();
        let open = node.kinds.iter().find_map(|kind| kind.downcast_ref::<Vec<Port<L>>>());
        if let Some(ports) = open {
            // SAFETY: the node keeps the vector, unchanged, until the last lease goes.
            return Ok(unsafe { &*std::ptr::from_ref(ports.as_slice()) });
        }
        let owned: Vec<Port<L>> = L::open(&RUNTIME)?.into_iter().map(Port::new).collect();
        // SAFETY: as above; moving the vector does not move its elements.
        let ports = unsafe { &*std::ptr::from_ref(owned.as_slice()) };
        node.kinds.push(Box::new(owned));
        for port in ports {
            node.ports.push(port);
            progress::add(port);
        }
        if !ports.is_empty() {
            node.stats.push(L::stats());
        }
        Ok(ports)
    }

    /// Keeps `value` in place until the links have closed.
    pub fn keep<T: Any + Send + Sync>(&self, value: T) -> &'static T {
        let mut node = NODE.lock();
        node.kept.push(Box::new(value));
        let kept = node.kept.last().and_then(|kept| kept.downcast_ref::<T>()).expect("just added");
        // SAFETY: the node keeps the box until the last lease goes.
        unsafe { &*std::ptr::from_ref(kept) }
    }

    /// Adds a front end's own counters to the summary at exit.
    pub fn summarize(&self, stats: &'static Stats) {
        NODE.lock().stats.push(stats);
    }
}

impl Clone for Lease {
    fn clone(&self) -> Self {
        NODE.lock().leases += 1;
        Self(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut node = NODE.lock();
        node.leases -= 1;
        if node.leases == 0 {
            let closing = std::mem::replace(&mut *node, Node::new());
            drop(node);
            closing.close();
        }
    }
}

/// Lets the links meet this host's ranks. A front end calls it when Open MPI adds procs, which is
/// the first moment at which their records can be read.
pub fn start() {
    let mut node = NODE.lock();
    if node.started < node.ports.len() {
        let local = RUNTIME.local_peers();
        if let Err(cause) = node.ports[node.started..].iter().try_for_each(|it| it.start(&local)) {
            ompi::fatal(&format!("ferrule: {cause}"));
        }
        node.started = node.ports.len();
    }
}
