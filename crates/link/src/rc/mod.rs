//! The link over reliable connected verbs: InfiniBand, RoCE and iWARP.
//!
//! Each port is one link. A peer has up to two connections on it, one for each priority, made at
//! first use. The adapter delivers packets once and in order; this link adds receive credits, cuts
//! frames into packets, and does puts, gets and atomics on registered memory.

pub(crate) mod assembly;
mod cache;
mod config;
mod connection;
mod contact;
mod dialer;
mod lifecycle;
mod open;
pub(crate) mod plan;
mod pool;
mod receive;
mod released;
mod ring;
mod send;
mod state;
mod stripe;
mod transfer;
pub(crate) mod wire;

use std::sync::Arc;

pub use config::Config;
use rustc_hash::FxHashMap;
use zerocopy::IntoBytes;

use self::assembly::Assembled;
use self::connection::Common;
pub(crate) use self::open::try_port;
use self::receive::{Arrival, BATCH};
use self::state::{State, Step};
pub(crate) use self::stripe::Stripe;
use self::wire::{HEADER, Listing, kind};
pub(crate) use self::wire::{HIGH, LOW};
use crate::verbs::Partner;
use crate::{Link, Open};
use ferrule_base::stats::Stats;
use ferrule_base::sync::{Guard, Lock};
use ferrule_base::{
    Access, Atomics, Label, Outgoing, PeerId, Pin, Runtime, Shape, Sink, Span, Transfer, only_key,
};

pub static STATS: Stats = Stats::new("rc");

const RECORD: &str = "rc";
/// Messages longer than a packet are put together in ordinary memory.
const MAX_MESSAGE: usize = 1 << 20;

type Held<'a> = Guard<'a, State>;

pub struct Rc {
    state: Lock<State>,
    common: Arc<Common>,
    runtime: &'static dyn Runtime,
    /// Of all this process's ports, among which this one is at `index`.
    listings: Arc<[Listing]>,
    index: usize,
    preference: usize,
    is_near: bool,
    enrolled: Lock<FxHashMap<PeerId, (Listing, Partner)>>,
}

impl Rc {
    /// The longest background message that takes one packet.
    pub fn fragment_size(&self) -> usize {
        self.common.plan.priorities[LOW].buffer_size - HEADER
    }

    /// In Mbit/s.
    pub fn bandwidth(&self) -> u32 {
        self.common.port.record.speed()
    }

    /// Its place among this rank's ports, where 0 is the nearest fast one.
    pub(crate) fn preference(&self) -> usize {
        self.preference
    }

    /// Whether it is among this rank's nearest ports, or is its first: where two ranks' first ports
    /// can pair, they do.
    pub fn is_near_or_first(&self) -> bool {
        self.is_near || self.index == 0
    }

    /// Whether its budget has room for so many.
    pub fn has_room_for(&self, peers: usize) -> bool {
        peers <= self.common.plan.most_peers
    }

    pub(crate) fn port_name(&self) -> &str {
        &self.common.port.name
    }

    pub(crate) fn is_slow(&self) -> bool {
        self.common.port.record.is_slow_among(self.listings.iter().map(|listing| &listing.port))
    }

    #[inline(never)]
    fn try_send_any(
        &self,
        peer: PeerId,
        shape: Shape,
        label: Label,
        head: &[u8],
        body: &[u8],
    ) -> bool {
        let mut state = self.state.lock();
        if state.try_send(peer, shape, label, head, body) {
            return true;
        }
        // ob1 gives the message to its next module, so with two this one would never connect.
        let is_unconnected = state.route(peer, HIGH).connection.is_none();
        let call = is_unconnected.then(|| state.dispatch(peer, HIGH)).flatten();
        drop(state);
        call.into_iter().for_each(|priority| self.dial(peer, priority));
        false
    }

    /// Hands over a packet that is not a whole message. `None` means that it is malformed.
    #[inline(never)]
    fn deliver_fragment(&self, arrival: Arrival, sink: &impl Sink) -> Option<()> {
        // SAFETY: the packet's buffer is in no queue, and is kept, until `State::release`.
        let bytes = unsafe { arrival.payload.bytes() };
        let mut fragment = self.state.lock().fragment(&arrival, bytes)?;
        if let Assembled::Bulk { label, head, len, start } = fragment {
            let buffer = sink.place(arrival.peer, label, head, len);
            fragment = self.state.lock().connections[arrival.connection]
                .incoming
                .receive_into(buffer, len, start)?;
        }
        match fragment {
            Assembled::Message { label, mut words, len } => {
                sink.message(arrival.peer, label, &mut words.as_mut_bytes()[..len]);
                self.state.lock().assembly.push(words);
            }
            Assembled::Filled(buffer) => buffer.report(sink, Ok(())),
            Assembled::Nothing | Assembled::Bulk { .. } => {}
        }
        Some(())
    }

    /// Hands over a packet, with the lock released meanwhile.
    #[inline(always)]
    fn deliver<'a>(&'a self, state: Held<'a>, arrival: Arrival, sink: &impl Sink) -> Held<'a> {
        let Arrival { peer, what, payload, .. } = arrival;
        let sound = if what.kind == kind::MESSAGE {
            STATS.count_received(payload.len());
            drop(state);
            // SAFETY: the packet's buffer is in no queue, and is kept, until `State::release`.
            let bytes = unsafe { std::slice::from_raw_parts_mut(payload.start(), payload.len()) };
            Label::from_wire(what.label.get()).map(|label| sink.message(peer, label, bytes))
        } else {
            drop(state);
            self.deliver_fragment(arrival, sink)
        };
        let mut state = self.state.lock();
        state.release(&arrival);
        if sound.is_none() {
            state.malformed(arrival.connection);
        }
        state
    }

    #[inline(always)]
    fn deliver_batch<'a>(&'a self, mut state: Held<'a>, sink: &impl Sink) -> Held<'a> {
        while let Some(arrival) = state.next_received() {
            state = self.deliver(state, arrival, sink);
        }
        state
    }

    /// The part of a poll that follows the batch: rings, steps, and the sends that it allows.
    #[inline(never)]
    fn finish_poll(&self, sink: &impl Sink) -> usize {
        let (mut state, mut events) = (self.state.lock(), 0);
        loop {
            for at in 0..state.ringed.len() {
                let index = |state: &State| state.ringed.get(at).copied();
                let most = events + BATCH;
                while events < most
                    && let Some(arrival) = index(&state).and_then(|it| state.next_written(it))
                {
                    state = self.deliver(state, arrival, sink);
                    events += 1;
                }
            }
            if state.unread.is_empty() {
                break;
            }
            state = self.deliver_batch(state, sink);
        }
        if !state.ready.is_empty() {
            drop(state);
            events += self.take_steps(sink);
            state = self.state.lock();
        }
        state.pump_touched();
        events
    }

    /// Takes the steps that are ready, and returns their number.
    #[inline(never)]
    fn take_steps(&self, sink: &impl Sink) -> usize {
        let count = self.state.lock().ready.len();
        for _ in 0..count {
            let step = self.state.lock().ready.pop_front();
            match step {
                Some(Step::Done(token, outcome)) => sink.done(token, outcome),
                Some(step) => self.take_rare_step(step, sink),
                None => break,
            }
        }
        count
    }

    #[cold]
    fn take_rare_step(&self, step: Step, sink: &impl Sink) {
        match step {
            Step::Lost(peer, cause) => sink.lost(peer, &cause),
            Step::Dial(peer, priority) => self.dial(peer, priority),
            Step::Silent(peer) => self.runtime.warn(&format!(
                "mvapi: {} has not answered on {} for two minutes; it may be stopped, or the \
                 network may drop RDMA traffic; still waiting (see btl_mvapi_connect_timeout)",
                self.runtime.describe(peer),
                self.common.port.name
            )),
            Step::Warn(message) => self.runtime.warn(&format!("mvapi: {message}")),
            Step::Detour(message) => crate::rdma::report_detour(self.runtime, &message),
            Step::Fatal(message) => self.runtime.fatal(&format!("ferrule: {message}")),
            Step::Done(token, outcome) => sink.done(token, outcome),
        }
    }
}

impl Link for Rc {
    fn max_message(&self) -> usize {
        MAX_MESSAGE
    }

    fn reach(&self, peer: PeerId) -> Result<String, String> {
        let usable = self.partner(peer).and_then(|(theirs, partner)| {
            if theirs.atomics != self.listings[self.index].atomics {
                return Err(
                    "only one of the two adapters does atomics; set btl_mvapi_use_atomics to 0"
                        .into(),
                );
            }
            partner.unless_spare()
        });
        usable.map_err(|why| format!("on {}, {why}", self.port_name()))?;
        self.describe(peer)
    }

    #[inline(always)]
    fn try_send(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        self.try_send_in_line(peer, label, head, body)
            || self.try_send_any(peer, Shape::Message, label, head, body)
    }

    #[inline(always)]
    fn try_send_in_line(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        let Some(mut state) = self.state.try_lock() else { return false };
        state.try_send_inline(peer, label, head, body)
    }

    fn try_send_bulk(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        self.try_send_any(peer, Shape::Bulk, label, head, body)
    }

    fn send(&self, peer: PeerId, frame: Outgoing) {
        let call = self.state.lock().send(peer, frame);
        call.into_iter().for_each(|priority| self.dial(peer, priority));
    }

    fn send_ack(&self, peer: PeerId, frame: Outgoing) {
        let call = self.state.lock().send_ack(peer, frame);
        call.into_iter().for_each(|priority| self.dial(peer, priority));
    }

    fn poll<S: Sink>(&self, sink: &S) -> usize {
        let mut state = self.state.lock();
        let mut events = 0;
        // A frame is reported done before its answer is delivered.
        if !state.ready.is_empty() {
            drop(state);
            events = self.take_steps(sink);
            state = self.state.lock();
        }
        let gathered = state.gather();
        if gathered > 0 {
            state = self.deliver_batch(state, sink);
        }
        let finished = state.ringed.len() | state.ready.len() | state.touched.len() == 0;
        drop(state);
        events + gathered + if finished { 0 } else { self.finish_poll(sink) }
    }

    fn pin(&self, memory: Span, access: Access) -> Option<Pin> {
        let mut state = self.state.lock();
        let refusal = match state.pin(memory, access) {
            Ok(key) => {
                return Some(Pin {
                    local: key as u64,
                    remote: only_key(state.cache.region(key).rkey),
                });
            }
            Err(refusal) => refusal,
        };
        drop(state);
        if let Some(error) = refusal
            && self.common.plan.able.atomics
            && access.contains(Access::REMOTE_ATOMIC)
        {
            self.runtime.warn(&format!(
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
        call.into_iter().for_each(|priority| self.dial(peer, priority));
        Ok(())
    }

    fn atomics(&self) -> Atomics {
        if self.common.plan.able.atomics { Atomics::Adapter } else { Atomics::Emulated }
    }

    fn part(&self, peer: PeerId) {
        self.state.lock().part(peer);
    }

    fn has_closed(&self, peer: PeerId) -> bool {
        self.state.lock().peers.get(peer).is_some_and(|peer| peer.left)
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

    fn open(runtime: &'static dyn Runtime) -> Result<Vec<Self>, String> {
        open::open(runtime)
    }

    fn why_none() -> Option<String> {
        Some(open::WHY_NONE.lock().clone())
    }
}

impl Drop for Rc {
    fn drop(&mut self) {
        self.state.get_mut().close();
    }
}
