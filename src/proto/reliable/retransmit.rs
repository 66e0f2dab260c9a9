//! The packets that a peer has not acknowledged, and which of them were lost.

use std::collections::VecDeque;

use super::packet::Seq;

/// A packet counts as lost once one that left this many transmissions later has arrived.
const REORDERING: u64 = 3;
/// The packets kept for all peers together, beyond a few for each.
const BUDGET: usize = 4096;
/// The buffers kept for reuse.
const SPARE: usize = 512;

/// Buffers for the copies of packets. They are not pinned, so silent peers starve nobody.
#[derive(Default)]
pub struct Pool {
    spare: Vec<Vec<u8>>,
    in_use: usize,
}

impl Pool {
    #[inline(always)]
    pub fn take(&mut self) -> Vec<u8> {
        self.in_use += 1;
        self.spare.pop().unwrap_or_default()
    }

    #[inline(always)]
    fn give(&mut self, mut buffer: Vec<u8>) {
        self.in_use -= 1;
        if self.spare.len() < SPARE {
            buffer.clear();
            self.spare.push(buffer);
        }
    }

    pub fn in_use(&self) -> usize {
        self.in_use
    }

    #[inline(always)]
    pub fn is_spent(&self) -> bool {
        self.in_use >= BUDGET
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    Travelling,
    /// Arrived ahead of an earlier packet.
    Arrived,
    Lost,
}

#[derive(Debug)]
struct Kept {
    packet: Vec<u8>,
    /// The number of its last transmission.
    number: u64,
    fate: Fate,
}

/// Unacknowledged packets, in sequence.
#[derive(Debug)]
pub struct Flight {
    oldest: Seq,
    kept: VecDeque<Kept>,
    arrived: usize,
    lost: usize,
}

impl Flight {
    pub fn new(next: Seq) -> Self {
        Self { oldest: next, kept: VecDeque::new(), arrived: 0, lost: 0 }
    }

    #[inline(always)]
    pub fn next_seq(&self) -> Seq {
        self.oldest.plus(self.len())
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.kept.len()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.kept.is_empty()
    }

    /// The packets that may still take up room in the network.
    #[inline(always)]
    pub fn travelling(&self) -> usize {
        self.len() - self.arrived - self.lost
    }

    #[inline(always)]
    pub fn has_lost(&self) -> bool {
        self.lost > 0
    }

    /// Whether the peer has packets from beyond one that it lacks.
    #[inline(always)]
    pub fn has_gap(&self) -> bool {
        self.arrived > 0
    }

    #[inline(always)]
    pub fn push(&mut self, packet: Vec<u8>, number: u64) {
        self.kept.push_back(Kept { packet, number, fate: Fate::Travelling });
    }

    /// Frees the packets before `ack` and counts them. `None` if it is old, or was never sent.
    #[inline(always)]
    pub fn acknowledge(&mut self, ack: Seq, pool: &mut Pool) -> Option<usize> {
        let count = ack.since(self.oldest);
        if count > self.len() {
            return None;
        }
        for _ in 0..count {
            let kept = self.kept.pop_front()?;
            self.uncount(kept.fate);
            pool.give(kept.packet);
        }
        self.oldest = ack;
        Some(count)
    }

    /// Takes in which packets have `arrived`, from the oldest on, as of transmission `echo`.
    /// Returns the last transmission that this shows to be lost.
    ///
    /// Transmission `after_pause` left long after those before it, and so overtook none of them.
    pub fn review(&mut self, arrived: u128, echo: u64, after_pause: Option<u64>) -> Option<u64> {
        let settled = after_pause.filter(|&number| number <= echo).unwrap_or(0);
        let mut last_lost = None;
        for index in 0..self.len() {
            let Kept { number, fate, .. } = self.kept[index];
            if index > 0 && arrived >> index & 1 == 1 {
                self.set_fate(index, Fate::Arrived);
            } else if fate == Fate::Travelling && (number + REORDERING <= echo || number < settled)
            {
                self.set_fate(index, Fate::Lost);
                last_lost = last_lost.max(Some(number));
            }
        }
        last_lost
    }

    /// The first lost packet, or else the oldest, to go again as transmission `number`.
    pub fn repeat(&mut self, number: u64) -> &mut [u8] {
        let index = self.kept.iter().position(|kept| kept.fate == Fate::Lost).unwrap_or(0);
        self.set_fate(index, Fate::Travelling);
        self.kept[index].number = number;
        &mut self.kept[index].packet
    }

    fn set_fate(&mut self, index: usize, fate: Fate) {
        let old = std::mem::replace(&mut self.kept[index].fate, fate);
        self.uncount(old);
        self.arrived += usize::from(fate == Fate::Arrived);
        self.lost += usize::from(fate == Fate::Lost);
    }

    #[inline(always)]
    fn uncount(&mut self, fate: Fate) {
        match fate {
            Fate::Travelling => {}
            Fate::Arrived => self.arrived -= 1,
            Fate::Lost => self.lost -= 1,
        }
    }
}
