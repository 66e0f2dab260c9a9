//! An installation of MPI: Open MPI, or Intel MPI or MPICH as peers.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::in_checkout;
use crate::transport::Transport;

#[derive(Clone)]
pub struct Mpi {
    pub launcher: PathBuf,
    pub version: String,
    /// Which MPI it is, unless it is Open MPI.
    pub foreign: Option<Transport>,
}

impl Mpi {
    pub fn find(launcher: &Path, foreign: Option<Transport>) -> Option<Self> {
        let banner = Command::new(launcher).arg("--version").output().ok()?.stdout;
        let mut words = str::from_utf8(&banner).ok()?.split_whitespace();
        let release = words.find(|word| word.starts_with(|c: char| c.is_ascii_digit()))?;
        // The build directories are named without a suffix such as "rc2".
        let version = release.split(char::is_alphabetic).next()?.into();
        Some(Self { launcher: std::path::absolute(launcher).ok()?, version, foreign })
    }

    /// The release, if this is Open MPI.
    pub fn open_mpi(&self) -> Option<&str> {
        self.foreign.is_none().then_some(&self.version)
    }

    /// Whether the distribution's MPI programs are linked against this one.
    pub fn is_the_systems(&self) -> bool {
        let launcher = &self.launcher;
        self.foreign.is_none() && (launcher.starts_with("/usr/bin") || launcher.starts_with("/bin"))
    }

    /// One of `bench/*.c`, as mk/bench.mk builds it.
    pub fn program(&self, name: &str) -> PathBuf {
        let dir = self.foreign.map_or(self.version.as_str(), |mpi| mpi.name());
        in_checkout(format!("target/bench/bin-{dir}/{name}"))
    }

    /// The start of a command for ranks on neighbouring cores of this host, unless this is Open
    /// MPI. These two pin their ranks themselves, as they tune by where they have put them.
    pub fn foreign_launch(&self) -> Option<Vec<String>> {
        let (launcher, bin) = (self.launcher.display().to_string(), self.launcher.parent()?);
        Some(match self.foreign? {
            Transport::Intel => vec![
                format!("I_MPI_ROOT={}", bin.parent()?.display()),
                format!("PATH={}:{}", bin.display(), std::env::var("PATH").unwrap_or_default()),
                "I_MPI_FABRICS=shm".into(),
                "I_MPI_PIN_DOMAIN=core".into(),
                "I_MPI_PIN_ORDER=compact".into(),
                launcher,
            ],
            _ => vec![launcher, "-bind-to".into(), "core".into()],
        })
    }
}
