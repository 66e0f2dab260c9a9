//! One-sided programs that make very many transfers, or change a window while it is in use.

use super::{everywhere, on_one_host, passing};
use crate::harness::*;

pub fn small_transfers(job: Job, count: &str, most_mib: &str) -> Job {
    passing(job, "small_transfers", &[count, most_mib])
}

/// Within a host only, where osc/rdma reads the owner's own table.
pub fn moving_table(job: Job, words: &str) -> Job {
    passing(job, "moving_table", &[words])
}

pub fn trials() -> Vec<Trial> {
    let mut trials = everywhere("a_million_small_transfers_take_little_memory", |job| {
        small_transfers(job, "1000000", "50")
    });
    trials.extend(on_one_host("attach_while_accessed", |job| moving_table(job, "50000")));
    trials
}
