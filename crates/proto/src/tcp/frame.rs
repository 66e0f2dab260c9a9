//! The frames on a stream.
//!
//! Messages, bulk frames and the announcements of striped ones are *ordered*: both sides count
//! them, across all streams of the pair. [`Frame::After`] and [`Frame::Fragment`] name a count, and
//! their stream waits until the receiver has reached it. A frame only ever waits for frames that
//! were queued before it, so streams cannot block each other for good.
//!
//! A body that is sent in place is followed by a trailer, since the sender learns only half way
//! that it cannot read it. The rest of such a body is zeros, and the trailer says so.

use ferrule_base::{Label, MAX_HEAD};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, LE, U16, U32, U64, Unaligned};

/// The most bytes in a message: 256 KiB of payload with any head.
pub const MAX_MESSAGE: usize = (256 << 10) + 128;
pub const HEADER: usize = size_of::<Header>();
pub const TRAILER: usize = 8;
/// The trailer of a body that was read in full.
pub const INTACT: [u8; TRAILER] = [0; TRAILER];
/// The trailer of a body that the sender could not read.
pub const SPOILED: [u8; TRAILER] = [0xff; TRAILER];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    /// Followed by `len` bytes and, if `trailer`, by one.
    Message { label: Label, len: usize, trailer: bool },
    /// Followed by `len` bytes and a trailer.
    Bulk { label: Label, head: &'a [u8], len: u64 },
    /// A bulk frame whose body comes in fragments.
    Striped { label: Label, head: &'a [u8], len: u64 },
    /// Part of the body of ordered frame `number`. Followed by `len` bytes and a trailer.
    Fragment { number: u64, offset: u64, len: u64 },
    /// The ordered frames go on here, after the first `count`.
    After { count: u64 },
    /// The sender will put nothing more on this stream, and has a better one.
    Retire,
    /// The sender will put nothing more on this stream, and is finalizing.
    Close,
}

/// Bytes that no correct peer sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed;

/// Followed by as many 64-bit numbers as the kind has, then by a bulk frame's head.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Header {
    kind: u8,
    head_len: u8,
    label: U16<LE>,
    message_len: U32<LE>,
}

const _: () = assert!(HEADER == 8);

const MESSAGE: u8 = 1;
const MESSAGE_WITH_TRAILER: u8 = 2;
const BULK: u8 = 3;
const STRIPED: u8 = 4;
const FRAGMENT: u8 = 5;
const AFTER: u8 = 6;
const RETIRE: u8 = 7;
const CLOSE: u8 = 8;

impl<'a> Frame<'a> {
    /// Appends the frame, without what is said to follow it.
    #[inline(always)]
    pub fn encode(self, out: &mut Vec<u8>) {
        match self {
            Self::Message { label, len, trailer } => {
                let kind = if trailer { MESSAGE_WITH_TRAILER } else { MESSAGE };
                let (label, message_len) = (label.to_wire().into(), (len as u32).into());
                out.extend_from_slice(Header { kind, head_len: 0, label, message_len }.as_bytes());
            }
            Self::Bulk { label, head, len } => put(out, BULK, label.to_wire(), &[len], head),
            Self::Striped { label, head, len } => put(out, STRIPED, label.to_wire(), &[len], head),
            Self::Fragment { number, offset, len } => {
                put(out, FRAGMENT, 0, &[number, offset, len], &[])
            }
            Self::After { count } => put(out, AFTER, 0, &[count], &[]),
            Self::Retire => put(out, RETIRE, 0, &[], &[]),
            Self::Close => put(out, CLOSE, 0, &[], &[]),
        }
    }

    /// The frame at the start of `bytes` and how many of them it takes, or `None` for too few.
    #[inline(always)]
    pub fn decode(bytes: &'a [u8]) -> Result<Option<(Self, usize)>, Malformed> {
        let Ok((header, rest)) = Header::ref_from_prefix(bytes) else { return Ok(None) };
        let label = Label::from_wire(header.label.get()).ok_or(Malformed)?;
        let (len, head_len) = (header.message_len.get() as usize, usize::from(header.head_len));
        let count = match header.kind {
            MESSAGE | MESSAGE_WITH_TRAILER if len <= MAX_MESSAGE => {
                let trailer = header.kind == MESSAGE_WITH_TRAILER;
                return Ok(Some((Self::Message { label, len, trailer }, HEADER)));
            }
            _ if head_len > MAX_HEAD => return Err(Malformed),
            RETIRE | CLOSE => 0,
            BULK | STRIPED | AFTER => 1,
            FRAGMENT => 3,
            _ => return Err(Malformed),
        };
        let Ok((numbers, rest)) = <[U64<LE>]>::ref_from_prefix_with_elems(rest, count) else {
            return Ok(None);
        };
        let Some(head) = rest.get(..head_len) else { return Ok(None) };
        let at = |index: usize| numbers[index].get();
        let frame = match header.kind {
            BULK => Self::Bulk { label, head, len: at(0) },
            STRIPED => Self::Striped { label, head, len: at(0) },
            FRAGMENT => Self::Fragment { number: at(0), offset: at(1), len: at(2) },
            AFTER => Self::After { count: at(0) },
            RETIRE => Self::Retire,
            _ => Self::Close,
        };
        Ok(Some((frame, HEADER + size_of_val(numbers) + head_len)))
    }
}

fn put(out: &mut Vec<u8>, kind: u8, label: u16, numbers: &[u64], head: &[u8]) {
    let header =
        Header { kind, head_len: head.len() as u8, label: label.into(), message_len: 0.into() };
    out.extend_from_slice(header.as_bytes());
    for number in numbers {
        out.extend_from_slice(&number.to_le_bytes());
    }
    out.extend_from_slice(head);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use ferrule_base::Channel;

    proptest! {
        #![proptest_config(ferrule_base::seeded!())]

        #[test]
        fn a_frame_cut_at_any_byte_waits_for_the_rest(
            head in prop::collection::vec(any::<u8>(), 0..=MAX_HEAD),
            (tag, trailer, short) in (any::<u8>(), any::<bool>(), 0..=MAX_MESSAGE),
            [number, offset, len] in any::<[u64; 3]>(),
        ) {
            let (label, head) = (Label::new(Channel::Tagged, tag), &head[..]);
            for frame in [
                Frame::Message { label, len: short, trailer },
                Frame::Bulk { label, head, len },
                Frame::Striped { label, head, len },
                Frame::Fragment { number, offset, len },
                Frame::After { count: number },
                Frame::Retire,
                Frame::Close,
            ] {
                let mut bytes = Vec::new();
                frame.encode(&mut bytes);
                for cut in 0..bytes.len() {
                    prop_assert_eq!(Frame::decode(&bytes[..cut]), Ok(None));
                }
                prop_assert_eq!(Frame::decode(&bytes), Ok(Some((frame, bytes.len()))));
            }
        }

        #[test]
        fn junk_never_yields_more_than_it_holds(
            bytes in prop::collection::vec(prop_oneof![0..3u8, 0..10u8, any::<u8>()], 0..64),
        ) {
            if let Ok(Some((frame, used))) = Frame::decode(&bytes) {
                prop_assert!(used <= bytes.len());
                let too_long = matches!(frame, Frame::Message { len, .. } if len > MAX_MESSAGE);
                prop_assert!(!too_long);
            }
        }
    }
}
