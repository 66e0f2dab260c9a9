//! The parameters of the shared-memory link, and the sizes that follow from them.

#![forbid(unsafe_code)]

use super::inbox::BLOCK;
use super::layout::{Geometry, MOST_RINGS};
use super::processor::{Habits, has_slow_lines};

crate::params! {
    /// The shared-memory link.
    pub struct Config {
        shared_mem: bool = "1", Flag,
            "Use shared memory within a host; with 0, TCP over loopback takes its place";
        single_copy: bool = "1", Flag,
            "Copy straight from or into a peer, where the kernel allows it";
        long_copy: Option<&'static str> = "auto", Choice(&["ring", "direct"]),
            "How two ranks that are both inside MPI move over 32 KiB: through a ring, or each by \
             single copies; auto is direct on Intel's processors";
        max_posted_recv: Option<u32> = "auto", Number(1, 16384),
            "Receive slots in the ring of each busy peer, rounded up to a power of two; auto is \
             256, or 128 above 64 ranks on a host";
        ring_size: Option<u32> = "auto", Size(4 << 10, 64 << 20),
            "The data area of each ring, rounded up to a power of two; auto falls from 256k to \
             32k as the ranks on a host grow";
        max_rings: Option<u32> = "auto", Number(0, MOST_RINGS as i64),
            "How many peers can have a ring to one rank at a time; auto is 16, or 8 above 64 \
             ranks on a host";
        inbox_size: Option<u32> = "auto", Size(BLOCK as i64, 64 << 20),
            "The queue that all other peers of a rank share; auto is 128k, or 64k above 64 ranks \
             on a host";
    }
}

impl Config {
    pub(super) fn habits(&self) -> Habits {
        let slow_lines = has_slow_lines();
        // valgrind would take what a peer wrote into a receive buffer for uninitialised.
        let is_watched = std::env::var("LD_PRELOAD").is_ok_and(|it| it.contains("vgpreload"));
        Habits {
            slow_lines,
            copies_directly: self.long_copy.map_or(slow_lines && !is_watched, |it| it == "direct"),
        }
    }

    /// The sizes for one of `ranks` ranks on a host, each with `budget` bytes of shared memory.
    pub(super) fn geometry(&self, ranks: usize, budget: usize) -> Geometry {
        let (rings, slots, data, inbox) = match ranks {
            ..=8 => (16, 256, 256 << 10, 128 << 10),
            9..=64 => (16, 256, 64 << 10, 128 << 10),
            _ => (8, 128, 32 << 10, 64 << 10),
        };
        let inbox = self.inbox_size.unwrap_or(inbox).min((budget / 2).try_into().unwrap_or(!0));
        let mut geometry = Geometry {
            blocks: inbox.div_ceil(BLOCK as u32).max(1),
            rings: self.max_rings.unwrap_or(rings).min(ranks as u32),
            slots: self.max_posted_recv.unwrap_or(slots).max(2).next_power_of_two(),
            data: self.ring_size.unwrap_or(data).next_power_of_two(),
        };
        while geometry.size() > budget && geometry.rings > 0 {
            if geometry.data > 32 << 10 {
                geometry.data /= 2;
            } else {
                geometry.rings -= 1;
            }
        }
        geometry
    }
}
