//! The command line.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use clap::Parser;
use clap::builder::PossibleValuesParser;

use crate::contender::Recipe;
use crate::network::{Host, Place};
use crate::suite::SUITES;

/// Measures Ferrule beside Open MPI's own transports, UCX, Intel MPI and MPICH. Lists take commas.
#[derive(Parser)]
#[command(name = "ferrule-bench")]
pub struct Options {
    /// Run only these suites
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(SUITES.iter().map(|s| s.name)))]
    pub suites: Vec<String>,

    /// Run only these figures (lat_8, or a size of your own) or families (lat), each in the first
    /// suite that has it
    #[arg(long, value_delimiter = ',')]
    pub figures: Vec<String>,

    /// Shared memory, or TCP between hosts made of namespaces, which needs root
    #[arg(long, value_delimiter = ',', default_value = "shm,tcp")]
    pub places: Vec<Place>,

    /// Measure on these hosts instead, which have to share this checkout
    #[arg(long, value_delimiter = ',', value_name = "NAME:CORES", conflicts_with = "places")]
    pub hosts: Vec<Host>,

    /// Run only these: a name (ferrule, stock, ucx, intel, mpich, mx, portals4, limit), the start
    /// of an Open MPI version (@5), or both (ucx@5)
    #[arg(long, value_delimiter = ',')]
    pub contenders: Vec<String>,

    /// Add a contender, such as big=mx:btl_mx_eager_limit=32k. A setting is an MCA parameter, an
    /// environment VARIABLE, or build=DIR for another target/ or target/ompi-VERSION directory
    #[arg(long, value_name = "NAME=BASE[:SETTING=VALUE...]")]
    pub add: Vec<Recipe>,

    /// The target/ or target/ompi-VERSION directory to measure [default: target]
    #[arg(long, value_name = "DIR", value_parser = existing)]
    pub build: Option<PathBuf>,

    /// Another such directory, whose components run as old-ferrule, old-mx and old-portals4
    #[arg(long, value_name = "DIR", value_parser = existing)]
    pub baseline: Option<PathBuf>,

    /// Turns for each contender, in place of each suite's own number
    #[arg(long)]
    pub rounds: Option<NonZeroUsize>,

    /// The mpirun of an Open MPI to measure; may be repeated
    #[arg(long, default_value = "/usr/bin/mpirun")]
    pub mpirun: Vec<PathBuf>,

    /// The prefix of an Intel MPI to measure within this host
    #[arg(long, value_name = "DIR")]
    pub intel: Option<PathBuf>,

    /// The prefix of an MPICH to measure within this host
    #[arg(long, value_name = "DIR")]
    pub mpich: Option<PathBuf>,

    /// Where the results go [default: target/bench/results]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,

    /// Keep the earlier results of the suites and places that this run leaves out
    #[arg(long)]
    pub update: bool,

    /// Measure nothing: make the tables and charts again from results.json
    #[arg(long)]
    pub report_only: bool,

    /// Print each job's command
    #[arg(long)]
    pub verbose: bool,
}

pub fn existing(dir: &str) -> Result<PathBuf> {
    Path::new(dir).canonicalize().map_err(|why| anyhow!("{dir}: {why}"))
}
