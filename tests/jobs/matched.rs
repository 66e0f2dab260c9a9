//! The cases of matched messages, which the PML and the MTL both run. They set the MTL's names of
//! the parameters, which the PML honours.

use crate::harness::*;

/// So little memory that nearly every message waits for its receive, and is fetched in parts.
const TINY: &[(&str, &str)] = &[
    ("mtl_portals4_short_recv_num", "2"),
    ("mtl_portals4_short_recv_size", "4k"),
    ("mtl_portals4_short_limit", "1000"),
    ("mtl_portals4_eager_limit", "100"),
    ("mtl_portals4_max_msg_size", "30000"),
];

/// A burst cannot arrive by itself where its sender has to be asked for it, or to repeat it.
pub const NO_BURST: &[&str] = &["--skip", "burst"];
pub const BRIEF: &[&str] = &["--scale", "0.1"];

pub fn counted(job: Job, counter: &'static str) -> Job {
    job.check(move |outcome| {
        let total = outcome.total("portals4", counter) + outcome.total("pml", counter);
        ensure!(total > 0, "the protocols counted no {counter}");
        Ok(())
    })
}

pub fn long_protocol(job: Job, protocol: &str) -> Job {
    let job = job.mca("mtl_portals4_long_protocol", protocol);
    counted(job.mca("mtl_portals4_short_limit", "3k"), "transfers")
}

fn tiny(job: Job) -> Job {
    counted(suite(job.mcas(TINY), BRIEF).args(NO_BURST), "stalls")
}

fn truncation(job: Job) -> Job {
    suite(job, &["truncate.short", "truncate.long"])
}

fn flow(job: Job) -> Job {
    let job = job.ranks(4).mca("mtl_portals4_short_recv_num", 4).program("flow");
    counted(job.prints("passed"), "stalls")
}

/// The cases for one place and one Open MPI.
fn conformance(job: &Job) -> Vec<(&'static str, Job)> {
    let job = || job.clone();
    vec![
        ("suite", suite(job(), &[])),
        ("threads", suite(job().ranks(4), BRIEF).args(&["--threads"])),
        ("eager", suite(long_protocol(job(), "eager"), BRIEF)),
        ("rndv", suite(long_protocol(job(), "rndv"), BRIEF)),
        ("tiny_queues", tiny(job().ranks(3))),
        ("truncation", truncation(job())),
        ("truncation_eager", truncation(long_protocol(job(), "eager").mcas(TINY))),
        ("flow_control", flow(job())),
        ("contexts", job().program("contexts").prints("passed")),
        ("requests", job().program("requests").prints("passed")),
    ]
}

pub fn ring(job: Job) -> Job {
    suite(job, &["modes.standard"])
}

pub fn refused(job: Job, message: &str) -> Job {
    job.program("conformance").args(&["sizes"]).fails_with(message)
}

/// Those cases and `more`, on one host and two, and on both Open MPIs.
pub fn everywhere(job: &Job, more: fn(&Job) -> Vec<(&'static str, Job)>) -> Vec<(String, Job)> {
    let mut jobs = Vec::new();
    for ompi in OpenMpi::BOTH {
        // From 4.1.1 to 4.1.4, osc/rdma deadlocks on a dynamic window that spans hosts.
        let skipped: &[&str] = if ompi == V4 { &["--skip", "windows.dynamic"] } else { &[] };
        for (place, job) in [("shm", job.clone()), ("tcp", job.clone().two_hosts("").args(skipped))]
        {
            let (job, named) =
                (job.ompi(ompi), |(name, job)| (format!("{ompi}::{place}::{name}"), job));
            jobs.extend(conformance(&job).into_iter().chain(more(&job)).map(named));
        }
    }
    jobs
}

/// A PML that wraps the chosen one sees every message.
pub fn monitored(job: Job) -> Job {
    let settings = [("pml_monitoring_enable", "1"), ("pml_monitoring_enable_output", "1")];
    let job = job.mcas(&settings).program("everyone").args(&["1", "1000"]);
    job.prints("E\t0\t1\t")
}

pub fn without_fault_tolerance(job: Job) -> Job {
    let job = job.ompi(V5).mpirun_args(&["--with-ft", "ulfm"]);
    // The launcher lets a job under that option end with status 0.
    let job = job.program("everyone").driver(r#""$@" || true"#).links(&[]).noisy();
    job.says("mpi_ft_enable is set, which only pml/ob1 supports; use Ferrule's BTLs").check(
        |outcome| {
            ensure!(!outcome.stdout.contains("passed"), "the job ran");
            Ok(())
        },
    )
}
