//! The description of one `mpirun` job and of what is expected of it.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;

use super::{OpenMpi, Outcome, Result, Trial, trial};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Mx,
    Mvapi,
    Ofud,
    /// `--mca pml ferrule`, and nothing else.
    Pml,
    /// The MTL, with mx beside it for windows. The PML stands in for it, unless the job names cm.
    Portals4,
    /// Open MPI's own shared memory, or its TCP on two hosts, with no Ferrule on the component path.
    Stock,
}

impl Display for Transport {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Local,
    PrivateShm,
    TwoHosts,
}

#[derive(Clone)]
pub(super) enum Program {
    Compiled(String),
    Installed(String),
}

type Check = Arc<dyn Fn(&Outcome) -> Result + Send + Sync>;

/// By default: two ranks of Open MPI 4.1 on this host, which must end within two minutes with
/// status 0, nothing on standard error, and traffic on the transport's link.
#[derive(Clone)]
#[must_use]
pub struct Job {
    pub(super) transport: Transport,
    pub(super) ompi: OpenMpi,
    pub(super) ranks: usize,
    pub(super) place: Place,
    pub(super) program: Option<Program>,
    pub(super) args: Vec<String>,
    /// `None` removes a parameter that the transport would set.
    pub(super) mca: BTreeMap<String, Option<String>>,
    pub(super) mpirun_args: Vec<String>,
    pub(super) env: Vec<String>,
    pub(super) wrapper: Vec<String>,
    pub(super) components: Option<PathBuf>,
    pub(super) files: Vec<(String, String)>,
    pub(super) needs: Vec<fn() -> Result>,
    pub(super) setup: String,
    pub(super) driver: String,
    pub(super) limit: u32,
    pub(super) links: Option<Vec<String>>,
    pub(super) must_fail: bool,
    pub(super) may_fail_with: Option<String>,
    pub(super) messages: Vec<String>,
    pub(super) noisy: bool,
    pub(super) checks: Vec<Check>,
}

fn strings(items: &[&str]) -> impl Iterator<Item = String> {
    items.iter().map(ToString::to_string)
}

impl Job {
    pub fn new(transport: Transport) -> Self {
        Self {
            transport,
            ompi: OpenMpi::V4,
            ranks: 2,
            place: Place::Local,
            program: None,
            args: Vec::new(),
            mca: BTreeMap::new(),
            mpirun_args: Vec::new(),
            env: Vec::new(),
            wrapper: Vec::new(),
            components: None,
            files: Vec::new(),
            needs: Vec::new(),
            setup: String::new(),
            driver: r#"exec "$@""#.into(),
            limit: 120,
            links: None,
            must_fail: false,
            may_fail_with: None,
            messages: Vec::new(),
            noisy: false,
            checks: Vec::new(),
        }
    }

    pub fn transport(&self) -> Transport {
        self.transport
    }

    pub fn ompi(self, ompi: OpenMpi) -> Self {
        Self { ompi, ..self }
    }

    pub fn ranks(self, ranks: usize) -> Self {
        Self { ranks, ..self }
    }

    /// Runs `tests/programs/NAME.c`, compiled for the job's Open MPI.
    pub fn program(self, name: &str) -> Self {
        Self { program: Some(Program::Compiled(name.into())), ..self }
    }

    /// Runs an installed program; the trial is skipped if the host lacks it.
    pub fn installed(self, program: &str) -> Self {
        Self { program: Some(Program::Installed(program.into())), ..self }
    }

    /// Adds arguments for the program.
    pub fn args(mut self, args: &[&str]) -> Self {
        self.args.extend(strings(args));
        self
    }

    /// Sets an MCA parameter, replacing any earlier value and the transport's own.
    pub fn mca(mut self, name: &str, value: impl Display) -> Self {
        self.mca.insert(name.into(), Some(value.to_string()));
        self
    }

    /// What the parameters of the job's component start with.
    pub fn prefix(&self) -> String {
        match self.transport {
            Transport::Pml => "pml_ferrule_".into(),
            Transport::Portals4 => "mtl_portals4_".into(),
            btl => format!("btl_{btl}_"),
        }
    }

    pub fn mcas(self, settings: &[(&str, &str)]) -> Self {
        settings.iter().fold(self, |job, (name, value)| job.mca(name, value))
    }

    /// Leaves out a parameter that the harness would set, such as `btl`.
    pub fn without_mca(mut self, name: &str) -> Self {
        self.mca.insert(name.into(), None);
        self
    }

    pub fn mpirun_args(mut self, args: &[&str]) -> Self {
        self.mpirun_args.extend(strings(args));
        self
    }

    /// Sets a variable for the ranks only.
    pub fn env(mut self, name: &str, value: impl Display) -> Self {
        self.env.push(format!("{name}={value}"));
        self
    }

    /// Starts each rank through this command, inside any wrapper given earlier.
    pub fn wrapper(mut self, command: &[&str]) -> Self {
        self.wrapper.extend(strings(command));
        self
    }

    /// Runs shell code in each rank's process before the program; `$RANK` is its rank.
    pub fn in_each_rank(self, script: &str) -> Self {
        let script = format!("RANK=$OMPI_COMM_WORLD_RANK\n{script}\nexec \"$@\"");
        self.wrapper(&["bash", "-ec", &script, "rank"])
    }

    /// Loads Ferrule from this directory in place of the build for the job's Open MPI.
    pub fn components(self, dir: impl Into<PathBuf>) -> Self {
        Self { components: Some(dir.into()), ..self }
    }

    /// Puts a file into the job's working directory, which is otherwise empty.
    pub fn file(mut self, name: &str, contents: impl Into<String>) -> Self {
        self.files.push((name.into(), contents.into()));
        self
    }

    /// Has `make` run on the host before the job does.
    pub fn needs(mut self, make: fn() -> Result) -> Self {
        self.needs.push(make);
        self
    }

    /// Runs in `tests/lab/two-hosts` after `setup`, with the first half of the ranks on host `a`.
    pub fn two_hosts(self, setup: &str) -> Self {
        Self { place: Place::TwoHosts, ..self }.setup(setup)
    }

    /// Runs in a mount namespace with an empty `/dev/shm`, mounted with `options` (`size=4m`).
    pub fn private_shm(self, options: &str) -> Self {
        let mount = format!("mount -t tmpfs -o mode=1777,{options} tmpfs /dev/shm");
        Self { place: Place::PrivateShm, ..self }.setup(&mount)
    }

    /// Adds shell code that runs under `bash -e` in the job's place, before `mpirun`.
    pub fn setup(mut self, script: &str) -> Self {
        self.setup += &format!("{script}\n");
        self
    }

    /// Shell code that starts the job itself: `"$@"` is the `mpirun` command. Its status counts.
    pub fn driver(self, script: &str) -> Self {
        Self { driver: script.into(), ..self }
    }

    /// Seconds until everything that the job started is killed, which fails the trial.
    pub fn limit(self, limit: u32) -> Self {
        Self { limit, ..self }
    }

    /// The links that must have carried traffic, in place of the transport's usual ones.
    /// With none, the job need print no summary.
    pub fn links(self, links: &[&str]) -> Self {
        Self { links: Some(strings(links).collect()), ..self }
    }

    /// The job must end in time with a status other than 0, and `message` on standard error.
    pub fn fails_with(self, message: &str) -> Self {
        Self { must_fail: true, ..self }.says(message)
    }

    /// The job must end in time, and either succeed, whatever it says and by whatever link, or fail
    /// with `message`.
    pub fn may_fail_with(self, message: &str) -> Self {
        Self { may_fail_with: Some(message.into()), ..self }
    }

    /// Standard error must contain `message`. In a job that succeeds, every line there must
    /// contain one of the messages.
    pub fn says(mut self, message: &str) -> Self {
        self.messages.push(message.into());
        self
    }

    /// Standard output must contain `text`.
    pub fn prints(self, text: &str) -> Self {
        let text = text.to_owned();
        self.check(move |outcome| {
            ensure!(outcome.stdout.contains(&text), "standard output lacks {text:?}");
            Ok(())
        })
    }

    /// The program writes to standard error by itself; Ferrule still may not.
    pub fn noisy(self) -> Self {
        Self { noisy: true, ..self }
    }

    /// For Open MPI 5.0 in the guest, which lacks the AVX that Debian 13's libpsm2 needs. Sessions
    /// open that library whichever PML is named.
    pub fn without_psm2(self) -> Self {
        self.mca("mtl", "^psm2,ofi")
    }

    /// Adds a check of the outcome. Its failure is reported with the command and the output.
    pub fn check(mut self, check: impl Fn(&Outcome) -> Result + Send + Sync + 'static) -> Self {
        self.checks.push(Arc::new(check));
        self
    }

    /// Runs the job now and applies every expectation.
    pub fn run(&self) -> Result<Outcome> {
        let launch = self.prepare()?;
        launch.run_here()?;
        self.judge(launch)
    }

    pub fn trial(self, name: impl Into<String>) -> Trial {
        trial(name, move || self.run().map(drop))
    }
}
