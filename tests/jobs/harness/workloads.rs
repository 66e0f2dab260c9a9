//! The programs that every transport has to run. Each gives a job its program and its checks.
//! NetPIPE, hpcc and LAMMPS are the host's, so they run on Open MPI 4.1 only.

use std::process::Command;

use super::{Job, Result, Stock, in_checkout, output_of};

/// The conformance suite; `tests/conformance/main.c` lists the arguments.
pub fn suite(job: Job, args: &[&str]) -> Job {
    job.program("conformance").args(args).prints("cases passed")
}

/// NetPIPE's integrity check between two ranks, with messages of up to `longest` bytes.
pub fn netpipe(job: Job, longest: usize) -> Job {
    let args = ["-i", "-n", "4", "-u", &longest.to_string()];
    job.ranks(2).installed("NPopenmpi").args(&args).noisy().check(move |outcome| {
        let passed = outcome.stderr.lines().filter(|line| line.ends_with("Integrity check passed"));
        let lengths = passed.filter_map(|line| line.split_whitespace().nth(1)?.parse().ok());
        let reached: usize = lengths.max().unwrap_or(0);
        ensure!(!outcome.stderr.contains("failed"), "NetPIPE found wrong data");
        ensure!(2 * reached > longest, "NetPIPE stopped at {reached} bytes");
        Ok(())
    })
}

/// The HPC Challenge on four ranks, with a matrix of the given order.
pub fn hpcc(job: Job, order: usize) -> Job {
    // One value a line, as HPL reads them: output; the order; block size; a 2 x 2 grid; the
    // residual threshold; HPL's algorithm choices; and no further sizes for PTRANS.
    let values = format!(
        "- - HPL.out 8  1 {order}  1 32  0 1 2 2  16.0  1 2 1 4 1 2 1 1 1 1 1 1 2 64 0 0 1 8  \
         - 0 0 0 0"
    );
    let input: String = values.split_whitespace().map(|value| format!("{value}\n")).collect();
    job.ranks(4).installed("hpcc").file("hpccinf.txt", input).check(|outcome| {
        let report = outcome.read("hpccoutf.txt")?;
        ensure!(report.contains("\nSuccess=1\n"), "hpcc did not report Success=1");
        ensure!(!report.contains("FAILED"), "a residual check of hpcc failed");
        Ok(())
    })
}

fn melt(job: Job) -> Job {
    let args = ["-in", "/usr/share/lammps/examples/melt/in.melt", "-log", "none"];
    job.installed("lmp").args(&args).env("OMP_NUM_THREADS", 1)
}

fn thermodynamics(stdout: &str) -> Vec<&str> {
    let table = stdout.lines().skip_while(|line| !line.trim_start().starts_with("Step"));
    table.take_while(|line| !line.starts_with("Loop time")).collect()
}

/// LAMMPS's melt example, which must print the same figures as on the stock transport.
pub fn lammps(job: Job) -> Job {
    let reference = melt(Job::new(Stock).ranks(job.ranks));
    melt(job).check(move |outcome| {
        let stock = reference.run()?;
        let (got, wanted) = (thermodynamics(&outcome.stdout), thermodynamics(&stock.stdout));
        ensure!(wanted.len() > 2, "LAMMPS printed no table on the stock transport");
        ensure!(got == wanted, "the figures differ from the stock transport's:\n{wanted:#?}");
        Ok(())
    })
}

/// mpi4py's own tests, but for those that spawn jobs and one that races with its own thread.
pub fn mpi4py(job: Job) -> Result {
    let dir = output_of(&mut Command::new(in_checkout("tests/lab/mpi4py")))?;
    let (tests, library) = (format!("{}/test/main.py", dir.trim()), format!("{}/lib", dir.trim()));
    let job = job.installed("/usr/bin/python3").args(&[&tests]).env("PYTHONPATH", library);
    let job = job.env("MPI4PY_TEST_SPAWN", 0).args(&["-x", "TestThreadPool.test_terminate"]);
    job.noisy().says("OK (skipped=").limit(1800).run().map(drop)
}
