//! The link over reliable connected verbs: InfiniBand, RoCE and iWARP.
//!
//! Each port is one link. A peer has up to two connections on it, called lanes, each made at first
//! use. The adapter delivers packets once and in order; this link adds receive credits, cuts
//! frames into packets, and does puts, gets and atomics on registered memory.

mod cache;
mod config;
mod connection;
mod dialer;
mod lifecycle;
mod open;
mod plan;
mod pool;
mod receive;
mod released;
mod ring;
mod send;
mod state;
mod transfer;
pub(crate) mod wire;

use std::sync::Arc;

pub use config::Config;
use zerocopy::{FromBytes, IntoBytes};

use self::connection::Common;
use self::dialer::Order;
use self::receive::{Arrival, Piece};
use self::state::{State, Step};
use self::wire::{HEADER, LOW, Listing, kind};
use super::{
    Access, Atomics, Host, Label, Link, Open, Outgoing, PeerId, Pin, Shape, Sink, Span, Transfer,
};
use crate::proto::switchboard::Line;
use crate::stats::Stats;
use crate::sync::Lock;
use crate::verbs;

pub static STATS: Stats = Stats::new("rc");

const RECORD: &str = "rc";
/// Messages longer than a packet are put together in ordinary memory.
const MAX_MESSAGE: usize = 1 << 20;

pub struct Rc {
    state: Lock<State>,
    common: Arc<Common>,
    host: &'static dyn Host,
    /// Of all this process's ports, among which this one is at `index`.
    listings: Arc<[Listing]>,
    index: usize,
}

impl Rc {
    /// The longest background message that takes one packet.
    pub fn fragment_size(&self) -> usize {
        self.common.plan.lanes[LOW].buffer_size - HEADER
    }

    /// In Mbit/s.
    pub fn bandwidth(&self) -> u32 {
        self.common.port.caps.bandwidth
    }

    /// The port of `peer` that this one talks to, and how they connect.
    fn partner(&self, peer: PeerId) -> Result<(Listing, &'static str), String> {
        let name = self.host.name(peer);
        let own = (name == self.host.me()).then(|| self.listings.as_bytes().to_vec());
        let record =
            own.or_else(|| self.host.lookup(peer, RECORD)).ok_or("it does not run mvapi")?;
        let theirs = <[Listing]>::ref_from_bytes(&record).map_err(|_| "its record is malformed")?;
        let ports = |all: &[Listing]| all.iter().map(|listing| listing.port).collect::<Vec<_>>();
        let mine = (self.host.me(), &ports(&self.listings)[..]);
        let partner = theirs[verbs::partner(self.index, mine, (name, &ports(theirs)))?];
        Ok((partner, self.listings[self.index].way_to(&partner)?))
    }

    #[cold]
    fn dial(&self, peer: PeerId, lane: usize) {
        let line = Line { peer: self.host.name(peer), lane: lane as u8 };
        match self.partner(peer) {
            Ok((listing, _)) => self.state.lock().dialer.order(Order::Dial(line, listing)),
            Err(cause) => self.state.lock().lose(peer, &cause),
        }
    }

    /// Hands over a packet that is not a whole message. `None` means that it is malformed.
    #[inline(never)]
    fn deliver_piece(&self, arrival: &Arrival, sink: &impl Sink) -> Option<()> {
        let mut piece = self.state.lock().piece(arrival)?;
        if let Piece::Bulk { label, head, len, start } = piece {
            let landing = sink.place(arrival.peer, label, head, len);
            piece = self.state.lock().land(arrival.connection, landing, len, start)?;
        }
        match piece {
            Piece::Message { label, mut words, len } => {
                sink.message(arrival.peer, label, &mut words.as_mut_bytes()[..len]);
                self.state.lock().assembly.push(words);
            }
            Piece::Landed(landing) => landing.done.into_iter().for_each(|it| sink.done(it, Ok(()))),
            Piece::Nothing | Piece::Bulk { .. } => {}
        }
        Some(())
    }

    #[inline(always)]
    fn deliver(&self, arrival: &Arrival, sink: &impl Sink) -> Option<()> {
        let Arrival { peer, what, payload, .. } = *arrival;
        if what.kind != kind::MESSAGE {
            return self.deliver_piece(arrival, sink);
        }
        // SAFETY: the packet's buffer is in no queue, and is kept, until `State::release`.
        let bytes = unsafe { std::slice::from_raw_parts_mut(payload.start(), payload.len()) };
        sink.message(peer, Label::from_wire(what.label.get())?, bytes);
        Some(())
    }

    #[cold]
    fn take_rare_step(&self, step: Step, sink: &impl Sink) {
        match step {
            Step::Lost(peer, cause) => sink.lost(peer, &cause),
            Step::Dial(peer, lane) => self.dial(peer, lane),
            Step::Silent(peer) => self.host.warn(&format!(
                "mvapi: {} has not answered on {} for two minutes; it may be stopped, or the \
                 network may drop RDMA traffic; still waiting (see btl_mvapi_connect_timeout)",
                self.host.describe(peer),
                self.common.port.name
            )),
            Step::Warn(message) => self.host.warn(&format!("mvapi: {message}")),
            Step::Packet(_) | Step::Done(..) => unreachable!("`poll` takes these itself"),
        }
    }
}

impl Link for Rc {
    fn max_message(&self) -> usize {
        MAX_MESSAGE
    }

    fn reach(&self, peer: PeerId) -> Result<String, String> {
        let name = &self.common.port.name;
        let (partner, way) = self.partner(peer).map_err(|why| format!("on {name}, {why}"))?;
        Ok(format!("{name} to {}, connected by {way}", partner.port))
    }

    #[inline]
    fn try_send(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        self.state.lock().try_send(peer, Shape::Message, label, head, body)
    }

    fn try_send_bulk(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        self.state.lock().try_send(peer, Shape::Bulk, label, head, body)
    }

    fn send(&self, peer: PeerId, frame: Outgoing) {
        let call = self.state.lock().send(peer, frame);
        call.into_iter().for_each(|lane| self.dial(peer, lane));
    }

    fn poll<S: Sink>(&self, sink: &S) -> usize {
        let mut state = self.state.lock();
        let completions = state.gather();
        let steps = state.ready.len();
        for _ in 0..steps {
            let Some(step) = state.ready.pop_front() else { break };
            match step {
                Step::Packet(arrival) => {
                    if arrival.what.kind == kind::MESSAGE {
                        STATS.count_received(arrival.payload.len());
                    }
                    drop(state);
                    let sound = self.deliver(&arrival, sink).is_some();
                    state = self.state.lock();
                    state.release(&arrival);
                    if !sound {
                        state.malformed(arrival.connection);
                    }
                }
                step => {
                    drop(state);
                    match step {
                        Step::Done(token, outcome) => sink.done(token, outcome),
                        step => self.take_rare_step(step, sink),
                    }
                    state = self.state.lock();
                }
            }
        }
        state.pump_touched();
        steps.max(completions)
    }

    fn pin(&self, memory: Span, access: Access) -> Option<Pin> {
        let mut state = self.state.lock();
        let refusal = match state.pin(memory, access) {
            Ok(key) => {
                return Some(Pin {
                    local: key as u64,
                    remote: state.cache.region(key).rkey.into(),
                });
            }
            Err(refusal) => refusal,
        };
        drop(state);
        if let Some(error) = refusal
            && self.common.plan.atomics
            && access.contains(Access::REMOTE_ATOMIC)
        {
            self.host.warn(&format!(
                "mvapi: the adapter's atomics need a window's memory pinned: {error}; \
                 with btl_mvapi_use_atomics 0, windows need no pinning"
            ));
        }
        None
    }

    fn unpin(&self, pin: Pin) {
        self.state.lock().cache.release(pin.local as usize);
    }

    fn transfer(&self, peer: PeerId, transfer: Transfer) -> Result<(), Transfer> {
        let call = self.state.lock().transfer(peer, transfer)?;
        call.into_iter().for_each(|lane| self.dial(peer, lane));
        Ok(())
    }

    fn atomics(&self) -> Atomics {
        if self.common.plan.atomics { Atomics::Adapter } else { Atomics::Emulated }
    }

    fn is_drained(&self) -> bool {
        self.state.lock().is_drained()
    }

    fn dump(&self, peer: Option<PeerId>) -> String {
        self.state.lock().dump(peer)
    }
}

impl Open for Rc {
    fn stats() -> &'static Stats {
        &STATS
    }

    fn open(host: &'static dyn Host) -> Result<Vec<Self>, String> {
        open::open(host)
    }
}

impl Drop for Rc {
    fn drop(&mut self) {
        self.state.get_mut().close();
    }
}
