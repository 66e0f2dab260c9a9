//! The `btl_ofud_*` parameters.

#![forbid(unsafe_code)]

use ferrule_base::params;

use crate::verbs::{Path, Port};

params! {
    /// What the user can set for the datagram link.
    pub struct Config {
        max_btls: usize = "4", Number(1, 64), "The most ports that a rank uses, the nearest fast ones first";
        if_include: Vec<String> = "", List, "Use only these ports, as device or device:port";
        if_exclude: Vec<String> = "", List, "Do not use these ports, as device or device:port";
        ib_pkey_index: Option<u16> = "auto", Number(0, 0xffff),
            "The index of the partition key; auto is the first with full membership";
        ib_qkey: u32 = "0x01330133", Number(0, 0x7fff_ffff), "The key of the queue pairs";
        ib_service_level: u8 = "0", Number(0, 15), "The service level";
        ib_traffic_class: Option<u8> = "auto", Number(0, 255),
            "The traffic class, which on RoCE v2 is the DSCP times 4; auto is the site's, or else 106";
        ib_src_path_bits: u8 = "0", Number(0, 127), "The source path bits";
        ib_mtu: usize = "4096", Number(256, 4096),
            "The most bytes in a packet, for a path that is narrower than its two ports";
        sd_num: usize = "128", Number(4, 1 << 20),
            "Sends at a time for each port, with two buffers each; lowered to fit the device, \
             the locked-memory limit and host_pinned_limit";
        rd_num: Option<usize> = "auto", Number(4, 1 << 20),
            "Receive buffers for each port, lowered likewise; auto is 4 a rank, from 1024 to 4096";
        retry_min_us: u64 = "1000", Number(100, 1_000_000),
            "The fewest microseconds before a packet is sent again with no sign that it was lost";
        probe: bool = "1", Flag,
            "Ask a silent peer's host over TCP whether that process still exists";
        peer_timeout: u64 = "0", Number(0, 1 << 30),
            "Seconds without an answer after which a peer counts as gone, even if it is only \
             computing; 0 waits for ever";
        mpool: () = "", NoEffect, "packets are copied through buffers that ofud registers itself";
    }
}

impl Config {
    pub fn path(&self, port: &Port) -> Path {
        Path {
            pkey_index: self.ib_pkey_index.unwrap_or(port.caps.pkey_index),
            service_level: self.ib_service_level,
            source_path_bits: self.ib_src_path_bits,
            static_rate: 0,
            traffic_class: self.ib_traffic_class.unwrap_or(port.caps.traffic_class),
        }
    }

    /// The receive buffers wanted in a job of `ranks`: two packets from each fill half of them.
    pub fn receives(&self, ranks: usize) -> usize {
        self.rd_num.unwrap_or((4 * ranks).clamp(1024, 4096))
    }
}
