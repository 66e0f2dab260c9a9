//! Asks the kernel whether osc/rdma has mapped a window into the other ranks of this host.

#![forbid(unsafe_code)]

/// How the files of such windows start, under Open MPI's shmem/mmap and shmem/posix.
const FILES: [&str; 2] = ["/osc_rdma.", "/open_mpi."];

/// Whether `address` lies in such a window, and not in memory that the program brought, which may
/// be shared too. This is slow.
pub fn is_shared_window(address: u64) -> bool {
    let holds = |line: &str| {
        let (range, rest) = line.split_once(' ')?;
        let (start, end) = range.split_once('-')?;
        let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        range.contains(&address).then(|| FILES.iter().any(|name| rest.contains(name)))
    };
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    String::from_utf8_lossy(&maps).lines().find_map(holds).unwrap_or(false)
}
