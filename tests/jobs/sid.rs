//! Open MPI 6.0, from Debian sid.

use crate::cases::{front_ends, passing};
use crate::coll::took;
use crate::harness::*;

pub fn trials() -> Vec<Trial> {
    let mut jobs = Vec::new();
    for (name, job) in front_ends() {
        let job = job.ompi(OpenMpi::V6).limit(600);
        for (place, job) in [("shm", job.clone()), ("tcp", job.two_hosts(""))] {
            let mut add = |case, job| jobs.push((format!("{name}_{place}::{case}"), job));
            add("suite", suite(job.clone().ranks(3), &["--threads", "--scale", "0.3"]));
            add("large_counts", passing(job.clone(), "large_counts", &[]));
            if job.transport() == Pml {
                add(
                    "collectives",
                    took(suite(job.clone().ranks(5), &["--scale", "0.1", "naive"]), 20),
                );
                add("away", passing(job.ranks(4), "away", &["all"]));
            }
        }
    }
    jobs.into_iter().map(|(name, job)| job.trial(format!("soak::ompi6::{name}"))).collect()
}
