//! The cases on mvapi and ofud, in one boot of the guest.

use super::{containers, over_verbs, programs};
use crate::harness::*;

/// A job takes the guest seconds to start, so the other cases are left to the soak.
const QUICK: &[&str] = &[
    "fork_and_system",
    "split_messages",
    "dead_rank_is_named",
    "sends_before_a_barrier",
    "small_transfers_take_little_memory",
    "attach_while_accessed",
    "a_rank_may_exit_early",
];

pub fn trials() -> Vec<Trial> {
    let mut guest = Guest::new();
    for route in over_verbs() {
        for (case, job) in [programs::in_guest(&route), containers::in_guest(&route)].concat() {
            let area = if QUICK.contains(&case) { "survive" } else { "soak::survive" };
            guest = guest.job(format!("{area}::{}::{case}", route.name), job);
        }
        for (case, job) in crate::cases::over_verbs(&route.job) {
            let area = if QUICK.contains(&case) { "cases" } else { "soak::cases" };
            guest = guest.job(format!("{area}::{}::{case}", route.name), job);
        }
    }
    guest.trials()
}
