use std::cell::{Cell, RefCell};

use super::*;

const SEED: Seed = [7; 32];

/// One end's view of a connection, which moves at most `stride` bytes a call.
#[derive(Default)]
struct End {
    arriving: RefCell<VecDeque<u8>>,
    sent: RefCell<Vec<u8>>,
    stride: Cell<usize>,
}

impl Wire for End {
    fn pull(&self, _: &mut [u8], rest: &mut [u8]) -> Result<usize, Errno> {
        let len = rest.len().min(self.stride.get());
        let count = std::io::Read::read(&mut *self.arriving.borrow_mut(), &mut rest[..len]);
        count.ok().filter(|count| *count > 0).ok_or(Errno::AGAIN)
    }

    fn push(&self, parts: &[IoSlice]) -> Result<usize, Errno> {
        let len = parts[0].len().min(self.stride.get());
        self.sent.borrow_mut().extend(&parts[0][..len]);
        Ok(len)
    }
}

struct Pair {
    sessions: [Tls; 2],
    ends: [End; 2],
}

impl Pair {
    fn new(dialled: &Seed) -> Result<Self, Errno> {
        let sessions = [Tls::dial(dialled), Acceptor::new(&SEED).accept()];
        let mut pair = Self { sessions, ends: Default::default() };
        pair.ends.iter().for_each(|end| end.stride.set(usize::MAX));
        assert_eq!(pair.push(b"too early"), Err(Errno::AGAIN));
        for side in [0, 1, 0, 1] {
            let sent = pair.ends[1 - side].sent.take();
            pair.ends[side].arriving.borrow_mut().extend(sent);
            match pair.sessions[side].pull(&pair.ends[side], &mut [], &mut [0]) {
                Err(Errno::AGAIN) => {}
                other => return Err(other.unwrap_err()),
            }
        }
        Ok(pair)
    }

    fn push(&mut self, bytes: &[u8]) -> Result<usize, Errno> {
        let (head, body) = bytes.split_at(bytes.len().min(5));
        self.sessions[0].push(&self.ends[0], &[head, &[], body].map(IoSlice::new))
    }

    /// What the acceptor makes of `bytes`, and why it stopped.
    fn deliver(&mut self, bytes: &[u8]) -> (Vec<u8>, Errno) {
        self.ends[1].arriving.borrow_mut().extend(bytes);
        let (mut plain, mut room) = (Vec::new(), [0; 5000]);
        loop {
            let (direct, rest) = room.split_at_mut(4000);
            match self.sessions[1].pull(&self.ends[1], direct, rest) {
                Ok(count) => plain.extend(&room[..count]),
                Err(error) => return (plain, error),
            }
        }
    }
}

#[test]
fn bytes_arrive_whole_and_unreadable_however_the_wire_cuts_them() {
    let text = b"a secret ".repeat(40_000);
    for stride in [997, 16_000, 100_000, usize::MAX] {
        let mut pair = Pair::new(&SEED).unwrap();
        pair.ends.iter().for_each(|end| end.stride.set(stride));
        let mut rest = &text[..];
        while !rest.is_empty() {
            rest = &rest[pair.push(rest).unwrap_or(0)..];
        }
        let sent = pair.ends[0].sent.take();
        assert!(!sent.windows(6).any(|bytes| bytes == b"secret"));
        assert!(pair.deliver(&sent) == (text.clone(), Errno::AGAIN));
        assert!(!pair.sessions[1].has_unread());
    }
}

#[test]
fn another_key_is_refused() {
    assert_eq!(Pair::new(&[8; 32]).err(), Some(Errno::BADMSG));
}

#[test]
fn a_caller_may_stop_in_the_middle_of_a_handshake_message() {
    let (mut session, end) = (Acceptor::new(&SEED).accept(), End::default());
    end.stride.set(usize::MAX);
    // A whole record, with 2 of the 200 bytes of a ClientHello.
    end.arriving.borrow_mut().extend([22, 3, 1, 0, 6, 1, 0, 0, 200, 3, 3]);
    assert_eq!(session.pull(&end, &mut [], &mut [0]), Err(Errno::AGAIN));
    assert_eq!(session.push(&end, &[IoSlice::new(b"too slow")]), Err(Errno::AGAIN));
    assert!(end.sent.take().is_empty());
}

/// rustls does that by itself every 2^24 records, which a job of short messages soon reaches.
#[test]
fn the_keys_may_change_between_records() {
    let mut pair = Pair::new(&SEED).unwrap();
    for _ in 0..3 {
        let Session::Client(client) = &mut pair.sessions[0].session else { unreachable!() };
        let Ok(ConnectionState::WriteTraffic(traffic)) = client.process_tls_records(&mut []).state
        else {
            panic!("the handshake is not over")
        };
        traffic.refresh_traffic_keys().unwrap();
        assert_eq!(pair.push(b"question"), Ok(8));
        let sent = pair.ends[0].sent.take();
        assert_eq!(pair.deliver(&sent), (b"question".to_vec(), Errno::AGAIN));
        assert_eq!(pair.sessions[1].push(&pair.ends[1], &[IoSlice::new(b"answer")]), Ok(6));
        pair.ends[0].arriving.borrow_mut().extend(pair.ends[1].sent.take());
        let mut room = [0; 6];
        assert_eq!(pair.sessions[0].pull(&pair.ends[0], &mut [], &mut room), Ok(6));
        assert_eq!((&room, pair.sessions[0].unacknowledged(0)), (b"answer", 0));
    }
}

#[test]
fn a_changed_repeated_or_missing_record_is_never_delivered() {
    let tamper = |change: &dyn Fn(&mut Vec<u8>)| {
        let mut pair = Pair::new(&SEED).unwrap();
        [b"first", b"other", b"third"].iter().for_each(|text| assert_eq!(pair.push(*text), Ok(5)));
        let mut sent = pair.ends[0].sent.take();
        assert_eq!(sent.len(), 3 * 27);
        change(&mut sent);
        pair.deliver(&sent)
    };
    let refused = (b"first".to_vec(), Errno::BADMSG);
    // A record's type and version are fixed, and its length says where the tag is.
    for at in 27 + 5..2 * 27 {
        assert_eq!(tamper(&|sent| sent[at] ^= 1), refused, "byte {at}");
    }
    assert_eq!(tamper(&|sent| sent.copy_within(..27, 27)), refused);
    assert_eq!(tamper(&|sent| drop(sent.drain(27..2 * 27))), refused);
}

#[test]
fn what_counts_as_acknowledged_can_be_decrypted() {
    let mut pair = Pair::new(&SEED).unwrap();
    let total: usize =
        [10, 20_000, 1, 300].map(|len| pair.push(&vec![1; len]).unwrap()).iter().sum();
    let (sent, mut plain) = (pair.ends[0].sent.take(), 0);
    for (index, byte) in sent.iter().enumerate() {
        plain += pair.deliver(&[*byte]).0.len();
        assert_eq!(pair.sessions[0].unacknowledged(sent.len() - index - 1), total - plain);
    }
}
