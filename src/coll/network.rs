//! The engine's messages between hosts, through whichever PML runs.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::pin::Pin;
use std::ptr;
use std::task::{Context, Poll};

use ferrule_engine::coll::Network;

use super::component::services;
use super::vigil::Lookout;
use super::{STATS, count};
use crate::ompi::{self, SUCCESS};

/// The messages of one collective.
pub struct Pml<'a> {
    lookout: &'a Lookout,
    tag: c_int,
    pub error: Cell<c_int>,
    /// The last thing that it did was to send, which a PML may hold back until it next polls.
    pub may_be_held: Cell<bool>,
}

impl<'a> Pml<'a> {
    /// # Safety
    /// The communicator lives as long as this, and every transfer is polled until it ends.
    #[inline(always)]
    pub unsafe fn new(lookout: &'a Lookout, tag: c_int) -> Self {
        Self { lookout, tag, error: Cell::new(SUCCESS), may_be_held: Cell::new(false) }
    }

    fn start(&self, peer: usize, bytes: *mut u8, len: usize, sends: bool) -> Transfer<'_> {
        let comm = self.lookout.comm.raw;
        // SAFETY: the transfer borrows the bytes, and by the promise of `new`'s caller it lasts
        // until the PML is done with them.
        let request =
            unsafe { (services().transfer)(bytes, len, peer as c_int, self.tag, comm, sends) };
        if request.is_null() {
            let peer = self.lookout.describe(peer);
            ompi::fatal(&format!(
                "coll/ferrule: the PML cannot reach {peer}; check its transports"
            ));
        }
        Transfer { pml: self, request, peer }
    }
}

pub struct Transfer<'a> {
    pml: &'a Pml<'a>,
    /// NULL once it has ended.
    request: *mut c_void,
    peer: usize,
}

impl Future for Transfer<'_> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, _: &mut Context) -> Poll<()> {
        let mut error = SUCCESS;
        // SAFETY: the request is live until this has freed it.
        if !self.request.is_null() && !unsafe { (services().test)(self.request, &mut error) } {
            self.pml.lookout.await_message(Some(self.peer));
            self.pml.may_be_held.set(false);
            return Poll::Pending;
        }
        self.request = ptr::null_mut();
        self.pml.lookout.await_message(None);
        if error != SUCCESS {
            self.pml.error.set(error);
        }
        Poll::Ready(())
    }
}

impl Network for Pml<'_> {
    type Transfer<'a>
        = Transfer<'a>
    where
        Self: 'a;

    fn send<'a>(&'a self, to: usize, bytes: &'a [u8]) -> Transfer<'a> {
        count(&STATS.sent, 1);
        count(&STATS.bytes_sent, bytes.len());
        self.may_be_held.set(true);
        self.start(to, bytes.as_ptr().cast_mut(), bytes.len(), true)
    }

    fn receive<'a>(&'a self, from: usize, room: &'a mut [u8]) -> Transfer<'a> {
        count(&STATS.received, 1);
        self.start(from, room.as_mut_ptr(), room.len(), false)
    }
}
