//! Puts and gets: shared with their target while it is inside MPI, and by single copy otherwise.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ferrule_base::{Action, Fault, Sink, Transfer};
use zerocopy::IntoBytes;

use super::{Fabric, Lane, Senders};
use crate::shm::STATS;
use crate::shm::assist::{self, Assist};
use crate::shm::direct::Way;
use crate::shm::errand::{Errand, Part, Request, unit_size};
use crate::shm::pending::{Due, Ending, Method, Pending, Stretch};
use crate::shm::piece::{Kind, Piece};

impl Fabric {
    pub fn transfer(&self, place: usize, transfer: Transfer) -> Result<(), Transfer> {
        let Transfer { action, local, remote, done, .. } = transfer;
        let direct = &self.neighbours[place].direct;
        let way = match action {
            Action::Get if direct.is_allowed() => Way::Read,
            Action::Put if direct.is_allowed() => Way::Write,
            _ => return Err(transfer),
        };
        let ending = Ending { token: Some(done), offer: None };
        let whole = Stretch { place, way, local, address: remote.address };
        self.start(whole, ending).map_err(|_| transfer)?;
        let _counters = self.senders.lock();
        STATS.transfers.add(1);
        STATS.bytes_transferred.add(local.len());
        Ok(())
    }

    /// The peer's memory is known to be within reach. An error says that it is so no longer.
    pub(super) fn start(&self, whole: Stretch, ending: Ending) -> io::Result<()> {
        let Stretch { place, way, local, address } = whole;
        if place != self.me && !self.habits.copies_alone && self.share(whole, ending) {
            return Ok(());
        }
        let outcome = match self.neighbours[place].direct.copy(way, local, address) {
            Err(error) if is_bad_buffer(&error) => Err(Fault::BadBuffer),
            copied => Ok(copied?),
        };
        let mut senders = self.senders.lock();
        STATS.single_copies.add(1);
        senders.finished.extend(ending.reach(outcome));
        self.busy.store(senders.has_work(), Relaxed);
        Ok(())
    }

    /// Starts a transfer together with its target, if that seems to be inside MPI.
    fn share(&self, whole: Stretch, ending: Ending) -> bool {
        let (mut pending, mut senders) = (self.pending.lock(), self.senders.lock());
        if pending.is_full() {
            pending.reap(&mut senders.finished);
        }
        let (own, Stretch { place, way, local, .. }) = (self.neighbours[self.me].view, whole);
        let Lane { outlet, errands, absent, .. } = &mut senders.lanes[place];
        outlet.earn(if way == Way::Write { local.len() } else { 0 });
        *absent = *absent && !outlet.is_read();
        let shared = if self.habits.copies_directly && local.len() >= assist::SHORTEST {
            let stride = assist::stride(local.len(), pending.len() == 0);
            pending.start(whole, Method::Direct { stride }, ending, |request| {
                let assist = Assist::new(request, local.address(), stride, way);
                outlet.keeps_up()
                    && outlet.push(Piece::new(Kind::Assist, 0, assist.as_bytes(), &[]))
            })
        } else if *absent {
            false
        } else if way == Way::Read {
            let method = Method::Stream { unit: unit_size(own) };
            pending.start(whole, method, ending, |request| {
                outlet.push(Piece::new(Kind::Pull, 0, request.as_bytes(), &[]))
            })
        } else {
            let method = Method::Stream { unit: unit_size(outlet.view()) };
            outlet.ring.is_some()
                && pending.start(whole, method, ending, |request| {
                    errands.push_back(Errand::for_put(request, own, local));
                    true
                })
        };
        if shared && way == Way::Write {
            senders.serve(place);
        }
        self.note_work(&pending, &senders);
        shared
    }

    /// A peer asks for single copies.
    pub fn assist(&self, place: usize, assist: Assist) {
        if self.neighbours[place].direct.is_allowed() {
            let mut senders = self.senders.lock();
            senders.assists.push_back((place, assist));
            self.busy.store(true, Relaxed);
        }
    }

    /// Returns whether there may be more to copy.
    pub(super) fn copy_for(&self, (place, assist): (usize, Assist)) -> bool {
        assist.copy_some(self.neighbours[place].view, &self.neighbours[place].direct)
    }

    /// A peer asks for help with a get.
    pub fn help(&self, place: usize, request: Request) {
        let mut senders = self.senders.lock();
        let lane = &mut senders.lanes[place];
        lane.outlet.earn(request.len as usize);
        lane.errands.push_back(Errand::for_get(request, lane.outlet.view()));
        senders.serve(place);
        self.busy.store(senders.has_work(), Relaxed);
    }

    /// A peer has streamed part of a get.
    pub fn pulled(&self, place: usize, part: Part, data: &[u8], sink: &impl Sink) {
        let mut pending = self.pending.lock();
        let finished = pending.receive(place, part, data);
        self.transferring.store(pending.len() > 0, Relaxed);
        drop(pending);
        finished.into_iter().for_each(|(token, outcome)| sink.done(token, outcome));
    }

    /// Returns the number of copies. The poll that finds an offer sees it through, unless the sender
    /// stalls over its share: this rank may be about to leave MPI, and the sender waits for its word.
    #[inline(never)]
    pub(super) fn advance_transfers(&self, sink: &impl Sink) -> usize {
        const LONGEST_STALL: Duration = Duration::from_micros(50);
        let mut copies = self.copy_what_is_due(sink);
        if std::mem::take(&mut self.pending.lock().has_new_fetch) {
            let mut busy_at = Instant::now();
            while self.pending.lock().is_fetching() && busy_at.elapsed() < LONGEST_STALL {
                let more = self.copy_what_is_due(sink);
                if more > 0 {
                    (copies, busy_at) = (copies + more, Instant::now());
                }
            }
        }
        copies
    }

    /// A put's token passes through `senders`, under whose lock its errand reads its data.
    fn copy_what_is_due(&self, sink: &impl Sink) -> usize {
        let (mut pending, mut senders) = (self.pending.lock(), self.senders.lock());
        pending.reap(&mut senders.finished);
        self.note_work(&pending, &senders);
        drop(senders);
        if pending.len() == 0 {
            return 0;
        }
        let due = pending.take_due(Instant::now());
        drop(pending);
        for &Due { name, stretch: Stretch { place, way, local, address }, is_overdue } in &due {
            let target = &self.neighbours[place];
            let outcome = target.direct.copy(way, local, address).map_err(|error| {
                if is_bad_buffer(&error) {
                    return Fault::BadBuffer;
                }
                sink.lost(target.peer, &copy_failure(&error));
                Fault::PeerLost
            });
            let (mut pending, mut senders) = (self.pending.lock(), self.senders.lock());
            senders.finished.extend(pending.finish(name, local.len(), outcome));
            senders.lanes[place].absent |= is_overdue;
            STATS.single_copies.add(1);
            self.note_work(&pending, &senders);
        }
        due.len()
    }

    pub(super) fn note_work(&self, pending: &Pending, senders: &Senders) {
        self.transferring.store(pending.len() > 0, Relaxed);
        self.busy.store(senders.has_work(), Relaxed);
    }
}

fn is_bad_buffer(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EFAULT)
}

pub(super) fn copy_failure(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::ESRCH) => "its process has ended".into(),
        _ => format!(
            "reading its memory was allowed at first and now fails ({error}); \
             set btl_mx_single_copy to 0"
        ),
    }
}
