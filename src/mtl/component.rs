//! The components `portals4` and `ferrule`, which differ only in name: their start and end.

#![forbid(unsafe_code)]

use ferrule_base::Runtime;
use ferrule_base::params::Owner;
use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use super::config::Config;
use super::{Mtl, STATS, frames, module, shortcut};
use crate::component::Component;
use crate::node::{Lease, Options};
use crate::ompi::mtl::{MtlShim, MtlTable};
use crate::ompi::{self, RUNTIME};
use crate::portals::Provider;
use crate::portals::builtin::{Builtin, links};

const fn component(name: &'static str) -> Component {
    Component {
        owner: Owner { framework: "mtl", component: name },
        tables: &[Config::TABLE, Options::TABLE],
        stats: &[|| &STATS],
    }
}

pub const PORTALS4: Component = component("portals4");
pub const FERRULE: Component = component("ferrule");

static SERVICES: OnceCell<&'static MtlShim> = OnceCell::new();
static LEASE: Mutex<Option<Lease>> = Mutex::new(None);

pub(super) fn services() -> &'static MtlShim {
    SERVICES.get().expect("the MTL has started")
}

pub(super) fn is_running() -> bool {
    LEASE.lock().is_some()
}

/// An error ends the job, so that it does not slide onto another transport.
fn or_end<T>(owner: Owner, result: Result<T, String>) -> T {
    result.unwrap_or_else(|cause| ompi::fatal(&format!("{}: {cause}", owner.component)))
}

pub fn priority(owner: Owner) -> i32 {
    or_end(owner, Config::load(&RUNTIME, owner)).priority
}

/// Starts the MTL, which the user named.
pub fn start(owner: Owner, services: &'static MtlShim, threads: bool, verbose: bool) -> MtlTable {
    SERVICES.get_or_init(|| services);
    let lease = Lease::new(owner, threads, verbose);
    lease.summarize(&STATS);
    let config = or_end(owner, Config::load(&RUNTIME, owner));
    let table = match config.provider {
        #[cfg(feature = "system-portals")]
        None | Some("system") => crate::portals::system::System::open(&RUNTIME, config.system())
            .map(|system| {
                let mtl = keep(&lease, system, &config);
                super::system::start(mtl);
                module::table(mtl, config.use_logical)
            }),
        #[cfg(not(feature = "system-portals"))]
        Some("system") => Err(format!(
            "{} is \"system\", but this build has no Portals 4 library; rebuild with \
             `make PORTALS4=/its/prefix`, or set it to builtin",
            owner.full_name("provider")
        )),
        _ => links::open(&lease, config.link).map(|link| {
            let mtl = keep(&lease, Builtin::new(link, &RUNTIME, config.builtin()), &config);
            frames::deliver_to(Some(mtl));
            module::table(mtl, config.use_logical)
        }),
    };
    *LEASE.lock() = Some(lease);
    or_end(owner, table)
}

fn keep<P: Provider>(lease: &Lease, provider: P, config: &Config) -> &'static Mtl<P> {
    let mtl = lease.keep(Mtl::new(provider, config, RUNTIME.job_size()));
    if config.shortcut {
        shortcut::offer::<P>();
    }
    if RUNTIME.is_verbose() && RUNTIME.me().rank == 0 {
        RUNTIME.trace(&format!("portals4 settings: {config:?}"));
        RUNTIME.trace(&format!("portals4 {}", mtl.describe()));
    }
    mtl
}

pub(super) fn stop() {
    shortcut::close();
    frames::deliver_to(None);
    #[cfg(feature = "system-portals")]
    super::system::stop();
    let lease = LEASE.lock().take();
    drop(lease);
}

/// `MPI_Init` is ending with this MTL named, and `pml` chosen.
pub fn started(owner: Owner, pml: &str) {
    if pml == "cm" {
        shortcut::open();
    } else {
        ompi::warn(&format!(
            "{}: named, but Open MPI chose pml/{pml}, which uses no MTL; raise {}, or add \
             --mca pml cm",
            owner.component,
            owner.full_name("priority"),
        ));
    }
}
