//! Ordinary programs that run on stock Open MPI, each under the PML, the MTL and mx.
//!
//! ```ignore
//! on_one_host("odd_stride", |job| passing(job, "strides", &["odd"]))
//! ```

mod datatypes;
pub mod devices;
mod endings;
mod flow_control;
mod lifetimes;
mod matching;
mod network;
mod shared_memory;
mod windows;

use crate::harness::*;

/// The three ways in which a user selects Ferrule for a host and for TCP.
pub fn front_ends() -> Vec<(&'static str, Job)> {
    vec![
        ("pml", Job::new(Pml)),
        ("mtl", Job::new(Portals4).mca("pml", "cm")),
        ("mx", Job::new(Mx).mca("pml", "ob1")), // one line for each
    ]
}

/// A trial `cases::FRONT_END_shm::CASE` for each front end.
pub fn on_one_host(case: &str, make: impl Fn(Job) -> Job) -> Vec<Trial> {
    let trial = |(name, job)| make(job).trial(format!("cases::{name}_shm::{case}"));
    front_ends().into_iter().map(trial).collect()
}

/// A trial `cases::FRONT_END_tcp::CASE` for each front end.
pub fn on_two_hosts(case: &str, make: impl Fn(Job) -> Job) -> Vec<Trial> {
    let trial =
        |(name, job): (_, Job)| make(job.two_hosts("")).trial(format!("cases::{name}_tcp::{case}"));
    front_ends().into_iter().map(trial).collect()
}

pub fn everywhere(case: &str, make: impl Fn(Job) -> Job) -> Vec<Trial> {
    on_one_host(case, &make).into_iter().chain(on_two_hosts(case, &make)).collect()
}

/// A program of `tests/programs` that ends by printing `passed`.
pub fn passing(job: Job, program: &str, args: &[&str]) -> Job {
    job.program(program).args(args).prints("passed")
}

/// Sets one of the parameters that every component has, for the job's own.
pub fn with_option(job: Job, name: &str, value: u32) -> Job {
    let prefix = job.prefix();
    job.mca(&format!("{prefix}{name}"), value)
}

/// Cases for a BTL over verbs, in sizes that suit the guest.
pub fn over_verbs(job: &Job) -> Vec<(&'static str, Job)> {
    let job = || job.clone();
    vec![
        ("sends_before_a_barrier", sends_before_a_barrier(job())),
        ("small_transfers_take_little_memory", windows::small_transfers(job(), "20000", "8")),
        ("attach_while_accessed", windows::moving_table(job(), "3000")),
        ("a_rank_may_exit_early", endings::exits_early(job())),
        ("finalize_waits_for_no_finalized_peer", endings::unwanted_sends(job())),
        ("a_disconnected_client_may_die", endings::client_dies(job())),
    ]
}

/// More short messages than a link has credit for.
pub fn sends_before_a_barrier(job: Job) -> Job {
    passing(job, "unsafe_sends", &["6000", "1"])
}

pub fn trials() -> Vec<Trial> {
    let areas = [
        matching::trials, // one line for each file
        datatypes::trials,
        devices::trials,
        flow_control::trials,
        lifetimes::trials,
        shared_memory::trials,
        windows::trials,
        endings::trials,
        network::trials,
    ];
    areas.iter().flat_map(|trials| trials()).collect()
}
