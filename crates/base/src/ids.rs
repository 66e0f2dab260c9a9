//! The names of processes, and a table by peer.

#![forbid(unsafe_code)]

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
