//! An `MPI_Op` on a datatype, as a function of packed elements.

use std::ffi::c_void;

use ferrule_engine::coll::{Kind, LARGEST_ELEMENT};
use ferrule_engine::op::{self, Element, Op};

use super::buffer::Datatype;
use super::component::services;
use crate::ompi::coll::OpFacts;
use crate::ompi::datatype::{layout_of, walker};
use crate::ompi::layout;

/// The engine's own code for the usual operations. Open MPI's does the others.
#[inline(always)]
fn kernel(facts: &OpFacts) -> Option<op::Reduction> {
    let op = match facts.op as usize {
        layout::COLL_MAX => Op::Max,
        layout::COLL_MIN => Op::Min,
        layout::COLL_SUM => Op::Sum,
        layout::COLL_MAXLOC => Op::MaxLoc,
        layout::COLL_MINLOC => Op::MinLoc,
        _ => return None,
    };
    let element = match facts.element as usize {
        layout::COLL_DOUBLE | layout::COLL_REAL8 | layout::COLL_DOUBLE_PRECISION => Element::F64,
        layout::COLL_FLOAT | layout::COLL_REAL4 | layout::COLL_REAL => Element::F32,
        layout::COLL_INT32_T | layout::COLL_INTEGER => Element::I32,
        layout::COLL_DOUBLE_INT => Element::PairF64I32,
        _ => return None,
    };
    op::Reduction::new(op, element)
}

/// It lasts no longer than its call, which keeps the operation and the datatype.
#[derive(Clone, Copy)]
pub struct Reduction {
    pub(super) op: *mut c_void,
    pub(super) datatype: Datatype,
    pub commutes: bool,
    kernel: Option<op::Reduction>,
}

impl Reduction {
    /// # Safety
    /// `op` is an `ompi_op_t` that is defined on `datatype`, and outlives the result.
    #[inline(always)]
    pub unsafe fn new(op: *mut c_void, datatype: Datatype) -> Self {
        // SAFETY: the caller's promise.
        let facts = unsafe { (services().classify)(op, datatype.0) };
        let kernel = kernel(&facts).filter(|kernel| kernel.size() == datatype.size());
        Self { op, datatype, commutes: facts.commutes, kernel }
    }

    /// Its kind, unless its elements are too long for the engine.
    #[inline(always)]
    pub fn kind(&self) -> Option<Kind> {
        (self.datatype.size() <= LARGEST_ELEMENT)
            .then_some(Kind::Reduce { commutes: self.commutes })
    }

    /// Whether it takes no call of Open MPI's, or of the program's.
    pub fn is_own(&self) -> bool {
        self.kernel.is_some()
    }

    #[inline(always)]
    pub fn apply(&self, left: &[u8], right: &mut [u8]) {
        match self.kernel {
            Some(kernel) => kernel.apply(left, right),
            None => self.call(left, right),
        }
    }

    fn call(&self, left: &[u8], right: &mut [u8]) {
        assert_eq!(left.len(), right.len());
        let (datatype, count) = (self.datatype.0, right.len() / self.datatype.size());
        // SAFETY: both buffers hold `count` items in the datatype's layout.
        let reduce =
            |left, right| unsafe { (services().reduce)(self.op, left, right, count, datatype) };
        if let Some(start) = self.datatype.dense() {
            return reduce(
                left.as_ptr().wrapping_offset(-start),
                right.as_mut_ptr().wrapping_offset(-start),
            );
        }
        // SAFETY: the datatype is live, and each buffer covers the bounds of its items.
        unsafe {
            let bounds = layout_of(datatype).bounds(count).expect("the program has as many items");
            // A function may copy whole structs, with their padding.
            let margin = self.datatype.extent().abs().min(LARGEST_ELEMENT as isize);
            let start = (bounds.start - margin) & !15;
            let mut rooms =
                [(); 2].map(|()| vec![0u128; (bounds.end + margin - start) as usize / 16 + 1]);
            let [source, target] =
                rooms.each_mut().map(|it| it.as_mut_ptr().wrapping_byte_offset(-start).cast());
            walker(source, count, datatype).unpack(left);
            walker(target, count, datatype).unpack(right);
            reduce(source, target);
            walker(target, count, datatype).pack(right);
        }
    }
}
