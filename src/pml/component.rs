//! The component `ferrule`: when it runs, its start and its end.
//!
//! It runs when the user names it. It also stands in for pml/cm and the MTL, which it is faster
//! than, when the user names the MTL and no PML.

#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};

use ferrule_base::Runtime;
use ferrule_base::params::Owner;
use ferrule_engine::tagged::{self, STATS, Tagged, builtin};
use ferrule_engine::worker::Links;
use ferrule_link::Open;
use ferrule_link::shm::Shm;
use ferrule_link::tcp::Tcp;
use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use super::config::Config;
use super::{Provider, Request, module};
use crate::component::Component;
use crate::matching::{self, or_end};
use crate::mtl;
use crate::ompi::RUNTIME;
use crate::ompi::pml::{PmlShim, PmlTable};
use crate::worker::{self, Lease, Options, helper};

pub const OWNER: Owner = Owner { framework: "pml", component: "ferrule" };

pub const COMPONENT: Component = Component {
    owner: OWNER,
    tables: &[Config::TABLE, tagged::Config::TABLE, Options::TABLE],
    stats: &[
        || &STATS,
        Shm::stats,
        Tcp::stats,
        #[cfg(feature = "verbs")]
        ferrule_link::rc::Rc::stats,
        #[cfg(feature = "verbs")]
        ferrule_link::ud::Ud::stats,
    ],
};

static SERVICES: OnceCell<&'static PmlShim> = OnceCell::new();
/// Whether the component is open, and the user has named no PML.
static IS_FREE: AtomicBool = AtomicBool::new(false);
/// The links that it has started with, and whether it was named.
static STARTED: Mutex<Option<(Links, bool)>> = Mutex::new(None);

pub(super) fn services() -> &'static PmlShim {
    SERVICES.get().expect("the PML has started")
}

/// Open MPI has opened the component. It `is_free` unless the user has named PMLs.
pub fn opened(is_free: bool) {
    IS_FREE.store(is_free, Ordering::Relaxed);
}

/// The MTL that the PML stands in for, with its settings.
pub fn stands_in_for() -> Option<(Owner, mtl::config::Config)> {
    let owner = mtl::component::named().filter(|_| IS_FREE.load(Ordering::Relaxed))?;
    let config = or_end(owner, mtl::config::Config::load(&RUNTIME, owner));
    config.suits_the_pml().then_some((owner, config))
}

/// The worker and its links, for a component that comes with the PML if that was named, or else if
/// it `is_named` itself.
pub fn links(is_named: bool) -> Option<(Lease, Links)> {
    let (links, _) = STARTED.lock().filter(|&(_, named)| named || is_named)?;
    Some((matching::lease()?, links))
}

/// Whose settings the PML starts with.
struct Role {
    owner: Owner,
    counters: &'static str,
    priority: i32,
    links: Links,
    logical: bool,
    has_helper: bool,
}

impl Role {
    fn own() -> Result<Self, String> {
        let config = Config::load(&RUNTIME, OWNER)?;
        let (priority, links) = (config.priority, config.links(OWNER)?);
        Ok(Self {
            owner: OWNER,
            counters: STATS.name,
            priority,
            links,
            logical: false,
            has_helper: config.progress_thread,
        })
    }

    fn of_mtl((owner, config): (Owner, mtl::config::Config)) -> Self {
        let (priority, links, logical) = (config.priority, config.links(), config.use_logical);
        Self {
            owner,
            counters: mtl::component::COUNTERS,
            priority,
            links,
            logical,
            has_helper: false,
        }
    }
}

/// Starts the PML if it is `named` or stands in for the MTL, and returns its table and priority.
pub fn start(
    services: &'static PmlShim,
    named: bool,
    threads: bool,
    verbose: bool,
) -> Option<(PmlTable, i32)> {
    let role = if named { or_end(OWNER, Role::own()) } else { Role::of_mtl(stands_in_for()?) };
    let Role { owner, counters, priority, links, logical, has_helper } = role;
    SERVICES.get_or_init(|| services);
    let lease = matching::join(owner, counters, services.messages, threads, verbose);
    if !named && RUNTIME.me().rank == 0 {
        RUNTIME.trace(&format!(
            "pml/ferrule serves --mca mtl {}, in place of pml/cm and the MTL",
            owner.component
        ));
    }
    let config = or_end(owner, tagged::Config::load(&RUNTIME, owner));
    let route = or_end(owner, lease.route(&links));
    *STARTED.lock() = Some((links, named));
    if has_helper {
        helper::enable(&lease);
    }
    let settings = builtin::Settings { logical, fault_period: 0 };
    matching::run(Tagged::<Provider, Request>::on_links(&lease, route, &config, settings), lease);
    worker::set_hook(Some(super::wait::hook));
    Some((module::table(logical), priority))
}
