//! This rank's membership in one team of a communicator.

use std::ffi::c_int;
use std::sync::Arc;

use ferrule_base::Runtime;
use ferrule_engine::coll::{Pool, Seat, Truncated};

use super::component::{self, warm_up};
use super::network::Pml;
use super::vigil::Lookout;
use super::{Comm, STATS, count};
use crate::ompi::{RUNTIME, layout};

/// Counts the collectives that went to the module below, until it is time for a team.
#[derive(Default)]
pub struct Warmth(u32);

impl Warmth {
    /// Setting up makes every rank wait for every other. So it is left to a collective that does
    /// that anyway, or a program that runs on other components might not run on this one.
    pub fn is_reached(&mut self, synchronises: bool) -> bool {
        let is_reached = synchronises && self.0 >= warm_up();
        self.0 = self.0.saturating_add(1);
        is_reached
    }
}

pub struct Member {
    pub seat: Option<Seat>,
    pub lookout: Arc<Lookout>,
    pub pool: Arc<Pool>,
}

impl Member {
    pub fn new(comm: Comm) -> Self {
        Self { seat: None, lookout: Arc::new(Lookout::new(comm)), pool: component::pool() }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.seat.take().into_iter().for_each(|seat| self.pool.release(seat));
    }
}

/// Finds a seat, for collectives of up to `longest` bytes.
pub async fn join(pool: &Pool, lookout: &Lookout, pml: &Pml<'_>, longest: usize) -> Seat {
    let Comm { rank, size, .. } = lookout.comm;
    let mut seat = pool.seat(pml, size, rank, longest).await;
    seat.set_patience(0);
    if let Some(board) = seat.onlooker() {
        lookout.host.get_or_init(|| (board, seat.layout.on(seat.layout.host).collect()));
        count(if seat.is_reused { &STATS.registration_hits } else { &STATS.connections }, 1);
    }
    if rank == 0 && RUNTIME.is_verbose() {
        RUNTIME.trace(&match seat.shares_memory() {
            true => format!("coll: {size} ranks share memory on {} hosts", seat.layout.hosts()),
            false => format!("coll: {size} ranks are each alone, or short of shared memory"),
        });
    }
    seat
}

/// Ends a collective, and returns its error code.
#[inline(always)]
pub fn leave(seat: &mut Seat, pml: &Pml<'_>) -> c_int {
    ended(seat.leave(), pml.error.get())
}

/// Counts a collective, whose messages gave `error`.
#[inline(always)]
pub fn ended(result: Result<(), Truncated>, error: c_int) -> c_int {
    count(&STATS.transfers, 1);
    result.map_or(layout::ERR_TRUNCATE as c_int, |()| error)
}
