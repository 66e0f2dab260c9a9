//! How two ranks prove to each other that a new connection joins the right processes.
//!
//! 1. The dialler says who it is and whom it wants, with a random number.
//! 2. The acceptor answers with a number of its own and a keyed hash of both.
//! 3. The dialler claims the connection for a stream, with a keyed hash of that too.
//! 4. The acceptor confirms. Only now may the dialler send, so a connection that the acceptor
//!    dropped has carried nothing and can be dialled again.
//!
//! The key is the acceptor's secret. It never travels, so a process that was dialled by mistake
//! learns nothing, and no message is of use on another connection.

use ferrule_base::{ProcName, WIRE_VERSION};
use siphasher::sip128::SipHasher24;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, LE, U16, U32, Unaligned};

use super::record::Secret;
use super::resume::Generation;
use super::streams::Grade;

pub type Nonce = [u8; 16];
type Proof = [u8; 16];

/// Why a connection was not taken into use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("something other than Ferrule answers there")]
    Foreign,
    #[error("another process answers there")]
    WrongProcess,
    #[error("it has wire version {0}, not {WIRE_VERSION}; install one Ferrule on all hosts")]
    Version(u16),
    #[error("its btl_mx_filter differs; give all ranks the same")]
    Filter,
    #[error("it has run out of file descriptors; raise `ulimit -n`")]
    Full,
    #[error("it stopped waiting for this rank")]
    Silent,
    #[error("it has finished with that stream")]
    Finished,
    #[error("it has given this rank up")]
    GivenUp,
}

/// The stream that a connection is for, and its place among that stream's connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    pub grade: Grade,
    pub generation: Generation,
}

impl Claim {
    /// Names the stream at one end: its serial number, and whether that end is its origin.
    pub fn key(&self, has_dialled: bool) -> (u32, bool) {
        (self.grade.serial, has_dialled == self.generation.by_origin)
    }

    fn to_wire(self) -> [U32<LE>; 6] {
        let Grade { speed, upward, serial, interfaces: [dialler, acceptor], is_extra } = self.grade;
        let Generation { count, by_origin } = self.generation;
        let flags = u32::from_le_bytes([upward.into(), is_extra.into(), by_origin.into(), 0]);
        [speed, serial, dialler, acceptor, count, flags].map(U32::new)
    }

    fn from_wire(words: [U32<LE>; 6]) -> Self {
        let [speed, serial, dialler, acceptor, count, flags] = words.map(U32::get);
        let [upward, is_extra, by_origin, _] = flags.to_le_bytes().map(|flag| flag != 0);
        let grade = Grade { speed, upward, serial, interfaces: [dialler, acceptor], is_extra };
        Self { grade, generation: Generation { count, by_origin } }
    }
}

/// What to do after some bytes arrived.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// Send these bytes, if any, and read on.
    Continue(Vec<u8>),
    /// Send these bytes, if any; from then on the connection carries a stream of that peer.
    Proven(Vec<u8>, ProcName, Claim),
    Refused(Refusal),
}

/// Starts every message, and is the same in all wire versions.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Preamble {
    magic: [u8; 6],
    version: U16<LE>,
}

const PREAMBLE: Preamble = Preamble { magic: *b"\xfeRULE\n", version: U16::new(WIRE_VERSION) };

#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Hello {
    preamble: Preamble,
    filter: U32<LE>,
    from: [U32<LE>; 2],
    to: [U32<LE>; 2],
    nonce: Nonce,
}

/// Steps 2 and 4, and every refusal.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Reply {
    preamble: Preamble,
    verdict: u8,
    nonce: Nonce,
    proof: Proof,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct WireClaim {
    preamble: Preamble,
    words: [U32<LE>; 6],
    proof: Proof,
}

const _: () = assert!(size_of::<Hello>() == 44 && size_of::<Reply>() == 41);
const _: () = assert!(size_of::<WireClaim>() == 48);

/// No message is longer.
pub const LONGEST: usize = size_of::<WireClaim>();

const ANSWER: u8 = 0;
const CONFIRM: u8 = 1;
/// The verdicts from 2 up.
const REFUSALS: [Refusal; 6] = [
    Refusal::WrongProcess,
    Refusal::Filter,
    Refusal::Full,
    Refusal::Silent,
    Refusal::Finished,
    Refusal::GivenUp,
];

impl Refusal {
    /// What an acceptor sends before it closes. A stranger gets nothing.
    pub fn encode(self) -> Vec<u8> {
        if self == Self::Foreign {
            return Vec::new();
        }
        // For another version, the preamble says it all.
        let verdict = 2 + REFUSALS.iter().position(|known| *known == self).unwrap_or(0) as u8;
        Reply { preamble: PREAMBLE, verdict, nonce: [0; 16], proof: [0; 16] }.as_bytes().into()
    }
}

/// A rank as its handshakes show it.
#[derive(Clone, Copy)]
pub struct Identity {
    pub name: ProcName,
    pub filter: u32,
    pub secret: Secret,
}

/// The message that is awaited.
enum Stage {
    Answer(Hello, Claim),
    Confirm(Hello, Claim),
    Hello(Identity, Nonce),
    Claim(Hello, Nonce),
}

/// One side of one connection.
pub struct Handshake {
    secret: Secret,
    stage: Stage,
    partial: Vec<u8>,
}

impl Handshake {
    /// The dialler's side, and its first message. `to` holds the dialler's own filter.
    pub fn dial(from: ProcName, to: Identity, claim: Claim, nonce: Nonce) -> (Self, Vec<u8>) {
        let (filter, from) = (to.filter.into(), to_wire(from));
        let hello = Hello { preamble: PREAMBLE, filter, from, to: to_wire(to.name), nonce };
        let stage = Stage::Answer(hello, claim);
        (Self { secret: to.secret, stage, partial: Vec::new() }, hello.as_bytes().into())
    }

    pub fn accept(me: Identity, nonce: Nonce) -> Self {
        Self { secret: me.secret, stage: Stage::Hello(me, nonce), partial: Vec::new() }
    }

    /// Whether the other side may already be writing on the connection.
    pub fn has_claimed(&self) -> bool {
        matches!(self.stage, Stage::Confirm(..))
    }

    /// Whether it may, and for a stream that begins with this connection.
    pub fn has_claimed_anew(&self) -> bool {
        matches!(self.stage, Stage::Confirm(_, claim) if claim.generation == Generation::FIRST)
    }

    /// The most bytes to read next. What follows them may be the stream's.
    pub fn wants(&self) -> usize {
        let whole = match self.stage {
            Stage::Answer(..) | Stage::Confirm(..) => size_of::<Reply>(),
            Stage::Hello(..) => size_of::<Hello>(),
            Stage::Claim(..) => size_of::<WireClaim>(),
        };
        whole - self.partial.len()
    }

    /// Takes at most [`wants`](Self::wants) bytes.
    pub fn feed(&mut self, bytes: &[u8]) -> Step {
        assert!(bytes.len() <= self.wants());
        self.partial.extend(bytes);
        self.advance().unwrap_or_else(Step::Refused)
    }

    fn advance(&mut self) -> Result<Step, Refusal> {
        if self.partial.iter().zip(PREAMBLE.magic).any(|(got, magic)| *got != magic) {
            return Err(Refusal::Foreign);
        }
        if let Ok((preamble, _)) = Preamble::ref_from_prefix(&self.partial)
            && preamble.version != WIRE_VERSION
        {
            return Err(Refusal::Version(preamble.version.get()));
        }
        if self.wants() > 0 {
            return Ok(Step::Continue(Vec::new()));
        }
        let message = std::mem::take(&mut self.partial);
        match self.stage {
            Stage::Hello(me, nonce) => {
                let hello: Hello = read(&message);
                if from_wire(hello.to) != me.name {
                    return Err(Refusal::WrongProcess);
                } else if hello.filter != me.filter {
                    return Err(Refusal::Filter);
                }
                self.stage = Stage::Claim(hello, nonce);
                Ok(Step::Continue(self.reply(&hello, nonce, ANSWER)))
            }
            Stage::Answer(hello, claim) => {
                let nonce = self.check_reply(&hello, &read(&message), ANSWER)?;
                self.stage = Stage::Confirm(hello, claim);
                let words = claim.to_wire();
                let proof = self.prove(&hello, nonce, words.as_bytes());
                Ok(Step::Continue(WireClaim { preamble: PREAMBLE, words, proof }.as_bytes().into()))
            }
            Stage::Claim(hello, nonce) => {
                let WireClaim { words, proof, .. } = read(&message);
                check(proof, self.prove(&hello, nonce, words.as_bytes()))?;
                let reply = self.reply(&hello, nonce, CONFIRM);
                Ok(Step::Proven(reply, from_wire(hello.from), Claim::from_wire(words)))
            }
            Stage::Confirm(hello, claim) => {
                self.check_reply(&hello, &read(&message), CONFIRM)?;
                Ok(Step::Proven(Vec::new(), from_wire(hello.to), claim))
            }
        }
    }

    fn reply(&self, hello: &Hello, nonce: Nonce, verdict: u8) -> Vec<u8> {
        let proof = self.prove(hello, nonce, &[verdict]);
        Reply { preamble: PREAMBLE, verdict, nonce, proof }.as_bytes().into()
    }

    fn check_reply(&self, hello: &Hello, reply: &Reply, verdict: u8) -> Result<Nonce, Refusal> {
        if reply.verdict != verdict {
            let known = reply.verdict.checked_sub(2).and_then(|at| REFUSALS.get(usize::from(at)));
            return Err(known.copied().unwrap_or(Refusal::Foreign));
        }
        check(reply.proof, self.prove(hello, reply.nonce, &[verdict]))?;
        Ok(reply.nonce)
    }

    fn prove(&self, hello: &Hello, nonce: Nonce, statement: &[u8]) -> Proof {
        let text = [hello.as_bytes(), &nonce, statement].concat();
        SipHasher24::new_with_key(&self.secret).hash(&text).as_bytes()
    }
}

/// Each expected proof is compared once, so the time this takes gives nothing away.
fn check(given: Proof, expected: Proof) -> Result<(), Refusal> {
    if given == expected { Ok(()) } else { Err(Refusal::WrongProcess) }
}

fn read<T: FromBytes>(message: &[u8]) -> T {
    T::read_from_bytes(message).expect("`wants` gave this message's size")
}

fn to_wire(name: ProcName) -> [U32<LE>; 2] {
    [name.job.into(), name.rank.into()]
}

fn from_wire([job, rank]: [U32<LE>; 2]) -> ProcName {
    ProcName { job: job.get(), rank: rank.get() }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const DIALLER: ProcName = ProcName { job: 1, rank: 0 };
    const ACCEPTOR: Identity =
        Identity { name: ProcName { job: 1, rank: 1 }, filter: 5, secret: [9; 16] };
    const CLAIM: Claim = Claim {
        grade: Grade { speed: 100, upward: true, serial: 3, interfaces: [2, 4], is_extra: true },
        generation: Generation { count: 7, by_origin: false },
    };

    /// Feeds `message` in reads of `stride` bytes, until it causes something.
    fn deliver(side: &mut Handshake, message: &[u8], stride: usize) -> Step {
        let mut steps = message.chunks(stride).map(|chunk| side.feed(chunk));
        let nothing = Step::Continue(Vec::new());
        steps.find(|step| *step != nothing).unwrap_or(nothing)
    }

    /// Runs a handshake, letting `meddle` edit each message, and returns who was proven to whom.
    fn shake(
        acceptor: Identity,
        stride: usize,
        mut meddle: impl FnMut(usize, &mut Vec<u8>),
    ) -> Result<Vec<(ProcName, Claim)>, Refusal> {
        let (dialler, mut message) = Handshake::dial(DIALLER, ACCEPTOR, CLAIM, [1; 16]);
        let mut sides = [Handshake::accept(acceptor, [2; 16]), dialler];
        let mut proven = Vec::new();
        for turn in 0..4 {
            meddle(turn, &mut message);
            message = match deliver(&mut sides[turn % 2], &message, stride) {
                Step::Continue(next) => next,
                Step::Proven(next, name, claim) => {
                    proven.push((name, claim));
                    next
                }
                Step::Refused(refusal) if turn == 0 && refusal != Refusal::Foreign => {
                    refusal.encode()
                }
                Step::Refused(refusal) => return Err(refusal),
            };
        }
        Ok(proven)
    }

    #[test]
    fn both_sides_agree_however_reads_are_split() {
        for stride in 1..=LONGEST {
            let proven = shake(ACCEPTOR, stride, |_, _| ());
            assert_eq!(proven, Ok(vec![(DIALLER, CLAIM), (ACCEPTOR.name, CLAIM)]));
        }
    }

    #[test]
    fn the_dialler_learns_why_it_was_refused() {
        let refusal = |acceptor| shake(acceptor, 7, |_, _| ()).unwrap_err();
        assert_eq!(refusal(Identity { name: DIALLER, ..ACCEPTOR }), Refusal::WrongProcess);
        assert_eq!(refusal(Identity { secret: [8; 16], ..ACCEPTOR }), Refusal::WrongProcess);
        assert_eq!(refusal(Identity { filter: 6, ..ACCEPTOR }), Refusal::Filter);
        let newer = shake(ACCEPTOR, 7, |turn, message| message[6] += u8::from(turn == 1));
        assert_eq!(newer, Err(Refusal::Version(WIRE_VERSION + 1)));
    }

    #[test]
    fn no_byte_of_any_message_can_be_changed() {
        for (turn, len) in [44, 41, 48, 41].into_iter().enumerate() {
            for at in 0..len {
                let flip = |now, message: &mut Vec<u8>| {
                    if now == turn {
                        message[at] ^= 0x10;
                    }
                };
                assert!(shake(ACCEPTOR, 1, flip).is_err(), "byte {at} of message {turn}");
            }
        }
    }

    #[test]
    fn a_recorded_claim_is_of_no_use_on_another_connection() {
        let mut recorded = Vec::new();
        shake(ACCEPTOR, 9, |_, message| recorded.push(message.clone())).unwrap();
        assert!(!recorded.concat().windows(16).any(|bytes| bytes == ACCEPTOR.secret));
        let mut other = Handshake::accept(ACCEPTOR, [3; 16]);
        other.feed(&recorded[0]);
        assert_eq!(other.feed(&recorded[2]), Step::Refused(Refusal::WrongProcess));
    }

    proptest! {
        #![proptest_config(ferrule_base::seeded!())]

        #[test]
        fn junk_in_place_of_any_message_is_refused(
            junk in any::<[u8; LONGEST]>(),
            (turn, kept, stride) in (0..4usize, 0..24usize, 1..LONGEST),
        ) {
            let outcome = shake(ACCEPTOR, stride, |now, message| {
                let len = message.len();
                if now == turn {
                    message[kept..].copy_from_slice(&junk[kept..len]);
                }
            });
            prop_assert!(outcome.is_err());
        }
    }
}
