//! The shared-memory link, between the ranks of one job on one host.
//!
//! Each rank owns a segment that holds all that is sent to it: an [`inbox`] that any rank can
//! write to, and a few [`ring`]s that busy senders take for themselves. So memory and the cost of
//! a poll do not grow with the number of ranks, and a rank that sleeps holds up only its own traffic.
//!
//! The [`transport`] carries frames over those. The [`rendezvous`] above it does puts, gets and long
//! bodies. What only speed depends on is in [`tuning`].

mod claim;
mod config;
mod endpoint;
mod fragment;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod inbox;
mod layout;
mod memory;
mod receive;
mod rendezvous;
mod ring;
pub mod segment;
mod single_copy;
#[cfg(test)]
mod tests;
mod transport;
mod tuning;
pub mod watch;

use std::sync::Arc;

pub use config::{Config, is_crowded};
use endpoint::Frame;
use ferrule_base::params::Owner;
use ferrule_base::place::{self, Distance, Place};
use ferrule_base::stats::Stats;
use ferrule_base::{Label, Outgoing, PeerId, Runtime, Shape, Sink, Transfer};
use layout::Geometry;
pub use memory::copy_non_temporal;
use once_cell::sync::OnceCell;
use rendezvous::Rendezvous;
use segment::{Domain, Name, Segment};
use single_copy::{Identity, SingleCopy};
use transport::{Neighbour, Transport};
use tuning::CpuProfile;
pub use tuning::{Gauge, Stores};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::bell::Bell;
use crate::{Link, Open};

static STATS: Stats = Stats::new("shm");
const KEY: &str = "shm";
const MAX_MESSAGE: usize = 1 << 30;

/// What a rank publishes. One without a segment publishes an empty record.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Record {
    domain: Domain,
    name: Name,
    geometry: Geometry,
    identity: Identity,
    place: Place,
    padding: u16,
}

pub struct Shm {
    /// Points into the segments, and so is dropped before them.
    layers: OnceCell<Rendezvous>,
    others: OnceCell<Vec<Segment>>,
    own: Segment,
    record: Record,
    profile: CpuProfile,
    runtime: &'static dyn Runtime,
}

impl Shm {
    fn create(runtime: &'static dyn Runtime, config: &Config) -> std::io::Result<Self> {
        segment::sweep();
        // Half is left for others, and for the ranks that have yet to start.
        let budget = segment::free_space()? / 2 / runtime.local_size();
        let (domain, geometry) =
            (segment::domain()?, config.geometry(runtime.local_size(), budget));
        let own = Segment::create(geometry)?;
        watch::sign_in(own.view);
        let identity = if config.single_copy { Identity::mine() } else { Identity::default() };
        let record =
            Record { domain, name: own.name, geometry, identity, place: place::mine(), padding: 0 };
        let (layers, others) = (OnceCell::new(), OnceCell::new());
        Ok(Self {
            layers,
            others,
            own,
            record,
            profile: config.profile(runtime.local_size()),
            runtime,
        })
    }

    /// The peer's record, if the two can share memory. Both sides decide from the same records.
    fn record_of(&self, peer: PeerId) -> Result<Record, &'static str> {
        if self.runtime.name(peer) == self.runtime.me() {
            return Ok(self.record);
        }
        if self.runtime.name(peer).job != self.runtime.me().job {
            return Err("it belongs to another job");
        }
        if !self.runtime.is_local(peer) {
            return Err("it is on another host");
        }
        let record = self.runtime.lookup(peer, KEY).unwrap_or_default();
        let record = Record::read_from_bytes(&record).map_err(|_| "it has no shared memory")?;
        if record.domain != self.record.domain {
            return Err("it has another /dev/shm, or another user");
        }
        Ok(record)
    }

    #[inline(always)]
    fn find(&self, peer: PeerId) -> Option<(&Rendezvous, usize)> {
        let layers = self.layers.get()?;
        Some((layers, layers.transport.local_rank(peer)?))
    }

    /// [`Link::try_send`] or its bulk form, or `None` for a peer that this link does not serve.
    #[inline(always)]
    pub fn try_frame(
        &self,
        peer: PeerId,
        shape: Shape,
        label: Label,
        head: &[u8],
        body: &[u8],
    ) -> Option<bool> {
        let (layers, rank) = self.find(peer)?;
        Some(layers.transport.try_send(rank, Frame { shape, label: label.to_wire(), head, body }))
    }

    /// Whether `peer` does better to get a body of `len` bytes than to be sent it.
    #[inline]
    pub fn prefers_get(&self, peer: PeerId, len: usize) -> bool {
        self.profile.origin_copies_all
            && self.find(peer).is_some_and(|(layers, rank)| layers.is_worth_single_copy(rank, len))
    }

    /// Whether this link carries the frames for `peer`.
    #[inline(always)]
    pub fn serves(&self, peer: PeerId) -> bool {
        self.find(peer).is_some()
    }
}

impl Open for Shm {
    fn stats() -> &'static Stats {
        &STATS
    }

    /// A rank that cannot have shared memory has no such link, and is reached by another.
    fn open(runtime: &'static dyn Runtime) -> Result<Vec<Self>, String> {
        let config = Config::load(runtime, Owner::MX)?;
        let link = config.shared_mem.then(|| Self::create(runtime, &config)).and_then(|created| {
            created
                .inspect_err(|error| {
                    runtime.trace(&format!("no shared memory in /dev/shm: {error}"))
                })
                .ok()
        });
        runtime.publish(KEY, link.as_ref().map_or(&[], |link| link.record.as_bytes()));
        Ok(Vec::from_iter(link))
    }

    fn start(&self, local: &[PeerId]) -> Result<(), String> {
        let records = local.iter().filter_map(|&peer| Some((peer, self.record_of(peer).ok()?)));
        let records: Vec<(PeerId, Record)> = records.collect();
        let (mut others, mut neighbours, mut me) = (Vec::new(), Vec::new(), 0);
        for (rank, &(peer, record)) in records.iter().enumerate() {
            let view = if record.name == self.own.name {
                me = rank;
                self.own.view
            } else {
                let segment = Segment::open(record.name, record.geometry).map_err(|error| {
                    format!(
                        "cannot map the shared memory of {}: {error}; check `ulimit -v`, and that \
                         nothing empties /dev/shm, or set btl_mx_shared_mem to 0",
                        self.runtime.describe(peer),
                    )
                })?;
                others.push_mut(segment).view
            };
            if view.visit() == records.len() {
                segment::unlink(record.name);
            }
            let wanted = self.record.identity.is_offered();
            let single_copy =
                SingleCopy::new(if wanted { record.identity } else { Identity::default() }, view);
            let distance = Distance::between(self.record.place, record.place);
            neighbours.push(Neighbour { peer, view, single_copy, distance });
        }
        let siblings = neighbours[..me].iter().chain(neighbours.iter().skip(me + 1));
        single_copy::admit_siblings(self.own.view, siblings.map(|each| &each.single_copy));
        self.others.get_or_init(|| others);
        let transport = Transport::new(neighbours.into(), me, self.profile);
        self.layers.get_or_init(|| Rendezvous::new(transport, self.profile));
        Ok(())
    }
}

impl Link for Shm {
    #[inline(always)]
    fn max_message(&self) -> usize {
        MAX_MESSAGE
    }

    fn reach(&self, peer: PeerId) -> Result<String, String> {
        if self.serves(peer) {
            return Ok("it shares this host's /dev/shm".into());
        }
        Err(self.record_of(peer).err().unwrap_or("it was not there at the start").into())
    }

    #[inline(always)]
    fn try_send(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        self.try_frame(peer, Shape::Message, label, head, body) == Some(true)
    }

    /// Takes a usual head and a body that share a line, if there is one thread and a ring with room.
    #[inline(always)]
    fn try_send_in_line(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        match self.layers.get() {
            Some(layers) => layers.transport.try_send_in_line(peer, label.to_wire(), head, body),
            None => false,
        }
    }

    #[inline]
    fn try_send_bulk(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        self.try_frame(peer, Shape::Bulk, label, head, body) == Some(true)
    }

    fn send(&self, peer: PeerId, frame: Outgoing) {
        let (layers, rank) = self.find(peer).expect("frames go only to peers that are reached");
        layers.send(rank, frame.into());
    }

    fn send_ack(&self, peer: PeerId, frame: Outgoing) {
        let (layers, rank) = self.find(peer).expect("frames go only to peers that are reached");
        layers.transport.send_ack(rank, frame.into());
    }

    #[inline(always)]
    fn poll<S: Sink>(&self, sink: &S) -> usize {
        let Some(layers) = self.layers.get() else { return 0 };
        layers.poll(sink)
    }

    fn own_bell(self: Arc<Self>) -> Option<Bell> {
        // SAFETY: the word lies in the link's own segment, where all use it atomically.
        Some(unsafe { Bell::within(self.own.view.bell().span().start().cast(), self) })
    }

    fn will_ring(&self) -> bool {
        self.layers.get().is_none_or(Rendezvous::is_idle)
    }

    fn transfer(&self, peer: PeerId, transfer: Transfer) -> Result<(), Transfer> {
        let Some((layers, rank)) = self.find(peer) else { return Err(transfer) };
        layers.transfer(rank, transfer)
    }

    fn has_closed(&self, peer: PeerId) -> bool {
        self.find(peer).is_some_and(|(layers, rank)| layers.transport.has_closed(rank))
    }

    fn is_drained(&self) -> bool {
        self.layers.get().is_none_or(Rendezvous::is_drained)
    }

    fn dump(&self, peer: Option<PeerId>) -> String {
        self.layers
            .get()
            .map(|it| it.dump() + &it.transport.dump(self.runtime, peer))
            .unwrap_or_default()
    }
}

impl Drop for Shm {
    /// The name is left only if some rank never mapped the segment.
    fn drop(&mut self) {
        watch::sign_out(self.own.view);
        segment::unlink(self.own.name);
    }
}
