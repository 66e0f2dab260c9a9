//! What was measured, as `results.json` holds it.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::contender::{Contender, Transport};
use crate::network::Place;
use crate::outputs::Values;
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
    pub open_mpi: String,
    /// Whether `--add` made it.
    pub added: bool,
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
    /// The best of the stock transports and UCX, on any Open MPI.
    BestPeer,
}

impl Table {
    /// How many times better the column is than its rival.
    pub fn ratio(&self, column: &Column, name: &str, rival: Rival) -> Option<f64> {
        let rivals = self.columns.iter().filter(|other| other.is_peer()).filter(|other| {
            rival == Rival::BestPeer
                || other.transport == Transport::Stock && other.open_mpi == column.open_mpi
        });
        let values = rivals.filter_map(|other| other.value(name)).collect();
        let best = *figure::best_first(name, values).first()?;
        Some(figure::ratio(name, column.value(name)?, best)).filter(|ratio| !ratio.is_nan())
    }

    /// The columns that get ratios.
    pub fn challengers(&self) -> impl Iterator<Item = &Column> {
        self.columns.iter().filter(|column| column.added || column.transport.is_ferrule())
    }

    pub fn ferrule_failed(&self) -> bool {
        self.columns.iter().any(|c| c.transport.is_ferrule() && !c.failures.is_empty())
    }
}

impl Column {
    pub fn new(contender: &Contender) -> Self {
        let Contender { recipe, ompi } = contender;
        let build =
            contender.components().and_then(|dir| fs::read_to_string(dir.join("settings")).ok());
        Self {
            label: contender.label(),
            transport: recipe.transport,
            open_mpi: ompi.version.clone(),
            added: recipe.name != recipe.transport.name(),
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
        !self.added && matches!(self.transport, Transport::Stock | Transport::Ucx)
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

    /// A column of one round.
    pub fn column(transport: Transport, open_mpi: &str, values: &[(&str, f64)]) -> Column {
        let ompi = crate::contender::OpenMpi { mpirun: "mpirun".into(), version: open_mpi.into() };
        let recipe = crate::contender::Recipe::plain(transport);
        let mut column = Column { profile: None, ..Column::new(&Contender { recipe, ompi }) };
        column.record(values.iter().map(|&(name, value)| (name.into(), value)).collect());
        column
    }

    pub fn table(suite: &str, figures: &[&str], columns: Vec<Column>) -> Table {
        let figures = figures.iter().map(|&name| name.into()).collect();
        Table { suite: suite.into(), place: Place::Shm, rounds: 1, seconds: 0, figures, columns }
    }
}
