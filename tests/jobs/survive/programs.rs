//! Programs that do unusual things: huge messages, spawning, forking, signals, dying.

use super::{Route, everywhere, on_one_host, passing};
use crate::harness::*;

/// Debian's, which has Debian's mpi4py.
const PYTHON: &str = "/usr/bin/python3";

const MULTIPROCESSING: &str = r#"
import multiprocessing
from mpi4py import MPI
world = MPI.COMM_WORLD
peer = world.size - 1 - world.rank
out, got = bytes([world.rank + 1]) * (1 << 22), bytearray(1 << 22)
requests = [world.Irecv(got, peer), world.Isend(out, peer)]
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(abs, [-1, -2]) == [1, 2]
MPI.Request.Waitall(requests)
assert got == bytes([peer + 1]) * (1 << 22)
print("passed")
"#;

fn python(job: &Job) -> Job {
    let job = job.clone().file("script.py", MULTIPROCESSING);
    job.installed(PYTHON).args(&["script.py"]).prints("passed")
}

/// `python script.py`, with the transport chosen by variables and no `mpirun`.
fn singleton(job: &Job, settings: &str) -> Job {
    let driver = format!("while [ \"$1\" != env ]; do shift; done\n{settings} exec \"$@\"");
    python(job).ranks(1).driver(&driver)
}

/// Ferrule may add no descriptor to those that Open MPI itself lets a child inherit.
fn forks(job: &Job) -> Job {
    let stock = passing(&Job::new(Stock), "forks", &[]);
    passing(job, "forks", &[]).check(move |outcome| {
        let (ours, theirs) = (inherited(outcome)?, inherited(&stock.run()?)?);
        ensure!(
            ours <= theirs,
            "a child inherits {ours} descriptors, and {theirs} without Ferrule"
        );
        Ok(())
    })
}

fn inherited(outcome: &Outcome) -> Result<u32> {
    let count = outcome.stdout.lines().find_map(|line| line.strip_prefix("inherited "));
    Ok(count.unwrap_or_default().parse()?)
}

/// `mpirun` is told to let the job go on, so that it is Ferrule that ends it and names the rank.
fn casualty(job: &Job) -> Job {
    let job = job.clone().ranks(3).program("casualty");
    let linger = r#"[ $RANK != 2 ] || { "$@" & wait $! 2>/dev/null || true; exec sleep 600; }"#;
    job.in_each_rank(linger).fails_with("rank 2")
}

fn tolerant(job: &Job) -> Job {
    let job = job.clone().ompi(V5).ranks(3).program("casualty").args(&["survive"]);
    // The status of a job that lost a rank is the launcher's affair.
    let job = job.mpirun_args(&["--with-ft", "ulfm"]).driver(r#""$@" 2>&1 || true"#);
    // There is no summary without MPI_Finalize, but no other transport is named either.
    job.links(&[]).prints("rank 0 survived").prints("rank 1 survived")
}

/// When 4.1's launcher reaps a rank before PMIx has seen its socket close, libevent goes on taking
/// that descriptor for watched. With epoll, the next rank to get the number is never heard.
fn spawn(job: &Job, ompi: OpenMpi, times: u32) -> Job {
    let without_epoll = if ompi == V4 { "export EVENT_NOEPOLL=1" } else { "" };
    let job = passing(job, "spawn", &[&times.to_string()]).setup(without_epoll);
    job.ompi(ompi).limit(60 + 10 * times)
}

/// The launcher's fence at times loses a rank in a later start, with no Ferrule loaded too. A hang
/// gets another try only with proof of that: all three ranks entered a fence, and PMIx's own
/// thread never released one of them. A rank that Ferrule holds up would not have entered.
fn started_again(job: &Job) -> Job {
    let driver = r#"
        fence_lost_a_rank() {
            for mark in entered.*; do
                all=("${mark%.*}".*)
                [ -e "released.${mark#*.}" ] || [ ${#all[@]} != 3 ] || return 0
            done
            return 1
        }
        for try in 1 2 3 4 5 6; do
            rm -f stuck met.* entered.* released.*
            "$@" >try.out 2>try.err && status=0 || status=$?
            [ -e stuck ] && fence_lost_a_rank || break
        done
        cat try.out; cat try.err >&2
        exit $status"#;
    passing(job, "session", &["3"]).ompi(V5).ranks(3).driver(driver).limit(300)
}

fn steady(job: &Job, what: &str, rounds: u32) -> Job {
    passing(job, "steady", &[what, &rounds.to_string()]).limit(900)
}

/// Nothing tells the ranks to yield but `mpirun` itself. `make bench` has the times.
fn crowded(job: &Job, cases: &[&str]) -> Job {
    let job = suite(job.clone(), cases).ranks(10).limit(300);
    job.without_mca("mpi_yield_when_idle")
}

/// Cases that need nothing but the suite and `tests/programs`.
fn for_any_link(job: &Job, scale: &str) -> Vec<(&'static str, Job)> {
    let interrupted = ["--interrupt", "--scale", scale, "--skip", "windows.dynamic"];
    let threads = ["--threads", "--scale", scale, "threads"];
    vec![
        ("no_traffic", passing(job, "everyone", &[]).ranks(4).links(&[])),
        ("sessions", passing(job, "session", &["1"]).ompi(V5).ranks(3)),
        ("mpi_started_again", started_again(job)),
        ("later_session_with_threads", passing(job, "late_session", &[]).ompi(V5)),
        ("fork_and_system", forks(job)),
        ("threads_before_any_connection", suite(job.clone(), &threads).ranks(3)),
        ("timer_signals", suite(job.clone(), &interrupted)),
        ("dead_rank_is_named", casualty(job)),
    ]
}

fn quick(job: &Job) -> Vec<(&'static str, Job)> {
    let mut cases = for_any_link(job, "0.05");
    cases.extend([
        ("python_multiprocessing", python(job)),
        ("five_ranks_a_core", crowded(job, &["--scale", "0.05", "collectives"])),
        ("flood_levels_off", steady(job, "flood", 400)),
        ("persistent_requests_level_off", steady(job, "persistent", 2000)),
        ("communicators_level_off", steady(job, "communicators", 2000)),
    ]);
    cases
}

fn long(job: &Job) -> Vec<(&'static str, Job)> {
    let near = |limit: u64| [limit - 8, limit + 8].map(|bytes| bytes.to_string());
    let huge = |layout, limit| {
        let [under, over] = near(limit);
        passing(job, "huge", &[layout, &under, &over]).limit(900)
    };
    vec![
        ("2_gib", huge("contiguous", 2 << 30)),
        ("4_gib", huge("contiguous", 4 << 30)),
        ("2_gib_strided", huge("strided", 2 << 30)),
        ("4_gib_strided", huge("strided", 4 << 30)),
        ("flood_levels_off", steady(job, "flood", 10_000)),
        ("persistent_requests_level_off", steady(job, "persistent", 100_000)),
        ("communicators_level_off", steady(job, "communicators", 100_000)),
    ]
}

/// What runs over verbs. The guest is too slow for gigabytes, so small limits split messages as
/// the adapter's would.
pub(super) fn in_guest(route: &Route) -> Vec<(&'static str, Job)> {
    let (name, job) = (route.name, &route.job);
    let split = |layout| {
        let limits = [
            ("btl_mvapi_max_transfer_size", "64k"),
            (&format!("btl_{name}_get_limit"), "256k"),
            (&format!("btl_{name}_put_limit"), "256k"),
        ];
        let lengths = ["65528", "65544", "262136", "262152", "524280", "524296", "3000000"];
        passing(job, "huge", &[layout]).args(&lengths).mcas(&limits)
    };
    let settings =
        format!("OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,{name} OMPI_MCA_btl_{name}_summary=1");
    let mut cases = for_any_link(job, "0.01");
    cases.extend([
        ("split_messages", split("contiguous")),
        ("split_strided_messages", split("strided")),
        ("fault_tolerance", tolerant(job)),
        // A guest charges its processes for the time that its host takes away.
        (
            "idle_sleep",
            passing(job, "idle", &["30"]).mca(&format!("btl_{name}_idle_sleep"), 50_000),
        ),
        ("spawn_ompi4", spawn(job, V4, 3).limit(600)),
        ("spawn_ompi5", spawn(job, V5, 4).limit(600)),
        ("python_multiprocessing", python(job)),
        ("ten_ranks", crowded(job, &["--scale", "0.01", "collectives"]).limit(900)),
        ("no_mpirun", singleton(job, &settings)),
        ("flood_levels_off", steady(job, "flood", 60)),
        ("persistent_requests_level_off", steady(job, "persistent", 600)),
        ("communicators_level_off", steady(job, "communicators", 1000)),
    ]);
    cases
}

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for Route { name, job } in everywhere() {
        let mut cases = quick(&job);
        let idle = passing(&job, "idle", &[]);
        cases.extend(if name.starts_with("mx") {
            [
                ("idle_sleep", idle.mca("btl_mx_idle_sleep", 2000)),
                ("fault_tolerance", tolerant(&job)),
            ]
        } else {
            [
                ("idle_sleep", idle.mca("mtl_portals4_idle_sleep", 2000)),
                ("1_tib_is_refused", job.clone().program("terabyte").fails_with("below 1 TiB")),
            ]
        });
        for (case, job) in cases {
            trials.push(job.trial(format!("survive::{name}::{case}")));
        }
        for (case, job) in long(&job) {
            trials.push(job.trial(format!("soak::survive::{name}::{case}")));
        }
    }
    for (ompi, times) in [(V4, 2), (V5, 3)] {
        trials.push(
            spawn(&Job::new(Pml), ompi, times).trial(format!("survive::pml_shm::spawn_{ompi}")),
        );
    }
    let settings = [
        "OMPI_MCA_btl=self,mx OMPI_MCA_btl_mx_summary=1",
        "OMPI_MCA_mtl=portals4 OMPI_MCA_mtl_portals4_summary=1",
    ];
    for (Route { name, job }, settings) in on_one_host().into_iter().zip(settings) {
        // Spawning is tried on one host only: across two it fails in the launcher, on any transport.
        trials.extend([
            singleton(&job, settings).trial(format!("survive::{name}::no_mpirun")),
            crowded(&job, &["--scale", "0.05"]).trial(format!("survive::{name}::crowded_suite")),
            spawn(&job, V4, 2).trial(format!("survive::{name}::spawn_ompi4")),
            spawn(&job, V5, 3).trial(format!("survive::{name}::spawn_ompi5")),
            spawn(&job, V4, 10).trial(format!("soak::survive::{name}::spawn_ompi4_10_times")),
            spawn(&job, V5, 50).trial(format!("soak::survive::{name}::spawn_ompi5_50_times")),
        ]);
    }
    trials
}
