//! TLS 1.3 on one connection, by rustls. This only moves bytes between it and a [`Wire`].
//!
//! Bytes that fail authentication give [`Errno::BADMSG`], for good.

mod keys;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::io::IoSlice;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::sync::Arc;

use rustix::io::Errno;
use rustls::ServerConfig;
use rustls::client::UnbufferedClientConnection;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, UnbufferedStatus, WriteTraffic};

use super::Wire;
use super::record::Seed;

/// The most plain bytes in a record, and more than the rest of one and a key update before it.
const RECORD: usize = 16 << 10;
const OVERHEAD: usize = 512;
/// The most that is encrypted for one write, and the most that one read takes.
const BATCH: usize = 256 << 10;

/// Makes the sessions of the connections that a rank accepts.
pub struct Acceptor(Arc<ServerConfig>);

impl Acceptor {
    pub fn new(seed: &Seed) -> Self {
        Self(Arc::new(keys::server(seed).expect("any seed makes a key")))
    }

    pub fn accept(&self) -> Tls {
        let session = UnbufferedServerConnection::new(self.0.clone());
        Tls::new(Session::Server(session.expect("the settings are valid")))
    }
}

enum Session {
    Client(UnbufferedClientConnection),
    Server(UnbufferedServerConnection),
}

impl Session {
    fn is_handshaking(&self) -> bool {
        match self {
            Self::Client(it) => it.is_handshaking(),
            Self::Server(it) => it.is_handshaking(),
        }
    }
}

/// Bytes between two steps. It grows as needed, and is never filled with zeros again.
#[derive(Default)]
struct Buffer {
    bytes: Vec<u8>,
    filled: Range<usize>,
}

impl Buffer {
    /// At least `len` bytes after those that it holds.
    fn room(&mut self, len: usize) -> &mut [u8] {
        if self.filled.start > 0 {
            self.bytes.copy_within(self.filled.clone(), 0);
            self.filled = 0..self.filled.len();
        }
        if self.bytes.len() < self.filled.end + len {
            self.bytes.resize(self.filled.end + len, 0);
        }
        &mut self.bytes[self.filled.end..]
    }

    fn append(&mut self, bytes: &[u8]) {
        self.room(bytes.len())[..bytes.len()].copy_from_slice(bytes);
        self.filled.end += bytes.len();
    }

    fn held(&mut self) -> &mut [u8] {
        &mut self.bytes[self.filled.clone()]
    }
}

/// Where plain bytes go.
#[derive(Default)]
struct Target<'a> {
    parts: [&'a mut [u8]; 2],
    count: usize,
}

impl Target<'_> {
    /// Returns how many of `bytes` it took.
    fn take(&mut self, mut bytes: &[u8]) -> usize {
        let before = self.count;
        for part in &mut self.parts {
            let len = part.len().min(bytes.len());
            let room = part.split_off_mut(..len).expect("it has that many");
            room.copy_from_slice(bytes.split_off(..len).expect("it has that many"));
            self.count += len;
        }
        self.count - before
    }

    fn is_full(&self) -> bool {
        self.parts.iter().all(|part| part.is_empty())
    }
}

/// The plain bytes to push, from some point on.
struct Source<'a> {
    parts: &'a [IoSlice<'a>],
    /// The bytes of `parts[0]` that are used.
    used: usize,
}

impl<'a> Source<'a> {
    /// Up to `most` bytes in one slice. It is empty only at the end.
    fn next(&mut self, most: usize) -> &'a [u8] {
        let rest = self.parts.first().map_or(&[][..], |part| &part[self.used..]);
        let bytes = &rest[..rest.len().min(most)];
        self.skip(bytes.len());
        bytes
    }

    fn skip(&mut self, count: usize) {
        self.used += count;
        while let Some(part) = self.parts.first().filter(|part| part.len() <= self.used) {
            (self.used, self.parts) = (self.used - part.len(), &self.parts[1..]);
        }
    }
}

/// What is on its way out, and how far it has come. Counts start with the connection.
#[derive(Default)]
struct Output {
    encrypted: Buffer,
    /// Gathers short parts into one record.
    gathered: Vec<u8>,
    /// Encrypted bytes that the wire has taken.
    sent: u64,
    /// Plain bytes that are encrypted, that were reported as taken, and that are acknowledged.
    sealed: u64,
    taken: u64,
    acknowledged: u64,
    /// For each record that may be unacknowledged, where it ends in encrypted and in plain bytes.
    ends: VecDeque<(u64, u64)>,
}

impl Output {
    fn seal<Side>(&mut self, mut traffic: WriteTraffic<Side>, source: &mut Source) -> Option<()> {
        while self.encrypted.filled.len() < BATCH && !source.parts.is_empty() {
            let mut record = source.next(RECORD);
            if record.len() < RECORD && !source.parts.is_empty() {
                self.gathered.clear();
                self.gathered.extend_from_slice(record);
                while self.gathered.len() < RECORD && !source.parts.is_empty() {
                    self.gathered.extend_from_slice(source.next(RECORD - self.gathered.len()));
                }
                record = &self.gathered;
            }
            let room = self.encrypted.room(record.len() + OVERHEAD);
            self.encrypted.filled.end += traffic.encrypt(record, room).ok()?;
            self.sealed += record.len() as u64;
            self.ends.push_back((self.sent + self.encrypted.filled.len() as u64, self.sealed));
        }
        Some(())
    }

    /// Succeeds if the wire has taken all.
    fn flush(&mut self, wire: &impl Wire) -> Result<(), Errno> {
        if !self.encrypted.filled.is_empty() {
            let count = wire.push(&[IoSlice::new(self.encrypted.held())])?;
            self.encrypted.filled.start += count;
            self.sent += count as u64;
        }
        if self.encrypted.filled.is_empty() { Ok(()) } else { Err(Errno::AGAIN) }
    }
}

pub struct Tls {
    session: Session,
    incoming: Buffer,
    /// `incoming` holds no whole record.
    is_starved: bool,
    /// Decrypted, and not yet pulled.
    plain: Buffer,
    output: Output,
    has_failed: bool,
}

impl Tls {
    /// To the rank that published `seed`. The first [`pull`](Self::pull) starts the handshake.
    pub fn dial(seed: &Seed) -> Self {
        let config = Arc::new(keys::client(seed).expect("any seed makes a key"));
        // The name is neither sent nor checked.
        let session = UnbufferedClientConnection::new(config, Ipv4Addr::UNSPECIFIED.into());
        Self::new(Session::Client(session.expect("the settings are valid")))
    }

    fn new(session: Session) -> Self {
        let (incoming, plain, output) = Default::default();
        Self { session, incoming, is_starved: false, plain, output, has_failed: false }
    }

    /// Lets rustls do one thing: with what has arrived, or else with `source`. Says if it has more.
    fn step(&mut self, target: &mut Target, source: Option<&mut Source>) -> bool {
        let incoming = if source.is_some() { &mut [] } else { self.incoming.held() };
        let (plain, output) = (&mut self.plain, &mut self.output);
        let (discard, more) = match &mut self.session {
            Session::Client(it) => {
                act(it.process_tls_records(incoming), target, plain, output, source)
            }
            Session::Server(it) => {
                act(it.process_tls_records(incoming), target, plain, output, source)
            }
        };
        self.incoming.filled.start += discard;
        self.has_failed |= more.is_none();
        more.unwrap_or(false)
    }

    /// Whether [`pull`](Self::pull) may have something even if the wire has not.
    pub fn has_unread(&self) -> bool {
        !self.is_starved || !self.plain.filled.is_empty() || self.has_failed
    }

    /// As [`Wire::pull`].
    pub fn pull(
        &mut self,
        wire: &impl Wire,
        direct: &mut [u8],
        rest: &mut [u8],
    ) -> Result<usize, Errno> {
        let mut target = Target { parts: [direct, rest], count: 0 };
        self.plain.filled.start += target.take(self.plain.held());
        loop {
            while !(self.is_starved || self.has_failed || target.is_full()) {
                self.is_starved = !self.step(&mut target, None);
            }
            if self.output.sealed == self.output.taken {
                // The handshake's own messages. If the wire fails, reading tells.
                let _ = self.output.flush(wire);
            }
            if target.count > 0 {
                return Ok(target.count);
            } else if self.has_failed {
                return Err(Errno::BADMSG);
            }
            let wanted = target.parts[0].len().clamp(RECORD + OVERHEAD, BATCH);
            match wire.pull(&mut [], self.incoming.room(wanted))? {
                0 => return Ok(0),
                count => self.incoming.filled.end += count,
            }
            self.is_starved = false;
        }
    }

    /// As [`Wire::push`]. Bytes that it did not take may be encrypted already, so the next call has
    /// to start with them. It takes none during the handshake.
    pub fn push(&mut self, wire: &impl Wire, parts: &[IoSlice]) -> Result<usize, Errno> {
        let (start, mut source) = (self.output.taken, Source { parts, used: 0 });
        source.skip((self.output.sealed - start) as usize);
        let error = loop {
            if let Err(error) = self.output.flush(wire) {
                break error;
            }
            self.output.taken = self.output.sealed;
            if self.has_failed {
                break Errno::BADMSG;
            } else if source.parts.is_empty() {
                return Ok((self.output.taken - start) as usize);
            } else if self.session.is_handshaking() {
                // rustls may be part way through a message, and then must be shown those bytes.
                break Errno::AGAIN;
            }
            let has_more = self.step(&mut Target::default(), Some(&mut source));
            if !has_more && !self.has_failed && self.output.sealed == self.output.taken {
                break Errno::AGAIN;
            }
        };
        Some((self.output.taken - start) as usize).filter(|count| *count > 0).ok_or(error)
    }

    /// The plain bytes taken that the peer may be unable to decrypt, if its kernel has not
    /// acknowledged the last `outstanding` bytes on the wire.
    pub fn unacknowledged(&mut self, outstanding: usize) -> usize {
        let Output { ends, sent, taken, acknowledged, .. } = &mut self.output;
        let arrived = sent.saturating_sub(outstanding as u64);
        while let Some((_, plain)) = ends.pop_front_if(|(encrypted, _)| *encrypted <= arrived) {
            *acknowledged = plain;
        }
        taken.saturating_sub(*acknowledged) as usize
    }
}

/// Does what rustls asks for. Returns the bytes that it has used up and, unless it failed, whether
/// it should be asked again.
fn act<Side>(
    UnbufferedStatus { discard, state }: UnbufferedStatus<Side>,
    target: &mut Target,
    plain: &mut Buffer,
    output: &mut Output,
    source: Option<&mut Source>,
) -> (usize, Option<bool>) {
    let more = || {
        match state.ok()? {
            ConnectionState::ReadTraffic(mut traffic) => {
                while let Some(record) = traffic.next_record() {
                    let bytes = record.ok()?.payload;
                    plain.append(&bytes[target.take(bytes)..]);
                }
            }
            ConnectionState::EncodeTlsData(mut message) => {
                let room = output.encrypted.room(4 * OVERHEAD);
                output.encrypted.filled.end += message.encode(room).ok()?;
            }
            ConnectionState::TransmitTlsData(encoded) => encoded.done(),
            ConnectionState::WriteTraffic(traffic) => {
                source.map_or(Some(()), |source| output.seal(traffic, source))?;
                return Some(false);
            }
            ConnectionState::BlockedHandshake => return Some(false),
            // Streams have their own last frame, so no peer closes this way.
            _ => return None,
        }
        Some(true)
    };
    (discard, more())
}
