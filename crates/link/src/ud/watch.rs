//! The slow work of a port: its device's events, and whether its peers still exist.

#![forbid(unsafe_code)]

use std::sync::Arc;

use ferrule_base::{PeerId, ProcName};
use ferrule_proto::reliable::{Engine, Micros};

use super::probe::Prober;
use super::record::Directory;
use super::wire::Adapter;
use crate::verbs::{Event, Port};

/// How often all this is looked at.
const PERIOD: Micros = 100_000;
/// The time between routine probes, and what each rank of the job adds to it, so that a rank that
/// all others know gets about a thousand a second at most.
const ROUTINE: Micros = 2_000_000;
const ROUTINE_PER_RANK: Micros = 1000;

pub struct Watch {
    port: Arc<Port>,
    directory: Directory,
    pub prober: Prober,
    /// `peer_timeout`, if set.
    timeout: Option<Micros>,
    /// When to [`look`](Self::look) next.
    pub due: Micros,
    /// When the next routine probe is due, and who had the last one.
    routine_at: Option<Micros>,
    last_called: Option<PeerId>,
    /// A narrow switch blocks many paths, and one warning does for all.
    has_warned: bool,
    has_failed: bool,
}

impl Watch {
    pub fn new(
        port: Arc<Port>,
        directory: Directory,
        prober: Prober,
        timeout: Option<Micros>,
    ) -> Self {
        let (routine_at, last_called) = (None, None);
        Self {
            port,
            directory,
            prober,
            timeout,
            due: 0,
            routine_at,
            last_called,
            has_warned: false,
            has_failed: false,
        }
    }

    #[cold]
    pub fn look(&mut self, engine: &mut Engine, adapter: &mut Adapter, now: Micros) {
        self.due = now + PERIOD;
        self.at_port(engine, adapter);
        // A probe takes the peer's record, for which the helper thread would wait until the rank is back.
        if self.directory.runtime.is_standing_in() {
            // Those that stay silent come up again.
            while engine.next_silent().is_some() {}
            return;
        }
        self.at_silent_peers(engine);
        self.at_blocked_paths(engine);
        // Otherwise a closed listener may only mean that a rank has finished, and its farewell was lost.
        let all_must_live = self.directory.runtime.holds_back_job();
        if all_must_live {
            self.at_quiet_peers(engine, now);
        }
        let is_silent = |peer, routine| {
            engine.is_silent(peer) || routine && all_must_live && engine.is_quiet(peer)
        };
        for (peer, cause) in self.prober.advance(now, is_silent, |peer| engine.is_unreached(peer)) {
            engine.lose(peer, cause.into());
        }
    }

    fn at_port(&mut self, engine: &mut Engine, adapter: &mut Adapter) {
        adapter.queues.reap();
        while let Some(event) = self.port.next_event() {
            match event {
                Event::QpFailed(_, cause) | Event::Fatal(cause) => adapter.queues.fail(cause),
                Event::PortDown => self.directory.runtime.warn(&format!(
                    "ofud: port {} is down, and its messages wait for it; check its cable and switch",
                    self.port.name
                )),
                Event::AddressGone => self.directory.runtime.warn(&format!(
                    "ofud: port {} lost its address, and its messages wait for it; check the \
                     interface's configuration",
                    self.port.name
                )),
                Event::AddressBack => adapter.distrust_handles(),
                _ => {}
            }
        }
        if let count @ 1.. = adapter.renew_handles() {
            self.directory
                .runtime
                .trace(&format!("ofud: {} renewed {count} paths", self.port.name));
        }
        if let Some(cause) = adapter.failure() {
            // With no peer to lose, nothing else would tell of it.
            let is_alone =
                engine.describe().next().is_none() && engine.idle_peers().next().is_none();
            if !std::mem::replace(&mut self.has_failed, true) && is_alone {
                self.directory.runtime.warn(&format!("ofud: {cause}"));
            }
            engine.lose_all(&cause);
        }
    }

    fn at_silent_peers(&mut self, engine: &mut Engine) {
        while let Some((peer, silence)) = engine.next_silent() {
            if !engine.is_silent(peer) {
                continue;
            }
            self.suspect(peer, false);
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
    }

    fn at_blocked_paths(&mut self, engine: &mut Engine) {
        while let Some((peer, len)) = engine.next_blocked() {
            let cause = format!(
                "short packets from {} reach it, but one of {len} bytes does not; raise the MTU \
                 of the switches between, or lower btl_ofud_ib_mtu",
                self.port.name
            );
            if self.timeout.is_some() {
                engine.lose(peer, cause);
            } else if !std::mem::replace(&mut self.has_warned, true) {
                let runtime = self.directory.runtime;
                runtime
                    .warn(&format!("ofud: messages to {} wait: {cause}", runtime.describe(peer)));
            }
        }
    }

    /// A peer that owes no answer may still be the one that the program is waiting for. Each rank
    /// watches the next of its job, so that even one that never sent a packet is missed, and takes
    /// the idle peers in turn, in case their own watchers are computing.
    fn at_quiet_peers(&mut self, engine: &Engine, now: Micros) {
        let runtime = self.directory.runtime;
        let (me, ranks) = (runtime.me(), runtime.job_size());
        let pause = ROUTINE + ROUTINE_PER_RANK * ranks as Micros;
        let phase = || Micros::from_le_bytes(ferrule_base::random()) % pause;
        if now < *self.routine_at.get_or_insert_with(|| now + phase()) {
            return;
        }
        self.routine_at = Some(now + pause);
        let later = engine.idle_peers().skip_while(|&peer| Some(peer) <= self.last_called);
        self.last_called =
            later.chain(engine.idle_peers()).find(|&peer| runtime.name(peer).job == me.job);
        let next = runtime.peer(ProcName { rank: (me.rank + 1) % ranks as u32, ..me });
        for peer in self.last_called.into_iter().chain([next]) {
            if engine.is_quiet(peer) {
                self.suspect(peer, true);
            }
        }
    }

    fn suspect(&mut self, peer: PeerId, routine: bool) {
        let probe_address = || self.directory.partner(peer).ok().map(|entry| entry.probe_address);
        self.prober.suspect(peer, routine, probe_address);
    }
}
