//! The code itself: under valgrind, and built for another architecture.

use std::process::Command;

use super::{Route, everywhere};
use crate::harness::*;

/// Open MPI leaks by itself, so a leak counts only if Ferrule is on its stack. Any other report
/// counts, but for two: the loader reads `$ORIGIN` a word at a time, and rustix gives `epoll_pwait`
/// no size for the signal mask, which the kernel ignores since there is none.
fn is_ours(report: &str) -> bool {
    if report.contains("in loss record") {
        // Every PML has Open MPI compare the ranks' choices, which never frees the key that it makes.
        let pml_key = ["mca_base_component_to_string", "pml::module::add_procs"];
        return (report.contains("ferrule") || report.contains(".rs:"))
            && !pml_key.iter().all(|frame| report.contains(frame));
    }
    let harmless = ["is_dst", "epoll_pwait(sigsetsize)"];
    report.contains(" at 0x") && !harmless.iter().any(|mark| report.contains(mark))
}

fn under_valgrind(job: &Job) -> Job {
    let valgrind = [
        "valgrind",
        "--fair-sched=yes",
        "--leak-check=full",
        "--show-leak-kinds=definite,indirect",
        "--num-callers=40",
        "--keep-debuginfo=yes",
        "--log-file=valgrind.%q{OMPI_COMM_WORLD_RANK}",
    ];
    let cases = ["--scale", "0.05", "--threads", "--skip", "windows.dynamic"];
    let source = in_checkout("tests/programs/ob1_padding.c");
    let job = job.clone().setup(&format!("mpicc -shared -fPIC -o ob1.so '{}'", source.display()));
    let job = job.in_each_rank("export LD_PRELOAD=$PWD/ob1.so");
    // hwloc says that it notices valgrind.
    suite(job, &cases).noisy().wrapper(&valgrind).limit(3600).check(|outcome| {
        for rank in 0..2 {
            let log = outcome.read(&format!("valgrind.{rank}"))?;
            ensure!(log.contains("LEAK SUMMARY"), "valgrind did not look for leaks");
            let ours: Vec<_> = log.split("== \n").filter(|report| is_ours(report)).collect();
            ensure!(ours.is_empty(), "valgrind found, in rank {rank}:\n{}", ours.join("\n"));
        }
        Ok(())
    })
}

fn cross_build() -> Result {
    require_program("aarch64-linux-gnu-gcc").and(require_program("qemu-aarch64"))?;
    let files = output_of(&mut Command::new(in_checkout("tests/lab/aarch64")))?;
    ensure!(files.matches(": AArch64").count() == 9, "not all is built for aarch64:\n{files}");
    ensure!(files.matches("test result: ok").count() == 4, "not every crate was tested:\n{files}");
    Ok(())
}

pub fn trials() -> Vec<Trial> {
    let checked = |Route { name, job }| {
        trial(format!("soak::survive::{name}::valgrind"), move || {
            require_program("valgrind")?;
            under_valgrind(&job).run().map(drop)
        })
    };
    let pml = Route { name: "pml_shm", job: Job::new(Pml) };
    everywhere()
        .chain([pml])
        .map(checked)
        .chain([trial("soak::survive::aarch64", cross_build)])
        .collect()
}
