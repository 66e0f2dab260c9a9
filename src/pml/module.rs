//! The PML's table, and its entries that move no data.

use std::ffi::{c_int, c_void};

use ferrule_engine::tagged::MAX_INDEX;

use super::component::{self, services};
use super::wait::may_have_moved;
use super::{Provider, Request, persistent, receive, request, running, send};
use crate::matching::{self, comm, probe};
use crate::ompi::messages::{RawComm, RawMessage, RawStatus};
use crate::ompi::pml::PmlTable;
use crate::ompi::{SUCCESS, device, entry, layout};
use crate::report::tally;
use crate::{mtl, worker};

/// They take every buffer for host memory, and count nothing for the report.
pub fn has_straight_lines() -> bool {
    !device::present() && !tally::is_on()
}

pub fn table(whole_job: bool) -> PmlTable {
    let on_host = has_straight_lines();
    let whole_job = if whole_job { layout::PML_REQUIRE_WORLD } else { 0 };
    PmlTable {
        add_procs,
        del_procs,
        enable,
        progress: None,
        add_comm,
        del_comm,
        #[cfg(ompi5)]
        revoke_comm: None,
        irecv_init: persistent::irecv_init,
        irecv: if on_host { receive::irecv } else { receive::any_irecv },
        recv: if on_host { receive::recv::<true> } else { receive::recv::<false> },
        isend_init: persistent::isend_init,
        isend: if on_host { send::isend::<true> } else { send::any_isend },
        send: if on_host { send::send } else { send::any_send },
        iprobe,
        probe,
        start: persistent::start,
        improbe,
        mprobe,
        imrecv: receive::imrecv,
        mrecv: receive::mrecv,
        dump,
        #[cfg(not(ompi5))]
        ft_event: None,
        max_contextid: MAX_INDEX,
        max_tag: c_int::MAX,
        flags: (layout::PML_EXTENDED_IDS | whole_job) as c_int,
        #[cfg(ompi5)]
        get_transports: None,
    }
}

/// # Safety
/// The PML has started, and no other thread is inside MPI.
pub unsafe fn finalize() {
    worker::helper::stop();
    // SAFETY: the caller's promise.
    matching::finish_sending(unsafe { running() });
    worker::set_hook(None);
    matching::stop();
    request::clear_pool();
}

unsafe extern "C" fn add_procs(procs: *const *const c_void, count: usize) -> c_int {
    // SAFETY: see the PML's documentation.
    entry(|| unsafe {
        let status = (services().check_selected)(procs, count);
        if status == SUCCESS {
            matching::add_procs::<Provider, Request>(procs, count);
        }
        status
    })
}

/// A peer that has left keeps its few bytes, as messages from it may still wait.
extern "C" fn del_procs(_: *const *const c_void, _: usize) -> c_int {
    SUCCESS
}

/// By now Open MPI has closed the PMLs that lost, and with pml/cm the MTL.
extern "C" fn enable(_: bool) -> c_int {
    entry(|| component::stands_in_for().map(|_| mtl::component::register_again()));
    SUCCESS
}

unsafe extern "C" fn add_comm(raw: RawComm) -> c_int {
    // SAFETY: see the PML's documentation.
    entry(|| unsafe { comm::add::<Provider, Request>(raw) });
    SUCCESS
}

unsafe extern "C" fn del_comm(raw: RawComm) -> c_int {
    // SAFETY: see the PML's documentation.
    entry(|| unsafe { comm::delete::<Provider, Request>(raw) });
    SUCCESS
}

unsafe extern "C" fn iprobe(
    source: c_int,
    tag: c_int,
    raw: RawComm,
    matched: *mut c_int,
    status: *mut RawStatus,
) -> c_int {
    // SAFETY: see the PML's documentation.
    entry(|| unsafe {
        *matched =
            probe::probe::<Provider, Request>(raw, source, tag, status, may_have_moved).into()
    });
    SUCCESS
}

unsafe extern "C" fn probe(
    source: c_int,
    tag: c_int,
    raw: RawComm,
    status: *mut RawStatus,
) -> c_int {
    // SAFETY: see the PML's documentation.
    entry(|| unsafe {
        while !probe::probe::<Provider, Request>(raw, source, tag, status, may_have_moved) {}
    });
    SUCCESS
}

unsafe extern "C" fn improbe(
    source: c_int,
    tag: c_int,
    raw: RawComm,
    matched: *mut c_int,
    message: *mut RawMessage,
    status: *mut RawStatus,
) -> c_int {
    // SAFETY: see the PML's documentation.
    entry(|| unsafe {
        *matched =
            probe::claim::<Provider, Request>(raw, source, tag, message, status, may_have_moved)
                .into();
    });
    SUCCESS
}

unsafe extern "C" fn mprobe(
    source: c_int,
    tag: c_int,
    raw: RawComm,
    message: *mut RawMessage,
    status: *mut RawStatus,
) -> c_int {
    // SAFETY: see the PML's documentation.
    entry(|| unsafe {
        while !probe::claim::<Provider, Request>(raw, source, tag, message, status, may_have_moved)
        {
        }
    });
    SUCCESS
}

extern "C" fn dump(_: RawComm, _verbose: c_int) -> c_int {
    entry(worker::dump);
    SUCCESS
}
