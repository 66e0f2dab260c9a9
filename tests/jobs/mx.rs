//! btl/mx within one host.

use std::path::PathBuf;
use std::process::Command;

use crate::harness::*;

/// Queues, slots and fragments so small that every path of back-pressure runs.
pub const TINY: &[(&str, &str)] = &[
    ("btl_mx_max_posted_recv", "2"),
    ("btl_mx_ring_size", "4k"),
    ("btl_mx_inbox_size", "8k"),
    ("btl_mx_eager_limit", "256"),
    ("btl_mx_rndv_eager_limit", "256"),
    ("btl_mx_max_send_size", "1k"),
    ("btl_mx_free_list_num", "1"),
    ("btl_mx_free_list_inc", "1"),
    ("btl_mx_free_list_max", "2"),
];

fn mx(ompi: OpenMpi) -> Job {
    Job::new(Mx).ompi(ompi)
}

fn short(job: Job) -> Job {
    job.program("everyone").args(&["1", "20000"]).prints("passed")
}

fn suite_matrix(ompi: OpenMpi, trials: &mut Vec<Trial>) {
    for ranks in [1, 2, 3, 4, 16] {
        for (tiny, threads) in [(false, false), (false, true), (true, false), (true, true)] {
            let mut job = suite(mx(ompi).ranks(ranks), &["--seed", &ranks.to_string()]).limit(300);
            let is_slow = ranks == 4 || ranks == 16 && tiny != threads;
            let soak = if is_slow { "soak::" } else { "" };
            let mut name = format!("{soak}mx::{ompi}::suite::ranks_{ranks}");
            if tiny {
                // A burst cannot fit into two slots.
                job = job.mcas(TINY).args(&["--scale", "0.25", "--skip", "burst"]);
                name += "_tiny";
            }
            if ranks == 1 && ompi == V5 {
                // These messages go through btl/self and Open MPI's own convertor.
                job = job.args(&["--skip", "typemap"]);
            }
            if threads {
                job = job.args(&["--threads"]);
                name += "_threads";
            }
            trials.push(job.trial(name));
        }
    }
}

fn no_single_copies(outcome: &Outcome) -> Result {
    let copies = outcome.total("shm", "single_copies");
    ensure!(copies == 0, "{copies} copies went straight between processes");
    Ok(())
}

fn cma_refused(ompi: OpenMpi, error: &str, only_rank: Option<u32>) -> Result {
    let filter = format!("exec '{}' {error} \"$@\"", ompi.compile("without_cma")?.display());
    let job = suite(mx(ompi).ranks(3), &["--scale", "0.5", "sizes", "windows", "random"]);
    let job = match only_rank {
        Some(rank) => job.in_each_rank(&format!("[ $RANK != {rank} ] || {filter}")),
        None => job.in_each_rank(&filter).check(no_single_copies),
    };
    job.run().map(drop)
}

/// Looks at the segments of a running job, kills it, and looks at `/dev/shm`.
fn private_segments(ompi: OpenMpi) -> Job {
    let driver = r#"
        umask 0
        "$@" 2>launcher.log & launcher=$!
        until [ -e running ]; do kill -0 $launcher; sleep 0.05; done
        for pid in $(cat pid.*); do
            for range in $(awk '$6 ~ "^/dev/shm/" { print $1 }' /proc/$pid/maps); do
                stat -L -c 'mode %a' /proc/$pid/map_files/$range
            done
        done
        disown
        kill -KILL $launcher $(cat pid.*) 2>/dev/null || true
        find /dev/shm -mindepth 1 -printf 'left %p\n'"#;
    let job = mx(ompi).ranks(3).program("until_stopped").private_shm("size=256m");
    job.driver(driver).links(&[]).prints("mode 600").check(|outcome| {
        let other = outcome.stdout.lines().find(|line| *line != "mode 600");
        ensure!(other.is_none(), "a segment is open to others, or outlived the job: {other:?}");
        Ok(())
    })
}

/// The output of a job that does not name mx, which lists the BTLs that it started.
fn started_btls(job: Job) -> Result<Vec<String>> {
    let job = short(job).without_mca("btl").mca("btl_base_verbose", 10).noisy().run()?;
    let started = job.stderr.lines().filter(|line| line.contains("returned success"));
    let mut started: Vec<_> = started.filter_map(|line| line.split_once("select: ")).collect();
    started.sort_by_key(|(_, what)| *what);
    ensure!(job.summaries.is_empty(), "Ferrule opened a link");
    Ok(started.into_iter().map(|(_, what)| what.to_owned()).collect())
}

fn unnamed_changes_nothing(ompi: OpenMpi) -> Result {
    // Two hosts, so that btl/tcp starts on a network of the test's own.
    let stock = Job::new(Stock).ompi(ompi).two_hosts("").ranks(4);
    let installed = stock.clone().components(ompi.components()?).mca("btl_mx_summary", 1);
    short(installed.clone()).without_mca("btl").mca("btl_mx_ring_size", "nonsense").run()?;
    let (before, after) = (started_btls(stock)?, started_btls(installed)?);
    ensure!(!before.is_empty(), "Open MPI did not list its BTLs");
    ensure!(before == after, "the BTLs were {before:?} and are now {after:?}");
    Ok(())
}

/// mx for 5.0, linked with the host's C library: the one made in the root would not even load here.
fn built_for_v5_on_the_host() -> Result<PathBuf> {
    let out = in_checkout("target/jobs/misfit");
    std::fs::create_dir_all(&out)?;
    std::fs::copy(V5.components()?.join("libferrule.so"), out.join("libferrule.so"))?;
    let script = r#"
        includes=$(tests/lab/debian13 make -s includes | sed "s|[^ ]\+|$(tests/lab/debian13 --root)&|g")
        make -s shims MPICC=cc OMPI_INCLUDES="$includes" OUT="$0""#;
    let mut bash = Command::new("bash");
    output_of(
        bash.current_dir(in_checkout("")).env_remove("MAKEFLAGS").args(["-ec", script]).arg(&out),
    )?;
    Ok(out)
}

fn other_series(ompi: OpenMpi) -> Result {
    let other = if ompi == V4 { V5 } else { V4 };
    let (built, running) = (other.version()?, ompi.version()?);
    let message = format!("built for Open MPI {built}, but this is Open MPI {running}");
    let misfit = if ompi == V4 { built_for_v5_on_the_host()? } else { V4.components()? };
    short(Job::new(Stock).ompi(ompi)).without_mca("btl").two_hosts("").components(&misfit).run()?;
    let named = mx(ompi).components(misfit).program("everyone").args(&["1"]);
    named.fails_with(&message).run().map(drop)
}

fn cases(ompi: OpenMpi, trials: &mut Vec<Trial>) {
    let name = |case: &str| format!("mx::{ompi}::{case}");
    let copying = suite(mx(ompi).ranks(3), &[]).mca("btl_mx_single_copy", 0);
    let own = |ranks| suite(mx(ompi).ranks(ranks), &["--skip", "burst"]).mca("btl_mx_self", 1);
    let counters = ["btl_mx_shm_sent", "btl_mx_shm_received", "btl_mx_shm_bytes_sent"];
    let bad_value =
        mx(ompi).program("everyone").args(&["1"]).mca("btl_mx_eager_limit", "12 parsecs");
    let long_copy = |way| suite(mx(ompi).ranks(3), &[]).mca("btl_mx_long_copy", way);
    let stores = |way| long_copy("ring").mca("btl_mx_stores", way);
    trials.extend([
        stores("cached").trial(name("long_copy_ring")),
        stores("streamed").trial(name("long_copy_ring_streamed")),
        long_copy("direct").trial(name("long_copy_direct")),
        copying.check(no_single_copies).trial(name("single_copy_off")),
        own(1).mca("btl", "mx").links(&["shm"]).trial(name("self_alone")),
        own(3).trial(name("self_beside_btl_self")),
        trial(name("cma_refused"), move || cma_refused(ompi, "EPERM", None)),
        trial(name("cma_refused_on_one_rank"), move || cma_refused(ompi, "ENOSYS", Some(1))),
        private_segments(ompi).trial(name("segments_are_private_and_die_with_the_job")),
        mx(ompi).program("counters").args(&counters).prints("passed").trial(name("mpi_t_counters")),
        bad_value
            .fails_with("btl_mx_eager_limit is \"12 parsecs\"")
            .says("set it to")
            .trial(name("bad_value")),
        short(mx(ompi))
            .mca("btl_mx_register_unexp", 1)
            .says("btl_mx_register_unexp has no effect")
            .trial(name("old_parameter")),
        trial(name("unnamed_changes_nothing"), move || unnamed_changes_nothing(ompi)),
        trial(name("other_series_is_refused"), move || other_series(ompi)),
    ]);
}

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        netpipe(mx(V4), 8 << 20).trial("mx::netpipe"),
        hpcc(mx(V4), 512).trial("mx::hpcc"),
        lammps(mx(V4).ranks(4)).trial("mx::lammps"),
    ];
    for ompi in OpenMpi::BOTH {
        suite_matrix(ompi, &mut trials);
        cases(ompi, &mut trials);
    }
    trials
}
