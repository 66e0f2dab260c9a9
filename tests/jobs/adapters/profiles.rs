//! The suite on each device's limits and quirks, and what carries over to real ones.

use super::{counted, exchange, job};
use crate::cable::total_within;
use crate::harness::*;

/// Each profile, whether it has RC and UD, and what its trial must find for the first of those.
const PROFILES: [(&str, bool, bool, &str); 8] = [
    (
        "mlx5",
        true,
        true,
        "256 bytes inline, unsignalled sends, the adapter's atomics, no driver locks",
    ),
    ("bnxt_re", true, true, "96 bytes inline, unsignalled sends, emulated atomics"),
    ("irdma", true, true, "48 bytes inline, unsignalled sends, emulated atomics"),
    ("cxgb4", true, false, "256 bytes inline, unsignalled sends, emulated atomics"),
    ("efa", false, true, "32 bytes inline, every send signalled"),
    ("hfi1", true, true, " 0 bytes inline, unsignalled sends, the adapter's atomics"),
    ("mana", true, false, " 0 bytes inline, unsignalled sends, emulated atomics"),
    ("erdma", true, false, "96 bytes inline, unsignalled sends, emulated atomics"),
];
const BRIEF: &[&str] = &["--scale", "0.01", "sizes", "modes", "windows.create"];

fn under(transport: Transport, profile: &str) -> Job {
    let one_port = [("btl_mvapi_if_include", "rxe0"), ("btl_ofud_if_include", "rxe0")];
    job(transport).env("ADAPTER", profile).mcas(&one_port)
}

fn finds(job: Job, findings: &str) -> Job {
    let verbose = job.prefix() + "verbose";
    job.mca(&verbose, 1).says("ferrule: rank ").says(findings)
}

fn whole(job: Job) -> Job {
    suite(job.ranks(3).limit(1200), &["--scale", "0.02", "--skip", "burst.sender_computes"])
}

fn speed() -> Vec<(&'static str, Job)> {
    let rdma = |job: Job, args: &[&str]| job.program("rdma").args(args).prints("done");
    let long = counted(exchange(under(Pml, "mlx5")), (0, "rxe0"), "relaxed", 1..);
    let long = counted(long, (0, "rxe0"), "unlocked", 2..);
    // The trial, and what a connection and a window need, take a few requests of their own.
    let puts = |job| {
        let job = total_within(rdma(job, &["puts", "2000"]), "rc", "transfers", 2000..2100);
        counted(total_within(job, "rc", "work_requests", 2000..2400), (1, "rxe0"), "relaxed", 0..1)
    };
    let class = |job, class: u64| counted(exchange(job), (0, "mlx5_0"), "class", class..=class);
    let classed = job(Mvapi).env("ADAPTER_PORTS", "mlx5_0 class=162");
    vec![
        ("long_buffers_are_relaxed_and_queues_unlocked", long),
        ("puts_share_their_fences", puts(under(Pml, "mlx5"))),
        ("a_truncated_file_is_registered_again", rdma(under(Pml, "mlx5"), &["truncated"])),
        (
            "soak::mvapi::a_truncated_file_is_registered_again",
            rdma(under(Mvapi, "mlx5"), &["truncated"]),
        ),
        ("datagrams_take_the_lossless_class", class(job(Ofud).env("ADAPTER_PORTS", "mlx5_0"), 106)),
        (
            "soak::connections_take_the_sites_class",
            class(classed.mca("btl_mvapi_connect", "datagram"), 162),
        ),
    ]
}

pub fn jobs() -> Vec<(String, Job)> {
    let mut jobs: Vec<_> = speed().into_iter().map(|(name, job)| (name.into(), job)).collect();
    let swapped = suite(under(Mvapi, "big-endian"), &["--scale", "0.01", "windows.create"]);
    jobs.push(("swapped_atomics_are_done_without".into(), finds(swapped, "emulated atomics")));
    for (profile, has_rc, has_ud, findings) in PROFILES {
        let pml = under(Pml, profile).links(&["pml", if has_rc { "rc" } else { "ud" }]);
        let pml = total_within(pml, "tcp", "sent", 0..1);
        jobs.push((format!("{profile}::pml"), finds(suite(pml.clone(), BRIEF), findings)));
        jobs.push((format!("soak::{profile}::pml"), whole(pml)));
        for (transport, _) in [(Mvapi, has_rc), (Ofud, has_ud)].into_iter().filter(|it| it.1) {
            jobs.push((format!("soak::{profile}::{transport}"), whole(under(transport, profile))));
        }
    }
    jobs
}

/// Two of the devices are iWARP, which Soft-RoCE cannot pass for.
pub fn on_iwarp() -> Guest {
    ["cxgb4", "erdma"].into_iter().fold(Guest::new().siw(), |guest, profile| {
        let job = whole(job(Pml).env("ADAPTER", profile));
        guest.job(format!("soak::adapters::{profile}::pml_on_siw"), job)
    })
}
