//! The components `portals4` and `ferrule`, which differ only in name: their start and end.

#![forbid(unsafe_code)]

use ferrule_base::params::Owner;
use ferrule_engine::tagged::{self, Builtin, STATS, Tagged};
use ferrule_link::network::Network;
use ferrule_link::route::Route;
use once_cell::sync::OnceCell;

use super::config::Config;
use super::module;
use super::request::Request;
use crate::component::Component;
use crate::matching::{self, or_end};
use crate::ompi::mtl::{MtlShim, MtlTable};
use crate::ompi::{self, RUNTIME};
use crate::worker::{Lease, Options};

/// What the MTL calls the counters of matched messages.
pub const COUNTERS: &str = "portals4";

const fn component(name: &'static str) -> Component {
    Component {
        owner: Owner { framework: "mtl", component: name },
        tables: &[Config::TABLE, tagged::Config::TABLE, Options::TABLE],
        stats: &[|| &STATS],
    }
}

pub const PORTALS4: Component = component("portals4");
pub const FERRULE: Component = component("ferrule");

static SERVICES: OnceCell<&'static MtlShim> = OnceCell::new();

pub(super) fn services() -> &'static MtlShim {
    SERVICES.get().expect("the MTL has started")
}

/// The MTL that the user named, and how to register its parameters and counters.
static NAMED: OnceCell<(Owner, Box<dyn Fn() + Send + Sync>)> = OnceCell::new();

pub fn name(owner: Owner, register: impl Fn() + Send + Sync + 'static, verbose: bool) {
    NAMED.get_or_init(|| (owner, Box::new(register)));
    if verbose {
        RUNTIME.set_verbose();
    }
}

pub fn named() -> Option<Owner> {
    NAMED.get().map(|(owner, _)| *owner)
}

/// Open MPI forgets a component's variables when it closes that. Programs still read them while
/// the PML stands in.
pub fn register_again() {
    NAMED.get().inspect(|(_, register)| register());
}

pub fn priority(owner: Owner) -> i32 {
    or_end(owner, Config::load(&RUNTIME, owner)).priority
}

/// Starts the MTL, which the user named.
pub fn start(owner: Owner, services: &'static MtlShim, threads: bool, verbose: bool) -> MtlTable {
    SERVICES.get_or_init(|| services);
    let lease = matching::join(owner, COUNTERS, services.messages, threads, verbose);
    or_end(owner, open(owner, lease))
}

fn open(owner: Owner, lease: Lease) -> Result<MtlTable, String> {
    let (config, protocols) =
        (Config::load(&RUNTIME, owner)?, tagged::Config::load(&RUNTIME, owner)?);
    match config.provider {
        #[cfg(feature = "system-portals")]
        None | Some("system") => {
            let tagged = Tagged::on_system(&lease, &protocols, config.system(&protocols))?;
            super::system::start(tagged.clone());
            matching::run(tagged, lease);
            Ok(module::table::<tagged::System>(config.use_logical))
        }
        #[cfg(not(feature = "system-portals"))]
        Some("system") => Err(format!(
            "{} is \"system\", but this build has no Portals 4 library; rebuild with \
             `make PORTALS4=/its/prefix`, or set it to builtin",
            owner.full_name("provider")
        )),
        _ => {
            let route = lease.route(&config.links())?;
            let run = if config.test_faults > 0 { on_links::<true> } else { on_links::<false> };
            Ok(run(lease, route, &config, &protocols))
        }
    }
}

fn on_links<const FAULTY: bool>(
    lease: Lease,
    route: Route<Network>,
    config: &Config,
    protocols: &tagged::Config,
) -> MtlTable {
    let tagged =
        Tagged::<Builtin<_, FAULTY>, Request>::on_links(&lease, route, protocols, config.builtin());
    matching::run(tagged, lease);
    module::table::<Builtin<Network, FAULTY>>(config.use_logical)
}

pub(super) fn stop() {
    #[cfg(feature = "system-portals")]
    super::system::stop();
    matching::stop();
}

/// `MPI_Init` is ending with this MTL named, and `pml` chosen.
pub fn started(owner: Owner, pml: &str) {
    if !matches!(pml, "cm" | "ferrule") {
        ompi::warn(&format!(
            "{}: named, but Open MPI chose pml/{pml}, which uses no MTL; raise {}, or add \
             --mca pml cm",
            owner.component,
            owner.full_name("priority"),
        ));
    }
}
