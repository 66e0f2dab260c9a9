//! The TCP link's parameters.

#![forbid(unsafe_code)]

use std::time::Duration;

ferrule_base::params! {
    /// The parameters of the TCP link.
    pub struct Config {
        if_include: Vec<String> = "", List,
            "The only interfaces to use between hosts: names, globs such as eth*, or subnets; \
             if this and if_exclude are empty, those of btl_tcp apply";
        if_exclude: Vec<String> = "", List,
            "Interfaces not to use between hosts: names, globs such as docker*, or subnets";
        port_min: Option<u16> = "auto", Number(1, 65535),
            "The lowest TCP port to listen on; each rank takes one; if this and port_range are \
             auto, btl_tcp_port_min_v4 and btl_tcp_port_range_v4 apply";
        port_range: Option<u32> = "auto", Number(1, 65535),
            "How many ports from port_min up may be used";
        timeout: u32 = "10000", Number(0, 0xffff_ffff),
            "Milliseconds that one attempt to connect may take, outages included, with 0 for \
             the kernel's own limit";
        retries: u32 = "3", Number(0, 1_000_000),
            "Attempts to connect to each address of a peer";
        filter: u32 = "0xdeadbeef", Number(0, 0xffff_ffff),
            "A number that two ranks must share to connect over TCP";
        encrypt: bool = "0", Flag,
            "Whether all traffic between hosts must be encrypted, which only TCP can do";
        bonding: bool = "1", Flag,
            "Whether large messages are striped over equally fast paths";
        max_btls: usize = "8", Number(1, 64),
            "The most paths to one peer that bonding uses";
        max_streams: usize = "8", Number(1, 32),
            "The most TCP streams that long transfers to one peer grow to, while more of them help";
        dead_peer_seconds: u32 = "60", Number(3, 43200),
            "Seconds for which a peer's host may answer nothing before the peer counts as lost";
        congestion: Option<&'static str> = "auto", Choice(&["system", "bbr", "cubic", "reno", "dctcp"]),
            "TCP congestion control; auto is the system's, with Reno in place of CUBIC or BBR on short round trips";
    }
}

impl Config {
    pub(super) fn most_paths(&self) -> usize {
        if self.bonding { self.max_btls } else { 1 }
    }

    pub(super) fn connect_limit(&self) -> Option<Duration> {
        (self.timeout > 0).then(|| Duration::from_millis(self.timeout.into()))
    }

    /// How long an attempt to connect goes on while there is no route.
    pub(super) fn outage_limit(&self) -> Duration {
        self.connect_limit().unwrap_or(self.dead_time())
    }

    pub(super) fn dead_time(&self) -> Duration {
        Duration::from_secs(self.dead_peer_seconds.into())
    }
}
