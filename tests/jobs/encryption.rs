//! TCP with `encrypt`: what the network sees, and what it cannot do unnoticed.

use crate::cases::on_two_hosts;
use crate::cloud::{flapping, resets};
use crate::harness::*;
use crate::tcp::{ends_with, hosts, steps};

fn encrypted(job: Job) -> Job {
    job.mca("btl_mx_encrypt", 1)
}

/// Looks for the handshake's magic word and the program's data in all that crosses the cable.
fn captured(job: Job, is_readable: bool) -> Job {
    let job = job.driver(
        r#"tcpdump -Z root -i eth0 --immediate-mode -B 32768 -U -w packets port 7000 2>capturing & capture=$!
        await grep -q listening capturing
        "$@"
        has_all() { [ $(stat -c %s packets) -gt 600000 ]; }
        await has_all; kill $capture; wait"#,
    );
    steps(job, &["all 200", "all 100000"]).check(move |outcome| {
        let packets = outcome.read("packets")?;
        for text in ["RULE\n", "ABCDEFGHIJKLMNOP"] {
            ensure!(packets.contains(text) == is_readable, "{text:?} readable: {}", !is_readable);
        }
        Ok(())
    })
}

pub fn trials() -> Vec<Trial> {
    let alter = "on 0 -- rule b 'tcp dport 7000 meta length > 1000 @th,1600,32 set 0x12345678'";
    let altered =
        steps(encrypted(hosts("")), &["flow 1 8", alter, "flow 1 5000", "on 0 -- sleep 100"]);
    let half = |rank| {
        let job =
            hosts("").in_each_rank(&format!("export OMPI_MCA_btl_mx_encrypt=$((RANK == {rank}))"));
        steps(job, &["flow 1 8"])
    };
    let verbs = steps(encrypted(Job::new(Mvapi)), &["all 8"]);
    let mut trials =
        on_two_hosts("encrypted_resets", |job| resets(encrypted(job), &["--scale", "0.05"]));
    trials.extend([
        captured(encrypted(hosts("")), false).trial("encryption::a_capture_shows_nothing"),
        captured(hosts(""), true).trial("encryption::a_capture_without_it_shows_all"),
        ends_with(altered, &["rank 1 lost rank 0 on a", "something on the path alters it"])
            .trial("encryption::altered_bytes_end_the_job"),
        ends_with(half(0), &["only this rank demands encryption"])
            .trial("encryption::a_plain_receiver"),
        ends_with(half(1), &["only it demands encryption"]).trial("encryption::a_plain_sender"),
        verbs.fails_with("which RDMA cannot give").trial("encryption::verbs_refuse"),
        resets(encrypted(hosts("")).ranks(4), &["--threads"]).trial("soak::encryption::resets"),
        flapping(encrypted(hosts("")), &[]).trial("soak::encryption::a_cable_goes_down_and_up"),
    ]);
    trials
}
