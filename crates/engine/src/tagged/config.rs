//! The parameters of the protocols.

use crate::portals::LONGEST_KEPT;

ferrule_base::params! {
    /// Matched messages.
    pub struct Config {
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
    }
}

impl Config {
    /// `short_limit`, lowered to what fits one block and one put.
    pub fn longest_short(&self) -> usize {
        self.short_limit.min(self.short_recv_size).min(self.max_msg_size)
    }
}
