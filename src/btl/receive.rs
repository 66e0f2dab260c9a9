//! Hands a message to the layer that registered its tag.

use std::ops::Range;
use std::ptr;

use ferrule_base::PeerId;
use zerocopy::{FromBytes, IntoBytes};

use super::Front;
use crate::ompi::btl::{OnReceive, Segment};
use crate::ompi::{Convertor, layout};

/// The tag of ob1's messages about extended communicator ids, which sessions use. Its handler in
/// Open MPI 5 writes to the match header that follows, even in a message that ends before it.
const OB1_CID_TAG: u8 = 0x4a;
/// Covers both headers.
const OB1_CID_REACH: usize = 64;

/// The tag of ob1's fragments after a message's first, and where their header names the receive.
const OB1_FRAG_TAG: u8 = 0x46;
const OB1_FRAG_REQUEST: Range<usize> = 24..32;

/// Has Ferrule's walker unpack the rest of the message that a fragment belongs to.
#[inline(never)]
fn take_over_unpacking(fragment: &[u8]) {
    let Some(Ok(request)) = fragment.get(OB1_FRAG_REQUEST).map(usize::read_from_bytes) else {
        return;
    };
    let convertor = ptr::with_exposed_provenance_mut(request + layout::pml_request_convertor);
    // SAFETY: the sender repeats the address of a matched `mca_pml_base_request_t` of this
    // process, which lasts until ob1, following the same address, has unpacked this fragment.
    unsafe { Convertor::new(convertor) }.take_over();
}

impl Front {
    /// Delivers `bytes` as one segment. A tag that nobody registered is dropped.
    #[inline(always)]
    pub fn deliver(&self, from: PeerId, tag: u8, bytes: &mut [u8]) {
        if usize::from(tag) >= layout::TRIGGERS || !self.is_open() {
            return;
        }
        // SAFETY: the index lies within Open MPI's table, which is a static.
        let trigger = unsafe { self.triggers.add(tag.into()).read() };
        let Some(on_receive) = trigger.on_receive else { return };
        if cfg!(ompi5) && tag == OB1_CID_TAG && bytes.len() < OB1_CID_REACH {
            return self.call_with_room(on_receive, trigger.callback_data, from, bytes);
        }
        if tag == OB1_FRAG_TAG {
            std::hint::cold_path();
            take_over_unpacking(bytes);
        }
        let segment = Segment { address: bytes.as_mut_ptr(), len: bytes.len() as u64 };
        self.call(on_receive, trigger.callback_data, from, tag, segment);
    }

    /// Delivers a copy, because what follows the original may be the next frame.
    #[cold]
    fn call_with_room(&self, on_receive: OnReceive, data: Data, from: PeerId, bytes: &[u8]) {
        let mut room = [0u64; OB1_CID_REACH / 8];
        let room = room.as_mut_bytes();
        room[..bytes.len()].copy_from_slice(bytes);
        let segment = Segment { address: room.as_mut_ptr(), len: bytes.len() as u64 };
        self.call(on_receive, data, from, OB1_CID_TAG, segment);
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
