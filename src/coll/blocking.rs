//! A communicator's blocking collectives: when its team takes one, and the wait for it.

use std::ffi::c_int;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Waker};

use ferrule_engine::coll::{Kind, Seat};

use super::Comm;
use super::component::services;
use super::member::{self, Member, Warmth};
use super::network::Pml;
use super::short::Short;
use super::vigil::{Lookout, Vigil};
use crate::ompi::SUCCESS;
use crate::ompi::shim::shim;

/// How often a rank looks at a flag, for a few microseconds in all, before it lets Open MPI work.
const PATIENCE: u32 = 100;

pub enum Blocking {
    Cold(Warmth),
    Ready(Box<Member>),
    /// The ranks share no memory.
    Declined,
}

/// Polls `work` until it ends, and keeps Open MPI going meanwhile.
#[inline(always)]
fn wait(
    name: &'static str,
    lookout: &Arc<Lookout>,
    is_crowded: bool,
    mut work: Pin<&mut impl Future<Output = ()>>,
) {
    let mut vigil = None;
    while work.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
        give_way(vigil.get_or_insert_default(), name, lookout, is_crowded);
    }
}

#[inline(never)]
fn give_way(vigil: &mut Vigil, name: &'static str, lookout: &Arc<Lookout>, is_crowded: bool) {
    vigil.round(name, lookout);
    (shim().progress)();
    if is_crowded && !open_mpi_yields() {
        std::thread::yield_now();
    }
}

fn open_mpi_yields() -> bool {
    // SAFETY: the flag is a static of Open MPI's.
    unsafe { *services().yields }
}

impl Blocking {
    /// The same as [`run`](Self::run), if a post of `len` bytes makes it a short one.
    #[inline(always)]
    pub fn run_short(
        &mut self,
        name: &'static str,
        len: usize,
        work: impl FnOnce(&mut Short),
    ) -> Option<c_int> {
        let Self::Ready(member) = self else { return None };
        let Member { seat, lookout, pool } = &mut **member;
        let (seat, mut vigil) = (seat.as_mut().filter(|seat| seat.is_short(len))?, None);
        let mut idle = || give_way(vigil.get_or_insert_default(), name, lookout, pool.is_crowded);
        Some(member::ended(seat.short(&mut idle as _, work), SUCCESS))
    }

    /// Runs a collective and returns its error code, or leaves it to the module below. All ranks
    /// give the same `kind` and `synchronises`.
    ///
    /// # Safety
    /// `comm` is live, and the same in every call.
    #[inline(never)]
    pub unsafe fn run(
        &mut self,
        comm: Comm,
        (name, kind, synchronises): (&'static str, Kind, bool),
        work: impl AsyncFnOnce(&mut Seat, &Pml<'_>),
    ) -> Option<c_int> {
        if let Self::Cold(warmth) = self {
            std::hint::cold_path();
            // SAFETY: the caller's promise.
            *self = warmth.is_reached(synchronises).then(|| unsafe { Self::set_up(comm, name) })?;
        }
        let Self::Ready(member) = self else { return None };
        let Member { seat, lookout, pool } = &mut **member;
        let seat = seat.as_mut().filter(|seat| seat.takes(kind))?;
        // SAFETY: the caller's promise, and the wait polls to the end.
        let pml = unsafe { Pml::new(lookout, services().tag) };
        seat.enter();
        wait(name, lookout, pool.is_crowded, pin!(work(seat, &pml)));
        if pml.may_be_held.get() {
            (shim().progress)();
        }
        Some(member::leave(seat, &pml))
    }

    /// # Safety
    /// `comm` is live.
    #[cold]
    unsafe fn set_up(comm: Comm, name: &'static str) -> Self {
        let mut member = Box::new(Member::new(comm));
        let Member { seat, lookout, pool } = &mut *member;
        // SAFETY: the caller's promise, and the wait polls to the end.
        let pml = unsafe { Pml::new(lookout, services().tag) };
        let join = async { *seat = Some(member::join(pool, lookout, &pml, usize::MAX).await) };
        wait(name, lookout, pool.is_crowded, pin!(join));
        if pml.may_be_held.get() {
            (shim().progress)();
        }
        let Some(seat) = seat.as_mut().filter(|seat| seat.shares_memory()) else {
            return Self::Declined;
        };
        // A leader's messages move only while it gives way.
        let leads = seat.layout.hosts() > 1 && seat.layout.local(comm.rank) == 0;
        if !(leads || pool.is_crowded || open_mpi_yields()) {
            seat.set_patience(PATIENCE);
        }
        Self::Ready(member)
    }
}
