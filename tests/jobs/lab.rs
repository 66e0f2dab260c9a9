//! The harness and the suite themselves, checked on Open MPI's own transports.

use crate::harness::*;

/// The stock BTLs have faults in their atomics, so these runs leave the windows to osc/pt2pt.
/// The convertor of 5.0 fails the type maps.
fn stock_suite(ompi: OpenMpi) -> Job {
    let job = suite(Job::new(Stock).ompi(ompi), &["--scale", "0.05"]);
    match ompi {
        V4 => job.mca("osc", "sm,pt2pt"),
        _ => job.args(&["--skip", "windows.transport_atomics", "--skip", "typemap"]),
    }
}

fn ring(transport: Transport) -> Job {
    suite(Job::new(transport), &["modes.standard"])
}

fn expect_verdict(job: Job, verdict: &str) -> Result {
    match job.run() {
        Ok(_) => Err(Problem::Failed(format!("the job passed; expected: {verdict}"))),
        Err(Problem::Failed(why)) if why.starts_with(verdict) => Ok(()),
        Err(other) => Err(other),
    }
}

fn time_limit_kills_everything() -> Result {
    let lock = in_checkout(format!("target/jobs/held-{}", std::process::id()));
    let hold = format!("exec 9>'{}'; flock 9; setsid sleep 600 &", lock.display());
    expect_verdict(ring(Stock).setup(&hold).driver("wait").limit(2), "killed at the time limit")?;
    let free = std::fs::File::open(&lock)?.try_lock().is_ok();
    std::fs::remove_file(lock)?;
    ensure!(free, "a process that left the job's session outlived it");
    Ok(())
}

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial("lab::time_limit_kills_everything", time_limit_kills_everything),
        trial("lab::another_transport_is_noticed", || {
            expect_verdict(ring(Stock).links(&["shm"]), "rank 0 printed no summary")
        }),
        trial("lab::noise_is_noticed", || {
            expect_verdict(ring(Stock).setup("echo noise >&2"), "unexpected on standard error")
        }),
    ];
    let mut guest = Guest::new();
    for ompi in OpenMpi::BOTH {
        trials.push(stock_suite(ompi).ranks(3).trial(format!("lab::{ompi}::stock_suite")));
        let across = ring(Stock).ompi(ompi).two_hosts("");
        trials.push(across.trial(format!("lab::{ompi}::two_hosts")));
        guest = guest.job(format!("soak::lab::{ompi}::guest"), stock_suite(ompi).limit(300));
    }
    trials.push(netpipe(Job::new(Stock), 1 << 20).trial("soak::lab::netpipe"));
    trials.push(hpcc(Job::new(Stock), 256).trial("soak::lab::hpcc"));
    trials.push(lammps(Job::new(Stock)).trial("soak::lab::lammps"));
    trials.extend(guest.trials());
    trials
}
