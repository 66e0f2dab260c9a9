//! A connection that is not proven yet.

#![forbid(unsafe_code)]

use std::io;
use std::sync::Arc;
use std::time::Duration;

use ferrule_base::ProcName;
use ferrule_proto::tcp::Wire;
use ferrule_proto::tcp::handshake::{Claim, Handshake, LONGEST, Refusal, Step};
use ferrule_proto::tcp::paths::Path;
use ferrule_proto::tcp::race::Setback;
use rustix::io::Errno;

use super::connection::Connection;
use super::sys;

/// A track of a race.
#[derive(Clone, Copy)]
pub struct Track {
    pub race: u64,
    pub index: usize,
    pub path: Path,
}

pub struct Attempt {
    pub connection: Connection,
    /// `None` if the other side dialled.
    pub track: Option<Track>,
    /// `None` until the kernel has connected.
    pub handshake: Option<Handshake>,
    /// Its first message, until TLS lets that through.
    pub hello: Vec<u8>,
    pub deadline: Option<Duration>,
    /// Held from when the other side may write on the connection.
    pub claim: Option<Arc<()>>,
}

pub enum Failure {
    System(io::Error),
    Refused(Refusal),
    HungUp,
    Late(Duration),
}

impl<E: Into<io::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::System(error.into())
    }
}

/// A handshake that is over but for `reply`.
pub struct Proof {
    pub reply: Vec<u8>,
    pub peer: ProcName,
    pub claim: Claim,
}

impl Attempt {
    pub fn new(connection: Connection, track: Option<Track>, deadline: Option<Duration>) -> Self {
        Self { connection, track, handshake: None, hello: Vec::new(), deadline, claim: None }
    }

    /// Takes the handshake as far as the bytes that have arrived.
    pub fn shake(&mut self, claims: &Arc<()>) -> Result<Option<Proof>, Failure> {
        let Some(handshake) = &mut self.handshake else { return Ok(None) };
        loop {
            let mut bytes = [0; LONGEST];
            let step = match self.connection.pull(&mut [], &mut bytes[..handshake.wants()]) {
                Ok(0) => return Err(Failure::HungUp),
                Ok(count) => handshake.feed(&bytes[..count]),
                Err(Errno::AGAIN) => {
                    match self.connection.say(&self.hello) {
                        Err(Errno::AGAIN) => {}
                        said => said.map(|()| self.hello.clear())?,
                    }
                    return Ok(None);
                }
                Err(error) => return Err(error.into()),
            };
            self.claim = handshake.has_claimed().then(|| claims.clone());
            match step {
                Step::Continue(reply) => self.connection.say(&reply)?,
                Step::Proven(reply, peer, claim) => return Ok(Some(Proof { reply, peer, claim })),
                Step::Refused(refusal) => return Err(Failure::Refused(refusal)),
            }
        }
    }
}

impl Failure {
    /// What it says about the next attempt, and the words for it. A peer that has been reached
    /// before, `is_known`, is given up early only if its host says no.
    pub fn judge(self, is_known: bool) -> (Setback, String) {
        let passing = if is_known { Setback::Outage } else { Setback::Passing };
        match self {
            Self::System(error) => {
                let setback = match Errno::from_io_error(&error) {
                    _ if sys::is_outage(&error) => Setback::Outage,
                    Some(Errno::CONNRESET | Errno::CONNABORTED | Errno::TIMEDOUT) => passing,
                    _ => Setback::Passing,
                };
                (setback, sys::explain(&error))
            }
            Self::HungUp => (passing, "closed during the handshake".into()),
            Self::Late(limit) => (passing, format!("no answer in {} ms", limit.as_millis())),
            Self::Refused(why @ Refusal::Silent) => (Setback::Excused, why.to_string()),
            Self::Refused(why @ Refusal::Full) => (passing, why.to_string()),
            Self::Refused(why) => (Setback::Final, why.to_string()),
        }
    }
}
