//! The calls that begin and end epochs, and the flushes.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use ferrule_base::sync::this_thread;
use ferrule_link::Link;
use smallvec::SmallVec;

use super::lock::Control;
use super::origin::{Claim, Close, Goal};
use super::policy::POLL_PERIOD;
use super::{Error, Flavour, Mode, Result, State, Target, Window, wire};

/// What gives access to every rank.
mod all {
    pub const NONE: u8 = 0;
    /// A fence that no operation has followed yet, so that any other epoch may.
    pub const FENCED: u8 = 1;
    pub const FENCE: u8 = 2;
    pub const LOCKED: u8 = 3;
    pub const UNCHECKED: u8 = 4;
}

/// What gives access to one rank.
mod one {
    pub const NONE: u8 = 0;
    pub const STARTED: u8 = 1;
    pub const SHARED: u8 = 2;
    pub const EXCLUSIVE: u8 = 3;
    pub const UNCHECKED: u8 = 4;
}

/// The open epochs that name ranks.
#[derive(Default)]
pub struct Groups {
    locks: usize,
    started: Option<Vec<usize>>,
    /// The number of origins.
    posted: Option<usize>,
}

fn require(allowed: bool) -> Result {
    if allowed { Ok(()) } else { Err(Error::Epoch) }
}

impl<L: Link> Window<L> {
    #[inline(always)]
    pub(super) fn admit(&self, target: &Target) -> Result {
        match self.epoch.load(Relaxed) {
            all::NONE => return require(target.access.load(Relaxed) != one::NONE),
            all::FENCED => self.epoch.store(all::FENCE, Relaxed),
            _ => {}
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn is_passive(&self, target: &Target) -> bool {
        self.epoch.load(Relaxed) >= all::LOCKED || target.access.load(Relaxed) >= one::SHARED
    }

    #[inline(always)]
    pub(super) fn locks_all(&self) -> bool {
        self.epoch.load(Relaxed) == all::LOCKED
    }

    #[inline(always)]
    pub(super) fn control(&self, target: &Target) -> Option<&Control> {
        Some(self.segment.control(target.control?))
    }

    /// Begins `epoch`, unless one is open that gives access to every rank or that `groups` forbids.
    fn begin(&self, groups_allow: bool, epoch: u8) -> Result {
        require(groups_allow && self.epoch.load(Relaxed) <= all::FENCED)?;
        self.epoch.store(epoch, Relaxed);
        Ok(())
    }

    /// Whether peers need this process to poll.
    pub fn is_served(&self) -> bool {
        self.is_served
    }

    /// Orders this rank's loads and stores, and polls: a program may be waiting, in a loop of such
    /// calls, for something that only a poll can bring about.
    #[inline(always)]
    pub fn sync(&self) {
        let calls = self.calls.load(Relaxed).wrapping_add(1);
        self.calls.store(calls, Relaxed);
        if calls.is_multiple_of(POLL_PERIOD) || self.all.served.load(Relaxed) > 0 {
            (self.all.idle)();
        }
        fence(SeqCst);
    }

    fn close(&self, rank: usize, close: Close) -> Goal {
        if !matches!(close, Close::Local | Close::Remote) {
            let lent = self.all.state.lock().stream(self.id, rank).0.lent();
            self.all.until(|state| state.stream(self.id, rank).0.has_reached(lent).then_some(()));
        }
        let mut state = self.all.state.lock();
        // A batch that leaves now need not be looked for again.
        let unlists = close != Close::Local && state.open.last() == Some(&(self.id, rank));
        if unlists {
            state.open.pop();
            self.all.due.store(!state.open.is_empty() || !state.finished.is_empty(), Relaxed);
        }
        let (stream, outbox) = state.stream(self.id, rank);
        stream.is_listed &= !unlists;
        stream.close(outbox, close)
    }

    /// Waits for a goal, and says whether that took a poll.
    fn reach(&self, rank: usize, goal: Goal) -> Result<bool> {
        let mut looks = 0usize;
        let outcome = self.all.until(|state| {
            let (stream, _) = state.stream(self.id, rank);
            looks += 1;
            stream.has_reached(goal).then(|| stream.take_outcome())
        });
        outcome.map(|()| looks > 1)
    }

    #[inline(never)]
    fn finish(&self, rank: usize, close: Close) -> Result {
        if self.reach(rank, self.close(rank, close))? {
            fence(SeqCst);
        } else {
            self.sync();
        }
        Ok(())
    }

    /// Closes the streams to `ranks` together, and returns the first failure.
    fn finish_each(&self, ranks: impl IntoIterator<Item = usize>, close: Close) -> Result {
        let goals: SmallVec<[_; 8]> =
            ranks.into_iter().map(|it| (it, self.close(it, close))).collect();
        let mut outcome = Ok(());
        for (rank, goal) in goals {
            outcome = outcome.and(self.reach(rank, goal).map(drop));
        }
        outcome
    }

    fn finish_all(&self, close: Close) -> Result {
        if !self.is_served {
            return Ok(());
        }
        let used: SmallVec<[_; 8]> =
            self.all.state.lock().windows[self.id].streams.keys().copied().collect();
        self.finish_each(used, close)
    }

    /// Completes the operations on `rank`: here if `local`, and else there too.
    #[inline(always)]
    pub fn flush(&self, rank: usize, local: bool) -> Result {
        let target = self.target(rank)?;
        require(self.is_passive(target))?;
        if !target.mapped {
            return self.finish(rank, if local { Close::Local } else { Close::Remote });
        }
        self.sync();
        Ok(())
    }

    /// Completes the operations on `rank` here, in any kind of epoch.
    pub fn complete_locally(&self, rank: usize) -> Result {
        if self.target(rank)?.mapped { Ok(()) } else { self.finish(rank, Close::Local) }
    }

    pub fn flush_all(&self, local: bool) -> Result {
        require(self.epoch.load(Relaxed) >= all::LOCKED || self.groups.lock().locks > 0)?;
        let outcome = self.finish_all(if local { Close::Local } else { Close::Remote });
        self.sync();
        outcome
    }

    /// `barrier` must return only when every rank has called it.
    pub fn fence(&self, is_last: bool, barrier: impl FnOnce()) -> Result {
        let groups = self.groups.lock();
        require(groups.locks == 0 && groups.started.is_none() && groups.posted.is_none())?;
        drop(groups);
        require(self.epoch.load(Relaxed) < all::LOCKED)?;
        self.epoch.store(if is_last { all::NONE } else { all::FENCED }, Relaxed);
        self.quiesce(barrier)
    }

    /// Completes every rank's operations. After that the window may be dropped.
    pub fn quiesce(&self, barrier: impl FnOnce()) -> Result {
        let outcome = self.finish_all(Close::Remote);
        fence(SeqCst);
        barrier();
        fence(SeqCst);
        outcome
    }

    /// `checked` is false under `MPI_MODE_NOCHECK`, here and below.
    pub fn post(&self, origins: &[usize], checked: bool) -> Result {
        origins.iter().try_for_each(|&rank| self.target(rank).map(drop))?;
        let mut groups = self.groups.lock();
        require(groups.posted.is_none())?;
        groups.posted = Some(origins.len());
        fence(SeqCst);
        let State { windows, outbox, .. } = &mut *self.all.state.lock();
        let ends = &mut windows[self.id];
        for &rank in origins.iter().filter(|_| checked) {
            match ends.addresses[rank] {
                own if rank == self.rank => ends.exposure.posted(own),
                other => outbox.notify(other, wire::POST),
            }
        }
        Ok(())
    }

    /// `MPI_Win_start`, which waits for the targets to post.
    pub fn access(&self, targets: &[usize], checked: bool) -> Result {
        targets.iter().try_for_each(|&rank| self.target(rank).map(drop))?;
        let mut groups = self.groups.lock();
        self.begin(groups.locks == 0 && groups.started.is_none(), all::NONE)?;
        groups.started = Some(targets.to_vec());
        drop(groups);
        for &rank in targets {
            if checked {
                self.all.until(|state| state.windows[self.id].exposure.take_post(rank));
            }
            self.targets[rank].access.store(one::STARTED, Relaxed);
        }
        fence(SeqCst);
        Ok(())
    }

    pub fn complete(&self) -> Result {
        let targets = self.groups.lock().started.take().ok_or(Error::Epoch)?;
        targets.iter().for_each(|&rank| self.targets[rank].access.store(one::NONE, Relaxed));
        fence(SeqCst);
        if targets.contains(&self.rank) {
            self.all.state.lock().windows[self.id].exposure.completes += 1;
        }
        let close = Close::Complete { confirms: self.flavour == Flavour::Dynamic };
        self.finish_each(targets.into_iter().filter(|&rank| rank != self.rank), close)
    }

    /// `MPI_Win_test`: ends the exposure epoch if all its origins have completed.
    pub fn test(&self) -> Result<bool> {
        // An origin's word may have come during a barrier that had no need to read the links.
        Ok(self.end_exposure()? || {
            (self.all.idle)();
            self.end_exposure()?
        })
    }

    fn end_exposure(&self) -> Result<bool> {
        let mut groups = self.groups.lock();
        let origins = groups.posted.ok_or(Error::Epoch)?;
        let mut state = self.all.state.lock();
        let completes = &mut state.windows[self.id].exposure.completes;
        let is_over = *completes >= origins;
        if is_over {
            (*completes, groups.posted) = (*completes - origins, None);
            fence(SeqCst);
        }
        Ok(is_over)
    }

    pub fn wait(&self) -> Result {
        while !self.test()? {}
        Ok(())
    }

    /// Waits for the locks that this thread has asked for, so that it takes all in the program's
    /// order, which may be what keeps the program from deadlock.
    fn take_deferred(&self) {
        self.all.until(|state| {
            let thread = this_thread();
            while let Some(at) = state.deferred.iter().position(|it| it.0 == thread) {
                let (_, window, rank) = state.deferred[at];
                let (stream, outbox) = state.stream(window, rank);
                if stream.awaits_lock() {
                    stream.push(outbox);
                    return None;
                }
                state.deferred.swap_remove(at);
            }
            Some(())
        });
    }

    /// Tells `rank`, if it waits for its lock on behalf of others, that this rank has changed that.
    fn wake(&self, rank: usize, control: &Control) {
        if control.is_watched() {
            let State { windows, outbox, .. } = &mut *self.all.state.lock();
            let ends = &mut windows[self.id];
            match ends.addresses[rank] {
                _ if rank == self.rank => ends.exposure.grant(outbox),
                owner => outbox.notify(owner, wire::WAKE),
            }
        }
    }

    fn release(&self, rank: usize, mode: Mode) {
        if let Some(control) = self.control(&self.targets[rank]) {
            control.unlock(mode);
            self.wake(rank, control);
        }
    }

    /// A lock on this host is held when this returns. Another rides with the first operation.
    pub fn lock(&self, rank: usize, exclusive: bool, checked: bool) -> Result {
        let (target, mut groups) = (self.target(rank)?, self.groups.lock());
        self.begin(
            groups.started.is_none() && target.access.load(Relaxed) == one::NONE,
            all::NONE,
        )?;
        let (mode, access) =
            if exclusive { (Mode::Exclusive, one::EXCLUSIVE) } else { (Mode::Shared, one::SHARED) };
        target.access.store(if checked { access } else { one::UNCHECKED }, Relaxed);
        groups.locks += 1;
        drop(groups);
        if !checked {
            fence(SeqCst);
            return Ok(());
        }
        self.take_deferred();
        let Some(control) = self.control(target) else {
            let mut state = self.all.state.lock();
            state.stream(self.id, rank).0.claim = Claim::Unsent(mode);
            state.deferred.push((this_thread(), self.id, rank));
            self.all.list(&mut state, self.id, rank);
            return Ok(());
        };
        if let Err(waiter) = control.lock(mode) {
            while !control.retry(&waiter) {
                (self.all.idle)();
            }
            self.wake(rank, control);
        }
        Ok(())
    }

    pub fn unlock(&self, rank: usize) -> Result {
        let target = self.target(rank)?;
        let access = target.access.load(Relaxed);
        require(access >= one::SHARED)?;
        let mut outcome = Ok(());
        if !target.mapped {
            self.all.state.lock().deferred.retain(|it| (it.1, it.2) != (self.id, rank));
            outcome = self.finish(rank, Close::Unlock);
        }
        match access {
            one::SHARED => self.release(rank, Mode::Shared),
            one::EXCLUSIVE => self.release(rank, Mode::Exclusive),
            _ => {}
        }
        target.access.store(one::NONE, Relaxed);
        self.groups.lock().locks -= 1;
        if target.mapped {
            self.sync();
        }
        outcome
    }

    /// Takes the locks of this host now, all or none at a time, and the others at first use.
    pub fn lock_all(&self, checked: bool) -> Result {
        let groups = self.groups.lock();
        let epoch = if checked { all::LOCKED } else { all::UNCHECKED };
        self.begin(groups.locks == 0 && groups.started.is_none(), epoch)?;
        drop(groups);
        if checked {
            self.take_deferred();
            let control = |&rank: &usize| self.control(&self.targets[rank]).expect("a neighbour");
            while let Some(busy) =
                self.neighbours.iter().position(|rank| control(rank).lock(Mode::All).is_err())
            {
                self.neighbours[..busy].iter().for_each(|&rank| self.release(rank, Mode::All));
                (self.all.idle)();
            }
        }
        fence(SeqCst);
        Ok(())
    }

    pub fn unlock_all(&self) -> Result {
        require(self.epoch.load(Relaxed) >= all::LOCKED)?;
        let outcome = self.finish_all(Close::Unlock);
        if self.locks_all() {
            self.neighbours.iter().for_each(|&rank| self.release(rank, Mode::All));
        }
        self.epoch.store(all::NONE, Relaxed);
        self.sync();
        outcome
    }
}
