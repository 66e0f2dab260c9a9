//! The TCP link. It reaches any rank: over loopback on this host, and by the best path to others.
//!
//! | File | Job | Runs on |
//! |---|---|---|
//! | `sender`, `stream`, `queue`, `body`, `notice` | peers, their streams, and what goes out | any thread, under one mutex (`shared`) |
//! | `poll`, `receiver`, `reader` | what comes in, and every call of the sink | the thread that polls |
//! | `helper`, `connector`, `dial`, `attempt` | dialling, accepting, late flushes, silent hosts | the helper thread |
//! | `connection`, `congestion`, `sys`, `site` | sockets, and the interfaces and ports for them | any thread |
//!
//! The protocols are in [`ferrule_proto::tcp`].

mod attempt;
mod body;
mod config;
mod congestion;
mod connection;
mod connector;
mod dial;
mod helper;
mod notice;
mod poll;
mod queue;
pub(crate) mod reader;
mod receiver;
#[cfg(test)]
mod resume_tests;
mod sender;
mod shared;
pub(crate) mod site;
mod stream;
#[cfg(test)]
mod stream_tests;
mod sys;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub use config::Config;
use ferrule_base::params::Owner;
use ferrule_base::stats::Stats;
use ferrule_base::sync::Lock;
use ferrule_base::{Fault, Label, Outgoing, PeerId, ReceiveBuffer, Runtime, Shape, Sink, Token};
use ferrule_proto::tcp::frame::MAX_MESSAGE;
use ferrule_proto::tcp::handshake::Identity;
use ferrule_proto::tcp::paths::Here;
use ferrule_proto::tcp::record::Record;
use ferrule_proto::tcp::tls::Acceptor;

use self::congestion::Congestion;
use self::connector::Connector;
use self::dial::Contact;
use self::poll::Pace;
use self::receiver::Receiver;
use self::shared::Shared;
use self::site::{Complaint, Site};
use self::stream::Caller;
use crate::bell::Bell;
use crate::net::Listeners;
use crate::{Link, Open};

static STATS: Stats = Stats::new("tcp");

const RECORD_KEY: &str = "tcp";
/// The longest sleep between looks at the streams while closing.
const CLOSING_NAP: Duration = Duration::from_millis(20);

pub struct Tcp {
    pace: Pace,
    /// The peers that have connected, and whose addresses are still to be looked up.
    strangers: Lock<Vec<PeerId>>,
    shared: Arc<Shared>,
    receiver: Lock<Receiver>,
    runtime: &'static dyn Runtime,
    here: Arc<Here>,
    thread: Option<JoinHandle<()>>,
}

impl Open for Tcp {
    fn stats() -> &'static Stats {
        &STATS
    }

    fn open(runtime: &'static dyn Runtime) -> Result<Vec<Self>, String> {
        let config = Config::load(runtime, Owner::MX)?;
        let Site { here, scope, ports, complaint } = Site::survey(runtime, &config)?;
        match complaint {
            Some(Complaint::Error(message)) => return Err(message),
            Some(Complaint::Warning(message)) => runtime.warn(&format!("ferrule: {message}")),
            None => {}
        }
        let listen = || Listeners::open(&scope, ports.range.clone());
        let listeners = sys::with_descriptor(listen).map_err(|error| {
            let (first, last, why) = (ports.range.start(), ports.range.end(), sys::explain(&error));
            if *first == 0 || sys::is_out_of_descriptors(&error) {
                return format!("cannot listen on a TCP port: {why}");
            }
            let [min, range] = ports.names;
            format!(
                "cannot listen on any TCP port from {first} to {last}: {why}; each rank of a host \
                 needs its own, so raise {range} or move {min}"
            )
        })?;
        let (here, port) = (Arc::new(here), listeners.port);
        let congestion = listeners
            .sockets()
            .first()
            .map_or(Congestion::System, |fresh| Congestion::new(config.congestion, fresh));
        listeners.sockets().iter().try_for_each(|socket| congestion.begin(socket)).map_err(
            |error| {
                format!(
                    "the kernel refuses btl_mx_congestion: {}; choose one that \
                 net.ipv4.tcp_allowed_congestion_control lists",
                    sys::explain(&error)
                )
            },
        )?;
        let start = || -> io::Result<Self> {
            let me = Identity {
                name: runtime.me(),
                filter: config.filter,
                secret: ferrule_base::random(),
            };
            let seed = config.encrypt.then(ferrule_base::random);
            let tls = seed.as_ref().map(Acceptor::new);
            let shared = Arc::new(Shared::new(config, congestion, listeners)?);
            let connector = Connector::new(shared.clone(), me, tls, here.clone())?;
            let for_thread = shared.clone();
            let thread = Some(sys::spawn(|| helper::run(for_thread, connector))?);
            let addresses = here.addresses.clone();
            let record = Record { secret: me.secret, seed, stack: here.stack, port, addresses };
            runtime.publish(RECORD_KEY, &record.encode());
            Ok(Self {
                pace: Pace::default(),
                strangers: Lock::default(),
                shared,
                receiver: Lock::default(),
                runtime,
                here,
                thread,
            })
        };
        let link = start().map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => {
                "cannot start the TCP link's thread; raise `ulimit -u` or `ulimit -v`".into()
            }
            _ => format!("cannot start the TCP link: {}", sys::explain(&error)),
        })?;
        Ok(vec![link])
    }

    /// Ranks of one host may be in different network namespaces.
    fn start(&self, local: &[PeerId]) -> Result<(), String> {
        for &peer in local.iter().take_while(|_| !self.shared.listeners.is_wide()) {
            let _ = self.record(peer);
        }
        Ok(())
    }
}

/// Whether the user allows only encrypted traffic between hosts. The error is a message.
pub fn demands_encryption(runtime: &dyn Runtime) -> Result<bool, String> {
    Ok(Config::load(runtime, Owner::MX)?.encrypt)
}

impl Tcp {
    /// What `peer` published. If loopback does not lead there, it may call on another address.
    fn record(&self, peer: PeerId) -> Result<Record, String> {
        let bytes = self.runtime.lookup(peer, RECORD_KEY);
        let bytes = bytes.ok_or("it has no TCP address; give all ranks the same transports")?;
        let record =
            Record::decode(&bytes).ok_or("the TCP address that it published is malformed")?;
        let is_near =
            record.stack == self.here.stack && (record.stack != 0 || self.runtime.is_local(peer));
        if !is_near && !self.shared.listeners.is_wide() {
            let widened =
                self.shared.listeners.widen().and_then(|new| self.shared.add_listeners(new));
            widened
                .map_err(|error| format!("this rank cannot listen: {}", sys::explain(&error)))?;
        }
        Ok(record)
    }

    #[cold]
    fn introduce(&self, peer: PeerId) {
        let name = self.runtime.name(peer);
        let Config { filter, encrypt, .. } = self.shared.config;
        let contact = self.record(peer).and_then(|record| {
            if record.seed.is_some() != encrypt {
                let who = if encrypt { "this rank" } else { "it" };
                return Err(format!(
                    "only {who} demands encryption; give all ranks the same btl_mx_encrypt"
                ));
            }
            Ok(Contact {
                identity: Identity { name, filter, secret: record.secret },
                seed: record.seed,
                plan: self.here.plan(&record, self.runtime.is_local(peer)),
            })
        });
        self.shared.update(|sender| sender.introduce(peer, name, contact));
    }

    fn send_frame(&self, peer: PeerId, frame: Outgoing, caller: Caller) {
        assert!(frame.shape == Shape::Bulk || frame.size() <= MAX_MESSAGE);
        let caller = self.pace.caller(caller);
        let declined = self.shared.update(|sender| {
            if !sender.knows(peer) {
                return Some(frame);
            }
            sender.send(peer, frame, caller);
            None
        });
        if let Some(frame) = declined {
            self.introduce(peer);
            self.shared.update(|sender| sender.send(peer, frame, caller));
        }
    }

    #[inline(always)]
    fn try_frame(&self, peer: PeerId, kind: (Shape, Label), parts: [&[u8]; 2]) -> bool {
        let caller = self.pace.caller(Caller::Tries);
        self.shared.update(|sender| sender.copy(peer, kind, parts, caller))
    }
}

impl Link for Tcp {
    fn max_message(&self) -> usize {
        MAX_MESSAGE
    }

    /// Only dialling can tell whether there is a path, and its message says more.
    fn reach(&self, peer: PeerId) -> Result<String, String> {
        self.record(peer).map(|record| format!("TCP port {}", record.port))
    }

    #[inline]
    fn try_send(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        self.try_frame(peer, (Shape::Message, label), [head, body])
    }

    fn try_send_bulk(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        self.try_frame(peer, (Shape::Bulk, label), [head, body])
    }

    fn send(&self, peer: PeerId, frame: Outgoing) {
        let caller = if frame.body.is_awaited() { Caller::Waits } else { Caller::Leaves };
        self.send_frame(peer, frame, caller);
    }

    fn send_ack(&self, peer: PeerId, frame: Outgoing) {
        self.send_frame(peer, frame, Caller::Leaves);
    }

    #[inline]
    fn flush(&self, peer: PeerId) {
        if self.shared.needs_attention() && self.pace.caller(Caller::Leaves) == Caller::Leaves {
            self.shared.update(|sender| sender.end_batch(peer));
        }
    }

    #[inline(always)]
    fn poll<S: Sink>(&self, sink: &S) -> usize {
        self.poll_if_due(sink)
    }

    fn is_unused(&self) -> bool {
        self.pace.has_no_streams() && !self.shared.needs_attention()
    }

    fn set_bell(&self, bell: Option<&Bell>) {
        *self.shared.bell.lock() = bell.cloned();
    }

    fn doze(&self) {
        self.doze_if_idle();
    }

    fn will_ring(&self) -> bool {
        self.shared.is_dozing.load(Ordering::SeqCst)
    }

    fn has_closed(&self, peer: PeerId) -> bool {
        self.shared.update(|sender| sender.has_closed(peer))
    }

    fn is_drained(&self) -> bool {
        self.shared.update(|sender| sender.is_drained())
    }

    fn dump(&self, peer: Option<PeerId>) -> String {
        let lines = self.shared.lock().sender.describe(peer);
        lines
            .iter()
            .map(|(peer, line)| format!("tcp: {}: {line}\n", self.runtime.describe(*peer)))
            .collect()
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        self.receiver.lock().discard();
        self.shared.update(|sender| sender.close());
        let start = Instant::now();
        // Unread bytes may be what keeps a peer, closing too, from reading; or its farewell.
        loop {
            let is_closed = self.shared.update(|sender| sender.is_closed(start.elapsed()));
            let events = self.pass(&Discard);
            if is_closed {
                break;
            } else if events == 0 {
                thread::sleep((start.elapsed() / 8).clamp(Duration::from_micros(100), CLOSING_NAP));
            }
        }
        self.shared.stop_thread();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// Takes what arrives after the last front end has gone.
struct Discard;

impl Sink for Discard {
    fn message(&self, _: PeerId, _: Label, _: &mut [u8]) {}

    fn place(&self, _: PeerId, _: Label, _: &[u8], _: usize) -> ReceiveBuffer {
        ReceiveBuffer::DISCARD
    }

    fn done(&self, _: Token, _: Result<(), Fault>) {}

    fn lost(&self, _: PeerId, _: &str) {}
}
