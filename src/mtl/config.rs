//! The MTL's parameters.

use crate::portals::{LONGEST_KEPT, builtin};

ferrule_base::params! {
    /// The settings of the MTL and its providers.
    pub struct Config {
        priority: i32 = "60", Number(0, 1000),
            "Rank among MTLs and PMLs when the component is named; it must beat ob1 and ucx";
        provider: Option<&'static str> = "auto", Choice(&["builtin", "system"]),
            "Who performs Portals 4 operations; auto is the system's library if built with one";
        link: &'static str = "tcp", Choice(&["tcp", "rc", "ud"]),
            "What the built-in provider uses between hosts: TCP, or RC or UD verbs";
        short_limit: usize = "256k", Size(0, LONGEST_KEPT as i64),
            "Largest message that a receiver keeps whole if it is unexpected";
        long_protocol: &'static str = "rndv", Choice(&["eager", "rndv"]),
            "Whether a longer message is sent whole at once, or mostly fetched by its receiver";
        eager_limit: usize = "32k", Size(0, i64::MAX),
            "Bytes of a long message that the rndv protocol sends at once";
        max_msg_size: usize = "1g", Size(64, i64::MAX),
            "Largest single put or get; the interface's own limit also applies";
        short_recv_num: usize = "32", Number(1, 1 << 16),
            "Blocks of memory for the payload of unexpected messages";
        short_recv_size: usize = "2m", Size(64, 1 << 40),
            "Size of each of those blocks; the built-in provider allocates only what it needs";
        get_retransmit_timeout: u64 = "10000", Number(0, i64::MAX),
            "Microseconds for which a get that its target dropped is tried again";
        send_event_queue_size: usize = "1024", Number(4, 1 << 24),
            "Events that the system provider can hold for puts and gets; more operations wait";
        recv_event_queue_size: usize = "1024", Number(4, 1 << 24),
            "Events that the system provider can hold for arrivals before it disables the portal";
        use_logical: bool = "0", Flag,
            "Address peers by rank, resolving the whole job at start and admitting no other job";
        shortcut: bool = "1", Flag,
            "Take sends and receives of contiguous data and vectors straight from the MPI call, \
             ahead of pml/cm";
        test_faults: usize = "0", Number(0, i64::MAX),
            "For tests: the built-in provider disables its portal after this many puts, and \
             drops a get after this many gets; 0 is never";
    }
}

impl Config {
    /// `short_limit`, lowered to what fits one block and one put.
    pub fn longest_short(&self) -> usize {
        self.short_limit.min(self.short_recv_size).min(self.max_msg_size)
    }

    pub fn builtin(&self) -> builtin::Settings {
        builtin::Settings { logical: self.use_logical, fault_period: self.test_faults }
    }

    #[cfg(feature = "system-portals")]
    pub fn system(&self) -> crate::portals::system::Settings {
        crate::portals::system::Settings {
            logical: self.use_logical,
            send_events: self.send_event_queue_size,
            receive_events: self.recv_event_queue_size,
            blocks: self.short_recv_num,
            block_size: self.short_recv_size,
            short_limit: self.longest_short(),
        }
    }
}
