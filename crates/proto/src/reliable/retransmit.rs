//! The packets that a peer has not acknowledged, and which of them were lost.

use super::packet::Seq;
use super::pool::{Buffer, Pool};

/// At first, a packet counts as lost once one that left this many transmissions later has arrived.
pub const LEAST_REORDERING: u64 = 3;
/// That doubles with each needless repeat, as adaptive routing causes, up to this.
pub const MOST_REORDERING: u64 = 96;
/// The longest packet that needs no buffer.
pub const TINY: usize = 92;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    Travelling,
    /// Arrived ahead of an earlier packet.
    Arrived,
    Lost,
}

#[derive(Debug)]
struct Kept {
    /// Holds the packet, unless `tiny` does.
    buffer: Option<Buffer>,
    tiny: [u8; TINY],
    len: u16,
    /// The number of its last transmission.
    number: u64,
    fate: Fate,
}

impl Kept {
    /// Acknowledging a packet restores `buffer` and `fate` to these.
    const FREE: Self =
        Self { buffer: None, tiny: [0; TINY], len: 0, number: 0, fate: Fate::Travelling };
}

/// Unacknowledged packets, in sequence.
#[derive(Debug)]
pub struct Flight {
    oldest: Seq,
    next: Seq,
    /// Indexed by the low bits of a sequence number, so its length is a power of two, or zero.
    ring: Vec<Kept>,
    buffers: usize,
    arrived: usize,
    lost: usize,
    /// A packet that was taken for lost, and the transmission that repeated it.
    doubted: Option<(Seq, u64)>,
}

impl Flight {
    pub fn new(next: Seq) -> Self {
        Self {
            oldest: next,
            next,
            ring: Vec::new(),
            buffers: 0,
            arrived: 0,
            lost: 0,
            doubted: None,
        }
    }

    #[inline(always)]
    pub fn next_seq(&self) -> Seq {
        self.next
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.next.since(self.oldest)
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.next == self.oldest
    }

    #[inline(always)]
    fn at(&mut self, seq: Seq) -> &mut Kept {
        let mask = self.ring.len() - 1;
        &mut self.ring[seq.0 as usize & mask]
    }

    /// The first packet, which must exist, and its length.
    pub fn oldest(&mut self) -> (Seq, usize) {
        (self.oldest, self.at(self.oldest).len.into())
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
    pub fn make_room(&mut self) {
        if self.len() == self.ring.len() {
            self.grow();
        }
    }

    /// [`push`](Self::push) for at most [`TINY`] bytes, after [`make_room`](Self::make_room).
    #[inline(always)]
    pub fn push_tiny(&mut self, len: usize, number: u64, pool: &mut Pool) -> &mut [u8] {
        &mut self.claim(len, number, pool).tiny[..len]
    }

    /// Adds a packet that is about to be transmission `number`, and returns the room for it.
    pub fn push(&mut self, len: usize, number: u64, pool: &mut Pool) -> &mut [u8] {
        self.make_room();
        if len <= TINY {
            return self.push_tiny(len, number, pool);
        }
        self.buffers += 1;
        &mut self.claim(len, number, pool).buffer.insert(pool.take(len))[..len]
    }

    #[inline(always)]
    fn claim(&mut self, len: usize, number: u64, pool: &mut Pool) -> &mut Kept {
        let seq = self.next;
        self.next = seq.plus(1);
        pool.kept += 1;
        let kept = self.at(seq);
        (kept.len, kept.number) = (len as u16, number);
        kept
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) {
        let old = self.ring.len();
        self.ring.reserve_exact(old.max(2));
        self.ring.resize_with((2 * old).max(2), || Kept::FREE);
        // The ring was full, and the packets whose next bit is set belong in its new half.
        let (first, (low, high)) = (self.oldest.0 as usize, self.ring.split_at_mut(old));
        let at = first & old.saturating_sub(1);
        let moved = if first & old == 0 { 0..at } else { at..old };
        low[moved.clone()].swap_with_slice(&mut high[moved]);
    }

    /// Frees the packets before `ack` and counts them. `None` if it is old, or was never sent.
    #[inline(always)]
    pub fn acknowledge(&mut self, ack: Seq, pool: &mut Pool) -> Option<usize> {
        let count = ack.since(self.oldest);
        if count > self.len() {
            return None;
        }
        if self.buffers | self.arrived | self.lost != 0 {
            self.clear(count, pool);
        }
        pool.kept -= count;
        self.oldest = ack;
        Some(count)
    }

    #[inline(never)]
    fn clear(&mut self, count: usize, pool: &mut Pool) {
        for index in 0..count {
            let seq = self.oldest.plus(index);
            self.set_fate(seq, Fate::Travelling);
            if let Some(buffer) = self.at(seq).buffer.take() {
                self.buffers -= 1;
                pool.give(buffer);
            }
        }
    }

    /// Whether a packet that was repeated has arrived before its repeat, going by the last
    /// acknowledgement, which was as of transmission `echo`.
    #[inline(always)]
    pub fn has_repeated_needlessly(&mut self, echo: u64) -> bool {
        let Some((seq, number)) = self.doubted else { return false };
        let has_arrived =
            seq.since(self.oldest) >= self.len() || self.at(seq).fate == Fate::Arrived;
        self.doubted.take_if(|_| has_arrived).is_some() && echo < number
    }

    /// Takes in which packets have `arrived`, from the oldest on, as of transmission `echo`.
    /// Returns the last transmission that this shows to be lost.
    ///
    /// Transmission `after_pause` left long after those before it, and so overtook none of them.
    pub fn review(
        &mut self,
        arrived: u128,
        echo: u64,
        after_pause: Option<u64>,
        reordering: u64,
    ) -> Option<u64> {
        let settled = after_pause.filter(|&number| number <= echo).unwrap_or(0);
        let mut last_lost = None;
        for index in 0..self.len() {
            let seq = self.oldest.plus(index);
            let Kept { number, fate, .. } = *self.at(seq);
            if index > 0 && arrived >> index & 1 == 1 {
                self.set_fate(seq, Fate::Arrived);
            } else if fate == Fate::Travelling && (number + reordering <= echo || number < settled)
            {
                self.set_fate(seq, Fate::Lost);
                last_lost = last_lost.max(Some(number));
            }
        }
        last_lost
    }

    /// The first lost packet, or else the oldest, to go again as transmission `number`.
    pub fn repeat(&mut self, number: u64) -> &[u8] {
        let oldest = self.oldest;
        let mut all = (0..self.len()).map(|index| oldest.plus(index));
        let lost = all.find(|&seq| self.at(seq).fate == Fate::Lost);
        self.doubted = self.doubted.or(lost.map(|seq| (seq, number)));
        let seq = lost.unwrap_or(oldest);
        self.set_fate(seq, Fate::Travelling);
        let kept = self.at(seq);
        kept.number = number;
        &kept.buffer.as_deref().unwrap_or(&kept.tiny)[..kept.len.into()]
    }

    fn set_fate(&mut self, seq: Seq, fate: Fate) {
        match std::mem::replace(&mut self.at(seq).fate, fate) {
            Fate::Travelling => {}
            Fate::Arrived => self.arrived -= 1,
            Fate::Lost => self.lost -= 1,
        }
        self.arrived += usize::from(fate == Fate::Arrived);
        self.lost += usize::from(fate == Fate::Lost);
    }
}
