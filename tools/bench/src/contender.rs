//! Who is measured: a transport, on one Open MPI, with its settings.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::in_checkout;
use crate::network::Place;
use crate::options::Options;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Stock,
    Ucx,
    Mx,
    Portals4,
    /// The machine, with no MPI.
    Limit,
}

impl Transport {
    pub fn name(self) -> &'static str {
        ["stock", "ucx", "mx", "portals4", "limit"][self as usize]
    }

    pub fn is_ferrule(self) -> bool {
        matches!(self, Self::Mx | Self::Portals4)
    }
}

/// A contender before it is paired with an Open MPI.
#[derive(Clone, Debug)]
pub struct Recipe {
    pub name: String,
    pub transport: Transport,
    /// `VARIABLE=value`, for the ranks.
    pub settings: Vec<String>,
    build: Option<PathBuf>,
}

impl Recipe {
    pub fn plain(transport: Transport) -> Self {
        Self { name: transport.name().into(), transport, settings: Vec::new(), build: None }
    }
}

impl FromStr for Recipe {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, rest) = text.split_once('=').context("expected NAME=BASE")?;
        let mut parts = rest.split(':');
        let base = Transport::from_str(parts.next().unwrap_or(""), true).ok();
        let base = base.filter(|&base| base != Transport::Limit);
        let base = base.context("the base is one of stock, ucx, mx and portals4")?;
        ensure!(Transport::from_str(name, true).is_err(), "the name {name} is taken");
        let mut recipe = Self { name: name.into(), ..Self::plain(base) };
        for setting in parts {
            match setting.split_once('=').with_context(|| format!("{setting} has no value"))? {
                ("build", dir) => {
                    let found = Path::new(dir).canonicalize();
                    recipe.build = Some(found.map_err(|why| anyhow!("{dir}: {why}"))?);
                }
                (key, _) if key.starts_with(char::is_uppercase) => {
                    recipe.settings.push(setting.into());
                }
                _ => recipe.settings.push(mca(setting)),
            }
        }
        Ok(recipe)
    }
}

/// The environment's form of `parameter=value`.
pub fn mca(setting: &str) -> String {
    format!("OMPI_MCA_{setting}")
}

#[derive(Clone)]
pub struct OpenMpi {
    pub mpirun: PathBuf,
    pub version: String,
}

impl OpenMpi {
    fn find(mpirun: &Path) -> Option<Self> {
        let banner = Command::new(mpirun).arg("--version").output().ok()?.stdout;
        let version = str::from_utf8(&banner).ok()?.lines().next()?.rsplit(' ').next()?.into();
        Some(Self { mpirun: std::path::absolute(mpirun).ok()?, version })
    }

    /// Whether the distribution's MPI programs are linked against this one.
    pub fn is_the_systems(&self) -> bool {
        self.mpirun.starts_with("/usr/bin") || self.mpirun.starts_with("/bin")
    }

    /// One of `bench/*.c`, as mk/bench.mk builds it.
    pub fn program(&self, name: &str) -> PathBuf {
        in_checkout(format!("target/bench/bin-{}/{name}", self.version))
    }
}

pub struct Contender {
    pub recipe: Recipe,
    pub ompi: OpenMpi,
}

impl Contender {
    /// Those that the options choose, and a note for each Open MPI that is absent.
    pub fn chosen(options: &Options) -> Result<(Vec<Self>, Vec<String>)> {
        let (mut all, mut notes) = (Vec::<Self>::new(), Vec::new());
        let [ref plain @ .., limit] = *Transport::value_variants() else { unreachable!() };
        for mpirun in &options.mpirun {
            match OpenMpi::find(mpirun) {
                Some(ompi) if all.iter().any(|known| known.ompi.version == ompi.version) => {}
                Some(ompi) => {
                    let recipes = plain.iter().map(|&t| Recipe::plain(t));
                    let recipes = recipes.chain(options.add.iter().cloned());
                    all.extend(recipes.map(|recipe| Self { recipe, ompi: ompi.clone() }));
                }
                None => notes.push(format!("Absent: the Open MPI of {}", mpirun.display())),
            }
        }
        let ompi = all.first().context("found no Open MPI; run `make deps`")?.ompi.clone();
        all.push(Self { recipe: Recipe::plain(limit), ompi });

        let wanted = &options.contenders;
        for pattern in wanted {
            let known = all.iter().any(|contender| contender.matches(pattern));
            let labels = || all.iter().map(Self::label).collect::<Vec<_>>().join(", ");
            ensure!(known, "no contender matches {pattern}; there are {}", labels());
        }
        let named = |c: &Self| wanted.is_empty() || wanted.iter().any(|text| c.matches(text));
        // One that was added, and is not named, joins on each Open MPI that is in the run.
        let versions: Vec<_> =
            all.iter().filter(|c| named(c)).map(|c| c.ompi.version.clone()).collect();
        all.retain(|c| {
            let unnamed = !wanted.iter().any(|text| text.split('@').next() == Some(&c.recipe.name));
            let added = c.recipe.name != c.recipe.transport.name();
            named(c) || added && unnamed && versions.contains(&c.ompi.version)
        });
        Ok((all, notes))
    }

    fn matches(&self, pattern: &str) -> bool {
        let (name, version) = pattern.split_once('@').unwrap_or((pattern, ""));
        (name.is_empty() || name == self.recipe.name) && self.ompi.version.starts_with(version)
    }

    pub fn label(&self) -> String {
        match self.recipe.transport {
            Transport::Limit => self.recipe.name.clone(),
            _ => format!("{}@{}", self.recipe.name, self.ompi.version),
        }
    }

    /// The directory of Ferrule's library and shims, if this contender loads them.
    pub fn components(&self) -> Option<PathBuf> {
        let build = self.recipe.build.clone().unwrap_or_else(|| in_checkout("target"));
        let own = build.join(format!("ompi-{}", self.ompi.version));
        let dir = if build.join("libferrule.so").exists() { build } else { own };
        self.recipe.transport.is_ferrule().then_some(dir)
    }

    /// The variables that make the ranks use this transport and no other.
    pub fn selection(&self, place: Place) -> Vec<String> {
        let parameters = match (self.recipe.transport, place) {
            (Transport::Stock, Place::Tcp) => "pml=ob1 btl=self,tcp osc=^ucx",
            (Transport::Stock, _) if self.ompi.version.starts_with("4.") => {
                "pml=ob1 btl=self,vader osc=^ucx"
            }
            (Transport::Stock, _) => "pml=ob1 btl=self,sm osc=^ucx",
            (Transport::Ucx, _) => {
                "pml=ucx pml_ucx_tls=any pml_ucx_devices=any btl=self osc=sm,ucx"
            }
            (Transport::Mx, _) => "pml=ob1 btl=self,mx osc=sm,rdma btl_mx_summary=1",
            (Transport::Portals4, _) => {
                "pml=^ucx mtl=portals4 btl=self,mx osc=sm,rdma mtl_portals4_summary=1"
            }
            (Transport::Limit, _) => "",
        };
        let mut variables: Vec<String> = parameters.split_whitespace().map(mca).collect();
        if self.recipe.transport == Transport::Ucx {
            let transport = if place == Place::Shm { "sm" } else { "tcp" };
            variables.push(format!("UCX_TLS=self,{transport}"));
        }
        let path =
            |dir: PathBuf| format!("mca_base_component_path={}:SYSTEM_DEFAULT", dir.display());
        variables.extend(self.components().map(|dir| mca(&path(dir))));
        variables
    }

    /// The links whose counters have to show traffic.
    pub fn links(&self, place: Place) -> Vec<&'static str> {
        match self.recipe.transport {
            Transport::Mx => vec![place.name()],
            Transport::Portals4 => vec!["portals4", place.name()],
            _ => Vec::new(),
        }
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
        for bad in ["mx", "b=limit", "mx=mx", "b=mx:flag", "b=mx:build=/no/such/place"] {
            assert!(bad.parse::<Recipe>().is_err(), "{bad}");
        }
    }
}
