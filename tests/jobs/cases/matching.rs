//! What probes, cancels and freeing a communicator cost while much else waits.

use super::{on_one_host, passing};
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
    on_one_host("a_backlog_slows_no_wildcard_or_cancel", backlog)
}
