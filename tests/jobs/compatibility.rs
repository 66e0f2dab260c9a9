//! All that release 0.1.0 (commit 4e64b63) offered still works. The lists in `tests/compatibility/`
//! were printed by that release's own build, and nothing is ever taken out of them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use crate::bench::make;
use crate::harness::*;

/// `NAME=DEFAULT` lines.
const PARAMETERS: &str = include_str!("../compatibility/parameters");
const COUNTERS: &str = include_str!("../compatibility/counters");
/// `KIND NAME` lines.
const INTERFACE: &str = include_str!("../compatibility/interface");

/// A command line of that release, with the components whose variables it had.
#[derive(Clone)]
struct Line {
    job: Job,
    components: &'static [&'static str],
    /// The start of the names of the counters that its messages raised.
    busy: &'static [&'static str],
}

impl Line {
    fn owns(&self, name: &str) -> bool {
        self.components.iter().any(|component| name.starts_with(component))
    }

    fn parameters(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        PARAMETERS.lines().filter_map(|row| row.split_once('=')).filter(|row| self.owns(row.0))
    }

    /// Sets every parameter to its default, with a comment by which MPI_T shows that it was taken.
    fn variables(self) -> Job {
        let set = |(name, default): (&'static str, &str)| match default {
            "" => (name, String::new()),
            _ if name.ends_with("_summary") => (name, "1 # set".into()),
            _ => (name, format!("{default} # set")),
        };
        let settings: Vec<_> = self.parameters().map(set).collect();
        let job = self.job.clone().program("variables");
        let job = settings.iter().fold(job, |job, (name, value)| job.mca(name, value));
        job.check(move |outcome| {
            let seen: BTreeMap<_, _> =
                outcome.stdout.lines().filter_map(|row| row.split_once('=')).collect();
            for (name, value) in &settings {
                let found = seen.get(name);
                ensure!(found == Some(&value.as_str()), "the parameter {name} reads {found:?}");
            }
            for name in COUNTERS.lines().filter(|name| self.owns(name)) {
                let value = seen.get(name);
                let busy = |link: &&str| {
                    matches!(name.strip_prefix(link), Some("sent" | "received" | "bytes_sent"))
                };
                ensure!(value.is_some(), "the MPI_T variable {name} is gone");
                ensure!(value != Some(&"0") || !self.busy.iter().any(busy), "{name} stayed at 0");
            }
            Ok(())
        })
    }

    /// Only a parameter that is read can have its value refused. Interfaces may have any name.
    fn reads_every_parameter(&self) -> Result {
        let job = self.job.clone().ranks(1).program("everyone").driver(r#""$@" || true"#);
        let mut names = self.parameters().map(|row| row.0).filter(|name| !name.contains("_if_"));
        names.try_for_each(|name| {
            job.clone().mca(name, "nonsense").links(&[]).noisy().says(name).run().map(drop)
        })
    }
}

fn lines(ompi: OpenMpi) -> [(&'static str, Line); 4] {
    let mx =
        Line { job: Job::new(Mx).ompi(ompi), components: &["btl_mx_"], busy: &["btl_mx_shm_"] };
    let portals4 = Line {
        job: Job::new(Portals4).ompi(ompi),
        components: &["mtl_portals4_", "btl_mx_"],
        busy: &["mtl_portals4_portals4_", "btl_mx_shm_"],
    };
    let under_cm = Line { job: portals4.job.clone().mca("pml", "cm"), ..portals4 };
    let other_name = Line {
        job: portals4.job.clone().mca("mtl", "ferrule").without_mca("mtl_portals4_summary"),
        components: &["mtl_ferrule_", "btl_mx_"],
        busy: &["mtl_ferrule_portals4_", "btl_mx_shm_"],
    };
    [("mx", mx), ("portals4", portals4), ("under_cm", under_cm), ("mtl_ferrule", other_name)]
}

fn verbs() -> Vec<Trial> {
    let line = |transport, components, busy| Line { job: Job::new(transport), components, busy };
    let mvapi = line(Mvapi, &["btl_mvapi_"], &["btl_mvapi_rc_"]);
    let ofud = line(Ofud, &["btl_ofud_"], &["btl_ofud_ud_"]);
    let guest = Guest::new().job("soak::compatibility::mvapi", mvapi.variables());
    guest.job("soak::compatibility::ofud", ofud.variables()).trials()
}

/// This takes no adapter, so it covers the verbs components in every run.
fn ompi_info(ompi: OpenMpi) -> Result {
    let path = format!("{}:SYSTEM_DEFAULT", ompi.components()?.display());
    let mut command = ompi.command("ompi_info");
    command.env("OMPI_MCA_mca_base_component_path", path);
    let listing = output_of(command.args(["--all", "--parsable"]))?;
    let parameters = PARAMETERS.lines().filter_map(|row| row.split('=').next());
    let parameters = parameters.map(|name| format!(":param:{name}:"));
    for key in parameters.chain(COUNTERS.lines().map(|name| format!(":pvar:{name}:"))) {
        ensure!(listing.contains(&key), "ompi_info no longer lists {key}");
    }
    Ok(())
}

fn stored(kind: &str) -> impl Iterator<Item = &'static str> {
    INTERFACE.lines().filter_map(move |row| row.strip_prefix(kind)?.strip_prefix(' '))
}

/// Each stored name of this kind is a word of the text.
fn has_all(kind: &str, text: &str) -> Result {
    let words: Vec<_> = text.split([' ', '\n', ',', ']']).collect();
    let gone: Vec<_> = stored(kind).filter(|name| !words.contains(name)).collect();
    ensure!(stored(kind).next().is_some(), "nothing is stored for {kind}");
    ensure!(gone.is_empty(), "gone from {kind}: {gone:?}");
    Ok(())
}

fn has_keys(kind: &str, json: &Path) -> Result {
    require_program("jq")?;
    let paths = r#"paths | map(strings) | join(".")"#;
    has_all(kind, &output_of(Command::new("jq").args(["-r", paths]).arg(json))?)
}

fn symbols() -> Result {
    for file in stored("file") {
        let mut nm = Command::new("nm");
        nm.args(["--dynamic", "--defined-only"]).arg(V4.components()?.join(file));
        has_all(file, &output_of(&mut nm)?)?;
    }
    Ok(())
}

fn makefile() -> Result {
    let database = make(&["--print-data-base", "FORCE"])?;
    let starts = |marks: &[&str]| {
        let rows = database.lines().filter(|row| !row.starts_with(['#', '\t']));
        let start = |row| marks.iter().find_map(|mark| Some(str::split_once(row, mark)?.0));
        rows.filter_map(start).collect::<Vec<_>>().join("\n")
    };
    has_all("make-target", &starts(&[":"]))?;
    has_all("make-variable", &starts(&[" = ", " := "]))
}

/// Installed in a directory of its own, on a host whose sysfs shows an adapter.
fn ferrule_info() -> Result {
    let info = in_checkout("target/tool/ferrule-info");
    has_all("info-flag", &output_of(Command::new(&info).arg("--help"))?)?;
    let setup = format!(
        "mkdir -p dir/bin; cp '{}' dir/bin; cp '{}' dir
         mount -t tmpfs tmpfs /sys/class
         port=/sys/class/infiniband/card/ports/1; mkdir -p $port/gids; echo fe80::1 >$port/gids/0",
        info.display(),
        in_checkout("tests/compatibility/ferrule.manifest").display()
    );
    // The directory holds no library, which is the problem that gives those keys.
    let host = r#"dir/bin/ferrule-info --json --open-mpi /usr/bin || [ $? = 1 ]"#;
    let host = Job::new(Stock).installed("true").private_shm("size=64m").setup(&setup).driver(host);
    has_keys("info-key", &host.prints("\"version\": \"0.1.0\"").run()?.dir.join("stdout"))?;
    let survey = Job::new(Mx).installed(&info.to_string_lossy());
    let survey = survey.args(&["--json", "--timeout", "60"]).run()?;
    has_keys("survey-key", &survey.dir.join("stdout"))
}

/// That release's results are reported as it reported them, and a run with all its flags adds to them.
fn bench() -> Result {
    let out = in_checkout(format!("target/jobs/old-results-{}", std::process::id()));
    fs::create_dir_all(&out)?;
    fs::copy(in_checkout("tests/compatibility/results.json"), out.join("results.json"))?;
    let run = |flags: &str| {
        let flags = format!("BENCH=--out {} {flags}", out.display());
        make(&["bench", "BENCH_PEER=", &flags])
    };
    has_all("bench-flag", &run("--help")?)?;
    let report = run("--report-only")?;
    for row in stored("bench-row") {
        ensure!(report.contains(row), "{row} is not in\n{report}");
    }
    run("--update --suites curve --figures lat_8 --places shm --contenders stock,portals4 \
         --add big=mx:btl_mx_eager_limit=32k --rounds 1 --mpirun /usr/bin/mpirun --verbose")?;
    let report = fs::read_to_string(out.join("results.md"))?;
    for part in ["Suite `yardstick`", "Suite `curve`", "big@"] {
        ensure!(report.contains(part), "{part} is not in\n{report}");
    }
    has_keys("bench-key", &out.join("results.json"))?;
    Ok(fs::remove_dir_all(out)?)
}

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial("compatibility::symbols", symbols),
        trial("compatibility::makefile", makefile),
        trial("compatibility::ferrule_info", ferrule_info),
        trial("compatibility::bench", bench),
    ];
    for ompi in OpenMpi::BOTH {
        trials.push(trial(format!("compatibility::{ompi}::ompi_info"), move || ompi_info(ompi)));
        let job = |(name, line): (_, Line)| {
            line.variables().trial(format!("compatibility::{ompi}::{name}"))
        };
        trials.extend(lines(ompi).map(job));
    }
    trials.extend(lines(V4).map(|(name, line)| {
        trial(format!("soak::compatibility::reads::{name}"), move || line.reads_every_parameter())
    }));
    trials.extend(verbs());
    trials
}
