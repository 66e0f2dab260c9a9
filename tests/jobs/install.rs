//! `make install`, `uninstall`, `deb` and `dist`. The scenarios are scripts in `tests/install/`.

use crate::harness::*;

/// Runs a script in place of `mpirun`. What it writes to standard error goes with the rest.
fn script(job: Job, command: &str) -> Job {
    let scripts = in_checkout("tests/install");
    job.program("everyone")
        .limit(900)
        .driver(&format!("exec '{}'/{command} 2>&1", scripts.display()))
}

/// One that starts from the builds at hand, in a mount namespace.
fn scenario(ompi: OpenMpi, name: &str) -> Trial {
    let job = Job::new(Stock).ompi(ompi);
    // Fetching headers takes the host's network.
    let job = if name == "headers" { job.private_shm("size=64m") } else { job.two_hosts("") };
    script(job, &format!(r#"{name} "${{!#}}""#))
        .trial(format!("install::{ompi}::{}", name.replace('-', "_")))
}

/// One that builds everything anew.
fn from_nothing(name: &str, needs: &'static str, command: &str) -> Trial {
    let job = script(Job::new(Stock).private_shm("size=256m"), command).limit(7200);
    trial(format!("soak::install::{name}"), move || {
        require_program(needs)?;
        job.run().map(drop)
    })
}

pub fn trials() -> Vec<Trial> {
    vec![
        scenario(V4, "system"),
        scenario(V5, "system"),
        scenario(V4, "site"),
        scenario(V4, "user"),
        scenario(V5, "user"),
        scenario(V4, "refusals"),
        scenario(V4, "upgrade"),
        scenario(V4, "stock-mtl"),
        scenario(V4, "deb"),
        scenario(V5, "headers"),
        from_nothing("conda", "micromamba", "conda"),
        from_nothing("no_verbs", "cargo", r#"no-verbs "${!#}""#),
        from_nothing("debug_build", "apt-get", "debug-build"),
        from_nothing("debian13_clone", "debootstrap", "clean-root trixie clone"),
        from_nothing("sid_clone", "debootstrap", "clean-root sid clone"),
        from_nothing("debian12_dist", "debootstrap", "clean-root bookworm dist"),
    ]
}
