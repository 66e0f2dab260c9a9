//! Opens the way to every peer, over the links that a front end allows.

#![forbid(unsafe_code)]

use std::sync::Arc;

use ferrule_link::Open;
use ferrule_link::network::Network;
use ferrule_link::route::Route;
#[cfg(feature = "verbs")]
use ferrule_link::{rc::Rc, rdma, rdma::Rdma, ud::Ud};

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
        Ok(Route::new(shm, self.network(links, !is_served && (links.rc || links.ud))?.into()))
    }

    fn all<L: Open>(&self, wanted: bool) -> Result<Vec<Arc<L>>, String> {
        if wanted { self.open() } else { Ok(Vec::new()) }
    }

    fn first<L: Open>(&self, wanted: bool) -> Result<Option<Arc<L>>, String> {
        Ok(self.all(wanted)?.into_iter().next())
    }

    /// The first front end to ask decides on the adapters for all.
    #[cfg(feature = "verbs")]
    fn network(&self, links: &Links, wants_rdma: bool) -> Result<Network, String> {
        let rdma = self.rdma.get_or_try_init(|| {
            // Open MPI's memory hooks have to be in place before TCP's thread starts.
            let (rails, datagrams) =
                if wants_rdma { self.adapters(links)? } else { Default::default() };
            let rdma = Rdma::new(self.runtime(), rails, datagrams, self.first(links.tcp)?);
            Ok::<_, String>(rdma.map(Arc::new).inspect(|rdma| self.add("rdma", rdma.clone())))
        })?;
        Ok(Network { rdma: rdma.clone(), tcp: self.first(links.tcp)? })
    }

    #[cfg(feature = "verbs")]
    fn adapters(&self, links: &Links) -> Result<Adapters, String> {
        let runtime = self.runtime();
        if links.tcp && ferrule_link::tcp::demands_encryption(runtime)? {
            runtime.trace("RDMA is not used, as it cannot encrypt");
            return Ok(Adapters::default());
        }
        // A host with no adapter is no cause for a warning, unless it has nothing else.
        if links.tcp && !rdma::has_active_port() {
            return Ok(Adapters::default());
        }
        let rails = self.all::<Rc>(links.rc)?;
        let suffice = rails.first().is_some_and(|rail| rail.has_room_for(runtime.job_size()));
        let datagrams = self.all::<Ud>(links.ud && !suffice)?;
        let why = if links.rc { Rc::why_none() } else { Ud::why_none() };
        if let Some(why) = why.filter(|_| rails.is_empty() && datagrams.is_empty()) {
            runtime.warn(&format!("ferrule: {why}, or leave rc and ud out of the links"));
        }
        Ok((rails, datagrams))
    }

    #[cfg(not(feature = "verbs"))]
    fn network(&self, links: &Links, wants_rdma: bool) -> Result<Network, String> {
        if wants_rdma && !links.tcp {
            return Err("rc or ud is asked for, but this Ferrule was built with VERBS=0".into());
        }
        Ok(Network { tcp: self.first(links.tcp)? })
    }
}

#[cfg(feature = "verbs")]
type Adapters = (Vec<Arc<Rc>>, Vec<Arc<Ud>>);
