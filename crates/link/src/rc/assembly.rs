//! Puts together the frames that take several packets.

#![forbid(unsafe_code)]

use ferrule_base::{Label, MAX_HEAD, ReceiveBuffer};
use zerocopy::{FromBytes, IntoBytes};

use super::receive::Arrival;
use super::ring::RemoteRing;
use super::state::State;
use super::wire::{RingGrant, What, kind};
use super::{MAX_MESSAGE, STATS};

/// The frame that has begun to arrive. `at` bytes of `len` are there.
pub enum Incoming {
    Nothing,
    Message { label: Label, words: Vec<u64>, at: usize, len: usize },
    Bulk { buffer: ReceiveBuffer, at: usize, len: usize },
}

/// What a fragment of a frame asks of the sink.
pub enum Assembled<'a> {
    Nothing,
    /// The first `len` bytes of `words` are a message.
    Message {
        label: Label,
        words: Vec<u64>,
        len: usize,
    },
    /// A bulk frame of `len` bytes needs a receive buffer, for [`Incoming::receive_into`].
    Bulk {
        label: Label,
        head: &'a [u8],
        len: usize,
        start: &'a [u8],
    },
    Filled(ReceiveBuffer),
}

impl State {
    /// Takes any packet but a whole message. `None` means that it is malformed.
    pub fn fragment<'a>(&mut self, arrival: &Arrival, bytes: &'a [u8]) -> Option<Assembled<'a>> {
        let connection = &mut self.connections[arrival.connection];
        if arrival.what.kind != kind::RING {
            return connection.incoming.take(arrival.what, bytes, &mut self.assembly);
        }
        let grant = RingGrant::read_from_bytes(bytes).ok()?;
        connection.remote_ring = RemoteRing::new(&grant, connection.packet_size);
        connection.flow.ring_granted(grant.slots.into());
        Some(Assembled::Nothing)
    }
}

impl Incoming {
    /// Takes a packet of a frame, with `spare` buffers for a message. `None` means malformed.
    pub fn take<'a>(
        &mut self,
        what: What,
        bytes: &'a [u8],
        spare: &mut Vec<Vec<u64>>,
    ) -> Option<Assembled<'a>> {
        match (what.kind, &self) {
            (kind::MORE, _) => self.more(bytes),
            (kind::LONG | kind::BULK, Self::Nothing) => {
                let label = Label::from_wire(what.label.get())?;
                let (len, rest) = bytes.split_first_chunk()?;
                let len = usize::try_from(u64::from_le_bytes(*len)).ok()?;
                let (head, start) = rest.split_at_checked(what.head_len.into())?;
                let sound = head.len() <= MAX_HEAD && start.len() <= len;
                let whole = len.checked_add(head.len()).filter(|_| sound)?;
                if what.kind == kind::BULK {
                    STATS.count_received(whole);
                    return Some(Assembled::Bulk { label, head, len, start });
                }
                let mut words = spare.pop().unwrap_or_default();
                words.resize(
                    words.len().max((whole <= MAX_MESSAGE).then_some(whole)?.div_ceil(8)),
                    0,
                );
                *self = Self::Message { label, words, at: 0, len: whole };
                self.more(rest)
            }
            _ => None,
        }
    }

    /// Starts a bulk frame of `len` bytes with its first ones.
    pub fn receive_into(
        &mut self,
        buffer: ReceiveBuffer,
        len: usize,
        start: &[u8],
    ) -> Option<Assembled<'static>> {
        *self = Self::Bulk { buffer, at: 0, len };
        self.more(start)
    }

    fn more(&mut self, bytes: &[u8]) -> Option<Assembled<'static>> {
        let (at, len) = match self {
            Self::Message { words, at, len, .. } if bytes.len() <= *len - *at => {
                words.as_mut_bytes()[*at..][..bytes.len()].copy_from_slice(bytes);
                (at, *len)
            }
            Self::Bulk { buffer, at, len } if bytes.len() <= *len - *at => {
                buffer.store(*at, bytes);
                (at, *len)
            }
            _ => return None,
        };
        *at += bytes.len();
        if *at < len {
            return Some(Assembled::Nothing);
        }
        match std::mem::replace(self, Self::Nothing) {
            Self::Message { label, words, .. } => {
                STATS.count_received(len);
                Some(Assembled::Message { label, words, len })
            }
            Self::Bulk { buffer, .. } => Some(Assembled::Filled(buffer)),
            Self::Nothing => None,
        }
    }
}
