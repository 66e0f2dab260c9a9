//! `ferrule-info`. It links against neither Open MPI nor `libferrule.so`, so that it still runs
//! where those do not fit each other.

mod installation;
mod machine;
mod mpi;
mod pairs;
mod rails;
mod report;
mod waiting;

use std::fmt::Display;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use serde::Serialize;

use installation::OpenMpi;
use report::Report;

/// Says whether Open MPI finds Ferrule, what a job selects, what this host offers, and which
/// mpirun line to use.
///
/// Under mpirun it measures the path between every two ranks instead; start one on each host.
/// The status is 0 if all is well, 1 if it reports a problem, and 2 if it could not look.
#[derive(Parser)]
#[command(version)]
struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The directory that holds Open MPI's ompi_info [default: that of this installation, or on PATH]
    #[arg(long, value_name = "DIR")]
    open_mpi: Option<PathBuf>,
    /// Ask your running ranks on this host what they wait for
    #[arg(long)]
    waiting: bool,
    /// How long a pair may stay silent under mpirun [default: 10], or a rank with --waiting [2]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..=3600))]
    timeout: Option<u64>,
}

fn print(report: &(impl Display + Serialize), json: bool) -> Result<()> {
    let text = if json { serde_json::to_string_pretty(report)? + "\n" } else { report.to_string() };
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Whether all is well.
fn run(options: &Options) -> Result<bool> {
    let patience = |usual| Duration::from_secs(options.timeout.unwrap_or(usual));
    if options.waiting {
        let ranks = waiting::ask(patience(2))?;
        print(&ranks, options.json)?;
        return Ok(!ranks.is_empty());
    }
    let open_mpi = OpenMpi::find(options.open_mpi.as_deref())?;
    if ["OMPI_COMM_WORLD_RANK", "PMIX_RANK"].iter().any(|name| std::env::var_os(name).is_some()) {
        let mpi = mpi::Mpi::start(&open_mpi.library_dir)?;
        let survey = pairs::survey(&mpi, patience(10))?;
        if let Some(survey) = &survey {
            print(survey, options.json)?;
            if survey.has_broken_pair() {
                // Messages are stuck, so that the job cannot end in the ordinary way.
                mpi.abort();
            }
        }
        mpi.finish();
        return Ok(true);
    }
    let report = Report::gather(open_mpi)?;
    print(&report, options.json)?;
    Ok(report.problems.is_empty())
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(well) => ExitCode::from(u8::from(!well)),
        Err(error) => {
            eprintln!("ferrule-info: {error:#}");
            ExitCode::from(2)
        }
    }
}
