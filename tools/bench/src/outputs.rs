//! Reads figures and proofs out of what the programs print.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

pub type Values = BTreeMap<String, f64>;

/// The `name value` lines of our own programs.
pub fn pairs(stdout: &str) -> Values {
    let pair = |line: &str| {
        let (name, value) = line.trim_end().split_once(' ')?;
        Some((name.to_owned(), value.parse().ok()?))
    };
    stdout.lines().filter_map(pair).collect()
}

/// NetPIPE's output file. Its column of times is too coarse, so they come from the rates, which
/// are in units of 2^20 bits a second.
pub fn netpipe(file: &str) -> Values {
    let row = |line: &str| {
        let mut columns = line.split_whitespace().map(|text| text.parse::<f64>().ok());
        let (bytes, rate) = (columns.next()??, columns.next()??);
        Some((format!("netpipe_{bytes}"), bytes * 8.0 / (rate * 1_048_576.0) * 1e6))
    };
    file.lines().filter_map(row).collect()
}

/// All instructions in uncompressed callgrind profiles, and those in Ferrule's library and shims.
pub fn callgrind(profiles: &str) -> (f64, f64) {
    let (mut total, mut ours, mut in_ferrule) = (0.0, 0.0, false);
    let mut lines = profiles.lines();
    while let Some(line) = lines.next() {
        if let Some(object) = line.strip_prefix("ob=") {
            let names = ["ferrule.so", "/mca_btl_mx.so", "/mca_mtl_portals4.so"];
            in_ferrule = names.iter().any(|name| object.ends_with(name));
        } else if line.starts_with("calls=") {
            lines.next(); // the callee's cost, which is listed again under its own name
        } else if line.starts_with(|c: char| c.is_ascii_digit()) {
            let cost = line.split(' ').nth(1).and_then(|text| text.parse().ok()).unwrap_or(0.0);
            total += cost;
            ours += if in_ferrule { cost } else { 0.0 };
        }
    }
    (total, ours)
}

/// Checks by the summary lines that every rank both sent and received on one of these links.
pub fn prove_traffic(stderr: &str, links: &[&str], ranks: usize) -> Result<()> {
    for rank in 0..ranks {
        let busy = |link: &&str| {
            let head = format!("ferrule: summary rank={rank} link={link} ");
            let line = stderr.split_once(&head).and_then(|(_, rest)| rest.lines().next());
            let counters = pairs(&line.unwrap_or("").replace(' ', "\n").replace('=', " "));
            let counted = |name| counters.get(name).is_some_and(|&count| count > 0.0);
            counted("sent") && counted("received")
        };
        ensure!(links.iter().any(busy), "rank {rank} counted no traffic on {}", links.join(" or "));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn traffic_is_proved_only_by_every_ranks_counters() {
        let stderr = "ferrule: summary rank=0 link=shm sent=5 bytes_sent=9 received=4\n\
                      ferrule: summary rank=0 link=tcp sent=0 bytes_sent=9 received=4\n";
        assert!(prove_traffic(stderr, &["tcp", "shm"], 1).is_ok());
        assert!(prove_traffic(stderr, &["shm"], 2).is_err());
        assert!(prove_traffic(stderr, &["tcp"], 1).is_err());
    }

    #[test]
    fn a_callees_instructions_count_once_and_in_its_own_object() {
        let profile = "ob=/lib/libmpi.so\nfn=MPI_Send\n0 10\ncob=/t/libferrule.so\ncfn=send\n\
                       calls=1 3\n0 7\n0 2\n\nob=/t/libferrule.so\nfn=send\n3 7\ntotals: 19\n";
        assert_eq!(callgrind(profile), (19.0, 7.0));
    }

    #[test]
    fn netpipes_times_come_from_its_rates() {
        assert_eq!(netpipe("  131072 1000.0   0.00100000\n")["netpipe_131072"], 1000.0);
    }
}
