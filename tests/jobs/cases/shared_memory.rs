//! Within a host: full rings, memory that single copies cannot reach, Yama, and dead ranks.

use super::{front_ends, on_one_host, passing};
use crate::harness::*;

fn acks(job: Job) -> Job {
    passing(job, "acks", &[]).check(|outcome| {
        ensure!(outcome.total("shm", "stalls") > 0, "no ring was ever full");
        Ok(())
    })
}

/// A ring of 256 KiB makes a burst's later frames requests to send, under `direct`.
fn obstacle(job: Job, mode: &str, long_copy: &str) -> Job {
    let job = job.mca("btl_mx_long_copy", long_copy).mca("btl_mx_ring_size", "256k");
    passing(job, "single_copy", &[mode]).check(|outcome| {
        ensure!(outcome.total("shm", "single_copies") > 0, "no single copy was tried");
        Ok(())
    })
}

fn require_secret_memory() -> Result {
    let enabled = std::fs::read_to_string("/sys/module/secretmem/parameters/enable");
    match enabled.is_ok_and(|it| it.starts_with('Y')) {
        true => Ok(()),
        false => Err(Problem::Skipped("this kernel has no memfd_secret".into())),
    }
}

fn secret_memory(long_copy: &'static str) -> impl Iterator<Item = Trial> {
    front_ends().into_iter().map(move |(name, job)| {
        trial(format!("cases::{name}_shm::secret_memory_{long_copy}"), move || {
            require_secret_memory()?;
            obstacle(job, "secret", long_copy).run().map(drop)
        })
    })
}

/// Rank 1's parent never waits for it. A single copy would notice the death by itself.
fn unreaped(job: Job) -> Job {
    let job = job.in_each_rank(r#"[ "$RANK" = 0 ] || { "$@" & exec sleep 600; }"#);
    let job = job.mca("btl_mx_single_copy", 0).program("casualty");
    job.fails_with("rank 0 lost rank 1").says("its process has ended")
}

pub fn trials() -> Vec<Trial> {
    let mut trials = on_one_host("acks_pass_a_full_ring", acks);
    for way in ["ring", "direct"] {
        trials.extend(secret_memory(way));
        trials.extend(on_one_host(&format!("undumpable_{way}"), |job| {
            obstacle(job, "undumpable", way)
        }));
    }
    trials.extend(on_one_host("yama_admits_siblings", |job| obstacle(job, "yama", "direct")));
    trials.extend(on_one_host("yama_keeps_a_wider_permission", |job| {
        obstacle(job, "yama_any", "direct")
    }));
    trials.extend(on_one_host("an_unreaped_rank_is_dead", unreaped));
    trials
}
