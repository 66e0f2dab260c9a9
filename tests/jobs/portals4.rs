//! mtl/portals4 with its built-in provider: under pml/cm, and with the PML standing in.

use crate::harness::*;
use crate::matched::*;

/// The portal is disabled again and again, and gets are dropped.
const FAULTS: &[(&str, &str)] = &[
    ("mtl_portals4_test_faults", "7"),
    ("mtl_portals4_short_limit", "8k"),
    ("mtl_portals4_max_msg_size", "50000"),
    ("mtl_portals4_get_retransmit_timeout", "100000000"),
];

fn job() -> Job {
    Job::new(Portals4).mca("pml", "cm")
}

const STANDS_IN: &str = "pml/ferrule serves --mca mtl portals4";

/// A job that names no PML, and that the PML has to serve or to leave alone.
fn unnamed(settings: &[(&str, &str)], stands_in: bool) -> Job {
    let job = ring(Job::new(Portals4)).mcas(settings).mca("mtl_portals4_verbose", 1);
    job.says("ferrule: rank").check(move |outcome| {
        ensure!(outcome.stderr.contains(STANDS_IN) == stands_in, "the wrong PML served the job");
        Ok(())
    })
}

fn faulty(job: Job) -> Job {
    counted(suite(job.mcas(FAULTS), &["--scale", "0.03"]).args(NO_BURST), "retransmissions")
}

fn settings() -> Vec<(&'static str, Job)> {
    let alias = job().mca("mtl", "ferrule").without_mca("mtl_portals4_summary");
    let verbose = ring(job()).mca("mtl_portals4_verbose", 1).mca("mtl_portals4_max_msg_size", "4k");
    let impatient = job().mcas(FAULTS).mca("mtl_portals4_get_retransmit_timeout", 0);
    let outranked = ring(Job::new(Portals4)).mca("mtl_portals4_priority", 1).links(&["shm"]);
    vec![
        ("named_ferrule", ring(alias).mca("mtl_ferrule_summary", 1)),
        ("named_ferrule_with_the_old_names", ring(job()).mca("mtl", "ferrule")),
        ("pml_stands_in", unnamed(&[], true)),
        ("pml_stands_in_on_ompi5", unnamed(&[], true).ompi(V5)),
        ("pml_stands_in_for_the_suite", suite(Job::new(Portals4).ranks(3), BRIEF)),
        ("pml_leaves_cm_alone", unnamed(&[("pml", "cm")], false)),
        ("no_shortcut", unnamed(&[("mtl_portals4_shortcut", "0")], false)),
        ("faults_need_cm", unnamed(&[("mtl_portals4_test_faults", "7")], false)),
        ("sessions", job().ompi(V5).ranks(3).program("session").args(&["1"]).prints("passed")),
        ("fault_tolerance_is_refused", without_fault_tolerance(job())),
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
                .says("messages reach rank 1")
                .says("ferrule: rank"),
        ),
        ("monitored", monitored(Job::new(Portals4))),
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
        // The PML stands in over one link, and the MTL itself runs over the other.
        let job = if link == "rc" { Job::new(Portals4) } else { job() };
        let job = job.mca("mtl_portals4_link", link).mca("btl", btl).mca("btl_mx_shared_mem", 0);
        let job = job.links(&["portals4", link]).limit(400);
        let cases = ["--scale", "0.01", "sizes", "modes", "probe", "datatypes", "windows.create"];
        guest = guest.job(
            format!("portals4::{link}::suite"),
            suite(long_protocol(job.clone(), "rndv"), &cases),
        );
        // The first credit pays for under half of these, as in a job of many ranks.
        let job = job
            .mcas(&[("mtl_portals4_short_recv_num", "2"), ("mtl_portals4_short_recv_size", "1m")]);
        let job = counted(crate::cases::sends_before_a_barrier(job), "stalls");
        guest = guest.job(format!("cases::mtl_{link}::sends_before_a_barrier"), job);
    }
    guest.trials()
}

pub fn trials() -> Vec<Trial> {
    let mut jobs =
        everywhere(&job(), |job| vec![("disabled_portal", faulty(job.clone().ranks(3)))]);
    let programs = [
        ("netpipe", netpipe(job(), 4 << 20)),
        ("hpcc", hpcc(job().limit(300), 256)),
        ("lammps", lammps(job())),
    ];
    jobs.extend(settings().into_iter().chain(programs).map(|(name, job)| (name.into(), job)));
    let mut trials: Vec<_> =
        jobs.into_iter().map(|(name, job)| job.trial(format!("portals4::{name}"))).collect();
    trials.push(trial("soak::portals4::mpi4py", || mpi4py(job())));
    trials.extend(over_verbs());
    trials
}
