//! Makes a window, together with its other ranks, and frees it.
//!
//! The ranks tell each other three things in turn: what they need, whether they could map their
//! host's segment, and where their memory is. So all decide alike.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ferrule_base::sync::Lock;
use ferrule_base::{Access, PeerId, Span};
use ferrule_link::Link;
use ferrule_link::shm::segment::{self, Name};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::outbox::Address;
use super::segment::Segment;
use super::{Ends, Error, Result, STATS, Target, Window, Windows};
use crate::rma::Handle;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavour {
    /// On the program's memory.
    Created,
    Allocated,
    Shared,
    Dynamic,
}

#[derive(Clone, Copy)]
pub struct Member {
    pub peer: PeerId,
    /// Whether it and this rank talk through shared memory.
    pub near: bool,
}

/// One rank's wishes for a window.
pub struct Plan<'a> {
    pub flavour: Flavour,
    pub members: &'a [Member],
    pub rank: usize,
    /// The exposed address of a created window's memory.
    pub base: usize,
    pub size: usize,
    pub unit: usize,
    /// Of allocated memory, if that is to be more than a page's.
    pub alignment: usize,
    /// Whether a shared window may have gaps between its ranks.
    pub gaps: bool,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Need {
    /// Of the host's segment, if this rank has made that.
    name: Name,
    size: usize,
    unit: usize,
    /// The bytes that it may skip for its alignment.
    slack: usize,
    gaps: usize,
    /// The first rank of its host.
    host: usize,
    window: usize,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Place {
    /// 0 if the rank has no memory, not even for its lock.
    is_ready: usize,
    base: usize,
    /// Of its memory within its segment.
    offset: usize,
    handle: Handle,
}

/// Lays out the data of a host's ranks, and returns each one's part of the segment.
fn slots(needs: impl Iterator<Item = Need> + Clone, flavour: Flavour) -> Option<Vec<Range<usize>>> {
    let allocates = matches!(flavour, Flavour::Allocated | Flavour::Shared);
    let gaps = flavour != Flavour::Shared || needs.clone().all(|need| need.gaps != 0);
    let (page, mut end) = (rustix::param::page_size(), Segment::data_at(needs.clone().count()));
    let mut slot = |need: Need| {
        let start = if gaps { end.checked_next_multiple_of(page)? } else { end };
        let len = need.size.checked_add(if gaps { need.slack } else { 0 })?;
        let slot = start..start.checked_add(if allocates { len } else { 0 })?;
        end = slot.end;
        Some(slot)
    };
    needs.map(&mut slot).collect()
}

fn gather<T: FromBytes + IntoBytes + Immutable + Copy>(
    allgather: &mut impl FnMut(&[u8], &mut [u8]),
    ranks: usize,
    own: T,
) -> Vec<T> {
    let mut all = vec![own; ranks];
    allgather(own.as_bytes(), all.as_mut_bytes());
    all
}

impl<L: Link> Windows<L> {
    /// Makes a window. `allgather` fills its second slice with every rank's first, in order. If one
    /// rank fails, all do.
    ///
    /// # Safety
    /// A created window's memory stays mapped until the window is dropped.
    pub unsafe fn create(
        self: &Arc<Self>,
        plan: &Plan,
        mut allgather: impl FnMut(&[u8], &mut [u8]),
    ) -> Result<Window<L>> {
        let &Plan { flavour, members, rank, size, unit, alignment, .. } = plan;
        let ranks = members.len();
        let is_near = |&it: &usize| it == rank || members[it].near || flavour == Flavour::Shared;
        let host = (0..ranks).find(is_near).unwrap_or(rank);
        let name = ferrule_base::random();
        let file =
            (host == rank && (0..ranks).filter(is_near).count() > 1).then(|| Segment::create(name));
        let id = self.state.lock().windows.insert(Ends::default());
        let slack = alignment.saturating_sub(rustix::param::page_size());
        let need = Need { name, size, unit, slack, gaps: plan.gaps.into(), host, window: id };
        let needs = gather(&mut allgather, ranks, need);

        let mut neighbours: Vec<usize> = (0..ranks).filter(|&it| needs[it].host == host).collect();
        let index = |neighbours: &[usize], rank| neighbours.binary_search(&rank).ok();
        let map = |neighbours: &[usize]| {
            let slots = slots(neighbours.iter().map(|&it| needs[it]), flavour)?;
            let (own, len) = (slots[index(neighbours, rank)?].clone(), slots.last()?.end);
            let segment = match neighbours.len() {
                1 => Segment::private(len),
                count => Segment::shared(needs[host].name, count, len, own.clone()),
            };
            Some((Arc::new(segment.ok()?), own))
        };
        let mut mapped = map(&neighbours);
        let failed = gather(&mut allgather, ranks, u8::from(mapped.is_none()));
        if file.is_some() {
            segment::unlink(name);
        }
        // Without room in `/dev/shm`, the ranks of this host use messages.
        if neighbours.iter().any(|&it| failed[it] != 0) {
            neighbours = vec![rank];
            mapped = map(&neighbours).filter(|_| flavour != Flavour::Shared);
        }

        let allocates = matches!(flavour, Flavour::Allocated | Flavour::Shared);
        let is_served = ranks > if allocates { neighbours.len() } else { 1 };
        let (mut place, mut registration) = (Place::new_zeroed(), None);
        if let Some((segment, slot)) = &mapped {
            let start = segment.start() + slot.start;
            let aligned = start.next_multiple_of(if slot.len() > size { alignment } else { 1 });
            let base = if allocates { aligned } else { plan.base };
            if is_served && flavour != Flavour::Dynamic {
                let rights = Access::LOCAL_WRITE | Access::REMOTE_READ | Access::REMOTE_WRITE;
                let start = std::ptr::with_exposed_provenance_mut(base);
                // SAFETY: the segment, or by the caller's promise the program's memory, lasts until
                // the window is dropped, which deregisters it.
                registration = self.rma.target.register(
                    &*self.link,
                    unsafe { Span::new(start, size) },
                    rights,
                );
            }
            let handle = registration.as_ref().map_or(place.handle, |it| it.handle);
            place = Place { is_ready: 1, base, offset: aligned - segment.start(), handle };

            let ends = &mut self.state.lock().windows[id];
            ends.exposure.control = index(&neighbours, rank).map(|it| (segment.clone(), it));
            if flavour != Flavour::Dynamic {
                // SAFETY: as above.
                unsafe { ends.exposure.regions.attach(base..base + size) }.expect("the first");
            }
            let address = |(it, (member, need)): (u32, (&Member, &Need))| {
                let (&Member { peer, near }, window) = (member, need.window as u32);
                Address { peer, rank: it, window, sender: rank as u32, near }
            };
            ends.addresses = (0..).zip(members.iter().zip(&needs)).map(address).collect();
        }
        let places = gather(&mut allgather, ranks, place);

        let Some((segment, _)) = mapped.filter(|_| places.iter().all(|it| it.is_ready != 0)) else {
            self.forget(id, registration);
            let spans_hosts = flavour == Flavour::Shared && failed[0] == 0;
            let spans_hosts = spans_hosts && !(0..ranks).all(|it| it == rank || members[it].near);
            return Err(if spans_hosts { Error::NotShared } else { Error::NoMemory });
        };
        let target = |it: usize| {
            let (Place { base, offset, handle, .. }, need) = (places[it], needs[it]);
            let (control, dynamic) = (index(&neighbours, it), flavour == Flavour::Dynamic);
            let shares = allocates && control.is_some();
            Target {
                base: if shares { segment.start() + offset } else { base },
                size: if dynamic { usize::MAX } else { need.size },
                unit: need.unit,
                mapped: shares || it == rank && !dynamic,
                control,
                handle: (!dynamic).then_some(handle),
                access: 0.into(),
            }
        };
        STATS.windows.add(1);
        self.served.fetch_add(is_served.into(), Relaxed);
        Ok(Window {
            all: self.clone(),
            id,
            rank,
            flavour,
            targets: (0..ranks).map(target).collect(),
            neighbours: neighbours.into(),
            segment,
            registration,
            is_served,
            epoch: 0.into(),
            groups: Lock::default(),
            calls: 0.into(),
        })
    }

    fn forget(&self, id: usize, registration: Option<crate::rma::Registration>) {
        let mut state = self.state.lock();
        state.windows.remove(id);
        state.deferred.retain(|it| it.1 != id);
        drop(state);
        registration.into_iter().for_each(|it| self.rma.target.deregister(&*self.link, it));
    }
}

/// Its ranks must have [quiesced](Window::quiesce) it.
impl<L: Link> Drop for Window<L> {
    fn drop(&mut self) {
        self.all.served.fetch_sub(self.is_served.into(), Relaxed);
        self.all.forget(self.id, self.registration.take());
    }
}
