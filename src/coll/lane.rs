//! Runs non-blocking collectives of one team in turn, from the calls that start them and from a
//! progress hook.
//!
//! A lane's runner is parked in it, or in the list of those under way, or with the one thread that
//! polls it. So no lock is held while it calls Open MPI, which may come back here.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use ferrule_base::sync::Lock;

use super::buffer::Buffer;
use super::member::{self, Member};
use super::network::Pml;
use super::reduction::Reduction;
use super::request::Handle;
use super::vigil::{Lookout, Vigil};
use super::{Comm, calls};
use crate::ompi::shim::shim;
use crate::ompi::{device, entry, handover};
use crate::worker::helper::Need;

#[derive(Clone, Copy)]
pub enum Call {
    Barrier,
    Bcast { buffer: Buffer, root: usize },
    Allreduce { from: Option<Buffer>, to: Buffer, reduction: Reduction },
}

impl Call {
    fn name(&self) -> &'static str {
        match self {
            Self::Barrier => "a non-blocking barrier",
            Self::Bcast { .. } => "a non-blocking broadcast",
            Self::Allreduce { .. } => "a non-blocking allreduce",
        }
    }

    /// Whether it runs without Open MPI, once its team is set up.
    fn is_own(&self) -> bool {
        let is_plain = |it: &Buffer| it.datatype.dense().is_some() && !device::present();
        match self {
            Self::Barrier => true,
            Self::Bcast { buffer, .. } => is_plain(buffer),
            Self::Allreduce { to, reduction, .. } => is_plain(to) && reduction.is_own(),
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Barrier => 0,
            Self::Bcast { buffer, .. } | Self::Allreduce { to: buffer, .. } => buffer.len(),
        }
    }
}

async fn perform(mut member: Box<Member>, request: Handle, longest: usize) -> (Box<Member>, c_int) {
    let Member { seat, lookout, pool } = &mut *member;
    // SAFETY: the request holds the communicator, and its runner polls this to the end.
    let pml = unsafe { Pml::new(lookout, request.tag()) };
    let seat = match seat {
        Some(seat) => seat,
        None => seat.insert(Box::pin(member::join(pool, lookout, &pml, longest)).await),
    };
    seat.enter();
    match request.call() {
        Call::Barrier => seat.barrier(&pml).await,
        Call::Bcast { buffer, root } => calls::bcast(seat, &pml, *buffer, *root).await,
        Call::Allreduce { from, to, reduction } => {
            calls::allreduce(seat, &pml, *from, *to, reduction).await
        }
    }
    let error = member::leave(seat, &pml);
    (member, error)
}

/// Room for the future of one collective after another.
trait Task {
    fn begin(&mut self, member: Box<Member>, request: Handle, longest: usize);
    fn poll(&mut self) -> Poll<(Box<Member>, c_int)>;
}

impl<F, M> Task for (Pin<Box<Option<F>>>, M)
where
    F: Future<Output = (Box<Member>, c_int)>,
    M: Fn(Box<Member>, Handle, usize) -> F,
{
    fn begin(&mut self, member: Box<Member>, request: Handle, longest: usize) {
        self.0.set(Some(self.1(member, request, longest)));
    }

    fn poll(&mut self) -> Poll<(Box<Member>, c_int)> {
        let future = self.0.as_mut().as_pin_mut().expect("a collective has begun");
        future.poll(&mut Context::from_waker(Waker::noop()))
    }
}

struct Runner {
    task: Box<dyn Task>,
    /// The task has it while it runs.
    member: Option<Box<Member>>,
    lookout: Arc<Lookout>,
    longest: usize,
    vigil: Vigil,
    has_seat: bool,
    /// The helper thread may run the present collective, and knows of it.
    is_watched: bool,
}

// SAFETY: what it points at belongs to MPI's objects and buffers, and to no thread.
unsafe impl Send for Runner {}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Handle>,
    parked: Option<Box<Runner>>,
}

pub struct Lane(Lock<Queue>);

#[derive(Default)]
struct UnderWay {
    runs: VecDeque<(Box<Runner>, Handle)>,
    /// How many more idle polls the hook stays for. At 0 it is not registered.
    lingering: u32,
}

static UNDER_WAY: Lock<UnderWay> = Lock::new(UnderWay { runs: VecDeque::new(), lingering: 0 });
const LINGER: u32 = 10_000;

impl Lane {
    /// For collectives that are mostly no longer than `longest` bytes.
    pub fn new(comm: Comm, longest: usize) -> Self {
        let member = Box::new(Member::new(comm));
        let (task, lookout) = (Box::new((Box::pin(None), perform)), member.lookout.clone());
        let runner = Runner {
            task,
            member: Some(member),
            lookout,
            longest,
            vigil: Vigil::default(),
            has_seat: false,
            is_watched: false,
        };
        Self(Lock::new(Queue { parked: Some(Box::new(runner)), ..Queue::default() }))
    }

    pub fn start(&self, request: Handle) {
        let mut queue = self.0.lock();
        let Some(mut runner) = queue.parked.take() else { return queue.waiting.push_back(request) };
        drop(queue);
        runner.begin(request);
        runner.drive(request);
    }
}

impl Runner {
    fn begin(&mut self, request: Handle) {
        self.task.begin(self.member.take().expect("the last one has ended"), request, self.longest);
    }

    /// Goes as far as it can, and returns how many requests that completed.
    fn drive(mut self: Box<Self>, mut request: Handle) -> c_int {
        let mut completed = 0;
        while (!handover::is_helper() || request.call().is_own())
            && let Poll::Ready((member, error)) = self.task.poll()
        {
            (self.member, self.vigil, self.has_seat) = (Some(member), Vigil::default(), true);
            if std::mem::take(&mut self.is_watched) {
                Need::Operation.end();
            }
            completed += 1;
            // Once its last request is complete, the lane may be gone.
            let mut queue = request.lane().0.lock();
            let Some(next) = queue.waiting.pop_front() else {
                queue.parked = Some(self);
                drop(queue);
                request.complete(error);
                return completed;
            };
            drop(queue);
            std::mem::replace(&mut request, next).complete(error);
            self.begin(request);
        }
        self.vigil.round(request.call().name(), &self.lookout);
        if !self.is_watched && self.has_seat && request.call().is_own() {
            self.is_watched = true;
            Need::Operation.begin();
        }
        let mut under_way = UNDER_WAY.lock();
        under_way.runs.push_back((self, request));
        if std::mem::replace(&mut under_way.lingering, LINGER) == 0 {
            handover::now_or_later(|| (shim().set_progress)(progress, true));
        }
        completed
    }
}

extern "C" fn progress() -> c_int {
    entry(|| {
        let Some(mut under_way) = UNDER_WAY.try_lock() else { return 0 };
        let count = under_way.runs.len();
        if count == 0 && under_way.lingering > 0 {
            under_way.lingering -= 1;
            if under_way.lingering == 0 {
                (shim().set_progress)(progress, false);
            }
        }
        drop(under_way);
        let runs = (0..count).map_while(|_| UNDER_WAY.lock().runs.pop_front());
        runs.map(|(runner, request)| runner.drive(request)).sum()
    })
}

/// The helper thread's poll. Returns the number of events.
pub fn advance() -> usize {
    let count = UNDER_WAY.lock().runs.len();
    let take = || {
        let runs = &mut UNDER_WAY.lock().runs;
        runs.remove(runs.iter().position(|(runner, _)| runner.is_watched)?)
    };
    let step = |(runner, request): (Box<Runner>, Handle)| {
        let lookout = runner.lookout.clone();
        let before = lookout.steps();
        runner.drive(request) as usize + usize::from(lookout.steps() != before)
    };
    (0..count).map_while(|_| take()).map(step).sum()
}

/// MPI is ending.
pub fn stop() {
    if std::mem::take(&mut UNDER_WAY.lock().lingering) > 0 {
        (shim().set_progress)(progress, false);
    }
}
