//! Links: the ways in which bytes reach a peer. A link knows nothing of Open MPI.
//!
//! What every link promises:
//! - Each frame arrives exactly once and intact, or [`Sink::lost`] names the peer.
//! - Frames to one peer reach [`Sink::message`] or [`Sink::place`] in the order they were handed
//!   over, except that any later frame may overtake a background one, and that
//!   acknowledgements keep no order.
//! - It never refuses or blocks: it connects at the first send and queues without limit.
//! - A frame is complete only when it needs no further call by this process, other than the polls
//!   in which the datagram link repeats a lost packet.
//! - It calls the sink only from [`Link::poll`], with no lock held and its state up to date,
//!   because the sink may send, and may poll again. A nested poll delivers, but may not get
//!   far: what the outer one is delivering still takes up room.
//!
//! What a link may rely on: `poll` runs on one thread at a time, though it may nest. Every other
//! method may run on any thread, beside `poll`, when [`threaded`](ferrule_base::sync::threaded).

pub mod bell;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod net;
pub mod network;
#[cfg(feature = "verbs")]
pub mod rc;
#[cfg(feature = "verbs")]
pub mod rdma;
pub mod route;
pub mod shm;
pub mod simulated;
pub mod tcp;
pub mod testing;
pub mod thread;
#[cfg(feature = "verbs")]
pub mod ud;
#[cfg(feature = "verbs")]
mod verbs;

use std::sync::Arc;

use bell::Bell;
use ferrule_base::stats::Stats;
use ferrule_base::{Access, Atomics, Label, Outgoing, PeerId, Pin, Runtime, Sink, Span, Transfer};

/// Every link carries messages of at least this many bytes.
pub const MIN_MESSAGE: usize = 512;

/// No link [sends in line](Link::try_send_in_line) a longer body.
pub const LONGEST_IN_LINE: usize = 40;

/// Moves frames to and from peers. The module's documentation has the rules.
pub trait Link: Send + Sync + 'static {
    /// The most bytes, head and body together, in a [`Shape::Message`] frame.
    fn max_message(&self) -> usize;

    /// Says why this link can, or cannot, serve `peer`, from what the peer published.
    ///
    /// Both sides must come to the same answer. It makes no connection and never waits for the
    /// peer. A link also accepts frames from, and replies to, peers it was not asked about,
    /// if they are of this job.
    fn reach(&self, peer: PeerId) -> Result<String, String>;

    /// Sends a message now, leaving both slices free for reuse, or does nothing and returns false.
    ///
    /// `head` has at most [`MAX_HEAD`] bytes.
    fn try_send(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool;

    /// [`try_send`](Self::try_send) for the link's commonest case alone, if it can do that without
    /// calling a function but its device's. A caller that tries this first saves few registers for it.
    #[inline(always)]
    fn try_send_in_line(&self, _peer: PeerId, _label: Label, _head: &[u8], _body: &[u8]) -> bool {
        false
    }

    /// Like [`try_send`](Self::try_send), for a [`Shape::Bulk`] frame. A link also declines where
    /// a message would be faster.
    fn try_send_bulk(&self, _peer: PeerId, _label: Label, _head: &[u8], _body: &[u8]) -> bool {
        false
    }

    /// Sends or queues a frame. The token of its body reaches [`Sink::done`] in a later poll.
    fn send(&self, peer: PeerId, frame: Outgoing);

    /// [`send`](Self::send), for a short message that a peer waits for and nobody here does. So that
    /// it needs no further call by this process, it may pass earlier frames, and later ones may pass it.
    fn send_ack(&self, peer: PeerId, frame: Outgoing) {
        self.send(peer, frame);
    }

    /// Sends on whatever is held back for `peer` to share a system call with later frames.
    ///
    /// A link that batches has the first such frames complete only at a poll. So this is for a
    /// blocking send that returns without one.
    #[inline(always)]
    fn flush(&self, _peer: PeerId) {}

    /// Does a bounded amount of work without blocking, and returns the number of events.
    fn poll<S: Sink>(&self, sink: &S) -> usize;

    /// Whether it has no peer yet, so that a few polls may be left out.
    fn is_unused(&self) -> bool {
        false
    }

    /// A bell that this link's peers can ring, if it has one.
    fn own_bell(self: Arc<Self>) -> Option<Bell> {
        None
    }

    /// Gives the link the bell of the thread that polls while the rank computes, or takes it away.
    fn set_bell(&self, _bell: Option<&Bell>) {}

    /// Polls have found nothing, and are about to stop. It runs as a poll does.
    fn doze(&self) {}

    /// Whether the bell will ring when a peer next waits for a poll. Any thread may ask.
    fn will_ring(&self) -> bool {
        false
    }

    /// Makes memory ready for [`transfer`](Self::transfer), here and by peers.
    ///
    /// With `None`, operations on that memory are emulated over frames.
    fn pin(&self, _memory: Span, _access: Access) -> Option<Pin> {
        None
    }

    /// Releases what [`pin`](Self::pin) gave.
    fn unpin(&self, _pin: Pin) {}

    /// Starts a put, get or atomic by the link's own means, or hands it back to be emulated.
    ///
    /// Its token reaches [`Sink::done`] once the effect is visible at the target. A link that
    /// finds out later that it cannot do it calls [`Sink::emulate`].
    fn transfer(&self, _peer: PeerId, transfer: Transfer) -> Result<(), Transfer> {
        Err(transfer)
    }

    /// Who performs atomics.
    fn atomics(&self) -> Atomics {
        Atomics::Emulated
    }

    /// Nobody here will use `peer` again. Later polls may free what the link holds for it, after
    /// sending what is queued.
    fn part(&self, _peer: PeerId) {}

    /// Whether `peer` is known to have closed in good order, and so will never read again.
    fn has_closed(&self, _peer: PeerId) -> bool {
        false
    }

    /// Whether closing now would lose nothing. Before closing, a link is polled for a bounded
    /// time until this holds.
    fn is_drained(&self) -> bool;

    /// The queues and credits of one peer, or of all that are in use, a line each.
    fn dump(&self, peer: Option<PeerId>) -> String;
}

/// A link that a process opens once, for all front ends. Dropping it frees everything.
pub trait Open: Link + Sized {
    /// The counters that all links of this kind share.
    fn stats() -> &'static Stats;

    /// Reads the parameters, opens one link for each port, and publishes their addresses.
    ///
    /// The error is the cause and the remedy, for the user. A host with no usable port returns
    /// no links, and still publishes, so that peers need not wait for it.
    fn open(runtime: &'static dyn Runtime) -> Result<Vec<Self>, String>;

    /// Why [`open`](Self::open) returned no links, and the remedy, unless that was asked for.
    fn why_none() -> Option<String> {
        None
    }

    /// Called once what the peers published can be read, with the ranks of this host and job.
    fn start(&self, _local: &[PeerId]) -> Result<(), String> {
        Ok(())
    }
}
