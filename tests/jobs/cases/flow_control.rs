//! A send that stock Open MPI would buffer completes while its receiver has room.

use super::{everywhere, passing};
use crate::harness::*;

/// Gives two ranks the first credit that each has in a job of thousands.
fn with_little_credit(job: Job) -> Job {
    job.mca("pml_ferrule_short_recv_num", 1).mca("pml_ferrule_short_recv_size", "400k")
}

fn out_of_room(job: Job) -> Job {
    const WARNING: &str = "or raise pml_ferrule_short_recv_num";
    let driver = format!(
        r#""$@" & until grep -q '{WARNING}' stderr; do sleep 0.2; done; touch go; wait $!"#
    );
    let job =
        passing(with_little_credit(job), "unreceived", &["200", "4000", "go"]).driver(&driver);
    job.mca("pml_ferrule_idle_sleep", 10_000).says(WARNING).check(|outcome| {
        ensure!(outcome.stderr.matches(WARNING).count() == 1, "it was not said once");
        Ok(())
    })
}

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for (case, count, length) in [("many_short", "1200", "4"), ("few_long", "8", "30000")] {
        trials.extend(everywhere(&format!("send_then_barrier_{case}"), |job| {
            passing(with_little_credit(job), "unreceived", &[count, length])
        }));
    }
    trials.extend(everywhere("isend_flood", |job| {
        passing(with_little_credit(job), "unreceived", &["30000", "8", "flood"]).check(|outcome| {
            let frames = outcome.total("shm", "sent") + outcome.total("tcp", "sent");
            ensure!(frames < 45_000, "30,000 messages took {frames} frames");
            Ok(())
        })
    }));
    trials.push(out_of_room(Job::new(Pml)).trial("cases::pml_shm::out_of_room"));
    trials
}
