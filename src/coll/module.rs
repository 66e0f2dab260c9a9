//! The entries of a communicator's module. Each runs its collective, or calls the module below.
//!
//! That choice rests only on what all ranks know alike. Where no bytes move, Open MPI calls some
//! ranks' modules and not others', so such a call is never counted.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::ops::Range;

use ferrule_base::sync::Lock;
use ferrule_engine::coll::{Kind, Seat};
use once_cell::sync::OnceCell;

use super::blocking::Blocking;
use super::buffer::{Array, Buffer, Counts, Datatype, IN_PLACE, List};
use super::lane::{Call, Lane};
use super::member::Warmth;
use super::network::Pml;
use super::reduction::Reduction;
use super::request::Handle;
use super::short::{self, Short};
use super::{Comm, calls};
use crate::ompi::coll::{COLL_ENTRIES, CollEntry};
use crate::ompi::{Count, SUCCESS, entry, layout};
use crate::report::tally::{Activity, timed};

/// Data with gaps is packed whole, so more than this goes to the module below.
const LONGEST: usize = 256 << 20;
/// From this length on, other components too make a root wait for the other ranks.
const RENDEZVOUS: usize = 1 << 20;

pub struct Module {
    comm: Comm,
    below: *const [CollEntry; COLL_ENTRIES],
    /// MPI lets one thread at a time call a communicator's blocking collectives.
    blocking: UnsafeCell<Blocking>,
    warmth: Lock<Warmth>,
    lane: OnceCell<Lane>,
}

type Address = *mut u8;
type Object = *mut c_void;
type Place = *mut *mut c_void;

#[inline(always)]
fn buffer(address: Address, count: Count, datatype: Datatype) -> Buffer {
    Buffer { address, count: count as usize, datatype }
}

/// A buffer, unless it is `MPI_IN_PLACE`.
#[inline(always)]
fn given(address: Address, count: Count, datatype: Datatype) -> Option<Buffer> {
    (address != IN_PLACE).then(|| buffer(address, count, datatype))
}

/// A reduction's input, unless it is in `to`. Open MPI lets one item be both.
#[inline(always)]
fn input(address: Address, to: Buffer) -> Option<Buffer> {
    (address != IN_PLACE && address != to.address).then_some(Buffer { address, ..to })
}

impl Module {
    /// # Safety
    /// `comm` and `below` outlive the result.
    pub unsafe fn new(comm: Comm, below: *const [CollEntry; COLL_ENTRIES]) -> Self {
        let blocking = Blocking::Cold(Warmth::default()).into();
        Self { comm, below, blocking, warmth: Lock::default(), lane: OnceCell::new() }
    }

    /// Runs a blocking collective of `len` bytes, if the ranks know that.
    #[inline(always)]
    fn block(
        &self,
        what: (&'static str, Kind, bool),
        len: Option<usize>,
        work: impl AsyncFnOnce(&mut Seat, &Pml<'_>),
    ) -> Option<c_int> {
        len.is_none_or(|len| (1..=LONGEST).contains(&len)).then_some(())?;
        // SAFETY: this is the only blocking collective under way on the communicator, and the
        // module below, which may start another, is called only after this.
        unsafe { (*self.blocking.get()).run(self.comm, what, work) }
    }

    /// Runs one in which a rank posts `len` bytes, if that makes it a short one.
    #[inline(always)]
    fn short(
        &self,
        name: &'static str,
        len: usize,
        work: impl FnOnce(&mut Short),
    ) -> Option<c_int> {
        // SAFETY: as in `block`.
        unsafe { &mut *self.blocking.get() }.run_short(name, len, work)
    }

    #[inline(always)]
    fn even(&self, address: Address, count: Count, datatype: Datatype) -> Array<'static> {
        Array { address, counts: Counts::Even(count as usize), datatype, ranks: self.comm.size }
    }

    /// # Safety
    /// The lists have a number for each rank, and outlive the result.
    unsafe fn listed<'a>(
        &self,
        address: Address,
        lists: [List; 2],
        datatype: Datatype,
    ) -> Array<'a> {
        // SAFETY: the caller's promise.
        let [counts, starts] = lists.map(|it| unsafe { it.numbers(self.comm.size) });
        Array {
            address,
            counts: Counts::Listed { counts, starts },
            datatype,
            ranks: self.comm.size,
        }
    }

    #[inline(always)]
    fn is(&self, root: c_int) -> bool {
        self.comm.rank == root as usize
    }

    fn reduce_scatter(
        &self,
        from: Address,
        to: Buffer,
        own: Range<usize>,
        count: usize,
        how: Reduction,
    ) -> Option<c_int> {
        let whole =
            Buffer { address: if from == IN_PLACE { to.address } else { from }, count, ..to };
        let kind = how
            .kind()
            .and(Some(Kind::ReduceScatter { commutes: how.commutes, total: whole.len() }))?;
        self.block(("MPI_Reduce_scatter", kind, false), Some(whole.len()), async |seat, pml| {
            calls::reduce_scatter(seat, pml, (whole, to), own, &how).await;
        })
    }

    /// Old programs give their own block of `to` where they mean `MPI_IN_PLACE`.
    #[inline(always)]
    fn allgather(&self, from: Option<Buffer>, to: Array) -> Option<c_int> {
        let (total, own) = (to.total(), to.block(self.comm.rank));
        let from = from.filter(|it| (it.address, it.datatype.0) != (own.address, own.datatype.0));
        if let Some(len @ 1..) = to.even_len()
            && let Some(status) =
                self.short("MPI_Allgather", len, |it| short::allgather(it, from, to))
        {
            return Some(status);
        }
        let what = ("MPI_Allgather", Kind::Allgather { total }, to.even_len().is_some());
        self.block(what, Some(total), async |seat, pml| calls::allgather(seat, pml, from, to).await)
    }

    fn gather(
        &self,
        from: Option<Buffer>,
        to: Option<Array>,
        len: Option<usize>,
        root: c_int,
    ) -> Option<c_int> {
        self.block(("MPI_Gather", Kind::Rooted(len), false), len, async |seat, pml| {
            calls::gather(seat, pml, from, to, root as usize).await;
        })
    }

    fn scatter(
        &self,
        from: Option<Array>,
        to: Option<Buffer>,
        len: Option<usize>,
        root: c_int,
    ) -> Option<c_int> {
        self.block(("MPI_Scatter", Kind::Rooted(len), false), len, async |seat, pml| {
            calls::scatter(seat, pml, from, to, root as usize).await;
        })
    }

    #[inline(always)]
    fn alltoall(&self, from: Option<Array>, to: Array) -> Option<c_int> {
        let len = to.even_len();
        if let Some(posted @ 1..) = len.map(|len| len * (self.comm.size - 1))
            && from.is_none_or(|from| from.even_len() == len)
            && let Some(status) =
                self.short("MPI_Alltoall", posted, |it| short::alltoall(it, from, to))
        {
            return Some(status);
        }
        self.block(("MPI_Alltoall", Kind::Alltoall(len), len.is_some()), len, async |seat, pml| {
            calls::alltoall(seat, pml, from, to).await;
        })
    }

    /// On 4.1, coll/tuned overruns its scratch memory if a rank's two datatypes differ. So it gets bytes.
    ///
    /// # Safety
    /// The arguments are those of an `MPI_Alltoall` on this module's communicator.
    unsafe fn alltoall_below(&self, from: Array, to: Array, comm: Object) -> Option<c_int> {
        type Below = unsafe extern "C" fn(
            *const u8,
            Count,
            Datatype,
            *mut u8,
            Count,
            Datatype,
            Object,
            Object,
        ) -> c_int;
        if layout::MAJOR > 4 || from.datatype.0 == to.datatype.0 {
            return None;
        }
        // The algorithm at fault is for short blocks.
        let len = to.block(0).len();
        if len == 0 || len > 1 << 20 {
            return None;
        }
        let whole = |it: Array| Buffer { count: it.block(0).count * it.ranks, ..it.block(0) };
        let (out, mut back) = (whole(from).open(true), whole(to).open(false));
        let (count, byte) = (len as Count, Datatype(super::component::services().byte));
        // SAFETY: the entry below has this type, and both buffers hold a block for each rank.
        let status = unsafe {
            let CollEntry { function, module } = (*self.below)[Index::alltoall as usize];
            let below = std::mem::transmute::<*const c_void, Below>(function);
            let (from, to) = (out.bytes().as_ptr(), back.bytes_mut().as_mut_ptr());
            below(from, count, byte, to, count, byte, comm, module)
        };
        back.write_back(whole(to));
        Some(status)
    }

    /// Makes a request. It may be made before the team is, so the layout has no say.
    ///
    /// # Safety
    /// The arguments are those of an MPI call.
    unsafe fn request(&self, call: Call, is_persistent: bool, place: Place) -> Option<c_int> {
        let is_sized = (1..=LONGEST).contains(&call.len());
        let (suits, synchronises) = match &call {
            Call::Barrier => (true, true),
            Call::Bcast { .. } => (is_sized, call.len() >= RENDEZVOUS),
            Call::Allreduce { reduction: it, .. } => {
                (is_sized && it.commutes && it.kind().is_some(), true)
            }
        };
        let lane = match self.lane.get() {
            _ if !suits => return None,
            _ if is_persistent => None,
            None if !self.warmth.lock().is_reached(synchronises) => return None,
            _ => Some(self.lane.get_or_init(|| Lane::new(self.comm, usize::MAX))),
        };
        // SAFETY: the caller's promise.
        unsafe { place.write(Handle::make(self.comm, call, lane)) };
        Some(SUCCESS)
    }
}

/// # Safety
/// The arguments are those of an MPI call.
unsafe fn allreduce_call(from: Address, to: Buffer, op: Object) -> Call {
    // SAFETY: the caller's promise.
    let reduction = unsafe { Reduction::new(op, to.datatype) };
    Call::Allreduce { from: input(from, to), to, reduction }
}

/// Declares the entries. Each has Open MPI's arguments, with the communicator among them, and then
/// the module. Its body gives an error code, or `None` for the module below.
macro_rules! entries {
    ($own:ident; $($name:ident($($argument:ident: $type:ty),*) $body:block)*) => {
        #[allow(non_camel_case_types)]
        enum Index { $($name,)* }

        $(
            #[allow(unused_unsafe, clippy::redundant_closure_call)]
            unsafe extern "C" fn $name($($argument: $type,)* module: Object) -> c_int {
                type Below = unsafe extern "C" fn($($type,)* Object) -> c_int;
                // SAFETY: Open MPI calls this with one of the shim's modules, which has its state
                // after the base, and with the checked arguments of an MPI call. The entry below
                // has the same name, and so the same type.
                timed(Activity::Collective, || unsafe {
                    let $own = &**module.byte_add(layout::COLL_MODULE_SIZE).cast::<*const Module>();
                    if let Some(status) = entry(|| -> Option<c_int> { $body }) {
                        return status;
                    }
                    let CollEntry { function, module } = (*$own.below)[Index::$name as usize];
                    std::mem::transmute::<*const c_void, Below>(function)($($argument,)* module)
                })
            }
        )*

        pub fn functions() -> [*const c_void; COLL_ENTRIES] {
            [$($name as *const c_void,)*]
        }
    };
}

entries! {
    own;

    barrier(_comm: Object) {
        let what = ("MPI_Barrier", Kind::Reduce { commutes: true }, true);
        own.short(what.0, 0, |it| it.barrier())
            .or_else(|| own.block(what, None, async |seat, pml| seat.barrier(pml).await))
    }

    bcast(data: Address, count: Count, datatype: Datatype, root: c_int, _comm: Object) {
        let data = buffer(data, count, datatype);
        let what = ("MPI_Bcast", Kind::Bcast, data.len() >= RENDEZVOUS);
        (data.len() > 0).then_some(())?;
        let root = root as usize;
        own.short(what.0, data.len(), |it| short::bcast(it, own.comm.rank, data, root)).or_else(|| {
            own.block(what, Some(data.len()), async move |seat, pml| {
                calls::bcast(seat, pml, data, root).await;
            })
        })
    }

    reduce(
        from: Address, to: Address, count: Count, datatype: Datatype, op: Object, root: c_int,
        _comm: Object
    ) {
        let (how, sent) = (Reduction::new(op, datatype), buffer(from, count, datatype));
        let to = own.is(root).then(|| buffer(to, count, datatype));
        let from = to.map_or(Some(sent), |to| input(from, to));
        let what = ("MPI_Reduce", how.kind()?, sent.len() >= RENDEZVOUS);
        own.block(what, Some(sent.len()), async |seat, pml| {
            calls::reduce(seat, pml, (from, to), &how, root as usize).await;
        })
    }

    allreduce(
        from: Address, to: Address, count: Count, datatype: Datatype, op: Object, _comm: Object
    ) {
        let (how, to) = (Reduction::new(op, datatype), buffer(to, count, datatype));
        let (what, from) = (("MPI_Allreduce", how.kind()?, true), input(from, to));
        (to.len() > 0).then_some(())?;
        own.short(what.0, to.len(), |it| short::allreduce(it, from, to, &how)).or_else(|| {
            own.block(what, Some(to.len()), async move |seat, pml| {
                calls::allreduce(seat, pml, from, to, &how).await;
            })
        })
    }

    reduce_scatter(
        from: Address, to: Address, counts: List, datatype: Datatype, op: Object, _comm: Object
    ) {
        let (counts, rank) = (counts.numbers(own.comm.size), own.comm.rank);
        let before = |rank: usize| (0..rank).map(|earlier| counts.at(earlier) as usize).sum();
        let (to, how) = (buffer(to, counts.at(rank) as Count, datatype), Reduction::new(op, datatype));
        own.reduce_scatter(from, to, before(rank)..before(rank + 1), before(own.comm.size), how)
    }

    reduce_scatter_block(
        from: Address, to: Address, count: Count, datatype: Datatype, op: Object, _comm: Object
    ) {
        let (to, how) = (buffer(to, count, datatype), Reduction::new(op, datatype));
        let start = own.comm.rank * to.count;
        own.reduce_scatter(from, to, start..start + to.count, own.comm.size * to.count, how)
    }

    allgather(
        from: Address, sent: Count, from_type: Datatype,
        to: Address, count: Count, to_type: Datatype, _comm: Object
    ) {
        own.allgather(given(from, sent, from_type), own.even(to, count, to_type))
    }

    allgatherv(
        from: Address, sent: Count, from_type: Datatype,
        to: Address, counts: List, starts: List, to_type: Datatype, _comm: Object
    ) {
        own.allgather(given(from, sent, from_type), own.listed(to, [counts, starts], to_type))
    }

    gather(
        from: Address, sent: Count, from_type: Datatype,
        to: Address, count: Count, to_type: Datatype, root: c_int, _comm: Object
    ) {
        let from = given(from, sent, from_type);
        let to = own.is(root).then(|| own.even(to, count, to_type));
        own.gather(from, to, to.map_or_else(|| from.map(Buffer::len), Array::even_len), root)
    }

    gatherv(
        from: Address, sent: Count, from_type: Datatype,
        to: Address, counts: List, starts: List, to_type: Datatype, root: c_int, _comm: Object
    ) {
        let to = own.is(root).then(|| own.listed(to, [counts, starts], to_type));
        own.gather(given(from, sent, from_type), to, None, root)
    }

    scatter(
        from: Address, sent: Count, from_type: Datatype,
        to: Address, count: Count, to_type: Datatype, root: c_int, _comm: Object
    ) {
        let from = own.is(root).then(|| own.even(from, sent, from_type));
        let to = given(to, count, to_type);
        own.scatter(from, to, from.map_or_else(|| to.map(Buffer::len), Array::even_len), root)
    }

    scatterv(
        from: Address, counts: List, starts: List, from_type: Datatype,
        to: Address, count: Count, to_type: Datatype, root: c_int, _comm: Object
    ) {
        let from = own.is(root).then(|| own.listed(from, [counts, starts], from_type));
        own.scatter(from, given(to, count, to_type), None, root)
    }

    alltoall(
        from: Address, sent: Count, from_type: Datatype,
        to: Address, count: Count, to_type: Datatype, comm: Object
    ) {
        let from = (from != IN_PLACE).then(|| own.even(from, sent, from_type));
        let to = own.even(to, count, to_type);
        own.alltoall(from, to).or_else(|| own.alltoall_below(from?, to, comm))
    }

    // In place it would need a copy of any size. MPI has all ranks choose that alike.
    alltoallv(
        from: Address, sent: List, from_starts: List, from_type: Datatype,
        to: Address, counts: List, starts: List, to_type: Datatype, _comm: Object
    ) {
        let from = (from != IN_PLACE).then(|| own.listed(from, [sent, from_starts], from_type))?;
        own.alltoall(Some(from), own.listed(to, [counts, starts], to_type))
    }

    ibarrier(_comm: Object, place: Place) {
        own.request(Call::Barrier, false, place)
    }

    ibcast(
        data: Address, count: Count, datatype: Datatype, root: c_int, _comm: Object, place: Place
    ) {
        let call = Call::Bcast { buffer: buffer(data, count, datatype), root: root as usize };
        own.request(call, false, place)
    }

    iallreduce(
        from: Address, to: Address, count: Count, datatype: Datatype, op: Object, _comm: Object,
        place: Place
    ) {
        own.request(allreduce_call(from, buffer(to, count, datatype), op), false, place)
    }

    barrier_init(_comm: Object, _info: Object, place: Place) {
        own.request(Call::Barrier, true, place)
    }

    bcast_init(
        data: Address, count: Count, datatype: Datatype, root: c_int, _comm: Object, _info: Object,
        place: Place
    ) {
        let call = Call::Bcast { buffer: buffer(data, count, datatype), root: root as usize };
        own.request(call, true, place)
    }

    allreduce_init(
        from: Address, to: Address, count: Count, datatype: Datatype, op: Object, _comm: Object,
        _info: Object, place: Place
    ) {
        own.request(allreduce_call(from, buffer(to, count, datatype), op), true, place)
    }
}
