//! Ranks that leave before the others, with and without `MPI_Finalize`.

use super::{everywhere, on_one_host, passing, with_option};
use crate::harness::*;

const GOES_ON: &str = "goes on without";
const STILL_WAITING: &str = "has been finalizing for 5 s";

/// Runs the job, and makes `file` once it has said `words`.
fn once_it_says(words: &str, file: &str) -> String {
    format!(
        r#""$@" 2>log & job=$!
        until grep -qs '{words}' log; do kill -0 $job 2>/dev/null || break; sleep 0.05; done
        touch {file}
        wait $job || status=$?
        grep -Ev '^ferrule: rank [0-9]+: |^ferrule: o' log >&2 || :"#
    )
}

/// The survivors go on until one of them has noticed, which `verbose` shows. There is no summary
/// without `MPI_Finalize`, but no other transport is named either.
fn outlives(job: Job, args: &[&str], first: &str) -> Job {
    // pml/ob1 hides from a BTL that it awaits the answer to a long send, so under mx it is the
    // sender that has to have noticed.
    let words = format!("{}{GOES_ON}", if job.transport() == Mx { "rank 0: " } else { "" });
    let driver = format!("{first}\n{}\nexit ${{status-0}}", once_it_says(&words, "stop"));
    let job = with_option(job, "verbose", 1).driver(&driver).links(&[]);
    job.program("departure").args(args).check(|outcome| {
        ensure!(outcome.read("log")?.contains(GOES_ON), "no rank noticed the loss");
        Ok(())
    })
}

fn early_exit(job: Job, need: &[&str]) -> Job {
    let job = job.ranks(3).mca("orte_allowed_exit_without_sync", 1);
    outlives(job, &["exits"], "").args(need)
}

pub fn exits_early(job: Job) -> Job {
    early_exit(job, &[]).prints("passed")
}

fn dies_with_recovery(job: Job) -> Job {
    let job = job.ranks(3).mpirun_args(&["--enable-recovery"]);
    outlives(job, &["dies"], "").noisy().prints("passed")
}

fn still_needed(job: Job, need: &str) -> Job {
    early_exit(job, &[need]).fails_with("rank 0 lost rank 2").check(|outcome| {
        ensure!(outcome.stderr.matches("ferrule:").count() == 1, "not exactly one message");
        Ok(())
    })
}

/// Two jobs, each with its own `mpirun`.
pub fn client_dies(job: Job) -> Job {
    let client = r#"ompi-server --no-daemonize -r uri & trap "kill $!" EXIT
        until [ -s uri ]; do sleep 0.05; done
        "${@:1:$#-1}" client >client.log 2>&1 &"#;
    let job = job.ranks(1).mpirun_args(&["--ompi-server", "file:uri"]);
    outlives(job, &["server"], client).prints("passed")
}

/// Without the fence, a rank that waited for the other would do so for ever.
pub fn unwanted_sends(job: Job) -> Job {
    passing(job.mca("async_mpi_finalize", 1), "ending", &["unwanted"])
}

fn late_receiver(job: Job) -> Job {
    let driver = once_it_says(STILL_WAITING, "go") + "\nexit ${status-0}";
    passing(job.mca("async_mpi_finalize", 1), "ending", &["late"])
        .driver(&driver)
        .says(STILL_WAITING)
}

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        everywhere("a_rank_may_exit_early", exits_early),
        on_one_host("a_rank_may_die_with_recovery", dies_with_recovery),
        everywhere("a_send_to_a_rank_that_left_ends_the_job", |job| still_needed(job, "send")),
        on_one_host("a_disconnected_client_may_die", client_dies),
        everywhere("finalize_waits_for_no_finalized_peer", unwanted_sends),
        on_one_host("finalize_waits_for_a_late_receiver_and_says_so", late_receiver),
    ];
    // pml/ob1 does not tell a BTL of its receives.
    let mut receives = on_one_host("a_receive_from_a_rank_that_left_ends_the_job", |job| {
        still_needed(job, "receive")
    });
    receives.retain(|trial| !trial.name().contains("::mx_"));
    trials.push(receives);
    // Open MPI 5's launcher does not tell its ranks what it allows.
    trials.push(on_one_host("a_rank_may_die_with_recovery_on_ompi5", |job| {
        dies_with_recovery(with_option(job.ompi(V5), "ranks_may_leave", 1))
    }));
    trials.into_iter().flatten().collect()
}
