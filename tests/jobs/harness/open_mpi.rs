//! The Open MPI installations, Ferrule's build for each, and C programs compiled for each.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::SystemTime;

use super::{Problem, Result, in_checkout, output_of, require_program, require_root};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenMpi {
    /// The host's, which is 4.1 on Debian 12.
    V4,
    /// The one in `tests/lab/debian13`.
    V5,
    /// The one of Debian sid, which moves, and so is only for the soak.
    V6,
}

impl std::fmt::Display for OpenMpi {
    /// The form for the names of trials.
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(match self {
            Self::V4 => "ompi4",
            Self::V5 => "ompi5",
            Self::V6 => "ompi6",
        })
    }
}

impl OpenMpi {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V5];

    /// What goes before a command to run it where this Open MPI is installed.
    pub(super) fn prefix(self) -> Vec<String> {
        let debian = in_checkout("tests/lab/debian").display().to_string();
        match self {
            Self::V4 => Vec::new(),
            Self::V5 => vec![debian, "13".into()],
            Self::V6 => vec![debian, "sid".into()],
        }
    }

    /// A command that runs where this Open MPI is installed.
    pub fn command(self, program: &str) -> Command {
        let mut command = Command::new("env");
        command.args(self.prefix()).arg(program);
        command
    }

    /// The release, such as `4.1.4`. Skips the trial if this machine cannot have the series.
    pub fn version(self) -> Result<String> {
        static VERSIONS: [OnceLock<Result<String>>; 3] = [const { OnceLock::new() }; 3];
        VERSIONS[self as usize].get_or_init(|| self.ask_version()).clone()
    }

    fn ask_version(self) -> Result<String> {
        match self {
            Self::V4 => require_program("mpirun")?,
            _ => require_root("a Debian root").and(require_program("debootstrap"))?,
        }
        let banner = output_of(self.command("mpirun").arg("--version"))?;
        let version = banner.lines().next().and_then(|line| line.rsplit(' ').next()).unwrap_or("");
        if self == Self::V4 && !version.starts_with("4.") {
            return Err(Problem::Skipped(format!("the host has Open MPI {version}, not 4.1")));
        }
        Ok(version.split(char::is_alphabetic).next().unwrap_or(version).to_owned())
    }

    /// The directory that holds `libferrule.so` and the shims for this Open MPI.
    pub fn components(self) -> Result<PathBuf> {
        let dir = in_checkout(format!("target/ompi-{}", self.version()?));
        let remedy =
            ["make build", "scripts/build-debian 13", "scripts/build-debian sid"][self as usize];
        ensure!(dir.join("libferrule.so").exists(), "{} has no build; run {remedy}", dir.display());
        Ok(dir)
    }

    /// Compiles `tests/programs/NAME.c`, or `tests/conformance/*.c` for the name `conformance`,
    /// unless the binary is newer than its sources.
    pub fn compile(self, name: &str) -> Result<PathBuf> {
        let dir = in_checkout(format!("target/jobs/bin-{}", self.version()?));
        fs::create_dir_all(&dir)?;
        let binary = dir.join(name);
        let lock = File::create(binary.with_extension("lock"))?;
        lock.lock()?;

        let inputs = inputs_of(name)?;
        if inputs.iter().any(|input| modified(input) >= modified(&binary)) {
            let fresh = binary.with_extension("new");
            let mut mpicc = self.command("mpicc");
            mpicc.args(["-O2", "-g", "-Wall", "-Wextra", "-Werror", "-pthread", "-o"]).arg(&fresh);
            output_of(mpicc.args(inputs.iter().filter(|input| has_extension(input, "c"))))?;
            fs::rename(fresh, &binary)?;
        }
        Ok(binary)
    }
}

fn inputs_of(name: &str) -> Result<Vec<PathBuf>> {
    let whole = name == "conformance";
    let dir = in_checkout(if whole { "tests/conformance" } else { "tests/programs" });
    let mut inputs = Vec::new();
    for entry in fs::read_dir(&dir)? {
        let path = entry?.path();
        if has_extension(&path, "h") || whole && has_extension(&path, "c") {
            inputs.push(path);
        }
    }
    if !whole {
        let source = dir.join(format!("{name}.c"));
        ensure!(source.exists(), "{} does not exist", source.display());
        inputs.push(source);
    }
    Ok(inputs)
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own == extension)
}

fn modified(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|metadata| metadata.modified()).ok()
}
