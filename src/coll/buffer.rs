//! MPI's buffers as the packed bytes that the engine works on.
//!
//! Data in one piece is used where it is. Data with gaps, or in a device's memory, is
//! copied to or from a packed stand-in.

use std::ffi::c_void;
use std::slice;

use ferrule_engine::coll::{Blocks, Numbers, Shape};

use crate::ompi::datatype::walker;
use crate::ompi::{device, layout};

/// `MPI_IN_PLACE`.
pub const IN_PLACE: *mut u8 = std::ptr::without_provenance_mut(1);

/// A committed `ompi_datatype_t`, which lives as long as this is used.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Datatype(pub(super) *const c_void);

impl Datatype {
    #[inline(always)]
    fn field<T>(self, offset: usize) -> T {
        // SAFETY: the type is live, and the callers' offsets come from the headers.
        unsafe { self.0.byte_add(offset).cast::<T>().read() }
    }

    #[inline(always)]
    pub fn size(self) -> usize {
        self.field(layout::datatype_size)
    }

    #[inline(always)]
    pub fn extent(self) -> isize {
        self.field::<isize>(layout::datatype_ub) - self.field::<isize>(layout::datatype_lb)
    }

    /// Where the data of any number of items starts, if it has no gaps.
    #[inline(always)]
    pub fn dense(self) -> Option<isize> {
        let flags = usize::from(self.field::<u16>(layout::datatype_flags));
        (flags & layout::DATATYPE_NO_GAPS != 0).then(|| self.field(layout::datatype_true_lb))
    }
}

/// A buffer of an MPI call that has not ended. Only `module` makes one, of the call's arguments.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub(super) address: *mut u8,
    pub(super) count: usize,
    pub(super) datatype: Datatype,
}

impl Buffer {
    /// The packed bytes.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.count * self.datatype.size()
    }

    #[inline(always)]
    fn is_on_device(self) -> bool {
        // SAFETY: the type is live.
        unsafe { device::holds_items(self.address, self.datatype.0) }
    }

    #[inline(always)]
    fn direct(self) -> Option<*mut u8> {
        let start = self.datatype.dense().filter(|_| !self.is_on_device())?;
        Some(self.address.wrapping_offset(start))
    }

    fn convert(self, packed: &mut [u8], packing: bool) {
        let Self { address, count, datatype: Datatype(datatype) } = self;
        assert_eq!(packed.len(), self.len());
        if packed.is_empty() {
            return;
        }
        // SAFETY: the buffer is that of a call that has not ended.
        let mut items = unsafe { walker(address, count, datatype) };
        match (self.is_on_device(), packing) {
            (true, true) => device::Walker::new(items).pack(packed),
            (true, false) => device::Walker::new(items).unpack(packed),
            (false, true) => items.pack(packed),
            (false, false) => items.unpack(packed),
        };
    }

    /// The bytes, which a stand-in holds at first only if they are `read`: that is, unless all of
    /// them are sure to be written.
    #[inline(always)]
    pub fn open(self, read: bool) -> Packed {
        match (self.direct(), self.len()) {
            (_, 0) => Packed { start: std::ptr::dangling_mut(), len: 0, stand_in: None },
            (Some(start), len) => Packed { start, len, stand_in: None },
            (None, _) => self.stand_in(read),
        }
    }

    #[cold]
    fn stand_in(self, read: bool) -> Packed {
        let mut bytes = vec![0; self.len()];
        if read {
            self.convert(&mut bytes, true);
        }
        Packed { start: bytes.as_mut_ptr(), len: bytes.len(), stand_in: Some(bytes) }
    }
}

pub struct Packed {
    start: *mut u8,
    len: usize,
    stand_in: Option<Vec<u8>>,
}

impl Packed {
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: these are the stand-in's bytes, or ones that MPI leaves to the call.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }

    /// Only for a buffer that the call receives into.
    #[inline(always)]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }

    /// Has `buffer`, which this came from or the front of that, hold what was written.
    #[inline(always)]
    pub fn write_back(self, buffer: Buffer) {
        if let Some(mut bytes) = self.stand_in {
            buffer.convert(&mut bytes[..buffer.len()], false);
        }
    }
}

/// An array with a number for each rank. From 6.0 on, one of `int` has 1 added to its address.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct List(*const u8);

impl List {
    /// # Safety
    /// It has that many numbers, and outlives the result.
    pub unsafe fn numbers<'a>(self, ranks: usize) -> Numbers<'a> {
        // SAFETY: the caller's promise.
        unsafe {
            match cfg!(ompi6) && self.0.addr() & 1 == 0 {
                true => Numbers::Wide(slice::from_raw_parts(self.0.cast(), ranks)),
                false => Numbers::Narrow(slice::from_raw_parts(
                    self.0.map_addr(|it| it & !1).cast(),
                    ranks,
                )),
            }
        }
    }
}

/// The counts of an MPI call that has a block for each rank.
#[derive(Clone, Copy)]
pub enum Counts<'a> {
    Even(usize),
    Listed { counts: Numbers<'a>, starts: Numbers<'a> },
}

/// Such a call's buffer. Only `module` makes one.
#[derive(Clone, Copy)]
pub struct Array<'a> {
    pub(super) address: *mut u8,
    pub(super) counts: Counts<'a>,
    pub(super) datatype: Datatype,
    pub(super) ranks: usize,
}

impl<'a> Array<'a> {
    #[inline(always)]
    pub fn block(self, rank: usize) -> Buffer {
        let (start, count) = match self.counts {
            Counts::Even(count) => ((rank * count) as isize, count),
            Counts::Listed { counts, starts } => (starts.at(rank), counts.at(rank) as usize),
        };
        let address = self.address.wrapping_offset(start.wrapping_mul(self.datatype.extent()));
        Buffer { address, count, datatype: self.datatype }
    }

    /// The packed bytes of every block, if all ranks know them.
    #[inline(always)]
    pub fn even_len(self) -> Option<usize> {
        let Counts::Even(count) = self.counts else { return None };
        Some(count * self.datatype.size())
    }

    #[inline(always)]
    pub fn total(self) -> usize {
        let listed = || (0..self.ranks).map(|rank| self.block(rank).len()).sum();
        self.even_len().map_or_else(listed, |len| len * self.ranks)
    }

    /// The blocks. A stand-in is filled from them even for a receive, whose sender may give less.
    #[inline(always)]
    pub fn open(self) -> Opened<'a> {
        match (Buffer { address: self.address, count: 0, datatype: self.datatype }).direct() {
            Some(base) => Opened { array: self, base, stand_in: None },
            None => self.copy(),
        }
    }

    /// The same, always with a stand-in.
    #[cold]
    pub fn copy(self) -> Opened<'a> {
        let (mut bytes, mut starts) = (vec![0; self.total()], vec![0]);
        for rank in 0..self.ranks {
            let (block, start) = (self.block(rank), starts[rank]);
            starts.push(start + block.len());
            block.convert(&mut bytes[start..][..block.len()], true);
        }
        Opened {
            array: self,
            base: std::ptr::null_mut(),
            stand_in: Some(Box::new((bytes, starts))),
        }
    }
}

pub struct Opened<'a> {
    array: Array<'a>,
    base: *mut u8,
    /// The packed blocks, and where each starts.
    stand_in: Option<Box<(Vec<u8>, Vec<usize>)>>,
}

impl Opened<'_> {
    /// They are used mutably only if the call receives into them.
    #[inline(always)]
    pub fn blocks(&mut self) -> Blocks<'_> {
        if let Some((bytes, starts)) = self.stand_in.as_deref_mut() {
            return Blocks::packed(bytes, starts);
        }
        let unit = self.array.datatype.size();
        let shape = match self.array.counts {
            Counts::Even(count) => Shape::Even(count * unit),
            Counts::Listed { counts, starts } => Shape::Listed { counts, starts, unit },
        };
        // SAFETY: MPI leaves the blocks to the call, and lets none overlap that it receives into.
        unsafe { Blocks::new(self.base, self.array.ranks, shape) }
    }

    /// Has the buffer hold what was written.
    #[inline(always)]
    pub fn write_back(self) {
        if let Some((mut bytes, starts)) = self.stand_in.map(|boxed| *boxed) {
            for (rank, ends) in starts.windows(2).enumerate() {
                self.array.block(rank).convert(&mut bytes[ends[0]..ends[1]], false);
            }
        }
    }
}
