//! Who is measured: a transport, on one MPI, with its settings.

use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::in_checkout;
use crate::mpi::Mpi;
use crate::network::Place;
use crate::options::{Options, existing};
use crate::transport::{Transport, mca};

/// A contender before it is paired with an MPI.
#[derive(Clone, Debug)]
pub struct Recipe {
    pub name: String,
    pub transport: Transport,
    /// `VARIABLE=value`, for the ranks.
    pub settings: Vec<String>,
    /// Whether `--baseline` made it.
    pub baseline: bool,
    build: Option<PathBuf>,
}

impl Recipe {
    pub fn plain(transport: Transport) -> Self {
        let name = transport.name().into();
        Self { name, transport, settings: Vec::new(), baseline: false, build: None }
    }

    /// Those that run on each Open MPI.
    fn all(options: &Options) -> Vec<Self> {
        let mut all = Transport::OF_OPEN_MPI.map(Self::plain).to_vec();
        all.extend(options.add.iter().cloned());
        all.iter_mut().for_each(|it| it.build = it.build.take().or(options.build.clone()));
        let old = |transport: Transport| {
            let (name, build) = (format!("old-{}", transport.name()), options.baseline.clone()?);
            Some(Self { name, baseline: true, build: Some(build), ..Self::plain(transport) })
        };
        all.extend(Transport::OF_OPEN_MPI.into_iter().filter(|it| it.is_ferrule()).filter_map(old));
        all
    }
}

impl FromStr for Recipe {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, rest) = text.split_once('=').context("expected NAME=BASE")?;
        let mut parts = rest.split(':');
        let base = Transport::from_str(parts.next().unwrap_or(""), true).ok();
        let base = base.filter(|base| Transport::OF_OPEN_MPI.contains(base));
        let base = base.context("the base is one of ferrule, stock, ucx, mx and portals4")?;
        ensure!(Transport::from_str(name, true).is_err(), "the name {name} is taken");
        let mut recipe = Self { name: name.into(), ..Self::plain(base) };
        for setting in parts {
            match setting.split_once('=').with_context(|| format!("{setting} has no value"))? {
                ("build", dir) => recipe.build = Some(existing(dir)?),
                (key, _) if key.starts_with(char::is_uppercase) => {
                    recipe.settings.push(setting.into());
                }
                _ => recipe.settings.push(mca(setting)),
            }
        }
        Ok(recipe)
    }
}

pub struct Contender {
    pub recipe: Recipe,
    pub mpi: Mpi,
}

impl Contender {
    /// All that the options offer, with a note for each MPI that is absent.
    fn offered(options: &Options, notes: &mut Vec<String>) -> Result<Vec<Self>> {
        let mut all = Vec::<Self>::new();
        for mpirun in &options.mpirun {
            match Mpi::find(mpirun, None) {
                Some(mpi) if all.iter().any(|known| known.mpi.version == mpi.version) => {}
                Some(mpi) => {
                    let recipes = Recipe::all(options).into_iter();
                    all.extend(recipes.map(|recipe| Self { recipe, mpi: mpi.clone() }));
                }
                None => notes.push(format!("Absent: the Open MPI of {}", mpirun.display())),
            }
        }
        let first = all.first().context("found no Open MPI; run `make deps`")?.mpi.clone();
        for (transport, prefix) in
            [(Transport::Intel, &options.intel), (Transport::Mpich, &options.mpich)]
        {
            let Some(prefix) = prefix else { continue };
            match Mpi::find(&prefix.join("bin/mpiexec"), Some(transport)) {
                Some(mpi) => all.push(Self { recipe: Recipe::plain(transport), mpi }),
                None => notes.push(format!("Absent: the MPI in {}", prefix.display())),
            }
        }
        all.push(Self { recipe: Recipe::plain(Transport::Limit), mpi: first });
        Ok(all)
    }

    /// Those that the options choose, and a note for each that is absent.
    pub fn chosen(options: &Options) -> Result<(Vec<Self>, Vec<String>)> {
        let mut notes = Vec::new();
        let mut all = Self::offered(options, &mut notes)?;
        all.retain(|c| !c.recipe.baseline || c.is_built());
        if let Some(dir) = &options.baseline {
            let found = all.iter().any(|c| c.recipe.baseline);
            ensure!(found, "{} has no build for an Open MPI of this run", dir.display());
        }

        let wanted = &options.contenders;
        for pattern in wanted {
            let known = all.iter().any(|contender| contender.matches(pattern));
            let labels = || all.iter().map(Self::label).collect::<Vec<_>>().join(", ");
            ensure!(known, "no contender matches {pattern}; there are {}", labels());
        }
        let named = |c: &Self| wanted.is_empty() || wanted.iter().any(|text| c.matches(text));
        // One that was added, and is not named, joins on each Open MPI that is in the run. So does
        // the baseline, unless a part of it is named.
        let in_run = all.iter().filter(|c| named(c));
        let versions: Vec<_> = in_run.filter_map(|c| c.mpi.open_mpi().map(String::from)).collect();
        all.retain(|c| {
            let unnamed = !wanted.iter().any(|text| text.split('@').next() == Some(&c.recipe.name));
            let whole_baseline = !wanted.iter().any(|text| text.starts_with("old-"));
            let joins = c.is_added() && unnamed || c.recipe.baseline && whole_baseline;
            named(c) || joins && versions.contains(&c.mpi.version)
        });
        let unbuilt = all.extract_if(.., |c| !c.is_built());
        notes.extend(unbuilt.map(|c| format!("Absent: {}, which is not built", c.label())));
        Ok((all, notes))
    }

    /// Whether `--add` made it.
    pub fn is_added(&self) -> bool {
        self.recipe.name != self.recipe.transport.name() && !self.recipe.baseline
    }

    fn matches(&self, pattern: &str) -> bool {
        let (name, version) = pattern.split_once('@').unwrap_or((pattern, ""));
        (name.is_empty() && self.mpi.foreign.is_none() || name == self.recipe.name)
            && self.mpi.version.starts_with(version)
    }

    pub fn label(&self) -> String {
        match self.recipe.transport {
            Transport::Limit => self.recipe.name.clone(),
            _ => format!("{}@{}", self.recipe.name, self.mpi.version),
        }
    }

    /// The directory of Ferrule's library and shims, if this contender loads them.
    pub fn components(&self) -> Option<PathBuf> {
        let build = self.recipe.build.clone().unwrap_or_else(|| in_checkout("target"));
        let own = format!("ompi-{}", self.mpi.version);
        let dir = match build.file_name().and_then(|name| name.to_str()) {
            Some(name) if name.starts_with("ompi-") => build.with_file_name(own),
            _ if build.join("libferrule.so").exists() => build,
            _ => build.join(own),
        };
        self.recipe.transport.is_ferrule().then_some(dir)
    }

    fn is_built(&self) -> bool {
        let shim = self.components().zip(self.recipe.transport.shim());
        shim.is_none_or(|(dir, shim)| dir.join(shim).exists())
    }

    /// The variables that make the ranks use this transport and no other.
    pub fn selection(&self, place: Place) -> Vec<String> {
        let mut variables = self.recipe.transport.selection(&self.mpi.version, place);
        let path =
            |dir: PathBuf| format!("mca_base_component_path={}:SYSTEM_DEFAULT", dir.display());
        variables.extend(self.components().map(|dir| mca(&path(dir))));
        variables
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_added_contender_takes_parameters_variables_and_a_build() {
        let recipe: Recipe = "b=MX:btl=self,mx:GLIBC_TUNABLES=a=1:build=/".parse().unwrap();
        assert_eq!((recipe.name.as_str(), recipe.transport), ("b", Transport::Mx));
        assert_eq!(recipe.settings, ["OMPI_MCA_btl=self,mx", "GLIBC_TUNABLES=a=1"]);
        assert_eq!(recipe.build, Some("/".into()));
        for bad in ["mx", "b=limit", "b=intel", "mx=mx", "b=mx:flag", "b=mx:build=/no/such/place"] {
            assert!(bad.parse::<Recipe>().is_err(), "{bad}");
        }
    }
}
