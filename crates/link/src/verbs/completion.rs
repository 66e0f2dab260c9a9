//! Completion queues, and what their entries say.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{fmt, ptr};

use rdma_sys::ibv_wc_status::*;
use rdma_sys::*;

use super::{Blank, Handle, Port, Result, check, unlocked};

/// How a work request ended. It displays in words, with the likely cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(u32);

impl Status {
    #[inline(always)]
    pub fn is_ok(self) -> bool {
        self.0 == IBV_WC_SUCCESS
    }

    /// The request was discarded, because its queue pair had already failed or closed.
    pub fn is_flushed(self) -> bool {
        self.0 == IBV_WC_WR_FLUSH_ERR
    }
}

impl fmt::Display for Status {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        // SAFETY: it returns a static string for every value.
        let name = unsafe { std::ffi::CStr::from_ptr(ibv_wc_status_str(self.0)) };
        let cause = match self.0 {
            IBV_WC_RETRY_EXC_ERR | IBV_WC_RESP_TIMEOUT_ERR => {
                "the peer's adapter does not answer; check that host, the cables and the switches"
            }
            IBV_WC_RNR_RETRY_EXC_ERR => "the peer had no receive buffer; set ib_rnr_retry to 7",
            IBV_WC_REM_ACCESS_ERR => "the peer has not registered that memory for that use",
            IBV_WC_LOC_PROT_ERR => "a local buffer was released while in use",
            IBV_WC_WR_FLUSH_ERR => "the connection had already ended",
            _ => "see the kernel log of both hosts",
        };
        write!(out, "{} ({cause})", name.to_string_lossy())
    }
}

/// A finished work request. After a failure only `id`, `qp_number` and `status` mean anything.
#[repr(transparent)]
pub struct Completion(ibv_wc);

impl Completion {
    #[inline(always)]
    pub fn id(&self) -> u64 {
        self.0.wr_id
    }

    #[inline(always)]
    pub fn status(&self) -> Status {
        Status(self.0.status)
    }

    #[inline(always)]
    pub fn qp_number(&self) -> u32 {
        self.0.qp_num
    }

    /// The bytes received, which for a datagram include [`GRH_BYTES`](super::GRH_BYTES).
    #[inline(always)]
    pub fn received(&self) -> usize {
        self.0.byte_len as usize
    }

    /// The queue pair that sent a datagram, unless the completion queue is [private](Cq::private).
    #[inline(always)]
    pub fn source_qp(&self) -> u32 {
        self.0.src_qp
    }
}

/// Room for the entries of one poll. Make it once and keep it.
pub struct Completions(Box<[Completion]>);

impl Completions {
    pub fn new(batch: usize) -> Self {
        Self((0..batch.max(1)).map(|_| Completion(Blank::blank())).collect())
    }
}

impl std::ops::Index<usize> for Completions {
    type Output = Completion;

    /// An entry of the last poll.
    #[inline(always)]
    fn index(&self, index: usize) -> &Completion {
        &self.0[index]
    }
}

/// A completion queue. It must have room for every request that its queue pairs can hold.
pub struct Cq {
    pub(super) handle: Handle<ibv_cq>,
    is_unlocked: bool,
    channel: Option<Channel>,
    _port: Arc<Port>,
}

struct Channel(Handle<ibv_comp_channel>);

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: the one queue that used the channel is gone.
        unsafe { ibv_destroy_comp_channel(self.0.raw()) };
    }
}

impl Cq {
    pub fn new(port: &Arc<Port>, entries: u32) -> Result<Arc<Self>> {
        Self::make(port, entries, None)
    }

    /// A queue without the driver's lock, if that is wished for and can be had.
    ///
    /// # Safety
    /// No two threads at once poll it or drop a queue pair that uses it.
    pub unsafe fn private(port: &Arc<Port>, entries: u32, unlocked: bool) -> Result<Arc<Self>> {
        let made = unlocked.then(|| unlocked::create_cq(port, entries));
        match made.and_then(|raw| Handle::new("ibv_create_cq_ex", raw).ok()) {
            Some(handle) => {
                Ok(Arc::new(Self { handle, is_unlocked: true, channel: None, _port: port.clone() }))
            }
            None => Self::new(port, entries),
        }
    }

    /// A queue that a thread can sleep on, by [`arm`](Self::arm) and [`fd`](Self::fd).
    pub fn waitable(port: &Arc<Port>, entries: u32) -> Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = unsafe { ibv_create_comp_channel(port.context.handle.raw()) };
        let channel = Channel(Handle::new("ibv_create_comp_channel", raw)?);
        // SAFETY: the channel is open, and owns its descriptor.
        check("fcntl", unsafe { libc::fcntl((*raw).fd, libc::F_SETFL, libc::O_NONBLOCK) })?;
        Self::make(port, entries, Some(channel))
    }

    fn make(port: &Arc<Port>, entries: u32, channel: Option<Channel>) -> Result<Arc<Self>> {
        let context = port.context.handle.raw();
        let events = channel.as_ref().map_or(ptr::null_mut(), |channel| channel.0.raw());
        // SAFETY: the context and any channel are open.
        let raw = unsafe { ibv_create_cq(context, entries as _, ptr::null_mut(), events, 0) };
        let handle = Handle::new("ibv_create_cq", raw)?;
        Ok(Arc::new(Self { handle, is_unlocked: false, channel, _port: port.clone() }))
    }

    /// The descriptor of a waitable queue.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the channel keeps its descriptor until it is dropped.
        self.channel
            .as_ref()
            .map(|channel| unsafe { BorrowedFd::borrow_raw((*channel.0.raw()).fd) })
    }

    /// Has the next entry, and no earlier one, make the descriptor readable. Poll after this.
    pub fn arm(&self) -> Result<()> {
        let (mut cq, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the queue and its channel, which does not block, are live.
        unsafe {
            while let Some(channel) = &self.channel
                && ibv_get_cq_event(channel.0.raw(), &mut cq, &mut context) == 0
            {
                ibv_ack_cq_events(cq, 1);
            }
            check("ibv_req_notify_cq", ibv_req_notify_cq(self.handle.raw(), 0))
        }
    }

    /// Takes the entries that are ready, as many as fit, without a system call.
    #[inline(always)]
    pub fn poll<'a>(&self, room: &'a mut Completions) -> Result<&'a [Completion]> {
        self.fill(room).map(|count| &room.0[..count])
    }

    /// [`poll`](Self::poll), which returns only their number.
    #[inline(always)]
    pub fn fill(&self, Completions(room): &mut Completions) -> Result<usize> {
        let (cq, len, start) = (self.handle.raw(), room.len(), room.as_mut_ptr().cast());
        // SAFETY: the queue is live, and `room` holds that many `ibv_wc`, and at least one. The maker
        // of an unlocked queue keeps other threads away.
        let count = unsafe {
            match self.is_unlocked {
                true => unlocked::poll_cq(cq, std::slice::from_raw_parts_mut(start, len)),
                false => ibv_poll_cq(cq, len as _, start),
            }
        };
        if count < 0 {
            check("ibv_poll_cq", count)?;
        }
        Ok(count as usize)
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        // SAFETY: each queue pair that uses the queue holds it.
        unsafe { ibv_destroy_cq(self.handle.raw()) };
    }
}
