//! A device's asynchronous events.

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};

use rdma_sys::ibv_event_type::*;
use rdma_sys::*;

use super::{Blank, Port};

/// An event that a link must act on or tell the user about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Traffic resumes if the port returns soon enough.
    PortDown,
    /// The port's address was removed.
    AddressGone,
    /// It was added again. Address handles and connections made before may not work.
    AddressBack,
    /// The shared receive queue with this tag fell below the limit that it was armed with.
    SrqLow(usize),
    /// The queue pair with this number failed, for the cause given.
    QpFailed(u32, &'static str),
    /// Nothing on the port works any more, for the cause given.
    Fatal(&'static str),
}

impl Port {
    /// Readable while an event waits.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context is open, and keeps its descriptor until it closes.
        unsafe { BorrowedFd::borrow_raw((*self.context.handle.raw()).async_fd) }
    }

    /// The next event that matters, passing over harmless ones. It is a system call.
    pub fn next_event(&self) -> Option<Event> {
        loop {
            let mut raw = ibv_async_event::blank();
            // SAFETY: the context is open, and its descriptor does not block.
            if unsafe { ibv_get_async_event(self.context.handle.raw(), &mut raw) } != 0 {
                return None;
            }
            // SAFETY: drivers have events that the Rust enum lacks, so it is read as a number.
            let kind = unsafe { (&raw const raw.event_type).cast::<u32>().read() };
            let event = self.interpret(kind, &raw.element);
            // SAFETY: each event is acknowledged once.
            unsafe { ibv_ack_async_event(&mut raw) };
            if event.is_some() {
                return event;
            }
        }
    }

    fn interpret(&self, kind: u32, about: &ibv_async_event_element_t) -> Option<Event> {
        let is = |other: ibv_event_type| kind == other as u32;
        // SAFETY: used for port events only, which carry a port number.
        let ours = || unsafe { about.port_num } == i32::from(self.number);
        // SAFETY: used for queue pair events only, whose object lives until they are acknowledged.
        let failed = |cause| Event::QpFailed(unsafe { (*about.qp).qp_num }, cause);
        if is(IBV_EVENT_QP_LAST_WQE_REACHED) {
            // SAFETY: as for `failed`, and each queue pair's context is a flag that outlives it.
            unsafe { &*(*about.qp).qp_context.cast::<AtomicBool>() }.store(true, Ordering::Release);
        }
        Some(match () {
            () if is(IBV_EVENT_PORT_ERR) && ours() => Event::PortDown,
            () if (is(IBV_EVENT_GID_CHANGE) || is(IBV_EVENT_LID_CHANGE)) && ours() => {
                self.check_address()?
            }
            () if is(IBV_EVENT_SRQ_LIMIT_REACHED) => {
                // SAFETY: the event names a queue, which lives until it is acknowledged.
                Event::SrqLow(unsafe { (*about.srq).srq_context }.addr())
            }
            () if is(IBV_EVENT_QP_FATAL) => failed("the queue pair had a fatal error"),
            () if is(IBV_EVENT_QP_REQ_ERR) => failed("the peer sent an invalid request"),
            () if is(IBV_EVENT_QP_ACCESS_ERR) => failed("the peer addressed unregistered memory"),
            () if is(IBV_EVENT_CQ_ERR) => Event::Fatal("a completion queue overran or failed"),
            () if is(IBV_EVENT_SRQ_ERR) => Event::Fatal("the shared receive queue failed"),
            () if is(IBV_EVENT_DEVICE_FATAL) => Event::Fatal("the adapter failed or was removed"),
            () => return None,
        })
    }
}
