//! What the running ranks of this user on this host wait for.

#![forbid(unsafe_code)]

use std::fmt::{self, Display};
use std::fs::{self, OpenOptions};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ferrule_base::inquiry;
use serde::Serialize;

#[derive(Serialize)]
struct Rank {
    /// The launcher's name for the job.
    job: Option<String>,
    rank: Option<u32>,
    pid: u32,
    program: String,
    /// Absent if it did not answer.
    state: Option<String>,
    #[serde(skip)]
    question: PathBuf,
}

#[derive(Serialize)]
pub struct Ranks {
    ranks: Vec<Rank>,
}

impl Rank {
    /// The process, if it is one of `user`'s and has loaded Ferrule into Open MPI.
    fn find(process: &Path, user: u32) -> Option<Self> {
        let pid = process.file_name()?.to_str()?.parse().ok()?;
        let read = |name| fs::read(process.join(name)).ok();
        let read = |name| read(name).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        fs::metadata(process).ok().filter(|about| about.uid() == user)?;
        read("maps").filter(|maps| maps.contains("/libferrule.so") && maps.contains("/libmpi"))?;
        let environment = read("environ")?;
        let variable = |key| environment.split('\0').find_map(|it| it.strip_prefix(key));
        Some(Self {
            job: variable("PMIX_NAMESPACE=").map(String::from),
            rank: variable("PMIX_RANK=").and_then(|it| it.parse().ok()),
            pid,
            program: read("comm")?.trim().into(),
            state: None,
            question: process.join("root").join(inquiry::question(process)?),
        })
    }

    fn ask(&self) -> Result<()> {
        // An earlier run may have been killed.
        let _ = fs::remove_file(&self.question);
        let made = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&self.question);
        made.map(drop).with_context(|| format!("cannot make {}", self.question.display()))
    }

    fn has_answered(&mut self) -> bool {
        let text = || fs::read_to_string(&self.question).ok();
        let state = self.state.take().or_else(|| Some(text()?.strip_suffix(inquiry::END)?.into()));
        self.state = state;
        self.state.is_some()
    }
}

pub fn ask(patience: Duration) -> Result<Ranks> {
    let user = fs::metadata("/proc/self")?.uid();
    let processes = fs::read_dir("/proc")?.flatten();
    let mut ranks: Vec<_> = processes.filter_map(|it| Rank::find(&it.path(), user)).collect();
    ranks.sort_by_key(|it| (it.job.clone(), it.rank, it.pid));
    let (asked, start): (Vec<_>, _) = (ranks.iter().map(Rank::ask).collect(), Instant::now());
    for (rank, asked) in ranks.iter_mut().zip(asked) {
        if let Err(error) = asked {
            eprintln!("ferrule-info: process {} was not asked: {error:#}", rank.pid);
            continue;
        }
        while !rank.has_answered() && start.elapsed() < patience {
            std::thread::sleep(Duration::from_millis(20));
        }
        let _ = fs::remove_file(&rank.question);
    }
    Ok(Ranks { ranks })
}

impl Ranks {
    pub fn is_empty(&self) -> bool {
        self.ranks.is_empty()
    }
}

impl Display for Ranks {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if self.is_empty() {
            return writeln!(out, "No process of this user on this host has loaded Ferrule.");
        }
        for Rank { job, rank, pid, program, state, .. } in &self.ranks {
            let job = job.as_ref().map(|job| format!(", job {job}")).unwrap_or_default();
            writeln!(out, "Rank {} ({program}, process {pid}{job})", rank.unwrap_or(0))?;
            let silent = "no answer: it is outside MPI or stopped, or its job does not use Ferrule";
            for line in state.as_deref().unwrap_or(silent).lines() {
                writeln!(out, "  {}", line.strip_prefix("  ").unwrap_or(line))?;
            }
        }
        Ok(())
    }
}
