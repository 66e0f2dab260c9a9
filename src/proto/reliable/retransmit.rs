//! The packets that a peer has not acknowledged, and which of them were lost.

use std::collections::VecDeque;

use super::packet::Seq;
use super::pool::{Buffer, Pool};

/// A packet counts as lost once one that left this many transmissions later has arrived.
const REORDERING: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    Travelling,
    /// Arrived ahead of an earlier packet.
    Arrived,
    Lost,
}

#[derive(Debug)]
struct Kept {
    buffer: Buffer,
    len: u16,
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
    pub fn push(&mut self, buffer: Buffer, len: usize, number: u64) {
        self.kept.push_back(Kept { buffer, len: len as u16, number, fate: Fate::Travelling });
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
            if kept.fate != Fate::Travelling {
                self.uncount(kept.fate);
            }
            pool.give(kept.buffer);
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
    pub fn repeat(&mut self, number: u64) -> &[u8] {
        let index = self.kept.iter().position(|kept| kept.fate == Fate::Lost).unwrap_or(0);
        self.set_fate(index, Fate::Travelling);
        let kept = &mut self.kept[index];
        kept.number = number;
        &kept.buffer[..kept.len.into()]
    }

    fn set_fate(&mut self, index: usize, fate: Fate) {
        let old = std::mem::replace(&mut self.kept[index].fate, fate);
        self.uncount(old);
        self.arrived += usize::from(fate == Fate::Arrived);
        self.lost += usize::from(fate == Fate::Lost);
    }

    #[cold]
    fn uncount(&mut self, fate: Fate) {
        match fate {
            Fate::Travelling => {}
            Fate::Arrived => self.arrived -= 1,
            Fate::Lost => self.lost -= 1,
        }
    }
}
