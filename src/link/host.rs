//! What a link needs from the process around it: names, published records and messages.

#![forbid(unsafe_code)]

use crate::params::Source;

/// Raised whenever a frame, a record or the shared-memory layout changes.
pub const WIRE_VERSION: u16 = 3;

/// A process's name across jobs. A rank alone is no identity once jobs spawn or connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(C)]
pub struct ProcName {
    pub job: u32,
    pub rank: u32,
}

/// A small number for a peer, given out in order of first use. All links share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PeerId(pub u32);

/// The process that a link runs in. Parameters and warnings come through [`Source`].
///
/// Only threads that are inside an MPI call use it. None of its methods calls back into a link.
pub trait Host: Source + Sync {
    fn me(&self) -> ProcName;

    /// The id of `name`, made at first use and never reused.
    fn peer(&self, name: ProcName) -> PeerId;

    fn name(&self, peer: PeerId) -> ProcName;

    /// The peer in words, such as "rank 3 on node7".
    fn describe(&self, peer: PeerId) -> String;

    /// Whether the launcher put `peer` on this host.
    fn is_local(&self, peer: PeerId) -> bool;

    /// The ranks of this job on this host, this one included.
    fn local_size(&self) -> usize;

    /// The ranks of this job.
    fn job_size(&self) -> usize;

    /// Whether no rank of this job can have closed in good order yet, as it would wait for this one.
    fn holds_back_job(&self) -> bool {
        false
    }

    /// Publishes a record. It reaches peers only if called from [`Open::open`](super::Open::open).
    fn publish(&self, key: &str, record: &[u8]);

    /// What `peer` published. It may block for the launcher, but never for the peer.
    ///
    /// A record of another [`WIRE_VERSION`] ends the job with a message.
    fn lookup(&self, peer: PeerId, key: &str) -> Option<Vec<u8>>;

    /// Prints a line if the user asked for verbose output.
    fn trace(&self, message: &str);

    /// Has `released` called with the address and length of memory that is about to be unmapped,
    /// for the rest of the process's life. It runs inside `free` or `munmap`, on any thread, and
    /// must not allocate.
    ///
    /// Returns false if that cannot be had, or `mpi_leave_pinned` is 0: then cache nothing.
    fn watch_memory(&self, released: fn(usize, usize)) -> bool;
}

/// State for each peer in use. Entries never move, and an unused id costs a pointer.
pub struct PeerMap<T>(Vec<Option<Box<T>>>);

impl<T> PeerMap<T> {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    #[inline(always)]
    pub fn get(&self, peer: PeerId) -> Option<&T> {
        self.0.get(peer.0 as usize)?.as_deref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, peer: PeerId) -> Option<&mut T> {
        self.0.get_mut(peer.0 as usize)?.as_deref_mut()
    }

    pub fn get_or_insert_with(&mut self, peer: PeerId, make: impl FnOnce() -> T) -> &mut T {
        let index = peer.0 as usize;
        if index >= self.0.len() {
            self.0.resize_with(index + 1, || None);
        }
        self.0[index].get_or_insert_with(|| Box::new(make()))
    }

    pub fn remove(&mut self, peer: PeerId) -> Option<Box<T>> {
        self.0.get_mut(peer.0 as usize)?.take()
    }

    pub fn iter(&self) -> impl Iterator<Item = (PeerId, &T)> {
        (0..).zip(&self.0).filter_map(|(id, entry)| Some((PeerId(id), entry.as_deref()?)))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (PeerId, &mut T)> {
        (0..).zip(&mut self.0).filter_map(|(id, entry)| Some((PeerId(id), entry.as_deref_mut()?)))
    }
}

impl<T> Default for PeerMap<T> {
    fn default() -> Self {
        Self::new()
    }
}
