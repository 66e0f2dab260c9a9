//! Cutting frames into packets, and joining them again.

use std::ops::{Deref, DerefMut};

use ferrule_base::stats::Stats;
use ferrule_base::{Head, Label, MAX_HEAD, Outgoing, PeerId, ReceiveBuffer, Shape};
use zerocopy::{FromBytes, IntoBytes};

use super::Event;
use super::packet::{HEADER, Kind, Opening};

/// The most bytes in a message. A receiver holds at most one unfinished message for each peer.
pub const MAX_MESSAGE: usize = 64 * 1024;

/// Bytes on the heap that start at a multiple of 8.
#[derive(Debug, Default)]
pub struct Aligned {
    words: Vec<u64>,
    len: usize,
}

impl Aligned {
    fn zeroed(len: usize) -> Self {
        Self { words: vec![0; len.div_ceil(8)], len }
    }

    pub fn copy(bytes: &[u8]) -> Self {
        let mut copy = Self::zeroed(bytes.len());
        copy.copy_from_slice(bytes);
        copy
    }
}

impl Deref for Aligned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.words.as_bytes()[..self.len]
    }
}

impl DerefMut for Aligned {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.words.as_mut_bytes()[..self.len]
    }
}

/// A frame, borrowed.
#[derive(Clone, Copy)]
pub struct Parts<'a> {
    pub label: Label,
    pub shape: Shape,
    pub head: &'a [u8],
    pub body: &'a [u8],
}

impl<'a> Parts<'a> {
    pub fn of(frame: &'a Outgoing) -> Self {
        Self { label: frame.label, shape: frame.shape, head: &frame.head, body: &frame.body }
    }

    #[inline(always)]
    pub fn size(&self) -> usize {
        self.head.len() + self.body.len()
    }

    #[inline(always)]
    pub(super) fn is_whole(&self, mtu: usize) -> bool {
        self.shape == Shape::Message && HEADER + self.size() <= mtu
    }

    pub(super) fn packets(&self, mtu: usize) -> usize {
        if self.is_whole(mtu) {
            return 1;
        }
        (size_of::<Opening>() + self.size()).div_ceil(mtu - HEADER)
    }

    /// The length of the packet that follows the first `sent` bytes of the body.
    pub(super) fn next_len(&self, sent: Option<usize>, mtu: usize) -> usize {
        mtu.min(match sent {
            Some(sent) => HEADER + self.body.len() - sent,
            None if self.is_whole(mtu) => HEADER + self.size(),
            None => HEADER + size_of::<Opening>() + self.size(),
        })
    }

    /// The kind of that packet.
    pub(super) fn next_kind(&self, sent: Option<usize>, mtu: usize) -> Kind {
        match (sent, self.shape) {
            (Some(_), _) => Kind::More,
            _ if self.is_whole(mtu) => Kind::Whole,
            (None, Shape::Message) => Kind::Long,
            (None, Shape::Bulk) => Kind::Bulk,
        }
    }

    /// Fills the payload of that packet, and advances `sent`.
    pub(super) fn cut(&self, sent: &mut Option<usize>, mtu: usize, mut payload: &mut [u8]) {
        let mut append = |bytes: &[u8]| {
            let room = payload.split_off_mut(..bytes.len()).expect("the packet holds the head");
            room.copy_from_slice(bytes);
        };
        let kind = self.next_kind(*sent, mtu);
        if matches!(kind, Kind::Long | Kind::Bulk) {
            let (body, head) = ((self.body.len() as u64).into(), self.head.len() as u8);
            append(Opening { body, head }.as_bytes());
        }
        if kind != Kind::More {
            append(self.head);
        }
        let start = sent.unwrap_or(0);
        let end = start + payload.len();
        payload.copy_from_slice(&self.body[start..end]);
        *sent = Some(end);
    }
}

/// A peer sent packets that form no frame.
#[derive(Debug)]
pub struct Malformed;

type Step = Result<Option<Event>, Malformed>;

/// The frame that a peer is in the middle of.
#[derive(Debug, Default)]
pub enum Assembly {
    #[default]
    Between,
    Message {
        label: Label,
        bytes: Aligned,
        filled: usize,
    },
    /// A bulk frame that has no place yet, with the first bytes of its body.
    Unplaced {
        len: usize,
        first: Vec<u8>,
    },
    Bulk {
        buffer: ReceiveBuffer,
        len: usize,
        filled: usize,
    },
}

impl Assembly {
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        !matches!(self, Self::Between)
    }

    /// Takes the next packet of the stream from `from`.
    pub fn add(
        &mut self,
        from: PeerId,
        kind: Kind,
        label: u16,
        data: &[u8],
        stats: &Stats,
    ) -> Step {
        if kind == Kind::More {
            return self.extend(from, data);
        }
        let label = Label::from_wire(label).filter(|_| !self.is_open()).ok_or(Malformed)?;
        if kind == Kind::Whole {
            stats.count_received(data.len());
            return Ok(Some(Event::Message { from, label, bytes: Aligned::copy(data) }));
        }
        let (opening, rest) = Opening::ref_from_prefix(data).map_err(|_| Malformed)?;
        let (head, first) = rest.split_at_checked(opening.head.into()).ok_or(Malformed)?;
        let len = usize::try_from(opening.body.get()).map_err(|_| Malformed)?;
        let size = len.checked_add(head.len()).ok_or(Malformed)?;
        if head.len() > MAX_HEAD || first.len() > len || (kind == Kind::Long && size > MAX_MESSAGE)
        {
            return Err(Malformed);
        }
        stats.count_received(size);
        if kind == Kind::Long {
            *self = Self::Message { label, bytes: Aligned::zeroed(size), filled: 0 };
            return self.extend(from, rest);
        }
        *self = Self::Unplaced { len, first: first.to_vec() };
        Ok(Some(Event::Place { from, label, head: Head::new(head), len }))
    }

    /// Gives the unplaced frame its place.
    pub fn receive_into(&mut self, from: PeerId, buffer: ReceiveBuffer) -> Step {
        let Self::Unplaced { len, first } = std::mem::take(self) else { return Err(Malformed) };
        *self = Self::Bulk { buffer, len, filled: 0 };
        self.extend(from, &first)
    }

    fn extend(&mut self, from: PeerId, data: &[u8]) -> Step {
        let left = match self {
            Self::Message { bytes, filled, .. } if data.len() <= bytes.len() - *filled => {
                bytes[*filled..][..data.len()].copy_from_slice(data);
                *filled += data.len();
                bytes.len() - *filled
            }
            Self::Bulk { buffer, len, filled } if data.len() <= *len - *filled => {
                buffer.store(*filled, data);
                *filled += data.len();
                *len - *filled
            }
            _ => return Err(Malformed),
        };
        if left > 0 {
            return Ok(None);
        }
        Ok(match std::mem::take(self) {
            Self::Message { label, bytes, .. } => Some(Event::Message { from, label, bytes }),
            Self::Bulk { buffer, .. } => buffer.finish().map(|token| Event::Done(token, Ok(()))),
            Self::Between | Self::Unplaced { .. } => None,
        })
    }
}
