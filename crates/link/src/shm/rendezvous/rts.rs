//! Long bodies that their receiver gets, where single copies are the faster way.
//!
//! Only a frame that found no room in the ring becomes a request to send. Its sender would have had
//! to wait for the receiver's next poll in any case.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ferrule_base::{
    Head, Label, LocalBuffer, ReceiveBuffer, RemoteAddress, SendBuffer, Shape, Sink,
};
use zerocopy::IntoBytes;

use super::Rendezvous;
use super::table::{Method, Operation, Role};
use super::wire::{Name, RTS, Rts, WANTS_RTS, fragment};
use crate::shm::STATS;
use crate::shm::endpoint::Queued;
use crate::shm::receive::damaged;
use crate::shm::transport::UPPER_LABEL;
use crate::shm::tuning::rendezvous::SHORTEST_SINGLE_COPY;

fn unregistered(address: u64) -> RemoteAddress {
    RemoteAddress { address, key: 0, pinned: None }
}

impl Rendezvous {
    /// A peer sends a body of `len` bytes through the ring: tells it, once, if a get would be better.
    pub(super) fn ask_for_rts(&self, from: usize, len: usize) {
        if self.profile.prefers_single_copy
            && len >= SHORTEST_SINGLE_COPY
            && from != self.transport.me
            && self.reaches(from)
        {
            let peer = &mut self.state.lock().peers[from];
            peer.was_asked_for_rts = peer.was_asked_for_rts
                || self.transport.with_endpoint(from, |to| to.push(fragment(WANTS_RTS, &(), &[])));
        }
    }

    #[inline]
    pub fn send(&self, rank: usize, frame: Queued) {
        match frame.shape == Shape::Bulk && frame.body.len() >= SHORTEST_SINGLE_COPY {
            true => self.send_long(rank, frame),
            false => self.transport.send(rank, frame),
        }
    }

    fn send_long(&self, rank: usize, frame: Queued) {
        let mut state = self.state.lock();
        let (address, len) = (frame.body.as_ptr() as u64, frame.body.len());
        let name = self.transport.with_endpoint(rank, |to| {
            if !state.peers[rank].wants_rts || !to.queue.is_empty() || to.has_room(len) {
                return None;
            }
            let body = state.table.propose(address, len, Method::Rts)?;
            to.push(fragment(RTS, &Rts { body, label: frame.label.into() }, &frame.head)).then(
                || {
                    STATS.count_sent(frame.size());
                    body.name
                },
            )
        });
        let Some(name) = name else {
            drop(state);
            return self.transport.send(rank, frame);
        };
        let (local, remote) = (LocalBuffer::Put(frame.body), unregistered(address));
        let operation = Operation { rank, local, remote, role: Role::Send(name) };
        state.timed = None;
        state.table.start(name, operation, Method::Rts, None, Instant::now());
        self.busy.store(true, Relaxed);
    }

    /// Answers a request to send.
    pub(super) fn fetch(
        &self,
        from: usize,
        Rts { body, label }: Rts,
        head: &[u8],
        sink: &impl Sink,
    ) {
        let (label, len) = (Label::from_wire(label as u16), body.len as usize);
        STATS.count_received(head.len() + len);
        let peer = self.transport.neighbours[from].peer;
        let mut buffer = sink.place(peer, label.unwrap_or_else(|| damaged()), head, len);
        buffer.truncate(len);
        let (local, remote) = (LocalBuffer::Get(buffer), unregistered(body.address));
        let mut state = self.state.lock();
        state.has_new_fetch = true;
        self.start(
            &mut state,
            Operation { rank: from, local, remote, role: Role::Fetch(body.name) },
        );
    }

    /// Sends the body that a receiver could not get. It is sent no more requests.
    pub(super) fn send_declined(&self, rank: usize, name: Name, body: SendBuffer) {
        self.state.lock().peers[rank].wants_rts = false;
        let head = Head::new(name.as_bytes());
        self.transport.send(rank, Queued { shape: Shape::Bulk, label: UPPER_LABEL, head, body });
    }

    /// Where such a body goes.
    pub(super) fn take_declined(&self, from: usize, name: Name) -> Option<ReceiveBuffer> {
        let declined = &mut self.state.lock().declined;
        let at = declined.iter().position(|fetch| {
            fetch.rank == from && matches!(fetch.role, Role::Fetch(it) if it == name)
        })?;
        let LocalBuffer::Get(buffer) = declined.swap_remove(at).local else { return None };
        Some(buffer)
    }
}
