//! The parameters that mvapi and ofud have in common.

#![forbid(unsafe_code)]

ferrule_base::params! {
    /// Which addresses the ports use, and what a host's ranks may take of its adapters.
    pub struct Config {
        subnet: Vec<String> = "", List,
            "Use only addresses in these subnets, such as 10.1.0.0/16, or for an InfiniBand prefix \
             fe80:0:0:1::/64";
        vlan: Option<u16> = "auto", Number(0, 4094),
            "Use only RoCE addresses on this VLAN, where 0 is untagged";
        gid_index: Option<u8> = "auto", Number(0, 255), "Use only this entry of a port's GID table";
        host_pinned_limit: Option<usize> = "auto", Size(0, i64::MAX),
            "What all of a host's ranks may pin for queues and buffers; auto is 1/16 of its memory";
        host_queue_pairs: Option<usize> = "auto", Number(0, i64::MAX),
            "The connections that all of a host's ranks may have on one port; auto, and the most, \
             is 3/4 of what the device has";
        thread_domains: bool = "1", Flag,
            "Have the driver leave out its locks, if it can and the trial finds that to work";
    }
}
