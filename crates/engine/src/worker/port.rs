//! A link in the worker's hands: what it reports goes to the receiver of its channel.

#![forbid(unsafe_code)]

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ferrule_base::{Channel, Fault, Label, PeerId, ReceiveBuffer, Sink, Token, Transfer};
use ferrule_link::Link;
use ferrule_link::bell::Bell;
use once_cell::sync::OnceCell;

use super::{Favourite, Receiver, Shared};

/// Who takes each channel's frames.
pub type Receivers = [OnceCell<Arc<dyn Receiver>>; Channel::COUNT];

pub struct Port<L> {
    pub link: Arc<L>,
    pub name: &'static str,
    pub receivers: Receivers,
    pub shared: Arc<Shared>,
}

impl<L> Port<L> {
    #[inline(always)]
    fn receiver(&self, channel: Channel) -> Option<&dyn Receiver> {
        self.receivers[channel as usize].get().map(Arc::as_ref)
    }

    #[cold]
    fn failed(&self, fault: Fault) {
        let Shared { runtime, departures, closing, .. } = &*self.shared;
        match fault {
            Fault::BadBuffer => {
                let rank = runtime.me().rank;
                runtime.fatal(&format!("ferrule: a transfer of rank {rank} failed: {fault}"));
            }
            Fault::PeerLost if !closing.load(Ordering::Relaxed) => departures.end_if_any(),
            Fault::PeerLost | Fault::Refused => {}
        }
    }
}

impl<L: Link> Sink for Port<L> {
    #[inline(always)]
    fn message(&self, from: PeerId, label: Label, bytes: &mut [u8]) {
        if let Some(receiver) = self.receiver(label.channel) {
            return receiver.message(from, label.tag, bytes);
        }
        std::hint::cold_path();
        if label.channel == Channel::Rma {
            self.shared.rma.message(&*self.link, self, from, label.tag, bytes);
        }
    }

    #[inline]
    fn place(&self, from: PeerId, label: Label, head: &[u8], len: usize) -> ReceiveBuffer {
        match (self.receiver(label.channel), label.channel) {
            (Some(receiver), _) => receiver.place(from, label.tag, head, len),
            (None, Channel::Rma) => self.shared.rma.place(from, label.tag, head, len),
            (None, _) => ReceiveBuffer::DISCARD,
        }
    }

    #[inline]
    fn done(&self, token: Token, outcome: Result<(), Fault>) {
        if let Err(fault) = outcome {
            self.failed(fault);
        }
        match self.receiver(token.channel()) {
            Some(receiver) => receiver.done(token, outcome),
            None if token.channel() == Channel::Rma => {
                self.shared.rma.done(&*self.link, self, token, outcome);
            }
            None => unreachable!("a channel that sends has a receiver"),
        }
    }

    #[cold]
    fn emulate(&self, peer: PeerId, transfer: Transfer) {
        self.shared.rma.origin.emulate(&*self.link, peer, transfer);
    }

    #[cold]
    fn lost(&self, peer: PeerId, cause: &str) {
        let Shared { runtime, rma, departures, closing } = &*self.shared;
        let closing = closing.load(Ordering::Relaxed);
        if closing && runtime.all_are_finalizing() {
            return;
        }
        let (me, other) = (runtime.me().rank, runtime.describe(peer));
        let message = format!("ferrule: rank {me} lost {other} over {}: {cause}", self.name);
        if closing {
            // Open MPI's communicators are gone, so nothing shows whether the peer was needed.
            return runtime.warn(&format!("{message}; it may lack this rank's last messages"));
        }
        if !self.receivers.iter().filter_map(OnceCell::get).any(|it| it.survives(peer, &message)) {
            if !runtime.may_leave(peer) {
                runtime.fatal(&message);
            }
            runtime.trace(&format!("goes on without {other}, lost over {}: {cause}", self.name));
            departures.add(peer, message);
        }
        rma.origin.lost(self, peer);
    }
}

/// A port whose caller knows the receiver of one channel, and so spares its frames a look-up and a call.
pub struct Favouring<'a, L, R> {
    pub port: &'a Port<L>,
    pub receiver: &'a R,
}

impl<L: Link, R: Favourite> Sink for Favouring<'_, L, R> {
    #[inline(always)]
    fn message(&self, from: PeerId, label: Label, bytes: &mut [u8]) {
        if label.channel == R::CHANNEL {
            return self.receiver.message(from, label.tag, bytes);
        }
        self.port.message(from, label, bytes);
    }

    fn place(&self, from: PeerId, label: Label, head: &[u8], len: usize) -> ReceiveBuffer {
        self.port.place(from, label, head, len)
    }

    fn done(&self, token: Token, outcome: Result<(), Fault>) {
        self.port.done(token, outcome);
    }

    fn emulate(&self, peer: PeerId, transfer: Transfer) {
        self.port.emulate(peer, transfer);
    }

    fn lost(&self, peer: PeerId, cause: &str) {
        self.port.lost(peer, cause);
    }
}

/// A port, whatever its link.
pub trait AnyPort: Any + Send + Sync {
    fn poll(&self) -> usize;
    fn is_unused(&self) -> bool;
    fn own_bell(&self) -> Option<Bell>;
    fn set_bell(&self, bell: Option<&Bell>);
    fn doze(&self);
    fn will_ring(&self) -> bool;
    fn is_drained(&self) -> bool;
    fn dump(&self) -> String;
    fn receivers(&self) -> &Receivers;
    fn link(&self) -> *const ();
}

impl<L: Link> AnyPort for Port<L> {
    fn poll(&self) -> usize {
        self.link.poll(self)
    }

    fn is_unused(&self) -> bool {
        self.link.is_unused()
    }

    fn own_bell(&self) -> Option<Bell> {
        self.link.clone().own_bell()
    }

    fn set_bell(&self, bell: Option<&Bell>) {
        self.link.set_bell(bell);
    }

    fn doze(&self) {
        self.link.doze();
    }

    fn will_ring(&self) -> bool {
        self.link.will_ring()
    }

    fn is_drained(&self) -> bool {
        self.link.is_drained()
    }

    fn dump(&self) -> String {
        self.link.dump(None)
    }

    fn receivers(&self) -> &Receivers {
        &self.receivers
    }

    fn link(&self) -> *const () {
        Arc::as_ptr(&self.link).cast()
    }
}
