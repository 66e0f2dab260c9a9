//! How long a process that closes waits for its last data to leave.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use ferrule_base::Runtime;

/// How long it waits before it says so.
const PATIENCE: Duration = Duration::from_secs(5);
const NAP: Duration = Duration::from_micros(200);

/// Calls `poll`, which counts its events, until `is_done`. A long wait is reported, with `state`.
/// Only then is it given up, and only if no peer can still ask for the data.
pub fn finish_sending(
    runtime: &dyn Runtime,
    is_done: impl Fn() -> bool,
    poll: impl Fn() -> usize,
    state: impl Fn() -> String,
) {
    let (since, mut has_said) = (Instant::now(), false);
    while !is_done() {
        match (poll(), has_said) {
            (0, false) => std::thread::yield_now(),
            (0, true) => std::thread::sleep(NAP),
            _ => {}
        }
        if has_said || since.elapsed() < PATIENCE || is_done() {
            continue;
        }
        let gives_up = runtime.all_are_finalizing();
        let verdict = match gives_up {
            true => "it drops that data, as every rank has called MPI_Finalize",
            false => "it waits until the peer calls MPI, finalizes or is lost",
        };
        runtime.warn(&format!(
            "ferrule: rank {} has been finalizing for {} s, with data that a peer has not taken; \
             {verdict}{}",
            runtime.me().rank,
            PATIENCE.as_secs(),
            state().lines().map(|line| format!("; {}", line.trim())).collect::<String>(),
        ));
        if gives_up {
            return;
        }
        has_said = true;
    }
}
