//! The link over unreliable datagram verbs: one queue pair for each port, whatever the job's size.
//!
//! [`crate::proto::reliable`] makes it exact. Nothing runs between calls, so a lost packet waits
//! for its sender's next poll. Frames to this process go through the adapter like any others.

mod config;
mod probe;
mod queues;
pub(crate) mod record;
mod wire;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

pub use self::config::Config;
use self::probe::Prober;
use self::queues::Queues;
use self::record::{Directory, Entry};
use self::wire::Adapter;
use super::{Host, Label, Link, Open, Outgoing, PeerId, Shape, Sink};
use crate::params::Owner;
use crate::proto::reliable::{Engine, HEADER, MAX_MESSAGE, Micros, Parts, Settings};
use crate::stats::Stats;
use crate::sync::Lock;
use crate::verbs::{self, Event, Fabric, Port, Selection};

static STATS: Stats = Stats::new("ud");

/// The most packets and events that one poll deals with.
const POLL_BUDGET: usize = 64;
/// How often probes and the device's events are looked at while there is traffic.
const CHORES: Micros = 100_000;
/// How long closing waits for the adapter to send the farewells.
const CLOSING: Duration = Duration::from_secs(1);

/// The datagram link of one port.
pub struct Ud {
    port: Arc<Port>,
    directory: Directory,
    /// `peer_timeout`, if set.
    timeout: Option<Micros>,
    state: Lock<State>,
}

struct State {
    engine: Engine,
    adapter: Adapter,
    prober: Prober,
    chores_at: Micros,
    pace: Pace,
}

/// Decides which polls read the clock and tick.
#[derive(Default)]
struct Pace {
    last_tick: Micros,
    /// The idle polls that may still pass without a tick.
    skips: u8,
    deferred: bool,
}

impl Pace {
    /// While ticks are this close, the program is spinning in MPI and will poll again at once.
    const SPINNING: Micros = 50;
    const SKIPS: u8 = 7;

    /// A lone message goes to the program at once, and one tick then covers its reply too.
    #[inline(always)]
    fn skip(&mut self, lone_message: bool, has_news: bool) -> bool {
        if has_news {
            self.deferred = lone_message && !self.deferred;
            return self.deferred;
        }
        self.skips.checked_sub(1).map(|left| self.skips = left).is_some()
    }

    #[inline(always)]
    fn on_tick(&mut self, now: Micros) {
        self.skips = if now < self.last_tick + Self::SPINNING { Self::SKIPS } else { 0 };
        self.last_tick = now;
    }
}

impl Ud {
    #[inline(always)]
    fn send_now(&self, peer: PeerId, frame: Parts) -> bool {
        let State { engine, adapter, .. } = &mut *self.state.lock();
        let sent = engine.try_send(adapter, peer, frame);
        adapter.queues.flush();
        sent
    }

    #[inline(always)]
    fn tick(&self, state: &mut State) {
        let time = clock_gettime(ClockId::Monotonic);
        let now = time.tv_sec as Micros * 1_000_000 + time.tv_nsec as Micros / 1000;
        state.pace.on_tick(now);
        state.engine.tick(&mut state.adapter, now);
        state.adapter.queues.flush();
        if now >= state.chores_at {
            state.chores_at = now + CHORES;
            self.watch_port(state);
            self.watch_peers(state, now);
        }
    }

    #[cold]
    fn watch_port(&self, State { engine, adapter, .. }: &mut State) {
        adapter.queues.reap();
        while let Some(event) = self.port.next_event() {
            match event {
                Event::QpFailed(_, cause) | Event::Fatal(cause) => adapter.queues.fail(cause.into()),
                Event::PortDown => self.directory.host.warn(&format!(
                    "ofud: port {} is down, and its messages wait for it; check its cable and switch",
                    self.port.name
                )),
                Event::PortUp | Event::SrqLow => {}
            }
        }
        if let Some(cause) = adapter.failure() {
            engine.lose_all(&cause);
        }
    }

    #[cold]
    fn watch_peers(&self, State { engine, prober, .. }: &mut State, now: Micros) {
        while let Some((peer, silence)) = engine.next_silent() {
            if !engine.is_silent(peer) {
                continue;
            }
            prober.suspect(peer, || self.directory.partner(peer).ok().map(|entry| entry.door));
            if let Some(timeout) = self.timeout.filter(|&timeout| silence >= timeout) {
                let cause = format!(
                    "it has not answered {} for {} s; check that rank and the fabric, or if it was \
                     only computing raise btl_ofud_peer_timeout",
                    self.port.name,
                    timeout / 1_000_000
                );
                engine.lose(peer, cause);
            }
        }
        for (peer, cause) in prober.advance(now, |peer| engine.is_silent(peer)) {
            engine.lose(peer, cause.into());
        }
    }
}

impl Link for Ud {
    fn max_message(&self) -> usize {
        MAX_MESSAGE
    }

    fn reach(&self, peer: PeerId) -> Result<String, String> {
        let entry = self.directory.partner(peer)?;
        Ok(format!("datagrams from {} to {}", self.port.name, entry.port))
    }

    #[inline]
    fn try_send(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        self.send_now(peer, Parts { label, shape: Shape::Message, head, body })
    }

    fn try_send_bulk(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        self.send_now(peer, Parts { label, shape: Shape::Bulk, head, body })
    }

    fn send(&self, peer: PeerId, frame: Outgoing) {
        let State { engine, adapter, .. } = &mut *self.state.lock();
        engine.send(adapter, peer, frame);
        adapter.queues.flush();
    }

    #[inline]
    fn poll<S: Sink>(&self, sink: &S) -> usize {
        let mut state = self.state.lock();
        state.adapter.queues.fetch();
        let (mut events, mut delivered) = (0, false);
        // A nested poll goes on from the same batch and the same events, which keeps their order.
        while events < POLL_BUDGET {
            let State { engine, adapter, .. } = &mut *state;
            if engine.has_events() {
                let Some(event) = engine.next_event() else { continue };
                drop(state);
                let placed = event.report(sink);
                state = self.state.lock();
                if let Some((from, landing)) = placed {
                    state.engine.land(from, landing);
                }
            } else if let Some((buffer, packet)) = adapter.queues.next_packet() {
                if let Some((from, label)) = engine.receive(adapter, packet.bytes()) {
                    drop(state);
                    let message = packet.skip(HEADER);
                    // SAFETY: the buffer is in no queue, and nothing else knows of it, until it is
                    // given back below.
                    let bytes =
                        unsafe { std::slice::from_raw_parts_mut(message.start(), message.len()) };
                    sink.message(from, label, bytes);
                    state = self.state.lock();
                    delivered = true;
                }
                state.adapter.queues.give_back(buffer);
            } else {
                break;
            }
            events += 1;
        }
        let State { engine, adapter, pace, .. } = &mut *state;
        let has_work = engine.deadline().is_some() || adapter.queues.failure.is_some();
        if has_work && !pace.skip(delivered && events == 1, engine.has_news()) {
            self.tick(&mut state);
        }
        events
    }

    fn is_drained(&self) -> bool {
        self.state.lock().engine.is_drained()
    }

    fn dump(&self, only: Option<PeerId>) -> String {
        let state = self.state.lock();
        let flows = state.engine.describe().filter(|flow| only.is_none_or(|peer| peer == flow.0));
        let line = |(peer, flow)| {
            format!("{} to {}: {flow}\n", self.port.name, self.directory.host.describe(peer))
        };
        flows.map(line).collect()
    }
}

impl Open for Ud {
    fn stats() -> &'static Stats {
        &STATS
    }

    fn open(host: &'static dyn Host) -> Result<Vec<Self>, String> {
        let config = Config::load(host, Owner::OFUD)?;
        let selection = Selection {
            owner: Owner::OFUD,
            include: &config.if_include,
            exclude: &config.if_exclude,
            max_ports: config.max_btls,
        };
        let opened = verbs::open_ports(host, &selection, |port| open_port(host, &config, port))?;
        let entries: Vec<_> = opened.iter().map(|(entry, ..)| *entry).collect();
        let path = verbs::Path {
            pkey_index: config.ib_pkey_index,
            service_level: config.ib_service_level,
            source_path_bits: config.ib_src_path_bits,
            static_rate: 0,
        };
        let timeout = (config.peer_timeout > 0).then_some(config.peer_timeout * 1_000_000);
        let mut links = Vec::new();
        for ((entry, port, queues, prober), directory) in
            opened.into_iter().zip(Directory::publish(host, &entries))
        {
            let settings = Settings {
                me: host.me(),
                secret: entry.secret.get(),
                receive_queue: queues.receives(),
                min_timeout: config.retry_min_us,
            };
            let engine = Engine::new(settings, &STATS);
            let adapter = Adapter::new(queues, port.clone(), directory.clone(), path);
            let state =
                Lock::new(State { engine, adapter, prober, chores_at: 0, pace: Pace::default() });
            links.push(Self { port, directory, timeout, state });
        }
        Ok(links)
    }
}

fn open_port(
    host: &dyn Host,
    config: &Config,
    port: Arc<Port>,
) -> Result<(Entry, Arc<Port>, Queues, Prober), String> {
    if port.record.is(Fabric::Iwarp) {
        return Err("iWARP has no datagrams; use mvapi".into());
    }
    let queues = Queues::new(&port, config, config.receives(host.job_size()))?;
    let (name, sends, receives) = (&port.name, queues.sends(), queues.receives());
    host.trace(&format!("ofud: {name} has {sends} send and {receives} receive buffers"));
    let prober = match config.probe.then(|| Prober::open(port.record.ip())) {
        Some(Ok(prober)) => prober,
        Some(Err(error)) => {
            host.warn(&format!(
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
        secret: super::random::<8>().into(),
        door: prober.door,
    };
    Ok((entry, port, queues, prober))
}

impl Drop for Ud {
    fn drop(&mut self) {
        let State { engine, adapter, .. } = self.state.get_mut();
        if adapter.queues.failure.is_none() {
            adapter.wait_until = Some(Instant::now() + CLOSING);
            adapter.queues.start_closing();
            engine.say_farewell(adapter);
            adapter.wait(Queues::is_quiet);
        }
    }
}
