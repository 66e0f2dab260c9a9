//! The system's `libportals`, through `glue.c`, whose types these mirror.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use ferrule_base::Span;
use rustc_hash::FxHashMap;

use crate::portals::{Envelope, Failure, Process, Rendezvous, Selector};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the event queue is empty")]
    Empty,
    #[error("events were dropped; raise send_event_queue_size and recv_event_queue_size")]
    EventsDropped,
    #[error("it is in use")]
    InUse,
    #[error("the interface is out of resources")]
    NoSpace,
    #[error("an argument is invalid")]
    Invalid,
    #[error("the library reports a failure")]
    Failed,
}

fn check(status: u32) -> Result<(), Error> {
    use Error::*;
    let errors = [Empty, EventsDropped, InUse, NoSpace, Invalid, Failed];
    status.checked_sub(1).map_or(Ok(()), |index| Err(errors[index as usize]))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Portal {
    Receive = 12,
    Read = 13,
    Control = 14,
}

#[derive(Clone, Copy, Debug)]
pub enum Queue {
    Sends,
    Receives,
    Signals,
}

/// What a match entry is for, which decides its portal, list and options.
#[derive(Clone, Copy)]
pub enum Role {
    Posted,
    Block,
    Headers,
    Registered,
    Mailbox,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Put,
    PutOverflow,
    Search,
    Send,
    Ack,
    Reply,
    Disabled,
    Unlinked,
    Freed,
    Other,
}

#[derive(Default)]
#[repr(C)]
pub struct Facts {
    pub physical: u64,
    pub max_msg_size: u64,
    pub max_entries: u64,
    pub max_unexpected_headers: u64,
}

/// A match entry, a search, a put or a get.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Request {
    pub start: usize,
    pub length: u64,
    pub process: u64,
    pub bits: u64,
    pub ignore: u64,
    pub header: u64,
    pub offset: u64,
    pub min_free: u64,
    pub user: u64,
}

impl Request {
    pub fn new(memory: Span, process: Process, bits: u64) -> Self {
        let start = if memory.is_empty() { 0 } else { memory.start().expose_provenance() };
        Self { start, length: memory.len() as u64, process: process.0, bits, ..Self::default() }
    }

    pub fn selecting(memory: Span, selector: Selector, user: u64) -> Self {
        let request = Self::new(memory, selector.source, selector.match_bits());
        Self { ignore: selector.ignore_bits(), user, ..request }
    }
}

#[repr(C)]
pub struct Event {
    start: *mut u8,
    pub length: u64,
    process: u64,
    bits: u64,
    header: u64,
    offset: u64,
    pub user: u64,
    kind: u32,
    fault: u32,
}

impl Event {
    pub fn kind(&self) -> Kind {
        use Kind::*;
        [Put, PutOverflow, Search, Send, Ack, Reply, Disabled, Unlinked, Freed, Other]
            [self.kind as usize]
    }

    pub fn outcome(&self) -> Result<(), Failure> {
        use Failure::*;
        let failures = [Undeliverable, Dropped, Disabled, Forbidden, BadBuffer];
        self.fault.checked_sub(1).map_or(Ok(()), |index| Err(failures[index as usize]))
    }

    pub fn envelope(&self) -> Envelope {
        Envelope { process: Process(self.process), bits: self.bits, header: self.header }
    }

    pub fn rendezvous(&self) -> Rendezvous {
        Rendezvous { key: self.offset as u32, ..Rendezvous::NONE }
    }

    /// What the overflow list kept of a put, valid until the next event is taken.
    pub fn overflow(&self) -> &[u8] {
        if self.kind() != Kind::PutOverflow || self.length == 0 {
            return &[];
        }
        // SAFETY: the event points into a block, which is freed only by a later event.
        unsafe { std::slice::from_raw_parts(self.start, self.length as usize) }
    }
}

type Raw = *mut c_void;

unsafe extern "C" {
    fn ferrule_ptl_open(logical: bool, opened: &mut Raw, facts: &mut Facts) -> u32;
    fn ferrule_ptl_map(it: Raw, physical: *const u64, ranks: usize) -> u32;
    fn ferrule_ptl_start(it: Raw, send_events: usize, receive_events: usize) -> u32;
    fn ferrule_ptl_close(it: Raw);
    fn ferrule_ptl_append(it: Raw, role: u32, request: &Request, handle: &mut u64) -> u32;
    fn ferrule_ptl_unlink(handle: u64) -> u32;
    fn ferrule_ptl_search(it: Raw, request: &Request, delete: bool) -> u32;
    fn ferrule_ptl_transfer(it: Raw, portal: u32, request: &Request) -> u32;
    fn ferrule_ptl_enable(it: Raw, portal: u32) -> u32;
    fn ferrule_ptl_event(it: Raw, queue: u32, event: *mut Event) -> u32;
}

/// An open matching interface. The memory in a [`Request`] is a [`Span`], lent until its event.
///
/// The handle of an entry that has matched is given out again, perhaps before the match is reported.
/// So it keeps the user pointer that each handle was last given for.
pub struct Interface(Raw, FxHashMap<u64, u64>);

// SAFETY: the specification makes every Portals function thread-safe.
unsafe impl Send for Interface {}

impl Interface {
    pub fn open(logical: bool) -> Result<(Self, Facts), Error> {
        let (mut raw, mut facts) = (ptr::null_mut(), Facts::default());
        // SAFETY: both results are writable.
        check(unsafe { ferrule_ptl_open(logical, &mut raw, &mut facts) })?;
        Ok((Self(raw, FxHashMap::default()), facts))
    }

    /// Gives each rank's physical id.
    pub fn map(&self, physical: &[u64]) -> Result<(), Error> {
        // SAFETY: the interface is open, and the map is copied.
        check(unsafe { ferrule_ptl_map(self.0, physical.as_ptr(), physical.len()) })
    }

    pub fn start(&self, send_events: usize, receive_events: usize) -> Result<(), Error> {
        // SAFETY: the interface is open.
        check(unsafe { ferrule_ptl_start(self.0, send_events, receive_events) })
    }

    /// Returns the entry's handle.
    pub fn append(&mut self, role: Role, request: &Request) -> Result<u64, Error> {
        let mut handle = 0;
        // SAFETY: the interface is open, and the request's memory is lent.
        check(unsafe { ferrule_ptl_append(self.0, role as u32, request, &mut handle) })?;
        match role {
            Role::Posted => self.1.insert(handle, request.user),
            _ => self.1.remove(&handle),
        };
        Ok(handle)
    }

    /// Unlinks the entry that was appended for `user`, unless it has matched.
    pub fn cancel(&mut self, handle: u64, user: u64) -> bool {
        self.1.get(&handle) == Some(&user) && self.unlink(handle).is_ok()
    }

    /// The entry that was appended for `user` has had its last event.
    pub fn forget(&mut self, handle: u64, user: u64) {
        if self.1.get(&handle) == Some(&user) {
            self.1.remove(&handle);
        }
    }

    pub fn unlink(&mut self, handle: u64) -> Result<(), Error> {
        self.1.remove(&handle);
        // SAFETY: the interface is open, and callers pass what `append` returned.
        check(unsafe { ferrule_ptl_unlink(handle) })
    }

    pub fn search(&self, request: &Request, delete: bool) -> Result<(), Error> {
        // SAFETY: the interface is open.
        check(unsafe { ferrule_ptl_search(self.0, request, delete) })
    }

    /// A get from the read portal, or an acknowledged put to another.
    pub fn transfer(&self, portal: Portal, request: &Request) -> Result<(), Error> {
        // SAFETY: the interface is open, and the request's memory is lent.
        check(unsafe { ferrule_ptl_transfer(self.0, portal as u32, request) })
    }

    pub fn enable(&self, portal: Portal) -> Result<(), Error> {
        // SAFETY: the interface is open.
        check(unsafe { ferrule_ptl_enable(self.0, portal as u32) })
    }

    pub fn event(&self, queue: Queue) -> Result<Event, Error> {
        let mut event = MaybeUninit::uninit();
        // SAFETY: the interface is open, and fills in the event if it succeeds.
        unsafe {
            check(ferrule_ptl_event(self.0, queue as u32, event.as_mut_ptr()))?;
            Ok(event.assume_init())
        }
    }
}

impl Drop for Interface {
    fn drop(&mut self) {
        // SAFETY: the interface is open, and is not used again.
        unsafe { ferrule_ptl_close(self.0) }
    }
}

/// Memory for the overflow list. Pages that no message reaches stay untouched.
pub struct Block(Vec<u8>);

impl Block {
    pub fn new(size: usize) -> Self {
        Self(vec![0; size])
    }

    /// The owner keeps the block until the interface has let go of it.
    pub fn lend(&mut self) -> Span {
        // SAFETY: the vector is never resized, and its bytes do not move with it.
        unsafe { Span::new(self.0.as_mut_ptr(), self.0.len()) }
    }
}

/// The glue, on a library whose map is set already and which has one handle for all entries.
#[cfg(test)]
mod tests {
    use std::ffi::c_int;

    use super::*;

    const PTL_IGNORED: c_int = 11;

    macro_rules! returning {
        ($code:expr => $($name:ident)*) => {$(
            #[unsafe(no_mangle)]
            extern "C" fn $name() -> c_int {
                $code
            }
        )*};
    }
    returning!(0 => PtlInit PtlFini PtlNIInit PtlNIFini PtlGetPhysId PtlMEUnlink);
    returning!(PTL_IGNORED => PtlSetMap);

    #[unsafe(no_mangle)]
    extern "C" fn PtlMEAppend(
        _: usize,
        _: u32,
        _: usize,
        _: u32,
        _: usize,
        handle: &mut u64,
    ) -> c_int {
        *handle = 1;
        0
    }

    #[test]
    fn a_map_that_is_set_already_is_no_failure() {
        assert_eq!(Interface::open(true).unwrap().0.map(&[1, 2]), Ok(()));
    }

    #[test]
    fn a_cancel_leaves_alone_the_entry_that_has_its_handle_now() {
        let (mut interface, _) = Interface::open(false).unwrap();
        let [matched, waiting] = [8, 16].map(|user| {
            interface.append(Role::Posted, &Request { user, ..Request::default() }).unwrap()
        });
        assert!(!interface.cancel(matched, 8) && interface.cancel(waiting, 16));
    }
}
