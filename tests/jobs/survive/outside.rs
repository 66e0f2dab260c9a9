//! Other people's programs, with their own checks.

use super::{Route, everywhere};
use crate::coll::took;
use crate::harness::*;

/// A ScaLAPACK test driver on its own input, which asks for four ranks. Its estimates of condition
/// numbers are left out, since they hang at times on any transport.
fn scalapack(job: &Job, driver: &str) -> Job {
    let program = format!("/usr/lib/{}-linux-gnu/scalapack/openmpi-tests", std::env::consts::ARCH);
    let job = job.clone().ranks(4).installed(&format!("{program}/{driver}"));
    let inputs = "cp /usr/share/scalapack/*.dat . && sed -i '/Test Cond/s/^T/F/' LU.dat LLT.dat";
    let job = job.setup(inputs).env("OPENBLAS_NUM_THREADS", 1);
    // gfortran notes underflows on standard error.
    job.noisy().limit(600).prints("END OF TESTS").check(|outcome| {
        let tally = |ending: &str| {
            let lines = outcome.stdout.lines().filter(|line| line.contains(ending));
            lines
                .filter_map(|line| line.split_whitespace().next()?.parse::<u32>().ok())
                .sum::<u32>()
        };
        ensure!(tally("tests completed and passed") > 0, "no test passed");
        ensure!(tally("tests completed and failed") == 0, "a residual check failed");
        Ok(())
    })
}

const WATER_TOPOLOGY: &str = r#"
#include "oplsaa.ff/forcefield.itp"
#include "oplsaa.ff/spce.itp"
[ system ]
water
[ molecules ]
"#;

const WATER_RUN: &str = "
nsteps = 100
dt = 0.002
coulombtype = PME
rcoulomb = 0.9
rvdw = 0.9
gen-vel = yes
gen-seed = 1
";

/// A box of water, split into domains, with PME's all-to-all. `-reprod` fixes the order of sums.
fn water(job: &Job) -> Job {
    let prepare = "{ gmx solvate -cs spc216.gro -box 4 -o conf.gro -p topol.top; gmx grompp; } >prepare.log 2>&1";
    let job = job.clone().ranks(4).file("topol.top", WATER_TOPOLOGY).file("grompp.mdp", WATER_RUN);
    let args = ["mdrun", "-reprod", "-ntomp", "1", "-pin", "off", "-npme", "0"];
    job.setup(prepare).installed("gmx_mpi").args(&args).noisy().limit(600)
}

fn gromacs(job: &Job) -> Job {
    let reference = water(&Job::new(Stock));
    water(job).check(move |outcome| {
        let (got, wanted) = (outcome.read("confout.gro")?, reference.run()?.read("confout.gro")?);
        ensure!(wanted.lines().count() > 1000, "the box is all but empty");
        ensure!(got == wanted, "the final positions differ from the stock transport's");
        Ok(())
    })
}

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    // Fewer calls than usual go to the component below, as these programs make many communicators.
    let coll = |name, job: Job| Route { name, job: took(job.mca("coll_ferrule_warm_up", 2), 1) };
    let coll = [coll("coll_shm", Job::new(Pml)), coll("coll_tcp", Job::new(Pml).two_hosts(""))];
    for Route { name, job } in everywhere().chain(coll) {
        for driver in ["xdlu", "xdllt", "xdqr", "xdinv", "xdls", "xdhrd", "xdtrd", "xdbrd", "xzlu"]
        {
            let name = format!("soak::survive::{name}::scalapack_{driver}");
            trials.push(scalapack(&job, driver).trial(name));
        }
        trials.push(gromacs(&job).trial(format!("soak::survive::{name}::gromacs")));
        // With a host each, ranks leave their collectives to the component below.
        for ranks in [2, 3].into_iter().filter(|&ranks| (name, ranks) != ("coll_tcp", 2)) {
            let job = job.clone().ranks(ranks);
            trials.push(trial(format!("soak::survive::{name}::mpi4py_{ranks}_ranks"), || {
                mpi4py(job)
            }));
        }
    }
    trials
}
