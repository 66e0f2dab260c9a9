//! Where a job's ranks are: on this host, on hosts made of namespaces, or on a cluster's.

use std::fmt::{self, Display};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use crate::in_checkout;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    Shm,
    Tcp,
    /// The hosts that `--hosts` names.
    #[value(skip)]
    Cluster,
}

impl Place {
    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Tcp => "tcp",
            Self::Cluster => "cluster",
        }
    }

    /// One of these links of Ferrule's has to carry the traffic.
    pub fn links(self) -> &'static [&'static str] {
        match self {
            Self::Shm => &["shm"],
            Self::Tcp => &["tcp"],
            Self::Cluster => &["shm", "rc", "ud", "tcp"],
        }
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Shm => "shared memory",
            Self::Tcp => "TCP between hosts",
            Self::Cluster => "the cluster",
        }
    }
}

/// A host of a cluster, written `NAME:CORES` as for `mpirun`.
#[derive(Clone)]
pub struct Host {
    name: String,
    pub cores: usize,
}

impl FromStr for Host {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, cores) = text.split_once(':').unwrap_or((text, "1"));
        let plain = !name.is_empty() && !name.contains(char::is_whitespace);
        let cores = cores.parse().ok().filter(|&cores| cores > 0 && plain);
        Ok(Self { name: name.into(), cores: cores.context("expected NAME:CORES, as in n01:64")? })
    }
}

impl Display for Host {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}:{}", self.name, self.cores)
    }
}

/// The hosts of `bench/hosts`, kept up for many jobs by a process that waits on the first one.
pub struct Network {
    holder: Child,
    /// What tells `mpirun` how to reach the other hosts.
    environment: Vec<String>,
    hosts: usize,
}

impl Network {
    /// Two hosts have a cable between them, unless they are to have a `bridge` as more do.
    pub fn new(hosts: usize, bridge: bool) -> Result<Self> {
        let mut holder = Command::new(in_checkout("bench/hosts"))
            .env("BRIDGE", u8::from(bridge).to_string())
            .arg(hosts.to_string())
            .args(["sh", "-c", "env | grep '_MCA_plm_'; echo up; exec cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot run bench/hosts")?;
        let lines = BufReader::new(holder.stdout.take().context("no pipe")?).lines();
        let mut network = Self { holder, environment: Vec::new(), hosts };
        for line in lines {
            match line? {
                line if line == "up" => return Ok(network),
                setting => network.environment.push(setting),
            }
        }
        bail!("cannot make {hosts} hosts out of namespaces here; use --places shm")
    }

    /// What goes before a command to run it on the first host.
    pub fn prefix(&self) -> Vec<String> {
        let enter = format!("nsenter -t {} --net --mount --uts --ipc env", self.holder.id());
        enter.split(' ').map(String::from).chain(self.environment.iter().cloned()).collect()
    }

    /// The argument of `--host`, for one rank on each.
    pub fn host_list(&self) -> String {
        (3..=self.hosts).fold("a,b".into(), |list, n| format!("{list},h{n}"))
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        // This closes its standard input, at which it ends.
        let _ = self.holder.wait();
    }
}
