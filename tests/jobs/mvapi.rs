//! btl/mvapi on Soft-RoCE, in a guest with two devices and a cable between them, and on siw.

use std::fmt::Debug;
use std::ops::RangeBounds;

use crate::cable::{
    MEND_CABLE, across_cable, memlock, netem, outage_at_first_contact, total_within, with_faults,
};
use crate::harness::*;

type Settings<'a> = &'a [(&'a str, &'a str)];

/// Soft-RoCE copies each packet forwards, but does not say so.
const RINGS: Settings = &[("writes_in_order", "1")];
const TINY: Settings = &[
    ("rd_num", "2"),
    ("sd_num", "4"),
    ("ib_cq_size", "1"),
    ("ib_qp_ous_rd_atom", "1"),
    ("eager_rdma_num", "2"),
    ("writes_in_order", "1"),
    ("max_transfer_size", "16k"),
    ("reg_mru_len", "1"),
];
const NOTHING_OPTIONAL: Settings = &[
    ("connect", "rdmacm"),
    ("use_srq", "0"),
    ("max_inline_data", "0"),
    ("use_atomics", "0"),
    ("use_eager_rdma", "0"),
];
const SHARED: Settings = &[("use_srq", "1"), ("rd_num", "8"), ("srq_rd_per_peer", "2")];
const NO_IP: Settings = &[("connect", "datagram")];

const RING_USED: &[(&str, u64)] = &[("from_ring=", 80)];
/// So the limit was set again after the first time. The queue doubles each time.
const RAN_LOW_TWICE: &[(&str, u64)] = &[("ran_low=", 2), ("shared=", 32)];

fn with(job: Job, settings: Settings) -> Job {
    settings.iter().fold(job, |job, (name, value)| job.mca(&format!("btl_mvapi_{name}"), value))
}

/// A burst does not fit in such queues, so the rest of it waits for its sender's next call.
fn tiny(job: Job) -> Job {
    with(job, TINY).args(&["--skip", "burst"])
}

/// Every rank uses both devices, and neighbours start at different ones. A guest may stall for seconds.
fn two_ports() -> Job {
    with(Job::new(Mvapi).mca("pml", "ob1").setup(MEND_CABLE).limit(300), &[("ib_retry_count", "7")])
}

fn one_port() -> Job {
    with(two_ports(), &[("if_include", "rxe0")])
}

fn cabled() -> Job {
    across_cable(two_ports(), "mvapi")
}

fn lossy(percent: u32) -> Job {
    with_faults(with(cabled(), &[("ib_timeout", "11")]), &format!("loss {percent}%"))
}

fn counts(
    job: Job,
    counter: &'static str,
    range: impl RangeBounds<u64> + Debug + Send + Sync + 'static,
) -> Job {
    total_within(job, "rc", counter, range)
}

/// The suite, in which the adapter has to do puts and gets too.
fn conforms(job: Job, scale: &str) -> Job {
    counts(suite(job, &["--scale", scale]), "bytes_transferred", 1..)
}

fn rdma(job: Job, args: &[&str]) -> Job {
    job.program("rdma").args(args).prints("done")
}

/// Rank 1 dumps its state after answers and bursts. The first value of each key has a least.
fn dumps(job: Job, least: &'static [(&str, u64)]) -> Job {
    let job = rdma(with(job, &[("dump_signal", "usr1")]), &["bursts"]);
    job.noisy().says("ferrule: state of rank 1").says("rank=0 priority=high frames=0").check(
        move |outcome| {
            for (key, least) in least {
                let value = outcome.stderr.split_whitespace().find_map(|it| it.strip_prefix(key));
                let value: u64 = value.unwrap_or("0").parse()?;
                ensure!(value >= *least, "the dump has {key}{value}, not {least} or more");
            }
            Ok(())
        },
    )
}

/// Rank 1 finds the disconnection first, and more packets behind it than one poll takes.
fn outlived(job: Job) -> Job {
    rdma(job.mca("async_mpi_finalize", 1), &["outlived"])
}

/// The ranks print their counters after `del_procs`. What stays pinned then is the send buffers.
fn lets_peers_go(job: Job) -> Job {
    let job = counts(rdma(job, &["bursts"]), "connections", 2..);
    counts(job, "bytes_pinned", ..=2 * (192 << 10))
}

/// A second cable, on a second subnet. By name, rank 0 has it second and rank 1 has it first.
fn crossed_names() -> Job {
    let job = two_ports().setup(
        r#"ip link add veth2 address 02:00:00:00:00:03 type veth peer name veth3 address 02:00:00:00:00:04
        for end in 2 3; do
            ip addr add 10.78.0.$end/24 dev veth$end
            ip link set veth$end mtu 9000 up
            ip neigh add 10.78.0.$((5 - end)) dev veth$end lladdr 02:00:00:00:00:0$((6 - end))
        done
        rdma link add rxe2 type rxe netdev veth2
        rdma link add rxd3 type rxe netdev veth3"#,
    );
    let job = job.driver(
        r#""$@" || status=$?
        rdma link delete rxe2; rdma link delete rxd3; ip link del veth2
        exit ${status-0}"#,
    );
    let ports = "ports=(rxe0,rxe2 rxd3,rxe1); export OMPI_MCA_btl_mvapi_if_include=${ports[RANK]}";
    let job = conforms(job.in_each_rank(ports), "0.01").args(&["windows.create"]);
    job.mca("btl_mvapi_verbose", 1).noisy().says("ferrule: ").says("rxd3:1 to RoCE v2 10.78.0.2/24")
}

fn says_once(job: Job, message: &'static str) -> Job {
    job.ranks(1).program("conformance").args(&["modes.standard"]).links(&[]).says(message).check(
        |outcome| {
            ensure!(outcome.stderr.lines().count() == 1, "it said more than one line");
            Ok(())
        },
    )
}

fn cut_for_good() -> Job {
    let job = with(cabled(), &[("ib_retry_count", "6"), ("ib_timeout", "17")]);
    job.program("rdma")
        .args(&["cut", &netem("loss 100%")])
        .fails_with("lost rank")
        .says("over rc: on rxe")
        .says("transport retry counter exceeded (the peer's adapter does not answer")
}

fn port_down() -> Job {
    let job = one_port().setup("ip link set veth0 down").driver(
        r#""$@" || status=$?
        ip link set veth0 up
        ip neigh replace 10.77.0.2 dev veth0 lladdr 02:00:00:00:00:02
        ip neigh replace 10.77.0.1 dev veth1 lladdr 02:00:00:00:00:01
        exit ${status-0}"#,
    );
    says_once(job, "mvapi: this host has no usable RDMA port (rxe0:1: it is down")
}

/// While the port's address is away, another takes its place in the table of GIDs.
fn readdressed() -> Job {
    let change = "ip addr del 10.77.0.1/24 dev veth0 && sleep 2 && \
        ip addr add 10.79.0.1/24 dev veth0 && ip addr add 10.77.0.1/24 dev veth0 && sleep 2";
    let job = with(one_port(), NO_IP).driver(
        r#""$@" || status=$?
        ip addr del 10.79.0.1/24 dev veth0
        ip neigh replace 10.77.0.2 dev veth0 lladdr 02:00:00:00:00:02
        exit ${status-0}"#,
    );
    rdma(job, &["readdressed", change]).says("port rxe0:1 lost its address")
}

/// Every parameter of the old component, at its old default.
fn old_job_script() -> Job {
    let old = "max_btls=4 mpool=rdma reg_mru_len=16 free_list_num=8 free_list_inc=32 \
        free_list_max=-1 ib_cq_size=10000 ib_sg_list_size=1 ib_mtu=3 ib_qp_ous_rd_atom=4 \
        ib_max_rdma_dst_ops=4 ib_pkey_ix=0 ib_psn=0 ib_service_level=0 ib_static_rate=0 \
        ib_src_path_bits=0 ib_min_rnr_timer=5 ib_timeout=10 ib_retry_count=7 ib_rnr_retry=7 \
        rd_num=8 rd_low=6 rd_win=4 use_srq=0 srq_rd_max=1000 srq_rd_per_peer=16 srq_sd_max=8 \
        use_eager_rdma=1 eager_rdma_threshold=16 max_eager_rdma=16 eager_rdma_num=16 \
        eager_limit=12288 min_send_size=32768 max_send_size=65536 min_rdma_size=1048576 \
        max_rdma_size=1048576 exclusivity=1024 bandwidth=800 flags=6";
    let old: Vec<_> = old.split(' ').filter_map(|setting| setting.split_once('=')).collect();
    conforms(with(two_ports(), &old), "0.02").args(&["sizes", "datatypes"]).says("has no effect")
}

/// Shared memory must carry all the messages of one host.
fn beside_mx() -> Job {
    let job = one_port().mca("btl", "self,mx,mvapi").links(&["shm"]);
    counts(rdma(job, &["long", "1"]), "connections", 0..1)
}

fn soft_roce() -> Guest {
    let cached = counts(rdma(one_port(), &["remapped"]), "registration_hits", 1..);
    let uncached = rdma(one_port().mca("mpi_leave_pinned", 0), &["reused", "2"]);
    let evicting = rdma(memlock(one_port(), 8 << 20), &["reused", "40"]);
    let crowded = with(memlock(one_port().ranks(3), 8 << 20), &[("use_srq", "0")]);
    let crowded = rdma(crowded, &["crowded"]);
    let pathed = with(cabled(), &[("ib_traffic_class", "104"), ("ib_service_level", "3")]);
    let pathed = rdma(pathed, &["long", "1"]).says("rdma_cm chooses the path on rxe");
    let starved = memlock(one_port(), 64 << 10);
    // Rank 1 has one port of the two, and not the first.
    let unequal = two_ports()
        .ranks(3)
        .in_each_rank(r#"[ "$RANK" != 1 ] || export OMPI_MCA_btl_mvapi_if_exclude=rxe0"#);
    let stopped = |job: Job| rdma(job.limit(600), &["stopped", "200"]).says("still waiting");
    let unanswered = with(cabled(), &[("connect", "datagram"), ("connect_timeout", "2")])
        .setup(&netem("loss 100%"));
    let killed = one_port().in_each_rank(r#"[ "$RANK" = 0 ] || { "$@" || sleep 600; }"#);
    let killed = killed.program("silence").args(&["receiver-dies"]);
    let random = suite(lossy(1).ranks(3).limit(1200), &["--scale", "0.05", "--seconds", "600"]);

    let mut guest = Guest::new()
        .options(&["-n", "pair"])
        .job(
            "mvapi::suite_with_threads_on_two_ports",
            conforms(with(two_ports().ranks(3), RINGS), "0.01").args(&["--threads"]),
        )
        .job(
            "soak::mvapi::suite_with_shared_queues_and_no_ip",
            conforms(with(with(one_port().ranks(3), SHARED), NO_IP), "0.01"),
        )
        .job("mvapi::suite_with_tiny_credits", conforms(tiny(one_port()), "0.01"))
        .job(
            "soak::mvapi::suite_with_nothing_optional",
            conforms(with(one_port(), NOTHING_OPTIONAL), "0.01"),
        )
        .job("soak::mvapi::suite_with_loss", conforms(lossy(2), "0.01"))
        .job("mvapi::ompi5::suite", conforms(one_port().ompi(V5), "0.01"))
        .job("mvapi::the_cache_follows_remapped_memory", cached.clone())
        .job("mvapi::ompi5::the_cache_follows_remapped_memory", cached.ompi(V5))
        .job(
            "mvapi::a_256_mib_message_passes_under_8_mib",
            rdma(memlock(one_port(), 8 << 20), &["long", "256"]),
        )
        .job("mvapi::a_ring_carries_short_messages", dumps(with(one_port(), RINGS), RING_USED))
        .job("mvapi::a_shared_queue_is_refilled", dumps(with(one_port(), SHARED), RAN_LOW_TWICE))
        .job("mvapi::messages_outlive_their_sender", outlived(with(one_port(), RINGS)))
        .job("mvapi::del_procs_frees_the_peers", lets_peers_go(with(one_port(), RINGS)))
        .job("mvapi::windows_work_when_port_names_are_crossed", crossed_names())
        .job("mvapi::a_computing_rank_answers_a_first_send", rdma(one_port(), &["unattended"]))
        .job("mvapi::the_cache_makes_room_for_a_connection", crowded)
        .job("mvapi::shared_memory_wins_within_a_host", beside_mx())
        .job("soak::mvapi::an_outage_at_first_contact_passes", outage_at_first_contact(cabled()))
        .job(
            "soak::mvapi::an_outage_at_first_contact_passes_with_no_ip",
            outage_at_first_contact(with(cabled(), NO_IP)),
        )
        .job("mvapi::a_cut_link_ends_the_job", cut_for_good())
        .job(
            "mvapi::too_little_locked_memory_is_explained",
            says_once(starved, "the locked-memory limit is 64 KiB"),
        )
        .job("soak::mvapi::netpipe", netpipe(with(cabled(), RINGS), 4 << 20))
        .job(
            "soak::mvapi::messages_outlive_their_sender_in_a_shared_queue",
            outlived(with(one_port(), &[("use_srq", "1")])),
        )
        .job("soak::mvapi::spawned_jobs_are_freed", rdma(one_port(), &["spawns", "3"]))
        .job("soak::mvapi::an_ignored_path_is_reported", pathed)
        .job("soak::mvapi::an_old_job_script_runs", old_job_script())
        .job(
            "soak::mvapi::nothing_stays_pinned_on_request",
            counts(uncached, "registration_hits", 0..1),
        )
        .job(
            "soak::mvapi::the_cache_evicts_under_8_mib",
            counts(evicting, "bytes_transferred", 40 << 20..),
        )
        .job(
            "soak::mvapi::ranks_may_have_unequal_ports",
            conforms(unequal, "0.05").args(&["sizes", "collectives"]),
        )
        .job("soak::mvapi::a_stopped_rank_is_not_lost", stopped(one_port()))
        .job("soak::mvapi::a_stopped_rank_is_not_lost_with_no_ip", stopped(with(one_port(), NO_IP)))
        .job(
            "soak::mvapi::a_timeout_can_be_asked_for",
            unanswered.program("rdma").args(&["long", "1"]).fails_with("btl_mvapi_connect_timeout"),
        )
        .job("soak::mvapi::a_dead_rank_is_named", killed.fails_with("rank 0 lost rank 1"))
        .job("soak::mvapi::random_traffic_with_loss", random.args(&["random.traffic"]));
    for ompi in OpenMpi::BOTH {
        let mut variants = vec![
            ("plain".to_owned(), two_ports()),
            ("shared_queues".into(), with(with(one_port(), SHARED), RINGS)),
            ("tiny_credits".into(), tiny(one_port())),
            ("loss_and_no_ip".into(), with(with(lossy(2), NO_IP), RINGS)),
            ("8_mib".into(), memlock(one_port(), 8 << 20)),
        ];
        for off @ (name, _) in NOTHING_OPTIONAL.iter().filter(|_| ompi == V4) {
            variants.push((format!("plain_{name}"), with(with(one_port(), RINGS), &[*off])));
        }
        for (name, job) in variants {
            let job = conforms(job.ompi(ompi).ranks(4).limit(1200), "0.05").args(&["--threads"]);
            guest = guest.job(format!("soak::mvapi::{ompi}::suite_{name}"), job);
        }
    }
    // These are last, as the port takes a moment to come back.
    guest = guest.job("soak::mvapi::a_port_follows_its_address", readdressed());
    guest.job("mvapi::a_port_that_is_down_is_reported", port_down())
}

/// iWARP has no datagrams and no atomics, and breaks a connection that finds no receive posted.
fn soft_iwarp() -> Guest {
    let job = || Job::new(Mvapi).mca("pml", "ob1").limit(1200);
    let shared = with(job(), SHARED).says("cannot share receive queues");
    Guest::new()
        .siw()
        .job("soak::mvapi::siw::suite", conforms(job().ranks(3), "0.02").args(&["--threads"]))
        .job("soak::mvapi::siw::suite_with_tiny_credits", conforms(tiny(job()), "0.01"))
        .job("soak::mvapi::siw::messages_outlive_their_sender", outlived(job()))
        .job("soak::mvapi::siw::del_procs_frees_the_peers", lets_peers_go(job()))
        .job("soak::mvapi::siw::the_cache_follows_remapped_memory", rdma(shared, &["remapped"]))
}

pub fn trials() -> Vec<Trial> {
    let no_port =
        says_once(with(Job::new(Mvapi), &[("max_btls", "0")]), "mvapi: this host has no ");
    let unnamed = Job::new(Mvapi).without_mca("btl").links(&[]);
    let both = with(Job::new(Mvapi), &[("if_include", "a"), ("if_exclude", "b")]);
    let here = [
        no_port.trial("mvapi::no_device_is_reported_once"),
        rdma(unnamed, &["long", "1"]).trial("mvapi::it_says_nothing_unless_named"),
        both.program("rdma").fails_with("are both set").trial("mvapi::both_lists_are_refused"),
    ];
    here.into_iter().chain(soft_roce().trials()).chain(soft_iwarp().trials()).collect()
}
