//! Which ports a rank takes, and what each carries.

use super::{counted, exchange, job, only_on};
use crate::cable::total_within;
use crate::harness::*;

const MIB: u64 = 1 << 20;
/// More than a port sends for its trial, and to connect.
const FEW: u64 = 30;

/// Rank 1 receives one message of 32 MiB, of which it reads so many MiB through each device.
fn one_long_message(job: Job, speeds: [u32; 2], shares: [u64; 2]) -> Job {
    let ports = format!("rxe0 on=0 speed={}; rxe1 on=1 speed={}", speeds[0], speeds[1]);
    let job = job.env("ADAPTER_PORTS", ports).program("rdma").args(&["long", "32"]).prints("done");
    ["rxe0", "rxe1"].into_iter().zip(shares).fold(job, |job, (port, share)| {
        counted(
            job,
            (1, port),
            "bytes_read",
            (share * MIB).saturating_sub(MIB)..=(share + share.min(1)) * MIB,
        )
    })
}

/// A management port, and eleven adapters on one fabric, of which 2 to 10 are beside processor 1.
fn a_dozen_ports(transport: Transport) -> Job {
    let adapter = |at: u32| {
        format!(
            "; mlx5_{at} lid=$((100 * RANK + {at} + 1)) prefix=1 speed=200 cpus={}",
            u32::from((2..=10).contains(&at))
        )
    };
    let ports = format!("mlx5_0 speed=25 cpus=1{}", (1..12).map(adapter).collect::<String>());
    let job = job(transport).in_each_rank(&format!("export ADAPTER_PORTS=\"{ports}\""));
    let job = job.wrapper(&["taskset", "-c", "1"]).program("steps");
    let job = job.args(&["flow", "8", "600000", "flow", "200", "8"]);
    let sends = |job, port, range| counted(job, (0, port), "sends", range);
    let (first, second) = if transport == Pml { (200, 0..FEW) } else { (FEW, FEW..150) };
    let job = sends(sends(job, "mlx5_2", first..u64::MAX), "mlx5_3", second);
    let job = counted(job, (1, "mlx5_3"), "sends", 1..);
    ["mlx5_0", "mlx5_1", "mlx5_10"].into_iter().fold(job, |job, port| sends(job, port, 0..1))
}

/// ob1 takes turns among the fast ports.
fn beside_a_management_port() -> Job {
    let ports =
        "eth speed=25; ib0 lid=$((10 * RANK + 2)) speed=100; ib1 lid=$((10 * RANK + 3)) speed=100";
    let job = job(Mvapi).in_each_rank(&format!("export ADAPTER_PORTS=\"{ports}\""));
    let job = job.program("steps").args(&["flow", "8", "1048576", "flow", "200", "8"]);
    let job = counted(counted(job, (0, "ib0"), "sends", FEW..), (0, "ib1"), "sends", FEW..);
    let job = counted(counted(job, (0, "eth"), "sends", ..FEW), (1, "eth"), "bytes_read", 0..1);
    counted(counted(job, (1, "ib0"), "bytes_read", 2 * MIB..), (1, "ib1"), "bytes_read", 2 * MIB..)
}

/// Each rank has its own subnet on the cable, with a route in a table of its own, and both have the
/// same on a slow port.
fn routed() -> Job {
    let lay = "for end in 0 1; do
          ip addr add 10.8$end.0.1/24 dev veth$end
          ip route add default via 10.8$end.0.254 dev veth$end table 10$end
          ip route add 10.8$((1 - end)).0.1 dev veth$end
          ip neigh add 10.8$((1 - end)).0.1 dev veth$end lladdr 02:00:00:00:00:0$((2 - end))
        done
        ip link add dummy9 type dummy; ip addr add 10.89.0.1/24 dev dummy9; ip link set dummy9 up
        rdma link add rxe9 type rxe netdev dummy9";
    let job = job(Pml).setup(lay).driver(
        r#""$@" || status=$?
        rdma link delete rxe9; ip link del dummy9
        for end in 0 1; do
          ip route flush table 10$end; ip route del 10.8$((1 - end)).0.1
          ip addr del 10.8$end.0.1/24 dev veth$end
        done
        exit ${status-0}"#,
    );
    let job = job
        .in_each_rank(r#"export ADAPTER_PORTS="rxe$RANK on=$RANK speed=400; rxe9 on=9 speed=25""#);
    let job = job.mca("pml_ferrule_rdma_subnet", "10.80.0.0/12").mca("pml_ferrule_verbose", 1);
    let job = exchange(job).says("ferrule: rank ").says("rxe0:1 to RoCE v2 10.81.0.1/24");
    counted(counted(job, (0, "rxe9"), "sends", ..FEW), (1, "rxe1"), "bytes_read", MIB..)
}

/// Every rank has room for one peer, and three of them.
fn over_budget() -> Job {
    let job = job(Pml).ranks(4).mca("pml_ferrule_rdma_host_queue_pairs", 8);
    let job = job.mca("pml_ferrule_rc_if_include", "rxe0");
    let job =
        suite(job.links(&["pml", "rc", "ud"]), &["--scale", "0.01", "order", "random.traffic"]);
    total_within(total_within(job, "rc", "connections", 2..=8), "tcp", "sent", 0..1)
}

fn info() -> Job {
    let ports = "eth speed=25; ib0 lid=2 speed=100 cpus=4095; ib1 lid=3 speed=100";
    let ask = format!(
        "export LD_PRELOAD='{}' OMPI_MCA_mca_base_component_path=$PWD/../../../ompi-$(mpirun --version | awk 'NR == 1 {{ print $NF }}'):SYSTEM_DEFAULT
        ADAPTER=mana ADAPTER_PORTS='rxe0' '{info}' >mana || :
        ADAPTER_PORTS='{ports}' '{info}' || :; cat mana",
        super::library(),
        info = in_checkout("target/tool/ferrule-info").display(),
    );
    let lines = [
        "ib1:1 InfiniBand fe80::3, 100000 Mbit/s, near: short and long messages",
        "ib0:1 InfiniBand fe80::2, 100000 Mbit/s, far (NUMA distance 20): long messages",
        "25000 Mbit/s, near: a spare",
        "RC: 0 bytes inline, unsignalled sends, emulated atomics",
        "btl mvapi      ready\nbtl ofud       installed, but this host has no port for it",
    ];
    lines.into_iter().fold(
        Job::new(Stock).needs(super::build_library).installed("true").driver(&ask).limit(300),
        Job::prints,
    )
}

pub fn jobs() -> Vec<(String, Job)> {
    let slow_at_one_end =
        only_on(job(Pml), 0, "ADAPTER_PORTS", "rxe0 on=0 speed=10; rxe1 on=1 speed=10");
    let jobs = [
        ("one_message_takes_both_devices", one_long_message(job(Pml), [100, 100], [16, 16])),
        ("a_device_ten_times_slower_is_left_alone", one_long_message(job(Pml), [10, 100], [0, 32])),
        ("soak::stripes_follow_the_speeds", one_long_message(job(Pml), [200, 100], [21, 11])),
        (
            "soak::stripes_follow_the_slower_ends",
            one_long_message(slow_at_one_end, [200, 100], [16, 16]),
        ),
        ("a_rank_takes_the_nearest_of_a_dozen", a_dozen_ports(Pml)),
        ("soak::mvapi::a_rank_takes_the_nearest_of_a_dozen", a_dozen_ports(Mvapi)),
        ("mvapi::a_management_port_is_left_alone", beside_a_management_port()),
        ("routed_ports_beat_a_management_network", routed()),
        ("datagrams_serve_the_peers_past_the_budget", over_budget()),
        (
            "soak::two_rails_with_threads",
            suite(job(Pml).ranks(3), &["--scale", "0.02", "--threads"]),
        ),
        ("soak::ferrule_info_shows_the_rails", info()),
    ];
    jobs.into_iter().map(|(name, job)| (name.into(), job)).collect()
}
