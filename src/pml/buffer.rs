//! The buffer of an MPI call, as the engine's data.

use ferrule_base::Span;
use ferrule_engine::datatype::Walker;
use ferrule_engine::tagged::{self, Data};

use super::component::services;
use crate::ompi::Convertor;
use crate::ompi::datatype::walker;
use crate::ompi::messages::{RawDatatype, contiguous};
use crate::ompi::mtl::RawConvertor;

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

    /// The result needs the datatype no longer.
    ///
    /// # Safety
    /// As for the entries.
    #[inline(always)]
    pub unsafe fn data(self, sending: bool) -> Data<Walk> {
        let Self { start, count, datatype } = self;
        // SAFETY: the caller's promise.
        unsafe {
            if *services().devices {
                let convertor = (services().device_convertor)(start, count, datatype, sending);
                if !convertor.is_null() {
                    return Data::Gaps(Walk::Device(OwnConvertor(convertor)));
                }
            }
            match self.contiguous() {
                Some(span) => Data::Contiguous(span),
                None => Data::Gaps(Walk::Host(walker(start, count, datatype))),
            }
        }
    }
}

pub enum Walk {
    Host(Walker),
    /// The processor cannot touch it, so Open MPI copies it to and from host memory.
    Device(OwnConvertor),
}

/// A convertor that holds its datatype.
pub struct OwnConvertor(RawConvertor);

// SAFETY: it belongs to one operation, whichever thread drives that.
unsafe impl Send for OwnConvertor {}

impl OwnConvertor {
    fn get(&self) -> Convertor {
        // SAFETY: the shim prepared it, and it lasts as `self` does.
        unsafe { Convertor::new(self.0) }
    }
}

impl Drop for OwnConvertor {
    fn drop(&mut self) {
        // SAFETY: it came from `device_convertor`.
        unsafe { (services().drop_convertor)(self.0) }
    }
}

impl tagged::Walk for Walk {
    fn size(&self) -> usize {
        match self {
            Self::Host(walker) => walker.size(),
            Self::Device(convertor) => convertor.get().size(),
        }
    }

    fn pack(&mut self, buffer: Span) -> usize {
        match self {
            // SAFETY: a span is memory that can be written.
            Self::Host(walker) => unsafe { walker.pack_raw(buffer.start(), buffer.len()) },
            Self::Device(convertor) => convertor.get().pack(buffer),
        }
    }

    fn unpack(&mut self, bytes: &[u8]) -> usize {
        match self {
            Self::Host(walker) => walker.unpack(bytes),
            Self::Device(convertor) => convertor.get().unpack(bytes),
        }
    }
}
