//! What was measured, as `results.json` holds it.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::contender::Contender;
use crate::network::Place;
use crate::outputs::Values;
use crate::transport::Transport;
use crate::{figure, suite};

#[derive(Default, Serialize, Deserialize)]
pub struct Results {
    pub cpu: String,
    pub cores: usize,
    pub kernel: String,
    pub tables: Vec<Table>,
}

/// One suite in one place.
#[derive(Serialize, Deserialize)]
pub struct Table {
    pub suite: String,
    pub place: Place,
    /// Those of a cluster, as `NAME:CORES`.
    #[serde(default)]
    pub hosts: Vec<String>,
    /// The sizes of its jobs.
    #[serde(default)]
    pub ranks: Vec<usize>,
    pub rounds: usize,
    /// How long it took to measure.
    pub seconds: u64,
    pub figures: Vec<String>,
    pub columns: Vec<Column>,
}

/// One contender's part of a table.
#[derive(Serialize, Deserialize)]
pub struct Column {
    pub label: String,
    pub transport: Transport,
    /// The release; empty for another MPI.
    pub open_mpi: String,
    /// Whether `--add` made it.
    pub added: bool,
    /// Whether `--baseline` did.
    #[serde(default)]
    pub baseline: bool,
    pub settings: Vec<String>,
    /// The cargo profile of the Ferrule that it loaded.
    pub profile: Option<String>,
    /// The value that counts, for each figure that it could run.
    pub values: Values,
    /// Every round's value.
    pub samples: BTreeMap<String, Vec<f64>>,
    pub failures: Vec<String>,
}

impl Results {
    pub fn load(path: &Path) -> Result<Self> {
        let read = || -> Result<Self> { Ok(serde_json::from_slice(&fs::read(path)?)?) };
        read().with_context(|| format!("cannot read the earlier results in {}", path.display()))
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let fresh = path.with_extension("new");
        fs::write(&fresh, serde_json::to_string_pretty(self)? + "\n")
            .and_then(|()| fs::rename(fresh, path))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn describe_machine(&mut self) {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let cpus = read("/proc/cpuinfo");
        let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        self.cpu = model.map_or(std::env::consts::ARCH, |(_, name)| name).into();
        self.cores = std::thread::available_parallelism().map_or(1, usize::from);
        self.kernel = read("/proc/sys/kernel/osrelease").trim().into();
    }

    /// Replaces any earlier table of the same suite and place.
    pub fn insert(&mut self, table: Table) {
        self.tables.retain(|old| (&old.suite, old.place) != (&table.suite, table.place));
        self.tables.push(table);
        self.tables.sort_by_key(|table| (suite::position(&table.suite), table.place as u8));
    }
}

/// What a ratio is taken to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rival {
    /// The stock transport of the same Open MPI.
    Stock,
    /// The best of the stock transports and UCX on any Open MPI, Intel MPI and MPICH.
    BestPeer,
    /// The same component of the other build; for the PML, that build's MTL if it has no PML.
    Baseline,
}

/// The name of a table's geometric mean, which stands beside its figures.
pub const MEAN: &str = "mean";

impl Table {
    fn rivals(&self, column: &Column, rival: Rival) -> Vec<&Column> {
        let beside = || self.columns.iter().filter(|other| other.open_mpi == column.open_mpi);
        let old = |transport| beside().find(|it| it.baseline && it.transport == transport);
        match rival {
            Rival::Stock => {
                beside().filter(|it| it.is_peer() && it.transport == Transport::Stock).collect()
            }
            Rival::BestPeer => self.columns.iter().filter(|other| other.is_peer()).collect(),
            Rival::Baseline => {
                let mtl =
                    old(Transport::Portals4).filter(|_| column.transport == Transport::Ferrule);
                old(column.transport).or(mtl).into_iter().collect()
            }
        }
    }

    /// How many times better the column is than its rival, in a figure or in the mean.
    pub fn ratio(&self, column: &Column, name: &str, rival: Rival) -> Option<f64> {
        if name == MEAN {
            return self.mean(column, rival);
        }
        let values = self.rivals(column, rival).iter().filter_map(|it| it.value(name)).collect();
        let best = *figure::best_first(name, values).first()?;
        Some(figure::ratio(name, column.value(name)?, best)).filter(|ratio| !ratio.is_nan())
    }

    /// Over all that the rival could run. `leftover` is left out, as it can fall to almost nothing.
    fn mean(&self, column: &Column, rival: Rival) -> Option<f64> {
        let rivals = self.rivals(column, rival);
        let counts = |name: &&String| {
            figure::family(name) != "leftover" && rivals.iter().any(|it| it.value(name).is_some())
        };
        let ratios = self.figures.iter().filter(counts).map(|name| self.ratio(column, name, rival));
        let logs: Vec<f64> = ratios.map(|ratio| ratio.map(f64::ln)).collect::<Option<_>>()?;
        (!logs.is_empty()).then(|| (logs.iter().sum::<f64>() / logs.len() as f64).exp())
    }

    /// The figures, and their mean if the suite has one and ran whole.
    pub fn rows(&self) -> impl Iterator<Item = &str> {
        let suite = suite::position(&self.suite).map(|at| &suite::SUITES[at]);
        let whole = suite.is_some_and(|it| it.mean && it.figures(self.place) == self.figures);
        self.figures.iter().map(String::as_str).chain(whole.then_some(MEAN))
    }

    /// The columns that get ratios.
    pub fn challengers(&self) -> impl Iterator<Item = &Column> {
        self.columns.iter().filter(|it| it.added || it.transport.is_ferrule() && !it.baseline)
    }

    pub fn ferrule_failed(&self) -> bool {
        self.challengers().any(|it| it.transport.is_ferrule() && !it.failures.is_empty())
    }
}

impl Column {
    pub fn new(contender: &Contender) -> Self {
        let Contender { recipe, mpi } = contender;
        let build =
            contender.components().and_then(|dir| fs::read_to_string(dir.join("settings")).ok());
        Self {
            label: contender.label(),
            transport: recipe.transport,
            open_mpi: mpi.open_mpi().unwrap_or_default().into(),
            added: contender.is_added(),
            baseline: recipe.baseline,
            settings: recipe.settings.clone(),
            profile: build.and_then(|settings| Some(settings.split(' ').next()?.into())),
            values: Values::new(),
            samples: BTreeMap::new(),
            failures: Vec::new(),
        }
    }

    pub fn record(&mut self, values: Values) {
        for (name, value) in values.into_iter().filter(|(_, value)| value.is_finite()) {
            let samples = self.samples.entry(name.clone()).or_default();
            samples.push(value);
            self.values.extend(figure::kept(&name, samples).map(|kept| (name, kept)));
        }
    }

    pub fn value(&self, figure: &str) -> Option<f64> {
        self.values.get(figure).copied()
    }

    pub fn is_peer(&self) -> bool {
        !self.added && !self.transport.is_ferrule() && self.transport != Transport::Limit
    }

    /// The sizes that it has in a family, in ascending order.
    pub fn sizes(&self, family: &str) -> Vec<usize> {
        let names = self.values.keys().filter(|name| figure::family(name) == family);
        let mut sizes: Vec<_> = names.filter_map(|name| figure::number(name)).collect();
        sizes.sort_unstable();
        sizes
    }
}

#[cfg(test)]
pub mod testing {
    use super::*;
    use crate::mpi::Mpi;

    /// A column of one round.
    pub fn column(transport: Transport, open_mpi: &str, values: &[(&str, f64)]) -> Column {
        let mpi = Mpi { launcher: "mpirun".into(), version: open_mpi.into(), foreign: None };
        let recipe = crate::contender::Recipe::plain(transport);
        let mut column = Column { profile: None, ..Column::new(&Contender { recipe, mpi }) };
        column.record(values.iter().map(|&(name, value)| (name.into(), value)).collect());
        column
    }

    pub fn table(suite: &str, figures: &[&str], columns: Vec<Column>) -> Table {
        let figures = figures.iter().map(|&name| name.into()).collect();
        let (suite, hosts, ranks) = (suite.into(), Vec::new(), vec![2]);
        Table { suite, place: Place::Shm, hosts, ranks, rounds: 1, seconds: 0, figures, columns }
    }
}
