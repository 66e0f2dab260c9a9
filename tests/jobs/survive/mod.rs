//! Jobs of the kinds that break transports. Each has to run correctly and silently with no flags,
//! or end promptly with the cause. Never a hang, a crash or wrong data.

mod code;
mod containers;
mod endurance;
mod outside;
mod programs;
mod verbs;

use crate::harness::*;

/// A transport on one host (`mx_shm`) or on two (`mx_tcp`).
struct Route {
    name: &'static str,
    job: Job,
}

fn on_one_host() -> Vec<Route> {
    vec![
        Route { name: "mx_shm", job: Job::new(Mx) },
        Route { name: "portals4_shm", job: Job::new(Portals4) },
    ]
}

fn on_two_hosts() -> Vec<Route> {
    vec![
        Route { name: "mx_tcp", job: Job::new(Mx).two_hosts("") },
        Route { name: "portals4_tcp", job: Job::new(Portals4).two_hosts("") },
    ]
}

/// For the guest.
fn over_verbs() -> [Route; 2] {
    let job = |transport| Job::new(transport).mca("pml", "ob1").without_psm2().limit(300);
    [Route { name: "mvapi", job: job(Mvapi) }, Route { name: "ofud", job: job(Ofud) }]
}

fn everywhere() -> impl Iterator<Item = Route> {
    on_one_host().into_iter().chain(on_two_hosts())
}

/// A program of `tests/programs` that ends by printing `passed`.
fn passing(job: &Job, program: &str, args: &[&str]) -> Job {
    crate::cases::passing(job.clone(), program, args)
}

pub fn trials() -> Vec<Trial> {
    let areas = [
        containers::trials,
        programs::trials,
        verbs::trials,
        outside::trials,
        code::trials,
        endurance::trials,
    ];
    areas.iter().flat_map(|trials| trials()).collect()
}
