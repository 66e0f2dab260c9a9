//! Ranks in one thread: a network with a clock for each rank, and hosts whose memory counts its use.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::collections::VecDeque;
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Waker};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::coll::board::{LINE, Memory};
use crate::coll::cost::{LATENCY, SMALLEST_FRAGMENT};
use crate::coll::setup::{Name, Offer, Offers, Store};
use crate::coll::tree::Place;
use crate::coll::{Network, Team};

struct Message {
    bytes: Vec<u8>,
    arrives: usize,
    taken: Rc<Cell<bool>>,
}

/// The messages from one rank to another, by their numbers.
#[derive(Default)]
struct Cable {
    messages: VecDeque<Option<Message>>,
    asked: usize,
}

/// Who has used a cache line since it was last written.
#[derive(Default)]
pub struct Line {
    holders: FxHashSet<usize>,
    /// The transfers, one after the other, that led to its contents.
    depth: usize,
}

/// What moved between the caches of a host.
#[derive(Default)]
pub struct Traffic {
    lines: FxHashMap<usize, Line>,
    pub transfers: usize,
    pub most_readers: usize,
    /// For each rank, the longest chain of transfers that it has waited for.
    pub depths: FxHashMap<usize, usize>,
}

pub struct File {
    words: Box<[UnsafeCell<u64>]>,
    pub traffic: RefCell<Option<Traffic>>,
}

#[derive(Default)]
pub struct World {
    pub homes: Vec<(u64, Place)>,
    pub is_crowded: bool,
    /// Ranks that cannot map their host's memory.
    pub without_memory: Vec<usize>,
    pub files: RefCell<Vec<Rc<File>>>,
    cables: RefCell<FxHashMap<(usize, usize), Cable>>,
    /// For each rank: the time, and when its adapter is free to send.
    pub clocks: RefCell<Vec<(usize, usize)>>,
    /// The sender, the receiver and the length of each message.
    pub log: RefCell<Vec<(usize, usize, usize)>>,
    /// Whether a send ends before its message is received.
    pub is_eager: bool,
    /// Grows whenever something happens.
    events: Cell<usize>,
}

#[derive(Clone, Copy)]
pub struct Rank<'a> {
    pub world: &'a World,
    pub me: usize,
}

pub enum Transfer<'a> {
    Send(Rc<Cell<bool>>),
    Receive { at: Rank<'a>, from: usize, number: usize, room: &'a mut [u8] },
}

impl Future for Transfer<'_> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, _: &mut Context) -> Poll<()> {
        let (Rank { world, me }, from, number, room) = match self.get_mut() {
            Self::Send(taken) => return if taken.get() { Poll::Ready(()) } else { Poll::Pending },
            Self::Receive { at, from, number, room } => (*at, *from, *number, room),
        };
        let mut cables = world.cables.borrow_mut();
        let waiting = cables.entry((from, me)).or_default().messages.get_mut(number);
        let Some(message) = waiting.and_then(Option::take) else { return Poll::Pending };
        room[..message.bytes.len()].copy_from_slice(&message.bytes);
        let clock = &mut world.clocks.borrow_mut()[me].0;
        *clock = message.arrives.max(*clock);
        message.taken.set(true);
        world.events.update(|it| it + 1);
        Poll::Ready(())
    }
}

impl Network for Rank<'_> {
    type Transfer<'a>
        = Transfer<'a>
    where
        Self: 'a;

    fn send<'a>(&'a self, to: usize, bytes: &'a [u8]) -> Transfer<'a> {
        let (now, free) = &mut self.world.clocks.borrow_mut()[self.me];
        *free = *now.max(free) + bytes.len();
        // Unless sends are eager, one ends once its receive is posted.
        let mut cables = self.world.cables.borrow_mut();
        let cable = cables.entry((self.me, to)).or_default();
        let taken = Rc::new(Cell::new(self.world.is_eager || cable.asked > cable.messages.len()));
        let message =
            Message { bytes: bytes.into(), arrives: *free + LATENCY, taken: taken.clone() };
        cable.messages.push_back(Some(message));
        self.world.log.borrow_mut().push((self.me, to, bytes.len()));
        self.world.events.update(|it| it + 1);
        Transfer::Send(taken)
    }

    fn receive<'a>(&'a self, from: usize, room: &'a mut [u8]) -> Transfer<'a> {
        let mut cables = self.world.cables.borrow_mut();
        let cable = cables.entry((from, self.me)).or_default();
        cable.messages.get(cable.asked).into_iter().flatten().for_each(|it| it.taken.set(true));
        cable.asked += 1;
        self.world.events.update(|it| it + 1);
        Transfer::Receive { at: *self, from, number: cable.asked - 1, room }
    }
}

pub struct Mapped<'a>(Rank<'a>, Rc<File>);

impl Mapped<'_> {
    fn touch(&self, at: usize, len: usize, writes: bool) -> *mut u8 {
        assert!(at + len <= 8 * self.1.words.len());
        let (Rank { world, me }, lines) = (self.0, at / LINE..(at + len).div_ceil(LINE));
        world.events.update(|it| it + usize::from(writes));
        if let Some(traffic) = self.1.traffic.borrow_mut().as_mut().filter(|_| len > 0) {
            let depth = traffic.depths.entry(me).or_default();
            for line in lines {
                let line = traffic.lines.entry(line).or_default();
                if writes {
                    *line = Line { holders: FxHashSet::from_iter([me]), depth: *depth + 1 };
                } else if line.depth > 0 && line.holders.insert(me) {
                    traffic.transfers += 1;
                    traffic.most_readers = traffic.most_readers.max(line.holders.len() - 1);
                    *depth = line.depth.max(*depth);
                }
            }
        }
        UnsafeCell::raw_get(self.1.words.as_ptr()).cast::<u8>().wrapping_add(at)
    }
}

// SAFETY: `touch` checks the bounds of memory that `self` keeps, and there is one thread.
unsafe impl Memory for Mapped<'_> {
    fn load(&self, at: usize, _: Ordering) -> u64 {
        // SAFETY: as above.
        unsafe { self.touch(at, 8, false).cast::<u64>().read() }
    }

    fn store(&self, at: usize, value: u64, _: Ordering) {
        // SAFETY: as above. A wait that gives way stores the same again, which is no event.
        unsafe {
            if *self.1.words[at / 8].get() != value {
                self.touch(at, 8, true).cast::<u64>().write(value);
            }
        }
    }

    fn readable(&self, at: usize, len: usize) -> *const u8 {
        self.touch(at, len, false)
    }

    fn writable(&self, at: usize, len: usize) -> *mut u8 {
        self.touch(at, len, true)
    }
}

impl<'a> Store for Rank<'a> {
    type Memory = Mapped<'a>;

    fn stride(&self, section: usize) -> usize {
        section
    }

    fn create(&mut self, size: usize) -> Option<Name> {
        let words = Box::into_raw(vec![0u64; size / 8].into_boxed_slice());
        // SAFETY: a cell has the layout of its contents.
        let words = unsafe { Box::from_raw(words as *mut [UnsafeCell<u64>]) };
        let mut files = self.world.files.borrow_mut();
        files.push(Rc::new(File { words, traffic: RefCell::default() }));
        Some((files.len() as u128).to_ne_bytes())
    }

    fn map(&mut self, name: Name, _: usize, _: Range<usize>) -> Option<Mapped<'a>> {
        let file = self.world.files.borrow()[u128::from_ne_bytes(name) as usize - 1].clone();
        (!self.world.without_memory.contains(&self.me)).then_some(Mapped(*self, file))
    }

    fn signature(&self) -> u64 {
        0
    }
}

pub type Teams<'a> = Vec<Team<Mapped<'a>>>;

impl World {
    pub fn new(homes: impl IntoIterator<Item = (u64, Place)>) -> Self {
        let homes = Vec::from_iter(homes);
        Self { clocks: vec![(0, 0); homes.len()].into(), homes, ..Self::default() }
    }

    /// Polls the ranks' tasks until all have ended. With a `seed` other than 0, some ranks get far
    /// fewer turns than the others.
    pub fn run<T>(
        &self,
        seed: u64,
        tasks: impl Iterator<Item = impl Future<Output = T>>,
    ) -> Vec<T> {
        self.clocks.borrow_mut().fill((0, 0));
        self.log.borrow_mut().clear();
        let mut tasks: Vec<_> = tasks.map(|task| (Box::pin(task), None)).collect();
        let mut is_stuck = false;
        for round in 0u64.. {
            let (events, mut ended) = (self.events.get(), true);
            for (rank, (task, result)) in (1u64..).zip(&mut tasks).filter(|it| it.1.1.is_none()) {
                let period =
                    1 + (seed.wrapping_mul(rank).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 61);
                if (is_stuck || round % period == 0)
                    && let Poll::Ready(value) =
                        task.as_mut().poll(&mut Context::from_waker(Waker::noop()))
                {
                    *result = Some(value);
                    self.events.update(|it| it + 1);
                }
                ended &= result.is_some();
            }
            if ended {
                break;
            }
            let was_stuck = std::mem::replace(&mut is_stuck, events == self.events.get());
            assert!(!(was_stuck && is_stuck), "deadlock");
        }
        tasks.into_iter().flat_map(|(_, result)| result).collect()
    }

    pub fn rank(&self, me: usize) -> Rank<'_> {
        Rank { world: self, me }
    }

    pub fn teams(&self) -> Teams<'_> {
        let join = async |me: usize| {
            let ((host, place), fragment) = (self.homes[me], SMALLEST_FRAGMENT as u32);
            let (is_flat, is_crowded) = (self.is_crowded.into(), self.is_crowded.into());
            let zeros = zerocopy::FromZeros::new_zeroed();
            let offer = Offer { host, place, fragment, is_flat, is_crowded, ..zeros };
            let offers = Offers::trade(&self.rank(me), self.homes.len(), me, offer).await;
            offers.form(&self.rank(me), &mut self.rank(me)).await
        };
        self.run(0, (0..self.homes.len()).map(join))
    }

    /// Runs `script` on every rank.
    pub fn each<'a>(
        &'a self,
        seed: u64,
        teams: &mut Teams<'a>,
        script: impl AsyncFn(&mut Team<Mapped<'a>>, Rank<'a>),
    ) {
        self.run(seed, teams.iter_mut().enumerate().map(|(me, team)| script(team, self.rank(me))));
    }
}
