//! Open MPI's convertor, which walks a datatype. Contiguous data needs no call into it.

use std::ffi::c_void;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{ptr, slice};

use ferrule_base::Span;
use ferrule_engine::datatype::{Layout, Walker};
use ferrule_engine::tagged;

use super::messages::field;
use super::shim::shim;
use super::{datatype, device, entry, fatal, layout};

/// A prepared `opal_convertor_t`.
#[derive(Clone, Copy)]
pub struct Convertor(*mut c_void);

// SAFETY: a convertor belongs to one operation, whichever thread drives that.
unsafe impl Send for Convertor {}

impl Convertor {
    /// # Safety
    /// `raw` is prepared, and it and its buffer stay valid while this or a span from it is in use.
    #[inline(always)]
    pub unsafe fn new(raw: *mut c_void) -> Self {
        Self(raw)
    }

    /// # Safety
    /// The convertor has a field of type `T` at `offset`.
    #[inline(always)]
    unsafe fn field<T>(self, offset: usize) -> T {
        // SAFETY: `new`'s caller keeps the convertor valid, and ours vouches for the field.
        unsafe { self.0.byte_add(offset).cast::<T>().read() }
    }

    pub fn raw(self) -> *mut c_void {
        self.0
    }

    /// The length of all the data, packed.
    #[inline(always)]
    pub fn size(self) -> usize {
        // SAFETY: the offset comes from the headers.
        unsafe { self.field(layout::convertor_local_size) }
    }

    #[inline(always)]
    fn flags(self) -> usize {
        // SAFETY: the offset comes from the headers.
        unsafe { self.field::<u32>(layout::convertor_flags) as usize }
    }

    /// Up to 4.1.5, pml/cm leaves the convertor of a send unprepared if the data is contiguous, with
    /// only the data's address and size set. That data may be on a device.
    #[inline(always)]
    fn unprepared(self) -> Option<Span> {
        // SAFETY: the offset comes from the headers, and such a convertor has these fields.
        (layout::MAJOR == 4 && self.flags() & layout::CONVERTOR_IS_SEND == 0)
            .then(|| unsafe { Span::new(self.field(layout::convertor_pBaseBuf), self.size()) })
    }

    /// Like [`whole`](Self::whole), for the convertor of a send from pml/cm.
    #[inline(always)]
    pub fn outgoing(self) -> Option<Span> {
        match self.unprepared() {
            Some(data) => (!device::holds(data.start())).then_some(data),
            None => self.whole(),
        }
    }

    /// Like [`walk`](Self::walk), for data that is not [`outgoing`](Self::outgoing).
    pub fn outgoing_walk(self) -> Walk {
        let Some(data) = self.unprepared() else { return self.walk() };
        // SAFETY: the bytes are those of the send.
        let items = unsafe { Walker::new(data.start(), 1, Layout::bytes(data.len())) };
        Walk::Device(device::Walker::new(items))
    }

    /// The bytes not yet packed or unpacked, if they lie in one piece in host memory.
    #[inline(always)]
    pub fn contiguous(self) -> Option<Span> {
        // SAFETY: the offset comes from the headers.
        Some(self.whole()?.skip(unsafe { self.field(layout::convertor_bConverted) }))
    }

    /// All the data, if it lies in one piece in host memory.
    #[inline(always)]
    pub fn whole(self) -> Option<Span> {
        // SAFETY: the offsets come from the headers, and the sum is the one that Open MPI's
        // `opal_convertor_get_current_pointer` makes.
        unsafe {
            let flags = self.flags();
            let one_piece = flags & layout::DATATYPE_NO_GAPS != 0
                || flags & layout::DATATYPE_CONTIGUOUS != 0
                    && self.field::<usize>(layout::convertor_count) == 1;
            if !one_piece || !is_plain(flags) {
                return None;
            }
            let datatype = self.field::<*const u8>(layout::convertor_pDesc);
            let lower_bound = datatype.add(layout::datatype_true_lb).cast::<isize>().read();
            let start = self.field::<*mut u8>(layout::convertor_pBaseBuf);
            Some(Span::new(start.wrapping_offset(lower_bound), self.size()))
        }
    }

    /// The way through all of its data, where that is not [`whole`](Self::whole). The convertor may
    /// stay where it was, so this is not for a BTL, which shares that with the PML.
    pub fn walk(self) -> Walk {
        match self.flags() {
            flags if is_plain(flags) => Walk::Host(self.items()),
            flags if flags & layout::CONVERTOR_IS_HOMOGENEOUS == 0 => Walk::Convertor(self),
            _ => Walk::Device(device::Walker::new(self.items())),
        }
    }

    /// A walker at its position, if the data is in pieces in host memory.
    pub fn walker(self) -> Option<Walker> {
        self.is_in_pieces().then(|| self.items())
    }

    fn items(self) -> Walker {
        // SAFETY: the offsets come from the headers, and the fields are the call's arguments.
        // Only MPI's own types have gaps, or are on a device.
        unsafe {
            let (buffer, count) =
                (self.field(layout::convertor_pBaseBuf), self.field(layout::convertor_count));
            let mut walker = datatype::walker(buffer, count, self.field(layout::convertor_pDesc));
            walker.seek(self.field(layout::convertor_bConverted));
            walker
        }
    }

    #[inline]
    fn is_in_pieces(self) -> bool {
        is_plain(self.flags()) && self.whole().is_none()
    }

    /// Has a [`walker`](Self::walker) do the work of all later packing and unpacking, whoever asks
    /// for it, until the convertor is prepared again. Open MPI 5.0's own functions lose their place
    /// when a fragment ends one block into a vector whose stride is no multiple of its element.
    #[inline]
    pub fn take_over(self) {
        if self.is_in_pieces() {
            // SAFETY: the offset comes from the headers. Another thread may be unpacking, and then
            // finds either function.
            let slot = unsafe { AtomicPtr::from_ptr(field(self.0, layout::convertor_fAdvance)) };
            slot.store(advance as *mut c_void, Ordering::Relaxed);
        }
    }

    /// Moves past up to `size` bytes of [`contiguous`](Self::contiguous) data, and returns them.
    pub fn take_in_place(self, size: usize) -> Option<Span> {
        let rest = self.contiguous()?;
        Some(rest.take(self.convert(ptr::null_mut(), size, true)))
    }

    /// Packs as much as fits `buffer`, and returns how much that was.
    pub fn pack(self, buffer: Span) -> usize {
        self.convert(buffer.start(), buffer.len(), true)
    }

    /// Unpacks as much of `bytes` as the datatype has room for, and returns how much that was.
    pub fn unpack(self, bytes: &[u8]) -> usize {
        self.convert(bytes.as_ptr().cast_mut(), bytes.len(), false)
    }

    fn convert(self, mut buffer: *mut u8, size: usize, packing: bool) -> usize {
        // SAFETY: `new`'s caller keeps the convertor valid; `buffer` is NULL or has `size` bytes,
        // which are written only when packing.
        let moved = unsafe { (shim().convert)(self.0, &mut buffer, size, packing) };
        if moved == usize::MAX {
            fatal("ferrule: Open MPI could not convert a message's datatype; check the datatype");
        }
        moved
    }
}

/// A `convertor_advance_fct_t`. Of the convertor's state it keeps only the position, which is what
/// `opal_convertor_set_position` goes by.
///
/// # Safety
/// The convertor was [taken over](Convertor::take_over), and `count` vectors have memory.
unsafe extern "C" fn advance(
    raw: *mut c_void,
    vectors: *mut libc::iovec,
    count: *mut u32,
    moved: *mut usize,
) -> i32 {
    // SAFETY: the caller's promise, who has the convertor to itself meanwhile.
    entry(|| unsafe {
        let mut walker = Convertor(raw).walker().expect("it was taken over");
        let (flags, start) = (field::<u32>(raw, layout::convertor_flags), walker.position());
        for vector in slice::from_raw_parts_mut(vectors, *count as usize) {
            let (packed, len) = (vector.iov_base.cast(), vector.iov_len);
            vector.iov_len = match *flags as usize & layout::CONVERTOR_IS_SEND {
                0 => walker.unpack(slice::from_raw_parts(packed, len)),
                _ => walker.pack_raw(packed, len),
            };
        }
        *moved = walker.position() - start;
        *field(raw, layout::convertor_bConverted) = walker.position();
        if walker.left() == 0 {
            *flags |= layout::CONVERTOR_IS_COMPLETE as u32;
        }
        i32::from(walker.left() == 0)
    })
}

/// Whether a convertor with these flags has host memory that needs no conversion.
#[inline(always)]
fn is_plain(flags: usize) -> bool {
    const PLAIN: usize = layout::CONVERTOR_IS_HOMOGENEOUS;
    flags & (PLAIN | layout::CONVERTOR_ON_DEVICE) == PLAIN
}

/// Packs or unpacks one message from start to end.
pub enum Walk {
    Host(Walker),
    Device(device::Walker),
    /// For mixed architectures.
    Convertor(Convertor),
}

impl tagged::Walk for Walk {
    fn size(&self) -> usize {
        match self {
            Self::Host(walker) => walker.size(),
            Self::Device(walker) => walker.size(),
            Self::Convertor(convertor) => convertor.size(),
        }
    }

    fn pack(&mut self, buffer: Span) -> usize {
        // SAFETY: a span is memory that can be written.
        unsafe {
            match self {
                Self::Host(walker) => walker.pack_raw(buffer.start(), buffer.len()),
                Self::Device(walker) => walker.pack_raw(buffer.start(), buffer.len()),
                Self::Convertor(convertor) => convertor.pack(buffer),
            }
        }
    }

    fn unpack(&mut self, bytes: &[u8]) -> usize {
        match self {
            Self::Host(walker) => walker.unpack(bytes),
            Self::Device(walker) => walker.unpack(bytes),
            Self::Convertor(convertor) => convertor.unpack(bytes),
        }
    }

    fn least_fragment(&self) -> usize {
        if matches!(self, Self::Device(_)) { device::Walker::FRAGMENT } else { 0 }
    }

    fn staging(&mut self) -> Option<Span> {
        let Self::Device(walker) = self else { return None };
        walker.staging()
    }
}
