//! What every contender is to run, and the command with which one of them does.

use std::path::Path;
use std::time::Duration;

use crate::contender::Contender;
use crate::in_checkout;
use crate::network::{Host, Network, Place};
use crate::suite::{Program, Ranks, Suite};
use crate::transport::{Transport, mca};

const CALLGRIND: &str = "valgrind -q --tool=callgrind --instr-atstart=no --collect-atstart=no \
    --compress-strings=no --compress-pos=no --callgrind-out-file=profile.%q{OMPI_COMM_WORLD_RANK}";

/// Larger jobs of all contenders might not fit into memory side by side.
const MOST_RANKS_AT_GATES: usize = 16;

pub struct Task<'a> {
    pub suite: &'a Suite,
    pub place: Place,
    pub network: Option<&'a Network>,
    /// Those of the cluster, if that is the place.
    pub hosts: &'a [Host],
    pub ranks: usize,
    pub figures: &'a [String],
    pub verbose: bool,
}

pub fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

pub fn text(path: impl AsRef<Path>) -> String {
    path.as_ref().display().to_string()
}

fn pin(cores: usize) -> Vec<String> {
    vec![text(in_checkout("bench/pin")), cores.to_string()]
}

impl Task<'_> {
    /// A cluster's file system may not carry the locks that gates are.
    pub fn has_gates(&self, contender: &Contender) -> bool {
        matches!(self.suite.program, Program::Timed(..))
            && contender.recipe.transport != Transport::Limit
            && self.ranks <= MOST_RANKS_AT_GATES
            && self.place != Place::Cluster
    }

    /// How long a job may take to reach its next gate, or its end.
    pub fn patience(&self) -> Duration {
        let seconds = if matches!(self.suite.program, Program::Timed(..)) { 60 } else { 180 };
        Duration::from_secs(seconds + self.ranks as u64)
    }

    fn program(&self, contender: &Contender) -> Vec<String> {
        let own = |name| text(contender.mpi.program(name));
        match self.suite.program {
            Program::Timed(name, slice) => [&[own(name), slice.into()], self.figures].concat(),
            Program::Instructions => [words(CALLGRIND), vec![own("instructions")]].concat(),
            Program::Scale(name) => vec![own(name)],
            Program::Netpipe => words("NPopenmpi -p 0 -n 100 -u 1048576 -o netpipe"),
            Program::Application(application) => {
                let preload = format!("LD_PRELOAD={}", own("share.so"));
                [vec!["env".into(), preload], application.command()].concat()
            }
        }
    }

    fn mpirun(&self, contender: &Contender) -> Vec<String> {
        let mut line = vec![text(&contender.mpi.launcher)];
        if self.place == Place::Cluster {
            let hosts: Vec<_> = self.hosts.iter().map(Host::to_string).collect();
            let across = if self.suite.ranks == Ranks::Any { "core" } else { "node" };
            line.extend(words(&format!("--host {} --map-by {across}", hosts.join(","))));
            line.extend(words("--bind-to core"));
        } else {
            line.extend(words("--oversubscribe --bind-to none"));
        }
        if let Some(network) = self.network {
            // Else 5.0's daemons start sessions, which the kernel schedules as separate groups.
            line.extend(["--leave-session-attached".into(), "--host".into(), network.host_list()]);
        }
        line
    }

    pub fn command(&self, contender: &Contender, dir: &Path) -> Vec<String> {
        if contender.recipe.transport == Transport::Limit {
            let limit = text(contender.mpi.program("limit"));
            return [pin(2), vec![limit, self.place.name().into()]].concat();
        }
        let mut line = self.network.map(Network::prefix).unwrap_or_default();
        line.extend(["env".into(), "-C".into(), text(dir)]);
        line.extend(contender.mpi.foreign_launch().unwrap_or_else(|| self.mpirun(contender)));
        // Settings go to the ranks only: 5.0's mpirun would hand the component path to PMIx too.
        line.extend(words(&format!("-n {} env", self.ranks)));
        line.extend(words("OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1"));
        line.extend(self.has_gates(contender).then(|| "FERRULE_BENCH_GATES=1".into()));
        line.extend(contender.selection(self.place));
        line.extend(self.suite.parameters.iter().map(|setting| mca(setting)));
        line.extend(contender.recipe.settings.iter().cloned());
        if contender.mpi.foreign.is_none() && self.place != Place::Cluster {
            line.extend(self.suite.ranks.cores_each().map(pin).unwrap_or_default());
        }
        line.extend(self.program(contender));
        line
    }
}
