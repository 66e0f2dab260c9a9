//! Opens the way to every peer, over the links that a front end allows.

#![forbid(unsafe_code)]

use ferrule_link::Open;
use ferrule_link::network::{Adapter, Network};
use ferrule_link::route::Route;
use std::sync::Arc;

use super::Worker;

/// Which kinds of link may be used. Each peer gets the first that reaches it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Links {
    pub shm: bool,
    pub rc: bool,
    pub ud: bool,
    pub tcp: bool,
}

impl Worker {
    /// Opens what `links` allows. The error is a message for the user.
    pub fn route(&self, links: &Links) -> Result<Route<Network>, String> {
        let (runtime, shm) = (self.runtime(), self.first(links.shm)?);
        // Pinned memory and polls would be wasted on a job that shared memory serves whole.
        let is_served = shm.is_some() && links.tcp && runtime.local_size() == runtime.job_size();
        // Open MPI's memory hooks have to be in place before TCP's thread starts.
        let adapter = if is_served { None } else { self.adapter(links)? };
        Ok(Route::new(shm, Network::new(runtime, adapter, self.first(links.tcp)?).into()))
    }

    fn first<L: Open>(&self, wanted: bool) -> Result<Option<Arc<L>>, String> {
        Ok(if wanted { self.open()?.into_iter().next() } else { None })
    }

    #[cfg(feature = "verbs")]
    fn adapter(&self, links: &Links) -> Result<Option<Adapter>, String> {
        if links.tcp && ferrule_link::tcp::demands_encryption(self.runtime())? {
            self.runtime().trace("RDMA is not used, as it cannot encrypt");
            return Ok(None);
        }
        // A host with no adapter is no cause for a warning, unless it has nothing else.
        if !(links.rc || links.ud) || links.tcp && !ferrule_link::has_active_port() {
            return Ok(None);
        }
        match self.first(links.rc)? {
            Some(rc) => Ok(Some(Adapter::Rc(rc))),
            None => Ok(self.first(links.ud)?.map(Adapter::Ud)),
        }
    }

    #[cfg(not(feature = "verbs"))]
    fn adapter(&self, links: &Links) -> Result<Option<Adapter>, String> {
        if (links.rc || links.ud) && !links.tcp {
            return Err("rc or ud is asked for, but this Ferrule was built with VERBS=0".into());
        }
        Ok(None)
    }
}
