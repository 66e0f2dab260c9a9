//! Progress while a rank is outside MPI.

use crate::cases::passing;
use crate::harness::*;

pub fn trials() -> Vec<Trial> {
    let away = |job: Job, args: &[&str]| passing(job, "away", args).limit(60);
    let mut trials = Vec::new();
    for ompi in OpenMpi::BOTH {
        let job = || Job::new(Pml).ompi(ompi);
        let jobs = [
            ("shm", away(job().ranks(3), &["all"])),
            ("shm_threads", away(job(), &["all", "threads"])),
            ("no_single_copy", away(job().mca("pml_ferrule_single_copy", 0), &["all"])),
            ("tcp", away(job().ranks(4).two_hosts(""), &["all"])),
            ("tcp_threads", away(job().ranks(4).two_hosts(""), &["all", "threads"])),
            ("shm_rests", away(job(), &["rest"])),
            ("tcp_rests", away(job().two_hosts(""), &["rest"])),
            ("turned_off", away(job().mca("pml_ferrule_progress_thread", 0), &["off"])),
        ];
        trials.extend(jobs.map(|(name, job)| job.trial(format!("away::{ompi}::{name}"))));
    }
    trials
}
