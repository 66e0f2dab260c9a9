//! Many jobs in one boot of `tests/lab/rdma-vm`, each reported as a trial of its own.

use std::process::Command;
use std::sync::{Arc, OnceLock};

use libtest_mimic::Arguments;

use super::launch::Launch;
use super::{Job, Problem, Result, Trial, in_checkout, output_of, require_program, trial};

const BOOT_SECONDS: u32 = 300;

/// The first of its trials to run boots the guest, which runs in turn the jobs that the command
/// line selects. A job that changes the guest's network has to put it back.
#[derive(Default)]
#[must_use]
pub struct Guest {
    options: Vec<String>,
    setup: String,
    siw: bool,
    jobs: Vec<(String, Job)>,
}

fn is_selected(name: &str) -> bool {
    let (arguments, probe) = (Arguments::from_args(), trial(name, || Ok(())));
    !arguments.is_filtered_out(&probe) && !arguments.is_ignored(&probe)
}

impl Guest {
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds options of `rdma-vm`, such as `["-n", "pair"]`.
    pub fn options(mut self, options: &[&str]) -> Self {
        self.options.extend(options.iter().map(ToString::to_string));
        self
    }

    /// Adds shell code that runs once after the boot, under `bash -e`.
    pub fn setup(mut self, script: &str) -> Self {
        self.setup += &format!("{script}\n");
        self
    }

    /// Gives the guest one software iWARP device, `siw0`, in place of Soft-RoCE.
    pub fn siw(self) -> Self {
        Self { siw: true, ..self }.options(&["-n", "none"]).setup(
            r#"chroot /proc/1/root /sbin/modprobe -a crc32c_generic libcrc32c; insmod "$SIW"
            ip link add veth0 mtu 9000 up type veth peer name veth1; ip link set veth1 up
            ip addr add 10.77.0.1/24 dev veth0; rdma link add siw0 type siw netdev veth0"#,
        )
    }

    pub fn job(mut self, name: impl Into<String>, job: Job) -> Self {
        self.jobs.push((name.into(), job));
        self
    }

    pub fn trials(self) -> Vec<Trial> {
        let shared = Arc::new((self, OnceLock::new()));
        let trial_of = |(index, (name, _)): (usize, &(String, Job))| {
            let shared = Arc::clone(&shared);
            trial(name, move || {
                let (guest, verdicts) = &*shared;
                verdicts.get_or_init(|| guest.verdicts())[index].clone()
            })
        };
        shared.0.jobs.iter().enumerate().map(trial_of).collect()
    }

    fn verdicts(&self) -> Vec<Result> {
        let prepare = |(name, job): &(String, Job)| {
            if !is_selected(name) {
                return Err(Problem::Skipped("not selected".into()));
            }
            require_program("qemu-system-x86_64")?;
            job.prepare()
        };
        let launches: Vec<Result<Launch>> = self.jobs.iter().map(prepare).collect();
        let mut console = self.boot(&launches);
        // On a busy host QEMU itself can crash while booting. A job is never started twice.
        if !launches.iter().flatten().any(|launch| launch.dir.join("stdout").exists()) {
            console += &self.boot(&launches);
        }
        let judge = |((_, job), launch): (&(String, Job), Result<Launch>)| {
            let launch = launch?;
            let ended = launch.dir.join("status").exists();
            ensure!(ended, "the guest stopped before this job ended:\n{console}");
            job.judge(launch).map(drop)
        };
        self.jobs.iter().zip(launches).map(judge).collect()
    }

    /// Runs the jobs that are ready, and returns what the guest itself complained of.
    fn boot(&self, launches: &[Result<Launch>]) -> String {
        let mut script = format!("set -e\n{}set +e\n", self.setup);
        let mut limit = BOOT_SECONDS;
        for ((_, job), launch) in self.jobs.iter().zip(launches) {
            if let Ok(launch) = launch {
                script += &format!("{}\n", launch.command());
                limit += job.limit;
            }
        }
        if launches.iter().all(Result::is_err) {
            return String::new();
        }
        let mut vm = Command::new(in_checkout("tests/lab/rdma-vm"));
        vm.current_dir(in_checkout("")).args(["-w", "-t", &limit.to_string()]);
        if self.siw {
            match output_of(&mut Command::new(in_checkout("tests/lab/siw"))) {
                Ok(module) => vm.args(["-e", &format!("SIW={}", module.trim())]),
                Err(why) => return format!("{why:?}"),
            };
        }
        vm.args(["-e", "XDG_CACHE_HOME"]).args(&self.options).args(["bash", "-c", &script]);
        match vm.output() {
            Ok(output) => String::from_utf8_lossy(&output.stderr).into_owned(),
            Err(why) => why.to_string(),
        }
    }
}
