//! What the MTL keeps for each peer in use, and for each communicator.

use std::ptr::NonNull;
use std::sync::Arc;

use ferrule_base::sync::Published;
use rustc_hash::FxHashMap;

use super::credit::{Account, Budget};
use super::wire;
use crate::portals::{Envelope, Process, Selector};

pub struct Peer {
    pub(super) process: Process,
    pub(super) account: Account,
}

/// Peers never move or leave, so communicators and requests point at them.
#[derive(Default)]
pub struct Peers(FxHashMap<Process, Arc<Peer>>);

impl Peers {
    pub fn contains(&self, process: Process) -> bool {
        self.0.contains_key(&process)
    }

    pub fn find_or_add(&mut self, process: Process, budget: &Budget) -> NonNull<Peer> {
        let new = || Peer { process, account: budget.open_account() }.into();
        NonNull::from(&**self.0.entry(process).or_insert_with(new))
    }
}

/// A communicator. It must not outlive the MTL whose peers it remembers.
pub struct Comm {
    /// The context, as match bits.
    bits: u64,
    /// This process's rank, as header data.
    header: u64,
    /// By rank in the remote group; null until first use.
    peers: Box<[Published<Peer>]>,
}

impl Comm {
    pub fn new(context: u32, rank: u32, size: usize) -> Self {
        // SAFETY: zero bytes are a null pointer. Pages of ranks never talked to stay untouched.
        let peers = unsafe { Box::new_zeroed_slice(size).assume_init() };
        Self { bits: wire::context_bits(context), header: wire::rank_header(rank), peers }
    }

    pub fn context(&self) -> u32 {
        (self.bits >> 32) as u32
    }

    /// The peer of that rank, if it has been remembered.
    #[inline(always)]
    pub fn peer(&self, rank: i32) -> Option<&Peer> {
        let peer = self.peers.get(rank as usize)?.get();
        // SAFETY: it is null or came from `remember`, and the MTL outlives the communicator.
        unsafe { peer.as_ref() }
    }

    pub fn remember(&self, rank: i32, peer: &Peer) {
        self.peers[rank as usize].set(peer);
    }

    #[inline(always)]
    pub fn envelope(&self, to: &Peer, tag: i32, length: usize) -> Envelope {
        let bits = self.bits | wire::tag_bits(tag);
        Envelope { process: to.process, bits, header: self.header | length as u64 }
    }

    /// Selects messages from a peer and with a tag, where `None` is any.
    #[inline(always)]
    pub fn selector(&self, from: Option<&Peer>, tag: Option<i32>) -> Selector {
        let source = from.map_or(Process::ANY, |peer| peer.process);
        let selector = Selector::new(source, self.bits | wire::tag_bits(tag.unwrap_or(0)));
        if tag.is_some() { selector } else { selector.any_tag() }
    }
}
