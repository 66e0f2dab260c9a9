//! What a request or a matched message uses stays alive, and nothing outlives its communicator.

use super::{on_one_host, on_two_hosts, passing};
use crate::harness::*;

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for ompi in OpenMpi::BOTH {
        // glibc then overwrites what is freed.
        let freed =
            |job: Job| passing(job.ompi(ompi), "lifetimes", &["freed"]).env("MALLOC_PERTURB_", 85);
        trials.extend(on_one_host(&format!("freed_objects_{ompi}"), freed));
    }
    trials.extend(on_two_hosts("freed_objects", |job| passing(job, "lifetimes", &["freed"])));
    trials.extend(on_one_host("error_field", |job| passing(job, "lifetimes", &["error_field"])));
    trials.extend(on_one_host("adapt_in_threads", |job| {
        passing(job.ranks(3), "lifetimes", &["threads"]).mca("coll_adapt_priority", 100)
    }));
    // pml/ob1 matches for the BTLs.
    for (name, job) in [("pml", Job::new(Pml)), ("mtl", Job::new(Portals4).mca("pml", "cm"))] {
        trials.push(
            passing(job, "lifetimes", &["late"]).trial(format!("cases::{name}_shm::late_message")),
        );
    }
    trials
}
