//! The component `ferrule`: when it runs, its start and its end.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use ferrule_base::params::Owner;
use ferrule_base::sync::Published;
use ferrule_engine::window::{STATS, Windows};
use parking_lot::Mutex;

use super::{Links, code};
use crate::component::Component;
use crate::matching::or_end;
use crate::ompi::osc::OscShim;
use crate::ompi::shim::shim;
use crate::ompi::{self, RUNTIME, entry};
use crate::pml;
use crate::worker::Lease;

ferrule_base::params! {
    /// The settings of the windows.
    pub struct Config {
        priority: i32 = "110", Number(0, 1000),
            "Rank among the components for windows, under pml/ferrule; it must beat rdma and sm";
    }
}

const OWNER: Owner = Owner { framework: "osc", component: "ferrule" };

pub const COMPONENT: Component =
    Component { owner: OWNER, tables: &[Config::TABLE], stats: &[|| &STATS] };

struct Running {
    windows: Arc<Windows<Links>>,
    lease: Lease,
}

static RUNNING: Mutex<Option<Running>> = Mutex::new(None);
static SERVICES: Published<OscShim> = Published::null();
/// The windows, from the first on, so that a job without any pays nothing for the hook.
static POLLED: Published<Windows<Links>> = Published::null();

#[inline(always)]
pub(super) fn services() -> &'static OscShim {
    // SAFETY: `start` stored a static, and only then is the component called.
    unsafe { &*SERVICES.get() }
}

/// Starts the component if it or the PML is `named`, and returns its priority.
pub fn start(services: &'static OscShim, named: bool) -> Option<i32> {
    let Some((lease, links)) = pml::component::links(named) else {
        if named {
            ompi::warn(
                "ferrule: osc/ferrule is named, but needs pml/ferrule; add --mca pml ferrule",
            );
        }
        return None;
    };
    ompi::check_spelling(OWNER);
    let config = or_end(OWNER, Config::load(&RUNTIME, OWNER));
    SERVICES.set(services);
    let windows = Windows::new(&lease, or_end(OWNER, lease.route(&links)), pml::poll);
    *RUNNING.lock() = Some(Running { windows, lease });
    Some(config.priority)
}

pub(super) fn windows() -> Arc<Windows<Links>> {
    let running = RUNNING.lock();
    let Running { windows, lease } = running.as_ref().expect("the component has started");
    if POLLED.get().is_null() {
        lease.summarize(STATS.name, &STATS);
        POLLED.set(Arc::as_ptr(windows));
        (shim().set_progress)(progress, true);
    }
    windows.clone()
}

pub fn stop() {
    if !POLLED.get().is_null() {
        (shim().set_progress)(progress, false);
        POLLED.set(ptr::null());
    }
    let running = RUNNING.lock().take();
    drop(running);
}

extern "C" fn progress() -> c_int {
    // SAFETY: `stop` removes the hook before the windows go, when no other thread is inside MPI.
    // Each request came from `new_request`, and is reported once.
    entry(|| unsafe {
        let finish = |request, outcome| {
            (services().complete)(ptr::with_exposed_provenance_mut(request), code(outcome));
        };
        (*POLLED.get()).progress(finish) as c_int
    })
}
