//! The report on one host: findings, problems with their remedies, and the line to use.

#![forbid(unsafe_code)]

use std::fmt::{self, Display};
use std::path::Path;
use std::{env, fs};

use anyhow::Result;
use serde::Serialize;

use crate::installation::{Build, Component, OpenMpi, PATH_PARAMETER, RankView, Setting, State};
use crate::machine::Machine;
use crate::rails::{self, TriedPort};

/// Below this, verbs links run with few buffers, or not at all.
const LITTLE_LOCKED_MEMORY: u64 = 64 << 20;

#[derive(Serialize)]
pub struct Problem {
    cause: String,
    remedy: String,
}

#[derive(Serialize)]
pub struct Report {
    ferrule: Option<Build>,
    open_mpi: OpenMpi,
    /// As a rank sees them with the present settings.
    components: Vec<Component>,
    configured: Vec<Setting>,
    /// The PML of a job with no options; absent if such a job fails.
    selected_pml: Option<String>,
    host: Machine,
    /// Those of the host's RDMA ports that the library could look at.
    tried_ports: Vec<TriedPort>,
    pub problems: Vec<Problem>,
    /// The start of a command whose ranks find the components; absent if there is none.
    mpirun: Option<Vec<String>>,
}

impl Report {
    pub fn gather(open_mpi: OpenMpi) -> Result<Self> {
        let mut view = open_mpi.rank_view(&[])?;
        let ferrule = Build::find(&open_mpi, &view);
        let (mut components, host) = (view.components(), Machine::look()?);
        let mut problems = host_problems(&host);
        let configured = view.configured();
        let selected_pml = open_mpi.selected_pml().map_err(|why| problems.push(no_job(&why))).ok();
        let mut options = Vec::new();
        if let Some(build) = ferrule.as_ref().filter(|build| !view.reaches(build, &open_mpi)) {
            let path = search_path(build, &open_mpi);
            problems.push(hidden(build, &view, &path));
            options = vec!["--mca".into(), PATH_PARAMETER.into(), path];
            view = open_mpi.rank_view(&options)?;
        }
        let unusable = unusable(ferrule.as_ref(), &open_mpi, &view);
        let mpirun = unusable.is_none().then(|| {
            let choice = ["--mca", "pml", "ferrule"].map(String::from);
            [as_typed(&open_mpi.mpirun())].into_iter().chain(options).chain(choice).collect()
        });
        let library = view.library().filter(|_| unusable.is_none() && !host.rdma_ports.is_empty());
        let tried = library.map(|library| rails::try_ports(&library, &view.rdma_settings()));
        let tried = tried.transpose().map_err(|why| problems.push(untried(&why)));
        let tried_ports = tried.ok().flatten().unwrap_or_default();
        for component in components.iter_mut().filter(|it| it.state == State::Ready) {
            let is_usable = |port: &TriedPort| match component.name {
                "mvapi" => port.connections.works,
                _ => port.datagrams.works,
            };
            if matches!(component.name, "mvapi" | "ofud") && !tried_ports.iter().any(is_usable) {
                component.state = State::NoPort;
            }
        }
        problems.extend(unusable);
        Ok(Self {
            ferrule,
            open_mpi,
            components,
            configured,
            selected_pml,
            host,
            tried_ports,
            problems,
            mpirun,
        })
    }
}

/// The program's bare name if PATH leads to it.
fn as_typed(program: &Path) -> String {
    let name = program.file_name().unwrap_or_default();
    let path = env::var_os("PATH").unwrap_or_default();
    let first = env::split_paths(&path).find_map(|dir| fs::canonicalize(dir.join(name)).ok());
    let typed = if first == fs::canonicalize(program).ok() { name } else { program.as_os_str() };
    typed.to_string_lossy().into()
}

fn quoted(word: &str) -> String {
    let plain = word.chars().all(|c| c.is_alphanumeric() || "-_.,:/+=".contains(c));
    if plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

fn search_path(build: &Build, open_mpi: &OpenMpi) -> String {
    if build.directory == open_mpi.component_dir {
        return "SYSTEM_DEFAULT".into();
    }
    format!("{}:SYSTEM_DEFAULT", build.directory.display())
}

fn hidden(build: &Build, view: &RankView, path: &str) -> Problem {
    let searched: Vec<_> = view.path.iter().map(|entry| entry.to_string_lossy()).collect();
    let mut problem = Problem {
        cause: format!(
            "ranks look for components in {}, and not in {}",
            searched.join(":"),
            build.directory.display()
        ),
        remedy: format!("export OMPI_MCA_{PATH_PARAMETER}={}", quoted(path)),
    };
    let pmix = view.path[0].join("../../share/pmix-mca-params.conf").canonicalize();
    if let (Ok(file), "SYSTEM_DEFAULT") = (pmix, path) {
        problem.cause += &format!(", because {} sets mca_base_component_path", file.display());
        problem.remedy += ", or as root comment that line out";
    }
    problem
}

fn no_job(why: &anyhow::Error) -> Problem {
    Problem {
        cause: format!("a job with no options does not start: {why}"),
        remedy: "correct the configured lists, or install what they name".into(),
    }
}

fn untried(why: &anyhow::Error) -> Problem {
    Problem {
        cause: format!("the RDMA ports could not be tried: {why}"),
        remedy: "correct the parameter that this names, or install Ferrule again".into(),
    }
}

fn unusable(build: Option<&Build>, open_mpi: &OpenMpi, view: &RankView) -> Option<Problem> {
    let has = |state| view.components().iter().any(|component| component.state == state);
    let mut remedy = format!(
        "in Ferrule's source, run: make install MPICC={}",
        quoted(&open_mpi.bin_dir.join("mpicc").to_string_lossy())
    );
    if let Some(build) = build.filter(|build| build.directory != open_mpi.component_dir) {
        remedy += &format!(" COMPONENT_DIR={}", quoted(&build.directory.to_string_lossy()));
    }
    let cause = match build {
        _ if has(State::Ready) && !has(State::Misfit) => return None,
        None => format!("Ferrule is not installed in Open MPI {}", open_mpi.version),
        Some(build) => match build.load_error() {
            Some(error) => {
                remedy = format!("install what is missing, or {remedy}");
                format!("the library does not load: {error}")
            }
            None => format!(
                "this build, for Open MPI {}, does not fit the Open MPI {} that runs",
                build.built_for_open_mpi, open_mpi.version
            ),
        },
    };
    Some(Problem { cause, remedy })
}

fn host_problems(host: &Machine) -> Vec<Problem> {
    let mut problems = Vec::new();
    let mut add = |cause: &str, remedy: &str| {
        problems.push(Problem { cause: cause.into(), remedy: remedy.into() });
    };
    if host.shared_memory_free.is_none_or(|free| free < 4 << 20) {
        add("/dev/shm is missing, read-only or nearly full", "make room there, or mount a tmpfs");
    }
    let rdma = host.rdma_ports.iter().any(|port| port.active);
    if rdma && host.locked_memory_limit.is_some_and(|limit| limit < LITTLE_LOCKED_MEMORY) {
        add("the locked-memory limit is low for RDMA", "raise `ulimit -l`, best to unlimited");
    }
    problems
}

impl Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut row = |label: &str, text: String| writeln!(out, "{label:<15}{text}");
        let mebibytes = |bytes: u64| format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20));
        if let Some(Build { version, directory, built_for_open_mpi, verbs, .. }) = &self.ferrule {
            let (verbs, place) = (if *verbs { "with" } else { "without" }, directory.display());
            let fit = format!("for Open MPI {built_for_open_mpi}, {verbs} RDMA");
            row("Ferrule", format!("{version} {fit}, in {place}"))?;
        }
        row(
            "Open MPI",
            format!("{} in {}", self.open_mpi.version, self.open_mpi.bin_dir.display()),
        )?;
        for Component { framework, name, state } in &self.components {
            let state = match state {
                State::Ready => "ready",
                State::NoPort => "installed, but this host has no port for it",
                State::Misfit => "built for another Open MPI",
                State::NotFound => "not found",
                State::Stock => "Open MPI's own; Ferrule's is mtl ferrule",
            };
            row(&format!("{framework} {name}"), state.into())?;
        }
        for Setting { name, value, file } in &self.configured {
            let source = file.as_deref().unwrap_or("the environment");
            row("Configured", format!("{name} = {value}, from {source}"))?;
        }
        if let Some(pml) = &self.selected_pml {
            row("Plain mpirun", format!("selects pml/{pml}"))?;
        }
        let host = &self.host;
        row("Host", host.name.clone())?;
        let free = host.shared_memory_free.map(|free| mebibytes(free) + " free in /dev/shm");
        row("Shared memory", free.unwrap_or("none".into()))?;
        let refusal = host.single_copy_refusal.as_ref().map(|why| format!("not used: {why}"));
        row("Single copy", refusal.unwrap_or("allowed".into()))?;
        for found in &host.interfaces {
            let speed = found.mbit_per_second.map(|speed| format!(" {speed} Mbit/s"));
            row(
                "Interface",
                format!("{} {}{}", found.name, found.address, speed.unwrap_or_default()),
            )?;
        }
        for port in &host.rdma_ports {
            let state = if port.active { "active" } else { "down" };
            row("RDMA port", format!("{} {state}, {}, {}", port.name, port.link_layer, port.rate))?;
            for gid in &port.gids {
                row("", format!("GID {} {} {}", gid.index, gid.gid, gid.kind))?;
            }
        }
        if host.rdma_ports.is_empty() {
            row("RDMA port", "none".into())?;
        }
        for port in &self.tried_ports {
            let labels = ["Rail"].into_iter().chain(std::iter::repeat(""));
            labels.zip(port.lines()).try_for_each(|(label, line)| row(label, line))?;
        }
        row("Locked memory", host.locked_memory_limit.map_or("unlimited".into(), mebibytes))?;
        row("Open files", host.open_files_limit.map_or("unlimited".into(), |n| n.to_string()))?;
        for Problem { cause, remedy } in &self.problems {
            writeln!(out, "\nProblem: {cause}\nRemedy:  {remedy}")?;
        }
        if let Some(words) = &self.mpirun {
            let words: Vec<_> = words.iter().map(|word| quoted(word)).collect();
            writeln!(out, "\nRun jobs with:\n  {} ./app", words.join(" "))?;
        }
        Ok(())
    }
}
