//! How far an adapter is from the processors that this rank may run on.

#![forbid(unsafe_code)]

use std::path::Path;

use ferrule_base::number_list;
use rustix::thread::{CpuSet, sched_getaffinity};

/// The kernel's figures for a NUMA node's distance from itself, and from another socket.
const NEAR: u32 = 10;
const FAR: u32 = 20;

/// The distance of the adapter with this directory in sysfs. One that does not say is near.
pub(super) fn distance(adapter: &Path) -> u32 {
    let read = |path: &Path| std::fs::read_to_string(path).unwrap_or_default();
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let is_ours = |list: &str| {
        let cpus = number_list(list);
        cpus.filter(|&cpu| cpu < CpuSet::MAX_CPU).any(|cpu| allowed.is_set(cpu))
    };
    let beside = read(&adapter.join("device/local_cpulist"));
    if beside.trim().is_empty() || is_ours(&beside) {
        return NEAR;
    }
    let about = |node: &str, file: &str| {
        read(format!("/sys/devices/system/node/node{}/{file}", node.trim()).as_ref())
    };
    let distances = about(&read(&adapter.join("device/numa_node")), "distance");
    let nodes = read("/sys/devices/system/node/online".as_ref());
    let to_nodes = number_list(&nodes).zip(distances.split_whitespace());
    let to_ours = to_nodes.filter(|(node, _)| is_ours(&about(&node.to_string(), "cpulist")));
    to_ours.filter_map(|(_, it)| it.parse().ok()).filter(|&it| it > NEAR).min().unwrap_or(FAR)
}
