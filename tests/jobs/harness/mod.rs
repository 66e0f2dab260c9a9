//! Describes a job ([`Job`]), runs it in some place, and judges what it printed ([`Outcome`]).
//!
//! ```ignore
//! suite(Job::new(Mx).ompi(V5).ranks(4).two_hosts(""), &["--threads"]).trial("tcp::suite")
//! ```

/// Fails the trial with a formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::harness::Problem::Failed(format!($($message)+)));
        }
    };
}

mod guest;
mod job;
mod launch;
mod open_mpi;
mod outcome;
mod workloads;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;

use libtest_mimic::{Arguments, Completion};

pub use guest::Guest;
pub use job::{Job, Transport, Transport::*};
pub use libtest_mimic::Trial;
pub use open_mpi::{OpenMpi, OpenMpi::*};
pub use outcome::{Outcome, Summary};
pub use workloads::{hpcc, lammps, mpi4py, netpipe, suite};

/// Why a trial did not pass.
#[derive(Clone, Debug)]
pub enum Problem {
    Failed(String),
    /// This machine lacks a device, a program or a right. With `CI=true` that is a failure.
    Skipped(String),
}

impl<E: std::error::Error> From<E> for Problem {
    fn from(error: E) -> Self {
        Problem::Failed(error.to_string())
    }
}

pub type Result<T = ()> = std::result::Result<T, Problem>;

/// A test case named `area::case`. Those under `soak::` run only with `--ignored`.
pub fn trial(name: impl Into<String>, body: impl FnOnce() -> Result + Send + 'static) -> Trial {
    let name = name.into();
    let soak = name.starts_with("soak::");
    let trial = Trial::ignorable_test(name.clone(), move || match timed(&name, body) {
        Ok(()) => Ok(Completion::Completed),
        Err(Problem::Failed(why)) => Err(why.into()),
        Err(Problem::Skipped(why)) if std::env::var("CI").is_ok_and(|ci| ci == "true") => {
            Err(format!("cannot run, and CI=true allows no skip: {why}").into())
        }
        Err(Problem::Skipped(why)) => Ok(Completion::ignored_with(why)),
    });
    trial.with_ignored_flag(soak)
}

/// Adds a line to `target/jobs/seconds`, which shows what keeps `make test` long.
fn timed(name: &str, body: impl FnOnce() -> Result) -> Result {
    let (start, result) = (Instant::now(), body());
    fs::create_dir_all(in_checkout("target/jobs"))?;
    let mut log =
        fs::File::options().create(true).append(true).open(in_checkout("target/jobs/seconds"))?;
    log.write_all(format!("{:.1} {name}\n", start.elapsed().as_secs_f64()).as_bytes())?;
    result
}

/// Runs the trials that the command line selects, and exits.
pub fn run(trials: Vec<Trial>) -> ! {
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}

/// The absolute form of a path within the checkout.
pub fn in_checkout(path: impl AsRef<Path>) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn require_root(purpose: &str) -> Result {
    if rustix::process::geteuid().is_root() {
        return Ok(());
    }
    Err(Problem::Skipped(format!("{purpose} needs root")))
}

/// Skips the trial unless `program` is installed on the host.
pub fn require_program(program: &str) -> Result {
    let path = std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
    if path.split(':').any(|dir| Path::new(dir).join(program).exists()) {
        return Ok(());
    }
    Err(Problem::Skipped(format!("{program} is not installed; run scripts/deps")))
}

/// Runs a helper command to its end and returns its standard output.
pub fn output_of(command: &mut std::process::Command) -> Result<String> {
    let output = command.output().map_err(|why| Problem::Failed(format!("{command:?}: {why}")))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?}: {}\n{stderr}", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
