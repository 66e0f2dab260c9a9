//! Asks the kernel whether osc/rdma has mapped a window into the other ranks of this host.

#![forbid(unsafe_code)]

/// How the files of such windows start, under Open MPI's shmem/mmap and shmem/posix.
const FILES: [&str; 2] = ["/osc_rdma.", "/open_mpi."];

/// Whether `address` lies in such a window, and not in memory that the program brought, which may
/// be shared too. This is slow.
pub fn is_shared_window(address: u64) -> bool {
    let mut all = ferrule_base::mappings::of_this_process().into_iter();
    let holder = all.find(|it| it.range.contains(&(address as usize)));
    holder.is_some_and(|it| FILES.iter().any(|name| it.path.contains(name)))
}
