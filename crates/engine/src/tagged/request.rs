//! What the protocols need of a front end: its requests, and a way through data with gaps.

use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use ferrule_base::Span;

use super::receive::Posted;
use crate::portals::{Failure, Selector};

/// A message as a receive or a probe reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub rank: i32,
    pub tag: i32,
    pub length: usize,
}

/// Packs or unpacks one message from start to end.
pub trait Walk: Send + 'static {
    /// The length of all the data, until some has been moved.
    fn size(&self) -> usize;

    /// Packs as much as fits `buffer`, and returns how much that was.
    fn pack(&mut self, buffer: Span) -> usize;

    /// Unpacks as much of `bytes` as there is room for, and returns how much that was.
    fn unpack(&mut self, bytes: &[u8]) -> usize;

    /// How much it wants to pack at a time, at least.
    fn least_fragment(&self) -> usize {
        0
    }

    /// Memory that it packs into and unpacks from faster than any other. That has
    /// [`LONGEST_KEPT`](crate::portals::LONGEST_KEPT) bytes, and lasts as long as the walk.
    fn staging(&mut self) -> Option<Span> {
        None
    }
}

/// The data of a send or a receive.
pub enum Data<W> {
    Contiguous(Span),
    Gaps(W),
}

impl<W: Walk> Data<W> {
    #[inline(always)]
    pub fn size(&self) -> usize {
        match self {
            Self::Contiguous(span) => span.len(),
            Self::Gaps(walk) => walk.size(),
        }
    }
}

/// The protocols' part of a request, which needs no initialising.
pub struct Slot<W> {
    /// What a cancellation looks for. It stays as it is until the request is started again.
    pub(super) selector: MaybeUninit<Selector>,
    posted: MaybeUninit<Posted<W>>,
}

/// An operation that has been started. Finishing it may free it, and may start others.
///
/// # Safety
/// Each value has a slot of its own, which stays in place and is left alone until it is finished.
pub unsafe trait Request: Send + Sized + 'static {
    type Walk: Walk;

    fn slot(&self) -> NonNull<Slot<Self::Walk>>;

    /// # Safety
    /// The request that had `slot` was forgotten, and is brought back once.
    unsafe fn from_slot(slot: NonNull<Slot<Self::Walk>>) -> Self;

    fn finish_send(self, outcome: Result<(), Failure>);

    /// Finishes a receive that holds `stored` bytes of the message.
    fn finish_receive(self, message: Status, stored: usize, failure: Option<Failure>);

    fn finish_cancelled(self);
}

#[inline(always)]
pub(super) fn set_selector<R: Request>(request: &R, selector: Selector) {
    // SAFETY: the request has the slot to itself.
    unsafe { (*request.slot().as_ptr()).selector = MaybeUninit::new(selector) };
}

/// Leaves a receive's state in its request, and returns the user pointer of its next operation.
#[inline(always)]
pub(super) fn park<R: Request>(request: R, posted: Posted<R::Walk>) -> usize {
    let slot = request.slot().as_ptr();
    std::mem::forget(request);
    // SAFETY: the request has the slot to itself.
    unsafe { (*slot).posted = MaybeUninit::new(posted) };
    slot.expose_provenance()
}

/// # Safety
/// `user` came from [`park`], and is resumed once for each time it did.
#[inline(always)]
pub(super) unsafe fn resume<R: Request>(user: usize) -> (R, Posted<R::Walk>) {
    let slot = ptr::with_exposed_provenance_mut::<Slot<R::Walk>>(user);
    // SAFETY: the caller's promise; a parked request is not finished.
    unsafe { (R::from_slot(NonNull::new_unchecked(slot)), (*slot).posted.assume_init_read()) }
}
