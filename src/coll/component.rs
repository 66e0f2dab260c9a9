//! The component's parameters, its start and its end.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use ferrule_base::Runtime;
use ferrule_base::params::Owner;
use ferrule_base::sync::Published;
use ferrule_engine::coll::Pool;
use ferrule_link::shm::{self, Stores};
use parking_lot::Mutex;

use super::{STATS, lane};
use crate::component::Component;
use crate::ompi::coll::CollShim;
use crate::ompi::{self, RUNTIME};
use crate::worker::{Lease, Options};

ferrule_base::params! {
    /// The settings of the collectives.
    pub struct Config {
        priority: Option<i32> = "auto", Number(0, 100),
            "Rank among the coll components, where 0 is off; auto is 40 with --mca pml ferrule, \
             unless coll/tuned has dynamic rules, and otherwise 0";
        warm_up: u32 = "16", Number(0, 1 << 30),
            "Collectives that a communicator leaves to the component below before it sets up";
        memory: usize = "8m", Size(0, 1 << 40),
            "Shared memory for the collectives of all communicators, for each rank of a host";
        flat: Option<bool> = "auto", Flag,
            "Have more than 8 ranks of a host exchange short data directly, without a tree; \
             auto does so where ranks outnumber processors";
    }
}

const OWNER: Owner = Owner { framework: "coll", component: "ferrule" };
/// Above coll/tuned and coll/han, and below those that wrap other components.
const PRIORITY: i32 = 40;

pub const COMPONENT: Component =
    Component { owner: OWNER, tables: &[Config::TABLE, Options::TABLE], stats: &[|| &STATS] };

static SERVICES: Published<CollShim> = Published::null();
static RUNNING: Mutex<Option<(Lease, Arc<Pool>)>> = Mutex::new(None);
static WARM_UP: AtomicU32 = AtomicU32::new(0);

#[inline(always)]
pub(super) fn services() -> &'static CollShim {
    // SAFETY: `start` stored a table that lives for good.
    unsafe { SERVICES.get().as_ref() }.expect("the component has started")
}

pub(super) fn pool() -> Arc<Pool> {
    RUNNING.lock().as_ref().expect("the component is running").1.clone()
}

pub(super) fn warm_up() -> u32 {
    WARM_UP.load(Ordering::Relaxed)
}

/// What Open MPI says of the job.
pub struct Circumstances<'a> {
    pub is_on_by_default: bool,
    /// Why the component cannot run, in words that follow "Open MPI".
    pub obstacle: Option<&'a str>,
    pub threads: bool,
    pub verbose: bool,
}

/// Starts the component if it is wanted. Returns its priority, or else 0.
pub fn start(services: &'static CollShim, job: &Circumstances) -> i32 {
    let config = Config::load(&RUNTIME, OWNER);
    let config = config.unwrap_or_else(|cause| ompi::fatal(&format!("coll/ferrule: {cause}")));
    let priority = config.priority.unwrap_or(if job.is_on_by_default { PRIORITY } else { 0 });
    if priority == 0 {
        return 0;
    }
    if let Some(obstacle) = job.obstacle {
        ompi::warn(&format!(
            "coll/ferrule: not used, as Open MPI {obstacle}; set coll_ferrule_priority to 0"
        ));
        return 0;
    }
    SERVICES.set(services);
    WARM_UP.store(config.warm_up, Ordering::Relaxed);
    let lease = Lease::new(OWNER, job.threads, job.verbose);
    lease.summarize(STATS.name, &STATS);
    let ranks = RUNTIME.local_size();
    let stores =
        shm::Config::load(&RUNTIME, Owner::MX).map_or(Stores::Cached, |it| it.stores(ranks));
    let pool = Pool::new(config.memory, ranks, stores, config.flat);
    *RUNNING.lock() = Some((lease, Arc::new(pool)));
    priority
}

pub fn stop() {
    lane::stop();
    let running = RUNNING.lock().take();
    drop(running);
}
