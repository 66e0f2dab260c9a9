//! Dials and accepts connections, and takes them through the handshake, on the helper thread.

#![forbid(unsafe_code)]

use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrule_base::{ProcName, random};
use ferrule_proto::tcp::frame::Frame;
use ferrule_proto::tcp::handshake::{Claim, Handshake, Identity, Refusal};
use ferrule_proto::tcp::paths::Here;
use ferrule_proto::tcp::race::{Race, Setback};
use ferrule_proto::tcp::resume::Generation;
use ferrule_proto::tcp::streams::Grade;
use ferrule_proto::tcp::tls::{Acceptor, Tls};
use rustc_hash::FxHashMap;
use rustix::event::epoll::{self, EventFlags};
use rustix::io::Errno;
use socket2::{SockAddr, Socket};

use super::attempt::{Attempt, Failure, Proof, Track};
use super::connection::Connection;
use super::dial::{Dial, Goal};
use super::sender::SILENCE;
use super::shared::{Shared, Source};
use super::{STATS, sys};
use crate::net;

/// How long a caller may take to prove itself. A rank that was too slow dials again.
const SILENCE_LIMIT: Duration = Duration::from_secs(3);
/// How long the listener rests when it can accept nobody.
const LISTENER_PAUSE: Duration = Duration::from_millis(100);

pub struct Connector {
    shared: Arc<Shared>,
    me: Identity,
    tls: Option<Acceptor>,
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
    pub fn new(
        shared: Arc<Shared>,
        me: Identity,
        tls: Option<Acceptor>,
        here: Arc<Here>,
    ) -> io::Result<Self> {
        let spare = Some(sys::with_descriptor(|| shared.events.try_clone())?);
        Ok(Self {
            shared,
            me,
            tls,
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
        let (key, name) = (self.new_key(), dial.contact.identity.name);
        let race = dial.race(&self.shared.config, now);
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
                let race = self.attempts[&key].track.and_then(|track| self.races.get(&track.race));
                let limit = race.and_then(|(dial, _)| dial.connect_limit(&self.shared.config));
                self.fail(key, Failure::Late(limit.unwrap_or(SILENCE_LIMIT)), now);
            }
        }
        let mut due = Vec::new();
        for (&key, (_, race)) in &mut self.races {
            let starts = std::iter::from_fn(|| race.start_next(now));
            due.extend(starts.map(|(index, path)| Track { race: key, index, path }));
        }
        for track in due {
            self.connect(track, now).unwrap_or_else(|error| self.report(track, error.into(), now));
        }
        let is_shaking = |race: u64| {
            let of_race = |it: &&Attempt| it.track.is_some_and(|track| track.race == race);
            self.attempts.values().filter(of_race).any(|attempt| attempt.handshake.is_some())
        };
        let is_lost = |&key: &u64, (dial, race): &mut (Dial, Race)| match dial.goal {
            _ if race.is_over() => true,
            // Other addresses may stay silent for long, and the peer's host has had its say.
            Goal::Resume(it) => race.refusal(Some(it.address)).is_some() && !is_shaking(key),
            _ => false,
        };
        for (_, (dial, race)) in self.races.extract_if(is_lost).collect::<Vec<_>>() {
            let name = dial.contact.identity.name;
            self.shared.change(|sender| match dial.goal {
                Goal::Resume(resume) => sender.give_up_resuming(&resume, race.refusal(None)),
                _ => sender.give_up(name, no_path(&race)),
            });
            self.prune(name);
        }
    }

    fn connect(&mut self, track: Track, now: Duration) -> io::Result<()> {
        let socket = sys::with_descriptor(|| net::dial(track.path.to))?;
        let dial = &self.races[&track.race].0;
        let deadline = dial.connect_limit(&self.shared.config).map(|limit| now + limit);
        let tls = dial.contact.seed.as_ref().map(Tls::dial);
        let connection = Connection::new(self.new_key(), socket, track.path.to.ip(), tls);
        self.add(Attempt::new(connection, Some(track), deadline), EventFlags::OUT)
    }

    fn select(&self, wanted: impl Fn(&Attempt) -> bool) -> Vec<u64> {
        self.attempts.iter().filter(|(_, attempt)| wanted(attempt)).map(|(key, _)| *key).collect()
    }

    fn add(&mut self, attempt: Attempt, interest: EventFlags) -> io::Result<()> {
        let key = attempt.connection.id;
        epoll::add(
            &self.shared.events,
            &attempt.connection.socket,
            Source::Attempt.with(key),
            interest,
        )?;
        self.attempts.insert(key, attempt);
        self.is_active = true;
        Ok(())
    }

    fn remove(&mut self, key: u64) -> Option<Attempt> {
        let attempt = self.attempts.remove(&key)?;
        // Closing is not enough: a forked child may hold the socket too.
        let _ = epoll::delete(&self.shared.events, &attempt.connection.socket);
        Some(attempt)
    }

    pub fn accept(&mut self, index: usize, now: Duration) {
        // Another thread may have taken the spare's place while it was closed.
        self.spare = self.spare.take().or_else(|| self.shared.events.try_clone().ok());
        let shared = self.shared.clone();
        let listener = &shared.listeners.sockets()[index];
        let accept = || listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
        match sys::with_descriptor(accept) {
            Ok((socket, address)) => {
                // Without a handshake the caller sees a closed connection, and tries again.
                let _ = self.greet(socket, &address, now);
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => {
                // Callers that have yet to prove themselves soon free their descriptors, or keep
                // them as streams.
                let may_pass = self.attempts.values().any(|attempt| attempt.track.is_none());
                if sys::is_out_of_descriptors(&error) && !may_pass {
                    self.spare = None;
                    let refused = accept().map(|(socket, _)| {
                        socket.send_with_flags(&Refusal::Full.encode(), libc::MSG_NOSIGNAL).is_ok()
                    });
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

    fn greet(&mut self, socket: Socket, address: &SockAddr, now: Duration) -> io::Result<()> {
        sys::tune(&socket, &self.shared.config)?;
        self.shared.congestion.begin(&socket)?;
        let address = address.as_socket().ok_or(Errno::AFNOSUPPORT)?.ip();
        let tls = self.tls.as_ref().map(Acceptor::accept);
        let connection = Connection::new(self.new_key(), socket, address, tls);
        let attempt = Attempt::new(connection, None, Some(now + SILENCE_LIMIT));
        let handshake = Some(Handshake::accept(self.me, random()));
        self.add(Attempt { handshake, ..attempt }, EventFlags::IN)
    }

    /// Takes an attempt as far as it can go now.
    pub fn advance(&mut self, key: u64, now: Duration) {
        self.try_advance(key, now).unwrap_or_else(|failure| self.fail(key, failure, now));
    }

    fn try_advance(&mut self, key: u64, now: Duration) -> Result<(), Failure> {
        if self.attempts.get(&key).is_some_and(|attempt| attempt.handshake.is_none()) {
            self.begin_handshake(key)?;
        }
        let Some(attempt) = self.attempts.get_mut(&key) else { return Ok(()) };
        let Some(Proof { reply, peer, claim }) = attempt.shake(&self.shared.claims)? else {
            return Ok(());
        };
        if attempt.track.is_none() {
            self.shared.lock().sender.admit(peer, claim, false).map_err(Failure::Refused)?;
            attempt.connection.say(&reply)?;
        }
        let Attempt { connection, track, claim: _held, .. } =
            self.remove(key).expect("it was found");
        self.shared.congestion.fit(&connection);
        self.shared.change(|sender| sender.adopt(peer, connection, claim, track.is_some()));
        if let Some(track) = track
            && let Some((dial, race)) = self.races.get_mut(&track.race)
        {
            match dial.goal {
                // If it is still needed, a newer connection came and went during the handshake.
                Goal::Resume(_) => {
                    race.failed(track.index, Setback::Excused, "overtaken".into(), now)
                }
                _ => race.stop(track.index),
            }
        }
        self.prune(peer);
        Ok(())
    }

    /// Starts the handshake if the kernel has connected.
    fn begin_handshake(&mut self, key: u64) -> Result<(), Failure> {
        let attempt = self.attempts.get_mut(&key).expect("the caller found it");
        let (socket, track) =
            (&attempt.connection.socket, attempt.track.expect("only a dial connects"));
        if let Some(error) = socket.take_error()? {
            return Err(error.into());
        } else if socket.peer_addr().is_err() {
            return Ok(());
        }
        sys::tune(socket, &self.shared.config)?;
        self.shared.congestion.begin(socket)?;
        let source = socket.local_addr()?.as_socket().map(|source| source.ip());
        let path = source.map_or(track.path, |source| self.here.settle(track.path, source));
        let Dial { contact, goal } = &self.races[&track.race].0;
        let peer = contact.identity;
        let claim = if let Goal::Resume(resume) = goal {
            let Some(generation) = self.shared.lock().sender.next_generation(resume) else {
                self.prune(peer.name);
                return Ok(());
            };
            Claim { grade: resume.grade, generation }
        } else {
            let (grade, is_extra) =
                (path.grade(self.me.name < peer.name, key as u32), matches!(goal, Goal::Extra(_)));
            Claim { grade: Grade { is_extra, ..grade }, generation: Generation::FIRST }
        };
        let (handshake, hello) = Handshake::dial(self.me.name, peer, claim, random());
        epoll::modify(&self.shared.events, socket, Source::Attempt.with(key), EventFlags::IN)?;
        // From here on the peer may take as long as it likes.
        (attempt.handshake, attempt.hello, attempt.deadline) = (Some(handshake), hello, None);
        Ok(())
    }

    fn fail(&mut self, key: u64, failure: Failure, now: Duration) {
        let Some(attempt) = self.remove(key) else { return };
        if let Some(track) = attempt.track {
            return self.report(track, failure, now);
        }
        STATS.dropped.add(1);
        let _ = match failure {
            Failure::Refused(refusal) => attempt.connection.say(&refusal.encode()),
            Failure::Late(_) => attempt.connection.say(&Refusal::Silent.encode()),
            Failure::System(_) | Failure::HungUp => Ok(()),
        };
    }

    fn report(&mut self, track: Track, failure: Failure, now: Duration) {
        let Some((dial, race)) = self.races.get_mut(&track.race) else { return };
        if let (Goal::Resume(resume), Failure::Refused(Refusal::Finished)) = (dial.goal, &failure) {
            self.shared.change(|sender| sender.finish_resuming(&resume));
        }
        let (setback, error) = failure.judge(matches!(dial.goal, Goal::Resume(_)));
        race.failed(track.index, setback, error, now);
    }

    /// Stops the dials to a peer that its present streams make pointless.
    fn prune(&mut self, name: ProcName) {
        let mut state = self.shared.lock();
        let kept = state.sender.grades(name);
        self.races.retain(|_, (dial, race)| match (dial.goal, &kept) {
            (Goal::Resume(resume), _) => state.sender.still_needs(&resume),
            _ if dial.contact.identity.name != name => true,
            (_, None) => false,
            (Goal::Extra(_), _) => true,
            (goal, Some(kept)) => {
                let most =
                    if matches!(goal, Goal::Bond) { self.shared.config.most_paths() } else { 1 };
                race.prune(kept, most, self.me.name < name);
                true
            }
        });
        drop(state);
        let is_wanted = |track: Track| {
            self.races.get(&track.race).is_some_and(|(_, race)| race.is_running(track.index))
        };
        for key in self.select(|it| !it.track.is_none_or(is_wanted) && it.claim.is_none()) {
            self.remove(key);
        }
    }

    /// Fails the handshakes whose other host is silent; says if any are left.
    pub fn check_health(&mut self, now: Duration) -> bool {
        let is_silent = |attempt: &Attempt| {
            let goal = attempt.track.and_then(|track| Some(self.races.get(&track.race)?.0.goal));
            let limit = match goal {
                Some(Goal::Connect | Goal::Bond) => self.shared.config.dead_time(),
                _ => SILENCE,
            };
            attempt.handshake.is_some() && attempt.connection.health().is_silent_for(limit)
        };
        for key in self.select(is_silent) {
            // What the kernel has acknowledged up to the last moment must be read.
            self.attempts.get(&key).inspect(|attempt| attempt.connection.stop());
            self.advance(key, now);
            self.fail(key, Errno::TIMEDOUT.into(), now);
        }
        !self.attempts.is_empty()
    }

    /// Closes everything, in good order where the other side may count it as a new stream.
    pub fn stop(mut self) {
        for listener in self.shared.listeners.sockets() {
            // Unlike closing, this takes effect even if a forked child holds the socket.
            let _ = listener.shutdown(Shutdown::Read);
        }
        let mut close = Vec::new();
        Frame::Close.encode(&mut close);
        self.attempts
            .retain(|_, it| it.handshake.as_ref().is_some_and(Handshake::has_claimed_anew));
        self.attempts.values().for_each(|attempt| _ = attempt.connection.say(&close));
        // Closing with the answer unread resets the connection, and then nothing is sent again.
        let start = Instant::now();
        let is_unsettled = |it: &Attempt| !it.connection.health().is_settled();
        while self.attempts.values().any(is_unsettled) && start.elapsed() < SILENCE_LIMIT {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

fn no_path(race: &Race) -> String {
    let errors: String = race.errors().iter().map(|error| format!("\n  {error}")).collect();
    let none =
        "\n  it has no address but loopback; a parameter file may have set btl_tcp_if_include";
    let errors = if errors.is_empty() { none } else { &errors };
    format!(
        "no TCP path leads to it:{errors}\nCheck the routes and firewalls between the hosts; \
         btl_mx_if_include chooses interfaces, and btl_mx_port_min and btl_mx_port_range ports"
    )
}
