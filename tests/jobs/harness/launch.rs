//! Turns a job into a directory with a script, `job.sh`, that runs it on the host or in the guest.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use super::job::{Place, Program};
use super::{Job, OpenMpi, Problem, Result, Transport};
use super::{in_checkout, output_of, require_program, require_root};

/// A job that is ready to run.
pub(super) struct Launch {
    pub dir: PathBuf,
    pub mpirun: String,
}

impl Launch {
    /// The shell command that runs the job and leaves `stdout`, `stderr` and `status` behind.
    pub fn command(&self) -> String {
        let dir = quote(&text(&self.dir));
        format!("cd {dir}; bash job.sh </dev/null >stdout 2>stderr; echo $? >status")
    }

    pub fn run_here(&self) -> Result {
        output_of(Command::new("bash").arg("-c").arg(self.command())).map(drop)
    }
}

fn text(path: &Path) -> String {
    path.display().to_string()
}

fn quote(word: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "_-+=/.,:@".contains(c);
    if !word.is_empty() && word.chars().all(plain) {
        return word.into();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

fn join(words: &[String]) -> String {
    words.iter().map(|word| quote(word)).collect::<Vec<_>>().join(" ")
}

fn fresh_dir() -> Result<PathBuf> {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let name = format!("{}-{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
    let dir = in_checkout("target/jobs/run").join(name);
    if dir.exists() {
        fs::remove_dir_all(&dir)?;
    }
    fs::create_dir_all(&dir)?;
    Ok(dir)
}

impl Job {
    pub(super) fn prepare(&self) -> Result<Launch> {
        self.ompi.version()?;
        self.needs.iter().try_for_each(|make| make())?;
        let place = join(&self.place_words()?);
        let mpirun = join(&[self.mpirun_words(), self.rank_words()?].concat());
        let dir = fresh_dir()?;
        let script = format!(
            "cd {}\n\
             export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1\n\
             unset LD_LIBRARY_PATH # cargo's leads to another build of libferrule.so\n\
             export PATH=$PATH:/usr/sbin:/sbin\n\
             exec {place} bash -e driver.sh \\\n  {mpirun}\n",
            quote(&text(&dir)),
        );
        fs::write(dir.join("job.sh"), script)?;
        fs::write(dir.join("driver.sh"), format!("{}{}\n", self.setup, self.driver))?;
        for (name, contents) in &self.files {
            fs::write(dir.join(name), contents)?;
        }
        Ok(Launch { dir, mpirun })
    }

    fn place_words(&self) -> Result<Vec<String>> {
        let mut words = vec![text(&in_checkout("tests/lab/limited")), self.limit.to_string()];
        words.extend(self.ompi.prefix());
        match self.place {
            Place::Local => {}
            Place::PrivateShm => {
                require_root("a mount namespace")?;
                words.extend(["unshare".into(), "--mount".into()]);
            }
            Place::TwoHosts => {
                require_root("two-hosts").and(require_program("ip"))?;
                words.push(text(&in_checkout("tests/lab/two-hosts")));
            }
        }
        Ok(words)
    }

    fn selection(&self) -> &'static [(&'static str, &'static str)] {
        match (self.transport, self.ompi) {
            (Transport::Mx, _) => &[("btl", "self,mx"), ("btl_mx_summary", "1")],
            (Transport::Mvapi, _) => &[("btl", "self,mvapi"), ("btl_mvapi_summary", "1")],
            (Transport::Ofud, _) => &[("btl", "self,ofud"), ("btl_ofud_summary", "1")],
            (Transport::Pml, _) => &[("pml", "ferrule"), ("pml_ferrule_summary", "1")],
            (Transport::Portals4, _) => {
                &[("mtl", "portals4"), ("btl", "self,mx"), ("mtl_portals4_summary", "1")]
            }
            (Transport::Stock, _) if self.place == Place::TwoHosts => &[("btl", "self,tcp")],
            (Transport::Stock, OpenMpi::V4) => &[("btl", "self,vader")],
            (Transport::Stock, _) => &[("btl", "self,sm")],
        }
    }

    fn mpirun_words(&self) -> Vec<String> {
        let start = format!("mpirun --oversubscribe --bind-to none -n {}", self.ranks);
        let mut words: Vec<String> = start.split(' ').map(String::from).collect();
        if self.place == Place::TwoHosts {
            let hosts = format!("a:{},b:{}", self.ranks.div_ceil(2), (self.ranks / 2).max(1));
            words.extend(["--host".into(), hosts]);
        }
        // Jobs share few cores with each other, so their ranks yield even when they would fit.
        let mut mca = BTreeMap::from([("mpi_yield_when_idle", Some("1"))]);
        mca.extend(self.selection().iter().map(|&(name, value)| (name, Some(value))));
        mca.extend(self.mca.iter().map(|(name, value)| (name.as_str(), value.as_deref())));
        for (name, value) in mca {
            words.extend(value.into_iter().flat_map(|v| ["--mca", name, v].map(String::from)));
        }
        words.extend(self.mpirun_args.iter().cloned());
        words
    }

    /// The component path is for the ranks only: 5.0's `mpirun` would hand it to PMIx as well.
    fn rank_words(&self) -> Result<Vec<String>> {
        let mut words = vec!["env".to_owned()];
        let components = match &self.components {
            None if self.transport != Transport::Stock => Some(self.ompi.components()?),
            given => given.clone(),
        };
        if let Some(dir) = components {
            words.push(format!("OMPI_MCA_mca_base_component_path={}:SYSTEM_DEFAULT", text(&dir)));
        }
        words.extend(self.env.iter().chain(&self.wrapper).cloned());
        words.push(match &self.program {
            Some(Program::Compiled(name)) => text(&self.ompi.compile(name)?),
            Some(Program::Installed(name)) => require_program(name).map(|()| name.clone())?,
            None => return Err(Problem::Failed("the job has no program".into())),
        });
        words.extend(self.args.iter().cloned());
        Ok(words)
    }
}
