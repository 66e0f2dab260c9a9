//! The system provider: a real Portals 4 library, found at build time.

mod library;
mod state;

use ferrule_base::sync::Lock;
use ferrule_base::{PeerId, ProcName, Runtime, Span};

use self::library::{Error, Facts, Interface, Portal, Queue, Request, Role};
use self::state::{Found, Ready, State};
use super::{
    Entry, Envelope, Events, Failure, Limits, Process, Provider, Put, RemoteKey, Rendezvous,
    Selector, Signal,
};

/// The name of the record that holds a process's physical id.
const RECORD: &str = "portals4";

#[derive(Clone, Copy)]
pub struct Settings {
    pub logical: bool,
    pub send_events: usize,
    pub receive_events: usize,
    pub blocks: usize,
    pub block_size: usize,
    /// A block is full when it has less room than this.
    pub short_limit: usize,
}

pub struct System {
    state: Lock<State>,
    facts: Facts,
    runtime: &'static dyn Runtime,
    logical: bool,
}

fn cannot_start(why: Error) -> String {
    format!("cannot start the Portals 4 interface: {why}; check it, or use the builtin provider")
}

impl System {
    /// Opens the default interface and publishes its address. The error is for the user.
    pub fn open(runtime: &'static dyn Runtime, settings: Settings) -> Result<Self, String> {
        let (interface, facts) = Interface::open(settings.logical).map_err(cannot_start)?;
        let mut state = State::new(interface, settings);
        // A logical interface can do nothing before it has its map.
        if !settings.logical {
            state.start().map_err(cannot_start)?;
        }
        runtime.publish(RECORD, &facts.physical.to_le_bytes());
        Ok(Self { state: Lock::new(state), facts, runtime, logical: settings.logical })
    }

    fn physical(&self, peer: PeerId) -> Result<u64, String> {
        let record = self.runtime.lookup(peer, RECORD).and_then(|record| record.try_into().ok());
        record.map(u64::from_le_bytes).ok_or_else(|| {
            let name = self.runtime.describe(peer);
            format!("{name} published no Portals 4 address; give all ranks the same provider")
        })
    }

    /// Whether every put and get is over.
    pub fn is_idle(&self) -> bool {
        self.state.lock().is_idle()
    }

    /// Delivers the events that are waiting, and returns how many.
    pub fn poll(&self, events: &impl Events) -> usize {
        let mut state = self.state.lock();
        if state.started {
            for queue in [Queue::Receives, Queue::Signals, Queue::Sends] {
                state.collect(queue);
            }
        }
        let count = state.ready.len();
        drop(state);
        for _ in 0..count {
            let Some(event) = self.state.lock().ready.pop_front() else { break };
            match event {
                Ready::Matched(user, envelope, rendezvous, length) => {
                    events.matched(user, envelope, &rendezvous, length);
                }
                Ready::Sent(user, outcome) => events.sent(user, outcome),
                Ready::Replied(user, outcome) => events.replied(user, outcome),
                Ready::Signalled(from, signal) => events.signalled(from, signal),
                Ready::Departed(process) => events.departed(process),
                Ready::Disabled(senders) => events.disabled(senders),
                Ready::Broken(report) => events.broken(&report),
            }
        }
        count
    }
}

impl Provider for System {
    /// The entry's handle.
    type Registration = u64;
    type Claimed = Found;

    const MAY_REFUSE: bool = true;

    fn limits(&self) -> Limits {
        Limits {
            max_msg_size: self.facts.max_msg_size as usize,
            max_entries: self.facts.max_entries as usize,
            max_unexpected_headers: self.facts.max_unexpected_headers as usize,
        }
    }

    fn introduce(&self, _: &[PeerId]) -> Result<(), String> {
        if self.state.lock().started {
            return Ok(());
        }
        let peer = |rank| self.runtime.peer(ProcName { rank, ..self.runtime.me() });
        let ranks = 0..self.runtime.job_size() as u32;
        let map = ranks.map(|rank| self.physical(peer(rank))).collect::<Result<Vec<_>, _>>()?;
        let mut state = self.state.lock();
        state.interface.map(&map).and_then(|()| state.start()).map_err(cannot_start)
    }

    fn resolve(&self, peer: PeerId) -> Result<(Process, String), String> {
        let id = match self.logical {
            true => super::logical_rank(self.runtime, peer)?.into(),
            false => self.physical(peer)?,
        };
        Ok((Process(id), format!("the system's Portals 4, as process {id:#x}")))
    }

    fn put_now(&self, _: Envelope, _: &[u8]) -> bool {
        false
    }

    fn put(&self, &Put { envelope, rendezvous, data }: &Put, user: usize) {
        let request = Request::new(data, envelope.process, envelope.bits);
        let request = Request { header: envelope.header, offset: rendezvous.key.into(), ..request };
        self.state.lock().transfer(Portal::Receive, request, user);
    }

    fn register(
        &self,
        reader: Process,
        key: u32,
        memory: Span,
    ) -> Result<(u64, RemoteKey), Failure> {
        let request = Request::new(memory, reader, key.into());
        let handle = self.state.lock().interface.append(Role::Registered, &request);
        Ok((handle.map_err(|_| Failure::NoSpace)?, RemoteKey::default()))
    }

    fn deregister(&self, handle: u64) {
        // The reader has its reply, so the interface is about to finish with the entry.
        while self.state.lock().interface.unlink(handle) == Err(Error::InUse) {
            std::thread::yield_now();
        }
    }

    fn get(&self, from: Process, rendezvous: &Rendezvous, offset: usize, into: Span, user: usize) {
        let request =
            Request { offset: offset as u64, ..Request::new(into, from, rendezvous.key.into()) };
        self.state.lock().transfer(Portal::Read, request, user);
    }

    fn signal(&self, to: Process, signal: Signal) {
        let [bits, header] = signal.to_wire();
        let request = Request { header, ..Request::new(Span::EMPTY, to, bits) };
        self.state.lock().transfer(Portal::Control, request, 0);
    }

    fn append(&self, selector: Selector, entry: Entry, _: &impl Events) {
        self.state.lock().append(selector, entry);
    }

    fn unlink(&self, selector: Selector, user: usize) -> bool {
        self.state.lock().unlink(selector, user as u64)
    }

    fn search(&self, selector: Selector) -> Option<Envelope> {
        Some(self.state.lock().search(selector, false)?.envelope)
    }

    fn claim(&self, selector: Selector) -> Option<(Envelope, Found)> {
        self.state.lock().search(selector, true).map(|found| (found.envelope, found))
    }

    fn deliver(&self, found: Found, entry: Entry, events: &impl Events) {
        events.matched(entry.user, found.envelope, &found.rendezvous, entry.store(&found.payload));
    }

    fn enable(&self) {
        self.state.lock().enable();
    }
}
