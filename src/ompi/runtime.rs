//! Open MPI as the [`Runtime`] of the links: peers, the modex and memory hooks.

use std::ffi::{CStr, CString, c_void};
use std::slice;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use ferrule_base::params::{Owner, Param, Source};
use ferrule_base::{Alarm, PeerId, ProcName, Runtime, WIRE_VERSION};
use once_cell::sync::{Lazy, OnceCell};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::handover::{by_rank, is_helper};
use super::settings::{self, c_string};
use super::shim::shim;
use super::{contain, fatal, print, warn};

pub static RUNTIME: OmpiRuntime = OmpiRuntime {
    peers: Lazy::new(Mutex::default),
    verbose: AtomicBool::new(false),
    ranks_may_leave: AtomicBool::new(false),
    restarts: AtomicU32::new(0),
};

pub struct OmpiRuntime {
    peers: Lazy<Mutex<Peers>>,
    verbose: AtomicBool,
    ranks_may_leave: AtomicBool,
    restarts: AtomicU32,
}

#[derive(Default)]
struct Peers {
    ids: FxHashMap<ProcName, PeerId>,
    names: Vec<ProcName>,
}

impl OmpiRuntime {
    pub fn set_verbose(&self) {
        self.verbose.store(true, Ordering::Relaxed);
    }

    pub fn let_ranks_leave(&self) {
        self.ranks_may_leave.store(true, Ordering::Relaxed);
    }

    /// The links have closed. If a new session starts MPI again, it does so on every rank of the job.
    pub fn outdate_records(&self) {
        self.restarts.fetch_add(1, Ordering::Relaxed);
    }

    /// PMIx goes on giving the first value of a remote rank's key, so each start of MPI has keys
    /// of its own. Other jobs cannot know the count, and ask for the plain key.
    fn modex_key(&self, key: &str, own_job: bool) -> CString {
        c_string(&match self.restarts.load(Ordering::Relaxed) {
            restarts @ 1.. if own_job => format!("ferrule.{key}.{restarts}"),
            _ => format!("ferrule.{key}"),
        })
    }

    /// # Safety
    /// `proc` is a live `opal_proc_t`.
    pub unsafe fn peer_of(&self, proc: *const c_void) -> PeerId {
        // SAFETY: the caller's promise.
        self.peer(unsafe { (shim().name_of)(proc) })
    }

    /// The peer's `opal_proc_t`.
    pub fn proc_of(&self, peer: PeerId) -> *mut c_void {
        by_rank(|| (shim().proc_of)(self.name(peer)))
    }

    /// The ranks of this job on this host, this one included, in order of rank.
    pub fn local_peers(&self) -> Vec<PeerId> {
        let mut count = 0;
        // SAFETY: the shim returns `count` live procs in an array that is ours to free.
        let mut names: Vec<ProcName> = unsafe {
            let procs = (shim().known_procs)(&mut count);
            assert!(!procs.is_null(), "out of memory");
            let all = slice::from_raw_parts(procs, count).iter();
            let local = all.filter(|&&proc| (shim().is_local)(proc));
            let names = local.map(|&proc| (shim().name_of)(proc)).collect();
            libc::free(procs.cast());
            names
        };
        names.sort_unstable();
        names.into_iter().map(|name| self.peer(name)).collect()
    }
}

/// Every record starts with the wire version and the architecture, in every version.
fn record_prefix() -> ([u8; 2], [u8; 4]) {
    (WIRE_VERSION.to_le_bytes(), (shim().process)().architecture.to_le_bytes())
}

impl Source for OmpiRuntime {
    fn text(&self, owner: Owner, param: &Param) -> String {
        settings::setting(owner, param).text
    }

    fn name_in_force(&self, owner: Owner, param: &Param) -> String {
        settings::setting(owner, param).name
    }

    fn warn(&self, message: &str) {
        warn(message);
    }
}

impl Runtime for OmpiRuntime {
    fn me(&self) -> ProcName {
        (shim().process)().name
    }

    fn is_standing_in(&self) -> bool {
        is_helper()
    }

    fn peer(&self, name: ProcName) -> PeerId {
        let Peers { ids, names } = &mut *self.peers.lock();
        *ids.entry(name).or_insert_with(|| {
            names.push(name);
            PeerId(names.len() as u32 - 1)
        })
    }

    fn name(&self, peer: PeerId) -> ProcName {
        self.peers.lock().names[peer.0 as usize]
    }

    fn describe(&self, peer: PeerId) -> String {
        let name = self.name(peer);
        let mut words = format!("rank {}", name.rank);
        if name.job != self.me().job {
            words += &format!(" of job {}", name.job);
        }
        let proc = self.proc_of(peer);
        // SAFETY: Open MPI keeps its procs until the end, and the string is ours to free.
        unsafe {
            let host =
                if proc.is_null() { proc.cast() } else { by_rank(|| (shim().host_of)(proc)) };
            if !host.is_null() {
                words += &format!(" on {}", CStr::from_ptr(host).to_string_lossy());
                libc::free(host.cast());
            }
        }
        words
    }

    fn describe_envelope(&self, context: u32, tag: Option<i32>) -> String {
        super::messages::describe_envelope(context, tag)
    }

    fn is_local(&self, peer: PeerId) -> bool {
        let proc = self.proc_of(peer);
        // SAFETY: Open MPI keeps its procs until the end.
        !proc.is_null() && unsafe { (shim().is_local)(proc) }
    }

    fn local_size(&self) -> usize {
        (shim().process)().local_size as usize
    }

    fn local_rank(&self) -> usize {
        (shim().process)().local_rank as usize
    }

    fn job_size(&self) -> usize {
        (shim().process)().job_size as usize
    }

    fn holds_back_job(&self) -> bool {
        (shim().holds_back_job)()
    }

    fn all_are_finalizing(&self) -> bool {
        let job = self.me().job;
        (shim().is_past_last_fence)() && self.peers.lock().names.iter().all(|name| name.job == job)
    }

    fn may_leave(&self, peer: PeerId) -> bool {
        let name = self.name(peer);
        self.ranks_may_leave.load(Ordering::Relaxed)
            || by_rank(|| (shim().launcher_lets_ranks_go)())
            || name.job != self.me().job && !by_rank(|| (shim().is_connected)(name))
    }

    fn btl_tcp_setting(&self, name: &str, is_number: bool) -> Option<String> {
        // SAFETY: the name outlives the call, which returns NULL or a string that is ours to free.
        unsafe {
            let value = (shim().btl_tcp_setting)(c_string(name).as_ptr(), is_number);
            let text = (!value.is_null()).then(|| CStr::from_ptr(value).to_string_lossy().into());
            libc::free(value.cast());
            text
        }
    }

    fn publish(&self, key: &str, record: &[u8]) {
        let (version, architecture) = record_prefix();
        let record = [&version[..], &architecture, record].concat();
        let mut keys = vec![self.modex_key(key, true), self.modex_key(key, false)];
        keys.dedup();
        for key in keys {
            // SAFETY: the key and the record outlive the call, which copies them.
            if !unsafe { (shim().publish)(key.as_ptr(), record.as_ptr(), record.len()) } {
                fatal("ferrule: the launcher refused this rank's address; check its PMIx server");
            }
        }
    }

    fn lookup(&self, peer: PeerId, key: &str) -> Option<Vec<u8>> {
        // With PMIx 5, two threads that ask for one remote process at once can wait for ever.
        static ASKING: Mutex<()> = Mutex::new(());
        let name = self.name(peer);
        let (key, mut size) = (self.modex_key(key, name.job == self.me().job), 0);
        // SAFETY: the shim returns NULL, or `size` bytes that are ours to free.
        let record = unsafe {
            let bytes = by_rank(|| {
                let _turn = ASKING.lock();
                (shim().lookup)(name, key.as_ptr(), &mut size)
            });
            if bytes.is_null() {
                return None;
            }
            let record = slice::from_raw_parts(bytes, size).to_vec();
            libc::free(bytes.cast());
            record
        };
        let (version, architecture) = record_prefix();
        let (theirs, rest) = record.split_first_chunk()?;
        if *theirs != version {
            fatal(&format!(
                "ferrule: {} has wire version {} and this rank has {WIRE_VERSION}; install the \
                 same release of Ferrule on every host",
                self.describe(peer),
                u16::from_le_bytes(*theirs),
            ));
        }
        // A peer of another architecture has, in effect, published nothing.
        rest.strip_prefix(&architecture).map(Vec::from)
    }

    fn fatal(&self, message: &str) -> ! {
        fatal(message)
    }

    fn warn_after(&self, delay: Duration, message: &'static str) -> Alarm {
        super::alarms::set(delay, message)
    }

    fn is_verbose(&self) -> bool {
        self.verbose.load(Ordering::Relaxed)
    }

    fn trace(&self, message: &str) {
        if self.is_verbose() {
            print(&format!("ferrule: rank {}: {message}", self.me().rank));
        }
    }

    fn watch_memory(&self, released: fn(usize, usize)) -> bool {
        type Watcher = fn(usize, usize);
        static WATCHERS: [OnceCell<Watcher>; 4] = [const { OnceCell::new() }; 4];

        extern "C" fn tell_watchers(start: usize, size: usize) {
            contain(|| WATCHERS.iter().map_while(OnceCell::get).for_each(|each| each(start, size)));
        }

        let holds =
            |slot: &OnceCell<_>| std::ptr::fn_addr_eq(*slot.get_or_init(|| released), released);
        WATCHERS.iter().any(holds) && (shim().watch_memory)(tell_watchers)
    }
}
