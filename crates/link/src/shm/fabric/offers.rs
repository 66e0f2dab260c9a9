//! Long bodies that their receiver fetches, where single copies are the faster way.
//!
//! Only a frame that found no room in the ring is offered. Its sender would have had to wait for
//! the receiver's next poll in any case.

use ferrule_base::{Fault, Landing, Outgoing, Shape, Sink};
use zerocopy::IntoBytes;

use super::Fabric;
use super::transfers::copy_failure;
use crate::shm::direct::Way;
use crate::shm::errand::Request;
use crate::shm::pending::{Ending, Method, Stretch};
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

    /// Sends only the head of `frame`, or does nothing and returns false.
    pub(super) fn offer(&self, place: usize, frame: &Outgoing) -> bool {
        let &Outgoing { label, shape, head, body, done, .. } = frame;
        if shape != Shape::Bulk || body.len() < assist::SHORTEST {
            return false;
        }
        let (mut pending, mut senders) = (self.pending.lock(), self.senders.lock());
        let lane = &mut senders.lanes[place];
        let whole = Stretch { place, way: Way::Write, local: body, address: body.address() };
        let offered = lane.wants_offers
            && lane.outlet.queue.is_empty()
            && !lane.outlet.has_room(body.len())
            && pending.start(
                whole,
                Method::Offer,
                Ending { token: done, offer: None },
                |request| {
                    lane.outlet.push(Piece::new(
                        Kind::Offer,
                        label.to_wire(),
                        request.as_bytes(),
                        &head,
                    ))
                },
            );
        if offered {
            STATS.count_sent(frame.size());
            self.note_work(&pending, &senders);
        }
        offered
    }

    pub fn fetch(&self, place: usize, offer: Request, landing: Landing, sink: &impl Sink) {
        let sender = &self.neighbours[place];
        let local = landing.buffer.take(offer.len as usize);
        let whole = Stretch { place, way: Way::Read, local, address: offer.address };
        let ending = Ending { token: landing.done, offer: Some(offer.name.claim(sender.view)) };
        if let Err(error) = self.start(whole, ending) {
            sink.lost(sender.peer, &copy_failure(&error));
            landing.done.into_iter().for_each(|token| sink.done(token, Err(Fault::PeerLost)));
        }
    }
}
