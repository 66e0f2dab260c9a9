//! Random traffic for a long time, with packets lost and ranks paused, and every byte verified.

use super::{Route, over_verbs};
use crate::cable::netem;
use crate::harness::*;

const LOSE_PACKETS: &str = "
    for host in a b; do
        ip netns exec $host nft 'add table inet loss
            add chain inet loss in { type filter hook input priority 0; }
            add rule inet loss in iifname eth0 numgen random mod 100 < 1 counter drop'
    done";

const PAUSE_RANKS: &str = r#"
    "$@" & launcher=$!
    while sleep 0.$((RANDOM % 9 + 1)); kill -0 $launcher 2>/dev/null; do
        pid=$(cat pid.* 2>/dev/null | shuf -n 1)
        kill -STOP $pid 2>/dev/null || continue
        sleep 0.$((RANDOM % 5))$((RANDOM % 10))
        kill -CONT $pid 2>/dev/null || true
        pauses=$((pauses + 1))
    done
    echo "${pauses:+paused ranks $pauses times}"
    wait $launcher"#;

/// `FERRULE_SOAK_SECONDS` replaces the usual length. The command `lost` proves that packets were.
fn endure(job: Job, usual_minutes: u32, lost: &str) -> Job {
    let given = std::env::var("FERRULE_SOAK_SECONDS").ok().and_then(|text| text.parse().ok());
    let seconds: u32 = given.unwrap_or(60 * usual_minutes);
    let job = suite(job, &["random", "--seconds", &seconds.to_string()]).limit(seconds + 600);
    let driver = format!("{PAUSE_RANKS}\n{lost} || echo 'no packet was lost' >&2");
    job.in_each_rank("echo $$ >pid.$RANK").driver(&driver).prints("paused")
}

/// Odd and even ranks are at the two ends of the lossy cable. A guest may stall for seconds, so
/// mvapi retries without end.
fn cabled(Route { name, job }: Route) -> Job {
    let device = format!("export OMPI_MCA_btl_{name}_if_include=rxe$((RANK % 2))");
    let job =
        job.ranks(3).mcas(&[("btl_mvapi_ib_retry_count", "7"), ("btl_mvapi_ib_timeout", "11")]);
    endure(job.in_each_rank(&device), 10, "tc -s qdisc show | grep -q 'dropped [1-9]'")
        .args(&["--scale", "0.05"])
}

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    // Each has a guest of its own, so that all four can run at once.
    for route in over_verbs() {
        let guest = Guest::new().options(&["-n", "pair"]).setup(&netem("loss 1%"));
        let name = format!("soak::survive::{}::endurance", route.name);
        trials.extend(guest.job(name, cabled(route)).trials());
    }
    for (transport, links) in [(Mx, &["shm", "tcp"][..]), (Portals4, &["shm", "tcp", "portals4"])] {
        let job = Job::new(transport).ranks(4).two_hosts(LOSE_PACKETS).links(links);
        let job = endure(job, 30, "nft list ruleset | grep -q 'packets [1-9]'");
        trials.push(job.trial(format!("soak::survive::{transport}::endurance")));
    }
    trials
}
