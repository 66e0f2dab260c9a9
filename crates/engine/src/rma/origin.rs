//! The side that starts an emulated operation.
//!
//! An operation ends when the target has answered and the link has let go of the local buffer,
//! in either order.

#![forbid(unsafe_code)]

use std::collections::BTreeSet;

use ferrule_base::sync::Lock;
use ferrule_base::{Action, Fault, Landing, PeerId, Sink, Span, Token, Transfer};
use ferrule_link::Link;
use ferrule_proto::rma::{ATOMIC, Answer, GET, PUT, Range, Update};
use zerocopy::IntoBytes;

use super::{Step, Table, data_frame, send_control, store_old};

struct Operation {
    peer: PeerId,
    action: Action,
    local: Span,
    done: Token,
    answered: bool,
    /// The link is reading or writing `local`.
    lent: bool,
    outcome: Result<(), Fault>,
}

#[derive(Default)]
pub struct Origin {
    operations: Lock<Table<Operation>>,
    lost: Lock<BTreeSet<u32>>,
}

impl Origin {
    /// Starts a put, get or atomic. Its token reaches the sink of the link that carries it.
    pub fn start<L: Link>(&self, link: &L, peer: PeerId, transfer: Transfer) {
        let Err(Transfer { action, local, remote, done, .. }) = link.transfer(peer, transfer)
        else {
            return;
        };
        let lent = action == Action::Put;
        let operation =
            Operation { peer, action, local, done, answered: false, lent, outcome: Ok(()) };
        let key = self.operations.lock().insert(operation);
        // `lost` either finds this operation, or has already listed its peer.
        if self.lost.lock().contains(&peer.0) {
            return self.fail(link, peer, key);
        }
        let range = Range {
            operation: key.into(),
            key: remote.key.into(),
            address: remote.address.into(),
            len: (local.len() as u64).into(),
        };
        match action {
            Action::Put => link.send(peer, data_frame(PUT, range.as_bytes(), local, step(key))),
            Action::Get => send_control(link, peer, GET, &range),
            Action::Atomic(atomic) => send_control(link, peer, ATOMIC, &Update::new(range, atomic)),
        }
    }

    /// No answer will come, so the token of an empty frame takes the failure to the link's sink.
    #[cold]
    fn fail<L: Link>(&self, link: &L, peer: PeerId, key: u64) {
        let mut operations = self.operations.lock();
        let Some(operation) = operations.get_mut(key) else { return };
        (operation.answered, operation.lent, operation.outcome) =
            (true, true, Err(Fault::PeerLost));
        drop(operations);
        link.send(peer, data_frame(PUT, &[], Span::EMPTY, step(key)));
    }

    /// Applies `change` to the operation, if there is one, and reports it if that was its end.
    fn advance(&self, sink: &impl Sink, key: u64, change: impl FnOnce(&mut Operation)) {
        let mut operations = self.operations.lock();
        let Some(operation) = operations.get_mut(key) else { return };
        change(operation);
        if operation.answered && !operation.lent {
            let (done, outcome) = (operation.done, operation.outcome);
            operations.remove(key);
            drop(operations);
            sink.done(done, outcome);
        }
    }

    pub(super) fn answered(&self, sink: &impl Sink, from: PeerId, answer: Answer) {
        self.advance(sink, answer.operation.get(), |operation| {
            if operation.peer != from || operation.answered {
                return;
            }
            operation.answered = true;
            match (operation.action, answer.value()) {
                (_, None) | (Action::Get, _) => operation.outcome = Err(Fault::Refused),
                (Action::Put, _) => {}
                (_, Some(old)) => store_old(operation.local, old),
            }
        });
    }

    pub(super) fn data(&self, from: PeerId, answer: Answer, len: usize) -> Landing {
        let key = answer.operation.get();
        let mut operations = self.operations.lock();
        let awaited = |get: &&mut Operation| {
            get.peer == from && get.action == Action::Get && !get.answered && get.local.len() == len
        };
        let Some(get) = operations.get_mut(key).filter(awaited) else { return Landing::DISCARD };
        (get.answered, get.lent) = (true, true);
        Landing { buffer: get.local, done: step(key).token() }
    }

    pub(super) fn released(&self, sink: &impl Sink, index: usize, outcome: Result<(), Fault>) {
        let Some(key) = self.operations.lock().key_at(index) else { return };
        self.advance(sink, key, |operation| {
            operation.lent = false;
            operation.answered |= outcome.is_err();
            operation.outcome = operation.outcome.and(outcome);
        });
    }

    /// Fails the operations that wait for an answer from `peer`, and all later ones.
    pub(crate) fn lost(&self, sink: &impl Sink, peer: PeerId) {
        self.lost.lock().insert(peer.0);
        let waiting = |(key, each): (u64, &Operation)| (each.peer == peer).then_some(key);
        let keys: Vec<u64> = self.operations.lock().iter().filter_map(waiting).collect();
        for key in keys {
            self.advance(sink, key, |each| {
                (each.answered, each.outcome) = (true, Err(Fault::PeerLost))
            });
        }
    }
}

fn step(key: u64) -> Step {
    Step::Origin(Table::<Operation>::index(key))
}
