//! Has the contenders take turns.
//!
//! Every turn is a fresh job. Start-up is mostly waiting, so the jobs of a round start side by
//! side, measure one at a time while the others sleep, and end side by side.

use std::collections::BTreeSet;
use std::io::{IsTerminal, stderr};
use std::num::NonZeroUsize;
use std::time::Instant;

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};

use crate::contender::Contender;
use crate::figure;
use crate::job::Job;
use crate::network::{Host, Network, Place};
use crate::options::Options;
use crate::results::{Column, Table};
use crate::suite::{self, Program, Ranks, Suite};
use crate::task::Task;
use crate::transport::Transport;

const LIMIT_FIGURES: [&str; 2] = ["lat_8", "gbytes_1048576"];

pub struct Plan<'a> {
    options: &'a Options,
    contenders: Vec<Contender>,
    notes: Vec<String>,
    steps: Vec<(&'static Suite, Place, Vec<String>)>,
}

impl<'a> Plan<'a> {
    pub fn new(options: &'a Options) -> Result<Self> {
        let (contenders, mut notes) = Contender::chosen(options)?;
        let mut steps = Vec::new();
        let cores: usize = options.hosts.iter().map(|host| host.cores).sum();
        ensure!(cores != 1, "--hosts names one core, and a job needs two; write NAME:CORES");
        for &place in if cores > 0 { &[Place::Cluster] } else { &options.places[..] } {
            let chosen = suite::choose(&options.suites, &options.figures, place)?;
            if place == Place::Tcp && !rustix::process::geteuid().is_root() {
                notes.push("Absent: TCP between hosts, whose namespaces need root".into());
            } else {
                steps.extend(chosen.into_iter().map(|(suite, figures)| (suite, place, figures)));
            }
        }
        steps.retain(|(suite, place, _)| {
            let missing = suite.program.missing();
            let (name, place) = (suite.name, place.name());
            notes.extend(
                missing.map(|command| format!("Absent: {name} {place}, which needs {command}")),
            );
            missing.is_none()
        });
        ensure!(!steps.is_empty(), "nothing to measure. {}", notes.join(". "));
        steps.sort_by_key(|(suite, ..)| suite::position(suite.name));
        Ok(Self { options, contenders, notes, steps })
    }

    /// Hands over each table as soon as it is complete.
    pub fn run(&self, mut done: impl FnMut(Table) -> Result<()>) -> Result<()> {
        self.notes.iter().for_each(|note| println!("{note}.\n"));
        for (index, (suite, place, figures)) in self.steps.iter().enumerate() {
            let entrants: Vec<_> =
                self.contenders.iter().filter(|c| enters(c, suite, *place, figures)).collect();
            if !entrants.is_empty() {
                let title =
                    format!("[{}/{}] {} {}", index + 1, self.steps.len(), suite.name, place.name());
                done(self.measure(suite, *place, figures, &entrants, title)?)?;
            }
        }
        Ok(())
    }

    fn measure(
        &self,
        suite: &Suite,
        place: Place,
        figures: &[String],
        entrants: &[&Contender],
        title: String,
    ) -> Result<Table> {
        let began = Instant::now();
        let rounds = self.options.rounds.map_or(suite.rounds, NonZeroUsize::get);
        let sizes = job_sizes(suite, &self.options.hosts, figures);
        let progress = progress(title, sizes.len() * rounds * entrants.len())?;
        let mut columns: Vec<_> = entrants.iter().map(|contender| Column::new(contender)).collect();
        // Figures for several numbers of hosts compare only on one kind of network.
        let bridge = sizes.iter().any(|&ranks| ranks > 2);
        for &ranks in &sizes {
            let network = (place == Place::Tcp).then(|| Network::new(ranks, bridge)).transpose()?;
            let (network, Options { hosts, verbose, .. }) = (network.as_ref(), self.options);
            let task = Task { suite, place, network, hosts, ranks, figures, verbose: *verbose };
            let mut field: Vec<_> = entrants.iter().copied().zip(&mut columns).collect();
            for _ in 0..rounds {
                round(&task, &mut field, &progress)?;
            }
        }
        progress.finish_and_clear();
        let (suite, figures) = (suite.name.into(), figures.to_vec());
        let (seconds, ranks) = (began.elapsed().as_secs(), sizes.into_iter().collect());
        let hosts = self.options.hosts.iter().map(Host::to_string).collect();
        Ok(Table { suite, place, hosts, ranks, rounds, seconds, figures, columns })
    }
}

fn enters(contender: &Contender, suite: &Suite, place: Place, figures: &[String]) -> bool {
    match (contender.recipe.transport, suite.program) {
        (Transport::Limit, _) => {
            let known = figures.iter().any(|figure| LIMIT_FIGURES.contains(&figure.as_str()));
            suite.name == "yardstick" && place != Place::Cluster && known
        }
        (_, Program::Netpipe | Program::Application(_)) => contender.mpi.is_the_systems(),
        (transport, _) => !transport.is_foreign() || suite.is_plain() && place == Place::Shm,
    }
}

/// The numbers of ranks that the figures need.
fn job_sizes(suite: &Suite, hosts: &[Host], figures: &[String]) -> BTreeSet<usize> {
    match suite.ranks {
        _ if matches!(suite.program, Program::Scale(_)) => {
            figures.iter().filter_map(|name| figure::number(name)).collect()
        }
        Ranks::Any if !hosts.is_empty() => [hosts.iter().map(|host| host.cores).sum()].into(),
        Ranks::Any | Ranks::Pair(_) => [2].into(),
        Ranks::PerCore(each) => {
            [each * std::thread::available_parallelism().map_or(1, usize::from)].into()
        }
        Ranks::Crowd(ranks) => [ranks].into(),
    }
}

fn progress(title: String, turns: usize) -> Result<ProgressBar> {
    if !stderr().is_terminal() {
        eprintln!("{title}: {turns} turns");
    }
    let style = ProgressStyle::with_template("{prefix} {bar:30} {pos}/{len}, {eta} left: {msg}")?;
    Ok(ProgressBar::new(turns as u64).with_style(style).with_prefix(title))
}

/// Gives each contender one turn. One whose job fails leaves the field.
fn round(
    task: &Task,
    field: &mut Vec<(&Contender, &mut Column)>,
    progress: &ProgressBar,
) -> Result<()> {
    // Counts of instructions do not depend on what else runs.
    let early = |c: &Contender| task.has_gates(c) || task.suite.program == Program::Instructions;
    let started = field.iter().map(|&(c, _)| early(c).then(|| task.start(c)).transpose());
    let mut waiting = started.collect::<Result<Vec<_>>>()?;
    waiting.iter_mut().flatten().for_each(Job::await_set_up);

    let mut jobs = Vec::new();
    for (&(contender, _), job) in field.iter().zip(waiting) {
        progress.set_message(contender.label());
        let mut job = job.map_or_else(|| task.start(contender), Ok)?;
        job.take_turn();
        jobs.push(job);
        progress.inc(1);
    }

    jobs.iter_mut().for_each(Job::dismiss);
    let mut outcomes = jobs.into_iter().map(Job::finish).collect::<Vec<_>>().into_iter();
    field.retain_mut(|(_, column)| {
        let (mut values, failure) = outcomes.next().unwrap_or_default();
        values.retain(|name, _| task.figures.contains(name));
        column.record(values);
        column.failures.extend(failure.iter().map(|why| format!("{} ranks, {why}", task.ranks)));
        failure.is_none()
    });
    Ok(())
}
