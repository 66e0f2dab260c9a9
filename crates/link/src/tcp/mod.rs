//! The TCP link. It reaches any rank: over loopback on this host, and by the best path to others.
//!
//! | File | Job | Runs on |
//! |---|---|---|
//! | `sender`, `lane`, `outbox`, `news` | peers, their connections, and what goes out | any thread, under one mutex (`shared`) |
//! | `poll`, `inbox`, `reader` | what comes in, and every call of the sink | the thread that polls |
//! | `keeper`, `connector` | dialling, accepting, late flushes, silent hosts | the link's own thread |
//!
//! The protocols are in [`ferrule_proto::tcp`].

mod config;
mod connector;
mod inbox;
mod keeper;
mod lane;
mod news;
mod outbox;
mod poll;
pub(crate) mod reader;
mod sender;
mod shared;
pub(crate) mod site;
#[cfg(test)]
mod stream_tests;
pub(crate) mod sys;
#[cfg(test)]
mod tests;

use std::io;
use std::net::Shutdown;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub use config::Config;

use self::connector::{Connector, Dial};
use self::inbox::Inbox;
use self::lane::Lane;
use self::poll::Pace;
use self::sender::Goal;
use self::shared::Shared;
use self::site::{Complaint, Site};
use self::sys::{Health, Wire};
use crate::net::Listeners;
use crate::{Link, Open};
use ferrule_base::params::Owner;
use ferrule_base::stats::Stats;
use ferrule_base::sync::Lock;
use ferrule_base::{Label, Outgoing, PeerId, Runtime, Shape, Sink};
use ferrule_proto::tcp::frame::{Frame, MAX_MESSAGE};
use ferrule_proto::tcp::handshake::Identity;
use ferrule_proto::tcp::paths::Here;
use ferrule_proto::tcp::record::Record;

static STATS: Stats = Stats::new("tcp");

const RECORD_KEY: &str = "tcp";
/// Closing waits for a peer's kernel to take the last bytes, until it has been silent for so long.
const LINGER: Duration = Duration::from_secs(if cfg!(test) { 1 } else { 10 });

pub struct Tcp {
    pace: Pace,
    shared: Arc<Shared>,
    inbox: Lock<Inbox>,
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
        let choose = |socket| sys::choose_congestion_control(socket, config.congestion);
        listeners.sockets().iter().try_for_each(choose).map_err(|error| {
            format!(
                "the kernel refuses btl_mx_congestion: {}; choose one that \
                 net.ipv4.tcp_allowed_congestion_control lists",
                sys::explain(&error)
            )
        })?;
        let start = || -> io::Result<Self> {
            let me = Identity {
                name: runtime.me(),
                filter: config.filter,
                secret: ferrule_base::random(),
            };
            let shared = Arc::new(Shared::new(config, listeners)?);
            let connector = Connector::new(shared.clone(), me, here.clone())?;
            let for_thread = shared.clone();
            let thread = Some(sys::spawn(|| keeper::run(for_thread, connector))?);
            let addresses = here.addresses.clone();
            let record = Record { secret: me.secret, stack: here.stack, port, addresses };
            runtime.publish(RECORD_KEY, &record.encode());
            Ok(Self {
                pace: Pace::default(),
                shared,
                inbox: Lock::default(),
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
    fn dial(&self, peer: PeerId, goal: Goal) {
        let name = self.runtime.name(peer);
        match self.record(peer) {
            Ok(record) => {
                let plan = self.here.plan(&record, self.runtime.is_local(peer));
                let (filter, secret) = (self.shared.config.filter, record.secret);
                let dial = Dial { peer: Identity { name, filter, secret }, plan, goal };
                self.shared.tell_thread(|state| state.dials.push(dial));
            }
            Err(cause) => self.shared.update(|sender| sender.give_up(name, cause)),
        }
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
        self.shared.update(|sender| sender.copy(peer, Shape::Message, label, head, body))
    }

    fn try_send_bulk(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        self.shared.update(|sender| sender.copy(peer, Shape::Bulk, label, head, body))
    }

    #[expect(clippy::result_large_err)]
    fn send(&self, peer: PeerId, frame: Outgoing) {
        assert!(frame.shape == Shape::Bulk || frame.size() <= MAX_MESSAGE);
        let sent = self.shared.update(|sender| match sender.knows(peer) {
            true => Ok(sender.send(peer, frame)),
            false => Err(frame),
        });
        let goal = sent.unwrap_or_else(|frame| {
            let name = self.runtime.name(peer);
            self.shared.update(|sender| {
                sender.introduce(peer, name);
                sender.send(peer, frame)
            })
        });
        if let Some(goal) = goal {
            self.dial(peer, goal);
        }
    }

    #[inline(always)]
    fn poll<S: Sink>(&self, sink: &S) -> usize {
        self.poll_if_due(sink)
    }

    fn is_drained(&self) -> bool {
        self.shared.lock().sender.is_drained()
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
        self.shared.tell_thread(|state| state.is_stopping = true);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
        let mut lanes = self.shared.lock().sender.take_lanes();
        for lane in lanes.iter_mut().filter(|lane| !lane.is_retired) {
            lane.outbox.copy(Frame::Close, &[]);
        }
        let start = Instant::now();
        loop {
            lanes.retain_mut(lingers);
            if lanes.is_empty() {
                break;
            }
            thread::sleep((start.elapsed() / 8).clamp(Duration::from_micros(200), LINGER / 100));
        }
    }
}

/// Takes a lane a step towards closing, and says whether closing now could lose bytes.
///
/// Bytes that arrive for a closed socket make the kernel reset the connection and discard what
/// it has not delivered, so the socket stays open until the peer's kernel has everything.
fn lingers(lane: &mut Lane) -> bool {
    // Unread bytes may be what keeps the peer, closing too, from reading.
    let mut unread = [0; 16 << 10];
    let reads = std::iter::repeat_with(|| lane.socket.pull(&mut [], &mut unread));
    reads.take(256).take_while(|read| matches!(read, Ok(1..))).for_each(drop);
    if lane.outbox.lent_bodies() > 0 {
        // Their owners have stopped waiting, so the memory may be gone.
        return false;
    }
    lane.flush(|_, _| ());
    if lane.outbox.is_empty() {
        // Unlike closing, this takes effect even if a forked child holds the socket.
        let _ = lane.socket.shutdown(Shutdown::Write);
    }
    let health = Health::of(&lane.socket);
    lane.broken.is_none()
        && !health.is_silent_for(LINGER)
        && (lane.has_work() || !health.is_settled())
}
