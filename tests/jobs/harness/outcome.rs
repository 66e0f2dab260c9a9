//! What a finished job left behind, and whether that is what was expected.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use super::job::Place;
use super::launch::Launch;
use super::{Job, Problem, Result, Transport};

/// The status with which `tests/lab/limited` reports its time limit.
const TIMED_OUT: i32 = 124;

/// One rank's counters for one link, from its `ferrule: summary` line.
#[derive(Debug)]
pub struct Summary {
    pub rank: usize,
    pub link: String,
    pub counters: BTreeMap<String, u64>,
}

impl Summary {
    fn parse(line: &str) -> Option<Self> {
        let (_, pairs) = line.split_once("ferrule: summary ")?;
        let pairs: BTreeMap<_, _> = pairs.split(' ').filter_map(|p| p.split_once('=')).collect();
        let counters = pairs.iter().filter_map(|(k, v)| Some((k.to_string(), v.parse().ok()?)));
        Some(Self {
            rank: pairs.get("rank")?.parse().ok()?,
            link: pairs.get("link")?.to_string(),
            counters: counters.collect(),
        })
    }
}

pub struct Outcome {
    pub status: i32,
    pub stdout: String,
    /// Standard error without the summary lines.
    pub stderr: String,
    pub summaries: Vec<Summary>,
    /// The job's working directory. It goes with the outcome, unless the job failed its checks.
    pub dir: PathBuf,
    keep: bool,
}

impl Drop for Outcome {
    fn drop(&mut self) {
        if !self.keep {
            let _ = fs::remove_dir_all(&self.dir);
        }
    }
}

impl Outcome {
    /// A counter of one link, summed over the ranks.
    pub fn total(&self, link: &str, counter: &str) -> u64 {
        let lines = self.summaries.iter().filter(|summary| summary.link == link);
        lines.filter_map(|summary| summary.counters.get(counter)).sum()
    }

    /// A file that the job wrote into its working directory.
    pub fn read(&self, name: &str) -> Result<String> {
        let bytes = fs::read(self.dir.join(name));
        let bytes =
            bytes.map_err(|why| Problem::Failed(format!("the job's file {name}: {why}")))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn load(&mut self) -> Result {
        self.stdout = self.read("stdout")?;
        for line in self.read("stderr")?.lines() {
            match Summary::parse(line) {
                Some(summary) => self.summaries.push(summary),
                None => self.stderr += &format!("{line}\n"),
            }
        }
        self.status = self.read("status")?.trim().parse()?;
        Ok(())
    }
}

fn excerpt(text: &str) -> String {
    const EACH_END: usize = 30;
    let mut lines: Vec<&str> = text.lines().collect();
    if lines.len() > 2 * EACH_END {
        lines.splice(EACH_END..lines.len() - EACH_END, ["[...]"]);
    }
    lines.join("\n")
}

impl Job {
    pub(super) fn judge(&self, launch: Launch) -> Result<Outcome> {
        let mut outcome = Outcome {
            status: -1,
            stdout: String::new(),
            stderr: String::new(),
            summaries: Vec::new(),
            dir: launch.dir,
            keep: false,
        };
        match outcome.load().and_then(|()| self.verify(&outcome)) {
            Ok(()) => Ok(outcome),
            Err(Problem::Failed(why)) => {
                outcome.keep = true;
                Err(Problem::Failed(format!(
                    "{why}\n--- command\n{}\n--- again\nbash {}/job.sh\n--- stdout\n{}\n--- stderr\n{}",
                    launch.mpirun,
                    outcome.dir.display(),
                    excerpt(&outcome.stdout),
                    excerpt(&outcome.read("stderr").unwrap_or_default()),
                )))
            }
            Err(skipped) => Err(skipped),
        }
    }

    fn verify(&self, outcome: &Outcome) -> Result {
        ensure!(outcome.status != TIMED_OUT, "killed at the time limit of {} s", self.limit);
        if let Some(message) = &self.may_fail_with {
            let is_explained = outcome.status == 0 || outcome.stderr.contains(message);
            ensure!(is_explained, "the job failed, and standard error lacks {message:?}");
        } else if self.must_fail {
            ensure!(outcome.status != 0, "the job succeeded, and should have failed");
        } else {
            ensure!(outcome.status == 0, "exit status {}", outcome.status);
            self.verify_silence(outcome)?;
            self.verify_traffic(outcome)?;
        }
        for message in &self.messages {
            ensure!(outcome.stderr.contains(message), "standard error lacks {message:?}");
        }
        self.checks.iter().try_for_each(|check| check(outcome))
    }

    fn verify_silence(&self, outcome: &Outcome) -> Result {
        for line in outcome.stderr.lines() {
            let expected = self.messages.iter().any(|message| line.contains(message));
            let excused = self.noisy && !line.contains("ferrule:") || is_launcher_race(line);
            ensure!(expected || excused, "unexpected on standard error: {line:?}");
        }
        Ok(())
    }

    fn usual_links(&self) -> Vec<&str> {
        let by_place = if self.place == Place::TwoHosts { "tcp" } else { "shm" };
        match self.transport {
            Transport::Mx => vec![by_place],
            Transport::Mvapi => vec!["rc"],
            Transport::Ofud => vec!["ud"],
            Transport::Pml => vec!["pml", by_place],
            Transport::Portals4 => vec!["portals4", by_place],
            Transport::Stock => vec![],
        }
    }

    fn verify_traffic(&self, outcome: &Outcome) -> Result {
        let links = match &self.links {
            Some(links) => links.iter().map(String::as_str).collect(),
            None => self.usual_links(),
        };
        for link in links {
            for rank in 0..self.ranks {
                let open = outcome.summaries.iter().any(|s| s.rank == rank && s.link == link);
                ensure!(open, "rank {rank} printed no summary for the link {link}");
            }
            // A lone rank may talk through btl/self only, unless the trial names the link.
            let idle = self.ranks == 1 && self.links.is_none();
            let busy = outcome.total(link, "sent") > 0 && outcome.total(link, "received") > 0;
            ensure!(busy || idle, "the link {link} carried no traffic");
        }
        Ok(())
    }
}

/// `mpirun` and the agent that it forks both call `setpgid`, and it warns when the agent was first.
fn is_launcher_race(line: &str) -> bool {
    line.contains("Warning: setpgid(") && line.contains("failed in parent")
}
