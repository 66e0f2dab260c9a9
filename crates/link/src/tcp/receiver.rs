//! The receiving side: which streams to read, and when. Only `poll` uses it.
//!
//! Streams are in an epoll set. One that brings most of the traffic is taken out and read directly,
//! which saves a system call here and a wake-up call in the sender's path.

#![forbid(unsafe_code)]

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ferrule_base::{PeerId, PeerMap, ReceiveBuffer, Token};
use ferrule_proto::tcp::resume::{Spent, Splice};
use rustc_hash::FxHashMap;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::time::Timespec;
use smallvec::SmallVec;

use super::STATS;
use super::connection::Connection;
use super::notice::Arrival;
use super::reader::{Event, Order, Pool, Reader};
use super::stream::StreamId;

/// The most streams that one poll learns of, and the most reads it makes on each.
const READY: usize = 32;
const READS: u32 = 8;
/// After this many polls in a row that found bytes on one stream alone, it is read directly.
const STREAK: u32 = 8;

pub type Streams = SmallVec<[StreamId; READY]>;

struct Input {
    peer: PeerId,
    splice: Splice<Arc<Connection>>,
    reader: Reader,
    /// It is in `unfinished`.
    is_listed: bool,
}

/// One poll's turn at a stream.
#[derive(Default)]
pub struct Turn {
    /// Those that brought bytes.
    pub reads: u32,
    is_dry: bool,
    /// A connection is spent, or bytes are missing between two.
    pub has_news: bool,
}

#[derive(Default)]
pub struct Receiver {
    inputs: FxHashMap<StreamId, Input>,
    orders: PeerMap<Order>,
    pool: Pool,
    /// The streams whose buffers may hold whole frames, which epoll knows nothing of.
    unfinished: Vec<StreamId>,
    /// Those that are to be read once more, whatever epoll says.
    again: Vec<StreamId>,
    /// The stream that is not in the epoll set.
    direct: Option<StreamId>,
    streak: (StreamId, u32),
}

impl Receiver {
    pub fn add(&mut self, set: &OwnedFd, peer: PeerId, arrival: Arrival) -> Result<(), Errno> {
        let Arrival { stream: id, connection, generation, is_new, .. } = arrival;
        if is_new {
            self.orders.get_or_insert_with(peer, Order::default);
            let (splice, reader) = Default::default();
            self.inputs.insert(id, Input { peer, splice, reader, is_listed: false });
        } else if self.direct == Some(id) {
            self.end_direct(set).map_err(|(_, error)| error)?;
        }
        // The stream may have been read to its end meanwhile.
        let Some(input) = self.inputs.get_mut(&id) else { return Ok(()) };
        watch(set, id, &connection)?;
        self.again.push(id);
        input.splice.add(connection, generation);
        Ok(())
    }

    /// The connections of a stream that are spent, and whether bytes are missing between the others.
    #[cold]
    pub fn take_news(
        &mut self,
        set: &OwnedFd,
        id: StreamId,
    ) -> (Vec<Spent<Arc<Connection>>>, bool) {
        let Some(input) = self.inputs.get_mut(&id) else { return (Vec::new(), false) };
        input.splice.spent.iter().for_each(|spent| unwatch(set, &spent.wire));
        self.direct.take_if(|direct| *direct == id && input.splice.wires().len() == 0);
        self.again.extend(input.splice.has_gap().then_some(id));
        (std::mem::take(&mut input.splice.spent), input.splice.has_gap())
    }

    /// From now on no receive buffer is written to.
    pub fn discard(&mut self) {
        self.inputs.values_mut().for_each(|input| input.reader.discard());
        self.orders.iter_mut().for_each(|(_, order)| order.discard());
    }

    /// Stops reading a stream, and returns the receive buffer that this leaves unfilled.
    pub fn remove(&mut self, set: &OwnedFd, id: StreamId) -> Option<Token> {
        let input = self.inputs.remove(&id)?;
        self.unfinished.retain(|other| *other != id);
        self.direct.take_if(|direct| *direct == id);
        let spent = input.splice.spent.iter().map(|spent| &spent.wire);
        input.splice.wires().chain(spent).for_each(|connection| unwatch(set, connection));
        input.reader.abandon()
    }

    /// Stops reading from a peer, and returns the receive buffers that this leaves unfilled.
    pub fn forget(&mut self, set: &OwnedFd, peer: PeerId) -> Vec<Token> {
        let of_peer = self.inputs.iter().filter(|(_, input)| input.peer == peer);
        let ids: Vec<_> = of_peer.map(|(id, _)| *id).collect();
        let stripes = self.orders.remove(peer).into_iter().flat_map(|order| order.abandon());
        ids.into_iter().filter_map(|id| self.remove(set, id)).chain(stripes).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.inputs.is_empty()
    }

    /// Adds the streams that are worth a turn.
    #[inline]
    pub fn find_ready(&mut self, set: &OwnedFd, ready: &mut Streams) {
        ready.extend(self.direct);
        if self.inputs.len() > ready.len() {
            let mut space = [MaybeUninit::uninit(); READY];
            if let Ok((events, _)) = epoll::wait(set, &mut space, Some(&Timespec::default())) {
                ready.extend(events.iter().map(|event| event.data.u64()));
            }
        }
        for id in self.unfinished.iter().copied().chain(std::iter::from_fn(|| self.again.pop())) {
            if !ready.contains(&id) {
                ready.push(id);
            }
        }
    }

    /// The next thing from a stream, reading if need be, or `None` when its turn is over.
    #[inline(always)]
    pub fn next(
        &mut self,
        id: StreamId,
        turn: &mut Turn,
    ) -> Result<Option<(PeerId, Event)>, Errno> {
        let Some(input) = self.inputs.get_mut(&id) else { return Ok(None) };
        let order = self.orders.get_mut(input.peer).expect("it came with the stream");
        loop {
            if input.is_listed {
                match input.reader.next(order).or(Err(Errno::PROTO))? {
                    Event::Starved => {
                        input.is_listed = false;
                        self.unfinished.retain(|other| *other != id);
                    }
                    Event::Waiting => return Ok(None),
                    event => return Ok(Some((input.peer, event))),
                }
            }
            if turn.is_dry || turn.reads == READS {
                break;
            }
            let pull = |direct: &mut _, rest: &mut _| input.splice.pull(direct, rest);
            let filled = input.reader.fill(pull, order, &mut self.pool, turn.reads > 0);
            turn.has_news |= !input.splice.spent.is_empty() || input.splice.has_gap();
            match filled {
                Err(Errno::AGAIN) => break,
                result => turn.is_dry = !result?,
            }
            turn.reads += 1;
            input.is_listed = true;
            self.unfinished.push(id);
        }
        if input.splice.wires().any(|connection| connection.has_unread()) {
            self.again.push(id);
        }
        input.reader.rest(&mut self.pool);
        Ok(None)
    }

    pub fn receive_into(&mut self, id: StreamId, buffer: ReceiveBuffer) {
        let input = self.inputs.get_mut(&id).expect("`place` does not poll");
        input.reader.receive_into(
            self.orders.get_mut(input.peer).expect("it came with the stream"),
            buffer,
        );
    }

    /// Notes that a turn brought bytes.
    #[inline]
    pub fn note(
        &mut self,
        set: &OwnedFd,
        id: StreamId,
        turn: &Turn,
    ) -> Result<(), (StreamId, Errno)> {
        STATS.system_calls.add_shared(turn.reads as usize);
        let before = if self.streak.0 == id { self.streak.1 } else { 0 };
        self.streak = (id, before.saturating_add(1));
        if self.streak.1 == STREAK && self.direct != Some(id) {
            self.end_direct(set)?;
            if let Some(input) = self.inputs.get(&id).filter(|it| it.splice.wires().len() == 1) {
                input.splice.wires().for_each(|connection| unwatch(set, connection));
                self.direct = Some(id);
            }
        }
        Ok(())
    }

    /// Puts every stream in the epoll set.
    pub fn end_direct(&mut self, set: &OwnedFd) -> Result<(), (StreamId, Errno)> {
        let Some(id) = self.direct.take() else { return Ok(()) };
        self.streak.1 = self.streak.1.min(STREAK - 1);
        let mut connections = self.inputs[&id].splice.wires();
        connections
            .try_for_each(|connection| watch(set, id, connection))
            .map_err(|error| (id, error))
    }
}

fn watch(set: &OwnedFd, id: StreamId, connection: &Connection) -> Result<(), Errno> {
    epoll::add(set, &connection.socket, EventData::new_u64(id), EventFlags::IN)
}

/// It may not be in the set.
fn unwatch(set: &OwnedFd, connection: &Connection) {
    let _ = epoll::delete(set, &connection.socket);
}
