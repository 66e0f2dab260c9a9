//! The BTL front end, written once for any [`Link`], and the three components built on it.

mod cancel;
mod device;
mod frag;
mod key;
mod module;
#[cfg(feature = "verbs")]
pub mod mvapi;
pub mod mx;
#[cfg(feature = "verbs")]
pub mod ofud;
mod receive;
mod send;
mod standard;
mod transfer;
#[cfg(not(feature = "verbs"))]
mod without_verbs;

use std::ffi::c_void;
use std::sync::Arc;

pub use module::Front;
use module::Module;
pub use standard::{Standard, Tuning};
#[cfg(not(feature = "verbs"))]
pub use without_verbs::{mvapi, ofud};

use crate::ompi::btl::ModuleTable;
use crate::ompi::{self, RUNTIME};
use crate::worker::{self, Lease};
use ferrule_base::Channel;
use ferrule_base::params::Owner;
use ferrule_link::{Link, Open};

/// A component that is starting, and the modules it has made so far.
pub struct Setup {
    pub lease: Lease,
    pub standard: Standard,
    owner: Owner,
    handle: *const c_void,
    modules: Vec<*mut ModuleTable>,
}

impl Setup {
    /// Makes a module that sends over `link` and receives from `source`.
    pub fn add<L: Link, S: Open>(
        &mut self,
        link: Arc<L>,
        source: &Arc<S>,
        tuning: Tuning,
    ) -> Result<(), String> {
        let module = Arc::new(Module::new(self, link, S::stats().name, tuning)?);
        self.modules.push(module.front.table());
        self.lease.keep(module.front.pool.clone());
        self.lease.register_on(source, Channel::Btl, module);
        Ok(())
    }

    /// Makes a module for each port of a kind of link.
    pub fn add_ports<L: Open>(&mut self, tuning: impl Fn(&L) -> Tuning) -> Result<(), String> {
        let (links, name) = (self.lease.open::<L>()?, self.owner.component);
        if let Some(why) = L::why_none().filter(|_| links.is_empty()) {
            ompi::warn(&format!("{name}: {why}, or take {name} out of the btl list"));
        }
        links.iter().try_for_each(|link| self.add(link.clone(), link, tuning(link)))
    }
}

/// Starts the component `name`, which the user named, and returns its modules. An error ends the
/// job, so that it does not slide onto another transport.
pub fn init(
    handle: *const c_void,
    name: &str,
    threads: bool,
    verbose: bool,
) -> Vec<*mut ModuleTable> {
    let (owner, add_modules): (_, fn(&mut Setup) -> _) = match name {
        "mx" => (Owner::MX, mx::add_modules),
        "mvapi" => (Owner::MVAPI, mvapi::add_modules),
        "ofud" => (Owner::OFUD, ofud::add_modules),
        _ => unreachable!("no BTL is called {name}"),
    };
    let lease = Lease::new(owner, threads, verbose);
    let modules = Standard::load(&RUNTIME, owner).and_then(|standard| {
        let mut setup = Setup { lease, standard, owner, handle, modules: Vec::new() };
        add_modules(&mut setup).map(|()| setup.modules)
    });
    modules.unwrap_or_else(|cause| ompi::fatal(&format!("{name}: {cause}")))
}

/// `MPI_Init` is ending: the links meet their peers even under a PML that adds none.
pub fn started(name: &str, pml: &str, mtl: &str) {
    worker::start();
    if pml == "ucx" || !matches!(mtl, "" | "portals4" | "ferrule") {
        ompi::warn(&format!(
            "{name}: named, but Open MPI chose pml/{pml}, which sends no message through a BTL; \
             add --mca pml ob1"
        ));
    }
}
