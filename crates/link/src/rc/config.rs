//! The parameters of mvapi's link.

#![forbid(unsafe_code)]

use ferrule_base::params::{Owner, Rule, Source};

use crate::verbs::{self, Selection};

const MTUS: Rule = Rule::Choice(&["256", "512", "1024", "2048", "4096", "1", "2", "3", "4", "5"]);
const MAX: i64 = i32::MAX as i64;

ferrule_base::params! {
    /// What the user asks for. Each port then cuts it to fit the device and the memory limit.
    pub struct Config {
        if_include: Vec<String> = "", List, "The only ports to use, each as device or device:port";
        if_exclude: Vec<String> = "", List, "Ports not to use, each as device or device:port";
        max_btls: i64 = "4", Number(-1, MAX), "The most ports that a rank uses, the nearest fast ones first, or -1 for all";
        connect: Option<&'static str> = "auto", Choice(&["rdmacm", "datagram"]),
            "How connections are made: through rdma_cm, or by datagrams, which need no IP address";
        connect_timeout: u64 = "0", Number(0, MAX),
            "Seconds after which a first contact that has no answer fails; 0 is 20 where the peer has \
             another way, and otherwise waits for a peer that may be stopped";
        eager_buffer_size: usize = "4k", Size(1024, 1 << 20),
            "The buffers of the high-priority queue pair; longer frames take several";
        max_buffer_size: usize = "32k", Size(1024, 1 << 20),
            "The buffers of the low-priority queue pair";
        rd_num: u32 = "128", Number(2, MAX),
            "Receives posted for each peer, of which at most 255 are used; 1/32 as many for \
             the low-priority queue pair";
        rd_low: Option<u32> = "auto", Number(0, MAX),
            "Used receives are posted again when this many are left; auto is 7/8 of rd_num";
        rd_win: Option<u32> = "auto", Number(1, MAX),
            "Credits owed to a peer before a packet is sent just to return them, and at least a \
             third of rd_num; auto is half of rd_num";
        sd_num: u32 = "192", Number(4, 4096),
            "Work requests in a high-priority send queue; a quarter as many in a low-priority one";
        use_srq: Option<bool> = "auto", Flag,
            "Share receive queues among all peers; auto does so above 16 ranks, or when locked \
             memory is short";
        srq_rd_max: u32 = "1000", Number(4, MAX),
            "The most receives in a shared queue, which doubles when it runs low if locked memory \
             allows; 1/8 as many for the low-priority one";
        srq_rd_per_peer: u32 = "16", Number(0, 4096),
            "Receives that a shared queue gains each time the number of peers doubles";
        srq_sd_max: u32 = "192", Number(1, MAX),
            "Work requests under way to one peer's shared queue; at least 4 are allowed";
        use_eager_rdma: bool = "1", Flag,
            "Let the busiest peers write short messages into a ring, if writes land in order";
        eager_rdma_threshold: u32 = "16", Number(0, MAX),
            "Short messages from a peer before it is given a ring";
        max_eager_rdma: usize = "16", Number(0, MAX), "The most peers that are given a ring";
        eager_rdma_num: u32 = "32", Number(1, MAX), "Slots in a ring, of which at most 255 are used";
        writes_in_order: Option<bool> = "auto", Flag,
            "Whether the adapter places the bytes of a write in order; auto asks it, and a wrong 1 \
             corrupts messages";
        use_atomics: bool = "1", Flag,
            "Use the adapter's atomics if it has them, and otherwise emulate them";
        max_inline_data: u32 = "256", Size(0, 1024),
            "The most bytes that are copied into a work request, if the device allows as many";
        max_transfer_size: usize = "1g", Size(4096, 1 << 30),
            "Puts and gets are split into work requests of at most this size";
        relaxed_ordering: bool = "1", Flag,
            "Let the bus reorder the adapter's writes into the buffers of long messages";
        reg_mru_len: usize = "1024", Number(0, MAX), "Unused registrations that are kept";
        ib_cq_size: u32 = "4095", Number(1, MAX),
            "Entries in the first completion queue; more queues are added as peers connect";
        ib_mtu: &'static str = "4096", MTUS,
            "The largest MTU, in bytes or as verbs' code from 1 to 5; the ports may lower it";
        ib_qp_ous_rd_atom: u8 = "16", Number(1, 254),
            "Reads and atomics under way on one queue pair";
        ib_max_rdma_dst_ops: u8 = "16", Number(1, 254),
            "Reads and atomics that one queue pair serves at once";
        ib_timeout: u8 = "18", Number(0, 31),
            "A packet is sent again after 4.096 microseconds times 2 to this power";
        ib_retry_count: u8 = "6", Number(0, 7),
            "Times that a packet is sent again before its peer is lost; Soft-RoCE takes 7 as endless";
        ib_min_rnr_timer: u8 = "8", Number(0, 31),
            "Verbs' code for the pause after a shared receive queue was found empty";
        ib_rnr_retry: u8 = "7", Number(0, 7),
            "Tries after a shared receive queue was found empty; 7 is endless";
        ib_pkey_ix: Option<u16> = "auto", Number(0, 65535),
            "The index of the partition key; auto is the first with full membership";
        ib_traffic_class: Option<u8> = "auto", Number(0, 255),
            "The traffic class, which on RoCE v2 is the DSCP times 4; auto is the site's, or else 106 \
             for connections by datagram";
        ib_service_level: u8 = "0", Number(0, 15), "The service level";
        ib_static_rate: u8 = "0", Number(0, 255), "Verbs' code for a rate limit, or 0 for none";
        ib_src_path_bits: u8 = "0", Number(0, 127), "The low bits of the source LID";
        ib_psn: () = "", NoEffect, "each connection starts at a random packet number";
        ib_sg_list_size: () = "", NoEffect, "every work request has one buffer";
        mpool: () = "", NoEffect, "mvapi has its own registration cache";
    }
}

impl Config {
    /// With the parameters that mvapi shares with ofud, from `source`.
    pub(crate) fn selection(
        &self,
        source: &(impl Source + ?Sized),
    ) -> Result<Selection<'_>, String> {
        Ok(Selection {
            owner: Owner::MVAPI,
            include: &self.if_include,
            exclude: &self.if_exclude,
            max_ports: self.max_btls.try_into().unwrap_or(usize::MAX),
            config: verbs::Config::load(source, Owner::MVAPI)?,
        })
    }
}
