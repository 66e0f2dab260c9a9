//! Calls that fail, events, and paths that lead nowhere. No job may hang.

use super::{counted, exchange, job, only_on};
use crate::cable::total_within;
use crate::harness::*;

/// The calls that are made while a port is opened.
const AT_START: &str = "ibv_get_device_list ibv_open_device ibv_query_device ibv_query_port \
    ibv_query_gid_ex ibv_query_pkey ibv_alloc_pd ibv_reg_mr ibv_create_qp ibv_modify_qp ibv_post_send \
    ibv_post_recv ibv_poll_cq ibv_create_cq_ex ibv_alloc_td ibv_alloc_parent_domain";
const RC_AT_START: &str = "ibv_create_cq ibv_create_comp_channel ibv_create_srq ibv_modify_srq \
    ibv_post_srq_recv ibv_req_notify_cq rdma_create_event_channel rdma_bind_addr rdma_listen \
    rdma_get_cm_event";
/// Those of a rank that calls, and of one that answers.
const CALLER: &str = "ibv_create_qp ibv_modify_qp ibv_reg_mr ibv_post_send ibv_poll_cq rdma_create_id \
    rdma_resolve_addr rdma_resolve_route rdma_init_qp_attr rdma_connect rdma_establish";
const CALLEE: &str = "ibv_create_qp ibv_modify_qp ibv_post_recv rdma_init_qp_attr rdma_accept \
    rdma_get_cm_event";
const BY_DATAGRAM: &str = "ibv_create_ah ibv_modify_qp ibv_post_send";
const UD: &str = "ibv_create_ah ibv_post_send ibv_post_recv ibv_poll_cq";

fn one_port(transport: Transport) -> Job {
    job(transport).env("ADAPTER_PORTS", "rxe0").env("ADAPTER", "mlx5").limit(100)
}

/// Rank 0 calls first.
fn failing(job: Job, rank: usize, rule: &str) -> Job {
    let job = job.program("steps").args(&["flow", "100", "8"]);
    exchange(only_on(job, rank, "ADAPTER_FAIL", rule))
        .check(|outcome| outcome.read("failed").map(drop))
}

fn every_call() -> Vec<(String, Job)> {
    let shared = |transport| one_port(transport).mca("btl_mvapi_use_srq", 1);
    let by_datagram = |transport| one_port(transport).mca("btl_mvapi_connect", "datagram");
    let mut sweeps = vec![
        ("ofud".to_owned(), one_port(Ofud), 1, AT_START, &["1+"][..]),
        ("ofud".into(), one_port(Ofud), 1, UD, &["1+@"]),
        ("pml::ud".into(), one_port(Pml).mca("pml_ferrule_links", "ud,tcp"), 0, UD, &["1+@"]),
    ];
    for transport in [Mvapi, Pml] {
        let (name, often) =
            (transport.to_string(), if transport == Mvapi { &["1+@", "1@"][..] } else { &["1+@"] });
        sweeps.extend([
            (name.clone(), one_port(transport), 1, AT_START, &["1+"][..]),
            (name.clone(), shared(transport), 1, RC_AT_START, &["1+"]),
            (name.clone(), one_port(transport), 0, CALLER, often),
            (name.clone(), one_port(transport), 1, CALLEE, often),
            (format!("{name}::datagrams"), by_datagram(transport), 0, BY_DATAGRAM, &["1+@"]),
            (format!("{name}::datagrams"), by_datagram(transport), 1, BY_DATAGRAM, &["1+@"]),
        ]);
    }
    let mut jobs = Vec::new();
    for (name, job, rank, calls, occasions) in sweeps {
        for (call, when) in
            calls.split(' ').flat_map(|call| occasions.iter().map(move |it| (call, it)))
        {
            let job = failing(job.clone(), rank, &format!("{call}:{when}")).may_fail_with(call);
            jobs.push((format!("soak::failing::{name}::rank{rank}::{call}:{when}"), job));
        }
    }
    jobs
}

/// Each rank's ports have the default prefix and the same manager, and `fabrics` of their own.
fn cabled_to(job: Job, fabrics: [&[u32]; 2]) -> Job {
    fabrics.into_iter().enumerate().fold(job, |job, (rank, fabrics)| {
        let port = |(at, fabric)| {
            format!("ib{at} lid={}", 256 * fabric + 2 + 10 * rank as u32 + at as u32)
        };
        let ports: Vec<_> = fabrics.iter().enumerate().map(port).collect();
        only_on(job, rank, "ADAPTER_PORTS", &ports.join(";"))
    })
}

pub fn jobs() -> Vec<(String, Job)> {
    let refusing = |transport| failing(one_port(transport), 1, "ibv_modify_qp:1+@");
    let cause = "to RoCE v2 10.77.0.1/24: at that end, ibv_modify_qp failed: Invalid argument";
    let by_tcp = |job: Job| job.links(&["pml", "tcp"]).says("so TCP serves it: on ");
    let next_rail =
        cabled_to(exchange(job(Pml)).mca("btl_mvapi_connect_timeout", 5), [&[1, 2], &[3, 2]])
            .says("so ib1:1 serves it")
            .says("on ib0:1, cannot connect to InfiniBand");
    let next_rail = total_within(next_rail, "tcp", "sent", 0..1);
    let event = |transport, rule| {
        only_on(one_port(transport), 0, "ADAPTER_EVENT", rule)
            .program("steps")
            .args(&["flow", "20", "8"])
    };
    let fatal = |transport, rule, cause| event(transport, rule).args(&["expect"]).fails_with(cause);
    let down =
        event(Mvapi, "port:9").args(&["on", "0", "sleep 2", "all", "8"]).says("rxe0:1 went down");
    let computing =
        one_port(Pml).program("steps").args(&["post", "1", "8", "sleep 25", "all", "8"]);
    let computing = total_within(computing, "tcp", "sent", 0..1);
    let jobs = [
        (
            "a_refused_attribute_is_named",
            refusing(Mvapi).fails_with("rank 0 lost rank 1").says(cause),
        ),
        ("tcp_serves_a_peer_that_refuses", by_tcp(refusing(Pml))),
        (
            "the_next_rail_serves_a_peer_on_another_fabric",
            counted(next_rail, (1, "ib1"), "bytes_read", 1..),
        ),
        (
            "a_failed_adapter_ends_the_job",
            fatal(Pml, "device:9", "the adapter failed or was removed"),
        ),
        (
            "soak::tcp_serves_a_peer_on_another_fabric",
            by_tcp(cabled_to(exchange(job(Pml)), [&[1], &[2]])),
        ),
        (
            "soak::mvapi::another_fabric_ends_the_job",
            cabled_to(exchange(job(Mvapi)), [&[1], &[2]])
                .limit(600)
                .fails_with("give separate fabrics separate subnet prefixes"),
        ),
        (
            "soak::ofud::another_fabric_ends_the_job",
            cabled_to(exchange(job(Ofud)), [&[1], &[2]]).fails_with("answers no datagram"),
        ),
        ("soak::computing_at_first_contact_is_no_failure", computing),
        (
            "soak::windows_work_on_separate_fabrics",
            suite(
                cabled_to(job(Mvapi), [&[1, 2], &[1, 2]]),
                &["--scale", "0.01", "windows.create"],
            ),
        ),
        ("soak::an_overrun_ends_the_job", fatal(Mvapi, "cq:9", "a completion queue overran")),
        (
            "soak::a_failed_queue_pair_ends_the_job",
            fatal(Ofud, "qp:9", "the queue pair had a fatal error"),
        ),
        ("soak::a_port_that_goes_down_is_reported", down),
    ];
    jobs.into_iter().map(|(name, job)| (name.into(), job)).chain(every_call()).collect()
}
