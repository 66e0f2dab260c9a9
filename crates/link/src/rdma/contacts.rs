//! First contact: each peer's ways are tried in turn while its frames are held, and the first that
//! works serves it for good. So frames keep their order, whatever way they end up on.

use std::collections::VecDeque;

use ferrule_base::{Outgoing, PeerId};
use rustc_hash::FxHashMap;

/// A link to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// This rank's port, and the peer's, by their places among those that each has published.
    Rc {
        rail: u8,
        partner: u8,
    },
    Ud {
        rail: u8,
    },
    Tcp,
}

/// How a link stands with a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Contact {
    Pending,
    Made,
    /// One of the two has spent its budget for connections.
    Full,
    /// With the cause, for the user.
    Failed(String),
}

pub trait Links {
    /// Starts to reach `peer` that way, unless it has been asked before.
    fn contact(&self, way: Way, peer: PeerId) -> Contact;

    fn send(&self, way: Way, peer: PeerId, frame: Outgoing, is_ack: bool);

    /// `way` stands in for one that failed.
    fn fell_back(&self, way: Way, cause: &str);
}

struct Attempt {
    ways: VecDeque<Way>,
    held: Vec<(Outgoing, bool)>,
    failure: Option<String>,
}

#[derive(Default)]
pub struct Contacts {
    /// By peer.
    settled: Vec<Option<Way>>,
    unsettled: FxHashMap<PeerId, Attempt>,
    /// Those of them that somebody waits for.
    trying: Vec<PeerId>,
}

impl Contacts {
    #[inline(always)]
    pub fn way(&self, peer: PeerId) -> Option<Way> {
        *self.settled.get(peer.0 as usize)?
    }

    pub fn knows(&self, peer: PeerId) -> bool {
        self.way(peer).is_some() || self.unsettled.contains_key(&peer)
    }

    /// Gives a new peer its ways, the best first and at least one.
    pub fn plan(&mut self, peer: PeerId, ways: Vec<Way>) {
        if !self.knows(peer) {
            let attempt = Attempt { ways: ways.into(), held: Vec::new(), failure: None };
            self.unsettled.insert(peer, attempt);
        }
    }

    /// The way to a peer that has a plan, or `None` while contact is being made.
    pub fn pursue(&mut self, links: &impl Links, peer: PeerId) -> Option<Way> {
        if self.way(peer).is_none() && !self.trying.contains(&peer) && !self.settle(links, peer) {
            self.trying.push(peer);
        }
        self.way(peer)
    }

    /// Sends or holds a frame for a peer that has a plan.
    pub fn send(&mut self, links: &impl Links, peer: PeerId, frame: Outgoing, is_ack: bool) {
        match self.pursue(links, peer) {
            Some(way) => links.send(way, peer, frame, is_ack),
            None => self.unsettled.get_mut(&peer).expect("a plan").held.push((frame, is_ack)),
        }
    }

    /// Goes on with the contacts under way, and returns how many were made.
    pub fn advance(&mut self, links: &impl Links) -> usize {
        let mut trying = std::mem::take(&mut self.trying);
        let before = trying.len();
        trying.retain(|&peer| !self.settle(links, peer));
        self.trying = trying;
        before - self.trying.len()
    }

    pub fn is_idle(&self) -> bool {
        self.trying.is_empty()
    }

    /// The peers that are being tried, each with the number of its frames.
    pub fn held(&self) -> impl Iterator<Item = (PeerId, usize)> {
        self.trying.iter().map(|peer| (*peer, self.unsettled[peer].held.len()))
    }

    /// The last way is not tried first: it gets the frames, and says so itself if it loses the peer.
    fn settle(&mut self, links: &impl Links, peer: PeerId) -> bool {
        let Attempt { ways, failure, .. } = self.unsettled.get_mut(&peer).expect("a plan");
        while ways.len() > 1 {
            match links.contact(ways[0], peer) {
                Contact::Pending => return false,
                Contact::Made => break,
                Contact::Full => _ = ways.pop_front(),
                Contact::Failed(cause) => {
                    failure.get_or_insert(cause);
                    // Datagrams would take the same path, and cannot tell silence from computing.
                    ways.pop_front();
                    if ways.contains(&Way::Tcp) {
                        ways.retain(|way| !matches!(way, Way::Ud { .. }));
                    }
                }
            }
        }
        let Attempt { ways, held, failure } = self.unsettled.remove(&peer).expect("a plan");
        let index = peer.0 as usize;
        self.settled.resize(self.settled.len().max(index + 1), None);
        self.settled[index] = Some(ways[0]);
        failure.inspect(|cause| links.fell_back(ways[0], cause));
        held.into_iter().for_each(|(frame, is_ack)| links.send(ways[0], peer, frame, is_ack));
        true
    }
}
