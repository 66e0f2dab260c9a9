//! The habits of real adapters, which `tests/lab/adapter` imposes on Soft-RoCE.

mod failures;
mod profiles;
mod rails;

use std::fmt::Debug;
use std::ops::RangeBounds;
use std::process::Command;
use std::sync::OnceLock;

use crate::cable::MEND_CABLE;
use crate::harness::*;

fn library() -> String {
    in_checkout("target/jobs/adapter.so").display().to_string()
}

fn build_library() -> Result {
    static BUILT: OnceLock<Result> = OnceLock::new();
    let script = r#"mkdir -p "${0%/*}"
        cc -O2 -g -Wall -Wextra -Werror -Wno-missing-field-initializers -shared -fPIC *.c \
          -Wl,--no-as-needed -libverbs -lrdmacm -o "$0.$$" && mv "$0.$$" "$0""#;
    let mut sh = Command::new("sh");
    sh.args(["-c", script, &library()]).current_dir(in_checkout("tests/lab/adapter"));
    BUILT.get_or_init(|| output_of(&mut sh).map(drop)).clone()
}

/// A job under the library. The guest is one host, so the PML goes without shared memory.
fn job(transport: Transport) -> Job {
    let job = Job::new(transport)
        .needs(build_library)
        .env("LD_PRELOAD", library())
        .setup(MEND_CABLE)
        .limit(300);
    let job = job.mca("btl_mvapi_ib_retry_count", 7);
    match transport {
        Pml => job.mca("pml_ferrule_links", "rc,ud,tcp").links(&["pml", "rc"]),
        _ => job.mca("pml", "ob1"),
    }
}

/// Sets a variable for one rank.
fn only_on(job: Job, rank: usize, name: &str, value: &str) -> Job {
    job.in_each_rank(&format!("[ $RANK != {rank} ] || export {name}='{value}'"))
}

/// Short and long messages both ways.
fn exchange(job: Job) -> Job {
    job.program("steps").args(&["all", "8", "all", "600000", "all", "8"])
}

/// Checks one of the library's counts for a port of a rank.
fn counted(
    job: Job,
    (rank, port): (usize, &'static str),
    name: &'static str,
    range: impl RangeBounds<u64> + Debug + Send + Sync + 'static,
) -> Job {
    job.check(move |outcome| {
        let counts = outcome.read(&format!("adapter.{rank}"))?;
        let line = counts.lines().find(|line| line.split(' ').next() == Some(port)).unwrap_or("");
        let count = line.split(' ').find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
        let is_right = count.and_then(|it| it.parse().ok()).is_some_and(|it| range.contains(&it));
        ensure!(is_right, "{name} of {port} is outside {range:?} at rank {rank}:\n{counts}");
        Ok(())
    })
}

fn old_libibverbs_is_refused() -> Result {
    let dir = in_checkout(format!("target/jobs/old-verbs-{}", std::process::id()));
    std::fs::create_dir_all(&dir)?;
    std::fs::write(dir.join("libibverbs.pc"), "Name: v\nDescription: v\nVersion: 1.12.34.0\n")?;
    let mut make = Command::new("make");
    make.current_dir(in_checkout("")).env_remove("MAKEFLAGS").env("PKG_CONFIG_PATH", &dir);
    let output =
        make.args(["lib", "CARGO=false"]).arg(format!("OUT={}", dir.display())).output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(!output.status.success() && said.contains("rdma-core 36 or later"), "it said {said}");
    Ok(std::fs::remove_dir_all(dir)?)
}

pub fn trials() -> Vec<Trial> {
    let jobs = [profiles::jobs(), rails::jobs(), failures::jobs()].into_iter().flatten();
    let guest = jobs.fold(Guest::new().options(&["-n", "pair"]), |guest, (name, job)| {
        guest.job(
            if let Some(name) = name.strip_prefix("soak::") {
                format!("soak::adapters::{name}")
            } else {
                format!("adapters::{name}")
            },
            job,
        )
    });
    let old = trial("adapters::an_old_libibverbs_is_refused", old_libibverbs_is_refused);
    guest.trials().into_iter().chain(profiles::on_iwarp().trials()).chain([old]).collect()
}
