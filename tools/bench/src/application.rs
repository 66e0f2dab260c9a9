//! Debian's real programs: how each is prepared and started, and where it leaves its figures.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::in_checkout;
use crate::outputs::{Values, pairs};
use crate::task::{text, words};

#[derive(Clone, Copy, PartialEq)]
pub enum Application {
    Hpcc,
    Lammps,
    Petsc,
    Gromacs,
    Nwchem,
    Coarrays,
}

use Application::*;

/// hpcc's input, a value for each line: HPL of order N on a grid of 1 by RANKS, which sizes the rest.
const HPCC_INPUT: &str =
    "- - out 8 1 N 1 32 0 1 1 RANKS 16 1 2 1 4 1 2 1 1 1 1 1 1 2 64 0 0 1 8 - 0 0 0 0";

fn input(name: &str) -> String {
    text(in_checkout("bench/applications").join(name))
}

fn run(command: &mut Command, dir: &Path) -> Result<()> {
    let made = command.current_dir(dir).output()?;
    ensure!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    Ok(())
}

/// The numbers in the last line that has this text.
fn numbers_by(output: &str, mark: &str) -> Vec<f64> {
    let line = output.lines().rfind(|line| line.contains(mark)).unwrap_or_default();
    line.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}

impl Application {
    /// A command on `PATH`, or a file, that its package brings.
    pub fn needs(self) -> &'static str {
        match self {
            Hpcc => "hpcc",
            Lammps => "lmp",
            Petsc => "/usr/lib/petscdir",
            Gromacs => "gmx_mpi",
            Nwchem => "nwchem.openmpi",
            Coarrays => "caf.openmpi",
        }
    }

    pub fn prepare(self, dir: &Path, ranks: usize) -> Result<()> {
        match self {
            Hpcc => {
                // Each rank keeps its share of memory.
                let order = (256 * 256 * ranks / 2).isqrt().to_string();
                let values = HPCC_INPUT.replace("RANKS", &ranks.to_string()).replace('N', &order);
                fs::write(dir.join("hpccinf.txt"), values.replace(' ', "\n") + "\n")?;
            }
            Gromacs => run(Command::new(input("water-box")).arg(ranks.to_string()), dir)?,
            Coarrays => run(
                Command::new(self.needs()).args(["-O2", "-o", "heat", &input("heat.f90")]),
                dir,
            )?,
            Lammps | Petsc | Nwchem => {}
        }
        Ok(())
    }

    pub fn command(self) -> Vec<String> {
        match self {
            Hpcc => words("hpcc"),
            Lammps => [words("lmp -log none -in"), vec![input("small-box.lammps")]].concat(),
            Petsc => vec![input("laplace.py")],
            Gromacs => words("gmx_mpi -quiet mdrun -ntomp 1 -pin off -npme 0 -noconfout"),
            Nwchem => vec!["nwchem.openmpi".into(), input("water.nw")],
            Coarrays => words("./heat"),
        }
    }

    /// Its own figures, and the share that `bench/share.c` found.
    pub fn values(self, stdout: &str, file: impl Fn(&str) -> String) -> Result<Values> {
        let one = |name: &str, value: Option<f64>| -> Result<Values> {
            Ok([(name.into(), value.with_context(|| format!("it gave no {name}"))?)].into())
        };
        let mut values = match self {
            Hpcc => hpcc(&file("hpccoutf.txt"))?,
            Lammps => one("lammps_step", lammps(stdout))?,
            Petsc => one("cg_step", pairs(stdout).get("cg_step").copied())?,
            Coarrays => one("heat_step", pairs(stdout).get("heat_step").copied())?,
            Gromacs => one("gromacs_step", gromacs(&file("md.log")))?,
            Nwchem => {
                ensure!(stdout.contains("Total SCF energy =    -76.0"), "the energy is wrong");
                Values::new()
            }
        };
        let name = ["hpcc", "lammps", "petsc", "gromacs", "nwchem", "coarrays"][self as usize];
        let share = pairs(&file("share"));
        values.extend(share.into_iter().map(|(figure, value)| (format!("{name}_{figure}"), value)));
        Ok(values)
    }
}

fn hpcc(report: &str) -> Result<Values> {
    let summary = pairs(&report.replace('=', " "));
    ensure!(summary.get("Success") == Some(&1.0), "hpcc did not report Success=1");
    let figures = [
        ("random_access_gups", "MPIRandomAccess_GUPs", 1e3),
        ("fft_gflops", "MPIFFT_Gflops", 1.0),
        ("ring_lat", "RandomlyOrderedRingLatency_usec", 1.0),
        ("ring_gbytes", "RandomlyOrderedRingBandwidth_GBytes", 1.0),
    ];
    let read =
        |&(name, key, scale): &(&str, &str, f64)| Some((name.into(), summary.get(key)? * scale));
    Ok(figures.iter().filter_map(read).collect())
}

/// Microseconds a step, from `Loop time of 0.1 on 2 procs for 5000 steps`.
fn lammps(stdout: &str) -> Option<f64> {
    let numbers = numbers_by(stdout, "Loop time of ");
    Some(numbers.first()? / numbers.get(2)? * 1e6)
}

/// Microseconds a step, from the processor's and the clock's seconds in the row `Time:`.
fn gromacs(log: &str) -> Option<f64> {
    Some(numbers_by(log, " Time: ").get(1)? / numbers_by(log, " nsteps ").first()? * 1e6)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_real_programs_figures_are_read() {
        let log = "Loop time of 0.5 on 2 procs for 5000 steps with 108 atoms\n";
        assert_eq!(lammps(log), Some(100.0));
        assert_eq!(gromacs("   nsteps   = 500\n   Time:   1.000   0.500   200.0\n"), Some(1000.0));
        assert_eq!(hpcc("Success=1\nMPIFFT_Gflops=2.5\n").unwrap()["fft_gflops"], 2.5);
        assert!(hpcc("Success=0\nMPIFFT_Gflops=2.5\n").is_err());
        let shared = Lammps.values(log, |_| "in_mpi 12.5\n".into()).unwrap();
        assert_eq!(shared["lammps_in_mpi"], 12.5);
    }
}
