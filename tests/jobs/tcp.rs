//! mx over TCP: real programs, finding a path with no interface flags, and failures.
//!
//! Ranks listen from port 7000 up, so that a firewall rule can tell them from the launcher.

use crate::harness::{Job, Mx, Outcome, Result, Trial, V4, V5, hpcc, lammps, netpipe, suite};

/// Shell functions for a job's setup and for its ranks' commands.
const TOOLS: &str = r#"
cable() { # NAME ADDRESS_OF_A ADDRESS_OF_B
  ip link add "$1" netns a type veth peer name "$1" netns b
  ip -n a addr add "$2" dev "$1"
  ip -n b addr add "$3" dev "$1"
  raise a "$1" b "$1"
}
raise() { # HOST INTERFACE HOST INTERFACE, the ends of one cable
  ip -n "$1" link set "$2" up
  ip -n "$3" link set "$4" up
  await is_up "$1" "$2"
  await is_up "$3" "$4"
}
is_up() { ip -n "$1" -br link show "$2" | grep -q ' UP '; }
await() { until "$@"; do sleep 0.05; done; }
rule() { # HOST RULE, for what arrives there
  ip netns exec "$1" nft "add table inet lab; add chain inet lab arrivals { type filter hook input priority 0; }; add rule inet lab arrivals $2"
}
mend() { ip netns exec "$1" nft flush ruleset; }
throttle() { ip netns exec a tc qdisc add dev "$1" root tbf rate "$2" burst 32k latency 20ms; }
is_connected() { ip netns exec b ss -Htn state established src "$1" | grep -q .; }
note_sent() { for name; do cat "/sys/class/net/$name/statistics/tx_bytes" >"sent-$name"; done; }
"#;

pub const SECOND_CABLE: &str = "cable eth1 10.5.0.1/24 10.5.0.2/24";
const MIB: u64 = 1 << 20;

/// Two hosts, set up by shell code that has [`TOOLS`].
pub fn hosts(setup: &str) -> Job {
    with_tools(Job::new(Mx).two_hosts(""), setup).mca("btl_mx_port_min", 7000)
}

/// Adds shell code that has [`TOOLS`] to the setup.
pub fn with_tools(job: Job, setup: &str) -> Job {
    job.file("tools", TOOLS).setup(&format!(". ./tools\n{setup}")).limit(90)
}

/// Runs `tests/programs/steps.c`. A step is its words, then ` -- ` and its command if it has one.
pub fn steps(job: Job, steps: &[&str]) -> Job {
    steps.iter().fold(job.program("steps"), |job, step| {
        let (words, command) = step.split_once(" -- ").unwrap_or((step, ""));
        let job = job.args(&words.split(' ').collect::<Vec<_>>());
        if command.is_empty() { job } else { job.args(&[&format!(". ./tools; {command}")]) }
    })
}

/// Small and large messages between all ranks. An attempt that has no answer never times out, so
/// a job that waits for one fails.
fn exchange(job: Job) -> Job {
    steps(job.mca("btl_mx_timeout", 0).limit(60), &["all 8", "all 300000"])
}

/// Keeps the launcher on eth0, whatever the test does to the other interfaces.
pub fn spare_the_launcher(job: Job) -> Job {
    job.mca("oob_tcp_if_include", "eth0")
}

pub fn counts(job: Job, counter: &'static str, least: u64) -> Job {
    crate::cable::total_within(job, "tcp", counter, least..)
}

fn sent(outcome: &Outcome, interface: &str) -> Result<u64> {
    Ok(outcome.read(&format!("sent-{interface}"))?.trim().parse()?)
}

/// Sends 64 MiB from `a` to `b`, of which eth1 must carry a number of MiB within `share`.
pub fn bulk(job: Job, share: std::ops::RangeInclusive<u64>) -> Job {
    steps(job, &["flow 32 2097152", "all 8", "on 0 -- note_sent eth1"]).check(move |outcome| {
        let carried = sent(outcome, "eth1")? / MIB;
        ensure!(share.contains(&carried), "eth1 carried {carried} MiB, not {share:?}");
        Ok(())
    })
}

/// The job must end with one message from Ferrule, which has all of `parts`.
pub fn ends_with(job: Job, parts: &[&str]) -> Job {
    parts.iter().fold(job, |job, part| job.fails_with(part)).check(|outcome| {
        let count = outcome.stderr.matches("ferrule: ").count();
        ensure!(count <= 1, "{count} messages from Ferrule");
        Ok(())
    })
}

/// From 4.1.1 to 4.1.4, osc/rdma waits for a lock that it holds itself when it looks up a dynamic
/// window's memory on another host, whatever the BTL.
pub fn suite_on_4(job: Job, args: &[&str]) -> Job {
    suite(job, &[args, &["--skip", "windows.dynamic"]].concat())
}

fn programs() -> Vec<Trial> {
    let four = || hosts("").ranks(4).links(&["tcp", "shm"]).limit(300);
    let loopback = || Job::new(Mx).mca("btl_mx_shared_mem", 0).links(&["tcp"]).limit(300);
    let mut trials = vec![
        suite_on_4(four(), &[]).trial("tcp::ompi4::suite"),
        suite(four().ompi(V5), &[]).trial("tcp::ompi5::suite"),
        netpipe(hosts(""), 4 << 20).trial("tcp::netpipe"),
        hpcc(four(), 500).trial("tcp::hpcc"),
        lammps(four()).trial("tcp::lammps"),
        suite_on_4(hosts("").limit(300), &["--threads", "--interrupt", "--scale", "0.2"])
            .trial("tcp::threads_and_signals"),
        suite(loopback().ranks(3).mca("btl", "mx"), &["--scale", "0.2"])
            .trial("tcp::loopback_to_all_and_to_itself"),
        exchange(
            loopback().driver(r#"exec unshare --net sh -c 'ip link set lo up; exec "$@"' - "$@""#),
        )
        .private_shm("size=4m")
        .trial("tcp::a_host_with_loopback_alone"),
    ];
    for count in [2, 64, 3000] {
        let burst = format!("post {count} 100 -- await test -e arrived");
        let job = steps(hosts(""), &["all 8", &burst]);
        trials
            .push(job.trial(format!("tcp::a_burst_of_{count}_arrives_while_its_sender_computes")));
    }
    trials
}

fn paths() -> Vec<Trial> {
    let bridges = "for host in a b; do
          ip -n $host link add docker0 type bridge
          ip -n $host link add port0 master docker0 type veth peer name guest0
          ip -n $host addr add 172.17.0.1/16 dev docker0
          ip -n $host link set docker0 up
          raise $host port0 $host guest0
          await is_up $host docker0
        done";
    // Interfaces are listed in the order of their making, so eth0 is made again to come last.
    let eth0_last = "ip -n a link del eth0; cable eth0 10.78.0.1/24 10.78.0.2/24";
    let lead_home =
        "ip -n a route add local 10.5.0.2 dev lo; ip -n b route add local 10.5.0.1 dev lo";
    let black_hole = format!("{SECOND_CABLE}; rule a 'iif eth1 drop'; rule b 'iif eth1 drop'");
    let aliases = "for net in 1 2 3; do
          ip -n a addr add 10.$net.0.1/24 dev eth0
          ip -n b addr add 10.$((5 - net)).0.2/24 dev eth0
        done";
    let router = "ip -n a link del eth0
        ip netns add router
        ip netns exec router sysctl -qw net.ipv4.ip_forward=1
        for end in a:1 b:2; do
          host=${end%:*} net=10.78.${end#*:}
          ip link add eth0 netns $host type veth peer name to-$host netns router
          ip -n $host addr add $net.1/24 dev eth0
          ip -n router addr add $net.254/24 dev to-$host
          raise $host eth0 router to-$host
          ip -n $host route add 10.78.0.0/16 via $net.254
        done";
    let ipv6 = "ip -n a addr add fd00:78::1/64 dev eth0 nodad; ip -n b addr add fd00:78::2/64 dev eth0 nodad";
    // The launcher speaks IPv4 only. Routes keep its connection alive once the address is gone.
    let drop_ipv4 = "own=10.78.0.$((RANK + 1))
        ip route add local $own dev lo metric 9
        ip route add 10.78.0.$((2 - RANK)) dev eth0
        ip addr add 127.1.0.1/32 dev eth0
        ip addr del $own/24 dev eth0";
    let four = |setup: &str| exchange(spare_the_launcher(hosts(setup)).ranks(4));
    vec![
        four(&format!("{bridges}\n{eth0_last}")).trial("tcp::paths::the_same_bridge_on_both_hosts"),
        counts(four(&format!("{SECOND_CABLE}; {eth0_last}; {lead_home}")), "dropped", 1)
            .trial("tcp::paths::an_address_that_leads_to_the_wrong_rank"),
        four(&black_hole).trial("tcp::paths::a_dead_subnet_listed_last"),
        four(&format!("{black_hole}; {eth0_last}")).trial("tcp::paths::a_dead_subnet_listed_first"),
        exchange(hosts(aliases).mca("oob_tcp_if_include", "10.78.0.0/24").ranks(4))
            .trial("tcp::paths::several_addresses_in_different_orders"),
        four(router).trial("tcp::paths::through_a_router"),
        exchange(hosts(ipv6).in_each_rank(drop_ipv4)).trial("tcp::paths::ipv6_only"),
        four(&format!("{ipv6}; for host in a b; do rule $host 'meta nfproto ipv4 tcp dport 7000-7009 drop'; done"))
            .trial("tcp::paths::ipv6_where_ipv4_is_blocked"),
    ]
}

fn speeds() -> Vec<Trial> {
    let two = |more: &str| spare_the_launcher(hosts(&format!("{SECOND_CABLE}; {more}")));
    // A veth always states 10 Gbit/s.
    let slow_eth0 = "echo 100 >speed$RANK; mount --bind speed$RANK /sys/class/net/eth0/speed";
    let late = two("rule a 'iif eth1 drop'; rule b 'iif eth1 drop'").in_each_rank(slow_eth0);
    let mend = "on 0 -- mend a; mend b; await is_connected 10.5.0.2";
    // The worse stream is retired while it holds more than the computing receiver has room for.
    let laden = late.clone().mca("btl_mx_dead_peer_seconds", 6);
    let laden = steps(laden, &["all 8", "on 1 -- sleep 12", "flow 8 60000", mend, "all 8"]);
    let late = steps(late, &["all 8", mend, "all 8"]);
    let even = two("throttle eth0 400mbit; throttle eth1 400mbit");
    let even = steps(even, &["all 8", "flow 1 300000", "on 0 -- await is_connected 10.5.0.2"]);
    vec![
        laden.trial("tcp::speeds::a_retired_stream_keeps_its_unsent_bytes"),
        bulk(late, 56..=80).trial("tcp::paths::the_fast_network_answers_late"),
        bulk(two("throttle eth0 20mbit"), 48..=80)
            .trial("tcp::paths::a_network_is_slower_than_it_says"),
        bulk(even, 16..=48).trial("tcp::bonding::stripes_over_two_paths"),
        bulk(two("").mca("btl_mx_bonding", 0), 0..=0).trial("tcp::bonding::off"),
        bulk(two("").mca("btl_mx_max_btls", 1), 0..=0).trial("tcp::bonding::max_btls"),
        suite_on_4(two(""), &["sizes", "windows", "random"]).trial("tcp::bonding::suite"),
        bulk(two("").mca("btl_mx_if_include", "lo, e*1"), 64..=80).trial("tcp::if_include"),
        bulk(two("").mca("btl_mx_if_exclude", "10.78.0.0/16"), 64..=80).trial("tcp::if_exclude"),
    ]
}

/// `runs` jobs of eight ranks that all dial each other at once, while packets are lost.
fn lossy_starts(runs: u32) -> Job {
    let lose = "for host in a b; do
          rule $host 'tcp dport 7000-7099 numgen random mod 50 0 drop'
          rule $host 'tcp sport 7000-7099 numgen random mod 50 0 drop'
        done";
    let job = hosts(lose).ranks(8).mca("btl_mx_shared_mem", 0).limit(60 + 20 * runs);
    let job = job.driver(&format!(r#"for _ in $(seq {runs}); do "$@"; done"#));
    counts(steps(job, &["all 5000"]), "connections", u64::from(runs) * 8 * 7)
}

fn refusals() -> Vec<Trial> {
    let send = |job: Job| steps(spare_the_launcher(job), &["flow 1 8"]);
    let lost = "rank 0 lost rank 1 on b";
    let blocked = format!(
        "{SECOND_CABLE}
         rule b 'iif eth0 tcp dport 7000 drop'
         rule b 'iif eth1 tcp dport 7000 reject with tcp reset'"
    );
    let blocked = hosts(&blocked).mca("btl_mx_timeout", 300).mca("btl_mx_retries", 2);
    let apart = hosts("cable eth1 10.5.0.1/24 10.6.0.2/24").mca("btl_mx_if_include", "eth1");
    let apart = apart.mca("btl_mx_timeout", 300);
    let filters = hosts("").in_each_rank("export OMPI_MCA_btl_mx_filter=$RANK");
    let cramped = hosts("").ranks(3).mca("btl_mx_port_range", 1);
    let limited = |limits: &str| hosts("").wrapper(&["prlimit", &format!("--nofile={limits}")]);
    let dialler_without_descriptor = |ompi| {
        let job = send(steps(limited("64").ompi(ompi), &["hog 0"]));
        ends_with(job, &[lost, "this rank has run out of file descriptors"])
    };
    let hog_in_acceptor = |job| steps(job, &["hog 1", "on 0 -- await test -e hogged"]);
    let no_ports = "on 0 -- sysctl -qw net.ipv4.ip_local_reserved_ports=1024-65535";
    vec![
        ends_with(
            send(blocked),
            &[
                lost,
                "10.78.0.2:7000: no answer in 300 ms (2 attempts)",
                "10.5.0.2:7000: connection refused",
            ],
        )
        .trial("tcp::refusals::a_blocked_port"),
        ends_with(send(apart), &[lost, "10.6.0.2:7000: network is unreachable"])
            .trial("tcp::refusals::no_path"),
        ends_with(send(filters), &[lost, "btl_mx_filter differs"])
            .trial("tcp::refusals::another_filter"),
        ends_with(
            send(cramped),
            &["from 7000 to 7000: address already in use", "btl_mx_port_range"],
        )
        .trial("tcp::refusals::too_small_a_port_range"),
        ends_with(
            send(hosts("").mca("btl_mx_if_include", "ib0")),
            &["leave no interface", "eth0 10.78.0."],
        )
        .trial("tcp::refusals::no_such_interface"),
        dialler_without_descriptor(V4).trial("tcp::refusals::the_dialler_has_no_descriptor"),
        dialler_without_descriptor(V5).trial("tcp::ompi5::the_dialler_has_no_descriptor"),
        ends_with(
            send(hog_in_acceptor(limited("64"))),
            &[lost, "it has run out of file descriptors"],
        )
        .trial("tcp::refusals::the_acceptor_has_no_descriptor"),
        send(hog_in_acceptor(limited("64:256")))
            .trial("tcp::a_soft_limit_on_descriptors_is_raised"),
        ends_with(send(steps(hosts(""), &[no_ports])), &[lost, "ip_local_port_range"])
            .trial("tcp::refusals::no_port_to_dial_from"),
    ]
}

fn strangers() -> Trial {
    // The last caller waits until it is dropped.
    let calls = "on 0 -- bash -ec 'port=/dev/tcp/10.78.0.2/7000
        : <>$port
        echo GET / HTTP/1.0 >$port
        seq 100000 2>/dev/null >$port || true
        printf \"\\376RULE\" >$port
        cat <$port >/dev/null'";
    let job = steps(hosts(""), &[calls, "all 8", calls, "all 300000"]);
    counts(job, "dropped", 10).trial("tcp::strangers_are_dropped")
}

/// Rank 1 is stopped for `seconds` before the first connection, and then computes for as long
/// with its socket buffer full.
fn absent_peer(seconds: u32) -> Job {
    let stop =
        format!("on 1 -- kill -STOP $PPID; touch stopped; sleep {seconds}; kill -CONT $PPID");
    let compute = format!("on 1 -- sleep {seconds}");
    let job = hosts("").mca("btl_mx_timeout", 500).mca("btl_mx_dead_peer_seconds", 3);
    let job = job.mca("btl_mx_retries", 1).limit(60 + 2 * seconds);
    let all = [&stop, "on 0 -- await test -e stopped", "all 8", &compute, "flow 1000 60000"];
    counts(steps(job, &all), "stalls", 2)
}

fn silences() -> Vec<Trial> {
    // The kernel completes the connection while the dialler is stopped.
    let doze = "post 1 8 -- await sh -c 'ss -Htn state syn-sent | grep -q :7000'
        kill -STOP $PPID; mend b; await is_connected :7000
        while is_connected :7000; do sleep 0.1; done; kill -CONT $PPID";
    let dozer = hosts("rule b 'tcp dport 7000 drop'").mca("btl_mx_retries", 1);
    let cut = |last: &[&str]| {
        let job = spare_the_launcher(hosts(SECOND_CABLE)).mca("btl_mx_if_include", "eth1");
        let job = steps(job.mca("btl_mx_dead_peer_seconds", 3).limit(45), &["all 8"]);
        let job = steps(
            steps(job, &["on 1 -- touch quiet; sleep 100"]),
            &["on 0 -- await test -e quiet"],
        );
        ends_with(steps(job, last), &["rank 0 lost rank 1 on b", "10.5.0.2 has had no answer"])
    };
    // Both ways, or the reset that b sends when it gives up would race with a's own verdict.
    let sever = "rule a 'iif eth1 drop'; rule b 'iif eth1 drop'";
    let (unplug, drop_all) = ("on 0 -- ip -n b link set eth1 down", &format!("on 0 -- {sever}"));
    let when_full = &format!("post 500 60000 -- sleep 1; {sever}");
    // The launcher would end the job first, if it saw the rank go.
    let killed = |ompi| {
        let job = hosts("").ompi(ompi).wrapper(&[
            "sh",
            "-c",
            r#""$@" || [ $? != 137 ] || exec sleep 100; exit 1"#,
            "-",
        ]);
        let job = steps(job, &["all 8", "on 1 -- kill -KILL $PPID", "expect"]);
        ends_with(job, &["rank 0 lost rank 1 on b", "closed without MPI_Finalize"])
    };
    vec![
        absent_peer(6).trial("tcp::silence::an_absent_peer_is_not_dead"),
        absent_peer(300).trial("soak::tcp::a_peer_absent_for_minutes_is_not_dead"),
        counts(steps(dozer, &[doze]), "dropped", 1)
            .trial("tcp::silence::a_dropped_dialler_dials_again"),
        cut(&[unplug, "expect"]).trial("tcp::silence::a_cable_cut_when_idle"),
        cut(&[drop_all, "flow 1 8", "expect"]).trial("tcp::silence::a_cable_cut_under_a_message"),
        cut(&[when_full]).trial("tcp::silence::a_cable_cut_with_the_buffer_full"),
        killed(V4).trial("tcp::ompi4::a_killed_peer_is_named"),
        killed(V5).trial("tcp::ompi5::a_killed_peer_is_named"),
    ]
}

pub fn trials() -> Vec<Trial> {
    let others = vec![
        strangers(),
        lossy_starts(5).trial("tcp::all_dial_at_once_under_loss"),
        lossy_starts(300).trial("soak::tcp::all_dial_at_once_under_loss"),
    ];
    [programs(), paths(), speeds(), refusals(), silences(), others].into_iter().flatten().collect()
}
