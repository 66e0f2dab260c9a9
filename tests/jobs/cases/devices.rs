//! Buffers on a pretend device, which is an accelerator component of Open MPI 5.0.

use super::{everywhere, passing};
use crate::harness::*;

fn on_device(job: Job, calls: &str) -> Job {
    with_device(passing(job, "device_buffers", &[calls]))
}

fn library(job: Job, source: &str, name: &str) -> Job {
    let source = in_checkout("tests/programs").join(source);
    job.setup(&format!("mpicc -std=gnu17 -O1 -shared -fPIC -o {name} '{}'", source.display()))
}

pub fn with_device(job: Job) -> Job {
    library(job.ompi(V5), "pretend_accelerator.c", "mca_accelerator_pretend.so")
        .env("OMPI_MCA_accelerator", "pretend")
        .in_each_rank("OMPI_MCA_mca_base_component_path=$PWD:$OMPI_MCA_mca_base_component_path")
}

/// The bytes that the device copied, and how many of them met pinned memory.
fn copied(outcome: &Outcome) -> [u64; 2] {
    let lines = outcome.stdout.lines().filter_map(|line| line.strip_prefix("the device copied "));
    let numbers: Vec<u64> = lines.flat_map(|it| it.split(' ')).flat_map(str::parse).collect();
    [0, 1].map(|which| numbers.iter().skip(which).step_by(2).sum())
}

/// The conformance suite, with most of its buffers on the device.
pub fn suite_on_device(job: Job, args: &[&str]) -> Job {
    let job = library(with_device(suite(job, args)), "pretend_buffers.c", "buffers.so");
    job.in_each_rank("export LD_PRELOAD=$PWD/buffers.so").check(|outcome| {
        ensure!(copied(outcome)[0] > 1 << 20, "little was on the device");
        Ok(())
    })
}

fn long_messages_meet_pinned_memory(job: Job) -> Job {
    on_device(job, "long").check(|outcome| {
        let [all, pinned] = copied(outcome);
        ensure!(all > 0 && pinned == all, "{pinned} of {all} bytes met pinned memory");
        Ok(())
    })
}

fn host_buffers_are_not_staged() -> Job {
    let job = suite(Job::new(Pml), &["--scale", "0.3", "sizes", "naive.world"]);
    with_device(job).check(|outcome| {
        ensure!(copied(outcome)[0] == 0, "the device copied host memory");
        ensure!(outcome.total("shm", "single_copies") > 0, "no message went in a single copy");
        ensure!(outcome.total("coll", "transfers") > 0, "coll/ferrule took no collective");
        Ok(())
    })
}

fn over_verbs() -> Vec<Trial> {
    let btl = |transport| Job::new(transport).mca("pml", "ob1");
    let pml = |link| Job::new(Pml).mca("pml_ferrule_links", link).links(&[link]);
    let jobs =
        [("mvapi", btl(Mvapi)), ("ofud", btl(Ofud)), ("pml_rc", pml("rc")), ("pml_ud", pml("ud"))];
    let add = |guest: Guest, (name, job): (_, Job)| {
        let job = on_device(job.without_psm2().limit(400), "messages");
        guest.job(format!("soak::cases::{name}::ompi5_device_messages"), job)
    };
    jobs.into_iter().fold(Guest::new(), add).trials()
}

pub fn trials() -> Vec<Trial> {
    let each = |calls| everywhere(&format!("ompi5_device_{calls}"), |job| on_device(job, calls));
    // The MTL has no windows of its own: they are mx's.
    let mut windows = each("windows");
    windows.retain(|trial| !trial.name().contains("::mtl_"));
    let mut trials: Vec<_> =
        [each("messages"), each("collectives"), windows].into_iter().flatten().collect();

    let pml = || Job::new(Pml);
    // Open MPI's own windows and convertor fail on the other topics.
    let messages = ["--scale", "0.1", "--skip", "windows", "--skip", "typemap"];
    // Open MPI's btl/self touches device memory in a long message.
    let mx = Job::new(Mx).mcas(&[("pml", "ob1"), ("btl", "mx"), ("btl_mx_self", "1")]);
    let jobs = [
        ("pml_shm", "suite", suite_on_device(pml(), &["--scale", "0.1", "--threads"])),
        ("pml_tcp", "suite", suite_on_device(pml().two_hosts(""), &["--scale", "0.02"])),
        ("mtl_shm", "suite", suite_on_device(Job::new(Portals4).mca("pml", "cm"), &messages)),
        ("mx_shm", "suite", suite_on_device(mx, &messages)),
        ("pml_shm", "pinned", long_messages_meet_pinned_memory(pml())),
        ("pml_tcp", "pinned", long_messages_meet_pinned_memory(pml().two_hosts(""))),
        ("pml_shm", "host_buffers", host_buffers_are_not_staged()),
        (
            "pml_shm",
            "window_refused",
            on_device(pml(), "refusal").says("cannot be in device memory"),
        ),
    ];
    let trial =
        |(at, case, job): (_, _, Job)| job.trial(format!("cases::{at}::ompi5_device_{case}"));
    trials.extend(jobs.map(trial));
    trials.extend(over_verbs());
    trials
}
