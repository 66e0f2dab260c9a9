//! TCP as clouds have it: flows that are capped, and connections and paths that break.

use crate::cases::on_two_hosts;
use crate::harness::*;
use crate::tcp::{SECOND_CABLE, bulk, counts, ends_with, hosts, spare_the_launcher, steps};
use crate::tcp::{suite_on_4, with_tools};

/// Caps each flow from `a` at 100 Mbit/s.
const CAP_FLOWS: &str = r#"tc qdisc add dev eth0 root handle 1: htb
    for i in {0..127}; do
      printf 'class add dev eth0 parent 1: classid 1:%x htb %s\n' $((i + 1)) \
        'rate 100mbit burst 128k cburst 128k quantum 60000'
    done | tc -batch -
    map=$(for i in {0..127}; do printf '%d : 1:%x, ' $i $((i + 1)); done)
    nft "add table ip cap; add chain ip cap out { type filter hook postrouting priority 0; }
      add rule ip cap out oifname eth0 meta priority set jhash tcp sport . tcp dport mod 128 map { ${map%, } }""#;

/// Shell code that prints the number of Ferrule's connections.
const STREAMS: &str = "$(ss -Htn state established '( sport = :7000 or dport = :7000 )' | wc -l)";

fn capped(job: Job, most: u32, least: u32) -> Job {
    let job = with_tools(job, CAP_FLOWS).mca("btl_mx_port_min", 7000);
    let count = format!("on 0 -- n={STREAMS}; [ $n -ge {least} ] && [ $n -le {most} ]");
    steps(job, &["all 8", "flow 10 4000000", &count])
}

fn streams() -> Vec<Trial> {
    let given_back = format!("on 0 -- alone() {{ [ {STREAMS} = 1 ]; }}; await alone");
    let idle = steps(capped(hosts(""), 8, 3), &[&given_back, "flow 1 4000000"]);
    let limited = capped(hosts("").mca("btl_mx_max_streams", 2), 2, 2);
    let mut trials = on_two_hosts("capped_flows_get_more_streams", |job| capped(job, 8, 3));
    trials.push(idle.trial("cloud::idle_streams_are_given_back"));
    trials.push(limited.trial("cloud::max_streams"));
    trials
}

/// Runs `disturb` over and over while the job lasts.
fn disturbed(job: Job, disturb: &str) -> Job {
    job.mca("btl_mx_port_min", 7000).limit(300).driver(&format!(
        r#"(while [ ! -e over ]; do {disturb}; done) >/dev/null 2>&1 &
        "$@" || status=$?
        touch over; wait; exit ${{status-0}}"#
    ))
}

/// The conformance suite, while the hosts take turns to reset every connection.
pub fn resets(job: Job, args: &[&str]) -> Job {
    let reset = "for host in a b; do
          ip netns exec $host ss -Kt state established '( sport >= :7000 and sport <= :7009 )' || :
          sleep 0.1
        done";
    counts(suite_on_4(disturbed(with_tools(job, ""), reset), args), "retransmissions", 2)
}

/// The conformance suite, while one of two cables goes down and up.
pub fn flapping(job: Job, args: &[&str]) -> Job {
    let flap = "is_connected 10.5.0.2 || { sleep 0.05; continue; }
        ip -n b link set eth1 down; sleep 5; ip -n b link set eth1 up; sleep 2";
    let job = disturbed(spare_the_launcher(with_tools(job, SECOND_CABLE)), flap);
    counts(suite_on_4(job, args), "retransmissions", 2)
}

fn healing() -> Vec<Trial> {
    let equal = format!("{SECOND_CABLE}; throttle eth0 400mbit; throttle eth1 400mbit");
    let bond = ["all 8", "flow 1 300000", "on 0 -- await is_connected 10.5.0.2", "all 8"];
    let cut = "on 0 -- rule a 'iif eth1 drop'; rule b 'iif eth1 drop'";
    // Either rank may have dialled the connection that stands in.
    let mend = "on 0 -- mend a; mend b
        to() { ss -Htn state established dst $1 '( sport = :7000 or dport = :7000 )' | wc -l; }
        is_home() { [ $(to 10.78.0.2) = 1 ] && [ $(to 10.5.0.2) = 1 ]; }; await is_home";
    let returning =
        steps(steps(spare_the_launcher(hosts(&equal)), &bond), &[cut, "flow 4 2097152", mend]);
    let narrow = "on 0 -- rule b 'tcp dport 7000 meta length > 1000 drop'";
    let narrow = steps(
        hosts("").mca("btl_mx_dead_peer_seconds", 5),
        &["flow 1 8", narrow, "flow 1 300000", "expect"],
    );
    let reset = "post 100 60000 -- ss -Kt state established dport = :7000 >/dev/null; await test -e arrived";
    let mut trials = on_two_hosts("resets", |job| resets(job, &["--scale", "0.1"]));
    trials.extend([
        resets(hosts("").ranks(4), &["--threads"]).trial("soak::cloud::resets"),
        flapping(hosts(""), &["sizes", "random"]).trial("cloud::a_cable_goes_down_and_up"),
        flapping(hosts(""), &[]).trial("soak::cloud::a_cable_goes_down_and_up"),
        counts(bulk(returning, 16..=48), "retransmissions", 4)
            .trial("cloud::a_silent_path_is_left_and_taken_back"),
        counts(steps(hosts(""), &["flow 1 8", reset]), "retransmissions", 2)
            .trial("cloud::a_reset_heals_while_the_sender_computes"),
        narrow
            .fails_with("the same MTU")
            .says("rank 0 lost rank 1 on b")
            .trial("cloud::a_path_that_loses_long_packets"),
    ]);
    trials
}

/// The host of a rank that has yet to receive falls silent while its sender ends, without a fence.
fn undelivered() -> Trial {
    let job = spare_the_launcher(hosts(SECOND_CABLE)).mca("btl_mx_if_include", "eth1");
    let job = job.mca("btl_mx_dead_peer_seconds", 3).mca("async_mpi_finalize", 1).limit(45);
    let cut = "on 0 -- await test -e quiet; rule a 'iif eth1 drop'; rule b 'iif eth1 drop'";
    let job = steps(job, &["all 8", "on 1 -- touch quiet; sleep 100", cut, "flow 1 1000"]);
    let job = job.wrapper(&["sh", "-c", r#""$@"; exit 1"#, "-"]);
    ends_with(job, &["the last messages to it may not have arrived", "has had no answer"])
        .trial("cloud::undelivered_data_is_not_dropped_in_silence")
}

/// Ferrule's only path is a cable with a round trip of 20 ms.
fn far_apart(job: Job) -> Job {
    let lay = r#"cc -O2 long_cable.c -o long_cable
        ./long_cable far0 far1 100 20000 0 & cable=$!
        await test -e /sys/class/net/far1
        ip link set far1 netns b
        ip addr add 10.9.0.1/24 dev far0; ip link set far0 up
        ip -n b addr add 10.9.0.2/24 dev far1; ip -n b link set far1 up
        "$@"
        kill $cable"#;
    let job = job.file("long_cable.c", include_str!("../lab/long_cable.c")).driver(lay);
    spare_the_launcher(job).mca("btl_mx_if_include", "far*")
}

/// Both ends of every connection have `expected`, in which `$system` is the hosts' default.
fn controlled_by(job: Job, expected: &str) -> Job {
    let check = format!(
        r#"on 0 -- system=$(sysctl -n net.ipv4.tcp_congestion_control)
        case $system in bbr | cubic) short=reno ;; *) short=$system ;; esac
        for host in a b; do
          ip netns exec $host ss -HOti state established '( sport = :7000 or dport = :7000 )' >ends
          test -s ends && ! grep -vw {expected} ends >&2 || exit
        done"#
    );
    steps(job, &["flow 1 8", "all 8", &check, "all 8"])
}

fn congestion() -> Vec<Trial> {
    let far = || far_apart(hosts(""));
    vec![
        controlled_by(hosts(""), "$short").trial("cloud::congestion::a_short_path_gets_reno"),
        controlled_by(far(), "$system").trial("cloud::congestion::a_long_path_keeps_the_systems"),
        controlled_by(far().mca("btl_mx_congestion", "reno"), "reno")
            .trial("cloud::congestion::the_parameter_holds_on_a_long_path"),
    ]
}

pub fn trials() -> Vec<Trial> {
    [streams(), healing(), congestion(), vec![undelivered()]].into_iter().flatten().collect()
}
