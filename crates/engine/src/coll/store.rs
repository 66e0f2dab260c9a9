//! The shared memory of a process's teams: one file for each team and host, within a budget.
//!
//! Each rank pays for its own section, and puts memory behind it itself, which places that on its
//! NUMA node. A team that is no longer needed is kept for the next communicator of the same ranks.

use std::fs::{File, OpenOptions};
use std::hash::BuildHasher;
use std::ops::{Deref, DerefMut, Range};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use ferrule_base::place;
use ferrule_link::shm::{self, Gauge, Stores, segment, watch};
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;
use rustix::fs::{FallocateFlags, FlockOperation};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, Resource};

use super::Team;
use super::board::Memory;
use super::cost::{LARGEST_FRAGMENT, SMALLEST_FRAGMENT, geometry};
use super::network::Network;
use super::setup::{Name, Offer, Offers, Store};
use super::tree::Place;

/// How many idle teams a process keeps.
const SPARES: usize = 4;

struct Mapping(*mut u8, usize);

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Mapping {}
// SAFETY: it is used only as `Memory`, by atomics and by the board's protocol.
unsafe impl Sync for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is what `mmap` returned, and its last user is gone.
        unsafe { libc::munmap(self.0.cast(), self.1) };
    }
}

/// A team's file on this host.
#[derive(Clone)]
pub struct Region {
    start: *mut u8,
    len: usize,
    gauge: Gauge,
    /// The word that was last sampled.
    sampled: u64,
    _mapping: Arc<Mapping>,
}

// SAFETY: the pointer is the mapping's.
unsafe impl Send for Region {}
// SAFETY: as for `Send`.
unsafe impl Sync for Region {}

impl Region {
    fn map(file: &File, len: usize, stores: Stores) -> Option<Self> {
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: this asks for a new mapping, which replaces nothing.
        let start = unsafe {
            libc::mmap(std::ptr::null_mut(), len, rights, libc::MAP_SHARED, file.as_raw_fd(), 0)
        };
        let mapping = (start != libc::MAP_FAILED).then(|| Mapping(start.cast(), len))?;
        Some(Self {
            start: mapping.0,
            len,
            gauge: Gauge::new(stores),
            sampled: 0,
            _mapping: Arc::new(mapping),
        })
    }

    #[inline(always)]
    fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: the word is aligned and within the mapping.
        unsafe { AtomicU64::from_ptr(self.writable(at & !7, 8).cast()) }
    }
}

// SAFETY: `writable` checks the bounds of a mapping that the region keeps, of a file that is new.
unsafe impl Memory for Region {
    #[inline(always)]
    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.word(at).load(order)
    }

    #[inline(always)]
    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.word(at).store(value, order);
    }

    #[inline(always)]
    fn readable(&self, at: usize, len: usize) -> *const u8 {
        self.writable(at, len)
    }

    #[inline(always)]
    fn writable(&self, at: usize, len: usize) -> *mut u8 {
        assert!(at.checked_add(len).is_some_and(|end| end <= self.len));
        self.start.wrapping_add(at)
    }

    fn sample(&mut self, at: usize) {
        if self.gauge.measures() {
            let mut word = 0;
            let time = Gauge::time(|| word = self.load(at, Ordering::Relaxed));
            // An old one comes from this core's own cache.
            if std::mem::replace(&mut self.sampled, word) != word {
                self.gauge.weigh(time);
            }
        }
    }

    #[inline(always)]
    fn write(&self, from: &[u8], to: &mut [u8]) {
        match self.gauge.is_non_temporal(from.len()) {
            true => shm::copy_non_temporal(from, to),
            false => super::data::copy(from, to),
        }
    }

    #[inline(always)]
    fn prefetch_write(&self, _at: usize, _len: usize) {
        if self.gauge.is_non_temporal(_len) {
            return;
        }
        #[cfg(target_arch = "x86_64")]
        for line in
            (_at.._at + _len).step_by(super::board::LINE).map(|at| self.start.wrapping_add(at))
        {
            // SAFETY: a prefetch never faults, and changes nothing that a program can see.
            unsafe {
                std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
            }
        }
    }
}

/// Holds the lock that keeps other jobs from sweeping a new file away, and then removes its name.
struct Files(Option<(Name, File)>, Stores);

impl Drop for Files {
    fn drop(&mut self) {
        self.0.iter().for_each(|(name, _)| segment::unlink(*name));
    }
}

fn stride(section: usize) -> usize {
    section.next_multiple_of(rustix::param::page_size())
}

impl Store for Files {
    type Memory = Region;

    fn stride(&self, section: usize) -> usize {
        stride(section)
    }

    fn create(&mut self, size: usize) -> Option<Name> {
        let (name, limit) = (ferrule_base::random(), rustix::process::getrlimit(Resource::Fsize));
        if limit.current.is_some_and(|limit| limit < size as u64) {
            return None;
        }
        let file =
            OpenOptions::new().write(true).create_new(true).mode(0o600).open(segment::path(name));
        let (_, file) = self.0.insert((name, file.ok()?));
        retry_on_intr(|| rustix::fs::flock(&*file, FlockOperation::LockShared)).ok()?;
        file.set_len(size as u64).ok().map(|()| name)
    }

    fn map(&mut self, name: Name, size: usize, own: Range<usize>) -> Option<Region> {
        let file = OpenOptions::new().read(true).write(true).open(segment::path(name)).ok()?;
        file.metadata().ok().filter(|about| about.len() == size as u64)?;
        let (start, len) = (own.start as u64, own.len() as u64);
        retry_on_intr(|| rustix::fs::fallocate(&file, FallocateFlags::KEEP_SIZE, start, len))
            .ok()?;
        Region::map(&file, size, self.1)
    }

    fn signature(&self) -> u64 {
        u64::from(watch::namespace()) << 32 | u64::from(std::process::id())
    }
}

/// Bytes of the budget, which go back with it.
struct Grant(Arc<AtomicUsize>, usize);

impl Drop for Grant {
    fn drop(&mut self) {
        self.0.fetch_add(self.1, Ordering::Relaxed);
    }
}

/// This rank's place in a team.
pub struct Seat {
    team: Team<Region>,
    name: u64,
    /// The longest fragment that was asked for.
    wanted: usize,
    /// It served an earlier communicator.
    pub is_reused: bool,
    _grant: Grant,
}

impl Deref for Seat {
    type Target = Team<Region>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.team
    }
}

impl DerefMut for Seat {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.team
    }
}

/// What the teams of one process share.
pub struct Pool {
    /// The bytes of the budget that no team holds.
    left: Arc<AtomicUsize>,
    spares: Mutex<Vec<Seat>>,
    host: u64,
    place: Place,
    local_size: usize,
    stores: Stores,
    /// There are more ranks than processors.
    pub is_crowded: bool,
    is_flat: bool,
}

impl Pool {
    /// For one of the job's `local_size` ranks on this host. Unless `is_flat` says otherwise, a
    /// crowded host does without a tree, each of whose steps would wait for the scheduler.
    pub fn new(budget: usize, local_size: usize, stores: Stores, is_flat: Option<bool>) -> Self {
        segment::sweep();
        let is_crowded = shm::is_crowded(2 * local_size);
        let domain = segment::domain().ok();
        Self {
            left: Arc::new(AtomicUsize::new(if domain.is_some() { budget } else { 0 })),
            spares: Mutex::default(),
            host: FxBuildHasher.hash_one(domain),
            place: place::mine(),
            local_size,
            stores,
            is_crowded,
            is_flat: is_flat.unwrap_or(is_crowded),
        }
    }

    /// Whether the process that signed a board with this word has ended. One in another PID
    /// namespace cannot be watched.
    pub fn has_vanished(signature: u64) -> bool {
        let namespace = (signature >> 32) as u32;
        let pid = Pid::from_raw(signature as i32 & i32::MAX);
        pid.filter(|_| namespace != 0 && namespace == watch::namespace())
            .is_some_and(|pid| rustix::process::test_kill_process(pid) == Err(Errno::SRCH))
    }

    /// The longest fragment that there is memory for. A team gets long ones only while plenty is
    /// left, and the ranks of a host together leave three quarters of what is free.
    fn grant(&self, wanted: usize) -> (usize, Grant) {
        let free = segment::free_space().unwrap_or(0) / 4 / self.local_size;
        let fragments = std::iter::successors(Some(wanted), |it| Some(it / 2));
        for fragment in fragments.take_while(|&it| it >= SMALLEST_FRAGMENT) {
            let bytes = stride(geometry(fragment).section());
            let needed = if fragment == SMALLEST_FRAGMENT { bytes } else { 8 * bytes };
            let take = |left: usize| (left >= needed && free >= bytes).then(|| left - bytes);
            if self.left.try_update(Ordering::Relaxed, Ordering::Relaxed, take).is_ok() {
                return (fragment, Grant(self.left.clone(), bytes));
            }
        }
        (0, Grant(self.left.clone(), 0))
    }

    /// Joins a new team as `me` of `ranks`, for collectives of up to `longest` bytes. Every rank
    /// waits for every other.
    pub async fn seat(
        &self,
        network: &impl Network,
        ranks: usize,
        me: usize,
        longest: usize,
    ) -> Seat {
        let wanted = longest.clamp(SMALLEST_FRAGMENT, LARGEST_FRAGMENT).next_power_of_two();
        let spare = {
            let mut spares = self.spares.lock();
            let fits =
                |it: &Seat| (it.layout.ranks(), it.layout.me, it.wanted) == (ranks, me, wanted);
            spares.iter().rposition(fits).map(|index| spares.remove(index))
        };
        let (mut fragment, mut grant) = self.grant(wanted);
        if fragment == 0 {
            self.spares.lock().clear();
            (fragment, grant) = self.grant(wanted);
        }
        let offer = Offer {
            host: self.host,
            nonce: u64::from_ne_bytes(ferrule_base::random()) | 1,
            spare: spare.as_ref().map_or(0, |spare| spare.name),
            fragment: fragment as u32,
            place: self.place,
            is_crowded: self.is_crowded.into(),
            is_flat: self.is_flat.into(),
            unused: [0; 4],
        };
        let offers = Offers::trade(network, ranks, me, offer).await;
        if let Some(spare) = spare.filter(|_| offers.agree_on_spare()) {
            return Seat { is_reused: true, ..spare };
        }
        let team = offers.form(network, &mut Files(None, self.stores)).await;
        let used = if team.host.is_some() { stride(geometry(team.fragment).section()) } else { 0 };
        drop(Grant(self.left.clone(), std::mem::replace(&mut grant.1, used) - used));
        Seat { team, name: offers.name(), wanted, is_reused: false, _grant: grant }
    }

    /// Takes back a seat whose last collective has ended.
    pub fn release(&self, seat: Seat) {
        let mut spares = self.spares.lock();
        if seat.shares_memory() {
            spares.push(seat);
        }
        if spares.len() > SPARES {
            spares.remove(0);
        }
    }
}
