//! Why a peer is dialled, and with what patience.

#![forbid(unsafe_code)]

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ferrule_proto::tcp::handshake::Identity;
use ferrule_proto::tcp::paths::Plan;
use ferrule_proto::tcp::race::Race;
use ferrule_proto::tcp::record::Seed;
use ferrule_proto::tcp::streams::Grade;

use super::Config;
use super::stream::StreamId;

/// How long a connect may take on a path that is known: until the second SYN is overdue.
const KNOWN_PATH_LIMIT: Duration = Duration::from_millis(1500);

/// How to reach a peer. The helper thread cannot ask the launcher.
pub struct Contact {
    pub identity: Identity,
    pub seed: Option<Seed>,
    pub plan: Plan,
}

pub struct Dial {
    pub contact: Arc<Contact>,
    pub goal: Goal,
}

#[derive(Clone, Copy, Debug)]
pub enum Goal {
    Connect,
    /// A stream on each path that is as fast as the best.
    Bond,
    /// One more stream on the path to this address.
    Extra(IpAddr),
    Resume(Resume),
}

/// A new connection for a stream.
#[derive(Clone, Copy, Debug)]
pub struct Resume {
    pub stream: StreamId,
    /// Tells this request from later ones.
    pub ticket: u64,
    pub grade: Grade,
    pub reason: Reason,
    /// The address that the reason is about.
    pub address: IpAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// It is given up after `patience` without an answer, or after so many refusals.
    Broken { patience: Duration, refusals: u32 },
    /// The present connection stays in use meanwhile.
    Silent,
    /// The path on which it began may work again.
    Home,
}

impl Dial {
    pub fn race(&self, config: &Config, now: Duration) -> Race {
        let mut plan = self.contact.plan.clone();
        let (paths, once) = (&mut plan.paths, (1, Duration::ZERO));
        let (attempts, outage_limit) = match self.goal {
            Goal::Connect | Goal::Bond => (config.retries, config.outage_limit()),
            Goal::Extra(address) | Goal::Resume(Resume { reason: Reason::Home, address, .. }) => {
                paths.sort_by_key(|path| path.to.ip() != address);
                paths.truncate(1);
                once
            }
            Goal::Resume(Resume { reason: Reason::Silent, address, .. }) => {
                paths.sort_by_key(|path| path.to.ip() == address);
                once
            }
            Goal::Resume(Resume {
                reason: Reason::Broken { patience, refusals }, address, ..
            }) => {
                paths.sort_by_key(|path| path.to.ip() != address);
                (refusals, patience / refusals)
            }
        };
        Race::new(&plan, attempts, outage_limit, now)
    }

    /// How long one connect may take.
    pub fn connect_limit(&self, config: &Config) -> Option<Duration> {
        match self.goal {
            Goal::Connect | Goal::Bond => config.connect_limit(),
            Goal::Extra(_) | Goal::Resume(_) => Some(KNOWN_PATH_LIMIT),
        }
    }
}
