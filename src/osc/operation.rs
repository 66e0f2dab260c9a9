//! The table's entries that move data. Their safety is that of the whole of `osc`.

#![allow(clippy::too_many_arguments, reason = "the signatures are Open MPI's")]

use std::ffi::{c_int, c_void};
use std::ptr;

use ferrule_base::Span;
use ferrule_engine::op::{Element, Op, Reduction};
use ferrule_engine::window::{Action, Error, Memory, Operation, Result, Shape};

use super::component::services;
use super::{device, on};
use crate::ompi::Count;
use crate::ompi::datatype::layout_of;
use crate::ompi::device::{copy, holds, present};
use crate::ompi::messages::RawDatatype;
use crate::ompi::osc::{ElementFacts, RawWindow};

/// An `ompi_op_t`.
type RawOp = *const c_void;

/// # Safety
/// The type is committed, and outlives the result.
#[inline(always)]
unsafe fn shape<'a>(count: Count, datatype: RawDatatype) -> Result<Shape<'a>> {
    // SAFETY: the caller's promise.
    Shape::items(unsafe { layout_of(datatype) }, count as usize)
}

/// # Safety
/// These are the arguments of a one-sided call.
#[inline(always)]
unsafe fn memory(buffer: *mut u8, count: Count, datatype: RawDatatype) -> Result<Memory> {
    // SAFETY: the caller's promise, under which MPI leaves the buffer to the operation.
    unsafe { Ok(Memory::new(buffer.expose_provenance(), shape(count, datatype)?)) }
}

#[inline(always)]
fn element(ElementFacts { size, kind, extended }: ElementFacts) -> Option<Element> {
    use Element::*;
    let wide = |x87, quad| if extended { x87 } else { quad };
    Some(match (kind as u8, size) {
        (b'i', 1) => I8,
        (b'i', 2) => I16,
        (b'i', 4) => I32,
        (b'i', 8) => I64,
        (b'i', 16) => I128,
        (b'u', 1) => U8,
        (b'u', 2) => U16,
        (b'u', 4) => U32,
        (b'u', 8) => U64,
        (b'r', 2) => F16,
        (b'r', 4) => F32,
        (b'r', 8) => F64,
        (b'r', 16) => wide(F80, F128),
        (b'c', 4) => ComplexF16,
        (b'c', 8) => ComplexF32,
        (b'c', 16) => ComplexF64,
        (b'c', 32) => wide(ComplexF80, ComplexF128),
        (b'I', 6) => PairI16I32,
        (b'I', 8) => PairI32I32,
        (b'I', 12) => PairI64I32,
        (b'I', 16) => PairI64I64,
        (b'R', 8) => PairF32I32,
        (b'R', 12) => PairF64I32,
        (b'R', 20) => wide(PairF80I32, PairF128I32),
        (b'P', 8) => PairF32F32,
        (b'P', 16) => PairF64F64,
        _ => return None,
    })
}

/// # Safety
/// Both are live.
#[inline(always)]
unsafe fn action(op: RawOp, datatype: RawDatatype) -> Result<Action> {
    use Op::*;
    const OTHERS: [Op; 11] = [
        Max, Min, Product, LogicalAnd, BitAnd, LogicalOr, BitOr, LogicalXor, BitXor, MaxLoc, MinLoc,
    ];
    let op = match services().ops.iter().position(|&it| it == op).ok_or(Error::Op)? {
        0 => Sum,
        1 => return Ok(Action::Replace),
        2 => return Ok(Action::Keep),
        later => OTHERS[later - 3],
    };
    // SAFETY: the caller's promise.
    let element = element(unsafe { (services().element)(datatype) }).ok_or(Error::Op)?;
    Reduction::new(op, element).map(|_| Action::Reduce(op, element)).ok_or(Error::Op)
}

/// A buffer with its count and type.
pub type Local = (*mut u8, Count, RawDatatype);
/// A rank, a displacement, a count and a type.
type Target = (c_int, isize, Count, RawDatatype);

/// # Safety
/// These are the arguments of a one-sided call.
#[inline(always)]
unsafe fn start(
    win: RawWindow,
    action: impl FnOnce() -> Result<Action>,
    operand: Option<Local>,
    result: Option<Local>,
    (rank, displacement, count, datatype): Target,
) -> c_int {
    // SAFETY: the caller's promise. With `MPI_NO_OP` the operand may be anything, and is not read.
    unsafe {
        on(win, |it| {
            let (action, shape) = (action()?, shape(count, datatype)?);
            let operand = operand.filter(|_| action != Action::Keep);
            if present() && device::holds_any([operand, result]) {
                let target = (rank as usize, displacement, shape);
                return device::perform(it, action, [operand, result], target);
            }
            let local = |(buffer, own_count, own_type): Local| {
                if (own_count, own_type) == (count, datatype) {
                    return Ok(Memory::new(buffer.expose_provenance(), shape));
                }
                memory(buffer, own_count, own_type)
            };
            let operand = match operand {
                Some(operand) => local(operand)?,
                None => Memory::EMPTY,
            };
            let result = match result {
                Some(result) => Some(local(result)?),
                None => None,
            };
            let rank = rank as usize;
            it.window.start(Operation { action, operand, result, rank, displacement, shape })
        })
    }
}

/// Gives the operation that was just `started` a request.
///
/// # Safety
/// These are the arguments of a one-sided call.
unsafe fn watch(started: c_int, rank: c_int, win: RawWindow, request: *mut *mut c_void) -> c_int {
    if started != crate::ompi::SUCCESS {
        return started;
    }
    // SAFETY: the caller's promise.
    unsafe {
        on(win, |it| {
            let made = it
                .window
                .watch(rank as usize, || (services().new_request)(win).expose_provenance())?;
            *request = made.map_or(services().finished, ptr::with_exposed_provenance_mut);
            Ok(())
        })
    }
}

/// Defines an entry and its form with a request.
macro_rules! entries {
    ($(
        $name:ident, $with_request:ident($($argument:ident: $type:ty),*) = $rank:ident, $win:ident,
        $call:expr;
    )*) => {$(
        pub unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            // SAFETY: see the documentation of `osc`.
            unsafe { $call }
        }

        pub unsafe extern "C" fn $with_request(
            $($argument: $type,)*
            request: *mut *mut c_void,
        ) -> c_int {
            // SAFETY: see the documentation of `osc`.
            unsafe { watch($name($($argument),*), $rank, $win, request) }
        }
    )*};
}

entries! {
    put, rput(
        buffer: *mut u8, count: Count, datatype: RawDatatype,
        rank: c_int, at: isize, target_count: Count, target_type: RawDatatype, win: RawWindow
    ) = rank, win, {
        let target = (rank, at, target_count, target_type);
        start(win, || Ok(Action::Put), Some((buffer, count, datatype)), None, target)
    };
    get, rget(
        buffer: *mut u8, count: Count, datatype: RawDatatype,
        rank: c_int, at: isize, target_count: Count, target_type: RawDatatype, win: RawWindow
    ) = rank, win, {
        let target = (rank, at, target_count, target_type);
        start(win, || Ok(Action::Get), None, Some((buffer, count, datatype)), target)
    };
    accumulate, raccumulate(
        buffer: *mut u8, count: Count, datatype: RawDatatype,
        rank: c_int, at: isize, target_count: Count, target_type: RawDatatype,
        op: RawOp, win: RawWindow
    ) = rank, win, {
        let target = (rank, at, target_count, target_type);
        start(win, || action(op, target_type), Some((buffer, count, datatype)), None, target)
    };
    get_accumulate, rget_accumulate(
        buffer: *mut u8, count: Count, datatype: RawDatatype,
        result: *mut u8, result_count: Count, result_type: RawDatatype,
        rank: c_int, at: isize, target_count: Count, target_type: RawDatatype,
        op: RawOp, win: RawWindow
    ) = rank, win, {
        let (operand, result) = ((buffer, count, datatype), (result, result_count, result_type));
        let target = (rank, at, target_count, target_type);
        start(win, || action(op, target_type), Some(operand), Some(result), target)
    };
}

pub unsafe extern "C" fn fetch_and_op(
    buffer: *mut u8,
    result: *mut u8,
    datatype: RawDatatype,
    rank: c_int,
    at: isize,
    op: RawOp,
    win: RawWindow,
) -> c_int {
    let (operand, result) = (Some((buffer, 1, datatype)), Some((result, 1, datatype)));
    // SAFETY: see the documentation of `osc`.
    unsafe { start(win, || action(op, datatype), operand, result, (rank, at, 1, datatype)) }
}

pub unsafe extern "C" fn compare_and_swap(
    new: *mut u8,
    expected: *mut u8,
    result: *mut u8,
    datatype: RawDatatype,
    rank: c_int,
    displacement: isize,
    win: RawWindow,
) -> c_int {
    let mut both = [0u8; 64];
    // SAFETY: see the documentation of `osc`. So short an operand is copied before `start` returns.
    unsafe {
        on(win, |it| {
            let layout = layout_of(datatype);
            let size = layout.size();
            if layout.contiguous(1) != Some(0) || 2 * size > both.len() {
                return Err(Error::Op);
            }
            if present() && [new, expected, result].into_iter().any(|it| holds(it)) {
                copy(new, both.as_mut_ptr(), size);
                copy(expected, both[size..].as_mut_ptr(), size);
                let buffers = [Some((both.as_mut_ptr(), 2, datatype)), Some((result, 1, datatype))];
                let target = (rank as usize, displacement, Shape::bytes(size));
                return device::perform(it, Action::CompareSwap, buffers, target);
            }
            Span::copy(Span::new(new, size).bytes(), &mut both);
            Span::copy(Span::new(expected, size).bytes(), &mut both[size..]);
            let operand = Memory::new(both.as_ptr().expose_provenance(), Shape::bytes(2 * size));
            let (action, shape, rank) = (Action::CompareSwap, Shape::bytes(size), rank as usize);
            let result = Some(Memory::new(result.expose_provenance(), shape));
            it.window.start(Operation { action, operand, result, rank, displacement, shape })
        })
    }
}
