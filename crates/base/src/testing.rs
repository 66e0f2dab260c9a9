//! A runtime, a sink and seeded numbers for tests in one process, without Open MPI.

use std::cell::RefCell;
use std::collections::HashMap;

use parking_lot::Mutex;

use crate::params::{Owner, Param, Source};
use crate::{
    Action, Channel, Completion, Fault, Label, LocalBuffer, PeerId, ProcName, ReceiveBuffer,
    Runtime, SendBuffer, Sink, Span, Token, Word,
};

type Records = Mutex<HashMap<(u32, String), Vec<u8>>>;

/// One rank of a job on one host. A peer's id is its rank.
pub struct TestRuntime {
    rank: u32,
    size: usize,
    settings: &'static [(&'static str, &'static str)],
    records: &'static Records,
}

impl TestRuntime {
    /// The ranks of a new job, with parameters set by their short names.
    pub fn job(size: usize, settings: &'static [(&str, &str)]) -> Vec<&'static Self> {
        let records = &*Box::leak(Box::default());
        let runtime = |rank| &*Box::leak(Box::new(Self { rank, size, settings, records }));
        (0..size as u32).map(runtime).collect()
    }
}

impl Source for TestRuntime {
    fn text(&self, owner: Owner, param: &Param) -> String {
        self.settings.text(owner, param)
    }

    fn warn(&self, message: &str) {
        self.settings.warn(message);
    }
}

impl Runtime for TestRuntime {
    fn me(&self) -> ProcName {
        self.name(PeerId(self.rank))
    }

    fn peer(&self, name: ProcName) -> PeerId {
        PeerId(name.rank)
    }

    fn name(&self, peer: PeerId) -> ProcName {
        ProcName { job: 1, rank: peer.0 }
    }

    fn describe(&self, peer: PeerId) -> String {
        format!("rank {}", peer.0)
    }

    fn is_local(&self, _: PeerId) -> bool {
        true
    }

    fn local_size(&self) -> usize {
        self.size
    }

    fn job_size(&self) -> usize {
        self.size
    }

    fn publish(&self, key: &str, record: &[u8]) {
        self.records.lock().insert((self.rank, key.into()), record.into());
    }

    fn lookup(&self, peer: PeerId, key: &str) -> Option<Vec<u8>> {
        self.records.lock().get(&(peer.0, key.into())).cloned()
    }

    fn fatal(&self, message: &str) -> ! {
        crate::fuzz::end_scenario();
        panic!("{message}")
    }

    fn trace(&self, _: &str) {}

    fn watch_memory(&self, _: fn(usize, usize)) -> bool {
        false
    }
}

/// The token of a test's operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Numbered(pub usize);

impl Completion for Numbered {
    const CHANNEL: Channel = Channel::Btl;

    fn into_word(self) -> usize {
        self.0
    }

    fn from_word(word: Word<Self>) -> Self {
        Self(word.get())
    }
}

/// Keeps what a link reports.
#[derive(Default)]
pub struct Recorder {
    /// Each frame's head and body, in the order in which they began to arrive.
    pub frames: RefCell<Vec<(PeerId, Label, Vec<u8>)>>,
    /// Bulk frames that have not arrived whole yet.
    pub unfilled: RefCell<usize>,
    /// The [`Numbered`] tokens that were reported.
    pub done: RefCell<Vec<(usize, Result<(), Fault>)>>,
    pub lost: RefCell<Vec<(PeerId, String)>>,
}

const FILLED: Numbered = Numbered(usize::MAX);

impl Recorder {
    /// Whether exactly `count` frames have arrived whole.
    pub fn has(&self, count: usize) -> bool {
        self.frames.borrow().len() == count && *self.unfilled.borrow() == 0
    }
}

impl Sink for Recorder {
    fn message(&self, from: PeerId, label: Label, bytes: &mut [u8]) {
        assert!(bytes.is_empty() || bytes.as_ptr().addr().is_multiple_of(8));
        self.frames.borrow_mut().push((from, label, bytes.to_vec()));
    }

    fn place(&self, from: PeerId, label: Label, head: &[u8], len: usize) -> ReceiveBuffer {
        let mut bytes = head.to_vec();
        bytes.resize(head.len() + len, 0);
        // SAFETY: `frames` keeps the vector, whose heap buffer does not move, and a test takes it
        // only when the recorder `has` it.
        let buffer = unsafe {
            let body = Span::new(bytes.as_mut_ptr(), bytes.len()).skip(head.len());
            ReceiveBuffer::new(body, Some(Token::new(FILLED)))
        };
        self.frames.borrow_mut().push((from, label, bytes));
        *self.unfilled.borrow_mut() += 1;
        buffer
    }

    fn done(&self, token: Token, outcome: Result<(), Fault>) {
        match token.redeem() {
            FILLED => *self.unfilled.borrow_mut() -= 1,
            Numbered(number) => self.done.borrow_mut().push((number, outcome)),
        }
    }

    fn lost(&self, peer: PeerId, cause: &str) {
        self.lost.borrow_mut().push((peer, cause.into()));
    }
}

/// A span over bytes that live as long as the test process.
pub fn leak_span(bytes: Vec<u8>) -> Span {
    let bytes = bytes.leak();
    // SAFETY: leaked memory stays valid for good.
    unsafe { Span::new(bytes.as_mut_ptr(), bytes.len()) }
}

/// A body whose token has this `number`.
pub fn numbered(bytes: &'static [u8], number: usize) -> SendBuffer {
    SendBuffer::from_static(bytes, Some(Token::new(Numbered(number))))
}

/// Memory that lives as long as the test process, and that a test looks at between polls.
#[derive(Clone, Copy)]
pub struct Leaked(Span);

impl Leaked {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self(leak_span(bytes))
    }

    pub fn span(self) -> Span {
        self.0
    }

    pub fn read(self) -> Vec<u8> {
        // SAFETY: the memory is never freed, and the slice does not outlive the call.
        unsafe { self.0.bytes() }.to_vec()
    }

    pub fn write(self, bytes: &[u8]) {
        // SAFETY: as in `read`.
        unsafe { self.0.write(bytes) };
    }

    /// Lends it to a transfer, whose token has the number 0.
    pub fn lend(self, action: Action) -> LocalBuffer {
        // SAFETY: the memory is never freed, and is writable.
        unsafe { LocalBuffer::new(action, self.0, Some(Token::new(Numbered(0)))) }
    }
}

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) % bound.max(1) as u64) as usize
    }

    pub fn percent(&mut self, chance: usize) -> bool {
        self.below(100) < chance
    }
}

/// The settings with which a property test tries the same cases in every run.
#[macro_export]
macro_rules! seeded {
    () => {
        proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        }
    };
}
