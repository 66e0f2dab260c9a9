//! What `calls` does, for the engine's short collectives.

#![forbid(unsafe_code)]

use ferrule_engine::coll::{Op, Operands, Region};

use super::buffer::{Array, Buffer, Packed};
use super::calls::operation;
use super::reduction::Reduction;

pub type Short<'a, 'b> = ferrule_engine::coll::Short<'a, Region, &'b mut dyn FnMut()>;

#[inline(always)]
pub fn bcast(short: &mut Short, me: usize, buffer: Buffer, root: usize) {
    let mut data = buffer.open(true);
    if me == root {
        return short.give(data.bytes());
    }
    short.take(root, data.bytes_mut());
    data.write_back(buffer);
}

#[inline(always)]
pub fn allreduce(short: &mut Short, from: Option<Buffer>, to: Buffer, reduction: &Reduction) {
    operation!(op = reduction);
    let (input, mut output) = (from.map(|from| from.open(true)), to.open(from.is_none()));
    short.allreduce(
        Operands { input: input.as_ref().map(Packed::bytes), output: output.bytes_mut() },
        op,
    );
    output.write_back(to);
}

#[inline(always)]
pub fn allgather(short: &mut Short, from: Option<Buffer>, to: Array<'_>) {
    let own = from.map(|from| from.open(true));
    let mut all = to.open();
    short.allgather(own.as_ref().map(Packed::bytes), &mut all.blocks());
    all.write_back();
}

#[inline(always)]
pub fn alltoall(short: &mut Short, from: Option<Array<'_>>, to: Array<'_>) {
    let mut out = from.map_or_else(|| to.copy(), Array::open);
    let mut back = to.open();
    short.alltoall(&out.blocks(), &mut back.blocks());
    back.write_back();
}
