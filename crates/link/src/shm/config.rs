//! The parameters of the shared-memory link, and the sizes that follow from them.

use super::inbox::{BLOCK, SENDERS_A_LIST};
use super::layout::{Geometry, MOST_RINGS};
use super::tuning::{CpuProfile, Stores, has_slow_cache_lines};

ferrule_base::params! {
    /// The shared-memory link.
    pub struct Config {
        shared_mem: bool = "1", Flag,
            "Use shared memory within a host; with 0, TCP over loopback takes its place";
        single_copy: bool = "1", Flag,
            "Copy straight from or into a peer, where the kernel allows it";
        long_copy: Option<&'static str> = "auto", Choice(&["ring", "direct"]),
            "How two ranks that are both inside MPI move over 32 KiB: through a ring, or each by \
             single copies; auto times both, or is one rank's single copy with over two ranks a \
             processor";
        stores: Option<&'static str> = "auto", Choice(&["cached", "streamed"]),
            "Whether long fragments are written to a ring through the caches, or by non-temporal \
             stores (streamed); auto is the latter between cores that share no cache, on x86-64 \
             processors other than Intel's";
        max_posted_recv: Option<u32> = "auto", Number(1, 16384),
            "Receive slots in the ring of each busy peer, rounded up to a power of two; auto is \
             256, or 128 above 8 ranks on a host";
        ring_size: Option<u32> = "auto", Size(4 << 10, 64 << 20),
            "The most that the data area of a ring grows to, rounded up to a power of two; auto \
             is 4M for all rings of a rank together, and at most 256k each on Intel's processors";
        max_rings: Option<u32> = "auto", Number(0, MOST_RINGS as i64),
            "How many peers can have a ring to one rank at a time; auto is 32";
        inbox_size: Option<u32> = "auto", Size(BLOCK as i64, 64 << 20),
            "The most that the queue grows to which all other peers of a rank share; auto is 4k for \
             each rank on a host";
        ack_reserve: Option<u32> = "auto", Size(0, 64 << 20),
            "Room for acknowledgements to a rank that find its ring and inbox full, 128 bytes each, \
             which takes memory only when used; auto is 1M";
    }
}

impl Config {
    pub(super) fn profile(&self, ranks: usize) -> CpuProfile {
        let (slow_cache_lines, is_crowded) = (has_slow_cache_lines(), is_crowded(ranks));
        // valgrind would take what a peer wrote into a receive buffer for uninitialised.
        let is_watched = std::env::var("LD_PRELOAD").is_ok_and(|it| it.contains("vgpreload"));
        CpuProfile {
            slow_cache_lines,
            prefers_single_copy: self
                .long_copy
                .map_or(slow_cache_lines && !is_watched, |it| it == "direct"),
            times_long_copies: self.long_copy.is_none() && !is_watched,
            origin_copies_all: self.long_copy.is_none() && is_crowded && !is_watched,
            stores: self.stores(ranks),
        }
    }

    /// How one of `ranks` ranks on a host writes long data for the others.
    pub fn stores(&self, ranks: usize) -> Stores {
        let may_gain =
            cfg!(target_arch = "x86_64") && !has_slow_cache_lines() && !is_crowded(ranks);
        match self.stores {
            Some("streamed") => Stores::NonTemporal,
            None if may_gain => Stores::Measured,
            _ => Stores::Cached,
        }
    }

    /// The sizes for one of `ranks` ranks on a host, each with `budget` bytes of shared memory.
    pub(super) fn geometry(&self, ranks: usize, budget: usize) -> Geometry {
        // The 26 neighbours of a three-dimensional stencil, and some for collectives.
        let rings = self.max_rings.unwrap_or(32).min(ranks as u32);
        let slots = if ranks <= 8 { 256 } else { 128 };
        let most = if has_slow_cache_lines() { 256 << 10 } else { 2 << 20 };
        let data = ((4 << 20) / rings.next_power_of_two()).min(most);
        let inbox = self.inbox_size.map_or(ranks * (4 << 10), |it| it as usize).min(budget / 2);
        let reserve = self.ack_reserve.unwrap_or(1 << 20);
        let reserve = (reserve as usize).min(budget / 16 / BLOCK * BLOCK);
        let mut geometry = Geometry {
            blocks: inbox.div_ceil(BLOCK).clamp(1, 1 << 13) as u16,
            reserve: reserve.div_ceil(BLOCK) as u16,
            lists: ranks.div_ceil(SENDERS_A_LIST) as u16,
            rings: rings as u16,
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

/// Whether most of a host's `ranks` have to wait for a processor at any time.
pub fn is_crowded(ranks: usize) -> bool {
    // SAFETY: the call has no requirements. It counts the host's, as this rank may be bound to one.
    let processors = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) };
    usize::try_from(processors).is_ok_and(|processors| ranks > 2 * processors)
}
