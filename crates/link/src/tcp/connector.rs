//! Dials and accepts connections, and takes them through the handshake, on the link's thread.

#![forbid(unsafe_code)]

use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrule_base::{ProcName, random};
use ferrule_proto::tcp::frame::Frame;
use ferrule_proto::tcp::handshake::{Handshake, Identity, LONGEST, Refusal, Step};
use ferrule_proto::tcp::lanes::Grade;
use ferrule_proto::tcp::paths::{Here, Path, Plan};
use ferrule_proto::tcp::race::{Race, Setback};
use rustc_hash::FxHashMap;
use rustix::event::epoll::{self, EventFlags};
use rustix::io::Errno;
use socket2::Socket;

use super::STATS;
use super::sender::Goal;
use super::shared::{Shared, Source};
use super::sys::{self, Health, Wire};
use crate::net;

/// How long a caller may take to prove itself. A rank that was too slow dials again.
const SILENCE_LIMIT: Duration = Duration::from_secs(3);
/// How long the listener rests when it can accept nobody.
const LISTENER_PAUSE: Duration = Duration::from_millis(100);

/// A request to dial a peer.
pub struct Dial {
    pub peer: Identity,
    pub plan: Plan,
    pub goal: Goal,
}

/// A track of a race.
#[derive(Clone, Copy)]
struct Track {
    race: u64,
    index: usize,
    path: Path,
}

/// A connection that is not proven yet.
struct Attempt {
    socket: Socket,
    /// `None` if the other side dialled.
    track: Option<Track>,
    /// `None` until the kernel has connected.
    handshake: Option<Handshake>,
    deadline: Option<Duration>,
}

enum Failure {
    System(io::Error),
    Refused(Refusal),
    HungUp,
    Late,
}

impl<E: Into<io::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::System(error.into())
    }
}

pub struct Connector {
    shared: Arc<Shared>,
    me: Identity,
    here: Arc<Here>,
    /// Closed to make room for telling a caller that there is no descriptor for it.
    spare: Option<OwnedFd>,
    /// The listeners that rest, and until when.
    paused: Vec<(usize, Duration)>,
    races: FxHashMap<u64, (Dial, Race)>,
    attempts: FxHashMap<u64, Attempt>,
    last_key: u64,
    is_active: bool,
}

impl Connector {
    pub fn new(shared: Arc<Shared>, me: Identity, here: Arc<Here>) -> io::Result<Self> {
        let spare = Some(sys::with_descriptor(|| shared.events.try_clone())?);
        Ok(Self {
            shared,
            me,
            here,
            spare,
            paused: Vec::new(),
            races: FxHashMap::default(),
            attempts: FxHashMap::default(),
            last_key: 0,
            is_active: false,
        })
    }

    fn new_key(&mut self) -> u64 {
        self.last_key += 1;
        self.last_key
    }

    /// Whether there has been a new connection since the last call.
    pub fn take_activity(&mut self) -> bool {
        std::mem::take(&mut self.is_active)
    }

    pub fn start(&mut self, dial: Dial, now: Duration) {
        let (key, name) = (self.new_key(), dial.peer.name);
        let config = &self.shared.config;
        let race = Race::new(&dial.plan, config.retries, config.outage_limit(), now);
        self.races.insert(key, (dial, race));
        self.prune(name);
    }

    /// When [`tick`](Self::tick) next has something to do.
    pub fn deadline(&self) -> Option<Duration> {
        let races = self.races.values().filter_map(|(_, race)| race.deadline());
        let attempts = self.attempts.values().filter_map(|attempt| attempt.deadline);
        races.chain(attempts).chain(self.paused.iter().map(|paused| paused.1)).min()
    }

    pub fn tick(&mut self, now: Duration) {
        for (index, _) in self.paused.extract_if(.., |(_, until)| *until <= now) {
            self.shared.watch_listener(index, EventFlags::IN);
        }
        let is_late = |attempt: &Attempt| attempt.deadline.is_some_and(|at| at <= now);
        for key in self.select(is_late) {
            // This process may have been stopped, with the other side on time.
            self.advance(key, now);
            if self.attempts.get(&key).is_some_and(is_late) {
                self.fail(key, Failure::Late, now);
            }
        }
        let mut due = Vec::new();
        for (&key, (_, race)) in &mut self.races {
            let starts = std::iter::from_fn(|| race.start_next(now));
            due.extend(starts.map(|(index, path)| Track { race: key, index, path }));
        }
        for track in due {
            let socket = sys::with_descriptor(|| net::dial(track.path.to));
            let deadline = self.shared.config.connect_limit().map(|limit| now + limit);
            let attempt =
                |socket| Attempt { socket, track: Some(track), handshake: None, deadline };
            if let Err(error) = socket.and_then(|socket| self.add(attempt(socket), EventFlags::OUT))
            {
                self.report(track, error.into(), now);
            }
        }
        for (_, (dial, race)) in self.races.extract_if(|_, (_, race)| race.is_over()) {
            self.shared.update(|sender| sender.give_up(dial.peer.name, no_path(&race)));
        }
    }

    fn select(&self, wanted: impl Fn(&Attempt) -> bool) -> Vec<u64> {
        self.attempts.iter().filter(|(_, attempt)| wanted(attempt)).map(|(key, _)| *key).collect()
    }

    fn add(&mut self, attempt: Attempt, interest: EventFlags) -> io::Result<()> {
        let key = self.new_key();
        epoll::add(&self.shared.events, &attempt.socket, Source::Attempt.with(key), interest)?;
        self.attempts.insert(key, attempt);
        self.is_active = true;
        Ok(())
    }

    fn remove(&mut self, key: u64) -> Option<Attempt> {
        let attempt = self.attempts.remove(&key)?;
        // Closing is not enough: a forked child may hold the socket too.
        let _ = epoll::delete(&self.shared.events, &attempt.socket);
        Some(attempt)
    }

    pub fn accept(&mut self, index: usize, now: Duration) {
        // Another thread may have taken the spare's place while it was closed.
        self.spare = self.spare.take().or_else(|| self.shared.events.try_clone().ok());
        let shared = self.shared.clone();
        let listener = &shared.listeners.sockets()[index];
        let accept = || listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
        match sys::with_descriptor(accept) {
            Ok((socket, _)) => {
                // Without a handshake the caller sees a closed connection, and tries again.
                let _ = self.greet(socket, now);
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => {
                // Callers that have yet to prove themselves soon free their descriptors, or keep
                // them as lanes.
                let may_pass = self.attempts.values().any(|attempt| attempt.track.is_none());
                if sys::is_out_of_descriptors(&error) && !may_pass {
                    self.spare = None;
                    let refused = accept().map(|(socket, _)| refuse(&socket, Refusal::Full));
                    self.spare = self.shared.events.try_clone().ok();
                    if refused.is_ok() {
                        return;
                    }
                }
                shared.watch_listener(index, EventFlags::empty());
                self.paused.push((index, now + LISTENER_PAUSE));
            }
        }
    }

    fn greet(&mut self, socket: Socket, now: Duration) -> io::Result<()> {
        sys::tune(&socket, &self.shared.config)?;
        let handshake = Some(Handshake::accept(self.me, random()));
        let deadline = Some(now + SILENCE_LIMIT);
        self.add(Attempt { socket, track: None, handshake, deadline }, EventFlags::IN)
    }

    /// Takes an attempt as far as it can go now.
    pub fn advance(&mut self, key: u64, now: Duration) {
        match self.try_advance(key) {
            Ok(None) => {}
            Ok(Some((name, grade))) => {
                let Some(attempt) = self.remove(key) else { return };
                if let Some(track) = attempt.track
                    && let Some((_, race)) = self.races.get_mut(&track.race)
                {
                    race.stop(track.index);
                }
                self.shared.update(|sender| sender.adopt(name, attempt.socket, grade));
                self.prune(name);
            }
            Err(failure) => self.fail(key, failure, now),
        }
    }

    fn try_advance(&mut self, key: u64) -> Result<Option<(ProcName, Grade)>, Failure> {
        let Some(attempt) = self.attempts.get_mut(&key) else { return Ok(None) };
        let Some(handshake) = &mut attempt.handshake else {
            return self.say_hello(key).map(|()| None);
        };
        let mut bytes = [0; LONGEST];
        let step = match attempt.socket.pull(&mut [], &mut bytes[..handshake.wants()]) {
            Ok(0) => return Err(Failure::HungUp),
            Ok(count) => handshake.feed(&bytes[..count]),
            Err(Errno::AGAIN) => return Ok(None),
            Err(error) => return Err(error.into()),
        };
        match step {
            Step::Continue(reply) => say(&attempt.socket, &reply).map(|()| None),
            Step::Proven(reply, name, grade) => {
                say(&attempt.socket, &reply).map(|()| Some((name, grade)))
            }
            Step::Refused(refusal) => Err(Failure::Refused(refusal)),
        }
    }

    /// Starts the handshake if the kernel has connected.
    fn say_hello(&mut self, key: u64) -> Result<(), Failure> {
        let attempt = self.attempts.get_mut(&key).expect("the caller found it");
        let (socket, track) = (&attempt.socket, attempt.track.expect("only a dial connects"));
        if let Some(error) = socket.take_error()? {
            return Err(error.into());
        } else if socket.peer_addr().is_err() {
            return Ok(());
        }
        sys::tune(socket, &self.shared.config)?;
        let source = socket.local_addr()?.as_socket().map(|source| source.ip());
        let path = source.map_or(track.path, |source| self.here.settle(track.path, source));
        let peer = self.races[&track.race].0.peer;
        let grade = path.grade(self.me.name < peer.name, key as u32);
        let (handshake, hello) = Handshake::dial(self.me.name, peer, grade, random());
        epoll::modify(&self.shared.events, socket, Source::Attempt.with(key), EventFlags::IN)?;
        // From here on the peer may take as long as it likes.
        (attempt.handshake, attempt.deadline) = (Some(handshake), None);
        say(socket, &hello)
    }

    fn fail(&mut self, key: u64, failure: Failure, now: Duration) {
        let Some(attempt) = self.remove(key) else { return };
        if let Some(track) = attempt.track {
            return self.report(track, failure, now);
        }
        STATS.dropped.add(1);
        match failure {
            Failure::Refused(refusal) => refuse(&attempt.socket, refusal),
            Failure::Late => refuse(&attempt.socket, Refusal::Silent),
            Failure::System(_) | Failure::HungUp => {}
        }
    }

    fn report(&mut self, track: Track, failure: Failure, now: Duration) {
        let (setback, error) = match failure {
            Failure::System(error) if sys::is_outage(&error) => {
                (Setback::Outage, sys::explain(&error))
            }
            Failure::System(error) => (Setback::Passing, sys::explain(&error)),
            Failure::HungUp => (Setback::Passing, "closed during the handshake".into()),
            Failure::Late => {
                (Setback::Passing, format!("no answer in {} ms", self.shared.config.timeout))
            }
            Failure::Refused(why @ Refusal::Silent) => (Setback::Excused, why.to_string()),
            Failure::Refused(why @ Refusal::Full) => (Setback::Passing, why.to_string()),
            Failure::Refused(why) => (Setback::Final, why.to_string()),
        };
        if let Some((_, race)) = self.races.get_mut(&track.race) {
            race.failed(track.index, setback, error, now);
        }
    }

    /// Stops the dials to a peer that its present lanes make pointless.
    fn prune(&mut self, name: ProcName) {
        let kept = self.shared.lock().sender.grades(name);
        self.races.retain(|_, (dial, race)| {
            if let Some(kept) = kept.as_ref().filter(|_| dial.peer.name == name) {
                let most =
                    if dial.goal == Goal::Bond { self.shared.config.most_lanes() } else { 1 };
                race.prune(kept, most, self.me.name < name);
            }
            dial.peer.name != name || kept.is_some()
        });
        let is_wanted = |track: Track| {
            self.races.get(&track.race).is_some_and(|(_, race)| race.is_running(track.index))
        };
        for key in
            self.select(|attempt| !attempt.track.is_none_or(is_wanted) && !attempt.has_claimed())
        {
            self.remove(key);
        }
    }

    /// Fails the handshakes whose other host has been silent for `limit`; says if any are left.
    pub fn check_health(&mut self, limit: Duration, now: Duration) -> bool {
        let is_silent = |attempt: &Attempt| {
            attempt.handshake.is_some() && Health::of(&attempt.socket).is_silent_for(limit)
        };
        for key in self.select(is_silent) {
            self.fail(key, Errno::TIMEDOUT.into(), now);
        }
        !self.attempts.is_empty()
    }

    /// Closes everything, in good order where the other side may count it as a lane.
    pub fn stop(self) {
        let mut close = Vec::new();
        Frame::Close.encode(&mut close);
        for attempt in self.attempts.values().filter(|attempt| attempt.has_claimed()) {
            let _ = say(&attempt.socket, &close);
        }
        // Closing with the answer unread resets the connection, and then nothing is sent again.
        let start = Instant::now();
        let is_unsettled = |it: &Attempt| it.has_claimed() && !Health::of(&it.socket).is_settled();
        while self.attempts.values().any(is_unsettled) && start.elapsed() < SILENCE_LIMIT {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Attempt {
    fn has_claimed(&self) -> bool {
        self.handshake.as_ref().is_some_and(Handshake::has_claimed)
    }
}

/// Writes a few bytes to a socket that has room. If the other side has gone, a read tells why.
fn say(socket: &Socket, bytes: &[u8]) -> Result<(), Failure> {
    if bytes.is_empty() {
        return Ok(());
    }
    match socket.push(&[IoSlice::new(bytes)]) {
        Ok(count) if count < bytes.len() => Err(Errno::NOBUFS.into()),
        Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn refuse(socket: &Socket, refusal: Refusal) {
    let _ = say(socket, &refusal.encode());
}

fn no_path(race: &Race) -> String {
    let errors: String = race.errors().iter().map(|error| format!("\n  {error}")).collect();
    let errors = if errors.is_empty() { "\n  it has no address but loopback" } else { &errors };
    format!(
        "no TCP path leads to it:{errors}\nCheck the routes and firewalls between the hosts; \
         btl_mx_if_include chooses interfaces, and btl_mx_port_min and btl_mx_port_range ports"
    )
}
