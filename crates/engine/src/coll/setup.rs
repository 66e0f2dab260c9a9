//! How the ranks of a communicator become a [`Team`], by messages alone.

#![forbid(unsafe_code)]

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::board::{Board, Memory};
use super::cost::{self, Exchange, SMALLEST_FRAGMENT};
use super::data::Op;
use super::host::Host;
use super::layout::Layout;
use super::network::{Leaders, Network, Transfers, all};
use super::team::Team;
use super::tree::{self, ANYWHERE, FAN, Place};

/// What a rank tells all others.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Offer {
    /// Equal for ranks that can share memory.
    pub host: u64,
    /// Random and not 0. That of rank 0 names the team.
    pub nonce: u64,
    /// The name of an earlier team of this size, in which it had this rank and which it still has.
    pub spare: u64,
    /// The longest fragment for which it has memory, or 0.
    pub fragment: u32,
    pub place: Place,
    pub is_crowded: u8,
    /// It asks that any number of ranks read each other directly.
    pub is_flat: u8,
    pub unused: [u8; 4],
}

pub type Name = [u8; 16];

/// Where a rank gets the memory that it shares with its host. Sections lie `stride` apart.
pub trait Store {
    type Memory: Memory;

    fn stride(&self, section: usize) -> usize;
    fn create(&mut self, size: usize) -> Option<Name>;
    /// Maps what this or another rank created, and has memory put behind the bytes of `own`.
    fn map(&mut self, name: Name, size: usize, own: std::ops::Range<usize>)
    -> Option<Self::Memory>;
    /// A word by which the others can tell whether this process lives.
    fn signature(&self) -> u64;
}

/// What all ranks have offered.
pub struct Offers {
    all: Vec<Offer>,
    me: usize,
}

fn everyone<N>(network: &N, ranks: usize, me: usize) -> Leaders<'_, N, impl Fn(usize) -> usize> {
    Leaders { network, hosts: ranks, me, rank_of: |rank| rank }
}

impl Offers {
    pub async fn trade(network: &impl Network, ranks: usize, me: usize, own: Offer) -> Self {
        let mut all = vec![own; ranks];
        let end = |count| count * size_of::<Offer>();
        everyone(network, ranks, me).allgather(all.as_mut_bytes(), end).await;
        all.rotate_right(me);
        Self { all, me }
    }

    pub fn name(&self) -> u64 {
        self.all[0].nonce
    }

    /// Whether every rank has the same earlier team, which can then go on.
    pub fn agree_on_spare(&self) -> bool {
        self.all.iter().all(|offer| offer.spare != 0 && offer.spare == self.all[0].spare)
    }

    /// Makes the team. If any rank lacks memory, all are taken to be alone on their hosts.
    pub async fn form<S: Store>(&self, network: &impl Network, store: &mut S) -> Team<S::Memory> {
        let fragment = self.all.iter().map(|offer| offer.fragment as usize).min().unwrap_or(0);
        let homes: Vec<_> = self.all.iter().map(|offer| (Some(offer.host), offer.place)).collect();
        let layout = Layout::new(&homes, self.me);
        if fragment >= SMALLEST_FRAGMENT && layout.fullest > 1 {
            let host = self.meet(&layout, fragment, network, store).await;
            let mut failed = [u8::from(host.is_none() && layout.on(layout.host).len() > 1)];
            let any = Op { apply: &|left, right| right[0] |= left[0], ..Op::NONE };
            let everyone = everyone(network, layout.ranks(), self.me);
            everyone.allreduce(Exchange::Doubling, &mut failed, &mut [0], any).await;
            if failed == [0] {
                return Team::new(layout, host, fragment);
            }
        }
        let alone = vec![(None, [ANYWHERE; 3]); self.all.len()];
        Team::new(Layout::new(&alone, self.me), None, SMALLEST_FRAGMENT)
    }

    /// The leader creates the host's memory, and tells the others its name.
    async fn meet<N: Network, S: Store>(
        &self,
        layout: &Layout,
        fragment: usize,
        network: &N,
        store: &mut S,
    ) -> Option<Host<S::Memory>> {
        let (members, me) = (layout.on(layout.host), layout.local(self.me));
        let (ranks, leader, geometry) =
            (members.len(), layout.leader(layout.host), cost::geometry(fragment));
        let (stride, mut name) = (store.stride(geometry.section()), Name::new_zeroed());
        if ranks == 1 {
            return None;
        } else if me == 0 {
            name = store.create(ranks * stride).unwrap_or(name);
            let sends = members.clone().skip(1).map(|rank| network.send(rank, &name));
            all(sends.collect::<Transfers<N>>()).await;
        } else {
            network.receive(leader, &mut name).await;
        }
        let name = Some(name).filter(|name| *name != Name::new_zeroed())?;
        let memory = store.map(name, ranks * stride, me * stride..(me + 1) * stride)?;
        let board = Board::new(memory, geometry, stride, ranks, me);
        board.sign(store.signature());
        let groups = tree::groups(&Vec::from_iter(members.map(|rank| self.all[rank].place)));
        let top = groups[0].group.clone();
        let node =
            groups.into_iter().find(|node| node.group.contains(&me)).expect("all have a group");
        let Offer { is_flat, is_crowded, .. } = self.all[leader];
        Some(Host {
            board,
            node,
            top,
            ranks,
            me,
            fragment,
            is_flat: is_flat != 0 || ranks <= FAN,
            is_crowded: is_crowded != 0,
            mismatch: Default::default(),
        })
    }
}

impl<M> Team<M> {
    fn new(layout: Layout, host: Option<Host<M>>, fragment: usize) -> Self {
        Self { layout, host, fragment, scratch: Default::default(), mismatch: Default::default() }
    }
}
