//! Open MPI, Ferrule's files in it, and what a rank really sees of those.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

pub const MANIFEST: &str = "ferrule.manifest";
/// Open MPI's long name for its search path. It outranks the short one, and PMIx ignores it.
pub const PATH_PARAMETER: &str = "opal_mca_base_component_path";
const COMPONENTS: [(&str, &str); 6] = [
    ("pml", "ferrule"),
    ("btl", "mx"),
    ("btl", "mvapi"),
    ("btl", "ofud"),
    ("mtl", "portals4"),
    ("mtl", "ferrule"),
];
/// The frameworks whose lists of components decide what carries a job's traffic.
const LISTS: [&str; 5] = ["pml", "mtl", "btl", "coll", "osc"];

/// Lines that each hold a key and a value.
struct Facts(String);

impl Facts {
    /// What `ompi_info --parsable` prints through `command`.
    fn ask(command: &mut Command) -> Result<Self> {
        let output = command.arg("--parsable").stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot run {command:?}"))?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{command:?} ended with {}\n{errors}", output.status);
        Ok(Self(String::from_utf8_lossy(&output.stdout).into()))
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.0.lines().find_map(|line| Some(line.strip_prefix(key)?.trim_matches('"')))
    }

    fn text(&self, key: &str) -> String {
        self.get(key).unwrap_or_default().into()
    }
}

/// What `make install` recorded.
#[derive(Serialize)]
pub struct Build {
    pub version: String,
    pub directory: PathBuf,
    pub built_for_open_mpi: String,
    pub verbs: bool,
    #[serde(skip)]
    open_mpi_bin: PathBuf,
}

impl Build {
    fn read(directory: &Path) -> Option<Self> {
        let facts = Facts(fs::read_to_string(directory.join(MANIFEST)).ok()?);
        Some(Self {
            version: facts.text("ferrule="),
            directory: directory.into(),
            built_for_open_mpi: facts.text("open_mpi="),
            verbs: facts.get("verbs=") == Some("1"),
            open_mpi_bin: facts.text("open_mpi_bin=").into(),
        })
    }

    /// The build in whose `bin` this program lies.
    fn around_this_program() -> Option<Self> {
        Self::read(env::current_exe().ok()?.parent()?.parent()?)
    }

    pub fn find(open_mpi: &OpenMpi, view: &RankView) -> Option<Self> {
        let on_path = || view.path.iter().find_map(|directory| Self::read(directory));
        Self::around_this_program().or_else(on_path).or_else(|| Self::read(&open_mpi.component_dir))
    }

    /// Why the dynamic loader refuses the library, if it does.
    pub fn load_error(&self) -> Option<String> {
        // SAFETY: Ferrule's library does nothing when it is loaded or unloaded.
        let library = unsafe { libloading::Library::new(self.directory.join("libferrule.so")) };
        library.err().map(|error| error.to_string())
    }
}

#[derive(Serialize)]
pub struct OpenMpi {
    pub version: String,
    pub bin_dir: PathBuf,
    pub library_dir: PathBuf,
    pub component_dir: PathBuf,
}

impl OpenMpi {
    pub fn find(given: Option<&Path>) -> Result<Self> {
        let recorded = Build::around_this_program().map(|build| build.open_mpi_bin);
        let beside = env::current_exe().ok().and_then(|program| Some(program.parent()?.into()));
        let path = env::var_os("PATH").unwrap_or_default();
        let mut usual = recorded.into_iter().chain(beside).chain(env::split_paths(&path));
        let bin_dir = given.map(PathBuf::from);
        let bin_dir = bin_dir.or_else(|| usual.find(|dir| dir.join("ompi_info").exists()));
        let bin_dir =
            bin_dir.context("no ompi_info is on PATH; name its directory with --open-mpi")?;
        let mut ompi_info = Command::new(bin_dir.join("ompi_info"));
        // A search path that is wrong would stop ompi_info too.
        ompi_info.env(format!("OMPI_MCA_{PATH_PARAMETER}"), "SYSTEM_DEFAULT");
        let paths = Facts::ask(ompi_info.args(["--path", "all"]))?;
        let banner = Command::new(bin_dir.join("ompi_info")).arg("--version").output()?.stdout;
        Ok(Self {
            version: Facts(String::from_utf8_lossy(&banner).into()).text("Open MPI v"),
            library_dir: paths.text("path:libdir:").into(),
            component_dir: paths.text("path:pkglibdir:").into(),
            bin_dir,
        })
    }

    pub fn mpirun(&self) -> PathBuf {
        // Debian's mpirun may be another MPI's.
        let (plain, own) = (self.bin_dir.join("mpirun"), self.bin_dir.join("mpirun.openmpi"));
        let same = fs::canonicalize(&plain).ok() == fs::canonicalize(&own).ok();
        if own.exists() && !same { own } else { plain }
    }

    /// `mpirun` for one rank, up to the program.
    fn one_rank(&self, options: &[String]) -> Command {
        let mut job = Command::new("timeout");
        job.args(["-k", "5", "120"]).arg(self.mpirun()).args(options);
        job.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "1"]);
        job
    }

    /// The PML that wins in a job with no options, as this program finds it there.
    pub fn selected_pml(&self) -> Result<String> {
        let mut job = self.one_rank(&[]);
        job.arg(env::current_exe()?).arg("--json").arg("--open-mpi").arg(&self.bin_dir);
        let output = job.stdin(Stdio::null()).output()?;
        let survey =
            serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap_or_default();
        let errors = String::from_utf8_lossy(&output.stderr);
        let first = errors.lines().find(|line| line.contains(char::is_alphabetic));
        Ok(survey["pml"].as_str().with_context(|| first.unwrap_or("no message").to_owned())?.into())
    }

    /// Starts a rank, since `mpirun` can hand it other settings than this process has.
    pub fn rank_view(&self, options: &[String]) -> Result<RankView> {
        let mut job = self.one_rank(options);
        let facts = Facts::ask(job.arg(self.bin_dir.join("ompi_info")).arg("--all"))?;
        let path = facts.text("mca:mca:base:param:mca_base_component_path:value:");
        let expand = |entry: &str| match entry {
            "SYSTEM_DEFAULT" | "SYS_DEFAULT" => self.component_dir.clone(),
            other => other.into(),
        };
        Ok(RankView { path: path.split(':').map(expand).collect(), facts })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Ready,
    /// It loads, but none of the host's RDMA ports can serve it.
    NoPort,
    /// Loaded, but built for another Open MPI.
    Misfit,
    NotFound,
    /// The name belongs to a component of Open MPI's own.
    Stock,
}

#[derive(Serialize)]
pub struct Component {
    pub framework: &'static str,
    pub name: &'static str,
    pub state: State,
}

#[derive(Serialize)]
pub struct Setting {
    pub name: &'static str,
    pub value: String,
    /// With the line's number; absent if the value comes from the environment.
    pub file: Option<String>,
}

pub struct RankView {
    /// Where a rank looks for components.
    pub path: Vec<PathBuf>,
    facts: Facts,
}

impl RankView {
    /// On Debian 13, a build in Open MPI's directory has copies where the ranks look instead.
    pub fn reaches(&self, build: &Build, open_mpi: &OpenMpi) -> bool {
        let wanted = fs::canonicalize(&build.directory).ok();
        let copied =
            || self.components().iter().any(|it| matches!(it.state, State::Ready | State::Misfit));
        self.path.iter().any(|entry| fs::canonicalize(entry).ok() == wanted)
            || build.directory == open_mpi.component_dir && copied()
    }

    /// The lists of components that are set before a job gives any option.
    pub fn configured(&self) -> Vec<Setting> {
        let setting = |name| {
            let fact = |key| self.facts.text(&format!("mca:{name}:base:param:{name}:{key}:"));
            let (value, source) = (fact("value"), fact("source"));
            let file = source.strip_prefix("file (").and_then(|rest| rest.strip_suffix(')'));
            (!value.is_empty()).then(|| Setting { name, value, file: file.map(String::from) })
        };
        LISTS.into_iter().filter_map(setting).collect()
    }

    /// The library beside the components that the ranks find.
    pub fn library(&self) -> Option<PathBuf> {
        let places = self.path.iter().flat_map(|it| [it.clone(), it.join("ferrule")]);
        places.map(|directory| directory.join("libferrule.so")).find(|file| file.exists())
    }

    /// A line `NAME=VALUE` for each parameter of the RC link that is set, under any of its names.
    pub fn rdma_settings(&self) -> String {
        let setting = |line: &str| {
            let (key, source) = line.split_once(":source:")?;
            let prefixes = [":pml_ferrule_rc_", ":pml_ferrule_rdma_", ":btl_mvapi_"];
            let (_, name) = prefixes.iter().find_map(|prefix| key.split_once(prefix))?;
            (source != "default")
                .then(|| format!("{name}={}\n", self.facts.text(&format!("{key}:value:"))))
        };
        self.facts.0.lines().filter_map(setting).collect()
    }

    /// A shim registers its parameters only where it fits.
    pub fn components(&self) -> Vec<Component> {
        let judge = |(framework, name)| {
            let has =
                |key: &str| self.facts.get(&format!("mca:{framework}:{name}:{key}")).is_some();
            let state = match (has("version:"), has("param:")) {
                _ if has(&format!("param:{framework}_{name}_dump_signal:")) => State::Ready,
                (true, true) if name == "ferrule" => State::Ready,
                (true, true) => State::Stock,
                (true, false) => State::Misfit,
                (false, _) => State::NotFound,
            };
            Component { framework, name, state }
        };
        COMPONENTS.map(judge).into()
    }
}
