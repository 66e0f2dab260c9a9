//! A layout as bytes: its extent, and the steps that build it. Parsing takes those steps, so what a
//! peer sends is checked like any other description.

#![forbid(unsafe_code)]

use zerocopy::little_endian::{I64, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::tree::Loop;
use super::{BadLayout, Builder, Layout};

/// Blocks if it has a `len`, else the beginning of a loop if it has a `count`, else a loop's end.
#[derive(Default, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Step {
    offset: I64,
    len: U64,
    count: U64,
    stride: I64,
}

const _: () = assert!(size_of::<Step>() == 32 && size_of::<usize>() == 8);

impl Layout {
    /// Appends the wire form, whose length is a multiple of 8.
    pub fn write(&self, to: &mut Vec<u8>) {
        to.extend_from_slice(I64::new(self.extent() as i64).as_bytes());
        if self.size() > 0 {
            self.write_loop(&self.shape().item, to);
        }
    }

    fn write_loop(&self, of: &Loop, to: &mut Vec<u8>) {
        let step = Step {
            offset: I64::new(of.offset as i64),
            len: U64::new(if of.is_leaf() { of.size as u64 } else { 0 }),
            count: U64::new(of.count as u64),
            stride: I64::new(of.stride as i64),
        };
        to.extend_from_slice(step.as_bytes());
        if !of.is_leaf() {
            self.tree().body(of).iter().for_each(|inner| self.write_loop(inner, to));
            to.extend_from_slice(Step::default().as_bytes());
        }
    }

    /// Reads what [`write`](Self::write) wrote. Whatever the bytes are, a walk of the result stays
    /// within its [`bounds`](Self::bounds), which the caller has yet to compare with its memory.
    pub fn parse(bytes: &[u8]) -> Result<Self, BadLayout> {
        let (extent, steps) = I64::read_from_prefix(bytes).map_err(|_| BadLayout::Malformed)?;
        let mut builder = Builder::default();
        for step in <[Step]>::ref_from_bytes(steps).map_err(|_| BadLayout::Malformed)? {
            let stride = step.stride.get() as isize;
            match (step.len.get() as usize, step.count.get() as usize) {
                (0, 0) => builder.end(),
                (0, count) => builder.begin(count, stride),
                (len, count) => builder.blocks(step.offset.get() as isize, len, count, stride),
            };
        }
        builder.finish(extent.get() as isize)
    }
}
