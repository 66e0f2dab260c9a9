//! osc/ferrule: Open MPI's windows, on those of the engine.
//!
//! Safety, for the whole module: Open MPI calls a table's entries only with a window that
//! [`select`] made and that has not been freed, and with arguments that MPI allows.

pub mod component;
mod device;
mod epoch;
mod operation;

use std::ffi::{c_int, c_void};
use std::ptr;

use ferrule_base::Runtime;
use ferrule_engine::window::{Error, Flavour, Member, Plan, Result, Window};
use ferrule_link::network::Network;
use ferrule_link::route::Route;

use self::component::services;
use crate::ompi::osc::{OscTable, RawWindow, WindowFacts};
use crate::ompi::{self, Count, RUNTIME, SUCCESS, entry, layout};
use crate::report::tally::{Activity, timed};
use crate::worker::helper::Need;

type Links = Route<Network>;

/// What a window's `w_osc_module` points at.
#[repr(C)]
struct Module {
    table: OscTable,
    window: Window<Links>,
    /// The window's own communicator.
    comm: *mut c_void,
}

const TABLE: OscTable = OscTable {
    shared_query,
    attach,
    detach,
    free,
    put: operation::put,
    get: operation::get,
    accumulate: operation::accumulate,
    compare_and_swap: operation::compare_and_swap,
    fetch_and_op: operation::fetch_and_op,
    get_accumulate: operation::get_accumulate,
    rput: operation::rput,
    rget: operation::rget,
    raccumulate: operation::raccumulate,
    rget_accumulate: operation::rget_accumulate,
    fence: epoch::fence,
    start: epoch::start,
    complete: epoch::complete,
    post: epoch::post,
    wait: epoch::wait,
    test: epoch::test,
    lock: epoch::lock,
    unlock: epoch::unlock,
    lock_all: epoch::lock_all,
    unlock_all: epoch::unlock_all,
    sync: epoch::sync,
    flush: epoch::flush::<false>,
    flush_all: epoch::flush_all::<false>,
    flush_local: epoch::flush::<true>,
    flush_local_all: epoch::flush_all::<true>,
};

#[inline(always)]
fn slot(win: RawWindow) -> *mut *mut Module {
    win.wrapping_byte_add(layout::window_w_osc_module).cast()
}

/// Runs an entry of the table.
///
/// # Safety
/// See the module's documentation.
#[inline(always)]
unsafe fn on(win: RawWindow, call: impl FnOnce(&Module) -> Result) -> c_int {
    // SAFETY: the caller's promise, and the offset comes from the headers.
    entry(|| timed(Activity::Window, || code(call(unsafe { &**slot(win) }))))
}

#[inline(always)]
fn code(outcome: Result) -> c_int {
    outcome.map_or_else(error_class, |()| SUCCESS)
}

#[cold]
fn error_class(error: Error) -> c_int {
    let class = match error {
        Error::Epoch => layout::ERR_RMA_SYNC,
        Error::Rank => layout::ERR_RANK,
        Error::Range => layout::ERR_RMA_RANGE,
        Error::Truncated => layout::ERR_TRUNCATE,
        Error::Op => layout::ERR_OP,
        Error::Flavour => layout::ERR_RMA_FLAVOR,
        Error::Overlap => layout::ERR_RMA_ATTACH,
        Error::NotAttached => layout::ERR_BASE,
        Error::NoMemory => layout::ERR_NO_MEM,
        Error::NotShared => layout::ERR_RMA_SHARED,
        Error::PeerLost => layout::ERR_OTHER,
    };
    class as c_int
}

/// The ranks would no longer agree on the window's state.
fn insist(status: c_int) {
    if status != SUCCESS {
        ompi::fatal(&format!("ferrule: a collective of a window failed with the code {status}"));
    }
}

impl Module {
    fn barrier(&self) {
        // SAFETY: the communicator lasts as long as the module.
        insist(unsafe { (services().barrier)(self.comm) });
    }
}

/// Makes the module of `win`, which takes over `comm`.
///
/// # Safety
/// The component has started, and `comm` is a duplicate of the communicator in `facts`' call.
pub unsafe fn select(win: RawWindow, comm: *mut c_void, facts: &mut WindowFacts) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        if facts.flavour as usize == layout::WIN_FLAVOR_CREATE
            && layout::KNOWS_DEVICES != 0
            && device::any_holds_window(comm, facts.ranks as usize, facts.base.cast(), facts.size)
        {
            (services().free_comm)(comm);
            return layout::ERR_BASE as c_int;
        }
    }
    let windows = component::windows();
    let member = |rank| {
        // SAFETY: the caller's promise.
        let peer = RUNTIME.peer(unsafe { (services().member)(comm, rank) });
        Member { peer, near: windows.link().near(peer).is_some() }
    };
    let plan = Plan {
        flavour: match facts.flavour as usize {
            layout::WIN_FLAVOR_CREATE => Flavour::Created,
            layout::WIN_FLAVOR_ALLOCATE => Flavour::Allocated,
            layout::WIN_FLAVOR_SHARED => Flavour::Shared,
            _ => Flavour::Dynamic,
        },
        members: &(0..facts.ranks).map(member).collect::<Vec<_>>(),
        rank: facts.rank as usize,
        base: facts.base.expose_provenance(),
        size: facts.size,
        unit: facts.unit,
        alignment: facts.alignment,
        gaps: facts.gaps,
    };
    // SAFETY: the caller's promise. MPI leaves the memory to the window, and `all` has room for
    // every rank's bytes.
    unsafe {
        let allgather = |own: &[u8], all: &mut [u8]| {
            insist((services().allgather)(
                comm,
                own.as_ptr(),
                own.len() as c_int,
                all.as_mut_ptr(),
            ));
        };
        let made = windows.create(&plan, allgather).map(|window| {
            if window.is_served() {
                Need::Window.begin();
            }
            facts.base = ptr::with_exposed_provenance_mut(window.base());
            *slot(win) = Box::into_raw(Box::new(Module { table: TABLE, window, comm }));
        });
        if made == Err(Error::NoMemory) {
            // Open MPI reports only MPI_ERR_WIN.
            ompi::warn(
                "ferrule: a rank has no memory for a window; check its size, `ulimit -v`, and for \
                 a shared window the room in /dev/shm",
            );
        }
        code(made.inspect_err(|_| (services().free_comm)(comm)))
    }
}

unsafe extern "C" fn free(win: RawWindow) -> c_int {
    // SAFETY: see the module's documentation. Open MPI makes no further call on the window.
    entry(|| unsafe {
        let module = Box::from_raw(slot(win).replace(ptr::null_mut()));
        // A failure that nobody has asked about cannot keep the window alive.
        let _ = module.window.quiesce(|| module.barrier());
        if module.window.is_served() {
            Need::Window.end();
        }
        (services().free_comm)(module.comm);
        SUCCESS
    })
}

unsafe extern "C" fn shared_query(
    win: RawWindow,
    rank: c_int,
    size: *mut usize,
    unit: *mut Count,
    base: *mut *mut c_void,
) -> c_int {
    let rank = (rank != layout::PROC_NULL).then_some(rank as usize);
    // SAFETY: see the module's documentation.
    let code = unsafe {
        on(win, |it| {
            let part = it.window.shared(rank)?;
            (*base, *size, *unit) =
                (ptr::with_exposed_provenance_mut(part.0), part.1, part.2 as Count);
            Ok(())
        })
    };
    // From 6.0 on, any window may be asked, and this answer says that nothing is shared.
    let is_private = cfg!(ompi6) && code == error_class(Error::Flavour);
    if is_private { layout::ERR_NOT_SUPPORTED } else { code }
}

unsafe extern "C" fn attach(win: RawWindow, base: *mut u8, size: usize) -> c_int {
    // SAFETY: see the module's documentation.
    unsafe {
        on(win, |it| {
            device::admit(base, size)
                .and_then(|()| it.window.attach(base.expose_provenance(), size))
        })
    }
}

unsafe extern "C" fn detach(win: RawWindow, base: *mut u8) -> c_int {
    // SAFETY: see the module's documentation.
    unsafe { on(win, |it| it.window.detach(base.addr())) }
}
