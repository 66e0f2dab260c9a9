//! Under `mpirun`: the path, latency and bandwidth between every two ranks.
//!
//! Any pair may be broken, so nothing here is collective and every wait has a deadline.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::machine::host_name;
use crate::mpi::Mpi;

const GREETING: i32 = 0;
const ECHO: i32 = 1;
const FINDINGS: i32 = 2;
const LONG: usize = 1 << 20;
/// How much worse than the median of its kind a slow pair is.
const SLOW_FACTOR: f64 = 2.0;
/// The microseconds and MB/s beyond which a link is slow whatever the other pairs do: some ten times
/// the usual latency, and a fraction of the bandwidth of the slowest common hardware.
const SLOW_LINKS: [(&str, f64, f64); 4] =
    [("shm", 10.0, 500.0), ("rc", 30.0, 300.0), ("ud", 30.0, 300.0), ("tcp", 300.0, 50.0)];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    Slow,
    Broken,
    /// Neither rank could tell rank 0.
    Unknown,
}

#[derive(Clone, Serialize, Deserialize)]
struct Measures {
    /// Ferrule's links that carried the traffic; none if Open MPI's own did.
    path: Vec<String>,
    latency_us: f64,
    mbytes_per_second: f64,
}

#[derive(Serialize)]
struct Pair {
    ranks: [usize; 2],
    hosts: [Option<String>; 2],
    verdict: Verdict,
    #[serde(flatten)]
    measures: Option<Measures>,
}

impl Pair {
    fn is_local(&self) -> bool {
        self.hosts[0] == self.hosts[1]
    }

    /// A path that is not Ferrule's is held to shared memory's bounds, or between hosts to TCP's.
    fn is_slow_for_its_link(&self) -> bool {
        let Some(found) = &self.measures else { return false };
        let usual = SLOW_LINKS[if self.is_local() { 0 } else { 3 }];
        let link = SLOW_LINKS.into_iter().rfind(|link| found.path.iter().any(|it| it == link.0));
        let (_, latency, bandwidth) = link.unwrap_or(usual);
        found.latency_us > latency || found.mbytes_per_second < bandwidth
    }
}

#[derive(Serialize)]
pub struct Survey {
    pml: String,
    pairs: Vec<Pair>,
}

/// What one rank found, by peer.
#[derive(Serialize, Deserialize)]
struct Findings {
    hosts: BTreeMap<usize, String>,
    measures: BTreeMap<usize, Measures>,
}

/// Every rank takes part; rank 0 gets the result.
pub fn survey(mpi: &Mpi, patience: Duration) -> Result<Option<Survey>> {
    let hosts = greet(mpi, patience);
    let mut measures = BTreeMap::new();
    for round in 0..mpi.size {
        let peer = partner(mpi.rank, round, mpi.size);
        if peer != mpi.rank && hosts.contains_key(&peer) {
            measures.extend(measure(mpi, peer, 2 * patience).map(|found| (peer, found)));
        }
    }
    let own = Findings { hosts, measures };
    let deadline = || Instant::now() + 3 * patience;
    if mpi.rank != 0 {
        mpi.wait(mpi.send(serde_json::to_vec(&own)?, 0, FINDINGS), deadline());
        return Ok(None);
    }
    let mut all = BTreeMap::new();
    for &peer in own.hosts.keys().skip(1) {
        let room = vec![b' '; 512 * mpi.size];
        if let Some(text) = mpi.wait(mpi.receive(room, peer, FINDINGS), deadline()) {
            all.insert(peer, serde_json::from_slice(&text)?);
        }
    }
    all.insert(0, own);
    Ok(Some(Survey::new(&all, mpi.size, &mpi.pml)))
}

/// Over `size` rounds, each two ranks meet once.
fn partner(rank: usize, round: usize, size: usize) -> usize {
    (size + round - rank) % size
}

/// The host of each rank that answers, this one included.
fn greet(mpi: &Mpi, patience: Duration) -> BTreeMap<usize, String> {
    let peers = (0..mpi.size).filter(|&peer| peer != mpi.rank);
    let begin = |peer| {
        let sent = mpi.send(host_name().into(), peer, GREETING);
        (peer, sent, mpi.receive(vec![b' '; 256], peer, GREETING))
    };
    let greetings: Vec<_> = peers.map(begin).collect();
    let deadline = Instant::now() + patience;
    let answers = greetings.into_iter().filter_map(|(peer, sent, answer)| {
        let name = mpi.wait(sent, deadline).and(mpi.wait(answer, deadline))?;
        Some((peer, String::from_utf8_lossy(&name).trim().to_owned()))
    });
    answers.chain([(mpi.rank, host_name())]).collect()
}

fn measure(mpi: &Mpi, peer: usize, patience: Duration) -> Option<Measures> {
    let before = mpi.bytes_sent();
    let short = echo(mpi, peer, 8, 100, patience)?;
    let long = echo(mpi, peer, LONG, 1, patience)?;
    let used = mpi.bytes_sent().into_iter().filter(|(link, sent)| *sent > before[link]);
    Some(Measures {
        path: used.map(|(link, _)| link.into()).collect(),
        latency_us: short * 1e6,
        mbytes_per_second: LONG as f64 / long / 1e6,
    })
}

/// Seconds one way, in the best of several batches; nothing if the peer is silent or data is wrong.
fn echo(mpi: &Mpi, peer: usize, len: usize, trips: u32, patience: Duration) -> Option<f64> {
    let pattern = |rank: usize| (0..len).map(|at| ((at + rank) % 251) as u8).collect::<Vec<_>>();
    let (mut outgoing, mut incoming) = (pattern(mpi.rank), vec![0; len]);
    let mut best = Duration::MAX;
    for _ in 0..8 {
        let start = Instant::now();
        for step in 0..2 * trips {
            if (step % 2 == 0) == (mpi.rank < peer) {
                outgoing = mpi.wait(mpi.send(outgoing, peer, ECHO), start + patience)?;
            } else {
                incoming = mpi.wait(mpi.receive(incoming, peer, ECHO), start + patience)?;
            }
        }
        best = best.min(start.elapsed());
    }
    (incoming == pattern(peer)).then(|| best.as_secs_f64() / f64::from(2 * trips))
}

impl Survey {
    fn new(all: &BTreeMap<usize, Findings>, size: usize, pml: &str) -> Self {
        let host = |rank| all.values().find_map(|found| found.hosts.get(&rank).cloned());
        let pair = |low, high| {
            let views: Vec<_> = [(low, high), (high, low)]
                .iter()
                .filter_map(|(own, peer)| Some(all.get(own)?.measures.get(peer)))
                .collect();
            let (verdict, measures) = match views.first() {
                None => (Verdict::Unknown, None),
                Some(_) if views.iter().any(Option::is_none) => (Verdict::Broken, None),
                Some(first) => (Verdict::Ok, first.cloned()),
            };
            Pair { ranks: [low, high], hosts: [low, high].map(host), verdict, measures }
        };
        let ranks = (0..size).flat_map(|low| (low + 1..size).map(move |high| (low, high)));
        let pairs = ranks.map(|(low, high)| pair(low, high)).collect();
        let mut survey = Self { pml: pml.into(), pairs };
        survey.mark_slow_pairs();
        survey
    }

    /// Pairs within a host are compared with each other, and so are those between hosts.
    fn mark_slow_pairs(&mut self) {
        for pair in self.pairs.iter_mut().filter(|pair| pair.is_slow_for_its_link()) {
            pair.verdict = Verdict::Slow;
        }
        let costs: [fn(&Measures) -> f64; 2] =
            [|found| found.latency_us, |found| 1.0 / found.mbytes_per_second];
        for (cost, local) in costs.into_iter().flat_map(|cost| [(cost, false), (cost, true)]) {
            let kind = self.pairs.iter_mut().filter(|it| it.is_local() == local);
            let mut kind: Vec<_> = kind
                .filter_map(|it| Some((cost(it.measures.as_ref()?), &mut it.verdict)))
                .collect();
            kind.sort_by(|a, b| a.0.total_cmp(&b.0));
            let Some(&(median, _)) = kind.get(kind.len().saturating_sub(1) / 2) else { continue };
            for (_, verdict) in kind.into_iter().filter(|(cost, _)| *cost > SLOW_FACTOR * median) {
                *verdict = Verdict::Slow;
            }
        }
    }

    pub fn has_broken_pair(&self) -> bool {
        self.pairs.iter().any(|pair| matches!(pair.verdict, Verdict::Broken | Verdict::Unknown))
    }
}

impl Display for Survey {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if self.pairs.is_empty() {
            return writeln!(
                out,
                "One rank makes no pair; start two or more, or run without mpirun."
            );
        }
        writeln!(out, "The job runs on pml/{}.", self.pml)?;
        writeln!(out, "{:<20} {:<20} {:<14} {:>10} {:>8}", "rank", "rank", "path", "µs", "MB/s")?;
        for pair in &self.pairs {
            for (rank, host) in pair.ranks.iter().zip(&pair.hosts) {
                write!(out, "{:<20} ", format!("{rank} on {}", host.as_deref().unwrap_or("?")))?;
            }
            if let Some(Measures { path, latency_us, mbytes_per_second }) = &pair.measures {
                let path = if path.is_empty() { "not Ferrule".into() } else { path.join("+") };
                write!(out, "{path:<14} {latency_us:>10.2} {mbytes_per_second:>8.0}")?;
            }
            let mark = match pair.verdict {
                Verdict::Ok => "",
                Verdict::Slow => "  SLOW",
                Verdict::Broken => "BROKEN: no answer, or wrong data",
                Verdict::Unknown => "UNKNOWN: neither rank reaches rank 0",
            };
            writeln!(out, "{mark}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_two_ranks_meet_in_the_same_round() {
        for (size, rank) in (1..9).flat_map(|size| (0..size).map(move |rank| (size, rank))) {
            let mut met: Vec<_> = (0..size).map(|round| partner(rank, round, size)).collect();
            assert!(met.iter().enumerate().all(|(round, &it)| partner(it, round, size) == rank));
            met.sort_unstable();
            assert!(met.into_iter().eq(0..size));
        }
    }

    #[test]
    fn the_only_pair_is_judged_by_its_link() {
        let verdict = |path: &[&str], latency_us, mbytes_per_second| {
            let path = path.iter().map(ToString::to_string).collect();
            let measures = Measures { path, latency_us, mbytes_per_second };
            let findings = |peer| Findings {
                hosts: [(0, "a".into()), (1, "b".into())].into(),
                measures: [(peer, measures.clone())].into(),
            };
            Survey::new(&[(0, findings(1)), (1, findings(0))].into(), 2, "ferrule").pairs[0].verdict
        };
        assert_eq!(verdict(&["pml", "tcp"], 60.0, 110.0), Verdict::Ok);
        assert_eq!(verdict(&["pml", "rc"], 60.0, 9000.0), Verdict::Slow);
        assert_eq!(verdict(&["tcp"], 60.0, 11.0), Verdict::Slow);
        assert_eq!(verdict(&[], 3979.0, 110.0), Verdict::Slow);
    }

    #[test]
    fn slow_broken_and_unreported_pairs_are_told_apart() {
        let findings = |peers: &[(usize, f64)]| {
            let measures =
                |latency_us| Measures { path: vec![], latency_us, mbytes_per_second: 900.0 };
            Findings {
                hosts: (0..5).map(|rank| (rank, rank.to_string())).collect(),
                measures: peers.iter().map(|&(peer, latency)| (peer, measures(latency))).collect(),
            }
        };
        let all = [[(1, 10.0), (2, 11.0)], [(0, 10.0), (2, 50.0)], [(0, 11.0), (1, 50.0)]];
        let survey =
            Survey::new(&all.iter().map(|it| findings(it)).enumerate().collect(), 5, "ob1");
        let verdict = |ranks| survey.pairs.iter().find(|it| it.ranks == ranks).unwrap().verdict;
        assert_eq!(
            [[0, 1], [0, 2], [1, 2], [0, 3], [3, 4]].map(verdict),
            [Verdict::Ok, Verdict::Ok, Verdict::Slow, Verdict::Broken, Verdict::Unknown]
        );
    }
}
