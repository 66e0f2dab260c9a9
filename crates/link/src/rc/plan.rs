//! Cuts the parameters to fit one port: its device's limits, and its share of locked memory and of
//! the host's budget.

#![forbid(unsafe_code)]

use std::time::Duration;

use ferrule_proto::credit::{SPARES, Window};

use super::Config;
use super::wire::{HIGH, LOW};
use crate::verbs::{Abilities, Budget, Buffers, Caps, Path, PinError, RcTuning};

/// Jobs with more ranks share their receive queues.
const MOST_UNSHARED: usize = 16;
const MOST_CUTS: u32 = 12;
/// Queues shrink until so many peers fit the host's budget. Most programs talk to fewer, and it is
/// better to serve the rest in another way than to have all go slowly.
const PLANNED_PEERS: usize = 256;
/// How long a first contact may take where the peer has another way.
const PATIENCE: u64 = 20;
/// Of the number of peers.
const MOST_DOUBLINGS: u32 = 16;
const SMALLEST_BUFFER: usize = 1024;
const LARGEST_SLOT: usize = 2048;
/// What an mlx5 send queue's entry takes beside its inline data.
const ENTRY_OVERHEAD: u32 = 196;
/// Send buffers are added this many at a time, for each priority.
pub const SEND_BUFFERS: [usize; 2] = [16, 4];
/// The most times that they are.
const SEND_GROWTH: usize = 16;

/// The queues of one priority.
#[derive(Clone, Copy, Debug)]
pub struct QueueSizes {
    pub buffer_size: usize,
    pub sends: u32,
    pub window: Window,
    /// With the spares; 0 with a shared queue.
    pub receives: u32,
    /// A shared queue's receives at first, its gain when the peers double, and its most.
    pub shared: [u32; 3],
}

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub priorities: [QueueSizes; 2],
    pub shared: bool,
    /// Whether a shared queue that runs low may grow to its most.
    pub shared_grows: bool,
    /// The cap on a priority's `sends` towards a shared queue.
    pub sends_to_shared: u32,
    /// How many times send buffers may be added.
    pub send_growth: usize,
    pub able: Abilities,
    /// Those that fit the budget, for each priority. Only peers with no other way go beyond it.
    pub most_peers: usize,
    pub patience: Duration,
    first_cq: u32,
    largest_cq: u32,
    pub rings: usize,
    pub ring_slots: u32,
    pub slot_size: usize,
    pub ring_threshold: u32,
    pub writes_in_order: Option<bool>,
    pub relaxed_ordering: bool,
    pub max_transfer: usize,
    pub tuning: RcTuning,
    /// The traffic class for rdma_cm, which has the site's own for 0.
    pub manager_class: u8,
    /// Whether the user set a part of the path that rdma_cm would choose by itself.
    pub own_path: bool,
}

impl std::fmt::Display for Plan {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { priorities: [high, low], able, rings, most_peers, .. } = self;
        let queues =
            if self.shared { "shared receive queues" } else { "receive queues for each peer" };
        write!(out, "{queues}, buffers of {} and {} bytes, ", high.buffer_size, low.buffer_size)?;
        write!(out, "{able}, {rings} rings, and room for {most_peers} peers")
    }
}

impl Plan {
    /// The largest plan that `ranks` peers fit in the `locked` bytes that the rank may pin, and many
    /// of them in `budget`, or else the smallest there is.
    pub fn fit(
        config: &Config,
        caps: &Caps,
        able: Abilities,
        may_share: bool,
        ranks: usize,
        locked: Option<usize>,
        budget: Budget,
    ) -> Result<Self, PinError> {
        let new = |shared, cuts| Self::new(config, caps, able, shared, cuts);
        let (locked, planned) = (locked.unwrap_or(usize::MAX), ranks.min(PLANNED_PEERS));
        let fits = |plan: &Self| {
            plan.need(ranks) <= locked && plan.need(planned) <= budget.connected_bytes
        };
        let shared = may_share
            && config.use_srq.unwrap_or_else(|| {
                let [own, shared] = [false, true].map(|shared| new(shared, 1));
                ranks > MOST_UNSHARED || !fits(&own) && shared.need(ranks) < own.need(ranks)
            });
        let mut plans = (0..MOST_CUTS).map(|cuts| new(shared, cuts));
        let plan = plans.find(fits).unwrap_or_else(|| new(shared, MOST_CUTS));
        if plan.need(1) > locked {
            return Err(PinError::over_limit(plan.need(1)));
        }
        // A rank that calls itself has both ends.
        Ok(plan.within(budget, locked.min(budget.connected_bytes), planned + 1))
    }

    /// Sets how many peers there is room for. Each has two queue pairs, which serve fewer reads
    /// before there are fewer peers than `planned`.
    fn within(mut self, budget: Budget, bytes: usize, planned: usize) -> Self {
        let each = (budget.reads / 2 / planned).clamp(1, self.tuning.reads_in.max(1).into());
        self.tuning.reads_in = self.tuning.reads_in.min(each as u8);
        let most = (budget.queue_pairs / 2).min(budget.reads / 2 / each);
        let steps = (0..20).rev().map(|bit| 1 << bit);
        let fits = |peers| peers <= most && self.need(peers) <= bytes;
        self.most_peers =
            steps.fold(0, |peers, step| if fits(peers + step) { peers + step } else { peers });
        self
    }

    /// The first cut takes the room to grow, and further ones halve counts and sizes in turn.
    pub fn new(config: &Config, caps: &Caps, able: Abilities, shared: bool, cuts: u32) -> Self {
        let fewer = |count: u32, least: u32| (count >> (cuts / 2)).max(least.min(count));
        let smaller = |size: usize| (size >> (cuts.saturating_sub(1) / 2)).max(SMALLEST_BUFFER);
        let deepest = caps.max_qp_wr.min(caps.max_cqe / 4);
        let priority = |size: usize, sends: u32, part: u32, spares: u32| {
            let asked = config.rd_num.min(255);
            let count = fewer((asked / part).max(2), 2).min(deepest.saturating_sub(spares)).max(1);
            let scaled =
                |set: u32| (u64::from(set) * u64::from(count) / u64::from(config.rd_num)) as u32;
            let window = Window {
                receives: if shared { 0 } else { count },
                low: config.rd_low.map_or(count - count / 8, scaled),
                threshold: config.rd_win.map_or(count / 2, scaled),
            };
            let (first, step) = (count.max(4), fewer(config.srq_rd_per_peer.div_ceil(part), 1));
            let most = (config.srq_rd_max / part.min(8)).max(4);
            let most = most.min(if cuts == 0 { u32::MAX } else { first + step * MOST_DOUBLINGS });
            let most = most.min(caps.max_srq_wr).min(caps.max_cqe / 4);
            let growth = [first.min(most), step, most];
            QueueSizes {
                buffer_size: smaller(size).next_multiple_of(8),
                sends: fewer(sends.max(4), 16).min(deepest),
                window,
                receives: if shared { 0 } else { count + spares },
                shared: if shared { growth } else { [0; 3] },
            }
        };
        // Beside those for updates, one spare takes the farewell and one a ring's updates.
        let high = priority(config.eager_buffer_size, config.sd_num, 1, SPARES + 2);
        let low = priority(
            config.max_buffer_size.max(config.eager_buffer_size),
            config.sd_num / 4,
            32,
            SPARES + 1,
        );
        let mtu: usize = config.ib_mtu.parse().expect("every choice is a number");
        let traffic_class = config.ib_traffic_class.unwrap_or(caps.traffic_class);
        let usual = Path { pkey_index: caps.pkey_index, traffic_class, ..Path::default() };
        let path = Path {
            pkey_index: config.ib_pkey_ix.unwrap_or(caps.pkey_index),
            service_level: config.ib_service_level,
            source_path_bits: config.ib_src_path_bits,
            static_rate: config.ib_static_rate,
            traffic_class,
        };
        Self {
            priorities: [high, low],
            shared,
            shared_grows: cuts == 0,
            own_path: path != usual,
            sends_to_shared: config.srq_sd_max.max(4),
            send_growth: if cuts == 0 { SEND_GROWTH } else { 1 + usize::from(cuts < 4) },
            able: Abilities {
                inline: able.inline.min(if cuts < 4 { u32::MAX } else { 256 - ENTRY_OVERHEAD }),
                ..able
            },
            most_peers: usize::MAX,
            patience: Duration::from_secs(match config.connect_timeout {
                0 => PATIENCE,
                // The dialer keeps that time itself, and knows the cause.
                set => set + PATIENCE,
            }),
            manager_class: config.ib_traffic_class.unwrap_or(0),
            first_cq: fewer(config.ib_cq_size, 255),
            largest_cq: caps.max_cqe,
            rings: if config.use_eager_rdma && cuts < 4 { config.max_eager_rdma } else { 0 },
            ring_slots: config.eager_rdma_num.min(255),
            slot_size: high.buffer_size.min(LARGEST_SLOT),
            ring_threshold: config.eager_rdma_threshold.max(1),
            writes_in_order: config.writes_in_order,
            relaxed_ordering: config.relaxed_ordering,
            max_transfer: config.max_transfer_size.min(caps.max_message as usize),
            tuning: RcTuning {
                path,
                max_mtu: if mtu <= 5 { 128 << mtu } else { mtu },
                timeout: config.ib_timeout,
                retry_count: config.ib_retry_count,
                rnr_retry: config.ib_rnr_retry,
                min_rnr_timer: config.ib_min_rnr_timer,
                reads_out: config.ib_qp_ous_rd_atom.min(caps.max_reads_out),
                reads_in: config.ib_max_rdma_dst_ops.min(caps.max_reads_in),
            },
        }
    }

    /// The entries that each completion queue keeps for the shared receive queues.
    pub fn shared_entries(&self) -> u32 {
        self.priorities.iter().map(|sizes| sizes.shared[2]).sum()
    }

    /// The size of the completion queue that follows the `last`.
    pub fn next_cq(&self, last: Option<u32>) -> u32 {
        let one_peer: u32 = self.priorities.iter().map(QueueSizes::entries).sum();
        let size = last.map_or(self.first_cq, |last| last.saturating_mul(2));
        size.max(self.shared_entries() + one_peer).min(self.largest_cq)
    }

    /// The bytes of the completion queues for `peers`.
    fn completion_bytes(&self, peers: usize) -> usize {
        let one_peer = self.priorities.iter().map(QueueSizes::entries).sum::<u32>();
        let (mut served, mut bytes, mut last) = (0, 0, None);
        while served < peers.max(1) {
            let size = *last.insert(self.next_cq(last));
            served += ((size - self.shared_entries()) / one_peer).max(1) as usize;
            bytes += (size as usize + 1).next_power_of_two() * 64;
        }
        bytes
    }

    /// The most bytes that a port pins for itself when it has `peers` of both priorities. Adapters
    /// pin their queues too, and mlx5's sizes are assumed for them.
    pub fn need(&self, peers: usize) -> usize {
        let queue =
            |entries: u32, size: u32| (entries as usize * size as usize).next_power_of_two();
        let pages = |bytes| Buffers::footprint(1, bytes);
        let priority = |index: usize| {
            let sizes = &self.priorities[index];
            let sends =
                queue(sizes.sends, (self.able.inline + ENTRY_OVERHEAD).next_multiple_of(64));
            let queue_pair = pages(sends + if self.shared { 0 } else { queue(sizes.receives, 16) });
            let buffers = |count| Buffers::footprint(count as usize, sizes.buffer_size);
            let shared =
                if self.shared_grows { sizes.shared[2] } else { sizes.shared_receives(peers) };
            buffers(SEND_BUFFERS[index] as u32) * self.send_growth
                + buffers(shared)
                + if self.shared { pages(queue(sizes.shared[2] + 1, 32)) } else { 0 }
                + (buffers(sizes.receives) + queue_pair) * peers
        };
        let ring = Buffers::footprint(self.ring_slots as usize, self.slot_size);
        priority(HIGH) + priority(LOW) + ring * self.rings.min(peers) + self.completion_bytes(peers)
    }
}

impl QueueSizes {
    /// What a queue pair claims in a completion queue.
    pub fn entries(&self) -> u32 {
        self.sends + self.receives
    }

    /// The receives of a shared queue that serves `peers`.
    pub fn shared_receives(&self, peers: usize) -> u32 {
        let [first, step, most] = self.shared;
        most.min(first + step * peers.max(1).ilog2())
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use ferrule_base::params::Owner;

    pub const ABLE: Abilities =
        Abilities { inline: 256, unsignalled: true, atomics: true, unlocked: true };
    pub const CAPS: Caps = Caps {
        max_qp_wr: 16384,
        max_cqe: 32767,
        max_srq_wr: 16384,
        max_reads_out: 8,
        max_reads_in: 8,
        max_message: 1 << 23,
        atomics: true,
        max_qp: 1 << 17,
        read_pool: 1 << 21,
        traffic_class: 0,
        pkey_index: 0,
    };

    pub fn config() -> Config {
        Config::load::<[(&str, &str)]>(&[], Owner::MVAPI).unwrap()
    }

    fn fit(caps: &Caps, may_share: bool, ranks: usize, locked: Option<usize>) -> Option<Plan> {
        let all = 1 << 30;
        let budget =
            Budget { connected_bytes: all, datagram_bytes: 0, queue_pairs: all, reads: all };
        Plan::fit(&config(), caps, ABLE, may_share, ranks, locked, budget).ok()
    }

    #[test]
    fn a_job_of_a_hundred_ranks_fits_a_small_limit_with_or_without_shared_queues() {
        for may_share in [false, true] {
            let plan = fit(&CAPS, may_share, 100, Some(4 << 20)).unwrap();
            assert!(plan.need(100) <= 4 << 20 && plan.shared == may_share, "{plan:?}");
        }
        assert!(fit(&CAPS, true, 2, Some(32 << 10)).is_none());
    }

    #[test]
    fn a_shared_queue_grows_with_the_logarithm_of_the_peers() {
        let sizes = fit(&CAPS, true, 1000, None).unwrap().priorities[HIGH];
        assert_eq!([1, 2, 1024].map(|peers| sizes.shared_receives(peers)), [128, 144, 288]);
    }

    #[test]
    fn the_need_covers_a_completion_queue_that_the_adapter_rounds_up() {
        let plan = fit(&CAPS, false, 2, None).unwrap();
        assert!((plan.first_cq + 1).is_power_of_two());
        let larger = Plan { first_cq: plan.first_cq + 1, ..plan };
        assert_eq!(larger.need(2) - plan.need(2), larger.first_cq as usize * 64);
    }

    #[test]
    fn the_need_covers_the_adapters_queues_for_every_peer() {
        let plan = fit(&CAPS, true, 100, None).unwrap();
        let (send_queues, further_cqs) = ((128 + 32) << 10, (16384 + 32768) * 64);
        assert_eq!(plan.need(116) - plan.need(16), 100 * send_queues + further_cqs);
    }

    #[test]
    fn queues_stay_within_a_small_devices_limits() {
        let plan = fit(&Caps { max_qp_wr: 8, max_cqe: 64, ..CAPS }, false, 2, None).unwrap();
        assert!(
            plan.priorities[HIGH].sends <= 8
                && plan.next_cq(None) <= 64
                && plan.tuning.reads_out <= 8
        );
        assert!(
            plan.priorities.iter().all(|sizes| sizes.receives <= 8 && sizes.window.receives > 0)
        );
    }
}
