//! MPI's predefined reductions, on packed elements of any alignment.
//!
//! They call nothing of Open MPI, so they may run wherever the engine does.

mod number;
#[cfg(test)]
mod tests;

use number::{Integer, Number, Soft, Value};
use rustc_apfloat::ieee::{Half, Quad, X87DoubleExtended};
use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(u8)]
pub enum Op {
    Max,
    Min,
    Sum,
    Product,
    LogicalAnd,
    BitAnd,
    LogicalOr,
    BitOr,
    LogicalXor,
    BitXor,
    MaxLoc,
    MinLoc,
}

/// What a predefined datatype holds. A pair is a value and its index, with no padding between or
/// after them.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(u8)]
pub enum Element {
    I8,
    I16,
    I32,
    I64,
    I128,
    U8,
    U16,
    U32,
    U64,
    F16,
    F32,
    F64,
    /// The x87's extended format, in 16 bytes.
    F80,
    F128,
    ComplexF16,
    ComplexF32,
    ComplexF64,
    ComplexF80,
    ComplexF128,
    PairI16I32,
    PairI32I32,
    PairI64I32,
    PairI64I64,
    PairF32I32,
    PairF64I32,
    PairF80I32,
    PairF128I32,
    PairF32F32,
    PairF64F64,
}

type F16 = Soft<Half, 2>;
type F80 = Soft<X87DoubleExtended, 16>;
type F128 = Soft<Quad, 16>;

/// An operation on one kind of element.
#[derive(Clone, Copy)]
pub struct Reduction {
    kernel: fn(&[u8], &mut [u8]),
    size: usize,
}

/// The reduction of `$type`s by a function of the source's and the target's element.
macro_rules! by {
    ($type:ty, $combine:expr) => {
        Some(Reduction {
            kernel: |source, target| combine_all::<$type>(source, target, $combine),
            size: <$type>::SIZE,
        })
    };
}

impl Reduction {
    /// `None` if MPI does not define `op` on `element`.
    #[inline]
    pub fn new(op: Op, element: Element) -> Option<Self> {
        match element {
            Element::I8 => ordered::<i8>(op).or_else(|| bits::<u8>(op)),
            Element::I16 => ordered::<i16>(op).or_else(|| bits::<u16>(op)),
            Element::I32 => ordered::<i32>(op).or_else(|| bits::<u32>(op)),
            Element::I64 => ordered::<i64>(op).or_else(|| bits::<u64>(op)),
            Element::I128 => ordered::<i128>(op).or_else(|| bits::<i128>(op)),
            Element::U8 => ordered::<u8>(op).or_else(|| bits::<u8>(op)),
            Element::U16 => ordered::<u16>(op).or_else(|| bits::<u16>(op)),
            Element::U32 => ordered::<u32>(op).or_else(|| bits::<u32>(op)),
            Element::U64 => ordered::<u64>(op).or_else(|| bits::<u64>(op)),
            Element::F16 => real::<F16>(op),
            Element::F32 => real::<f32>(op),
            Element::F64 => real::<f64>(op),
            Element::F80 => real::<F80>(op),
            Element::F128 => real::<F128>(op),
            Element::ComplexF16 => complex::<F16>(op),
            Element::ComplexF32 => complex::<f32>(op),
            Element::ComplexF64 => complex::<f64>(op),
            Element::ComplexF80 => complex::<F80>(op),
            Element::ComplexF128 => complex::<F128>(op),
            Element::PairI16I32 => located::<i16, i32>(op),
            Element::PairI32I32 => located::<i32, i32>(op),
            Element::PairI64I32 => located::<i64, i32>(op),
            Element::PairI64I64 => located::<i64, i64>(op),
            Element::PairF32I32 => located::<f32, i32>(op),
            Element::PairF64I32 => located::<f64, i32>(op),
            Element::PairF80I32 => located::<F80, i32>(op),
            Element::PairF128I32 => located::<F128, i32>(op),
            Element::PairF32F32 => located::<f32, f32>(op),
            Element::PairF64F64 => located::<f64, f64>(op),
        }
    }

    /// The bytes of one element.
    #[inline]
    pub fn size(self) -> usize {
        self.size
    }

    /// Computes `target = source op target`, for as many whole elements as both hold.
    #[inline]
    pub fn apply(self, source: &[u8], target: &mut [u8]) {
        (self.kernel)(source, target);
    }
}

fn ordered<T: Number>(op: Op) -> Option<Reduction> {
    match op {
        Op::Max => by!(T, |a, b| if b > a { b } else { a }),
        Op::Min => by!(T, |a, b| if b < a { b } else { a }),
        _ => None,
    }
}

fn real<T: Number>(op: Op) -> Option<Reduction> {
    match op {
        Op::Sum => by!(T, T::plus),
        Op::Product => by!(T, T::times),
        _ => ordered::<T>(op),
    }
}

/// The operations that ignore the sign.
fn bits<T: Integer>(op: Op) -> Option<Reduction> {
    match op {
        Op::Sum => by!(T, T::plus),
        Op::Product => by!(T, T::times),
        Op::LogicalAnd => by!(T, |a: T, b: T| T::from(a.is_set() & b.is_set())),
        Op::LogicalOr => by!(T, |a: T, b: T| T::from(a.is_set() | b.is_set())),
        Op::LogicalXor => by!(T, |a: T, b: T| T::from(a.is_set() ^ b.is_set())),
        Op::BitAnd => by!(T, T::bitand),
        Op::BitOr => by!(T, T::bitor),
        Op::BitXor => by!(T, T::bitxor),
        _ => None,
    }
}

fn complex<T: Number>(op: Op) -> Option<Reduction> {
    match op {
        Op::Sum => real::<T>(op).map(|parts| Reduction { size: 2 * T::SIZE, ..parts }),
        Op::Product => by!((T, T), |(a, b): (T, T), (c, d): (T, T)| {
            (a.times(c).minus(b.times(d)), a.times(d).plus(b.times(c)))
        }),
        _ => None,
    }
}

fn located<T: Number, I: Number>(op: Op) -> Option<Reduction> {
    /// Of equal values, the lower index stays.
    fn pick<T: Number, I: Number>(a: (T, I), b: (T, I), a_wins: bool) -> (T, I) {
        if a_wins || a.0 == b.0 && a.1 < b.1 { a } else { b }
    }
    match op {
        Op::MaxLoc => by!((T, I), |a: (T, I), b: (T, I)| pick(a, b, a.0 > b.0)),
        Op::MinLoc => by!((T, I), |a: (T, I), b: (T, I)| pick(a, b, a.0 < b.0)),
        _ => None,
    }
}

#[inline(always)]
fn combine_all<T: Value>(source: &[u8], target: &mut [u8], combine: impl Fn(T, T) -> T) {
    #[cfg(target_arch = "x86_64")]
    if T::SIZE <= 8 && target.len() >= 128 && is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide<T: Value>(source: &[u8], target: &mut [u8], combine: impl Fn(T, T) -> T) {
            combine_each(source, target, combine);
        }
        // SAFETY: the processor has just been found to have AVX2.
        return unsafe { wide(source, target, combine) };
    }
    combine_each(source, target, combine);
}

#[inline(always)]
fn combine_each<T: Value>(source: &[u8], target: &mut [u8], combine: impl Fn(T, T) -> T) {
    for (from, to) in source.chunks_exact(T::SIZE).zip(target.chunks_exact_mut(T::SIZE)) {
        combine(T::load(from), T::load(to)).store(to);
    }
}
