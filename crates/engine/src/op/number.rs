//! The numbers that reductions work on, and how each lies in memory.

#![forbid(unsafe_code)]

use std::ops::{BitAnd, BitOr, BitXor};

use rustc_apfloat::Float;

/// What is read from, and written to, exactly `SIZE` bytes.
pub trait Value: Copy {
    const SIZE: usize;
    fn load(bytes: &[u8]) -> Self;
    fn store(self, bytes: &mut [u8]);
}

/// Integers wrap.
pub trait Number: Value + PartialOrd {
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
}

pub trait Integer:
    Number + From<bool> + BitAnd<Output = Self> + BitOr<Output = Self> + BitXor<Output = Self>
{
    #[inline(always)]
    fn is_set(self) -> bool {
        self != Self::from(false)
    }
}

impl<T> Integer for T where
    T: Number + From<bool> + BitAnd<Output = T> + BitOr<Output = T> + BitXor<Output = T>
{
}

macro_rules! native {
    ($($type:ty),*: $plus:expr, $minus:expr, $times:expr) => {$(
        impl Value for $type {
            const SIZE: usize = size_of::<Self>();

            #[inline(always)]
            fn load(bytes: &[u8]) -> Self {
                Self::from_ne_bytes(bytes.try_into().expect("one element"))
            }

            #[inline(always)]
            fn store(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&self.to_ne_bytes());
            }
        }

        impl Number for $type {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline(always)]
            fn minus(self, other: Self) -> Self {
                $minus(self, other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }
        }
    )*};
}

native!(i8, i16, i32, i64, i128, u8, u16, u32, u64:
    Self::wrapping_add, Self::wrapping_sub, Self::wrapping_mul);
native!(f32, f64: std::ops::Add::add, std::ops::Sub::sub, std::ops::Mul::mul);

impl<A: Value, B: Value> Value for (A, B) {
    const SIZE: usize = A::SIZE + B::SIZE;

    #[inline(always)]
    fn load(bytes: &[u8]) -> Self {
        (A::load(&bytes[..A::SIZE]), B::load(&bytes[A::SIZE..]))
    }

    #[inline(always)]
    fn store(self, bytes: &mut [u8]) {
        self.0.store(&mut bytes[..A::SIZE]);
        self.1.store(&mut bytes[A::SIZE..]);
    }
}

/// A format that Rust has no type for, computed in software and held in `BYTES` bytes.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Soft<F, const BYTES: usize>(F);

const _: () = assert!(cfg!(target_endian = "little"));

impl<F: Float, const BYTES: usize> Value for Soft<F, BYTES> {
    const SIZE: usize = BYTES;

    fn load(bytes: &[u8]) -> Self {
        let mut bits = [0; 16];
        bits[..F::BITS / 8].copy_from_slice(&bytes[..F::BITS / 8]);
        Self(F::from_bits(u128::from_le_bytes(bits)))
    }

    fn store(self, bytes: &mut [u8]) {
        bytes[..F::BITS / 8].copy_from_slice(&self.0.to_bits().to_le_bytes()[..F::BITS / 8]);
    }
}

impl<F: Float, const BYTES: usize> Number for Soft<F, BYTES> {
    fn plus(self, other: Self) -> Self {
        Self((self.0 + other.0).value)
    }

    fn minus(self, other: Self) -> Self {
        Self((self.0 - other.0).value)
    }

    fn times(self, other: Self) -> Self {
        Self((self.0 * other.0).value)
    }
}
