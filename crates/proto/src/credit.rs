//! Flow control for one reliable connection: receive credits, ring credits and packet order.
//!
//! A packet takes one of two roads: a send, which needs a posted receive, or a write into the
//! peer's ring, which needs a free slot. Every packet returns what is owed for both.
//!
//! An update is a packet that only returns credits. It spends none, so it can always be sent and
//! nothing deadlocks; it lands in a spare receive. Each update returns so many credits that only a
//! few can be under way, provided its buffer is posted again before its credits are spent.

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The most credits that one packet returns.
const MOST_RETURNED: u32 = u8::MAX as u32;

/// What flow control puts in each packet.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Stamp {
    sequence: U16,
    receives: u8,
    slots: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Road {
    Send,
    Ring,
    /// A send into a spare receive, outside the order of the others.
    Spare,
}

/// One side's receive queue.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    /// Receives for data, at most 255; or 0 for a shared queue, which needs no credits.
    pub receives: u32,
    /// Used buffers are posted again when no more than this many are left.
    pub low: u32,
    /// Credits owed before an update is sent. It is raised to what the peer has spares for.
    pub threshold: u32,
}

/// When to post the free buffers again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Repost {
    NotYet,
    /// At the next poll, so that an answer to this packet leaves first.
    Soon,
    Now,
}

/// Spare receives for updates that return receive credits. A ring needs one more.
pub const SPARES: u32 = 2;

/// Credits in one direction, on one road.
#[derive(Clone, Copy, Debug, Default)]
struct Held {
    left: u32,
    of: u32,
}

/// The peer returned credits that it never had.
#[derive(Debug, PartialEq, Eq)]
pub struct Overpaid;

#[derive(Debug)]
pub struct Flow {
    receives: Held,
    slots: Held,
    next_out: u16,
    next_in: u16,
    /// Data buffers that are used up and not posted again yet.
    spent: u32,
    batch: u32,
    owed_receives: u32,
    owed_slots: u32,
    receive_threshold: u32,
    slot_threshold: u32,
}

impl Flow {
    pub fn new(own: Window, peer_receives: u32) -> Self {
        let size = own.receives.max(1);
        assert!(size <= MOST_RETURNED);
        let threshold = own.threshold.clamp(size / (SPARES + 1) + 1, size);
        Self {
            receives: Held { left: peer_receives, of: peer_receives },
            slots: Held::default(),
            next_out: 0,
            next_in: 0,
            spent: 0,
            // Spent and owed credits together never make up the whole window while at rest.
            batch: size.saturating_sub(own.low).clamp(1, size - threshold + 1),
            owed_receives: 0,
            owed_slots: 0,
            receive_threshold: threshold,
            slot_threshold: u32::MAX,
        }
    }

    /// This side has made a ring of at most 255 slots.
    pub fn ring_announced(&mut self, slots: u32) {
        self.slot_threshold = slots / 2 + 1;
    }

    /// The peer has made a ring.
    pub fn ring_granted(&mut self, slots: u32) {
        self.slots = Held { left: slots, of: slots };
    }

    /// The road that is open to a data packet now.
    #[inline(always)]
    pub fn road(&self, fits_slot: bool) -> Option<Road> {
        if fits_slot && self.slots.left > 0 {
            Some(Road::Ring)
        } else {
            (self.receives.left > 0 || self.receives.of == 0).then_some(Road::Send)
        }
    }

    /// Pays for a packet that leaves on `road`.
    #[inline(always)]
    pub fn stamp(&mut self, road: Road) -> Stamp {
        let stamp = Stamp {
            sequence: self.next_out.into(),
            receives: std::mem::take(&mut self.owed_receives) as u8,
            slots: std::mem::take(&mut self.owed_slots) as u8,
        };
        match road {
            Road::Send => self.receives.left = self.receives.left.saturating_sub(1),
            Road::Ring => self.slots.left -= 1,
            Road::Spare => return stamp,
        }
        self.next_out = self.next_out.wrapping_add(1);
        stamp
    }

    /// Whether no earlier data packet is still to be taken from the other road.
    #[inline(always)]
    pub fn is_next(&self, stamp: Stamp) -> bool {
        stamp.sequence == self.next_in
    }

    /// Takes the credits of a packet that came by `road`; a data packet must be the next.
    #[inline(always)]
    pub fn accept(&mut self, stamp: Stamp, road: Road) -> Result<(), Overpaid> {
        self.next_in = self.next_in.wrapping_add((road != Road::Spare).into());
        self.receives.left += u32::from(stamp.receives);
        self.slots.left += u32::from(stamp.slots);
        let sound = self.receives.left <= self.receives.of && self.slots.left <= self.slots.of;
        if sound { Ok(()) } else { Err(Overpaid) }
    }

    /// A data buffer of this side's own queue is free.
    #[inline(always)]
    pub fn buffer_freed(&mut self) -> Repost {
        self.spent += 1;
        if self.spent < self.batch {
            Repost::NotYet
        } else if self.spent + self.owed_receives >= self.receive_threshold {
            // The peer runs short, and there may be no further poll for a long time.
            Repost::Now
        } else if self.spent == self.batch {
            Repost::Soon
        } else {
            Repost::NotYet
        }
    }

    /// Every free buffer has been posted.
    #[inline(always)]
    pub fn reposted(&mut self) {
        self.owed_receives += std::mem::take(&mut self.spent);
    }

    #[inline(always)]
    pub fn slots_freed(&mut self, count: u32) {
        self.owed_slots += count;
    }

    #[inline(always)]
    pub fn owes_update(&self) -> bool {
        self.owed_receives >= self.receive_threshold || self.owed_slots >= self.slot_threshold
    }
}

impl std::fmt::Display for Flow {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { receives, slots, owed_receives, owed_slots, .. } = self;
        write!(out, "credits={}/{} owed={owed_receives} ", receives.left, receives.of)?;
        write!(out, "ring_credits={}/{} ring_owed={owed_slots}", slots.left, slots.of)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    const PACKETS: u32 = 200;

    /// One end, with an adapter that refuses a packet for which there is no room.
    struct End {
        flow: Flow,
        posted: u32,
        unposted: u32,
        repost_soon: bool,
        free_slots: u32,
        completions: VecDeque<(Stamp, Option<u32>)>,
        ring: VecDeque<(Stamp, u32)>,
        /// Packets that the sink has been given and not finished with.
        lent: VecDeque<Road>,
        sent: u32,
        received: u32,
    }

    impl End {
        fn new(own: Window, slots: u32, peer: Window, peer_slots: u32) -> Self {
            let mut flow = Flow::new(own, peer.receives);
            (flow.next_in, flow.next_out) = (u16::MAX - 50, u16::MAX - 50);
            flow.ring_announced(slots);
            flow.ring_granted(peer_slots);
            let posted = own.receives + SPARES + u32::from(slots > 0);
            let (completions, ring, lent) = Default::default();
            let free_slots = slots;
            Self {
                flow,
                posted,
                unposted: 0,
                repost_soon: false,
                free_slots,
                completions,
                ring,
                lent,
                sent: 0,
                received: 0,
            }
        }

        fn receive_into(&mut self, stamp: Stamp, data: Option<u32>) {
            self.posted = self.posted.checked_sub(1).expect("a receive is posted");
            self.completions.push_back((stamp, data));
        }

        fn repost(&mut self) {
            self.posted += std::mem::take(&mut self.unposted);
            self.flow.reposted();
        }

        fn take(&mut self, stamp: Stamp, road: Road, number: u32) {
            assert!(self.flow.is_next(stamp));
            assert_eq!(number, self.received);
            self.flow.accept(stamp, road).unwrap();
            self.received += 1;
            self.lent.push_back(road);
        }

        fn take_from_ring(&mut self) -> Option<()> {
            let (stamp, number) = self.ring.pop_front_if(|(stamp, _)| self.flow.is_next(*stamp))?;
            self.take(stamp, Road::Ring, number);
            Some(())
        }

        /// Does one thing, if it can.
        fn step(&mut self, peer: &mut Self, choice: u8, goal: u32) -> Option<()> {
            match choice % 7 {
                size @ (0 | 1) => {
                    let road = self.flow.road(size == 0).filter(|_| self.sent < goal)?;
                    let stamp = self.flow.stamp(road);
                    if road == Road::Ring {
                        peer.free_slots = peer.free_slots.checked_sub(1).expect("a slot is free");
                        peer.ring.push_back((stamp, self.sent));
                    } else {
                        peer.receive_into(stamp, Some(self.sent));
                    }
                    self.sent += 1;
                }
                2 => peer.receive_into(
                    self.flow.owes_update().then(|| self.flow.stamp(Road::Spare))?,
                    None,
                ),
                3 => self.take_from_ring()?,
                4 => match self.completions.pop_front()? {
                    (stamp, Some(number)) => {
                        while self.take_from_ring().is_some() {}
                        self.take(stamp, Road::Send, number);
                    }
                    (stamp, None) => {
                        self.unposted += 1;
                        self.repost();
                        self.flow.accept(stamp, Road::Spare).unwrap();
                    }
                },
                5 => std::mem::take(&mut self.repost_soon).then(|| self.repost())?,
                _ if self.lent.pop_front()? == Road::Ring => {
                    self.free_slots += 1;
                    self.flow.slots_freed(1);
                }
                _ => {
                    self.unposted += 1;
                    match self.flow.buffer_freed() {
                        Repost::NotYet => {}
                        Repost::Soon => self.repost_soon = true,
                        Repost::Now => self.repost(),
                    }
                }
            }
            Some(())
        }
    }

    fn side() -> impl Strategy<Value = (Window, u32, u32)> {
        let window = (1..20u32, 0..24u32, 0..24u32).prop_map(|(receives, low, threshold)| Window {
            receives,
            low,
            threshold,
        });
        (window, 0..6u32, prop_oneof![Just(0), Just(PACKETS)])
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn every_packet_arrives_in_order_and_finds_room_whatever_the_settings(
            (a, b) in (side(), side()),
            schedule in prop::collection::vec((any::<bool>(), any::<u8>(), 1..12u8), 0..1500),
        ) {
            let (mut x, mut y) = (End::new(a.0, a.1, b.0, b.1), End::new(b.0, b.1, a.0, a.1));
            let mut step = |first, choice| {
                if first { x.step(&mut y, choice, a.2) } else { y.step(&mut x, choice, b.2) }
            };
            for (first, choice, times) in schedule {
                (0..times).for_each(|_| _ = step(first, choice));
            }
            while (0..14).filter_map(|turn| step(turn < 7, turn)).count() > 0 {}
            prop_assert_eq!((y.received, x.received), (a.2, b.2));
        }
    }

    #[test]
    fn credits_that_were_never_spent_are_refused() {
        let mut flow = Flow::new(Window { receives: 4, low: 2, threshold: 2 }, 4);
        let stamp = Stamp { sequence: 0.into(), receives: 1, slots: 0 };
        assert_eq!(flow.accept(stamp, Road::Spare), Err(Overpaid));
    }
}
