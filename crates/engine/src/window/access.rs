//! Starts an operation, by the way that suits its target.

use std::sync::atomic::Ordering::Relaxed;

use ferrule_base::Transfer;
use ferrule_link::Link;

use super::origin::{Claim, Close, Stream};
use super::outbox::Outbox;
use super::{
    Error, Flavour, Memory, Mode, Operation, Result, STATS, State, Target, Window, Windows,
};

impl<L: Link> State<L> {
    #[inline(always)]
    pub(super) fn stream(&mut self, window: usize, rank: usize) -> (&mut Stream, &mut Outbox<L>) {
        let (ends, outbox) = (&mut self.windows[window], &mut self.outbox);
        let new = || Stream::new(window, ends.addresses[rank], outbox.max_message());
        (ends.streams.entry(rank).or_insert_with(new), outbox)
    }
}

impl<L: Link> Windows<L> {
    /// Has [`progress`](Self::progress) send what a stream holds back.
    #[inline(always)]
    pub(super) fn list(&self, state: &mut State<L>, window: usize, rank: usize) {
        if !std::mem::replace(&mut state.stream(window, rank).0.is_listed, true) {
            state.open.push((window, rank));
            self.due.store(true, Relaxed);
        }
    }
}

impl<L: Link> Window<L> {
    #[inline(always)]
    pub(super) fn target(&self, rank: usize) -> Result<&Target> {
        self.targets.get(rank).ok_or(Error::Rank)
    }

    /// Starts an operation. It may wait for the target, if much is on its way there.
    #[inline(always)]
    pub fn start(&self, mut operation: Operation) -> Result {
        let target = self.target(operation.rank)?;
        self.admit(target)?;
        let size = operation.size()?;
        if size == 0 {
            return Ok(());
        }
        let offset = (operation.displacement as usize).checked_mul(target.unit);
        let address = offset.and_then(|it| it.checked_add(target.base)).ok_or(Error::Range)?;
        let bounds = operation.shape.bounds(address).ok_or(Error::Range)?;
        if bounds.start < target.base || bounds.end - target.base > target.size {
            return Err(Error::Range);
        }
        STATS.operations.add(1);
        if !target.mapped {
            return self.send(target, operation, address, size);
        }
        // SAFETY: it lies within the target's memory, which is mapped for the life of the window.
        let mut memory = unsafe { Memory::new(address, operation.shape) };
        operation.perform(&mut memory, size, || self.control(target).expect("it is mapped"));
        Ok(())
    }

    #[inline(never)]
    fn send(&self, target: &Target, operation: Operation, address: usize, size: usize) -> Result {
        let rank = operation.rank;
        if rank == self.rank {
            return self.perform_attached(operation, address, size);
        }
        let mut position = 0;
        while position < size {
            let mut state = self.all.state.lock();
            let (stream, outbox) = state.stream(self.id, rank);
            if stream.claim == Claim::None && target.control.is_none() && self.locks_all() {
                stream.claim = Claim::Unsent(Mode::All);
            }
            let remote = target.handle.filter(|_| position == 0 && operation.is_plain());
            let remote = remote.map(|handle| {
                let address = address.wrapping_add_signed(operation.shape.offset);
                handle.at(address as u64)
            });
            let remote = remote.filter(|remote| {
                let direct = (stream.to.near || remote.pinned.is_some()) && !stream.awaits_lock();
                stream.sizes.transfers(size, direct, self.is_passive(target))
            });
            if !stream.has_room() || remote.is_some() && stream.awaits_lock() {
                stream.push(outbox);
                drop(state);
                (self.all.idle)();
            } else if let Some(remote) = remote {
                let (peer, local) = (stream.to.peer, operation.lend(size, stream.lend(outbox)));
                STATS.transfers.add(1);
                STATS.bytes_transferred.add(size);
                drop(state);
                self.all.rma.origin.start(
                    &*self.all.link,
                    peer,
                    Transfer { local, local_pin: None, remote },
                );
                break;
            } else {
                position += stream.add(outbox, &operation, address, (position, size));
                if !stream.is_listed {
                    self.all.list(&mut state, self.id, rank);
                }
            }
        }
        Ok(())
    }

    /// Does an operation on this rank's own part of a dynamic window.
    #[cold]
    fn perform_attached(&self, mut operation: Operation, address: usize, size: usize) -> Result {
        let state = self.all.state.lock();
        let regions = &state.windows[self.id].exposure.regions;
        // SAFETY: only those bytes are used, and the lock keeps the regions as they are.
        let memory = unsafe { regions.find(address, operation.shape, 0..size) };
        let control = || self.control(&self.targets[self.rank]).expect("a rank has its own");
        operation.perform(&mut memory.ok_or(Error::Range)?, size, control);
        Ok(())
    }

    /// Has [`Windows::progress`] report the request that `make` returns, when the operations so far
    /// on `rank` are complete here. If they already are, `make` is not called, and since nobody
    /// will wait, this polls.
    pub fn watch(&self, rank: usize, make: impl FnOnce() -> usize) -> Result<Option<usize>> {
        if self.target(rank)?.mapped {
            self.sync();
            return Ok(None);
        }
        let mut state = self.all.state.lock();
        let (stream, outbox) = state.stream(self.id, rank);
        let goal = stream.close(outbox, Close::Local);
        let request = (!stream.has_reached(goal)).then(make);
        request.into_iter().for_each(|request| stream.watch(goal, request));
        drop(state);
        if rank == self.rank {
            self.sync();
        }
        Ok(request)
    }

    /// Opens `len` bytes at the exposed `address` to the operations on a dynamic window.
    ///
    /// # Safety
    /// The memory stays mapped until it is detached, or the window is freed.
    pub unsafe fn attach(&self, address: usize, len: usize) -> Result {
        self.require(Flavour::Dynamic)?;
        let range = address..address.checked_add(len).ok_or(Error::Overlap)?;
        // SAFETY: the caller's promise.
        unsafe { self.all.state.lock().windows[self.id].exposure.regions.attach(range) }
    }

    pub fn detach(&self, address: usize) -> Result {
        self.require(Flavour::Dynamic)?;
        self.all.state.lock().windows[self.id].exposure.regions.detach(address)
    }

    fn require(&self, flavour: Flavour) -> Result {
        if self.flavour == flavour { Ok(()) } else { Err(Error::Flavour) }
    }

    /// The address of this rank's memory.
    pub fn base(&self) -> usize {
        self.targets[self.rank].base
    }

    /// The address, size and unit of a rank's part of a shared window, or of the first that has one.
    pub fn shared(&self, rank: Option<usize>) -> Result<(usize, usize, usize)> {
        self.require(Flavour::Shared)?;
        let first = || self.targets.iter().position(|it| it.size > 0);
        let &Target { base, size, unit, .. } = self.target(rank.or_else(first).unwrap_or(0))?;
        Ok((base, size, unit))
    }
}
