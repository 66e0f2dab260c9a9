//! The link over unreliable datagram verbs: one queue pair for each port, whatever the job's size.
//!
//! [`ferrule_proto::reliable`] makes it exact. Nothing runs between calls, so a lost packet waits
//! for its sender's next poll. Frames to this process go through the adapter like any others.

mod config;
mod pace;
mod probe;
mod queues;
pub(crate) mod record;
mod watch;
mod wire;

use std::slice;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};

pub use self::config::Config;
use self::pace::Pace;
use self::probe::Prober;
use self::queues::{Packet, Queues};
use self::record::{Directory, Entry};
use self::watch::Watch;
use self::wire::Adapter;
use crate::rdma::Contact;
use crate::tcp::{self, site::Site};
use crate::verbs::{self, Abilities, Budget, Findings, Port, Protocol, Rail, Selection, Service};
use crate::{Link, Open};
use ferrule_base::params::Owner;
use ferrule_base::stats::Stats;
use ferrule_base::sync::{Guard, Lock};
use ferrule_base::{Label, Outgoing, PeerId, Runtime, Shape, Sink};
use ferrule_proto::reliable::{Engine, HEADER, MAX_MESSAGE, Micros, Parts, Settings, Whole};

static STATS: Stats = Stats::new("ud");
static WHY_NONE: Mutex<String> = Mutex::new(String::new());

/// Enough for a short message with all its headers.
const INLINE: u32 = 192;
/// The most packets and events that one poll deals with.
const POLL_BUDGET: usize = 64;
/// How long closing waits for the adapter to send the farewells.
const CLOSING: Duration = Duration::from_secs(1);

/// The datagram link of one port.
pub struct Ud {
    port: Arc<Port>,
    preference: usize,
    is_near: bool,
    directory: Directory,
    state: Lock<State>,
}

/// The engine comes first, as it holds buffers of the adapter.
struct State {
    engine: Engine,
    adapter: Adapter,
    watch: Watch,
    pace: Pace,
}

impl State {
    #[inline(never)]
    fn try_send(&mut self, peer: PeerId, frame: Parts) -> bool {
        let sent = self.engine.try_send(&mut self.adapter, peer, frame);
        self.adapter.queues.flush();
        sent
    }

    #[inline(never)]
    fn tick(&mut self) {
        let Self { engine, adapter, watch, pace } = self;
        let time = clock_gettime(ClockId::Monotonic);
        let now = time.tv_sec as Micros * 1_000_000 + time.tv_nsec as Micros / 1000;
        engine.tick(adapter, now);
        adapter.queues.flush();
        if now >= watch.due {
            watch.look(engine, adapter, now);
        }
        pace.on_tick(now, engine);
    }

    /// Ends a poll that had this many events.
    #[inline(always)]
    fn conclude(&mut self, events: usize) -> usize {
        if self.pace.is_due_after(events, &self.engine) {
            self.tick();
        }
        events
    }
}

type Held<'a> = Guard<'a, State>;

impl Ud {
    /// Its place among this rank's ports, where 0 is the nearest fast one.
    pub(crate) fn preference(&self) -> usize {
        self.preference
    }

    /// Whether it is among this rank's nearest ports.
    pub fn is_near(&self) -> bool {
        self.is_near
    }

    /// Whether there is a path to `peer`. That it leads there, only the peer's next call can show.
    pub(crate) fn contact(&self, peer: PeerId) -> Contact {
        let port = self.directory.partner(peer).map(|entry| entry.port);
        let handle = port.and_then(|port| self.state.lock().adapter.handle(&port));
        handle.map_or_else(Contact::Failed, |_| Contact::Made)
    }

    /// Hands over the message in a packet, with the lock released meanwhile, and frees its buffer.
    #[inline(always)]
    fn deliver<'a>(
        &'a self,
        state: Held<'a>,
        Whole { from, label, .. }: Whole,
        packet: Packet,
        sink: &impl Sink,
    ) -> Held<'a> {
        drop(state);
        let message = packet.data.skip(HEADER);
        // SAFETY: the buffer is in no queue, and nothing else knows of it, until it is given back.
        let bytes = unsafe { slice::from_raw_parts_mut(message.start(), message.len()) };
        sink.message(from, label, bytes);
        let mut state = self.state.lock();
        state.adapter.queues.give_back(packet.buffer);
        state
    }

    /// A nested poll goes on from the same batch and the same events, which keeps their order.
    #[inline(never)]
    fn poll_batch<'a>(&'a self, mut state: Held<'a>, sink: &impl Sink) -> usize {
        let queues = &mut state.adapter.queues;
        if !queues.has_packet() && queues.fetch().is_some() {
            queues.put_back();
        }
        let mut events = 0;
        while events < POLL_BUDGET {
            let State { engine, adapter, .. } = &mut *state;
            if engine.has_events() {
                self.report(state, sink);
                state = self.state.lock();
            } else if let Some(packet) = adapter.queues.next_packet() {
                // SAFETY: the buffer is in no queue until it is given back.
                match engine.receive(adapter, unsafe { packet.data.bytes() }) {
                    Some(whole) => state = self.deliver(state, whole, packet, sink),
                    None => adapter.queues.give_back(packet.buffer),
                }
            } else {
                break;
            }
            events += 1;
        }
        state.conclude(events)
    }

    /// Hands the engine's next event, if it has one, to `sink`.
    #[inline(never)]
    fn report(&self, mut state: Held<'_>, sink: &impl Sink) {
        let Some(event) = state.engine.next_event() else { return };
        drop(state);
        if let Some((from, buffer)) = event.report(sink) {
            self.state.lock().engine.receive_into(from, buffer);
        }
    }
}

impl Link for Ud {
    fn max_message(&self) -> usize {
        MAX_MESSAGE
    }

    fn reach(&self, peer: PeerId) -> Result<String, String> {
        let entry = self.directory.partner(peer)?;
        let admitted = self.state.lock().watch.prober.admit(&entry.probe_address);
        admitted.map_err(|error| format!("this rank cannot listen on TCP: {error}"))?;
        Ok(format!("datagrams from {} to {}", self.port.name, entry.port))
    }

    #[inline]
    fn try_send(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        let frame = Parts { label, shape: Shape::Message, head, body };
        let state = &mut *self.state.lock();
        state.engine.try_send_short(&mut state.adapter, peer, frame) || state.try_send(peer, frame)
    }

    #[inline(always)]
    fn try_send_in_line(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        let Some(mut state) = self.state.try_lock() else { return false };
        let State { engine, adapter, .. } = &mut *state;
        engine.try_send_short(adapter, peer, Parts { label, shape: Shape::Message, head, body })
    }

    fn try_send_bulk(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        self.state.lock().try_send(peer, Parts { label, shape: Shape::Bulk, head, body })
    }

    fn send(&self, peer: PeerId, frame: Outgoing) {
        let State { engine, adapter, .. } = &mut *self.state.lock();
        engine.send(adapter, peer, frame);
        adapter.queues.flush();
    }

    fn send_ack(&self, peer: PeerId, frame: Outgoing) {
        let State { engine, adapter, .. } = &mut *self.state.lock();
        engine.send_ahead(adapter, peer, frame);
        adapter.queues.flush();
    }

    #[inline]
    fn poll<S: Sink>(&self, sink: &S) -> usize {
        let mut state = self.state.lock();
        let State { engine, adapter, pace, .. } = &mut *state;
        if adapter.queues.has_packet() || engine.has_events() {
            return self.poll_batch(state, sink);
        }
        if let Some(packet) = adapter.queues.fetch() {
            // SAFETY: the buffer is in no queue until it is given back.
            if let Some(whole) = engine.receive_usual(adapter, unsafe { packet.data.bytes() }) {
                return self.deliver(state, whole, packet, sink).conclude(1);
            }
            adapter.queues.put_back();
        }
        if adapter.queues.has_packet() {
            return self.poll_batch(state, sink);
        }
        if pace.is_due_when_idle(engine) {
            state.tick();
            state.adapter.queues.tidy();
        }
        0
    }

    fn has_closed(&self, peer: PeerId) -> bool {
        self.state.lock().engine.is_gone(peer)
    }

    fn is_drained(&self) -> bool {
        self.state.lock().engine.is_drained()
    }

    fn dump(&self, only: Option<PeerId>) -> String {
        let state = self.state.lock();
        let flows = state.engine.describe().filter(|flow| only.is_none_or(|peer| peer == flow.0));
        let line = |(peer, flow)| {
            format!("{} to {}: {flow}\n", self.port.name, self.directory.runtime.describe(peer))
        };
        flows.map(line).collect()
    }
}

impl Open for Ud {
    fn stats() -> &'static Stats {
        &STATS
    }

    fn open(runtime: &'static dyn Runtime) -> Result<Vec<Self>, String> {
        let config = Config::load(runtime, Owner::OFUD)?;
        let selection = Selection {
            owner: Owner::OFUD,
            include: &config.if_include,
            exclude: &config.if_exclude,
            max_ports: config.max_btls,
            config: verbs::Config::load(runtime, Owner::OFUD)?,
        };
        let opened = selection.open(runtime, &mut WHY_NONE.lock(), |port, budget| {
            let able = try_port(&port, &config, &selection.config)?.accept(runtime, &port);
            open_port(runtime, &config, port, able, budget)
        })?;
        let entries: Vec<_> = opened.iter().map(|rail| rail.link.0).collect();
        let timeout = (config.peer_timeout > 0).then_some(config.peer_timeout * 1_000_000);
        let mut links = Vec::new();
        for (Rail { preference, is_near, link: (entry, port, queues, prober) }, directory) in
            opened.into_iter().zip(Directory::publish(runtime, &entries))
        {
            let settings = Settings {
                me: runtime.me(),
                secret: entry.secret.get(),
                receive_queue: queues.receives(),
                min_timeout: config.retry_min_us,
            };
            let mut engine = Engine::new(settings, &STATS);
            for buffer in queues.to_lend() {
                // SAFETY: only the adapter reads the buffer besides, and it outlives the engine.
                engine.lend(unsafe { slice::from_raw_parts_mut(buffer.start(), buffer.len()) });
            }
            let adapter = Adapter::new(queues, port.clone(), directory.clone(), &config);
            let watch = Watch::new(port.clone(), directory.clone(), prober, timeout);
            let state = Lock::new(State { engine, adapter, watch, pace: Pace::default() });
            links.push(Self { port, preference, is_near, directory, state });
        }
        Ok(links)
    }

    fn why_none() -> Option<String> {
        Some(WHY_NONE.lock().clone())
    }

    /// Ranks of one host may be in different network namespaces.
    fn start(&self, local: &[PeerId]) -> Result<(), String> {
        local.iter().for_each(|&peer| _ = self.reach(peer));
        Ok(())
    }
}

/// What works on `port`, or why it has no datagrams.
pub(crate) fn try_port(
    port: &Arc<Port>,
    config: &Config,
    shared: &verbs::Config,
) -> Result<Findings, String> {
    if port.record.is(Protocol::Iwarp) {
        return Err("iWARP has no datagrams; use mvapi".into());
    }
    let wished = Abilities {
        inline: INLINE,
        unsignalled: true,
        atomics: false,
        unlocked: shared.thread_domains,
    };
    verbs::try_out(port, Service::Datagram(config.path(port)), wished).map_err(|why| {
        format!("no datagram queue pair ({why}); check btl_ofud_ib_pkey_index, or use mvapi")
    })
}

fn open_port(
    runtime: &dyn Runtime,
    config: &Config,
    port: Arc<Port>,
    able: Abilities,
    budget: Budget,
) -> Result<(Entry, Arc<Port>, Queues, Prober), String> {
    let receives = config.receives(runtime.job_size());
    let queues = Queues::new(&port, config, able, (receives, budget.datagram_bytes))?;
    let (name, sends, receives) = (&port.name, queues.sends(), queues.receives());
    runtime.trace(&format!("ofud: {name} has {sends} send and {receives} receive buffers, {able}"));
    let site = Site::survey(runtime, &tcp::Config::load(runtime, Owner::MX)?)?;
    let prober = match config.probe.then(|| Prober::open(&site.scope, port.record.ip())) {
        Some(Ok(prober)) => prober,
        Some(Err(error)) => {
            runtime.warn(&format!(
                "ofud: cannot listen on TCP ({error}), so a rank that dies may go unnoticed; \
                 set btl_ofud_peer_timeout, and btl_ofud_probe to 0"
            ));
            Prober::closed()
        }
        None => Prober::closed(),
    };
    let entry = Entry {
        port: port.record,
        qp_number: queues.qp_number().into(),
        qkey: config.ib_qkey.into(),
        secret: ferrule_base::random::<8>().into(),
        probe_address: prober.probe_address,
    };
    Ok((entry, port, queues, prober))
}

impl Drop for Ud {
    fn drop(&mut self) {
        let State { engine, adapter, .. } = self.state.get_mut();
        if adapter.queues.failure.is_none() {
            adapter.wait_until = Some(Instant::now() + CLOSING);
            let earlier = adapter.queues.start_closing();
            engine.say_farewell(adapter);
            adapter.wait(|queues| queues.is_quiet(earlier));
        }
    }
}
