//! A job of many ranks in one process, each with a worker on a simulated link.

#![forbid(unsafe_code)]

use std::sync::Arc;

use ferrule_base::PeerId;
use ferrule_base::testing::TestRuntime;
use ferrule_link::route::Route;
use ferrule_link::simulated::{Cables, Simulated};

use crate::worker::Worker;

pub struct Rank {
    pub worker: Worker,
    link: Arc<Simulated>,
}

impl Rank {
    /// The way to every rank, none of which shares this one's host.
    pub fn route(&self) -> Route<Simulated> {
        Route::new(None, self.link.clone())
    }
}

pub struct Job {
    pub ranks: Vec<Rank>,
    pub cables: Arc<Cables>,
}

impl Job {
    /// The same seed gives the same delays.
    pub fn new(ranks: usize, seed: u64) -> Self {
        let cables = Cables::new(seed);
        let rank = |(id, runtime)| {
            let (worker, link) = (Worker::new(runtime), Arc::new(cables.link(PeerId(id))));
            worker.add("simulated", link.clone());
            Rank { worker, link }
        };
        let runtimes = TestRuntime::job(ranks, &[]).into_iter().map(|it| it as _);
        Self { ranks: (0..).zip(runtimes).map(rank).collect(), cables }
    }

    /// Lets the next event happen, and returns whether there was one.
    pub fn step(&self) -> bool {
        self.cables.advance().map(|rank| self.ranks[rank.0 as usize].worker.progress()).is_some()
    }

    /// Runs until nothing is on its way.
    pub fn settle(&self) {
        while self.step() {}
    }
}
