//! What the system provider has asked of its interface, and what its events mean.
//!
//! Events are taken under the provider's lock and become [`Ready`] items, delivered without it.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use ferrule_base::Span;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Settings;
use super::library::{Block, Error, Event, Interface, Kind, Portal, Queue, Request, Role};
use crate::portals::{
    Entry, Envelope, Failure, HEADER_ONLY, Process, Rendezvous, Selector, Signal,
};

/// The user pointer of a search. Posted entries have addresses, which are larger.
const SEARCH: u64 = 1;
/// The user pointer of the overflow entry that keeps headers alone.
const HEADERS: u64 = 2;
/// The low bit of a block's user pointer, above which is its number. No address has it.
const BLOCK: u64 = 1;

/// An event for the MTL.
pub enum Ready {
    Matched(usize, Envelope, Rendezvous, usize),
    Sent(usize, Result<(), Failure>),
    Replied(usize, Result<(), Failure>),
    Signalled(Process, Signal),
    Departed(Process),
    Disabled(Vec<Process>),
    Broken(String),
}

/// An unexpected put that a search found, with its payload if the search deleted it.
pub struct Found {
    pub envelope: Envelope,
    pub rendezvous: Rendezvous,
    pub payload: Vec<u8>,
}

struct Posted {
    selector: Selector,
    buffer: Span,
    handle: u64,
}

/// A put or a get.
struct Operation {
    portal: Portal,
    request: Request,
    user: usize,
    /// A put has two: that it was sent, and its acknowledgement.
    events_left: u8,
}

pub struct State {
    /// First, so that it closes before the blocks are freed.
    pub interface: Interface,
    settings: Settings,
    pub started: bool,
    pub ready: VecDeque<Ready>,
    /// The entries of the priority list, by user pointer.
    posted: FxHashMap<u64, Posted>,
    blocks: FxHashMap<u64, Block>,
    in_flight: FxHashMap<u64, Operation>,
    /// Operations that wait for room in the send queue.
    backlog: VecDeque<Operation>,
    last_id: u64,
    senders: FxHashSet<Process>,
    disabled: bool,
    searched: Option<Option<Found>>,
}

impl State {
    pub fn new(interface: Interface, settings: Settings) -> Self {
        Self {
            interface,
            settings,
            started: false,
            ready: VecDeque::new(),
            posted: FxHashMap::default(),
            blocks: FxHashMap::default(),
            in_flight: FxHashMap::default(),
            backlog: VecDeque::new(),
            last_id: 0,
            senders: FxHashSet::default(),
            disabled: false,
            searched: None,
        }
    }

    /// Makes the portals and their standing entries.
    pub fn start(&mut self) -> Result<(), Error> {
        self.interface.start(self.settings.send_events, self.settings.receive_events)?;
        let anything = Request { ignore: u64::MAX, ..Request::new(Span::EMPTY, Process::ANY, 0) };
        self.interface.append(Role::Mailbox, &anything)?;
        let long = Request { bits: HEADER_ONLY, ignore: !HEADER_ONLY, user: HEADERS, ..anything };
        self.interface.append(Role::Headers, &long)?;
        (0..self.settings.blocks).try_for_each(|_| self.add_block())?;
        self.started = true;
        Ok(())
    }

    fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn add_block(&mut self) -> Result<(), Error> {
        let user = self.new_id() << 1 | BLOCK;
        let block = self.blocks.entry(user).or_insert(Block::new(self.settings.block_size));
        let min_free = self.settings.short_limit.max(1) as u64;
        let request = Request::new(block.lend(), Process::ANY, 0);
        let request = Request { ignore: !HEADER_ONLY, min_free, user, ..request };
        self.interface.append(Role::Block, &request).map(drop)
    }

    /// Whether `result` is a success. If not, the job will end.
    fn require<T>(&mut self, what: &str, result: Result<T, Error>) -> Option<T> {
        result.map_err(|why| self.ready.push_back(Ready::Broken(format!("{what}: {why}")))).ok()
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }

    pub fn transfer(&mut self, portal: Portal, request: Request, user: usize) {
        let events_left = if portal == Portal::Read { 1 } else { 2 };
        self.backlog.push_back(Operation { portal, request, user, events_left });
        self.issue();
    }

    fn issue(&mut self) {
        while self.in_flight.len() < (self.settings.send_events - 1) / 2 {
            let Some(mut operation) = self.backlog.pop_front() else { return };
            operation.request.user = self.new_id();
            let result = self.interface.transfer(operation.portal, &operation.request);
            self.require("cannot start a put or a get", result);
            self.in_flight.insert(operation.request.user, operation);
        }
    }

    pub fn append(&mut self, selector: Selector, entry: Entry) {
        // A match among the unexpected puts needs room for its event.
        self.collect(Queue::Receives);
        let request = Request::selecting(entry.buffer, selector, entry.user as u64);
        let result = self.interface.append(Role::Posted, &request);
        if let Some(handle) = self.require("cannot post a receive", result) {
            self.posted.insert(request.user, Posted { selector, buffer: entry.buffer, handle });
        }
    }

    pub fn unlink(&mut self, selector: Selector, user: u64) -> bool {
        self.collect(Queue::Receives);
        let posted = self.posted.get(&user).filter(|posted| posted.selector == selector);
        let unlinked = posted.is_some_and(|posted| self.interface.cancel(posted.handle, user));
        unlinked && self.posted.remove(&user).is_some()
    }

    fn take_posted(&mut self, user: u64) -> Option<Posted> {
        self.posted.remove(&user).inspect(|posted| self.interface.forget(posted.handle, user))
    }

    pub fn search(&mut self, selector: Selector, delete: bool) -> Option<Found> {
        self.collect(Queue::Receives);
        let request = Request::selecting(Span::EMPTY, selector, SEARCH);
        let result = self.interface.search(&request, delete);
        self.require("cannot search for a message", result)?;
        while self.searched.is_none() && !matches!(self.ready.back(), Some(Ready::Broken(_))) {
            self.collect(Queue::Receives);
        }
        self.searched.take()?
    }

    pub fn enable(&mut self) {
        self.disabled = false;
        let result = self.interface.enable(Portal::Receive);
        self.require("cannot enable the receive portal", result);
    }

    /// Takes all the events of a queue.
    pub fn collect(&mut self, queue: Queue) {
        loop {
            let event = match self.interface.event(queue) {
                Err(Error::Empty) => return,
                result => self.require("cannot take an event", result),
            };
            let Some(event) = event else { return };
            let expected = match queue {
                Queue::Sends => self.on_send_event(&event),
                Queue::Receives => self.on_receive_event(&event),
                Queue::Signals => self.on_signal_event(&event),
            };
            if expected.is_none() {
                let (kind, outcome) = (event.kind(), event.outcome());
                let report = format!("an unexpected event: {kind:?}, {outcome:?}, in {queue:?}");
                return self.ready.push_back(Ready::Broken(report));
            }
        }
    }

    fn on_send_event(&mut self, event: &Event) -> Option<()> {
        matches!(event.kind(), Kind::Send | Kind::Ack | Kind::Reply).then_some(())?;
        // An operation ends at its first failure, which another event may follow.
        let Some(operation) = self.in_flight.get_mut(&event.user) else { return Some(()) };
        operation.events_left -= 1;
        let outcome = event.outcome();
        if operation.events_left > 0 && outcome.is_ok() {
            return Some(());
        }
        let Operation { portal, request, user, .. } = self.in_flight.remove(&event.user)?;
        match (portal, outcome) {
            (Portal::Receive, _) => self.ready.push_back(Ready::Sent(user, outcome)),
            (Portal::Read, _) => self.ready.push_back(Ready::Replied(user, outcome)),
            (Portal::Control, Ok(())) => {}
            (Portal::Control, Err(Failure::Disabled)) => self.transfer(portal, request, user),
            (Portal::Control, _) => self.ready.push_back(Ready::Departed(Process(request.process))),
        }
        self.issue();
        Some(())
    }

    fn on_signal_event(&mut self, event: &Event) -> Option<()> {
        let Envelope { process, bits, header } = event.envelope();
        match (event.kind(), event.outcome()) {
            (Kind::Put, Ok(())) => {
                self.ready.push_back(Ready::Signalled(process, Signal::from_wire([bits, header])?));
            }
            // Signals have no order to keep, and the queue has room again.
            (Kind::Disabled, _) => self.interface.enable(Portal::Control).ok()?,
            _ => return None,
        }
        Some(())
    }

    fn on_receive_event(&mut self, event: &Event) -> Option<()> {
        let (envelope, rendezvous) = (event.envelope(), event.rendezvous());
        match (event.kind(), event.outcome()) {
            (Kind::Disabled, _) => self.on_disabled(),
            (Kind::Search, Err(Failure::Dropped)) => self.searched = Some(None),
            (_, Err(_)) => return None,
            (Kind::Search | Kind::PutOverflow, _) if event.user == SEARCH => {
                let payload = event.overflow().to_vec();
                self.searched = Some(Some(Found { envelope, rendezvous, payload }));
            }
            (Kind::Put, _) => {
                self.senders.insert(envelope.process);
                if event.user != HEADERS && event.user & BLOCK == 0 {
                    self.take_posted(event.user)?;
                    let (user, length) = (event.user as usize, event.length as usize);
                    self.ready.push_back(Ready::Matched(user, envelope, rendezvous, length));
                }
            }
            (Kind::PutOverflow, _) => {
                let Posted { buffer, .. } = self.take_posted(event.user)?;
                let entry = Entry { buffer, user: event.user as usize };
                let length = entry.store(event.overflow());
                self.ready.push_back(Ready::Matched(entry.user, envelope, rendezvous, length));
            }
            // A full block is replaced at once, as one old message may keep it for long.
            (Kind::Unlinked, _) => {
                let result = self.add_block();
                self.require("cannot add a block for unexpected messages", result);
            }
            (Kind::Freed, _) => drop(self.blocks.remove(&event.user)?),
            _ => return None,
        }
        Some(())
    }

    fn on_disabled(&mut self) {
        if std::mem::replace(&mut self.disabled, true) {
            return;
        }
        // No `PtlPTDisable` here: in the reference implementation it never returns after a refusal.
        self.collect(Queue::Receives);
        self.ready.push_back(Ready::Disabled(self.senders.drain().collect()));
    }
}
