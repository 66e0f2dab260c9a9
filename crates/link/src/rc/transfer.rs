//! Puts, gets and atomics by the adapter, and the registration of the memory that they use.

#![forbid(unsafe_code)]

use std::ops::Range;

use ferrule_base::mappings::{self, Mapping};
use ferrule_base::{Access, Action, Atomic, AtomicOp, Fault, PeerId, Pin, Span, Transfer};

use super::Rc;
use super::STATS;
use super::cache::Refusal;
use super::connection::Connection;
use super::send::{Outbox, Pending, SendQueue};
use super::state::{State, Step};
use super::stripe::{Local, Stripe};
use super::wire::HIGH;
use crate::verbs::{PinError, Region, Sge, Work};

/// What is left of a transfer.
pub struct Operation {
    /// It moves on to the last request.
    pub local: Option<Local>,
    /// The bytes that have been posted.
    posted: usize,
    /// Without it, the bytes pass through one send buffer.
    lkey: Option<u32>,
    address: u64,
    rkey: u32,
    pub pin: Option<usize>,
}

impl Outbox {
    /// Adds a read that completes only when all earlier requests have taken effect at the peer. The
    /// puts among them end with it.
    ///
    /// A write's own completion does not show that: on iWARP it may not even have left this host.
    pub fn fence(&mut self, to: &mut Connection) {
        let (sge, place) = (self.sink.sge(0, 8), to.fence);
        let pending = Pending { is_fence: true, ..Pending::NOTHING };
        self.reading(to, pending, |id| Work::read(id, sge, place.address.get(), place.rkey.get()));
        let SendQueue { pending, unfenced, is_fencing, posted: after, .. } = &mut to.sends;
        pending.extend(unfenced.drain(..).map(|put| Pending { after: *after, ..put }));
        *is_fencing = true;
    }

    /// One fence is under way at a time, so a lone put gets its own at once and a stream shares few.
    pub fn fence_if_due(&mut self, to: &mut Connection) {
        let sends = &to.sends;
        if !sends.unfenced.is_empty()
            && !sends.is_fencing
            && sends.room() > 0
            && sends.reads_left > 0
        {
            self.fence(to);
        }
    }

    fn reading(&mut self, to: &mut Connection, pending: Pending, make: impl FnOnce(u64) -> Work) {
        to.sends.reads_left -= 1;
        self.push(to, true, Some(Pending { read: true, ..pending }), make);
    }

    /// Adds as much of an operation as can leave now, and returns whether that was the rest of it.
    pub fn operation(&mut self, to: &mut Connection, it: &mut Operation, most: usize) -> bool {
        while to.sends.room() >= 2
            && to.sends.reads_left > 0
            && let Some(local) = &it.local
        {
            let (action, rest) = (local.action(), local.span().skip(it.posted));
            let fragment = if it.lkey.is_some() { rest.take(most) } else { rest };
            let data = local.source().map(|data| &data[it.posted..][..fragment.len()]);
            let inline = data.filter(|data| data.len() <= to.sends.inline);
            let (sge, buffer) = match (inline, it.lkey) {
                (Some(data), _) => (Sge::unregistered(data), None),
                (None, Some(lkey)) => (Sge::new(fragment, lkey), None),
                (None, None) => {
                    let Some(buffer @ (pool, number)) = self.buffer(fragment.len()) else { break };
                    let (sge, bytes) = self.pools[usize::from(pool)].open(number, fragment.len());
                    if let Some(data) = data {
                        bytes.copy_from_slice(data);
                    }
                    (sge, Some(buffer))
                }
            };
            let (inline, last) = (inline.is_some(), fragment.len() == rest.len());
            let (address, rkey) = (it.address + it.posted as u64, it.rkey);
            let (pin, local) = if last { (it.pin, it.local.take()) } else { (None, None) };
            let end = Pending { pin, local, ..Pending::NOTHING };
            match action {
                Action::Put => {
                    let held = buffer.map(|_| Pending { buffer, ..Pending::NOTHING });
                    self.push(to, false, held, |id| {
                        Work::write(id, sge, address, rkey).inline(inline)
                    });
                    to.sends.unfenced.extend(last.then_some(end));
                }
                Action::Get => self.reading(to, Pending { buffer, ..end }, |id| {
                    Work::read(id, sge, address, rkey)
                }),
                Action::Atomic(Atomic { op, operand, compare }) => {
                    self.reading(to, Pending { buffer, ..end }, |id| match op {
                        AtomicOp::Add => Work::fetch_add(id, sge, address, rkey, operand),
                        _ => Work::compare_swap(id, sge, address, rkey, compare, operand),
                    })
                }
            }
            it.posted += fragment.len();
        }
        it.local.is_none()
    }
}

/// Whether nothing but a release in this process can replace these pages. Any process may truncate
/// a file or punch a hole in it, which takes its pages even from a private mapping. This is slow.
fn is_watched(pages: &Range<usize>) -> bool {
    let all = mappings::of_this_process();
    let is_loaded = |file: &Mapping| all.iter().any(|it| it.is_executable && it.path == file.path);
    let is_stable = |it: &Mapping| match it.is_shared {
        true => it.path.contains(crate::shm::segment::PREFIX),
        false => !it.has_file || it.path.starts_with("/anon_hugepage") || is_loaded(it),
    };
    let mut met = all.iter().filter(|it| it.range.start < pages.end && pages.start < it.range.end);
    !all.is_empty() && met.all(is_stable)
}

impl Rc {
    /// What the adapter must be allowed to do to the local memory of a put or get.
    pub(crate) fn access_for(action: Action) -> Access {
        if action == Action::Get { Access::LOCAL_WRITE } else { Access::empty() }
    }

    /// Moves a stripe, and then releases `pin`, which is this port's and covers it. `address` is
    /// that of the whole transfer.
    pub(crate) fn carry(
        &self,
        peer: PeerId,
        stripe: Stripe,
        pin: Pin,
        (address, rkey): (u64, u32),
    ) {
        let mut state = self.state.lock();
        let (key, address) = (pin.local as usize, address + stripe.offset as u64);
        let (local, lkey) = (Local::Stripe(stripe), Some(state.cache.region(key).lkey));
        STATS.bytes_transferred.add(local.span().len());
        let operation =
            Operation { local: Some(local), posted: 0, lkey, address, rkey, pin: Some(key) };
        let call = state.start(peer, operation, true);
        drop(state);
        call.into_iter().for_each(|priority| self.dial(peer, priority));
    }
}

impl State {
    fn start(&mut self, peer: PeerId, operation: Operation, is_long: bool) -> Option<usize> {
        STATS.transfers.add(1);
        let priority = self.priority_for(peer, is_long);
        self.route(peer, priority).operations.push_back(operation);
        self.dispatch(peer, priority)
    }

    /// The cache's key for a registration of `memory`. The error is the kernel's, if it was asked.
    pub fn pin(&mut self, memory: Span, access: Access) -> Result<usize, Option<PinError>> {
        let (port, page) = (&self.common.port, self.page_size);
        let start = memory.start().addr();
        let pages = start / page * page..(start + memory.len().max(1)).next_multiple_of(page);
        // A peer's atomics cannot be emulated beside the adapter's, so nothing else will do.
        let essential = self.common.plan.able.atomics && access.contains(Access::REMOTE_ATOMIC);
        // A program may watch a window for the last of a peer's puts.
        let is_exposed = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        let relaxed = self.common.plan.relaxed_ordering && !is_exposed;
        let mut refusal = None;
        let key = self.cache.acquire(pages.clone(), access, essential, is_watched, || {
            Region::new(port, pages.clone(), access, relaxed).map_err(|error| {
                let shortage = refusal.insert(error).is_shortage();
                if shortage { Refusal::Shortage } else { Refusal::Other }
            })
        });
        key.ok_or(refusal)
    }

    /// Queues a transfer, and returns its priority if that needs a call. The error hands it back.
    pub fn transfer(
        &mut self,
        peer: PeerId,
        transfer: Transfer,
    ) -> Result<Option<usize>, Transfer> {
        let Transfer { local_pin, remote, .. } = transfer;
        let (action, local) = (transfer.local.action(), transfer.local.span());
        let short = local.len() <= self.common.plan.priorities[HIGH].buffer_size;
        let mut finish = |transfer: Transfer, outcome| {
            self.ready.extend(transfer.local.finish().map(|done| Step::Done(done, outcome)));
            Ok(None)
        };
        let (rkey, lkey, pin) = match (action, remote.pinned) {
            (Action::Atomic(_), _) if !self.common.plan.able.atomics => return Err(transfer),
            (
                Action::Atomic(Atomic { op: AtomicOp::Add | AtomicOp::CompareSwap, .. }),
                Some([rkey, ..]),
            ) if local.len() == 8 && remote.address.is_multiple_of(8) => (rkey, None, None),
            (Action::Atomic(_), _) => return finish(transfer, Err(Fault::Refused)),
            (_, None) => return Err(transfer),
            _ if local.is_empty() => return finish(transfer, Ok(())),
            (_, Some([rkey, ..])) => {
                let access = Rc::access_for(action);
                let own = (local_pin.is_none() && !short).then(|| self.pin(local, access));
                let Ok(own) = own.transpose() else { return Err(transfer) };
                let key = own.or(local_pin.map(|key| key as usize));
                STATS.bytes_transferred.add(local.len());
                (rkey, key.map(|key| self.cache.region(key).lkey), own)
            }
        };
        let (address, local) = (remote.address, Local::Whole(transfer.local));
        let operation = Operation { local: Some(local), posted: 0, lkey, address, rkey, pin };
        Ok(self.start(peer, operation, !short))
    }
}
