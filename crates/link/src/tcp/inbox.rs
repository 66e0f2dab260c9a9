//! The receiving side: which lanes to read, and when. Only `poll` uses it.
//!
//! Lanes are in an epoll set. One that brings most of the traffic is taken out and read directly,
//! which saves a system call here and a wake-up call in the sender's path.

#![forbid(unsafe_code)]

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ferrule_base::{PeerId, PeerMap, ReceiveBuffer, Token};
use rustc_hash::FxHashMap;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::time::Timespec;
use smallvec::SmallVec;
use socket2::Socket;

use super::STATS;
use super::lane::LaneId;
use super::reader::{Event, Order, Pool, Reader};

/// The most lanes that one poll learns of, and the most reads it makes on each.
const READY: usize = 32;
const READS: u32 = 8;
/// After this many polls in a row that found bytes on one lane alone, it is read directly.
const STREAK: u32 = 8;

pub type Lanes = SmallVec<[LaneId; READY]>;

struct Inlet {
    peer: PeerId,
    socket: Arc<Socket>,
    reader: Reader,
    /// It is in `unfinished`.
    is_listed: bool,
}

/// One poll's turn at a lane.
#[derive(Default)]
pub struct Turn {
    /// Those that brought bytes.
    pub reads: u32,
    is_dry: bool,
}

#[derive(Default)]
pub struct Inbox {
    inlets: FxHashMap<LaneId, Inlet>,
    orders: PeerMap<Order>,
    pool: Pool,
    /// The lanes whose buffers may hold whole frames, which epoll knows nothing of.
    unfinished: Vec<LaneId>,
    /// The lane that is not in the epoll set.
    direct: Option<LaneId>,
    streak: (LaneId, u32),
}

impl Inbox {
    pub fn add(
        &mut self,
        set: &OwnedFd,
        id: LaneId,
        peer: PeerId,
        socket: Arc<Socket>,
    ) -> Result<(), Errno> {
        watch(set, id, &socket)?;
        self.orders.get_or_insert_with(peer, Order::default);
        self.inlets.insert(id, Inlet { peer, socket, reader: Reader::default(), is_listed: false });
        Ok(())
    }

    /// Stops reading a lane, and returns the receive buffer that this leaves unfilled.
    pub fn remove(&mut self, set: &OwnedFd, id: LaneId) -> Option<Token> {
        let inlet = self.inlets.remove(&id)?;
        self.unfinished.retain(|other| *other != id);
        if self.direct.take_if(|direct| *direct == id).is_none() {
            let _ = epoll::delete(set, &inlet.socket);
        }
        inlet.reader.abandon()
    }

    /// Stops reading from a peer, and returns the receive buffers that this leaves unfilled.
    pub fn forget(&mut self, set: &OwnedFd, peer: PeerId) -> Vec<Token> {
        let of_peer = self.inlets.iter().filter(|(_, inlet)| inlet.peer == peer);
        let ids: Vec<_> = of_peer.map(|(id, _)| *id).collect();
        let stripes = self.orders.remove(peer).into_iter().flat_map(|order| order.abandon());
        ids.into_iter().filter_map(|id| self.remove(set, id)).chain(stripes).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.inlets.is_empty()
    }

    /// Adds the lanes that are worth a turn.
    #[inline]
    pub fn find_ready(&self, set: &OwnedFd, ready: &mut Lanes) {
        ready.extend(self.direct);
        if self.inlets.len() > ready.len() {
            let mut space = [MaybeUninit::uninit(); READY];
            if let Ok((events, _)) = epoll::wait(set, &mut space, Some(&Timespec::default())) {
                ready.extend(events.iter().map(|event| event.data.u64()));
            }
        }
        for id in &self.unfinished {
            if !ready.contains(id) {
                ready.push(*id);
            }
        }
    }

    /// The next thing from a lane, reading if need be, or `None` when its turn is over.
    #[inline(always)]
    pub fn next(&mut self, id: LaneId, turn: &mut Turn) -> Result<Option<(PeerId, Event)>, Errno> {
        let Some(inlet) = self.inlets.get_mut(&id) else { return Ok(None) };
        let order = self.orders.get_mut(inlet.peer).expect("it came with the lane");
        loop {
            if inlet.is_listed {
                match inlet.reader.next(order).or(Err(Errno::PROTO))? {
                    Event::Starved => {
                        inlet.is_listed = false;
                        self.unfinished.retain(|other| *other != id);
                    }
                    Event::Waiting => return Ok(None),
                    event => return Ok(Some((inlet.peer, event))),
                }
            }
            if turn.is_dry || turn.reads == READS {
                break;
            }
            match inlet.reader.fill(&*inlet.socket, order, &mut self.pool, turn.reads > 0) {
                Err(Errno::AGAIN) => break,
                result => turn.is_dry = !result?,
            }
            turn.reads += 1;
            inlet.is_listed = true;
            self.unfinished.push(id);
        }
        inlet.reader.rest(&mut self.pool);
        Ok(None)
    }

    pub fn receive_into(&mut self, id: LaneId, buffer: ReceiveBuffer) {
        let inlet = self.inlets.get_mut(&id).expect("`place` does not poll");
        inlet
            .reader
            .receive_into(self.orders.get_mut(inlet.peer).expect("it came with the lane"), buffer);
    }

    /// Notes that a turn brought bytes.
    #[inline]
    pub fn note(&mut self, set: &OwnedFd, id: LaneId, turn: &Turn) -> Result<(), (LaneId, Errno)> {
        STATS.system_calls.add_shared(turn.reads as usize);
        let before = if self.streak.0 == id { self.streak.1 } else { 0 };
        self.streak = (id, before.saturating_add(1));
        if self.streak.1 == STREAK && self.direct != Some(id) {
            self.end_direct(set)?;
            let inlet = self.inlets.get(&id);
            self.direct =
                inlet.and_then(|inlet| epoll::delete(set, &inlet.socket).ok()).map(|()| id);
        }
        Ok(())
    }

    /// Puts every lane in the epoll set.
    pub fn end_direct(&mut self, set: &OwnedFd) -> Result<(), (LaneId, Errno)> {
        let Some(id) = self.direct.take() else { return Ok(()) };
        self.streak.1 = self.streak.1.min(STREAK - 1);
        watch(set, id, &self.inlets[&id].socket).map_err(|error| (id, error))
    }
}

fn watch(set: &OwnedFd, id: LaneId, socket: &Socket) -> Result<(), Errno> {
    epoll::add(set, socket, EventData::new_u64(id), EventFlags::IN)
}
