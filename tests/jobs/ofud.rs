//! btl/ofud on Soft-RoCE, in a guest with two devices and a cable between them.

use crate::cable::{
    MEND_CABLE, across_cable, memlock, outage_at_first_contact, total_within, with_faults,
};
use crate::harness::*;

const BAD_NETWORK: &str = "loss 5% duplicate 2% delay 1ms reorder 90%";

/// Every rank uses both devices, and neighbours start at different ones.
fn two_ports() -> Job {
    Job::new(Ofud).setup(MEND_CABLE).limit(300)
}

fn one_port() -> Job {
    two_ports().mca("btl_ofud_if_include", "rxe0")
}

fn cabled() -> Job {
    across_cable(two_ports(), "ofud")
}

fn counted(job: Job, counter: &'static str, range: std::ops::Range<u64>) -> Job {
    total_within(job, "ud", counter, range)
}

fn lossy(faults: &str) -> Job {
    counted(with_faults(cabled(), faults), "retransmissions", 1..u64::MAX)
}

/// The cable drops packets of over 1500 bytes, although its ports allow 4096. netem hides
/// the drops from Soft-RoCE, which would otherwise send the same packet for ever.
fn narrow() -> Job {
    let shaper = "tc qdisc add dev veth$end root handle 1: netem; \
                  tc qdisc add dev veth$end parent 1:1 tbf rate 1gbit burst 1500 limit 1m";
    cabled().setup(&format!("for end in 0 1; do {shaper}; done"))
}

/// Rank 0's receive queue is far smaller than what the others send it at once.
fn overflowing() -> Job {
    let job = one_port().ranks(4).mca("btl_ofud_rd_num", 4).mca("btl_ofud_sd_num", 4);
    counted(job, "retransmissions", 1..u64::MAX)
}

fn silence(job: Job, args: &[&str]) -> Job {
    job.program("silence").args(args)
}

/// About a retransmission a second, a few quick ones before, and room for a slow start.
fn computes(seconds: u64) -> Job {
    let job = silence(cabled(), &["computes", &seconds.to_string()]).limit(300 + seconds as u32);
    counted(job.prints("done"), "retransmissions", 1..seconds * 3 / 2 + 100)
}

fn keeps_waiting(seconds: u32) -> Job {
    let job = silence(cabled(), &["waits", &seconds.to_string()]).limit(300 + 2 * seconds);
    counted(job.prints("done"), "retransmissions", 0..100)
}

/// The shell outlives rank 1, so that the launcher does not end the job by itself.
fn dies(mode: &str) -> Job {
    let job = cabled().in_each_rank(r#"[ "$RANK" = 0 ] || { "$@" || sleep 600; }"#);
    silence(job, &[mode]).fails_with("rank 0 lost rank 1").says("its process has ended")
}

fn loses_its_last_message() -> Job {
    let cut = "tc qdisc add dev veth0 root netem loss 100%";
    let mend =
        "tc -s qdisc show dev veth0 | grep -q 'dropped [1-9]' && tc qdisc del dev veth0 root";
    counted(silence(cabled(), &["last", cut, mend]).prints("done"), "retransmissions", 1..u64::MAX)
}

/// Rank 0's address is removed and added again, as network managers do when a link flaps.
fn readdressed() -> Job {
    let flap = "ip addr del 10.77.0.1/24 dev veth0 && sleep 1 && ip addr add 10.77.0.1/24 dev veth0 \
                && ip neigh replace 10.77.0.2 dev veth0 lladdr 02:00:00:00:00:02 && sleep 1";
    let job = silence(cabled().mca("btl_ofud_verbose", 1), &["amid", flap]).prints("done");
    job.says("ferrule: rank ").says("rxe0:1 renewed")
}

/// The suite, less the case that a lost packet defeats: it waits for the sender's next MPI call.
fn despite_loss(job: Job, scale: &str) -> Job {
    suite(job, &["--scale", scale, "--skip", "burst.sender_computes"])
}

fn brief(job: Job) -> Job {
    suite(job, &["--scale", "0.01", "modes.standard", "sizes"])
}

/// Every parameter of the old component, with a receive queue that the limit cuts to 2 MiB.
fn old_job_script() -> Job {
    let old = [
        ("btl_ofud_max_btls", "1"),
        ("btl_ofud_mpool", "rdma"),
        ("btl_ofud_if_exclude", "mthca0"),
        ("btl_ofud_ib_pkey_index", "0"),
        ("btl_ofud_ib_qkey", "0x1234"),
        ("btl_ofud_ib_service_level", "1"),
        ("btl_ofud_ib_src_path_bits", "0"),
        ("btl_ofud_sd_num", "128"),
        ("btl_ofud_rd_num", "6000"),
        ("btl_ofud_exclusivity", "1024"),
        ("btl_ofud_bandwidth", "800"),
        ("btl_ofud_min_send_size", "2048"),
        ("btl_ofud_max_send_size", "2048"),
    ];
    let job = brief(memlock(two_ports().mcas(&old), 8 << 20))
        .says("btl_ofud_mpool has no effect")
        .says("\"mthca0\" in btl_ofud_if_exclude matches no port");
    counted(job, "bytes_pinned", 1 << 20..2 * (2 << 20) + 1)
}

fn refusals() -> Vec<Trial> {
    let ring = |job: Job| brief(job).links(&[]);
    let both = Job::new(Ofud).mca("btl_ofud_if_include", "a").mca("btl_ofud_if_exclude", "b");
    let no_device = Job::new(Ofud).mca("btl_ofud_if_include", "absent0").ranks(1);
    let refused = |job: Job, message| job.program("conformance").fails_with(message);
    vec![
        refused(both, "are both set; keep only one").trial("ofud::both_lists_are_refused"),
        refused(Job::new(Ofud).mca("btl_ofud_rd_num", 0), "btl_ofud_rd_num is \"0\"")
            .trial("ofud::a_bad_value_is_refused"),
        ring(no_device).says("ofud: ").trial("ofud::no_port_is_reported"),
    ]
}

pub fn trials() -> Vec<Trial> {
    let scaled = |job, scale| suite(job, &["--scale", scale]);
    let threaded = scaled(two_ports().ranks(3), "0.01").args(&["--threads"]);
    let timed_out = silence(cabled().mca("btl_ofud_peer_timeout", 2), &["computes", "600"])
        .fails_with("rank 0 lost rank 1")
        .says("raise btl_ofud_peer_timeout");
    let starved = memlock(one_port(), 4096).program("conformance").fails_with("raise `ulimit -l`");
    let no_fence = loses_its_last_message().mca("async_mpi_finalize", 1);
    let leaves = silence(cabled().mca("async_mpi_finalize", 1), &["leaves", "8"]).links(&[]);
    let napping = dies("stranger-dies").mca("btl_ofud_idle_sleep", 1_000_000);
    let blocked = narrow().program("conformance").args(&["--scale", "0.01", "sizes"]);
    let blocked = blocked.mca("btl_ofud_peer_timeout", 200).fails_with("lower btl_ofud_ib_mtu");
    let paused = r#""$@" & job=$!
        while sleep "$((RANDOM % 20))"; kill -0 $job 2>/dev/null; do
            rank=$(cat pid-$((RANDOM % 3))) && kill -STOP "$rank" && sleep "$((RANDOM % 8))" &&
                kill -CONT "$rank" || :
        done 2>/dev/null
        wait $job; tc -s qdisc show >qdiscs"#;
    let random = lossy(BAD_NETWORK).ranks(3).in_each_rank("echo $$ >pid-$RANK").driver(paused);
    let random = suite(random, &["--scale", "0.05", "--seconds", "600", "random.traffic"]);

    let mut guest = Guest::new()
        .options(&["-n", "pair"])
        .job("soak::ofud::suite_with_threads_on_two_ports", threaded)
        .job("ofud::suite_on_a_bad_network", despite_loss(lossy(BAD_NETWORK), "0.01"))
        .job("soak::ofud::suite_with_overflow", despite_loss(overflowing(), "0.01"))
        .job("soak::ofud::ompi5::short_suite", scaled(one_port().ompi(V5), "0.01"))
        .job("ofud::the_last_message_survives_its_loss", loses_its_last_message())
        .job("ofud::a_computing_rank_is_not_lost_or_flooded", computes(6))
        .job("ofud::a_dead_receiver_is_named", dies("receiver-dies"))
        .job("ofud::a_dead_rank_that_never_sent_is_named", dies("stranger-dies"))
        .job("ofud::a_computing_sender_is_waited_for", keeps_waiting(4))
        .job("ofud::a_timeout_can_be_asked_for", timed_out)
        .job("ofud::a_narrow_path_is_explained", blocked)
        .job("ofud::an_old_job_script_runs_under_8_mib", old_job_script())
        .job("soak::ofud::too_little_locked_memory_is_explained", starved)
        .job("soak::ofud::the_last_message_survives_with_no_fence", no_fence)
        .job(
            "soak::ofud::a_narrow_path_takes_a_lower_mtu",
            brief(narrow()).mca("btl_ofud_ib_mtu", 1024),
        )
        .job(
            "soak::ofud::an_address_may_come_and_go",
            readdressed().mca("btl_ofud_ib_traffic_class", 104),
        )
        .job("soak::ofud::an_outage_at_first_contact_passes", outage_at_first_contact(cabled()))
        .job("soak::ofud::a_dead_sender_is_named", dies("sender-dies"))
        .job("soak::ofud::a_dead_idle_peer_is_named", dies("idler-dies"))
        .job("soak::ofud::a_napping_rank_names_a_dead_peer", napping)
        .job("soak::ofud::a_rank_that_finishes_first_is_not_lost", leaves.prints("done"))
        .job("soak::ofud::a_rank_computes_for_minutes", computes(200))
        .job("soak::ofud::a_sender_computes_for_minutes", keeps_waiting(70))
        .job("soak::ofud::netpipe", netpipe(lossy("loss 1%"), 1 << 20))
        .job("soak::ofud::random_traffic_with_loss_and_pauses", random.limit(1200));
    for ompi in OpenMpi::BOTH {
        for (name, job) in [
            ("suite", scaled(two_ports().ranks(3), "0.2")),
            ("suite_on_a_bad_network", despite_loss(lossy(BAD_NETWORK).ranks(3), "0.05")),
            ("suite_with_overflow", despite_loss(overflowing(), "0.05")),
        ] {
            let job = job.ompi(ompi).args(&["--threads"]).limit(1200);
            guest = guest.job(format!("soak::ofud::{ompi}::{name}"), job);
        }
    }
    refusals().into_iter().chain(guest.trials()).collect()
}
