//! One contender's job: its gates, and what it measured.
//!
//! A timed program prints `at start` when it is set up and `at leave` when it has measured, and
//! each time sleeps until the runner unlocks the file of that name (see `bench/measure.h`).

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::contender::Contender;
use crate::in_checkout;
use crate::outputs::{self, Values};
use crate::suite::Program;
use crate::task::Task;

/// Seconds after which a job is killed even if the runner is gone.
const LAST_RESORT: &str = "1800";

impl Task<'_> {
    pub fn start<'a>(&'a self, contender: &'a Contender) -> Result<Job<'a>> {
        let dir = TempDir::with_prefix_in("job-", in_checkout("target/bench"))
            .context("run `make bench`")?;
        let gate = |name| -> Result<Option<File>> {
            let file = File::create(dir.path().join(name))?;
            file.lock()?;
            Ok(Some(file))
        };
        let gates = [gate("start")?, gate("leave")?];
        if let Program::Application(application) = self.suite.program {
            application.prepare(dir.path(), self.ranks)?;
        }
        let command = self.command(contender, dir.path());
        if self.verbose {
            eprintln!("{}", command.join(" "));
        }
        let mut child = Command::new(in_checkout("tests/lab/limited"))
            .arg(LAST_RESORT)
            .args(command)
            .envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")])
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(File::create(dir.path().join("stderr"))?)
            .spawn()?;
        let pipe = BufReader::new(child.stdout.take().context("no pipe")?);
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            pipe.lines().map_while(Result::ok).try_for_each(|l| sender.send(l))
        });
        let stdout = String::new();
        Ok(Job { task: self, contender, child, dir, gates, lines, stdout, hung: false })
    }
}

pub struct Job<'a> {
    task: &'a Task<'a>,
    contender: &'a Contender,
    child: Child,
    dir: TempDir,
    gates: [Option<File>; 2],
    lines: Receiver<String>,
    stdout: String,
    hung: bool,
}

impl Job<'_> {
    /// Reads until every rank is at the gate, or else the job has ended or been stopped.
    fn read_until(&mut self, gate: Option<&str>) {
        let deadline = Instant::now() + self.task.patience();
        while gate.is_none_or(|gate| self.stdout.matches(gate).count() < self.task.ranks) {
            match self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(line) => self.stdout += &(line + "\n"),
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {
                    self.hung = true;
                    return self.stop();
                }
            }
        }
    }

    /// `tests/lab/limited` answers this signal by killing all that it started.
    fn stop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
            let _ = self.child.wait();
        }
    }

    pub fn await_set_up(&mut self) {
        self.read_until(Some("at start"));
    }

    /// Lets it measure, and returns when it is quiet again.
    pub fn take_turn(&mut self) {
        self.gates[0] = None;
        if self.task.has_gates(self.contender) {
            self.read_until(Some("at leave"));
        } else {
            self.read_until(None);
            let _ = self.child.wait();
        }
    }

    pub fn dismiss(&mut self) {
        self.gates = [None, None];
    }

    fn file(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.dir.path().join(name)).unwrap_or_default()).into()
    }

    /// The figures, and what went wrong. A peer keeps those that it gave before it failed.
    pub fn finish(mut self) -> (Values, Option<String>) {
        self.read_until(None);
        match self.check().and_then(|()| self.values()) {
            Ok(values) => (values, None),
            Err(why) => {
                let counts = !self.contender.recipe.transport.is_ferrule();
                let values = self.values().ok().filter(|_| counts).unwrap_or_default();
                let _ = fs::write(self.dir.path().join("stdout"), &self.stdout);
                self.dir.disable_cleanup(true);
                let name = self.dir.path().file_name().unwrap_or_default().display();
                (values, Some(format!("{why} (output in target/bench/{name})")))
            }
        }
    }

    fn check(&mut self) -> Result<()> {
        let status = self.child.wait()?;
        ensure!(!self.hung, "stopped after {} s", self.task.patience().as_secs());
        let stderr = self.file("stderr");
        if !status.success() {
            let routine =
                |line: &str| line.contains("ferrule: summary") || line.contains("setpgid");
            let telling = |line: &&str| line.contains(char::is_alphabetic) && !routine(line);
            bail!("{status}: {}", stderr.lines().find(telling).unwrap_or("no message").trim());
        }
        let mut links = self.contender.recipe.transport.links(self.task.place).into_iter();
        links.try_for_each(|any| outputs::prove_traffic(&stderr, any, self.task.ranks))
    }

    fn values(&self) -> Result<Values> {
        let printed = outputs::pairs(&self.stdout);
        Ok(match self.task.suite.program {
            Program::Timed(..) | Program::Scale(_) => printed,
            Program::Netpipe => outputs::netpipe(&self.file("netpipe")),
            Program::Application(it) => it.values(&self.stdout, |name| self.file(name))?,
            Program::Instructions => {
                let messages = printed.get("messages").context("it sent no messages")?;
                let profiles = self.file("profile.0") + &self.file("profile.1");
                let (total, ours) = outputs::callgrind(&profiles);
                let counts = [("instructions_8", total), ("in_ferrule_8", ours)].into_iter();
                counts
                    .filter(|&(_, n)| n > 0.0)
                    .map(|(name, n)| (name.into(), n / messages))
                    .collect()
            }
        })
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        self.stop();
    }
}
