//! Random traffic for a long time, with packets lost and ranks paused, and every byte verified.

use crate::harness::*;

const LOSE_PACKETS: &str = "
    for host in a b; do
        ip netns exec $host nft 'add table inet loss
            add chain inet loss in { type filter hook input priority 0; }
            add rule inet loss in iifname eth0 numgen random mod 100 < 1 drop'
    done";

const PAUSE_RANKS: &str = r#"
    "$@" & launcher=$!
    while sleep 0.$((RANDOM % 9 + 1)); kill -0 $launcher 2>/dev/null; do
        pid=$(cat pid.* 2>/dev/null | shuf -n 1)
        kill -STOP $pid 2>/dev/null || continue
        sleep 0.$((RANDOM % 5))$((RANDOM % 10))
        kill -CONT $pid 2>/dev/null || true
    done
    wait $launcher"#;

/// `FERRULE_SOAK_SECONDS` replaces the usual length.
fn endure(job: Job, usual_minutes: u32) -> Job {
    let given = std::env::var("FERRULE_SOAK_SECONDS").ok().and_then(|text| text.parse().ok());
    let seconds: u32 = given.unwrap_or(60 * usual_minutes);
    let job = suite(job, &["random", "--seconds", &seconds.to_string()]).limit(seconds + 600);
    job.in_each_rank("echo $$ >pid.$RANK").driver(PAUSE_RANKS)
}

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for transport in [Mx, Portals4] {
        let job = Job::new(transport).ranks(4).two_hosts(LOSE_PACKETS).links(&["shm", "tcp"]);
        trials.push(endure(job, 30).trial(format!("soak::survive::{transport}::endurance")));
    }
    trials
}
