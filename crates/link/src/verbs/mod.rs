//! A small safe layer over libibverbs' classic calls, for the RC and UD links.
//!
//! Each object keeps alive what it was made from, so they may be dropped in any order. Memory is
//! named by [`Span`](ferrule_base::Span), whose maker vouches for it until the work completes.
//! libibverbs is thread-safe, so objects may be shared with a private thread, but for
//! [private](Cq::private) completion queues.

mod address;
mod budget;
mod cm;
mod completion;
mod config;
mod device;
mod event;
mod locality;
mod memory;
mod pairing;
mod ports;
mod queue_pair;
mod rails;
mod receives;
mod record;
mod trial;
mod unlocked;
mod work;

use std::io;
use std::ptr::NonNull;

pub use budget::{Budget, Host};
pub use cm::{CM_DATA_BYTES, CmChannel, CmEvent, CmId};
pub use completion::{Completion, Completions, Cq, Status};
pub use config::Config;
pub use device::{Caps, Port};
pub use event::Event;
pub use memory::{Buffers, PinError, Region, locked_memory_limit, page_size};
pub use pairing::{Partner, partner};
pub use ports::{Ports, Rail, Selection, has_active_port};
pub use queue_pair::{AddressHandle, Path, Qp, QpSizes, RcTuning, Srq};
pub use receives::Receives;
pub use record::{PortRecord, Protocol};
pub use trial::{Abilities, Findings, Service, try_out};
pub use work::{Sge, Work};

/// Bytes that the adapter puts before the payload of every datagram it receives.
pub const GRH_BYTES: usize = 40;

/// A verbs call that failed.
#[derive(Debug, thiserror::Error)]
#[error("{call} failed: {cause}")]
pub struct Error {
    pub call: &'static str,
    pub cause: io::Error,
}

impl Error {
    /// Whether releasing pinned memory might help.
    pub fn is_shortage(&self) -> bool {
        matches!(self.cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM | libc::EAGAIN))
    }

    /// Whether the driver dislikes what was asked, so that waiting for the network will not help.
    pub fn is_refusal(&self) -> bool {
        matches!(self.cause.raw_os_error(), Some(libc::EINVAL | libc::EOPNOTSUPP | libc::ENOSYS))
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// The outcome of a call that returns zero, or else an error number or -1 with `errno` set.
#[inline(always)]
fn check(call: &'static str, code: i32) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Error { call, cause: cause_of(code) }) }
}

#[cold]
fn cause_of(code: i32) -> io::Error {
    if code == -1 { io::Error::last_os_error() } else { io::Error::from_raw_os_error(code.abs()) }
}

/// An object that libibverbs or librdmacm made, and that its wrapper destroys.
struct Handle<T>(NonNull<T>);

// SAFETY: both libraries tie no object to a thread, and lock each unless told not to. A queue pair
// without locks is used through `&mut`, and a completion queue's maker vouches for it.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// The outcome of a call that returns an object, or else null with `errno` set.
    fn new(call: &'static str, object: *mut T) -> Result<Self> {
        let failed = || Error { call, cause: io::Error::last_os_error() };
        NonNull::new(object).map(Self).ok_or_else(failed)
    }

    #[inline(always)]
    fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// The C structs that are filled in field by field, starting from zero.
///
/// # Safety
/// All zero bytes are a valid value of the type.
unsafe trait Blank: Sized {
    #[inline(always)]
    fn blank() -> Self {
        // SAFETY: the implementer promised it.
        unsafe { std::mem::zeroed() }
    }
}

macro_rules! blank {
    ($($name:ident)*) => {$(
        // SAFETY: it holds only integers, raw pointers and enums that have a zero variant.
        unsafe impl Blank for rdma_sys::$name {}
    )*};
}
blank!(ibv_ah_attr ibv_async_event ibv_device_attr ibv_port_attr ibv_qp_attr ibv_qp_init_attr);
blank!(ibv_cq_init_attr_ex ibv_parent_domain_init_attr ibv_send_wr ibv_srq_init_attr);
blank!(ibv_td_init_attr ibv_wc);
