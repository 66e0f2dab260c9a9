//! Puts and gets: shared with their target while it is inside MPI, and by single copy otherwise.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ferrule_base::{Fault, LocalBuffer, Sink, Transfer};
use zerocopy::IntoBytes;

use super::{Fabric, Lane, Senders};
use crate::shm::STATS;
use crate::shm::assist::{self, Assist};
use crate::shm::errand::{Errand, Part, Request, unit_size};
use crate::shm::pending::{Due, Method, Pending, Whole};
use crate::shm::piece::{Kind, Piece};

impl Fabric {
    pub fn transfer(&self, place: usize, transfer: Transfer) -> Result<(), Transfer> {
        let is_atomic = matches!(transfer.local, LocalBuffer::Atomic(..));
        if is_atomic || !self.neighbours[place].direct.is_allowed() {
            return Err(transfer);
        }
        let (len, Transfer { local, local_pin, remote }) = (transfer.local.len(), transfer);
        self.start(Whole { place, local, address: remote.address, offer: None })
            .map_err(|(_, local)| Transfer { local, local_pin, remote })?;
        let _counters = self.senders.lock();
        STATS.transfers.add(1);
        STATS.bytes_transferred.add(len);
        Ok(())
    }

    /// The peer's memory is known to be within reach. An error says that it is so no longer.
    pub(super) fn start(&self, whole: Whole) -> Result<(), (io::Error, LocalBuffer)> {
        let is_alone = whole.place == self.me || self.habits.copies_alone;
        let Some(mut whole) = (if is_alone { Some(whole) } else { self.share(whole) }) else {
            return Ok(());
        };
        let (direct, all) = (&self.neighbours[whole.place].direct, 0..whole.local.len());
        let outcome = match direct.copy(&mut whole.local, all, whole.address) {
            Ok(()) => Ok(()),
            Err(error) if is_bad_buffer(&error) => Err(Fault::BadBuffer),
            Err(error) => return Err((error, whole.local)),
        };
        let mut senders = self.senders.lock();
        STATS.single_copies.add(1);
        senders.finished.extend(whole.end(outcome));
        self.busy.store(senders.has_work(), Relaxed);
        Ok(())
    }

    /// Starts a transfer together with its target, if that seems to be inside MPI, or hands it back.
    fn share(&self, whole: Whole) -> Option<Whole> {
        let (mut pending, mut senders) = (self.pending.lock(), self.senders.lock());
        if pending.is_full() {
            pending.reap(&mut senders.finished);
        }
        let (local, is_put) = (whole.local.span(), whole.local.source().is_some());
        let Lane { outlet, absent, .. } = &mut senders.lanes[whole.place];
        outlet.earn(if is_put { local.len() } else { 0 });
        *absent = *absent && !outlet.is_read();
        let method = if self.habits.copies_directly && local.len() >= assist::SHORTEST {
            Method::Direct { stride: assist::stride(local.len(), pending.len() == 0) }
        } else {
            let receiver = if is_put { outlet.view() } else { self.neighbours[self.me].view };
            Method::Stream { unit: unit_size(receiver) }
        };
        let asked = pending.propose(whole.address, local.len(), method, |request| match method {
            Method::Direct { stride } => {
                let assist = Assist::new(request, local.address(), stride, is_put);
                outlet.keeps_up()
                    && outlet.push(Piece::new(Kind::Assist, 0, assist.as_bytes(), &[]))
            }
            _ if *absent => false,
            _ if is_put => outlet.ring.is_some(),
            _ => outlet.push(Piece::new(Kind::Pull, 0, request.as_bytes(), &[])),
        });
        let left = match asked {
            Some(request) => {
                pending.start(request, whole, method, outlet);
                None
            }
            None => Some(whole),
        };
        self.note_work(&pending, &senders);
        left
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
        lane.errands.push_back(Errand::new(request, lane.outlet.view()));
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

    fn copy_what_is_due(&self, sink: &impl Sink) -> usize {
        let (mut pending, mut senders) = (self.pending.lock(), self.senders.lock());
        pending.reap(&mut senders.finished);
        pending.stream(|place, errand, data| {
            errand.run(&mut senders.lanes[place].outlet, Some(data)).1
        });
        self.note_work(&pending, &senders);
        drop(senders);
        if pending.len() == 0 {
            return 0;
        }
        let due = pending.take_due(Instant::now());
        drop(pending);
        for &Due { name, ref bytes, is_overdue } in &due {
            let mut pending = self.pending.lock();
            let Some(&mut Whole { place, ref mut local, address, .. }) = pending.find(name) else {
                continue;
            };
            let target = &self.neighbours[place];
            let copied = target.direct.copy(local, bytes.clone(), address);
            drop(pending);
            let outcome = copied.map_err(|error| {
                if is_bad_buffer(&error) {
                    return Fault::BadBuffer;
                }
                sink.lost(target.peer, &copy_failure(&error));
                Fault::PeerLost
            });
            let (mut pending, mut senders) = (self.pending.lock(), self.senders.lock());
            senders.finished.extend(pending.finish(name, bytes.len(), outcome));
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
