//! What goes on beside a wait: noticing a dead rank, and telling the dump who is awaited.

use std::ffi::{CStr, c_int};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use ferrule_base::Runtime;
use ferrule_engine::coll::{Onlooker, Pool, Region};
use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use super::Comm;
use super::component::services;
use crate::ompi::handover::by_rank;
use crate::ompi::{self, RUNTIME};

/// The rounds of a wait between two looks at the clock.
const ROUNDS: u32 = 64;
const INTERVAL: Duration = Duration::from_millis(500);

/// The collectives that have been waiting for a while.
static WAITING: Mutex<Vec<(&'static str, Arc<Lookout>)>> = Mutex::new(Vec::new());

/// A view of a team from outside, while a collective has the team itself.
pub struct Lookout {
    pub comm: Comm,
    /// The board, and the ranks on it.
    pub host: OnceCell<(Onlooker<Region>, Vec<usize>)>,
    /// One more than the rank whose message is awaited, or 0.
    peer: AtomicUsize,
}

impl Lookout {
    pub fn new(comm: Comm) -> Self {
        Self { comm, host: OnceCell::new(), peer: AtomicUsize::new(0) }
    }

    pub fn await_message(&self, peer: Option<usize>) {
        self.peer.store(peer.map_or(0, |peer| peer + 1), Ordering::Relaxed);
    }

    /// Changes as this rank gets further on the board.
    pub fn steps(&self) -> u64 {
        self.host.get().map_or(0, |(board, _)| board.steps())
    }

    /// A rank of the communicator, by its name in the job.
    pub fn describe(&self, rank: usize) -> String {
        // SAFETY: a lookout is used only during a collective, which keeps its communicator.
        RUNTIME.describe(by_rank(|| unsafe {
            RUNTIME.peer_of((services().proc_of)(self.comm.raw, rank as c_int))
        }))
    }

    fn title(&self, collective: &str) -> String {
        // SAFETY: as in `describe`. The name is NULL or a C string.
        let name =
            unsafe { (services().name_of)(self.comm.raw).as_ref().map(|it| CStr::from_ptr(it)) };
        let name = name.map(CStr::to_string_lossy).filter(|name| !name.is_empty());
        format!("{collective} on {}", name.unwrap_or("an unnamed communicator".into()))
    }

    fn state(&self, collective: &str) -> String {
        let mut line = format!("coll: in {}", self.title(collective));
        if let Some((board, ranks)) = self.host.get() {
            let late = ranks.iter().enumerate().filter(|&(local, _)| board.is_late(local));
            let late: Vec<_> = late.map(|(_, &rank)| self.describe(rank)).collect();
            line += &match &late[..] {
                [] => "; all ranks of this host have arrived".into(),
                late => format!("; not arrived: {}", late.join(", ")),
            };
        }
        if let Some(peer) = self.peer.load(Ordering::Relaxed).checked_sub(1) {
            line += &format!("; waiting for a message from or to {}", self.describe(peer));
        }
        line + "\n"
    }
}

/// A line for each collective that waits.
pub fn dump() -> String {
    WAITING.lock().iter().map(|(collective, lookout)| lookout.state(collective)).collect()
}

/// Attends the wait of one collective.
#[derive(Default)]
pub struct Vigil {
    rounds: u32,
    steps: Option<u64>,
    listed: Option<(Arc<Lookout>, Instant)>,
    /// A local rank that was awaited, and gone, at the last look.
    suspect: Option<usize>,
}

impl Vigil {
    /// The collective has given way once more.
    pub fn round(&mut self, collective: &'static str, lookout: &Arc<Lookout>) {
        let steps = Some(lookout.steps());
        if std::mem::replace(&mut self.steps, steps) != steps {
            crate::worker::note_activity();
        }
        self.rounds = self.rounds.wrapping_add(1);
        if self.rounds.is_multiple_of(ROUNDS) {
            self.look(collective, lookout);
        }
    }

    /// A rank may have posted just before it ended. So only a second wait for it is evidence.
    #[cold]
    fn look(&mut self, collective: &'static str, lookout: &Arc<Lookout>) {
        let now = Instant::now();
        let (_, last) = self.listed.get_or_insert_with(|| {
            WAITING.lock().push((collective, lookout.clone()));
            (lookout.clone(), now)
        });
        let Some((board, ranks)) = lookout.host.get().filter(|_| now - *last > INTERVAL) else {
            return;
        };
        *last = now;
        let gone = board.take_awaited().filter(|&(_, signature)| Pool::has_vanished(signature));
        let gone = gone.map(|(local, _)| ranks[local]);
        if let Some(rank) =
            std::mem::replace(&mut self.suspect, gone).filter(|&it| Some(it) == gone)
        {
            ompi::fatal(&format!(
                "coll/ferrule: {} has ended, and {} needs it; look at why that process ended",
                lookout.describe(rank),
                lookout.title(collective),
            ));
        }
    }
}

impl Drop for Vigil {
    #[inline]
    fn drop(&mut self) {
        if let Some((own, _)) = &self.listed {
            WAITING.lock().retain(|(_, lookout)| !Arc::ptr_eq(lookout, own));
        }
    }
}
