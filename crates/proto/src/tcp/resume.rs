//! How a stream of bytes goes on over a new connection, without loss or repetition.
//!
//! A sender keeps each byte until the peer's *kernel* has acknowledged it, so resuming costs no
//! traffic of its own and never waits for the peer's next MPI call. On a new connection it writes
//! the offset of the first byte that it has kept, and then repeats all from there. What lies before
//! that offset is in the receiver's older sockets, which stay readable after a reset. The receiver
//! reads those out, and skips what comes twice.
//!
//! Both sides may dial at once. Each writes on the newest [`Generation`] that it has seen, and
//! reads them all, so they need not agree on anything in between.

use rustix::io::Errno;
use smallvec::SmallVec;

use super::Wire;

/// Orders the connections of one stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Generation {
    /// Above every count that the dialler had seen or used for this stream.
    pub count: u32,
    /// Whether it was dialled by the side that dialled the first.
    pub by_origin: bool,
}

impl Generation {
    /// It starts at offset 0, without saying so.
    pub const FIRST: Self = Self { count: 0, by_origin: true };

    /// What a sender writes before it goes on from `offset`.
    pub fn preamble(self, offset: u64) -> Vec<u8> {
        if self == Self::FIRST { Vec::new() } else { offset.to_le_bytes().into() }
    }
}

/// A connection that the receiver has finished with, and the error if it ended by itself. The end
/// of its bytes is [`Errno::PIPE`].
pub struct Spent<W> {
    pub wire: W,
    pub generation: Generation,
    pub error: Option<Errno>,
}

struct Source<W> {
    wire: W,
    generation: Generation,
    /// The offset of its next byte, once no bytes of the preamble are `missing`.
    offset: u64,
    missing: usize,
}

impl<W: Wire> Source<W> {
    /// Reads the preamble and what is already `received`, and says if it has the next byte.
    #[inline(always)]
    fn catch_up(&mut self, received: u64, scratch: &mut [u8]) -> Result<bool, Errno> {
        while self.missing > 0 {
            let mut bytes = self.offset.to_le_bytes();
            self.missing -= self.read(&mut [], &mut bytes[8 - self.missing..])?;
            self.offset = u64::from_le_bytes(bytes);
        }
        while self.offset < received {
            let len = (received - self.offset).min(scratch.len() as u64) as usize;
            self.offset += self.read(&mut [], &mut scratch[..len])? as u64;
        }
        Ok(self.offset == received)
    }

    #[inline(always)]
    fn read(&self, direct: &mut [u8], rest: &mut [u8]) -> Result<usize, Errno> {
        Some(self.wire.pull(direct, rest)?).filter(|count| *count > 0).ok_or(Errno::PIPE)
    }
}

/// The receiving side of one stream.
pub struct Splice<W> {
    /// The oldest first.
    sources: SmallVec<[Source<W>; 1]>,
    received: u64,
    /// For the caller to take.
    pub spent: Vec<Spent<W>>,
    has_gap: bool,
}

impl<W> Default for Splice<W> {
    fn default() -> Self {
        Self { sources: SmallVec::new(), received: 0, spent: Vec::new(), has_gap: false }
    }
}

impl<W: Wire> Splice<W> {
    pub fn add(&mut self, wire: W, generation: Generation) {
        let place = self.sources.partition_point(|source| source.generation < generation);
        let missing = generation.preamble(0).len();
        self.sources.insert(place, Source { wire, generation, offset: 0, missing });
        self.has_gap = false;
    }

    #[inline]
    pub fn wires(&self) -> impl ExactSizeIterator<Item = &W> {
        self.sources.iter().map(|source| &source.wire)
    }

    /// Whether the last [`pull`](Self::pull) found that acknowledged bytes are on none of the
    /// connections. Unless one is still to be added, something other than the peer's kernel
    /// acknowledged them, and they are lost.
    #[inline]
    pub fn has_gap(&self) -> bool {
        self.has_gap
    }

    /// The next bytes of the stream, never none. `rest` is not empty. A connection that ends is
    /// [`spent`](Self::spent), which is no error here.
    #[inline(always)]
    pub fn pull(&mut self, direct: &mut [u8], rest: &mut [u8]) -> Result<usize, Errno> {
        let (mut index, mut is_ahead) = (0, false);
        while let Some(source) = self.sources.get_mut(index) {
            let had_preamble = source.missing == 0;
            let read = match source.catch_up(self.received, rest) {
                Ok(true) if index > 0 => {
                    // The peer has left the older ones, and this one has all from here on.
                    (0..std::mem::take(&mut index)).for_each(|_| self.spend(0, None));
                    is_ahead = false;
                    continue;
                }
                Ok(true) => source.read(direct, rest),
                Ok(false) if !had_preamble => {
                    // The older ones may have got their last bytes since they were tried.
                    index = 0;
                    continue;
                }
                Ok(false) => {
                    is_ahead = true;
                    Err(Errno::AGAIN)
                }
                Err(error) => Err(error),
            };
            match read {
                Ok(count) => {
                    self.received += count as u64;
                    (source.offset, self.has_gap) = (self.received, false);
                    return Ok(count);
                }
                Err(Errno::AGAIN) => index += 1,
                Err(error @ (Errno::FAULT | Errno::BADMSG)) => return Err(error),
                Err(error) => self.spend(index, Some(error)),
            }
        }
        self.has_gap = is_ahead;
        Err(Errno::AGAIN)
    }

    #[cold]
    fn spend(&mut self, index: usize, error: Option<Errno>) {
        let Source { wire, generation, .. } = self.sources.remove(index);
        self.spent.push(Spent { wire, generation, error });
    }
}
