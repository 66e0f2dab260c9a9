//! Receive requests that are made once, and posted again and again.

use std::ptr::{self, NonNull};

use ferrule_base::Span;
use rdma_sys::{ibv_recv_wr, ibv_sge};

use super::Buffers;

struct Request {
    request: ibv_recv_wr,
    part: ibv_sge,
    buffer: Span,
}

/// The requests of one receive queue, numbered from zero. Those that are free form a chain.
#[derive(Default)]
pub struct Receives {
    /// Each is a box of its own, so that none moves when more are added.
    all: Vec<NonNull<Request>>,
    free: Option<NonNull<ibv_recv_wr>>,
}

// SAFETY: it owns all that it points to, apart from the buffers, which are spans.
unsafe impl Send for Receives {}

impl Receives {
    /// Adds a free request for each of the first `count` buffers. `id` makes its id of its number.
    pub fn add(&mut self, buffers: &Buffers, count: usize, id: impl Fn(u32) -> u64) {
        for buffer in (0..count).map(|index| buffers.span(index)) {
            let (number, null) = (self.all.len() as u32, ptr::null_mut());
            let (length, lkey) = (buffer.len() as u32, buffers.region().lkey);
            let made = NonNull::from(Box::leak(Box::new(Request {
                request: ibv_recv_wr {
                    wr_id: id(number),
                    next: null,
                    sg_list: null.cast(),
                    num_sge: 1,
                },
                part: ibv_sge { addr: buffer.address(), length, lkey },
                buffer,
            })));
            // SAFETY: the box was just made, and is reached only through this pointer.
            unsafe { (*made.as_ptr()).request.sg_list = &raw mut (*made.as_ptr()).part };
            self.all.push(made);
            self.free(number);
        }
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.all.len()
    }

    #[inline(always)]
    pub fn buffer(&self, number: u32) -> Span {
        // SAFETY: `self` owns the request.
        unsafe { (*self.all[number as usize].as_ptr()).buffer }
    }

    /// What a request that has completed received.
    pub fn contents(&self, number: u32) -> &[u8] {
        // SAFETY: a queue's owner keeps its buffers, and posting this one again takes `&mut self`.
        unsafe { self.buffer(number).bytes() }
    }

    /// Has the next post include a request that has completed.
    #[inline(always)]
    pub fn free(&mut self, number: u32) {
        // SAFETY: `self` owns the request, and a queue reads it only during a post.
        unsafe {
            let request = &raw mut (*self.all[number as usize].as_ptr()).request;
            (*request).next = self.free.map_or(ptr::null_mut(), NonNull::as_ptr);
            self.free = NonNull::new(request);
        }
    }

    /// The chain of the free requests, which the caller posts.
    #[inline(always)]
    pub(super) fn take_free(&mut self) -> Option<*mut ibv_recv_wr> {
        self.free.take().map(NonNull::as_ptr)
    }
}

impl Drop for Receives {
    fn drop(&mut self) {
        // SAFETY: `add` made each box.
        self.all.iter().for_each(|it| drop(unsafe { Box::from_raw(it.as_ptr()) }));
    }
}
