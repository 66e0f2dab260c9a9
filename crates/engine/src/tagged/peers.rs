//! What is kept for each peer in use, and for each communicator.

use std::ptr::NonNull;
use std::sync::Arc;

use ferrule_base::sync::{Lock, Published};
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

/// What tells a communicator from all others, on each of its ranks.
#[derive(Clone, Copy)]
pub enum Context {
    /// Open MPI reuses an index while messages for its last owner may still be on their way.
    Index { index: u32, generation: u32 },
    /// The id of one whose index differs between its ranks.
    Extended([u64; 2]),
}

/// A communicator.
pub struct Comm {
    /// The context, as match bits.
    bits: u64,
    /// This process's rank, as header data.
    header: u64,
    /// By rank in the remote group; null until first use.
    peers: Box<[Published<Peer>]>,
    /// What `peers` points into.
    table: Arc<Lock<Peers>>,
}

impl Comm {
    pub(super) fn new(table: Arc<Lock<Peers>>, context: u32, rank: u32, size: usize) -> Self {
        // SAFETY: zero bytes are a null pointer. Pages of ranks never talked to stay untouched.
        let peers = unsafe { Box::new_zeroed_slice(size).assume_init() };
        Self { bits: wire::context_bits(context), header: wire::rank_header(rank), peers, table }
    }

    pub fn context(&self) -> u32 {
        (self.bits >> 32) as u32
    }

    /// The peer of that rank, if it has been remembered.
    #[inline(always)]
    pub fn peer(&self, rank: i32) -> Option<&Peer> {
        let peer = self.peers.get(rank as usize)?.get();
        // SAFETY: it is null or came from `remember`, and the table keeps its peers in place.
        unsafe { peer.as_ref() }
    }

    pub(super) fn remember(&self, rank: i32, process: Process, budget: &Budget) -> &Peer {
        self.peers[rank as usize].set(self.table.lock().find_or_add(process, budget).as_ptr());
        self.peer(rank).expect("it was just set")
    }

    #[inline(always)]
    pub(super) fn envelope(&self, to: &Peer, tag: i32, length: usize) -> Envelope {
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
