//! The links under the built-in provider: shared memory, and one remote link chosen at run time.

#![forbid(unsafe_code)]

use ferrule_base::{Access, Label, Outgoing, PeerId, Pin, Sink, Span, Transfer};
use ferrule_link::route::Route;
use ferrule_link::shm::Shm;
use ferrule_link::tcp::Tcp;
use ferrule_link::{Link, Open};

use crate::node::Lease;

pub type Links = Route<Remote>;

/// Opens shared memory and the remote link called `name`. The error is a message for the user.
pub fn open(lease: &Lease, name: &str) -> Result<Links, String> {
    fn first<L: Open>(lease: &Lease) -> Result<Option<&'static L>, String> {
        Ok(lease.open::<L>()?.first().map(|port| &port.link))
    }

    let remote = match name {
        "tcp" => first(lease)?.map(Remote::Tcp),
        #[cfg(feature = "verbs")]
        "rc" => first(lease)?.map(Remote::Rc),
        #[cfg(feature = "verbs")]
        "ud" => first(lease)?.map(Remote::Ud),
        _ => return Err(format!("link is {name}, but this Ferrule was built with VERBS=0")),
    };
    Ok(Route::new(first::<Shm>(lease)?, lease.keep(remote.unwrap_or(Remote::Absent))))
}

/// The first port of a remote link. One type for all keeps the MTL to one copy of its code.
pub enum Remote {
    Tcp(&'static Tcp),
    #[cfg(feature = "verbs")]
    Rc(&'static ferrule_link::rc::Rc),
    #[cfg(feature = "verbs")]
    Ud(&'static ferrule_link::ud::Ud),
    /// This host has no port, so no peer is resolved to it.
    Absent,
}

macro_rules! forward {
    ($remote:ident.$method:ident($($argument:expr),*), $absent:expr) => {
        match $remote {
            Remote::Tcp(link) => link.$method($($argument),*),
            #[cfg(feature = "verbs")]
            Remote::Rc(link) => link.$method($($argument),*),
            #[cfg(feature = "verbs")]
            Remote::Ud(link) => link.$method($($argument),*),
            Remote::Absent => $absent,
        }
    };
}

impl Link for Remote {
    fn max_message(&self) -> usize {
        forward!(self.max_message(), usize::MAX)
    }

    fn reach(&self, peer: PeerId) -> Result<String, String> {
        forward!(self.reach(peer), Err("this host has no port for the MTL's link parameter".into()))
    }

    #[inline(never)]
    fn try_send(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        forward!(self.try_send(peer, label, head, body), false)
    }

    fn try_send_bulk(&self, peer: PeerId, label: Label, head: &[u8], body: &[u8]) -> bool {
        forward!(self.try_send_bulk(peer, label, head, body), false)
    }

    fn send(&self, peer: PeerId, frame: Outgoing) {
        forward!(self.send(peer, frame), unreachable!("no peer is resolved to an absent link"));
    }

    /// The node polls the port itself.
    fn poll<S: Sink>(&self, _: &S) -> usize {
        0
    }

    fn pin(&self, memory: Span, access: Access) -> Option<Pin> {
        forward!(self.pin(memory, access), None)
    }

    fn unpin(&self, pin: Pin) {
        forward!(self.unpin(pin), ());
    }

    fn transfer(&self, peer: PeerId, transfer: Transfer) -> Result<(), Transfer> {
        forward!(self.transfer(peer, transfer), Err(transfer))
    }

    fn is_drained(&self) -> bool {
        forward!(self.is_drained(), true)
    }

    fn dump(&self, peer: Option<PeerId>) -> String {
        forward!(self.dump(peer), String::new())
    }
}
