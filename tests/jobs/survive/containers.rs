//! Namespaces, resource limits, SIGKILL and Slurm.

use super::{Route, on_one_host, passing};
use crate::harness::*;

fn everyone(job: &Job, ranks: usize) -> Job {
    passing(job, "everyone", &["1", "3000", "1", "40000"]).ranks(ranks)
}

fn namespaces(job: &Job) -> Vec<(&'static str, Job)> {
    let cases = ["--scale", "0.5", "sizes", "windows.create", "random"];
    let each_in = |wrapper: &[&str]| {
        suite(job.clone().ranks(3), &cases).private_shm("size=256m").wrapper(wrapper)
    };
    let own_shm = everyone(job, 3).private_shm("size=256m").wrapper(&["unshare", "--mount"]);
    vec![
        // Without ASLR, a read from the wrong process with the same id would find valid memory.
        // Open MPI's own segments for windows do not survive equal ids.
        (
            "pid_namespaces",
            each_in(&["unshare", "-pf", "--mount-proc", "setarch", "-R"])
                .args(&["--skip", "windows"]),
        ),
        ("user_namespaces", each_in(&["unshare", "-Ur"])),
        ("ipc_namespaces", each_in(&["unshare", "--ipc"])),
        (
            "no_common_dev_shm",
            own_shm.clone().in_each_rank("mount -t tmpfs tmpfs /dev/shm").links(&["tcp"]),
        ),
        (
            "one_rank_with_its_own_dev_shm",
            own_shm
                .in_each_rank("[ $RANK != 1 ] || mount -t tmpfs tmpfs /dev/shm")
                .links(&["shm", "tcp"]),
        ),
    ]
}

fn limits(job: &Job) -> Vec<(&'static str, Job)> {
    let fill = "fallocate -l 4M /dev/shm/ballast";
    let crowd = passing(job, "everyone", &["1", "2000"]).ranks(64).limit(300);
    vec![
        ("dev_shm_of_4_mib", everyone(job, 8).private_shm("size=4m")),
        ("dev_shm_read_only", everyone(job, 3).private_shm("ro").links(&["tcp"])),
        ("dev_shm_full", everyone(job, 3).private_shm("size=4m").setup(fill).links(&["tcp"])),
        (
            "64_ranks_with_64_mib_and_48_descriptors",
            crowd.private_shm("size=64m").wrapper(&["prlimit", "--nofile=48"]),
        ),
        ("address_space_limit", everyone(job, 8).wrapper(&["prlimit", "--as=402653184"])),
    ]
}

/// Kills launcher and ranks once they show `sign` of Ferrule's start, with one rank held back, and
/// then after each of `delays`. The next job has to run, and to free the memory that they held.
fn killed_at_start(job: &Job, sign: &str, delays: &str) -> Job {
    let driver = r#"
        kill_job() {
            disown
            kill -KILL $! $(cat started.* 2>/dev/null) 2>/dev/null || true
            rm -f started.*
        }
        touch hold
        "$@" >/dev/null 2>&1 &
        until [ "$(SIGN)" ]; do kill -0 $!; sleep 0.01; done
        kill_job
        rm hold
        for delay in DELAYS; do
            "$@" >/dev/null 2>&1 &
            sleep $delay
            kill_job
        done
        "$@"
        find /dev/shm -mindepth 1 -size +0 -printf 'left behind: %p\n' >&2"#;
    let rank = "echo $$ >started.$RANK; while [ $RANK = 2 ] && [ -e hold ]; do sleep 0.1; done";
    let driver = driver.replace("SIGN", sign).replace("DELAYS", delays);
    everyone(job, 3).private_shm("size=64m").in_each_rank(rank).driver(&driver)
}

/// Kills launcher and ranks amid their traffic, which may leave nothing in `/dev/shm`. In the
/// guest, the next job gets the same queue pair numbers and ports.
fn after_a_killed_job(job: &Job) -> Job {
    let driver = r#"
        "$@" >/dev/null 2>&1 &
        until [ -e running ]; do kill -0 $!; sleep 0.1; done
        disown
        kill -KILL $! $(cat pid.*) 2>/dev/null || true
        find /dev/shm -mindepth 1 -printf 'left behind: %p\n' >&2
        touch stop
        "$@""#;
    passing(job, "until_stopped", &[]).private_shm("size=256m").driver(driver)
}

/// More peers over TCP than descriptors for them.
fn out_of_descriptors(job: &Job) -> Job {
    let job = job.clone().program("everyone").args(&["1"]).ranks(24).private_shm("ro");
    job.wrapper(&["prlimit", "--nofile=36"]).fails_with("ulimit -n")
}

/// A seccomp filter refuses reads of other processes. `mx.rs` has the same for the BTL.
fn cma_refused() -> Result {
    let filter = V4.compile("without_cma")?.display().to_string();
    let job = suite(Job::new(Portals4).ranks(3), &["--scale", "0.5", "sizes", "random"]);
    job.wrapper(&[&filter, "EPERM"]).run().map(drop)
}

/// Ferrule is chosen by variables alone. Two jobs run at once, one is cancelled, and the other,
/// which is a batch script, goes on to its end.
fn under_slurm(transport: Transport, settings: &str) -> Result {
    require_program("slurmd")?;
    let script = format!(
        r#"
        export OMPI_MCA_mca_base_component_path='{components}:SYSTEM_DEFAULT' {settings}
        export OMPI_MCA_mpi_yield_when_idle=1
        mkdir kept cancelled
        sbatch -Q --wait -n 2 -D kept -o ../batch.out -e ../batch.err \
            --wrap "srun --mpi=pmix '{program}'" & kept=$!
        srun --mpi=pmix -n 2 -J cancelled -D cancelled '{program}' 2>cancelled/log & cancelled=$!
        until [ -e kept/running -a -e cancelled/running ]; do kill -0 $kept $cancelled; sleep 0.1; done
        scancel -n cancelled
        if wait $cancelled; then echo 'the cancelled job succeeded' >&2; fi
        touch kept/stop
        wait $kept || echo 'the batch job failed' >&2
        cat batch.out; cat batch.err >&2
        find /dev/shm -mindepth 1 -printf 'left behind: %p\n' >&2"#,
        components = V4.components()?.display(),
        program = V4.compile("until_stopped")?.display(),
    );
    let driver = format!("'{}' bash -e jobs.sh", in_checkout("tests/lab/slurm").display());
    let job = passing(&Job::new(transport), "until_stopped", &[]).private_shm("size=256m");
    job.file("jobs.sh", script).driver(&driver).run().map(drop)
}

/// What runs over verbs, where `/dev/shm` plays no part.
pub(super) fn in_guest(route: &Route) -> Vec<(&'static str, Job)> {
    let each_in = |wrapper: &[&str]| everyone(&route.job, 3).wrapper(wrapper);
    let crowd = passing(&route.job, "everyone", &["1", "2000"]).ranks(8);
    let pinned = "grep -s '^VmPin:.*[1-9]' /proc/$(cat started.0 2>/dev/null)/status";
    vec![
        ("pid_namespaces", each_in(&["unshare", "-pf", "--mount-proc", "setarch", "-R"])),
        ("user_namespaces", each_in(&["unshare", "-Ur"])),
        ("ipc_namespaces", each_in(&["unshare", "--ipc"])),
        ("dev_shm_read_only", everyone(&route.job, 3).private_shm("ro")),
        ("48_descriptors", crowd.wrapper(&["prlimit", "--nofile=48"])),
        ("address_space_limit", each_in(&["prlimit", "--as=402653184"])),
        ("killed_at_start", killed_at_start(&route.job, pinned, "1 2 3 4 5 6")),
        ("after_a_killed_job", after_a_killed_job(&route.job)),
    ]
}

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for Route { name, job } in on_one_host() {
        for ompi in OpenMpi::BOTH {
            let job = job.clone().ompi(ompi);
            let mut cases = [namespaces(&job), limits(&job)].concat();
            let delays = "0.05 0.1 0.15 0.2 0.3";
            cases.push(("killed_at_start", killed_at_start(&job, "ls /dev/shm", delays)));
            cases.push(("after_a_killed_job", after_a_killed_job(&job)));
            cases.push(("out_of_descriptors", out_of_descriptors(&job)));
            // The links are the same code under both series, so one of them is left to the soak.
            let area = if ompi == V4 { "survive" } else { "soak::survive" };
            for (case, job) in cases {
                trials.push(job.trial(format!("{area}::{name}::{ompi}::{case}")));
            }
        }
    }
    trials.extend([
        trial("survive::portals4_shm::cma_refused", cma_refused),
        trial("soak::survive::mx_shm::slurm", || {
            under_slurm(Mx, "OMPI_MCA_btl=self,mx OMPI_MCA_btl_mx_summary=1")
        }),
        trial("soak::survive::portals4_shm::slurm", || {
            under_slurm(Portals4, "OMPI_MCA_mtl=portals4 OMPI_MCA_mtl_portals4_summary=1")
        }),
    ]);
    trials
}
