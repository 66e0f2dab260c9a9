//! The parameters that every component has, and that act on the whole process.

ferrule_base::params! {
    /// Diagnostics and waiting. Set for one component, they apply to all in the process.
    pub struct Options {
        verbose: bool = "0", Level,
            "Print a line for each peer with the link chosen and the reason";
        summary: bool = "0", Flag, "Print each link's counters when the rank finalizes";
        report: &'static str = "off", Choice(&["off", "text", "json"]),
            "Have rank 0 print the whole job's links, message sizes, waiting times and advice at \
             MPI_Finalize; 1 means text";
        watchdog: u32 = "0", Number(0, 1 << 30),
            "Seconds of waiting with nothing moving after which a rank prints what it waits for; 0 is never";
        dump_signal: &'static str = "none", Choice(&["none", "usr1", "usr2", "urg", "winch"]),
            "A signal that makes a rank print its queues and credits at its next MPI call";
        ranks_may_leave: bool = "0", Flag,
            "A lost rank ends the job only once it is needed; Open MPI 4.1 implies this with \
             --enable-recovery or orte_allowed_exit_without_sync";
        idle_sleep: u32 = "0", Number(0, 1_000_000),
            "The longest nap, in microseconds, of a rank that has had nothing to do for a \
             millisecond; 0 keeps it spinning, which is fastest";
    }
}
