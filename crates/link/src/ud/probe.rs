//! Tells a peer that is gone from one that is computing.
//!
//! Each process listens on a TCP port, which its kernel answers for as long as the process exists.
//! No data is ever sent there. The process closes such connections when it polls, which shows that
//! it would have answered a datagram too.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use ferrule_base::PeerId;
use ferrule_proto::reliable::Micros;
use rustc_hash::FxHashMap;
use socket2::Socket;
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::net::{self, Listeners, Scope};

/// The peers that are probed at one time, which bounds the descriptors in use.
const AT_ONCE: usize = 4;
/// Longer than the 3 s in which a kernel finds a neighbour unreachable.
const PATIENCE: Micros = 5_000_000;
/// The pause between probes of one peer.
const INTERVAL: Micros = 2_000_000;
/// A peer that polls at so many probes in a row, and that no datagram has ever reached, is cut off.
const UNHEARD_POLLS: u8 = 12;
const CUT_OFF: &str = "it is in MPI and answers no datagram; check the fabric and its filters (on EFA, \
                       the security group), or choose another link";

/// Where a process listens. All zero if it does not.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ProbeAddress {
    /// Equal for processes that share a network stack, and zero if that is not known.
    stack: U64,
    port: U16,
    /// IPv4 is mapped into IPv6.
    addresses: [[u8; 16]; 3],
}

impl ProbeAddress {
    /// The addresses to try from a process behind `own`, whose host has the addresses `local`.
    pub fn addresses(&self, own: &Self, local: &[IpAddr]) -> Vec<SocketAddr> {
        let mut ips: Vec<_> = self.addresses.map(|ip| Ipv6Addr::from(ip).to_canonical()).into();
        // An address that both hosts have, such as a container bridge's, would refuse for this one.
        ips.retain(|ip| !ip.is_unspecified() && !ip.is_loopback() && !local.contains(ip));
        if self.stack == own.stack && self.stack != 0 {
            ips = vec![Ipv4Addr::LOCALHOST.into()];
        }
        let port = self.port.get();
        ips.into_iter().filter(|_| port != 0).map(|ip| SocketAddr::new(ip, port)).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Answer {
    Accepted,
    Refused,
    /// The host is down, or a firewall says so.
    Unreachable,
    /// No answer, or a fault on this side such as a lack of descriptors.
    Unknown,
}

impl From<io::Error> for Answer {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::ConnectionRefused => Self::Refused,
            ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => Self::Unreachable,
            _ => Self::Unknown,
        }
    }
}

/// What the answers of all of a peer's addresses prove. `proven` says that they accepted before.
fn evidence(answers: &[Answer], proven: bool) -> Option<&'static str> {
    if answers.iter().any(|answer| matches!(answer, Answer::Accepted | Answer::Unknown)) {
        None
    } else if answers.contains(&Answer::Refused) {
        Some(
            "its process has ended, as its host refuses the TCP port that it listened on; look \
             for that rank's own error, or if a firewall refuses for it set btl_ofud_probe to 0",
        )
    } else {
        proven.then_some("its host can no longer be reached; check that host and its network")
    }
}

/// A connection on its way to one address, or how that went and the connection if it was made.
struct Knock(SocketAddr, Result<Socket, Answer>, Option<Socket>);

impl Knock {
    fn new(address: SocketAddr) -> Self {
        Self(address, net::dial(address).map_err(Answer::from), None)
    }

    fn answer(&mut self) -> Option<Answer> {
        if let Ok(socket) = &self.1 {
            // A reset leaves nothing in TIME_WAIT. Should this fail, the close is only slower.
            let _ = socket.set_linger(Some(Duration::ZERO));
            let answer = match socket.take_error() {
                Ok(Some(error)) | Err(error) => error.into(),
                Ok(None) => socket.peer_addr().ok().map(|_| Answer::Accepted)?,
            };
            self.2 = std::mem::replace(&mut self.1, Err(answer)).ok();
        }
        self.1.as_ref().err().copied()
    }
}

struct Suspect {
    addresses: Vec<SocketAddr>,
    /// It owes no answer, so one probe without evidence clears it.
    routine: bool,
    /// `addresses` is the one that has accepted.
    proven: bool,
    /// The last probe found it gone. A second must agree, so that a farewell has time to arrive.
    failed: bool,
    /// When the running probe is given up, or the next one may start.
    due: Micros,
    /// The last probe's connection, and how many in a row the peer has closed.
    witness: Option<Socket>,
    polls: u8,
}

/// This process's listener, and the probes of its silent peers.
pub struct Prober {
    pub probe_address: ProbeAddress,
    listener: Option<Listeners>,
    local: Vec<IpAddr>,
    suspects: FxHashMap<PeerId, Suspect>,
    waiting: VecDeque<PeerId>,
    running: Vec<(PeerId, Vec<Knock>)>,
}

impl Prober {
    /// One that peers cannot probe.
    pub fn closed() -> Self {
        Self {
            probe_address: ProbeAddress::new_zeroed(),
            listener: None,
            local: Vec::new(),
            suspects: FxHashMap::default(),
            waiting: VecDeque::new(),
            running: Vec::new(),
        }
    }

    /// Starts to listen on the addresses of `scope`. `preferred` is published ahead of the others.
    pub fn open(scope: &Scope, preferred: Option<IpAddr>) -> io::Result<Self> {
        let local = net::interfaces()?.iter().map(|it| it.net.addr()).collect();
        let mut chosen = scope.chosen.clone();
        chosen.sort_by_key(|&ip| (Some(ip) != preferred, ip.is_ipv6()));
        let listener = Listeners::open(scope, 0..=0)?;
        let stack = net::stack_id().unwrap_or(0).into();
        let mut probe_address =
            ProbeAddress { stack, port: listener.port.into(), ..ProbeAddress::new_zeroed() };
        for (slot, ip) in probe_address.addresses.iter_mut().zip(chosen) {
            *slot = match ip {
                IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
                IpAddr::V6(v6) => v6.octets(),
            };
        }
        Ok(Self { probe_address, listener: Some(listener), local, ..Self::closed() })
    }

    /// Lets the process behind `probe_address` probe this one, if it cannot over loopback.
    pub fn admit(&self, probe_address: &ProbeAddress) -> io::Result<()> {
        let is_near = probe_address.stack == self.probe_address.stack && probe_address.stack != 0;
        self.listener.iter().filter(|_| !is_near).try_for_each(|it| it.widen().map(drop))
    }

    /// Starts to probe `peer`, unless that is already being done or this process does not listen.
    pub fn suspect(
        &mut self,
        peer: PeerId,
        routine: bool,
        probe_address: impl FnOnce() -> Option<ProbeAddress>,
    ) {
        if let Some(suspect) = self.suspects.get_mut(&peer) {
            suspect.routine &= routine;
        } else if self.listener.is_some() {
            let addresses = probe_address()
                .map_or(Vec::new(), |it| it.addresses(&self.probe_address, &self.local));
            let suspect = Suspect {
                addresses,
                routine,
                proven: false,
                failed: false,
                due: 0,
                witness: None,
                polls: 0,
            };
            self.suspects.insert(peer, suspect);
            self.waiting.push_back(peer);
        }
    }

    /// Advances the probes of the peers that are still silent, given whether their probe is routine.
    /// Returns those that are gone.
    pub fn advance(
        &mut self,
        now: Micros,
        is_silent: impl Fn(PeerId, bool) -> bool,
        is_unreached: impl Fn(PeerId) -> bool,
    ) -> Vec<(PeerId, &'static str)> {
        for listener in self.listener.iter().flat_map(Listeners::sockets) {
            std::iter::from_fn(|| listener.accept().ok()).take(64).for_each(drop);
        }
        self.suspects.retain(|&peer, suspect| is_silent(peer, suspect.routine));
        self.waiting.retain(|peer| self.suspects.contains_key(peer));
        let mut gone = Vec::new();
        let mut witnesses = self.suspects.values().filter(|it| it.witness.is_some()).count();
        self.running.retain_mut(|(peer, knocks)| {
            let Some(suspect) = self.suspects.get_mut(peer) else { return false };
            let late = (now >= suspect.due).then_some(Answer::Unknown);
            let answers: Vec<_> = knocks.iter_mut().map(|knock| knock.answer().or(late)).collect();
            if let Some(at) = answers.iter().position(|&it| it == Some(Answer::Accepted)) {
                (suspect.addresses, suspect.proven) = (vec![knocks[at].0], true);
                let last = suspect.witness.take();
                let has_polled =
                    last.as_ref().is_some_and(|mut it| matches!(it.read(&mut [0]), Ok(0)));
                suspect.polls = if has_polled { suspect.polls.saturating_add(1) } else { 0 };
                if is_unreached(*peer) && (last.is_some() || witnesses < AT_ONCE) {
                    suspect.witness = knocks[at].2.take();
                    witnesses += usize::from(last.is_none());
                    gone.extend((suspect.polls == UNHEARD_POLLS).then_some((*peer, CUT_OFF)));
                }
            } else if answers.contains(&None) {
                return true;
            }
            let cause =
                evidence(&answers.into_iter().flatten().collect::<Vec<_>>(), suspect.proven);
            gone.extend(cause.filter(|_| suspect.failed).map(|cause| (*peer, cause)));
            suspect.failed = cause.is_some();
            suspect.due = now + if suspect.failed { INTERVAL / 4 } else { INTERVAL };
            if suspect.routine && !suspect.failed {
                self.suspects.remove(peer);
            } else {
                self.waiting.push_back(*peer);
            }
            false
        });
        while self.running.len() < AT_ONCE
            && let Some(at) = self.waiting.iter().position(|peer| self.suspects[peer].due <= now)
            && let Some(peer) = self.waiting.remove(at)
            && let Some(suspect) = self.suspects.get_mut(&peer)
        {
            suspect.due = now + PATIENCE;
            self.running.push((peer, suspect.addresses.iter().copied().map(Knock::new).collect()));
        }
        gone
    }
}

#[cfg(test)]
mod tests {
    use super::Answer::*;
    use super::*;

    fn on_loopback() -> Prober {
        let scope = Scope { loopback: Some(Ipv4Addr::LOCALHOST.into()), ..Scope::default() };
        Prober::open(&scope, None).unwrap()
    }

    #[test]
    fn only_a_definite_no_from_every_address_is_evidence() {
        assert!(evidence(&[Refused, Unreachable], false).is_some());
        assert!(evidence(&[Unreachable], true).is_some());
        for answers in [&[Refused, Accepted][..], &[Refused, Unknown], &[Unreachable], &[]] {
            assert_eq!(evidence(answers, false), None, "{answers:?}");
        }
    }

    #[test]
    fn an_address_that_this_host_has_too_is_not_tried() {
        let [bridge, other] = [[172, 17, 0, 1], [10, 0, 0, 2]].map(Ipv4Addr::from);
        let addresses =
            [bridge.to_ipv6_mapped().octets(), other.to_ipv6_mapped().octets(), [0; 16]];
        let probe_address = ProbeAddress { stack: 0.into(), port: 9.into(), addresses };
        assert_eq!(
            probe_address.addresses(&ProbeAddress::new_zeroed(), &[bridge.into()]),
            [(other, 9).into()]
        );
    }

    #[test]
    fn a_process_counts_as_gone_once_its_listener_has_closed() {
        let [mut prober, peer] = [(); 2].map(|()| on_loopback());
        // The peer computes: it accepts nothing, and its backlog soon overflows.
        peer.listener.as_ref().unwrap().sockets()[0].listen(1).unwrap();
        prober.suspect(PeerId(1), false, || Some(peer.probe_address));
        let mut now = 0;
        let mut verdict = |rounds| {
            (0..rounds).find_map(|_| {
                std::thread::sleep(Duration::from_millis(1));
                now += INTERVAL / 2;
                prober.advance(now, |_, _| true, |_| true).pop()
            })
        };
        assert_eq!(verdict(60), None);
        drop(peer);
        assert_eq!(verdict(10_000).map(|gone| gone.0), Some(PeerId(1)));
    }

    #[test]
    fn a_peer_that_polls_and_that_no_datagram_has_reached_is_cut_off() {
        for (is_unreached, expected) in [(true, Some(CUT_OFF)), (false, None)] {
            let [mut prober, mut peer] = [(); 2].map(|()| on_loopback());
            prober.suspect(PeerId(1), false, || Some(peer.probe_address));
            let verdict = (0..200).find_map(|round| {
                peer.advance(0, |_, _| false, |_| false);
                std::thread::sleep(Duration::from_millis(1));
                prober.advance(round * INTERVAL / 2, |_, _| true, |_| is_unreached).pop()
            });
            assert_eq!(verdict.map(|gone| gone.1), expected);
        }
    }

    #[test]
    fn a_routine_probe_ends_with_the_first_good_answer() {
        let [mut prober, peer] = [(); 2].map(|()| on_loopback());
        prober.suspect(PeerId(1), true, || Some(peer.probe_address));
        let cleared = (0..10_000).any(|_| {
            std::thread::sleep(Duration::from_millis(1));
            assert_eq!(prober.advance(0, |_, _| true, |_| true), []);
            prober.suspects.is_empty()
        });
        assert!(cleared && prober.waiting.is_empty() && prober.running.is_empty());
    }
}
