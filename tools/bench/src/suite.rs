//! What is measured: each suite's program, figures and number of rounds.

use anyhow::{Context, Result};

use crate::application::Application;
use crate::figure::{family, number};
use crate::network::Place;

#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    /// `bench/NAME.c` with this slice. It takes the figures as arguments, and waits at the gates.
    Timed(&'static str, &'static str),
    Instructions,
    /// `bench/NAME.c`, in one job for each number among its figures.
    Scale(&'static str),
    Netpipe,
    Application(Application),
}

impl Program {
    /// The outside command or file that it needs, if that is not there.
    pub fn missing(self) -> Option<&'static str> {
        let command = match self {
            Self::Timed(..) | Self::Scale(_) => return None,
            Self::Instructions => "valgrind",
            Self::Netpipe => "NPopenmpi",
            Self::Application(application) => application.needs(),
        };
        let path = std::env::var_os("PATH").unwrap_or_default();
        (!std::env::split_paths(&path).any(|dir| dir.join(command).exists())).then_some(command)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ranks {
    /// Two, with this many cores each.
    Pair(usize),
    /// Two with a core each, or one for each core of a cluster.
    Any,
    /// This many share each core, unpinned.
    PerCore(usize),
    /// This many share all cores.
    Crowd(usize),
}

impl Ranks {
    pub fn cores_each(self) -> Option<usize> {
        match self {
            Self::Pair(cores) => Some(cores),
            Self::Any => Some(1),
            Self::PerCore(_) | Self::Crowd(_) => None,
        }
    }
}

pub struct Suite {
    pub name: &'static str,
    pub about: &'static str,
    pub program: Program,
    pub rounds: usize,
    /// Words such as `lat_8,1024`, which stands for `lat_8` and `lat_1024`.
    shm: &'static str,
    /// Those across hosts, where they differ.
    tcp: Option<&'static str>,
    /// MCA parameters for every contender.
    pub parameters: &'static [&'static str],
    pub ranks: Ranks,
    /// Whether its figures also count as one, by the geometric mean of their ratios.
    pub mean: bool,
}

const fn suite(name: &'static str, program: Program, rounds: usize, shm: &'static str) -> Suite {
    let ranks = Ranks::Pair(1);
    Suite { name, about: "", program, rounds, shm, tcp: None, parameters: &[], ranks, mean: false }
}

const fn application(name: &'static str, it: Application, figures: &'static str) -> Suite {
    Suite { ranks: Ranks::Any, ..suite(name, Program::Application(it), 3, figures) }
}

/// `app.c` up to 4 KiB, on ranks that have to yield their cores.
const fn crowded(name: &'static str, ranks: Ranks, rounds: usize) -> Suite {
    let figures = "halo_256,4096 shift_1024 restart_256 barrier_0 allreduce_8,256,4096 \
        iallreduce_8 bcast_8,4096 allgather_8,4096 alltoall_8,4096 solver_256 poll_0 counter_8";
    let plain = suite(name, Program::Timed("app", "0.01"), rounds, figures);
    Suite { tcp: Some(""), parameters: &["mpi_yield_when_idle=1"], ranks, mean: true, ..plain }
}

pub const SUITES: &[Suite] = &[
    Suite {
        about: "Latency, message rate and bandwidth",
        mean: true,
        ..suite(
            "yardstick",
            Program::Timed("p2p", "0.005"),
            21,
            "lat_8,1024,8192,65536,1048576,4194304 mmsgs_8 gbytes_1024,8192,65536,1048576 \
             deep_2000",
        )
    },
    Suite {
        about: "Latency from 1 byte to 64 MiB",
        ..suite(
            "curve",
            Program::Timed("p2p", "0.0005"),
            4,
            "lat_1,2,4,8,16,24,32,48,64,96,128,192,256,384,512,768,1024,1536,2048,3072,4096,6144,\
             8192,12288,16384,24576,32768,49152,65536,98304,131072,196608,262144,393216,524288,\
             1048576,2097152,4194304,16777216,67108864",
        )
    },
    Suite {
        about: "Both directions, strides, cold buffers and unexpected messages",
        ..suite(
            "patterns",
            Program::Timed("patterns", "0.002"),
            5,
            "both_mmsgs_8 both_gbytes_8192,1048576 strided_1024,65536,1048576 cold_8192,1048576 \
             face_2048,131072 unexpected_2000",
        )
    },
    Suite {
        about: "MPI_THREAD_MULTIPLE",
        ranks: Ranks::Pair(2),
        ..suite(
            "threads",
            Program::Timed("threads", "0.003"),
            5,
            "thread1_lat_8 thread1_mmsgs_8 thread2_lat_8 thread2_mmsgs_8",
        )
    },
    Suite {
        about: "One-sided operations, each with its flush",
        ..suite(
            "onesided",
            Program::Timed("onesided", "0.001"),
            5,
            "create_put_8,512,4096,32768,262144,1048576,4194304 \
             create_get_8,512,4096,32768,262144,1048576,4194304 \
             create_acc_8,512,4096,32768,262144,1048576,4194304 \
             allocate_put_8,512,4096,32768,262144,1048576,4194304 \
             allocate_get_8,512,4096,32768,262144,1048576,4194304 \
             allocate_acc_8,512,4096,32768,262144,1048576,4194304 \
             create_fadd_8 allocate_fadd_8",
        )
    },
    Suite {
        about: "Collectives with five times more ranks than cores",
        tcp: Some(""),
        parameters: &["mpi_yield_when_idle=1"],
        ranks: Ranks::PerCore(5),
        ..suite(
            "crowd",
            Program::Timed("collectives", "0.005"),
            3,
            "barrier_0 allreduce_8,65536 bcast_65536 alltoall_1024",
        )
    },
    Suite {
        about: "A blocked rank, with idle_sleep at 1000",
        parameters: &["btl_mx_idle_sleep=1000", "pml_ferrule_idle_sleep=1000"],
        ..suite("idle", Program::Timed("idle", "1"), 1, "blocked_200 wake_20")
    },
    Suite { about: "NetPIPE", ..suite("netpipe", Program::Netpipe, 3, NETPIPE) },
    Suite {
        about: "HPC Challenge",
        ..application(
            "hpcc",
            Application::Hpcc,
            "random_access_gups fft_gflops ring_lat ring_gbytes hpcc_run hpcc_in_mpi",
        )
    },
    Suite {
        about: "LAMMPS with 108 atoms",
        ..application("lammps", Application::Lammps, "lammps_step lammps_in_mpi")
    },
    Suite {
        about: "PETSc's conjugate gradients on a 64 by 64 grid",
        ..application("petsc", Application::Petsc, "cg_step petsc_in_mpi")
    },
    Suite {
        about: "GROMACS with a box of water",
        ..application("gromacs", Application::Gromacs, "gromacs_step gromacs_in_mpi")
    },
    Suite {
        about: "NWChem's coupled clusters for a water molecule",
        ..application("nwchem", Application::Nwchem, "nwchem_run nwchem_in_mpi")
    },
    Suite {
        about: "A heat equation on OpenCoarrays",
        ..application("coarrays", Application::Coarrays, "heat_step coarrays_in_mpi")
    },
    Suite {
        about: "Costs by the number of ranks on a host, or of hosts",
        tcp: Some("init_2,20 private_2,20 poll_2,20 quiet_lat_2,20"),
        parameters: &["mpi_yield_when_idle=0"],
        ..suite(
            "scale",
            Program::Scale("scale"),
            1,
            "init_2,20,200 private_2,20,200 shared_2,20,200 poll_2,20,200 quiet_lat_2,20,200",
        )
    },
    Suite {
        about: "A stencil and an all-to-all on a full host, counted",
        tcp: Some(""),
        parameters: &["mpi_yield_when_idle=0"],
        ..suite(
            "full",
            Program::Scale("full"),
            1,
            "stencil_memory_8,64,65,128,256 stencil_fast_8,64,65,128,256 \
             stencil_stalls_8,64,65,128,256 stencil_atomics_8,64,65,128,256 \
             stencil_lines_8,64,65,128,256 dense_memory_8,64,65,128,256 \
             dense_fast_8,64,65,128,256 dense_stalls_8,64,65,128,256 \
             dense_atomics_8,64,65,128,256 dense_lines_8,64,65,128,256 \
             again_fast_8,64,65,128,256",
        )
    },
    Suite {
        about: "What applications do, with data that is written and read",
        ranks: Ranks::Any,
        mean: true,
        ..suite(
            "app",
            Program::Timed("app", "0.003"),
            21,
            "halo_256,4096,65536,1048576 shift_1024 restart_256 barrier_0 \
             allreduce_8,256,4096,65536,1048576 iallreduce_8 bcast_8,4096,1048576 \
             allgather_8,4096,1048576 alltoall_8,4096,1048576 solver_256 poll_0 leftover_8388608 \
             counter_8",
        )
    },
    Suite {
        about: "What applications do, with four ranks a core",
        ..crowded("crowded", Ranks::PerCore(4), 5)
    },
    Suite { about: "What applications do, on 96 ranks", ..crowded("packed", Ranks::Crowd(96), 1) },
    Suite {
        about: "Costs that must stay in bounds",
        ..suite(
            "hazards",
            Program::Timed("hazards", "1"),
            3,
            "put_memory_1000000 flood_10000,400000 held_500 wildcard_1000,20000 \
             cancel_1000,20000 finalize_2000",
        )
    },
    Suite {
        about: "User-space instructions to send and receive one message",
        ..suite("instructions", Program::Instructions, 1, "instructions_8 in_ferrule_8")
    },
];

const NETPIPE: &str = "netpipe_1,8,64,512,4096,32768,262144,1048576";

/// A suite's place in the order of runs and reports.
pub fn position(name: &str) -> Option<usize> {
    SUITES.iter().position(|suite| suite.name == name)
}

impl Suite {
    /// Whether a plain launcher can place its ranks: a core for each, and nothing else to set.
    pub fn is_plain(&self) -> bool {
        self.ranks.cores_each() == Some(1)
            && self.parameters.is_empty()
            && self.program != Program::Instructions
    }

    pub fn figures(&self, place: Place) -> Vec<String> {
        let words = match place {
            Place::Tcp => self.tcp.unwrap_or(self.shm),
            Place::Cluster if !self.is_plain() => "",
            _ => self.shm,
        };
        let expand = |word: &'static str| {
            let mut parts = word.split(',');
            let first = parts.next().unwrap_or(word);
            let others = parts.map(move |number| format!("{}_{number}", family(first)));
            std::iter::once(first.to_owned()).chain(others)
        };
        words.split_whitespace().flat_map(expand).collect()
    }

    /// The figures of this suite that a name stands for: itself, or a family's usual ones.
    fn select(&self, name: &str, place: Place) -> Vec<String> {
        let mut figures = self.figures(place);
        figures.retain(|figure| family(figure) == family(name));
        let any_number = matches!(self.program, Program::Timed(..) | Program::Scale(_));
        match number(name) {
            Some(_) if any_number && !figures.is_empty() => return vec![name.into()],
            Some(_) => figures.retain(|figure| figure == name),
            None => {}
        }
        figures
    }
}

/// The chosen suites that have something to measure in this place, each with its figures.
pub fn choose(
    suites: &[String],
    names: &[String],
    place: Place,
) -> Result<Vec<(&'static Suite, Vec<String>)>> {
    let wanted = SUITES.iter().filter(|s| suites.is_empty() || suites.iter().any(|n| n == s.name));
    let usual = |suite: &Suite| if names.is_empty() { suite.figures(place) } else { Vec::new() };
    let mut chosen: Vec<_> = wanted.map(|suite| (suite, usual(suite))).collect();
    for name in names {
        let home = chosen.iter_mut().find(|(suite, _)| !suite.select(name, Place::Shm).is_empty());
        let (suite, figures) = home.with_context(|| {
            format!("no chosen suite has the figure {name}; docs/benchmarks.md lists them")
        })?;
        let mut fresh = suite.select(name, place);
        fresh.retain(|figure| !figures.contains(figure));
        figures.extend(fresh);
    }
    chosen.retain(|(_, figures)| !figures.is_empty());
    Ok(chosen)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(suites: &str, figures: &str, place: Place) -> Result<String> {
        let list = |text: &str| text.split_whitespace().map(String::from).collect::<Vec<_>>();
        let chosen = choose(&list(suites), &list(figures), place)?;
        Ok(chosen
            .iter()
            .map(|(s, figures)| format!("{}: {};", s.name, figures.join(" ")))
            .collect())
    }

    #[test]
    fn a_figure_runs_in_the_first_suite_that_has_its_family() {
        let both = chosen("", "lat_777 cold lat_777", Place::Shm).unwrap();
        assert_eq!(both, "yardstick: lat_777;patterns: cold_8192 cold_1048576;");
        assert_eq!(chosen("curve", "lat_8", Place::Shm).unwrap(), "curve: lat_8;");
        assert_eq!(chosen("", "init barrier", Place::Tcp).unwrap(), "scale: init_2 init_20;");
        assert!(chosen("", "latency_8", Place::Shm).is_err());
        assert!(chosen("", "netpipe_7", Place::Shm).is_err());
    }
}
