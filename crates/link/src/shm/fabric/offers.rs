//! Long bodies that their receiver fetches, where single copies are the faster way.
//!
//! Only a frame that found no room in the ring is offered. Its sender would have had to wait for
//! the receiver's next poll in any case.

use ferrule_base::{Fault, LocalBuffer, Outgoing, ReceiveBuffer, Shape, Sink};
use zerocopy::IntoBytes;

use super::transfers::copy_failure;
use super::{Fabric, Lane};
use crate::shm::errand::Request;
use crate::shm::pending::{Method, Whole};
use crate::shm::piece::{Kind, Piece};
use crate::shm::{STATS, assist};

impl Fabric {
    /// A peer streams a body of `len` bytes: tells it, once, if offers would be better.
    pub fn invite(&self, place: usize, len: usize) {
        if self.habits.copies_directly
            && len >= assist::SHORTEST
            && place != self.me
            && self.neighbours[place].direct.is_allowed()
        {
            let lane = &mut self.senders.lock().lanes[place];
            lane.invited =
                lane.invited || lane.outlet.push(Piece::new(Kind::Invitation, 0, &[], &[]));
        }
    }

    pub fn accept_invitation(&self, place: usize) {
        self.senders.lock().lanes[place].wants_offers = true;
    }

    /// Sends only the head of `frame`, or does nothing and hands it back.
    pub(super) fn offer(&self, place: usize, frame: Outgoing) -> Option<Outgoing> {
        let (address, len) = (frame.body.as_ptr() as u64, frame.body.len());
        if frame.shape != Shape::Bulk || len < assist::SHORTEST {
            return Some(frame);
        }
        let (mut pending, mut senders) = (self.pending.lock(), self.senders.lock());
        let Lane { outlet, wants_offers, .. } = &mut senders.lanes[place];
        if !*wants_offers || !outlet.queue.is_empty() || outlet.has_room(len) {
            return Some(frame);
        }
        let Some(request) = pending.propose(address, len, Method::Offer, |request| {
            outlet.push(Piece::new(
                Kind::Offer,
                frame.label.to_wire(),
                request.as_bytes(),
                &frame.head,
            ))
        }) else {
            return Some(frame);
        };
        STATS.count_sent(frame.size());
        let whole = Whole { place, local: LocalBuffer::Put(frame.body), address, offer: None };
        pending.start(request, whole, Method::Offer, outlet);
        self.note_work(&pending, &senders);
        None
    }

    pub fn fetch(&self, place: usize, offer: Request, mut buffer: ReceiveBuffer, sink: &impl Sink) {
        let sender = &self.neighbours[place];
        buffer.truncate(offer.len as usize);
        let (local, claim) = (LocalBuffer::Get(buffer), offer.name.claim(sender.view));
        let whole = Whole { place, local, address: offer.address, offer: Some(claim) };
        if let Err((error, local)) = self.start(whole) {
            sink.lost(sender.peer, &copy_failure(&error));
            local.finish().into_iter().for_each(|token| sink.done(token, Err(Fault::PeerLost)));
        }
    }
}
