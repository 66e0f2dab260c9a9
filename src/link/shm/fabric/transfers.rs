//! Puts and gets: streamed while their target helps, and by single copy otherwise.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use zerocopy::IntoBytes;

use super::{Fabric, Senders};
use crate::link::shm::STATS;
use crate::link::shm::direct::Way;
use crate::link::shm::errand::{Errand, Part, Request, unit_size};
use crate::link::shm::pending::{Pending, Stretch};
use crate::link::shm::piece::{Kind, Piece};
use crate::link::{Action, Fault, Sink, Token, Transfer};

impl Fabric {
    pub fn transfer(&self, place: usize, transfer: Transfer) -> Result<(), Transfer> {
        let Transfer { action, local, remote, done, .. } = transfer;
        let direct = &self.neighbours[place].direct;
        let way = match action {
            Action::Get if direct.is_allowed() => Way::Read,
            Action::Put if direct.is_allowed() => Way::Write,
            _ => return Err(transfer),
        };
        let address = remote.address;
        if place != self.me && self.share(Stretch { place, way, local, address }, done) {
            return Ok(());
        }
        let outcome = match direct.copy(way, local, address) {
            Ok(()) => Ok(()),
            Err(error) if is_bad_buffer(&error) => Err(Fault::BadBuffer),
            Err(_) => return Err(transfer),
        };
        let mut senders = self.senders.lock();
        count(local.len());
        STATS.single_copies.add(1);
        senders.finished.push_back((done, outcome));
        self.busy.store(true, Relaxed);
        Ok(())
    }

    /// Starts a transfer together with its target, if that seems to be inside MPI.
    fn share(&self, whole: Stretch, done: Token) -> bool {
        let (mut pending, mut senders) = (self.pending.lock(), self.senders.lock());
        if pending.is_full() {
            pending.reap(&mut senders.finished);
        }
        let (own, place) = (self.neighbours[self.me].view, whole.place);
        let lane = &mut senders.lanes[place];
        lane.absent = lane.absent && !lane.outlet.is_read();
        lane.outlet.earn(if whole.way == Way::Write { whole.local.len() } else { 0 });
        let shared = !lane.absent
            && match whole.way {
                Way::Read => pending.start(whole, unit_size(own), done, |request| {
                    lane.outlet.push(Piece::new(Kind::Pull, 0, request.as_bytes(), &[]))
                }),
                Way::Write if lane.outlet.ring.is_none() => false,
                Way::Write => {
                    pending.start(whole, unit_size(lane.outlet.view()), done, |request| {
                        lane.errands.push_back(Errand::for_put(request, own, whole.local));
                        true
                    })
                }
            };
        if shared {
            count(whole.local.len());
            senders.serve(place);
        }
        self.note_work(&pending, &senders);
        shared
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

    /// A put's token passes through `senders`, under whose lock its errand reads its data.
    #[inline(never)]
    pub(super) fn advance_transfers(&self, sink: &impl Sink) -> usize {
        let (mut pending, mut senders) = (self.pending.lock(), self.senders.lock());
        pending.reap(&mut senders.finished);
        self.note_work(&pending, &senders);
        drop(senders);
        if pending.len() == 0 {
            return 0;
        }
        let overdue = pending.take_overdue(Instant::now());
        drop(pending);
        for &(name, Stretch { place, way, local, address }) in &overdue {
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
            senders.lanes[place].absent = true;
            STATS.single_copies.add(1);
            self.note_work(&pending, &senders);
        }
        overdue.len()
    }

    fn note_work(&self, pending: &Pending, senders: &Senders) {
        self.transferring.store(pending.len() > 0, Relaxed);
        self.busy.store(senders.has_work(), Relaxed);
    }
}

fn count(bytes: usize) {
    STATS.transfers.add(1);
    STATS.bytes_transferred.add(bytes);
}

fn is_bad_buffer(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EFAULT)
}

fn copy_failure(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::ESRCH) => "its process has ended".into(),
        _ => format!(
            "reading its memory was allowed at first and now fails ({error}); \
             set btl_mx_single_copy to 0"
        ),
    }
}
