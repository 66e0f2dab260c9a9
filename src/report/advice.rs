//! What a job's counters suggest to its user.

#![forbid(unsafe_code)]

use super::Report;

/// Fewer events than this cost too little to mention.
const NOTABLE: u64 = 1000;

/// A link or front end, a counter, the counter that it is a share of, the percentage from which
/// that matters, and the advice.
const SHARES: [(&str, &str, &str, u64, &str); 5] = [
    (
        "pml",
        "stalls",
        "sent",
        5,
        "Many sends waited for room at their receivers. Post receives earlier, or raise pml_ferrule_short_recv_num.",
    ),
    (
        "shm",
        "stalls",
        "sent",
        20,
        "Senders often found shared memory full. Make room in /dev/shm, or raise pml_ferrule_ring_size.",
    ),
    (
        "shm",
        "through_inbox",
        "sent",
        50,
        "Most messages within a host had no ring of their own. Raise pml_ferrule_max_rings.",
    ),
    (
        "ud",
        "retransmissions",
        "sent",
        1,
        "The network loses or reorders datagrams. Check its flow control, or use rc.",
    ),
    (
        "rc",
        "registration_misses",
        "registration_hits",
        100,
        "Most long messages had to pin their memory. Reuse buffers, and leave mpi_leave_pinned on.",
    ),
];

pub fn give(report: &Report) -> Vec<String> {
    let mut advice = Vec::new();
    if report.links.is_empty() && report.front_ends.is_empty() {
        advice.push("Ferrule carried nothing. Run with --mca pml ferrule.".into());
    }
    if report.hosts == 1 && report.links.contains_key("tcp") && !report.links.contains_key("shm") {
        advice.push("The ranks share a host, yet used TCP. pml_ferrule_verbose 1 says why.".into());
    }
    for (name, part, whole, percent, words) in SHARES {
        let counters = report.links.get(name).or(report.front_ends.get(name));
        if counters.is_some_and(|it| it[part] >= NOTABLE && 100 * it[part] >= percent * it[whole]) {
            advice.push(words.into());
        }
    }
    if let Some(all) = report.waiting.last()
        && all.mean_seconds - all.least_seconds > (report.seconds / 5.0).max(0.1)
    {
        let rank = all.least_rank;
        advice.push(format!("The load is uneven: the others seem to wait for rank {rank}."));
    }
    advice
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn advice_takes_a_share_and_a_number() {
        let advice = |stalls, sent| {
            let front_ends = [("pml", [("stalls", stalls), ("sent", sent)].into())].into();
            give(&Report { front_ends, ..Report::default() })
        };
        assert!(advice(5000, 10_000)[0].contains("short_recv_num"));
        assert!(advice(5, 10).is_empty() && advice(5000, 1_000_000).is_empty());
        assert!(give(&Report::default())[0].contains("carried nothing"));
    }
}
