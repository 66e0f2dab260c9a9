//! Each collective, from MPI's arguments to the engine's. A missing buffer was `MPI_IN_PLACE`, or
//! is not significant on this rank.

#![forbid(unsafe_code)]

use std::ops::Range;

use ferrule_engine::coll::{Op, Operands, Seat};

use super::buffer::{Array, Buffer, Packed};
use super::network::Pml;
use super::reduction::Reduction;

/// Binds `$op` to the engine's form of a reduction.
macro_rules! operation {
    ($op:ident = $reduction:expr) => {
        let apply = |left: &[u8], right: &mut [u8]| $reduction.apply(left, right);
        let (element, commutes) = ($reduction.datatype.size(), $reduction.commutes);
        let $op = Op { element, commutes, apply: &apply };
    };
}
pub(super) use operation;

#[inline(always)]
pub async fn bcast(seat: &mut Seat, pml: &Pml<'_>, buffer: Buffer, root: usize) {
    let mut data = buffer.open(true);
    if seat.layout.me == root {
        return seat.give(pml, data.bytes()).await;
    }
    seat.take(pml, root, data.bytes_mut()).await;
    data.write_back(buffer);
}

#[inline(always)]
pub async fn allreduce(
    seat: &mut Seat,
    pml: &Pml<'_>,
    from: Option<Buffer>,
    to: Buffer,
    reduction: &Reduction,
) {
    operation!(op = reduction);
    let (input, mut output) = (from.map(|from| from.open(true)), to.open(from.is_none()));
    let data = Operands { input: input.as_ref().map(Packed::bytes), output: output.bytes_mut() };
    seat.allreduce(pml, data, op).await;
    output.write_back(to);
}

pub async fn reduce(
    seat: &mut Seat,
    pml: &Pml<'_>,
    (from, to): (Option<Buffer>, Option<Buffer>),
    reduction: &Reduction,
    root: usize,
) {
    operation!(op = reduction);
    let (input, mut output) = (from.map(|it| it.open(true)), to.map(|it| it.open(from.is_none())));
    let bytes = output.as_mut().map(Packed::bytes_mut).unwrap_or_default();
    let data = Operands { input: input.as_ref().map(Packed::bytes), output: bytes };
    seat.reduce(pml, root, data, op).await;
    output.zip(to).into_iter().for_each(|(output, to)| output.write_back(to));
}

/// `whole` is the input, and `own` this rank's items of it.
pub async fn reduce_scatter(
    seat: &mut Seat,
    pml: &Pml<'_>,
    (whole, to): (Buffer, Buffer),
    own: Range<usize>,
    reduction: &Reduction,
) {
    operation!(op = reduction);
    let is_in_place = whole.address == to.address;
    let input = (!is_in_place).then(|| whole.open(true));
    let mut output = if is_in_place { whole.open(true) } else { to.open(false) };
    let data = Operands { input: input.as_ref().map(Packed::bytes), output: output.bytes_mut() };
    seat.reduce_scatter(pml, data, own.start * op.element..own.end * op.element, op).await;
    output.write_back(to);
}

#[inline(always)]
pub async fn allgather(seat: &mut Seat, pml: &Pml<'_>, from: Option<Buffer>, to: Array<'_>) {
    let own = from.map(|from| from.open(true));
    let mut all = to.open();
    seat.allgather(pml, own.as_ref().map(Packed::bytes), &mut all.blocks()).await;
    all.write_back();
}

pub async fn gather(
    seat: &mut Seat,
    pml: &Pml<'_>,
    from: Option<Buffer>,
    to: Option<Array<'_>>,
    root: usize,
) {
    let own = from.map(|from| from.open(true));
    let own = own.as_ref().map(Packed::bytes);
    let Some(to) = to else { return seat.contribute(pml, root, own.unwrap_or_default()).await };
    let mut all = to.open();
    seat.gather(pml, own, &mut all.blocks()).await;
    all.write_back();
}

pub async fn scatter(
    seat: &mut Seat,
    pml: &Pml<'_>,
    from: Option<Array<'_>>,
    to: Option<Buffer>,
    root: usize,
) {
    let mut own = to.map(|to| to.open(true));
    let room = own.as_mut().map(Packed::bytes_mut);
    match from {
        Some(from) => seat.scatter(pml, &from.open().blocks(), room).await,
        None => seat.collect(pml, root, room.unwrap_or_default()).await,
    }
    own.zip(to).into_iter().for_each(|(own, to)| own.write_back(to));
}

#[inline(always)]
pub async fn alltoall(seat: &mut Seat, pml: &Pml<'_>, from: Option<Array<'_>>, to: Array<'_>) {
    let mut out = from.map_or_else(|| to.copy(), Array::open);
    let mut back = to.open();
    seat.alltoall(pml, &out.blocks(), &mut back.blocks()).await;
    back.write_back();
}
