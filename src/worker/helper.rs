//! The thread that polls while the rank computes. docs/pml.md says when it wakes.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use ferrule_base::Runtime;
use ferrule_base::gate::Visits;
use ferrule_base::primitives::{heavy_fence, light_fence, prepare_heavy_fence};
use ferrule_base::sync::{Amount, threaded, wait_until};
use ferrule_engine::worker::Worker;
use ferrule_link::bell::Bell;
use ferrule_link::shm::is_crowded;
use parking_lot::Mutex;

use crate::ompi::RUNTIME;
use crate::ompi::handover::{self, GATE};

/// The shortest message that the helper is woken for. Shorter ones seldom need their ranks.
pub const LONG: usize = (32 << 10) + 1;
/// The bounds of the time between two looks, which doubles while they are in vain.
const PERIODS: [Duration; 2] = [Duration::from_micros(250), Duration::from_millis(4)];
/// A rank that makes no call for so long counts as away.
const ABSENCE: Duration = Duration::from_micros(20);
/// On a crowded host it may only be waiting for a processor, and gets this for each rank there.
const TURN: Duration = Duration::from_micros(500);
/// How long polls go on after the last event: for a peer's next request, and within a transfer.
const LINGER: [Duration; 2] = [Duration::from_micros(20), Duration::from_micros(150)];

/// The rank's own operations that need polls, and the windows whose peers may.
static OPERATIONS: Amount = Amount::new(0);
static WINDOWS: Amount = Amount::new(0);
/// One of those has begun since the helper last looked.
static HAS_NEWS: AtomicBool = AtomicBool::new(false);
/// The helper is yet to be started, or sleeps with no timer.
static NEEDS_WAKING: AtomicBool = AtomicBool::new(false);
static IS_ENABLED: AtomicBool = AtomicBool::new(false);
static STATE: Mutex<State> = Mutex::new(State::Off);

enum State {
    Off,
    Ready(Arc<Worker>),
    Running(Arc<Worker>, Bell, JoinHandle<()>),
}

/// Lets the thread start at first need.
pub fn enable(lease: &super::Lease) {
    *STATE.lock() = State::Ready(lease.0.clone());
    IS_ENABLED.store(true, Relaxed);
    NEEDS_WAKING.store(true, Relaxed);
}

#[inline(always)]
pub fn is_enabled() -> bool {
    IS_ENABLED.load(Relaxed)
}

/// Ends the thread. It is for a call of the rank's.
pub fn stop() {
    IS_ENABLED.store(false, SeqCst);
    let state = std::mem::replace(&mut *STATE.lock(), State::Off);
    if let State::Running(worker, bell, thread) = state {
        bell.wake();
        wait_until(|| {
            handover::catch_up();
            thread.is_finished()
        });
        thread.join().expect("its panic ends the process");
        handover::catch_up();
        worker.unhook();
    }
}

/// What the helper works for.
#[derive(Clone, Copy)]
pub enum Need {
    Operation,
    Window,
}

impl Need {
    #[inline(always)]
    fn count(self) -> &'static Amount {
        match self {
            Self::Operation => &OPERATIONS,
            Self::Window => &WINDOWS,
        }
    }

    /// It is for a call of the rank's.
    #[inline]
    pub fn begin(self) {
        self.count().add(1);
        HAS_NEWS.store(true, Relaxed);
        // Pairs with the fence in `sleep`.
        light_fence();
        if NEEDS_WAKING.load(Relaxed) {
            wake();
        }
    }

    #[inline]
    pub fn end(self) {
        self.count().update(|count| Some(count - 1));
    }
}

#[cold]
fn wake() {
    NEEDS_WAKING.store(false, Relaxed);
    let mut state = STATE.lock();
    match &*state {
        State::Off => {}
        State::Running(_, bell, _) => bell.wake(),
        State::Ready(worker) => {
            let (worker, bell) = (worker.clone(), worker.hook_bell());
            let helper = Helper::new(worker.clone(), bell.clone());
            *state = match ferrule_link::thread::spawn("ferrule-helper", || helper.run()) {
                Ok(thread) => State::Running(worker, bell, thread),
                Err(error) => {
                    RUNTIME
                        .trace(&format!("no progress outside MPI, for want of a thread: {error}"));
                    worker.unhook();
                    State::Off
                }
            };
        }
    }
}

struct Helper {
    worker: Arc<Worker>,
    bell: Bell,
    period: Duration,
    absence: Duration,
    /// The rank's calls when it was last found to be away.
    left_at: Option<Visits>,
    /// The last turn ended the rank's operations, but a link may have to send their frames again.
    owes_frames: bool,
}

impl Helper {
    fn new(worker: Arc<Worker>, bell: Bell) -> Self {
        let ranks = RUNTIME.local_size();
        let absence = if is_crowded(ranks) { TURN * ranks.min(200) as u32 } else { ABSENCE };
        Self { worker, bell, period: PERIODS[0], absence, left_at: None, owes_frames: false }
    }

    fn is_away(&mut self) -> bool {
        let visits = GATE.visits();
        if self.left_at != Some(visits) && (threaded() || visits.depth() == 0) {
            // The rank may need this thread's core to make a call.
            std::thread::sleep(self.absence);
            self.left_at = (GATE.visits() == visits).then_some(visits);
        }
        self.left_at == Some(visits)
    }

    fn run(mut self) {
        if !prepare_heavy_fence() {
            return RUNTIME.trace("no progress outside MPI, as the kernel refuses membarrier");
        }
        let mut may_listen = false;
        while is_enabled() {
            self.sleep(may_listen);
            let owes_frames = std::mem::take(&mut self.owes_frames);
            let is_needed = is_enabled() && (owes_frames || OPERATIONS.get() + WINDOWS.get() > 0);
            let events =
                if is_needed && self.is_away() { handover::turn(|| self.work()) } else { None };
            // A peer may take a rank that is busy in MPI for away, and would ring again and again.
            may_listen = is_needed && (events.is_some() || !may_listen);
            self.period = match events {
                Some(1..) => PERIODS[0],
                _ => PERIODS[1].min(2 * self.period),
            };
        }
    }

    fn sleep(&self, listens: bool) {
        let needs_timer = || {
            HAS_NEWS.load(Relaxed)
                || self.owes_frames
                || OPERATIONS.get() > 0
                || WINDOWS.get() > 0 && !(listens && self.worker.will_ring())
        };
        self.bell.sleep(listens, || {
            let has_timer = needs_timer() || {
                NEEDS_WAKING.store(true, Relaxed);
                heavy_fence();
                needs_timer()
            };
            match IS_ENABLED.load(SeqCst) {
                true => has_timer.then(|| self.until_next_look()),
                false => Some(Duration::ZERO),
            }
        });
        NEEDS_WAKING.store(false, Relaxed);
        HAS_NEWS.store(false, Relaxed);
    }

    /// All helpers look at the same moments, so that ranks which wait for each other lose that
    /// time only once.
    fn until_next_look(&self) -> Duration {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.period - Duration::from_nanos((now.as_nanos() % self.period.as_nanos()) as u64)
    }

    /// Polls until nothing moves or the rank is back, and returns the number of events.
    fn work(&mut self) -> usize {
        let (visits, mut events, mut idle_since) = (GATE.visits(), 0, Instant::now());
        while GATE.visits() == visits && (threaded() || visits.depth() == 0) {
            let more = self.worker.progress() + crate::coll::advance();
            if more > 0 {
                (events, idle_since) = (events + more, Instant::now());
            } else if idle_since.elapsed() > LINGER[usize::from(events > 0 && OPERATIONS.get() > 0)]
            {
                self.worker.doze();
                break;
            }
        }
        self.owes_frames = OPERATIONS.get() + WINDOWS.get() == 0 && !self.worker.is_drained();
        events
    }
}
