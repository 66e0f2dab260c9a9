//! mtl/portals4 with its built-in provider.

use crate::harness::*;

/// So little memory that nearly every message waits for its receive, and is fetched in parts.
const TINY: &[(&str, &str)] = &[
    ("mtl_portals4_short_recv_num", "2"),
    ("mtl_portals4_short_recv_size", "4k"),
    ("mtl_portals4_short_limit", "1000"),
    ("mtl_portals4_eager_limit", "100"),
    ("mtl_portals4_max_msg_size", "30000"),
];

/// The portal is disabled again and again, and gets are dropped.
const FAULTS: &[(&str, &str)] = &[
    ("mtl_portals4_test_faults", "7"),
    ("mtl_portals4_short_limit", "8k"),
    ("mtl_portals4_max_msg_size", "50000"),
    ("mtl_portals4_get_retransmit_timeout", "100000000"),
];

/// A burst cannot arrive by itself where its sender has to be asked for it, or to repeat it.
const NO_BURST: &[&str] = &["--skip", "burst"];
const BRIEF: &[&str] = &["--scale", "0.1"];

fn job() -> Job {
    Job::new(Portals4)
}

fn counted(job: Job, counter: &'static str) -> Job {
    job.check(move |outcome| {
        ensure!(outcome.total("portals4", counter) > 0, "the MTL counted no {counter}");
        Ok(())
    })
}

fn long_protocol(job: Job, protocol: &str) -> Job {
    let job = job.mca("mtl_portals4_long_protocol", protocol);
    counted(job.mca("mtl_portals4_short_limit", "3k"), "transfers")
}

fn tiny(job: Job) -> Job {
    counted(suite(job.mcas(TINY), BRIEF).args(NO_BURST), "stalls")
}

fn faulty(job: Job) -> Job {
    counted(suite(job.mcas(FAULTS), &["--scale", "0.03"]).args(NO_BURST), "retransmissions")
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
        ("disabled_portal", faulty(job().ranks(3))),
        ("truncation", truncation(job())),
        ("truncation_eager", truncation(long_protocol(job(), "eager").mcas(TINY))),
        ("flow_control", flow(job())),
        ("contexts", job().program("contexts").prints("passed")),
        ("requests", job().program("requests").prints("passed")),
        ("through_cm", suite(job().mca("mtl_portals4_shortcut", 0), BRIEF)),
    ]
}

fn ring(job: Job) -> Job {
    suite(job, &["modes.standard"])
}

fn refused(job: Job, message: &str) -> Job {
    job.program("conformance").args(&["sizes"]).fails_with(message)
}

/// A PML that wraps cm sees every message.
fn monitored() -> Job {
    let settings = [("pml_monitoring_enable", "1"), ("pml_monitoring_enable_output", "1")];
    let job = job().mcas(&settings).program("everyone").args(&["1", "1000"]);
    job.prints("E\t0\t1\t")
}

fn settings() -> Vec<(&'static str, Job)> {
    let alias = job().mca("mtl", "ferrule").without_mca("mtl_portals4_summary");
    let verbose = ring(job()).mca("mtl_portals4_verbose", 1).mca("mtl_portals4_max_msg_size", "4k");
    let impatient = job().mcas(FAULTS).mca("mtl_portals4_get_retransmit_timeout", 0);
    let outranked = ring(job()).mca("mtl_portals4_priority", 1).links(&["shm"]);
    vec![
        ("named_ferrule", ring(alias).mca("mtl_ferrule_summary", 1)),
        ("without_a_btl", ring(job()).without_mca("btl")),
        ("long_copy_ring", suite(job().ranks(3), &[]).mca("btl_mx_long_copy", "ring")),
        ("long_copy_direct", suite(job().ranks(3), &[]).mca("btl_mx_long_copy", "direct")),
        ("one_rank", suite(job().ranks(1), BRIEF)),
        ("logical", ring(job().ranks(3)).mca("mtl_portals4_use_logical", 1)),
        (
            "verbose",
            verbose
                .says("in force: short_limit=4096 max_msg_size=4096")
                .says("interface limits")
                .says("portals4 reaches rank 1")
                .says("ferrule: rank"),
        ),
        ("monitored", monitored()),
        ("get_times_out", refused(impatient, "the peer had no entry for it")),
        ("outranked", outranked.says("portals4: named, but Open MPI chose pml/ob1")),
        (
            "bad_value",
            refused(
                job().mca("mtl_portals4_long_protocol", "fast"),
                "set it to one of eager, rndv",
            ),
        ),
        (
            "no_system_library",
            refused(job().mca("mtl_portals4_provider", "system"), "make PORTALS4="),
        ),
    ]
}

fn over_verbs() -> Vec<Trial> {
    let mut guest = Guest::new();
    for (link, btl) in [("rc", "self,mvapi"), ("ud", "self,ofud")] {
        let job = job().mca("mtl_portals4_link", link).mca("btl", btl).mca("btl_mx_shared_mem", 0);
        let job = long_protocol(job, "rndv").links(&["portals4", link]).limit(400);
        let cases = ["--scale", "0.01", "sizes", "modes", "probe", "datatypes", "windows.create"];
        guest = guest.job(format!("portals4::{link}::suite"), suite(job, &cases));
    }
    guest.trials()
}

pub fn trials() -> Vec<Trial> {
    let mut jobs = Vec::new();
    for ompi in OpenMpi::BOTH {
        // From 4.1.1 to 4.1.4, osc/rdma deadlocks on a dynamic window that spans hosts.
        let skipped: &[&str] = if ompi == V4 { &["--skip", "windows.dynamic"] } else { &[] };
        for (place, job) in [("shm", job()), ("tcp", job().two_hosts("").args(skipped))] {
            let named = |(name, job)| (format!("{ompi}::{place}::{name}"), job);
            jobs.extend(conformance(&job.ompi(ompi)).into_iter().map(named));
        }
    }
    let programs = [
        ("netpipe", netpipe(job(), 4 << 20)),
        ("hpcc", hpcc(job().limit(300), 256)),
        ("lammps", lammps(job())),
    ];
    jobs.extend(settings().into_iter().chain(programs).map(|(name, job)| (name.into(), job)));
    let mut trials: Vec<_> =
        jobs.into_iter().map(|(name, job)| job.trial(format!("portals4::{name}"))).collect();
    trials.push(trial("portals4::mpi4py", || mpi4py(job())));
    trials.extend(over_verbs());
    trials
}
