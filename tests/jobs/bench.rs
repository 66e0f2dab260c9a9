//! `make demo` and `make bench`: the shape of what they report, never its speed.

use std::ffi::OsStr;
use std::fs;
use std::process::Command;

use crate::harness::*;

/// Runs a target with the profile of the build that the other jobs use, so as not to replace it.
pub fn make(arguments: &[&str]) -> Result<String> {
    make_in("env", 600, arguments)
}

/// The same, through a command that gives it its hosts, within so many seconds.
fn make_in(place: impl AsRef<OsStr>, limit: u32, arguments: &[&str]) -> Result<String> {
    let settings = fs::read_to_string(V4.components()?.join("settings"))?;
    let profile = format!("PROFILE={}", settings.split(' ').next().unwrap_or_default());
    let mut make = Command::new(in_checkout("tests/lab/limited"));
    make.arg(limit.to_string())
        .arg(place)
        .args(["make", "-s", &profile, "-C"])
        .arg(in_checkout(""));
    // Other jobs share the cores.
    make.args(arguments).env("OMPI_MCA_mpi_yield_when_idle", "1");
    output_of(make.env_remove("MAKEFLAGS").env_remove("LD_LIBRARY_PATH"))
}

/// How many numbers each row that starts with this text has.
fn numbers_in_rows(text: &str, start: &str) -> Vec<usize> {
    let numbers = |rest: &str| rest.split(' ').filter(|word| word.parse::<f64>().is_ok()).count();
    text.lines().filter_map(|line| line.strip_prefix(start)).map(numbers).collect()
}

fn demo() -> Result {
    let text = make(&["demo"])?;
    for row in ["latency, 8 B", "bandwidth, 64 KiB"] {
        ensure!(numbers_in_rows(&text, row) == [3], "no row {row} for both transports:\n{text}");
    }
    ensure!(text.contains("--mca pml ferrule"), "the line is not named:\n{text}");
    ensure!(text.contains("The data was verified"), "no verdict:\n{text}");
    Ok(())
}

/// Runs one round, and returns the Markdown with the names of the files beside it.
fn bench(name: &str, options: &str) -> Result<(String, Vec<String>)> {
    let out = format!("target/jobs/bench-{name}-{}", std::process::id());
    let options = format!("BENCH=--rounds 1 --out {out} {options}");
    let hosts = options.contains("--hosts").then(|| in_checkout("tests/lab/two-hosts"));
    let limit = if name == "all" { 3600 } else { 600 };
    let made = make_in(hosts.unwrap_or("env".into()), limit, &["bench", "BENCH_PEER=", &options]);
    let markdown = fs::read_to_string(in_checkout(&out).join("results.md"));
    let files = fs::read_dir(in_checkout(&out)).into_iter().flatten().flatten();
    let files = files.map(|file| file.file_name().display().to_string()).collect();
    let _ = fs::remove_dir_all(in_checkout(out));
    made?;
    Ok((markdown?, files))
}

fn one_round() -> Result {
    require_root("two-hosts")?;
    let options = "--figures lat_8,lat_1024,lat_8192 --contenders ferrule,stock,ucx,mx,portals4";
    let (text, files) = bench("round", options)?;
    // In each place: five values, then two ratios for each of Ferrule's three.
    ensure!(numbers_in_rows(&text, "| `lat_8` ") == [5, 6, 5, 6], "cells are missing:\n{text}");
    ensure!(text.contains("- yardstick shm, ferrule@"), "no verdict on the targets:\n{text}");
    for file in ["results.json", "latency-shm.svg", "bandwidth-tcp.svg"] {
        ensure!(files.iter().any(|name| name == file), "{file} is not among {files:?}");
    }
    Ok(())
}

fn another_transport_is_noticed() -> Result {
    let options = "--figures lat_8 --places shm --contenders x --add x=mx:btl=self,vader";
    match bench("impostor", options) {
        Err(Problem::Failed(why)) if why.contains("a job on Ferrule failed") => Ok(()),
        Err(other) => Err(other),
        Ok((text, _)) => Err(Problem::Failed(format!("vader passed for mx:\n{text}"))),
    }
}

fn cluster() -> Result {
    require_root("two-hosts")?;
    let options = "--hosts a:2,b:1 --suites app --figures halo_256,alltoall_8,counter_8 \
                   --contenders stock,ferrule,old-portals4 --baseline target";
    let (text, _) = bench("cluster", options)?;
    ensure!(text.contains("hosts: a:2, b:1; ranks: 3"), "the hosts are not named:\n{text}");
    // Three values, then the ratios to stock, to the best peer and to the baseline.
    ensure!(numbers_in_rows(&text, "| `counter_8` ") == [3; 2], "cells are missing:\n{text}");
    Ok(())
}

/// They are fetched into the usual cache.
fn other_mpis() -> Result {
    let options = "BENCH=--rounds 1 --out target/jobs/bench-mpis --suites app --places shm \
                   --contenders intel,mpich";
    let peers = ["BENCH_INTEL=$(BENCH_CACHE)/intel", "BENCH_MPICH=$(BENCH_CACHE)/mpich"];
    let text = make(&["bench", "BENCH_PEER=", peers[0], peers[1], options])?;
    ensure!(numbers_in_rows(&text, "| `counter_8` ") == [2], "cells are missing:\n{text}");
    Ok(())
}

fn every_suite() -> Result {
    require_root("two-hosts")?;
    let (text, _) = bench("all", "--contenders ferrule,mx")?;
    ensure!(!text.contains(" n/a |"), "a figure is missing:\n{text}");
    ensure!(text.contains("`in_ferrule_8`"), "the last suite did not run:\n{text}");
    Ok(())
}

pub fn trials() -> Vec<Trial> {
    vec![
        trial("bench::demo", demo),
        trial("bench::one_round", one_round),
        trial("bench::another_transport_is_noticed", another_transport_is_noticed),
        trial("bench::cluster_with_a_baseline", cluster),
        trial("soak::bench::other_mpis", other_mpis),
        trial("soak::bench::every_suite", every_suite),
    ]
}
