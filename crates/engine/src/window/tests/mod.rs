//! Windows among ranks of one process. Pairs of ranks count as a host, and share a segment.

mod model;
mod protocol;

use std::sync::{Arc, Barrier};

use ferrule_base::PeerId;
use ferrule_link::route::Route;
use ferrule_link::simulated::Simulated;
use parking_lot::Mutex;

use super::{Action, Flavour, Member, Memory, Operation, Plan, Shape, Window, Windows};
use crate::op::{Element, Op};
use crate::simulation::Job;

const SUM: Action = Action::Reduce(Op::Sum, Element::U32);

/// One window of 32-bit words.
struct Lab {
    windows: Vec<Window<Route<Simulated>>>,
    /// Each rank's words, and the displacement of the first.
    starts: Vec<(usize, isize)>,
    words: usize,
    _own: Vec<Vec<u32>>,
    job: Arc<Job>,
}

impl Lab {
    fn new(flavour: Flavour, ranks: usize, words: usize, seed: u64) -> Self {
        let (job, mut own) = (Arc::new(Job::new(ranks, seed)), vec![vec![0u32; words]; ranks]);
        let (board, barrier) = (Mutex::new(vec![Vec::new(); ranks]), Barrier::new(ranks));
        let make = |rank: usize, base: usize| {
            let weak = Arc::downgrade(&job);
            let idle = move || {
                let job = weak.upgrade().expect("the job outlives its calls");
                if !job.step() {
                    job.ranks.iter().for_each(|it| _ = it.worker.progress());
                    std::thread::yield_now();
                }
            };
            let all = Windows::new(&job.ranks[rank].worker, job.ranks[rank].route(), idle);
            let member = |it| Member { peer: PeerId(it as u32), near: it / 2 == rank / 2 };
            let members = &(0..ranks).map(member).collect::<Vec<_>>();
            let (base, size, unit) =
                if flavour == Flavour::Dynamic { (0, 0, 1) } else { (base, 4 * words, 1) };
            let plan = Plan { flavour, members, rank, base, size, unit, alignment: 0, gaps: false };
            let allgather = |own: &[u8], all: &mut [u8]| {
                board.lock()[rank] = own.to_vec();
                barrier.wait();
                all.copy_from_slice(&board.lock().concat());
                barrier.wait();
            };
            // SAFETY: the lab drops its windows before its memory.
            unsafe { all.create(&plan, allgather) }.unwrap()
        };
        let bases: Vec<usize> =
            own.iter_mut().map(|it| it.as_mut_ptr().expose_provenance()).collect();
        let windows: Vec<_> = std::thread::scope(|scope| {
            let threads =
                bases.iter().enumerate().map(|(rank, &base)| scope.spawn(move || make(rank, base)));
            threads.collect::<Vec<_>>().into_iter().map(|it| it.join().unwrap()).collect()
        });
        let start = |(window, &base): (&Window<_>, &usize)| {
            if flavour != Flavour::Dynamic {
                return (window.base(), 0);
            }
            // SAFETY: as above. Two regions that touch serve as one.
            unsafe { window.attach(base + 4, 4 * words - 4).and(window.attach(base, 4)) }.unwrap();
            (base, base as isize)
        };
        let starts = windows.iter().zip(&bases).map(start).collect();
        Self { windows, starts, words, _own: own, job }
    }

    fn memory(&self, rank: usize) -> Vec<u32> {
        let start = std::ptr::with_exposed_provenance(self.starts[rank].0);
        // SAFETY: these are the rank's words, and tests look while no operation is under way.
        unsafe { std::slice::from_raw_parts(start, self.words) }.to_vec()
    }

    /// An operation on the words of `rank` from `at` on.
    fn operation<'a>(
        &self,
        action: Action,
        rank: usize,
        at: usize,
        shape: Shape<'a>,
    ) -> Operation<'a> {
        let displacement = self.starts[rank].1 + 4 * at as isize;
        Operation { action, operand: Memory::EMPTY, result: None, rank, displacement, shape }
    }

    /// Starts an operation on a run of words, which are its operand or, for a get, its result.
    fn run(
        &self,
        origin: usize,
        action: Action,
        (rank, at): (usize, usize),
        words: &mut [u32],
    ) -> super::Result {
        let shape = Shape::bytes(4 * words.len());
        let (memory, operation) = (lend(words, shape), self.operation(action, rank, at, shape));
        self.windows[origin].start(match action {
            Action::Get | Action::Keep => Operation { result: Some(memory), ..operation },
            _ => Operation { operand: memory, ..operation },
        })
    }
}

/// Tests keep `words` until the operation is complete.
fn lend(words: &mut [u32], shape: Shape) -> Memory {
    assert!(shape.bounds(0).unwrap().end <= 4 * words.len());
    // SAFETY: see above.
    unsafe { Memory::new(words.as_mut_ptr().expose_provenance(), shape) }
}
