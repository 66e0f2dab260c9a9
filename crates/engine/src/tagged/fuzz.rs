//! The fuzzing scenario for what the protocols do with a peer's envelopes, keys and signals. The
//! provider keeps its own promises, and reports whatever a peer could make it report.

use ferrule_base::fuzz::{Input, until_the_job_ends};
use ferrule_base::params::Owner;
use ferrule_base::testing::TestRuntime;
use ferrule_base::{PeerId, Span};
use once_cell::sync::Lazy;
use parking_lot::Mutex;

use super::request::resume;
use super::testing::{Operation, Started};
use super::{Comm, Config, Context, Tagged};
use crate::portals::{
    Entry, Envelope, Events, Failure, Limits, Process, Provider, Put, RemoteKey, Rendezvous,
    Selector, Signal,
};

/// Both ranks, so that LeakSanitizer finds the other one too.
static RANKS: Lazy<Vec<&TestRuntime>> = Lazy::new(|| TestRuntime::job(2, &[]));

const PEER: Process = Process(1);
const SETTINGS: &[(&str, &str)] = &[
    ("short_limit", "100"),
    ("eager_limit", "40"),
    ("max_msg_size", "3000"),
    ("short_recv_num", "1"),
    ("short_recv_size", "4k"),
];

/// Keeps each operation until the scenario ends it.
#[derive(Default)]
struct Puppet {
    entries: Mutex<Vec<(Selector, Entry)>>,
    gets: Mutex<Vec<Entry>>,
    puts: Mutex<Vec<(Put, usize)>>,
}

impl Provider for Puppet {
    type Registration = Span;
    type Claimed = ();

    const MAY_REFUSE: bool = false;

    fn limits(&self) -> Limits {
        let most = usize::MAX;
        Limits { max_msg_size: most, max_entries: most, max_unexpected_headers: most }
    }

    fn introduce(&self, _: &[PeerId]) -> Result<(), String> {
        Ok(())
    }

    fn resolve(&self, _: PeerId) -> Result<(Process, String), String> {
        Ok((PEER, String::new()))
    }

    fn put_now(&self, _: Envelope, data: &[u8]) -> bool {
        data.len().is_multiple_of(2)
    }

    fn put(&self, put: &Put, user: usize) {
        self.puts.lock().push((*put, user));
    }

    fn register(&self, _: Process, _: u32, memory: Span) -> Result<(Span, RemoteKey), Failure> {
        Ok((memory, Rendezvous::NONE.remote_key))
    }

    fn deregister(&self, memory: Span) {
        // SAFETY: the memory is lent until this returns.
        std::hint::black_box(unsafe { memory.bytes() }.to_vec());
    }

    fn get(&self, _: Process, _: &Rendezvous, _: usize, buffer: Span, user: usize) {
        self.gets.lock().push(Entry { buffer, user });
    }

    fn signal(&self, _: Process, _: Signal) {}

    fn append(&self, selector: Selector, entry: Entry, _: &impl Events) {
        self.entries.lock().push((selector, entry));
    }

    fn unlink(&self, _: Selector, _: usize) -> bool {
        false
    }

    fn search(&self, _: Selector) -> Option<Envelope> {
        None
    }

    fn claim(&self, _: Selector) -> Option<(Envelope, ())> {
        None
    }

    fn deliver(&self, (): (), _: Entry, _: &impl Events) {}

    fn enable(&self) {}
}

fn pick<T>(from: &Mutex<Vec<T>>, input: &mut Input) -> Option<T> {
    let mut all = from.lock();
    let index = input.below(all.len().max(1));
    (!all.is_empty()).then(|| all.remove(index))
}

fn length(input: &mut Input) -> usize {
    input.below(256) << (input.below(2) * 6)
}

fn outcome(input: &mut Input) -> Result<(), Failure> {
    [Err(Failure::Dropped), Err(Failure::Undeliverable)]
        .get(input.below(16))
        .map_or(Ok(()), |it| *it)
}

fn step(
    tagged: &Tagged<Puppet, Started>,
    comm: &Comm,
    started: &mut Vec<Operation>,
    input: &mut Input,
) -> Option<()> {
    let (puppet, peer) = (&tagged.provider, tagged.peer(PEER));
    match input.below(6) {
        choice @ (0 | 1) => {
            let (operation, request, data) =
                Operation::start(vec![0; length(input)], input.below(2) == 1);
            started.push(operation);
            let flag = input.below(2) == 1;
            if choice == 0 {
                let from = flag.then_some(peer);
                tagged.receive(comm.selector(from, Some(5)), from, data, request);
            } else {
                tagged.send(comm, peer, 5, data, flag, request);
            }
        }
        2 => {
            let (selector, entry) = pick(&puppet.entries, input)?;
            let bits = selector.match_bits() | (input.below(16) as u64) << 60;
            let claimed = if input.below(4) == 0 { input.number() } else { length(input) };
            let payload = if input.below(2) == 0 { claimed } else { input.number() };
            let stored = entry.buffer.take(payload);
            // SAFETY: the memory is lent until the event that follows.
            unsafe { stored.write(&vec![1; stored.len()]) };
            let envelope = Envelope { process: PEER, bits, header: claimed as u64 };
            let rendezvous = Rendezvous { key: input.number() as u32, ..Rendezvous::NONE };
            tagged.matched(entry.user, envelope, &rendezvous, stored.len());
        }
        3 => {
            let Entry { buffer, user } = pick(&puppet.gets, input)?;
            // SAFETY: the memory is lent until the event that follows.
            unsafe { buffer.write(&vec![2; buffer.len()]) };
            tagged.replied(user, outcome(input));
        }
        4 => {
            let (put, user) = pick(&puppet.puts, input)?;
            // SAFETY: the memory is lent until the event that follows.
            std::hint::black_box(unsafe { put.data.bytes() }.to_vec());
            tagged.sent(user, outcome(input));
        }
        _ => tagged
            .signalled(PEER, Signal::from_wire([input.below(9) as u64, input.number() as u64])?),
    }
    Some(())
}

pub fn mtl(bytes: &[u8]) {
    let config = Config::load(SETTINGS, Owner::MX).expect("the settings are good");
    let tagged = Tagged::new(Puppet::default(), RANKS[0], &config);
    let comm = tagged.open_comm(Context::Index { index: 3, generation: 0 }, 0, 2);
    let (mut input, mut started) = (Input::new(bytes), Vec::new());
    until_the_job_ends(|| {
        while !input.is_empty() {
            step(&tagged, &comm, &mut started, &mut input);
            // The sanitizer then sees any use of a complete operation.
            started.retain(|operation| operation.outcome().is_none());
        }
    });
    let (entries, gets) = (tagged.provider.entries.lock(), tagged.provider.gets.lock());
    for waiting in entries.iter().map(|(_, entry)| entry).chain(gets.iter()) {
        // SAFETY: it was parked for this operation, which has had no event.
        drop(unsafe { resume::<Started>(waiting.user) });
    }
}
