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

pub fn hpcc(report: &str) -> Result<Values> {
    let summary = pairs(&report.replace('=', " "));
    ensure!(summary.get("Success") == Some(&1.0), "hpcc did not report Success=1");
    let figures = [
        ("random_access_gups", "MPIRandomAccess_GUPs", 1e3),
        ("fft_gflops", "MPIFFT_Gflops", 1.0),
        ("ring_lat", "RandomlyOrderedRingLatency_usec", 1.0),
        ("ring_gbytes", "RandomlyOrderedRingBandwidth_GBytes", 1.0),
    ];
    let read =
        |&(name, key, scale): &(&str, &str, f64)| Some((name.into(), summary.get(key)? * scale));
    Ok(figures.iter().filter_map(read).collect())
}

/// Microseconds a step, from `Loop time of 0.1 on 2 procs for 5000 steps`.
pub fn lammps(stdout: &str) -> Values {
    let step = |line: &str| {
        let words: Vec<_> = line.strip_prefix("Loop time of ")?.split(' ').collect();
        let (seconds, steps): (f64, f64) = (words[0].parse().ok()?, words.get(5)?.parse().ok()?);
        Some(("lammps_step".to_owned(), seconds / steps * 1e6))
    };
    stdout.lines().filter_map(step).collect()
}

/// All instructions in uncompressed callgrind profiles, and those in Ferrule's library and shims.
pub fn callgrind(profiles: &str) -> (f64, f64) {
    let (mut total, mut ours, mut in_ferrule) = (0.0, 0.0, false);
    let mut lines = profiles.lines();
    while let Some(line) = lines.next() {
        if let Some(object) = line.strip_prefix("ob=") {
            let names = ["/libferrule.so", "/mca_btl_mx.so", "/mca_mtl_portals4.so"];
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

/// Checks by the summary lines that every rank both sent and received on a link.
pub fn prove_traffic(stderr: &str, link: &str, ranks: usize) -> Result<()> {
    for rank in 0..ranks {
        let head = format!("ferrule: summary rank={rank} link={link} ");
        let line = stderr.split_once(&head).and_then(|(_, rest)| rest.lines().next());
        let counters = pairs(&line.unwrap_or("").replace(' ', "\n").replace('=', " "));
        let counted = |name| counters.get(name).is_some_and(|&count| count > 0.0);
        ensure!(counted("sent") && counted("received"), "rank {rank} counted no traffic on {link}");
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
        assert!(prove_traffic(stderr, "shm", 1).is_ok());
        assert!(prove_traffic(stderr, "shm", 2).is_err());
        assert!(prove_traffic(stderr, "tcp", 1).is_err());
    }

    #[test]
    fn a_callees_instructions_count_once_and_in_its_own_object() {
        let profile = "ob=/lib/libmpi.so\nfn=MPI_Send\n0 10\ncob=/t/libferrule.so\ncfn=send\n\
                       calls=1 3\n0 7\n0 2\n\nob=/t/libferrule.so\nfn=send\n3 7\ntotals: 19\n";
        assert_eq!(callgrind(profile), (19.0, 7.0));
    }

    #[test]
    fn the_real_programs_figures_are_read() {
        assert_eq!(netpipe("  131072 1000.0   0.00100000\n")["netpipe_131072"], 1000.0);
        let log = "Loop time of 0.5 on 2 procs for 5000 steps with 108 atoms\n";
        assert_eq!(lammps(log)["lammps_step"], 100.0);
        assert_eq!(hpcc("Success=1\nMPIFFT_Gflops=2.5\n").unwrap()["fft_gflops"], 2.5);
        assert!(hpcc("Success=0\nMPIFFT_Gflops=2.5\n").is_err());
    }
}
