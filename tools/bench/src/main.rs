//! The runner behind `make bench`. docs/benchmarks.md describes its method and its output.

#![forbid(unsafe_code)]

mod application;
mod chart;
mod contender;
mod figure;
mod job;
mod mpi;
mod network;
mod options;
mod outputs;
mod report;
mod results;
mod suite;
mod targets;
mod task;
mod transport;
mod turns;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use options::Options;
use results::Results;

/// The absolute form of a path within the checkout.
fn in_checkout(path: impl AsRef<Path>) -> PathBuf {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    package.ancestors().nth(2).unwrap_or(package).join(path)
}

fn run(options: &Options) -> Result<()> {
    let out = options.out.clone().unwrap_or_else(|| in_checkout("target/bench/results"));
    fs::create_dir_all(&out).with_context(|| format!("cannot make {}", out.display()))?;
    let json = out.join("results.json");
    let earlier = options.report_only || options.update && json.exists();
    let mut results = if earlier { Results::load(&json)? } else { Results::default() };

    let mut failed = false;
    if options.report_only {
        print!("{}", report::markdown(&results));
    } else {
        let plan = turns::Plan::new(options)?;
        results.describe_machine();
        println!("{}", report::heading(&results));
        plan.run(|table| {
            println!("{}", report::section(&table));
            failed |= table.ferrule_failed();
            results.insert(table);
            results.save(&json)
        })?;
        print!("{}", report::verdict(&results));
    }
    fs::write(out.join("results.md"), report::markdown(&results))?;
    chart::draw_all(&results, &out)?;
    println!("\nJSON, Markdown and charts are in {}", out.display());
    ensure!(!failed, "a job on Ferrule failed; the notes under its table say how");
    Ok(())
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("bench: {error:#}");
            ExitCode::FAILURE
        }
    }
}
