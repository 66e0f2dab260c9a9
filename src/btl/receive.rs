//! Hands a message to the layer that registered its tag.

use super::Front;
use crate::link::PeerId;
use crate::ompi::btl::{OnReceive, Segment};
use crate::ompi::layout;

impl Front {
    /// Delivers `bytes` as one segment. A tag that nobody registered is dropped.
    #[inline(always)]
    pub fn deliver(&self, from: PeerId, tag: u8, bytes: &mut [u8]) {
        if usize::from(tag) >= layout::TRIGGERS || !self.is_open() {
            return;
        }
        // SAFETY: the index lies within Open MPI's table, which is a static.
        let trigger = unsafe { self.triggers.add(tag.into()).read() };
        if let Some(on_receive) = trigger.on_receive {
            let segment = Segment { address: bytes.as_mut_ptr(), len: bytes.len() as u64 };
            self.call(on_receive, trigger.callback_data, from, tag, segment);
        }
    }

    #[cfg(ompi5)]
    #[inline(always)]
    fn call(&self, on_receive: OnReceive, data: Data, from: PeerId, tag: u8, segment: Segment) {
        let received = crate::ompi::btl::Received {
            endpoint: self.endpoint(from),
            segments: &segment,
            segment_count: 1,
            tag,
            callback_data: data,
        };
        // SAFETY: this is the callback's signature, and its arguments outlive the call.
        unsafe { on_receive(self.table(), &received) };
    }

    #[cfg(not(ompi5))]
    #[inline(always)]
    fn call(&self, on_receive: OnReceive, data: Data, _: PeerId, tag: u8, mut segment: Segment) {
        let mut descriptor = crate::ompi::btl::Descriptor::new(&mut segment, 0);
        // SAFETY: this is the callback's signature, and its arguments outlive the call.
        unsafe { on_receive(self.table(), tag, &mut descriptor, data) };
    }
}

type Data = *mut std::ffi::c_void;
