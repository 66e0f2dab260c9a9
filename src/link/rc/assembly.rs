//! Puts together the frames that take several packets.

#![forbid(unsafe_code)]

use zerocopy::{FromBytes, IntoBytes};

use super::receive::Arrival;
use super::ring::RemoteRing;
use super::state::State;
use super::wire::{RingOffer, kind};
use super::{MAX_MESSAGE, STATS};
use crate::link::{Label, Landing};

/// The frame that has begun to arrive. `at` bytes of `len` are there.
pub enum Incoming {
    Nothing,
    Message { label: Label, words: Vec<u64>, at: usize, len: usize },
    Bulk { landing: Landing, at: usize, len: usize },
}

/// What a piece of a frame asks of the sink.
pub enum Piece<'a> {
    Nothing,
    /// The first `len` bytes of `words` are a message.
    Message {
        label: Label,
        words: Vec<u64>,
        len: usize,
    },
    /// A bulk frame of `len` bytes needs a landing, for [`State::land`].
    Bulk {
        label: Label,
        head: &'a [u8],
        len: usize,
        start: &'a [u8],
    },
    Landed(Landing),
}

impl State {
    /// Takes any packet but a whole message. `None` means that it is malformed.
    pub fn piece<'a>(&mut self, arrival: &'a Arrival) -> Option<Piece<'a>> {
        let (connection, bytes) =
            (&mut self.connections[arrival.connection], arrival.payload.bytes());
        match (arrival.what.kind, &connection.incoming) {
            (kind::MORE, _) => self.more(arrival.connection, bytes),
            (kind::RING, _) => {
                let offer = RingOffer::read_from_bytes(bytes).ok()?;
                connection.remote_ring = RemoteRing::new(&offer, connection.packet_size);
                connection.flow.ring_granted(offer.slots.into());
                Some(Piece::Nothing)
            }
            (kind @ (kind::LONG | kind::BULK), Incoming::Nothing) => {
                let label = Label::from_wire(arrival.what.label.get())?;
                let (len, rest) = bytes.split_first_chunk()?;
                let len = usize::try_from(u64::from_le_bytes(*len)).ok()?;
                let (head, start) = rest.split_at_checked(arrival.what.head_len.into())?;
                let whole = len.checked_add(head.len()).filter(|_| start.len() <= len)?;
                if kind == kind::BULK {
                    STATS.count_received(whole);
                    return Some(Piece::Bulk { label, head, len, start });
                }
                let mut words = self.assembly.pop().unwrap_or_default();
                words.resize(
                    words.len().max((whole <= MAX_MESSAGE).then_some(whole)?.div_ceil(8)),
                    0,
                );
                connection.incoming = Incoming::Message { label, words, at: 0, len: whole };
                self.more(arrival.connection, rest)
            }
            _ => None,
        }
    }

    /// Starts a bulk frame of `len` bytes with its first ones.
    pub fn land(
        &mut self,
        index: usize,
        landing: Landing,
        len: usize,
        start: &[u8],
    ) -> Option<Piece<'static>> {
        self.connections[index].incoming = Incoming::Bulk { landing, at: 0, len };
        self.more(index, start)
    }

    fn more(&mut self, index: usize, bytes: &[u8]) -> Option<Piece<'static>> {
        let incoming = &mut self.connections[index].incoming;
        let (at, len) = match incoming {
            Incoming::Message { words, at, len, .. } if bytes.len() <= *len - *at => {
                words.as_mut_bytes()[*at..][..bytes.len()].copy_from_slice(bytes);
                (at, *len)
            }
            Incoming::Bulk { landing, at, len } if bytes.len() <= *len - *at => {
                landing.store(*at, bytes);
                (at, *len)
            }
            _ => return None,
        };
        *at += bytes.len();
        if *at < len {
            return Some(Piece::Nothing);
        }
        match std::mem::replace(incoming, Incoming::Nothing) {
            Incoming::Message { label, words, .. } => {
                STATS.count_received(len);
                Some(Piece::Message { label, words, len })
            }
            Incoming::Bulk { landing, .. } => Some(Piece::Landed(landing)),
            Incoming::Nothing => None,
        }
    }
}
