//! osc/ferrule, which comes with `--mca pml ferrule`.

use crate::cable::{across_cable, with_faults};
use crate::harness::*;

/// Every rank must have made a window of Ferrule's, and some must have worked on one.
fn on_windows(job: Job) -> Job {
    job.check(|outcome| {
        let made = |it: &&Summary| it.link == "window" && it.counters["windows"] > 0;
        let ranks = outcome.summaries.iter().filter(|it| it.link == "pml").count();
        ensure!(outcome.summaries.iter().filter(made).count() == ranks, "a rank made no window");
        ensure!(outcome.total("window", "operations") > 0, "the windows counted no operation");
        Ok(())
    })
}

fn counting(job: Job, link: &'static str, counter: &'static str, wanted: fn(u64) -> bool) -> Job {
    job.check(move |outcome| {
        let total = outcome.total(link, counter);
        ensure!(wanted(total), "{link} counted {total} for {counter}");
        Ok(())
    })
}

fn passing(job: &Job, program: &str, args: &[&str]) -> Job {
    on_windows(crate::cases::passing(job.clone(), program, args))
}

fn conformance(job: &Job, cases: &str) -> Job {
    on_windows(suite(job.clone(), &["--scale", "0.1", cases]))
}

fn rules(job: &Job) -> Job {
    passing(job, "window_rules", &[]).says("a rank has no memory for a window")
}

fn mix(job: &Job, seed: &str) -> Job {
    counting(passing(job, "window_mix", &[seed, "8"]), "window", "sent", |sent| sent > 0)
}

fn everywhere() -> Vec<(String, Job)> {
    let mut jobs = Vec::new();
    for ompi in OpenMpi::BOTH {
        let job = Job::new(Pml).ompi(ompi);
        for (place, job) in [("shm", job.clone().ranks(3)), ("tcp", job.two_hosts("").ranks(4))] {
            let cases = [
                ("suite", conformance(&job, "windows")),
                ("rules", rules(&job)),
                ("mix", mix(&job, "1")),
                ("threads", mix(&job, "2").args(&["threads"])),
            ];
            jobs.extend(cases.map(|(name, job)| (format!("{ompi}::{place}::{name}"), job)));
        }
    }
    jobs
}

fn circumstances() -> Vec<(&'static str, Job)> {
    let job = Job::new(Pml);
    let (two_hosts, none) = (job.clone().two_hosts(""), |count| count == 0);
    let by_rdma = |job| counting(suite(job, &["windows.create"]), "window", "windows", none);
    let mtl = Job::new(Portals4);
    // Posts and completes are the only messages.
    let in_place = conformance(&job, "windows.allocate");
    let cramped = on_windows(suite(job.clone().private_shm("size=1m"), &["windows.allocate"]));
    vec![
        ("one_rank", rules(&job.clone().ranks(1))),
        ("allocated_in_place", counting(in_place, "window", "bytes_sent", |bytes| bytes < 1000)),
        ("full_dev_shm", counting(cramped, "window", "transfers", |count| count > 0)),
        ("no_single_copy", mix(&job.clone().mca("pml_ferrule_single_copy", 0), "3")),
        ("tcp_alone", mix(&job.clone().mca("pml_ferrule_links", "tcp").links(&["tcp"]), "4")),
        ("target_outside_mpi", passing(&job, "window_loads", &["absent"])),
        (
            "accumulates_are_batched",
            counting(passing(&two_hosts, "window_loads", &["many"]), "window", "sent", |it| {
                it < 100
            }),
        ),
        ("strided_put_takes_no_memory", passing(&two_hosts, "window_loads", &["strided"])),
        ("attach_while_accessed", passing(&two_hosts, "window_loads", &["attach"])),
        ("excluded", by_rdma(job.clone().mca("osc", "rdma,sm"))),
        ("by_priority", by_rdma(job.mca("osc_ferrule_priority", 0))),
        ("not_with_the_mtl", by_rdma(mtl)),
        (
            "named_without_the_pml",
            suite(Job::new(Mx).mca("osc", "ferrule,rdma"), &["windows.create"])
                .says("osc/ferrule is named, but needs pml/ferrule"),
        ),
    ]
}

/// The guest is one host, so shared memory is left out.
fn over_verbs() -> Vec<Trial> {
    let job = |link| Job::new(Pml).mca("pml_ferrule_links", link).links(&[link]).limit(400);
    let cases = |link| on_windows(suite(job(link), &["--scale", "0.01", "windows"]));
    let on_ompi5 = |job: Job| job.ompi(V5).without_psm2();
    // A first contact over RDMA needs both ranks in MPI.
    let away = |link| passing(&job(link), "away", &["connected"]);
    let lossy = with_faults(across_cable(away("ud"), "ofud"), "loss 20%");
    let lossy = Guest::new().options(&["-n", "pair"]).job(
        "soak::windows::verbs::ud_away_with_loss",
        counting(lossy, "ud", "retransmissions", |count| count > 0),
    );
    let mut trials = Guest::new()
        .job("windows::rc::suite", counting(cases("rc"), "rc", "transfers", |count| count > 0))
        .job("windows::ud::suite", cases("ud"))
        .job("soak::windows::verbs::rc_on_ompi5", on_ompi5(cases("rc")))
        .job("soak::windows::verbs::ud_on_ompi5", on_ompi5(cases("ud")))
        .job("soak::windows::verbs::rc_away", away("rc"))
        .job("soak::windows::verbs::ud_away", away("ud"))
        .trials();
    trials.extend(lossy.trials());
    trials
}

pub fn trials() -> Vec<Trial> {
    let named = circumstances().into_iter().map(|(name, job)| (name.into(), job));
    let jobs = everywhere().into_iter().chain(named);
    let mut trials: Vec<_> =
        jobs.map(|(name, job)| job.trial(format!("windows::{name}"))).collect();
    let long = passing(&Job::new(Pml).two_hosts("").ranks(6), "window_mix", &["5", "200"]);
    trials.push(long.limit(1800).trial("soak::windows::mix"));
    trials.extend(over_verbs());
    trials
}
