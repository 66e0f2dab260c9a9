//! Open MPI 6.0, from Debian sid.

use crate::cases::{front_ends, passing};
use crate::coll::took;
use crate::harness::*;

pub fn trials() -> Vec<Trial> {
    let mut jobs = Vec::new();
    for (name, job) in front_ends() {
        // There osc/ucx complains in any job, and the parameter file keeps TCP to loopback.
        let job = job.ompi(OpenMpi::V6).limit(200).mca("osc", "^ucx");
        let apart = job.clone().two_hosts("").mca("btl_tcp_if_include", "eth0");
        for (place, job) in [("shm", job), ("tcp", apart)] {
            let mut add = |case, job| jobs.push((format!("{name}_{place}::{case}"), job));
            let all = suite(job.clone().ranks(3), &["--threads", "--scale", "0.3"]);
            // pml/ob1 warns that cancelling a send is deprecated.
            add("suite", if job.transport() == Mx { all.noisy() } else { all });
            // osc/rdma narrows a count to an int.
            let put: &[&str] = if job.transport() == Pml { &["put"] } else { &[] };
            add("large_counts", passing(job.clone(), "large_counts", put));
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
