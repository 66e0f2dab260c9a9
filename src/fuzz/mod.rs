//! Scenarios that feed arbitrary bytes to the parsers of what peers send. Each panics on a fault.
//!
//! `scripts/fuzz` runs them under libFuzzer and AddressSanitizer. The unit test here runs them on
//! seeded noise, and on every input in `fuzz/findings/NAME`.

mod datagrams;
mod one_sided;
mod portals;
mod records;
mod tcp;

use std::cell::RefCell;
use std::collections::VecDeque;

use parking_lot::Mutex;
use slab::Slab;

pub use self::datagrams::datagrams;
pub use self::one_sided::one_sided;
pub use self::portals::portals;
pub use self::records::records;
pub use self::tcp::{tcp_handshake, tcp_stream};
use crate::link::{
    Channel, Fault, Label, Landing, Link, MAX_HEAD, Outgoing, PeerId, Sink, Span, Token,
};

/// The fuzzer's bytes. Past their end, all is zero.
struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn below(&mut self, bound: usize) -> usize {
        usize::from(self.byte()) % bound
    }

    /// Mostly a small number, and now and then any.
    fn number(&mut self) -> usize {
        match self.byte() {
            255 => usize::from_le_bytes(std::array::from_fn(|_| self.byte())),
            small => small.into(),
        }
    }

    /// Up to `most` bytes.
    fn chunk(&mut self, most: usize) -> &'a [u8] {
        let len = self.below(most + 1).min(self.0.len());
        self.0.split_off(..len).expect("that many are left")
    }

    /// Changes up to three of `bytes`.
    fn damage(&mut self, bytes: &mut [u8]) {
        for _ in 0..self.below(4).min(bytes.len()) {
            bytes[self.below(bytes.len())] ^= self.byte();
        }
    }
}

/// Lends buffers that are freed when they are reported done, so that the sanitizer sees any access
/// outside one or after it. Each must be reported exactly once.
#[derive(Default)]
struct Lender(RefCell<Slab<Vec<u8>>>);

impl Lender {
    fn lend(&self, len: usize) -> (Span, Token) {
        let mut bytes = vec![0; len];
        // SAFETY: the table keeps the vector, unchanged, until its token is reported.
        let span = unsafe { Span::new(bytes.as_mut_ptr(), len) };
        (span, Token { channel: Channel::Btl, value: self.0.borrow_mut().insert(bytes) })
    }

    fn assert_all_returned(&self) {
        assert!(self.0.borrow().is_empty(), "an operation was never reported");
    }
}

impl Sink for Lender {
    fn message(&self, _: PeerId, _: Label, bytes: &mut [u8]) {
        assert!(bytes.is_empty() || bytes.as_ptr().addr().is_multiple_of(8));
        bytes.fill(0);
    }

    fn place(&self, _: PeerId, label: Label, head: &[u8], len: usize) -> Landing {
        assert!(head.len() <= MAX_HEAD);
        let (buffer, token) = self.lend(len.min(label.tag.into()));
        Landing { buffer, done: Some(token) }
    }

    fn done(&self, token: Token, _: Result<(), Fault>) {
        self.0.borrow_mut().remove(token.value);
    }

    fn lost(&self, _: PeerId, _: &str) {}
}

/// A link that only keeps what it is given.
#[derive(Default)]
struct Tap(Mutex<VecDeque<Outgoing>>);

impl Link for Tap {
    fn max_message(&self) -> usize {
        4096
    }

    fn reach(&self, _: PeerId) -> Result<String, String> {
        Ok("a tap".into())
    }

    fn try_send(&self, _: PeerId, _: Label, _: &[u8], _: &[u8]) -> bool {
        false
    }

    fn send(&self, _: PeerId, frame: Outgoing) {
        self.0.lock().push_back(frame);
    }

    fn poll<S: Sink>(&self, _: &S) -> usize {
        0
    }

    fn is_drained(&self) -> bool {
        self.0.lock().is_empty()
    }

    fn dump(&self, _: Option<PeerId>) -> String {
        String::new()
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use crate::proto::reliable::simulation::Random;

    fn replay(name: &str, scenario: fn(&[u8])) {
        let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/findings").join(name);
        for finding in std::fs::read_dir(dir).into_iter().flatten() {
            scenario(&std::fs::read(finding.unwrap().path()).unwrap());
        }
        let mut random = Random(1);
        for bound in [4, 40, 256].repeat(100) {
            scenario(&(0..400).map(|_| random.below(bound) as u8).collect::<Vec<_>>());
        }
    }

    macro_rules! replays {
        ($($name:ident)*) => {$(
            #[test]
            fn $name() {
                replay(stringify!($name), super::$name);
            }
        )*};
    }
    replays!(datagrams one_sided portals records tcp_handshake tcp_stream);
}
