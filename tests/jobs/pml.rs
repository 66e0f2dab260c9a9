//! `--mca pml ferrule`.

use crate::harness::*;
use crate::matched::*;

fn job() -> Job {
    Job::new(Pml)
}

fn passing(job: &Job, program: &str, args: &[&str]) -> Job {
    crate::cases::passing(job.clone(), program, args)
}

/// No rank may have opened `link`, or else sent anything on it.
fn without(job: Job, link: &'static str) -> Job {
    job.check(move |outcome| {
        ensure!(outcome.total(link, "sent") == 0, "the link {link} carried traffic");
        Ok(())
    })
}

fn limit_in_force(settings: &[(&str, &str)], file: &str, limit: usize) -> Job {
    let job = ring(job()).mcas(settings).mca("pml_ferrule_verbose", 1).file("site.conf", file);
    let job = job.env("OMPI_MCA_mca_base_param_files", "site.conf");
    job.says("ferrule: rank").says(&format!("in force: short_limit={limit} "))
}

fn settings() -> Vec<(&'static str, Job)> {
    let (new, old) = ("pml_ferrule_short_limit", "mtl_portals4_short_limit");
    let only_tcp = |job| without(ring(job).links(&["pml", "tcp"]), "shm");
    let misspelt = ring(job()).mca("pml_ferrule_ring_sise", "8k");
    vec![
        ("one_rank", suite(job().ranks(1), BRIEF)),
        ("shared_memory_first", without(ring(job().ranks(3)), "tcp")),
        ("links", only_tcp(job().mca("pml_ferrule_links", " TCP, "))),
        ("a_links_new_name", only_tcp(job().mca("pml_ferrule_shared_mem", 0))),
        ("a_links_old_name", only_tcp(job().mca("btl_mx_shared_mem", 0))),
        (
            "new_name_beats_a_file",
            limit_in_force(&[(new, "256k")], &format!("{old} = 1k"), 256 << 10),
        ),
        ("old_name_beats_a_file", limit_in_force(&[(old, "2k")], &format!("{new} = 1k"), 2048)),
        ("name_in_a_file", limit_in_force(&[], &format!("{new} = 1k"), 1024)),
        (
            "bad_links",
            refused(job().mca("pml_ferrule_links", "shm,ib"), "a list of shm, rc, ud and tcp"),
        ),
        ("bad_old_name", refused(job().mca(old, "big"), "mtl_portals4_short_limit is \"big\"")),
        (
            "bad_new_name",
            refused(job().mca("pml_ferrule_stores", "x"), "pml_ferrule_stores is \"x\""),
        ),
        ("misspelt", misspelt.says("the nearest is pml_ferrule_ring_size")),
        (
            "out_of_reach",
            refused(job().two_hosts("").mca("pml_ferrule_links", "shm"), "cannot reach rank"),
        ),
        ("monitored", monitored(job().mca("pml", "monitoring,ferrule"))),
        ("monitored_on_ompi5", monitored(job().ompi(V5).mca("pml", "ferrule,monitoring"))),
        ("fault_tolerance_is_refused", without_fault_tolerance(job())),
        (
            "other_components_progress",
            passing(&job(), "never_idle", &[]).mca("mpi_yield_when_idle", 0),
        ),
    ]
}

fn since_mpi_4() -> Vec<(String, Job)> {
    let places = [("shm", job().ompi(V5)), ("tcp", job().ompi(V5).two_hosts(""))];
    let cases = |(place, job): (_, Job)| {
        [
            (format!("{place}::partitioned"), passing(&job, "partitioned", &[])),
            (format!("{place}::sessions"), passing(&job, "session", &["1"]).ranks(3)),
            (format!("{place}::later_session_with_threads"), passing(&job, "late_session", &[])),
        ]
    };
    places.into_iter().flat_map(cases).collect()
}

/// The guest is one host, so shared memory is left out.
fn over_verbs() -> Vec<Trial> {
    let job = |links| job().mca("pml_ferrule_links", links).limit(400);
    let cases = ["--scale", "0.01", "sizes", "modes", "probe", "persistent", "windows.create"];
    let alone = |link| suite(long_protocol(job(link), "rndv"), &cases).links(&["pml", link]);
    let only =
        |job, link| without(ring(job).links(&["pml", link]), "tcp").args(&["--scale", "0.01"]);
    let mixed = job("rc,ud,tcp")
        .ranks(3)
        .in_each_rank("[ $RANK != 2 ] || export OMPI_MCA_pml_ferrule_links=tcp");
    let mixed = ring(mixed).args(&["--scale", "0.01"]).links(&["pml", "tcp"]).check(|outcome| {
        ensure!(outcome.total("rc", "received") > 0, "the ranks with an adapter did not use it");
        Ok(())
    });
    Guest::new()
        .job("pml::rc::suite", alone("rc"))
        .job("pml::ud::suite", alone("ud"))
        .job("pml::rc::comes_first", without(only(job("rc,ud,tcp"), "rc"), "ud"))
        .job("pml::ud::comes_before_tcp", only(job("ud,tcp"), "ud"))
        .job("pml::rc::where_both_have_it", mixed)
        .trials()
}

pub fn trials() -> Vec<Trial> {
    let mut jobs = everywhere(&job(), |_| Vec::new());
    let programs = [
        ("netpipe", netpipe(job(), 4 << 20)),
        ("hpcc", crate::coll::took(hpcc(job().limit(300), 256), 100)),
        ("lammps", lammps(job())),
        ("tcp::netpipe", netpipe(job().two_hosts(""), 1 << 20)),
        ("tcp::lammps", lammps(job().two_hosts(""))),
    ];
    jobs.extend(settings().into_iter().chain(programs).map(|(name, job)| (name.into(), job)));
    jobs.extend(since_mpi_4());
    let mut trials: Vec<_> =
        jobs.into_iter().map(|(name, job)| job.trial(format!("pml::{name}"))).collect();
    trials.push(trial("pml::mpi4py", || mpi4py(job())));
    trials.extend(over_verbs());
    trials
}
