//! One BTL module: its table, its peers and its end.
//!
//! Every `extern "C"` function of the front end is called by Open MPI alone, with a table that
//! [`Module::new`] made for the same link type, and with the arguments that `btl.h` describes.

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::ffi::{CString, c_int, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use ferrule_base::sync::Amount;
use ferrule_base::{Channel, Fault, PeerId, Runtime, Token};
use ferrule_engine::rma::Rma;
use ferrule_engine::worker::{Departures, Receiver};
use ferrule_link::Link;
use parking_lot::Mutex;

use super::frag::{Frag, Pool};
use super::key::RemoteKey;
use super::{Setup, Tuning, cancel, device, send, transfer};
use crate::ompi::btl::{Endpoint, ModuleTable, OnError, OnReceive, Trigger};
use crate::ompi::handover::call_back;
use crate::ompi::shim::shim;
use crate::ompi::{self, RUNTIME, SUCCESS, entry, layout};
use crate::worker::{self, Lease};

/// The part of a module that is the same for every link.
#[repr(C)]
pub struct Front {
    /// First, so that Open MPI's pointer to it is a pointer to the module. Open MPI writes to it.
    table: UnsafeCell<ModuleTable>,
    pub(super) triggers: *const Trigger,
    /// Cleared by `finalize`, after which the layers above are gone and must not be called.
    open: AtomicBool,
    /// The high half of this module's endpoints.
    serial: usize,
    pub(super) pool: Arc<Pool>,
    /// The puts, gets and atomics that have not been called back.
    pub(super) transfers: Amount,
    pub(super) departures: Arc<Departures>,
    /// Such as "mx over shm".
    title: String,
    on_error: Mutex<Option<OnError>>,
    lease: Mutex<Option<Lease>>,
}

// SAFETY: the pointers lead to Open MPI's statics, and Rust does not touch the table once made.
unsafe impl Send for Front {}
// SAFETY: as for `Send`.
unsafe impl Sync for Front {}

impl Front {
    #[inline(always)]
    pub(super) fn table(&self) -> *mut ModuleTable {
        self.table.get()
    }

    #[inline(always)]
    pub(super) fn is_open(&self) -> bool {
        self.open.load(Ordering::Relaxed)
    }

    /// Says why this module reaches `peer` or not, unless a more exclusive one has taken that peer.
    /// Open MPI asks those first.
    fn explain(&self, peer: PeerId, exclusivity: u32, reach: &Result<String, String>) {
        static TAKEN: Mutex<BTreeMap<PeerId, u32>> = Mutex::new(BTreeMap::new());
        let mut taken = TAKEN.lock();
        if taken.get(&peer).is_some_and(|&by| by > exclusivity) {
            return;
        }
        let (verb, reason) = match reach {
            Ok(reason) => {
                taken.insert(peer, exclusivity);
                ("reaches", reason)
            }
            Err(reason) => ("does not reach", reason),
        };
        RUNTIME.trace(&format!("{} {verb} {}: {reason}", self.title, RUNTIME.describe(peer)));
    }

    /// An endpoint is a number, not an address: it is never NULL, differs for each module and
    /// peer, and costs no memory. The links hold what there is to know about a peer.
    #[inline(always)]
    pub(super) fn endpoint(&self, peer: PeerId) -> Endpoint {
        ptr::without_provenance_mut(self.serial << 32 | peer.0 as usize)
    }

    /// Tells the PML that a peer is gone, if the job can go on without it. Otherwise it returns
    /// false and the caller ends the job: 5.0 would show the cause only through a help file, which
    /// a rank that has run out of descriptors cannot open.
    pub fn report_lost(&self, peer: PeerId, message: &str) -> bool {
        let goes_on = self.is_open() && (shim().outlives_peers)();
        let Some(on_error) = self.on_error.lock().filter(|_| goes_on) else { return false };
        // Open MPI uses the text as a format.
        let text = CString::new(message.replace('%', "%%").replace('\0', "")).expect("no NUL");
        let fatal = layout::BTL_ERROR_FATAL as i32;
        // SAFETY: Open MPI registered the callback for this module, which is still open.
        unsafe { on_error(self.table(), fatal, RUNTIME.proc_of(peer), text.as_ptr()) };
        true
    }
}

#[inline(always)]
pub(super) fn peer_of(endpoint: Endpoint) -> PeerId {
    PeerId(endpoint.addr() as u32)
}

#[repr(C)]
pub(super) struct Module<L> {
    pub front: Front,
    pub link: Arc<L>,
    pub rma: Arc<Rma>,
}

impl<L: Link> Module<L> {
    pub fn new(
        setup: &Setup,
        link: Arc<L>,
        link_name: &str,
        tuning: Tuning,
    ) -> Result<Self, String> {
        static SERIAL: AtomicUsize = AtomicUsize::new(1);
        let table = table(setup, &*link, tuning)?;
        let front = Front {
            pool: Pool::new(&setup.standard, table.eager_limit, table.max_send_size).into(),
            transfers: Amount::default(),
            departures: setup.lease.departures().clone(),
            table: UnsafeCell::new(table),
            triggers: shim().triggers.cast(),
            open: AtomicBool::new(true),
            serial: SERIAL.fetch_add(1, Ordering::Relaxed),
            title: format!("{} over {link_name}", setup.owner.component),
            on_error: Mutex::new(None),
            lease: Mutex::new(Some(setup.lease.clone())),
        };
        Ok(Self { front, link, rma: setup.lease.rma().clone() })
    }

    /// # Safety
    /// `table` belongs to a `Module<L>` that has not been finalized.
    #[inline(always)]
    pub unsafe fn of<'a>(table: *mut ModuleTable) -> &'a Self {
        // SAFETY: the table is the first field of the module, which the worker keeps.
        unsafe { &*table.cast::<Self>() }
    }
}

impl<L: Link> Receiver for Module<L> {
    fn message(&self, from: PeerId, tag: u8, bytes: &mut [u8]) {
        call_back(|| cancel::in_turn(|| self.front.deliver(from, tag, bytes)));
    }

    fn done(&self, token: Token, outcome: Result<(), Fault>) {
        // Open MPI can outlive a peer. It would answer any other fault by touching the same memory.
        if let Err(fault) = outcome
            && fault != Fault::PeerLost
        {
            ompi::fatal(&format!(
                "ferrule: a transfer of rank {} failed: {fault}",
                RUNTIME.me().rank
            ));
        }
        call_back(|| token.redeem::<Frag>().complete(outcome));
    }

    fn survives(&self, peer: PeerId, message: &str) -> bool {
        call_back(|| self.front.report_lost(peer, message))
    }
}

fn table<L: Link>(setup: &Setup, link: &L, tuning: Tuning) -> Result<ModuleTable, String> {
    let standard = &setup.standard;
    let (eager_limit, max_send_size) = standard.send_limits(tuning, link.max_message());
    // ob1 unpacks that data before Ferrule can take over its convertor, which in 5.0 has faults.
    let most_with_rendezvous = if cfg!(ompi5) { 0 } else { eager_limit };
    let limit = |limit: Option<usize>| limit.filter(|&limit| limit > 0).unwrap_or(usize::MAX);
    let registration_threshold = if tuning.pins { 0 } else { usize::MAX };
    let devices = crate::ompi::device::present();
    Ok(ModuleTable {
        component: setup.handle,
        eager_limit,
        rndv_eager_limit: standard
            .rndv_eager_limit
            .unwrap_or(eager_limit)
            .min(most_with_rendezvous),
        max_send_size,
        rdma_pipeline_send_length: standard.rdma_pipeline_send_length.unwrap_or(max_send_size),
        rdma_pipeline_frag_size: standard.rdma_pipeline_frag_size.unwrap_or(1 << 30),
        min_rdma_pipeline_size: standard.min_rdma_pipeline_size.unwrap_or(0).max(
            eager_limit.saturating_add(standard.rdma_pipeline_send_length.unwrap_or(max_send_size)),
        ),
        exclusivity: standard.exclusivity.unwrap_or(tuning.exclusivity),
        latency: standard.latency.unwrap_or(tuning.latency),
        bandwidth: standard.bandwidth.unwrap_or(tuning.bandwidth),
        flags: standard.module_flags(setup.owner, tuning)?,
        atomic_flags: transfer::atomic_flags(link.atomics()),
        registration_handle_size: size_of::<RemoteKey>(),
        get_limit: limit(standard.get_limit),
        get_alignment: standard.get_alignment,
        put_limit: limit(standard.put_limit),
        put_alignment: standard.put_alignment,
        get_local_registration_threshold: registration_threshold,
        put_local_registration_threshold: registration_threshold,
        add_procs: add_procs::<L>,
        del_procs: del_procs::<L>,
        register,
        finalize: finalize::<L>,
        alloc: send::alloc::<L>,
        free: send::free,
        prepare_src: send::prepare_src::<L>,
        send: send::send::<L>,
        sendi: send::sendi::<L>,
        put: if devices { device::put_or_get::<L, true> } else { transfer::put_or_get::<L, true> },
        get: if devices {
            device::put_or_get::<L, false>
        } else {
            transfer::put_or_get::<L, false>
        },
        dump: dump::<L>,
        atomic_op: ptr::null(),
        atomic_fop: transfer::fetch_and_op::<L>,
        atomic_cswap: transfer::compare_and_swap::<L>,
        register_mem: transfer::register_mem::<L>,
        deregister_mem: transfer::deregister_mem::<L>,
        mpool: ptr::null(),
        register_error: register_error::<L>,
        #[cfg(not(ompi5))]
        ft_event,
        device_limits: [0; layout::BTL_DEVICE_FIELDS],
        flush: ptr::null(),
        padding: [0; 256],
    })
}

unsafe extern "C" fn add_procs<L: Link>(
    table: *mut ModuleTable,
    count: usize,
    procs: *const *const c_void,
    endpoints: *mut Endpoint,
    reachable: *mut c_void,
) -> c_int {
    entry(|| {
        worker::start();
        // SAFETY: see the module's documentation.
        let Module { front, link, .. } = unsafe { Module::<L>::of(table) };
        for index in 0..count {
            // SAFETY: `procs` holds `count` live procs.
            let peer = unsafe { RUNTIME.peer_of(*procs.add(index)) };
            let reach = link.reach(peer);
            if RUNTIME.is_verbose() {
                // SAFETY: Open MPI does not write to the table during this call.
                front.explain(peer, unsafe { (*table).exclusivity }, &reach);
            }
            let endpoint = if reach.is_ok() { front.endpoint(peer) } else { ptr::null_mut() };
            // SAFETY: `endpoints` has `count` places, and `reachable` is NULL or a bitmap.
            unsafe {
                *endpoints.add(index) = endpoint;
                if reach.is_ok() && !reachable.is_null() {
                    (shim().set_bit)(reachable, index as c_int);
                }
            }
        }
        SUCCESS
    })
}

/// An endpoint owns nothing. The link lets the peer go, unless the PML or the MTL may share the connection.
unsafe extern "C" fn del_procs<L: Link>(
    table: *mut ModuleTable,
    count: usize,
    _: *const *const c_void,
    endpoints: *mut Endpoint,
) -> c_int {
    entry(|| {
        // SAFETY: see the module's documentation.
        let Module { front, link, .. } = unsafe { Module::<L>::of(table) };
        let is_shared =
            front.lease.lock().as_ref().is_some_and(|it| it.is_registered(Channel::Tagged));
        for index in (0..count).filter(|_| !is_shared) {
            // SAFETY: `endpoints` holds `count` of ours.
            link.part(peer_of(unsafe { *endpoints.add(index) }));
        }
        SUCCESS
    })
}

/// Open MPI has put the callback into its own table, which is read for each message.
extern "C" fn register(_: *mut ModuleTable, _: u8, _: Option<OnReceive>, _: *mut c_void) -> c_int {
    SUCCESS
}

unsafe extern "C" fn register_error<L: Link>(
    table: *mut ModuleTable,
    on_error: Option<OnError>,
) -> c_int {
    entry(|| {
        // SAFETY: see the module's documentation.
        *unsafe { Module::<L>::of(table) }.front.on_error.lock() = on_error;
        cancel::start_guarding();
        SUCCESS
    })
}

/// Open MPI 4.1 is built without the checkpointing that would ask for anything here.
#[cfg(not(ompi5))]
extern "C" fn ft_event(_state: c_int) -> c_int {
    SUCCESS
}

unsafe extern "C" fn dump<L: Link>(table: *mut ModuleTable, endpoint: Endpoint, _verbose: c_int) {
    entry(|| {
        // SAFETY: see the module's documentation.
        let Module { front, link, .. } = unsafe { Module::<L>::of(table) };
        let peer = (!endpoint.is_null()).then(|| peer_of(endpoint));
        ompi::print(&format!("{}, rank {}:\n{}", front.title, RUNTIME.me().rank, link.dump(peer)));
    });
}

/// The module's memory goes with the last lease, after the links that may still point into it.
unsafe extern "C" fn finalize<L: Link>(table: *mut ModuleTable) -> c_int {
    entry(|| {
        let lease = {
            // SAFETY: see the module's documentation.
            let front = &unsafe { Module::<L>::of(table) }.front;
            front.open.store(false, Ordering::Relaxed);
            front.lease.lock().take()
        };
        drop(lease);
        SUCCESS
    })
}
