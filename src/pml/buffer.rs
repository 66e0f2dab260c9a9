//! The buffer of an MPI call, as the engine's data.

use ferrule_base::Span;
use ferrule_engine::tagged::Data;

use super::component::services;
use crate::ompi::datatype::walker;
use crate::ompi::messages::{RawDatatype, contiguous};
use crate::ompi::{self, Convertor};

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
                    return Data::Gaps(Walk::Convertor(OwnConvertor(Convertor::new(convertor))));
                }
            }
            match self.contiguous() {
                Some(span) => Data::Contiguous(span),
                None => Data::Gaps(Walk::Host(walker(start, count, datatype))),
            }
        }
    }
}

pub type Walk = ompi::Walk<OwnConvertor>;

/// A convertor of device memory, which holds its datatype.
pub struct OwnConvertor(Convertor);

impl AsRef<Convertor> for OwnConvertor {
    fn as_ref(&self) -> &Convertor {
        &self.0
    }
}

impl Drop for OwnConvertor {
    fn drop(&mut self) {
        // SAFETY: it came from `device_convertor`.
        unsafe { (services().drop_convertor)(self.0.raw()) }
    }
}
