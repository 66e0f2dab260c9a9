//! Probes, cancels and freeing a communicator, while much else waits or other threads deliver.

use super::{everywhere, on_one_host, passing};
use crate::harness::*;

/// The instructions in one of callgrind's dumps.
fn instructions(outcome: &Outcome, dump: u32) -> Result<u64> {
    let profile = outcome.read(&format!("profile.{dump}"))?;
    let total = profile.lines().find_map(|line| line.strip_prefix("totals: "));
    Ok(total.unwrap_or_default().parse()?)
}

fn backlog(job: Job) -> Job {
    let callgrind = "valgrind -q --tool=callgrind --instr-atstart=no --callgrind-out-file=profile";
    let job = job.ranks(1).wrapper(&callgrind.split(' ').collect::<Vec<_>>()).noisy();
    passing(job, "backlog", &[]).limit(300).check(|outcome| {
        for (what, dump) in [("probes", 1), ("cancels", 2), ("frees", 3)] {
            let (few, many) = (instructions(outcome, dump)?, instructions(outcome, dump + 3)?);
            ensure!(many < 2 * few, "{what} take {few} instructions, and {many} with a backlog");
        }
        Ok(())
    })
}

pub fn trials() -> Vec<Trial> {
    const RACE: &str = "a_cancel_loses_no_message_to_another_thread";
    let race = |job: Job| passing(job, "cancel_race", &["200"]);
    let mut trials = on_one_host("a_backlog_slows_no_wildcard_or_cancel", backlog);
    trials.extend(everywhere(RACE, race));
    trials.push(race(Job::new(Mx).ompi(V5)).trial(format!("cases::mx_shm::ompi5::{RACE}")));
    trials
}
