//! What the fuzzing scenarios share. A scenario feeds arbitrary bytes to a parser of what peers
//! send, and panics on a fault.
//!
//! `scripts/fuzz` runs them under libFuzzer and AddressSanitizer, and [`replay`] in the unit tests.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind, set_hook, take_hook};
use std::path::Path;
use std::sync::Once;

use slab::Slab;

use crate::testing::{Numbered, Random};
use crate::{
    Action, Fault, Label, LocalBuffer, MAX_HEAD, PeerId, ReceiveBuffer, SendBuffer, Sink, Span,
    Token,
};

thread_local! {
    static MAY_END: Cell<bool> = const { Cell::new(false) };
    static MAY_PANIC: Cell<bool> = const { Cell::new(false) };
}

struct Ended;

/// Runs a scenario in which ending the job with a message is a right answer to bad input.
pub fn until_the_job_ends(scenario: impl FnOnce()) {
    MAY_END.set(true);
    let outcome = catch_unwind(AssertUnwindSafe(scenario));
    MAY_END.set(false);
    if let Some(panic) = outcome.err().filter(|panic| !panic.is::<Ended>()) {
        resume_unwind(panic);
    }
}

/// Runs a scenario in which a panic, which ends a real job with a report, is a right answer too.
pub fn until_a_panic(scenario: impl FnOnce()) {
    static HUSH: Once = Once::new();
    HUSH.call_once(|| {
        let report = take_hook();
        set_hook(Box::new(move |panic| {
            if !MAY_PANIC.get() {
                report(panic)
            }
        }));
    });
    MAY_PANIC.set(true);
    drop(catch_unwind(AssertUnwindSafe(scenario)));
    MAY_PANIC.set(false);
}

/// Whether this thread is inside [`until_the_job_ends`].
pub fn is_running() -> bool {
    MAY_END.get()
}

pub fn end_scenario() {
    if is_running() {
        resume_unwind(Box::new(Ended));
    }
}

/// The fuzzer's bytes. Past their end, all is zero.
pub struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The bytes not yet taken.
    pub fn rest(&self) -> &'a [u8] {
        self.0
    }

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        usize::from(self.byte()) % bound
    }

    /// Mostly a small number, and now and then any.
    pub fn number(&mut self) -> usize {
        match self.byte() {
            255 => usize::from_le_bytes(std::array::from_fn(|_| self.byte())),
            small => small.into(),
        }
    }

    /// Up to `most` bytes.
    pub fn chunk(&mut self, most: usize) -> &'a [u8] {
        let len = self.below(most + 1).min(self.0.len());
        self.0.split_off(..len).expect("that many are left")
    }

    /// Changes up to three of `bytes`.
    pub fn damage(&mut self, bytes: &mut [u8]) {
        for _ in 0..self.below(4).min(bytes.len()) {
            bytes[self.below(bytes.len())] ^= self.byte();
        }
    }
}

/// Lends buffers that are freed when they are reported done, so that the sanitizer sees any access
/// outside one or after it. Each must be reported exactly once.
#[derive(Default)]
pub struct Lender(pub RefCell<Slab<Vec<u8>>>);

impl Lender {
    pub fn lend(&self, len: usize) -> (Span, Token) {
        let mut bytes = vec![0; len];
        // SAFETY: the table keeps the vector, unchanged, until its token is reported.
        let span = unsafe { Span::new(bytes.as_mut_ptr(), len) };
        (span, Token::new(Numbered(self.0.borrow_mut().insert(bytes))))
    }

    pub fn body(&self, len: usize) -> SendBuffer {
        let (memory, token) = self.lend(len);
        // SAFETY: this token frees the memory.
        unsafe { SendBuffer::new(memory, Some(token)) }
    }

    pub fn local(&self, action: Action, len: usize) -> LocalBuffer {
        let (memory, token) = self.lend(len);
        // SAFETY: this token frees the memory.
        unsafe { LocalBuffer::new(action, memory, Some(token)) }
    }

    pub fn assert_all_returned(&self) {
        assert!(self.0.borrow().is_empty(), "an operation was never reported");
    }
}

impl Sink for Lender {
    fn message(&self, _: PeerId, _: Label, bytes: &mut [u8]) {
        assert!(bytes.is_empty() || bytes.as_ptr().addr().is_multiple_of(8));
        bytes.fill(0);
    }

    fn place(&self, _: PeerId, label: Label, head: &[u8], len: usize) -> ReceiveBuffer {
        assert!(head.len() <= MAX_HEAD);
        let (memory, token) = self.lend(len.min(label.tag.into()));
        // SAFETY: this token frees the memory.
        unsafe { ReceiveBuffer::new(memory, Some(token)) }
    }

    fn done(&self, token: Token, _: Result<(), Fault>) {
        self.0.borrow_mut().remove(token.redeem::<Numbered>().0);
    }

    fn lost(&self, _: PeerId, _: &str) {}
}

/// Runs a scenario on seeded noise, and on every input in `fuzz/findings/NAME`.
pub fn replay(name: &str, scenario: fn(&[u8])) {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fuzz/findings").join(name);
    for finding in std::fs::read_dir(dir).into_iter().flatten() {
        scenario(&std::fs::read(finding.unwrap().path()).unwrap());
    }
    let mut random = Random(1);
    for bound in [4, 40, 256].repeat(100) {
        scenario(&(0..400).map(|_| random.below(bound) as u8).collect::<Vec<_>>());
    }
}

/// Makes a unit test that [`replay`]s each of these scenarios.
#[macro_export]
macro_rules! replays {
    ($($name:ident)*) => {
        #[cfg(test)]
        mod replays {$(
            #[test]
            fn $name() {
                $crate::fuzz::replay(stringify!($name), super::$name);
            }
        )*}
    };
}
