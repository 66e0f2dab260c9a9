//! The side that starts an emulated operation.
//!
//! An operation ends when the target has answered and the link has let go of the local buffer,
//! in either order.

use std::collections::BTreeSet;

use ferrule_base::sync::Lock;
use ferrule_base::{
    Action, Atomics, Fault, LocalBuffer, PeerId, ReceiveBuffer, RemoteAddress, SendBuffer, Sink,
    Transfer, only_key,
};
use ferrule_link::Link;
use ferrule_proto::rma::{ANY_WINDOW, ATOMIC, Answer, FIND, GET, PUT, Range, Update};
use zerocopy::IntoBytes;

use super::{Step, Table, data_frame, send_control, store_old};

struct Operation {
    peer: PeerId,
    local: LocalBuffer,
    /// The target's address, while the adapter's key to it is being asked for.
    sought: Option<u64>,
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
        if lacks_adapter_key(link, &transfer) {
            self.emulate(link, peer, transfer);
        } else if let Err(transfer) = link.transfer(peer, transfer) {
            self.emulate(link, peer, transfer);
        }
    }

    /// [`start`](Self::start), for what the link has handed back.
    pub(crate) fn emulate<L: Link>(&self, link: &L, peer: PeerId, transfer: Transfer) {
        let seeks = lacks_adapter_key(link, &transfer);
        let Transfer { local, remote, .. } = transfer;
        let (action, memory) = (local.action(), local.span());
        let lent = action == Action::Put;
        let sought = seeks.then_some(remote.address);
        let operation = Operation { peer, local, sought, answered: false, lent, outcome: Ok(()) };
        let key = self.operations.lock().insert(operation);
        // `lost` either finds this operation, or has already listed its peer.
        if self.lost.lock().contains(&peer.0) {
            return self.fail(link, peer, key);
        }
        let range = Range {
            operation: key.into(),
            key: remote.key.into(),
            address: remote.address.into(),
            len: (memory.len() as u64).into(),
        };
        match action {
            Action::Put => {
                // SAFETY: while it is `lent`, the operation keeps its buffer and does not use it.
                let body = unsafe { SendBuffer::new(memory, step(key).token()) };
                link.send(peer, data_frame(PUT, range.as_bytes(), body));
            }
            Action::Get => send_control(link, peer, GET, &range),
            Action::Atomic(_) if seeks => send_control(link, peer, FIND, &range),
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
        link.send(peer, data_frame(PUT, &[], SendBuffer::from_static(&[], step(key).token())));
    }

    /// Applies `change` to the operation, if there is one, and reports it if that was its end.
    fn advance(&self, sink: &impl Sink, key: u64, change: impl FnOnce(&mut Operation)) {
        let mut operations = self.operations.lock();
        let Some(operation) = operations.get_mut(key) else { return };
        change(operation);
        if operation.answered && !operation.lent {
            let Operation { local, outcome, .. } =
                operations.remove(key).expect("it was just found");
            drop(operations);
            local.finish().into_iter().for_each(|token| sink.done(token, outcome));
        }
    }

    pub(super) fn answered(&self, sink: &impl Sink, from: PeerId, answer: Answer) {
        self.advance(sink, answer.operation.get(), |operation| {
            if operation.peer != from || operation.answered {
                return;
            }
            operation.answered = true;
            match (&mut operation.local, answer.value()) {
                (_, None) | (LocalBuffer::Get(_), _) => operation.outcome = Err(Fault::Refused),
                (LocalBuffer::Put(_), _) => {}
                (LocalBuffer::Atomic(_, result), Some(old)) => store_old(result, old),
            }
        });
    }

    /// Starts an atomic again, with the adapter's key that the target has found for it.
    pub(super) fn found<L: Link>(&self, link: &L, sink: &impl Sink, from: PeerId, answer: Answer) {
        let Some(pinned) = answer.value() else { return self.answered(sink, from, answer) };
        let (key, mut operations) = (answer.operation.get(), self.operations.lock());
        let awaited = operations.get_mut(key).filter(|it| it.peer == from && !it.answered);
        let Some(address) = awaited.and_then(|operation| operation.sought) else { return };
        let Operation { local, .. } = operations.remove(key).expect("it was just found");
        drop(operations);
        let remote =
            RemoteAddress { address, key: ANY_WINDOW, pinned: Some(only_key(pinned as u32)) };
        self.start(link, from, Transfer { local, local_pin: None, remote });
    }

    pub(super) fn data(&self, from: PeerId, answer: Answer, len: usize) -> ReceiveBuffer {
        let key = answer.operation.get();
        let mut operations = self.operations.lock();
        let awaited = |get: &&mut Operation| {
            get.peer == from
                && get.local.action() == Action::Get
                && !get.answered
                && get.local.len() == len
        };
        let Some(get) = operations.get_mut(key).filter(awaited) else {
            return ReceiveBuffer::DISCARD;
        };
        (get.answered, get.lent) = (true, true);
        // SAFETY: while it is `lent`, the operation keeps its buffer and does not use it.
        unsafe { ReceiveBuffer::new(get.local.span(), step(key).token()) }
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

/// Such an atomic asks for the key: a processor may not stand in for the adapter on one word.
#[inline]
fn lacks_adapter_key<L: Link>(link: &L, Transfer { local, remote, .. }: &Transfer) -> bool {
    remote.key == ANY_WINDOW
        && remote.pinned.is_none()
        && matches!(local, LocalBuffer::Atomic(..))
        && link.atomics() == Atomics::Adapter
}

fn step(key: u64) -> Step {
    Step::Origin(Table::<Operation>::index(key))
}
