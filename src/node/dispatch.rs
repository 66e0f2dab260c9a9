//! Hands what a link reports to the channel that it belongs to.

#![forbid(unsafe_code)]

use ferrule_base::{Channel, Fault, Label, Landing, PeerId, Runtime, Sink, Token};
use ferrule_link::Open;
use once_cell::race::OnceRef;

use super::progress::{self, Polled};
use crate::btl::{self, Front};
use crate::ompi::{self, RUNTIME};
use crate::{mtl, rma};

/// A link, and the BTL module that receives from it.
pub struct Port<L> {
    pub link: L,
    btl: OnceRef<'static, Front>,
}

impl<L> Port<L> {
    pub(super) fn new(link: L) -> Self {
        Self { link, btl: OnceRef::new() }
    }

    /// Sends the BTL frames that arrive here to `front`.
    pub fn deliver_to(&self, front: &'static Front) {
        self.btl.get_or_init(|| front);
    }
}

impl<L: Open> Sink for Port<L> {
    #[inline(always)]
    fn message(&self, from: PeerId, label: Label, bytes: &mut [u8]) {
        match label.channel {
            Channel::Btl => {
                if let Some(front) = self.btl.get() {
                    front.deliver(from, label.tag, bytes);
                }
            }
            Channel::Rma => {
                std::hint::cold_path();
                rma::message(&self.link, self, from, label.tag, bytes);
            }
            Channel::Mtl => mtl::frames::message(from, label.tag, bytes),
        }
    }

    #[inline]
    fn place(&self, from: PeerId, label: Label, head: &[u8], len: usize) -> Landing {
        match label.channel {
            Channel::Rma => rma::place(from, label.tag, head, len),
            Channel::Mtl => mtl::frames::place(from, label.tag, head, len),
            Channel::Btl => Landing::DISCARD,
        }
    }

    #[inline]
    fn done(&self, token: Token, outcome: Result<(), Fault>) {
        if outcome == Err(Fault::BadBuffer) {
            failed(Fault::BadBuffer);
        }
        match token.channel {
            Channel::Btl => btl::done(token.value, outcome.inspect_err(|&fault| survive(fault))),
            Channel::Rma => rma::done(&self.link, self, token.value, outcome),
            Channel::Mtl => mtl::frames::done(token.value, outcome),
        }
    }

    #[cold]
    fn lost(&self, peer: PeerId, cause: &str) {
        if progress::is_closing() {
            return;
        }
        let message = format!(
            "ferrule: rank {} lost {} over {}: {cause}",
            RUNTIME.me().rank,
            RUNTIME.describe(peer),
            L::stats().name,
        );
        if !self.btl.get().is_some_and(|front| front.report_lost(peer, &message)) {
            ompi::fatal(&message);
        }
        rma::lost(self, peer);
    }
}

/// Open MPI can outlive a peer. It would answer any other fault by touching the same memory.
#[cold]
fn survive(fault: Fault) {
    if fault != Fault::PeerLost {
        failed(fault);
    }
}

#[cold]
fn failed(fault: Fault) -> ! {
    ompi::fatal(&format!("ferrule: a transfer of rank {} failed: {fault}", RUNTIME.me().rank))
}

impl<L: Open> Polled for Port<L> {
    fn poll(&self) -> usize {
        self.link.poll(self)
    }

    fn start(&self, local: &[PeerId]) -> Result<(), String> {
        self.link.start(local)
    }

    fn is_drained(&self) -> bool {
        self.link.is_drained()
    }

    fn dump(&self) -> String {
        self.link.dump(None)
    }
}
