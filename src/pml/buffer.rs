//! The buffer of an MPI call, as the engine's data.

use ferrule_base::Span;
use ferrule_engine::tagged::Data;

use super::Request;
pub use crate::ompi::Walk;
use crate::ompi::datatype::walker;
use crate::ompi::device;
use crate::ompi::layout;
use crate::ompi::messages::{RawDatatype, contiguous, field};
use crate::worker::helper::LONG;

#[derive(Clone, Copy)]
pub struct Buffer {
    pub start: *mut u8,
    pub count: usize,
    pub datatype: RawDatatype,
}

impl Buffer {
    /// Its bytes, if they lie in one piece.
    ///
    /// # Safety
    /// As for the entries, and it is host memory.
    #[inline(always)]
    pub unsafe fn contiguous(self) -> Option<Span> {
        // SAFETY: the caller's promise.
        unsafe { contiguous(self.start, self.count, self.datatype) }
    }

    /// Has a receive into it go on outside MPI, if it is long.
    ///
    /// # Safety
    /// As for the entries.
    #[inline(always)]
    pub unsafe fn watch(self, request: Request) -> Request {
        // SAFETY: the caller's promise, and the offset comes from the headers.
        let size: usize = unsafe { *field(self.datatype, layout::datatype_size) };
        if self.count.wrapping_mul(size) >= LONG { request.watched() } else { request }
    }

    /// The result needs the datatype no longer.
    ///
    /// # Safety
    /// As for the entries.
    #[inline(always)]
    pub unsafe fn data(self) -> Data<Walk> {
        let Self { start, count, datatype } = self;
        // SAFETY: the caller's promise.
        unsafe {
            if device::holds_items(start, datatype) {
                let items = walker(start, count, datatype);
                return Data::Gaps(Walk::Device(device::Walker::new(items)));
            }
            match self.contiguous() {
                Some(span) => Data::Contiguous(span),
                None => Data::Gaps(Walk::Host(walker(start, count, datatype))),
            }
        }
    }
}
