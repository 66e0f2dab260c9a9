//! The engine's messages between hosts, through whichever PML runs.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::pin::Pin;
use std::task::{Context, Poll};

use ferrule_base::Span;
use ferrule_engine::coll::Network;

use super::component::services;
use super::vigil::Lookout;
use super::{STATS, count};
use crate::ompi::{self, SUCCESS};
use crate::pml::direct::{self, Direct};
use crate::worker::helper;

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
        let (comm, rank) = (self.lookout.comm.raw, peer as c_int);
        // SAFETY: the transfer borrows the bytes, and by the promise of `new`'s caller it lasts
        // until the PML is done with them. Only Ferrule's PML has a helper.
        let request = unsafe {
            if helper::is_enabled() {
                let direct = direct::start(comm, rank, self.tag, Span::new(bytes, len), sends);
                return Transfer { pml: self, request: direct.map(Request::Direct), peer };
            }
            (services().transfer)(bytes, len, rank, self.tag, comm, sends)
        };
        if request.is_null() {
            let peer = self.lookout.describe(peer);
            ompi::fatal(&format!(
                "coll/ferrule: the PML cannot reach {peer}; check its transports"
            ));
        }
        Transfer { pml: self, request: Some(Request::OpenMpis(request)), peer }
    }
}

enum Request {
    OpenMpis(*mut c_void),
    Direct(Direct),
}

impl Request {
    /// Its error code, or itself while it is pending.
    fn test(self) -> Result<c_int, Self> {
        let mut error = SUCCESS;
        match self {
            Self::Direct(direct) => direct.test().map_err(Self::Direct),
            // SAFETY: the request is live until this has freed it.
            Self::OpenMpis(request) if unsafe { (services().test)(request, &mut error) } => {
                Ok(error)
            }
            Self::OpenMpis(_) => Err(self),
        }
    }
}

pub struct Transfer<'a> {
    pml: &'a Pml<'a>,
    /// `None` once it has ended.
    request: Option<Request>,
    peer: usize,
}

impl Future for Transfer<'_> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, _: &mut Context) -> Poll<()> {
        let error = match self.request.take().map_or(Ok(SUCCESS), Request::test) {
            Ok(error) => error,
            Err(pending) => {
                self.request = Some(pending);
                self.pml.lookout.await_message(Some(self.peer));
                self.pml.may_be_held.set(false);
                return Poll::Pending;
            }
        };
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
