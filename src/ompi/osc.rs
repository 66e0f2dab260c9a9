//! Open MPI's side of a window: the module's table, and the services of `ompi-shim/osc.c`.

use std::ffi::{c_char, c_int, c_void};

use ferrule_base::ProcName;

use super::Count;
use super::layout::assert_layout;
use super::messages::RawDatatype;

/// An `ompi_win_t`.
pub type RawWindow = *mut c_void;

/// The arguments of the call that makes a window.
#[repr(C)]
pub struct WindowFacts {
    pub flavour: c_int,
    pub rank: c_int,
    pub ranks: c_int,
    pub unit: usize,
    /// The program's memory, and afterwards the window's.
    pub base: *mut c_void,
    pub size: usize,
    pub alignment: usize,
    /// `alloc_shared_noncontig`.
    pub gaps: bool,
}

/// The predefined datatype that another is made of.
#[repr(C)]
pub struct ElementFacts {
    pub size: usize,
    /// `i`nteger, `u`nsigned, `r`eal or `c`omplex; an `I`nteger or a `R`eal with an integer index;
    /// a `P`air of reals; or 0.
    pub kind: c_char,
    /// Whether reals of 16 bytes are the x87's.
    pub extended: bool,
}

/// What windows need of Open MPI.
#[repr(C)]
pub struct OscShim {
    pub member: unsafe extern "C" fn(comm: *mut c_void, rank: c_int) -> ProcName,
    pub barrier: unsafe extern "C" fn(comm: *mut c_void) -> c_int,
    pub allgather:
        unsafe extern "C" fn(comm: *mut c_void, own: *const u8, size: c_int, all: *mut u8) -> c_int,
    pub free_comm: unsafe extern "C" fn(comm: *mut c_void),
    pub group_size: unsafe extern "C" fn(group: *mut c_void) -> c_int,
    /// Translates as many ranks as `group` has.
    pub translate: unsafe extern "C" fn(
        group: *mut c_void,
        win: *mut c_void,
        ranks: *const c_int,
        in_window: *mut c_int,
    ),
    pub element: unsafe extern "C" fn(datatype: *const c_void) -> ElementFacts,
    /// `MPI_SUM`, `REPLACE`, `NO_OP`, `MAX`, `MIN`, `PROD`, `LAND`, `BAND`, `LOR`, `BOR`, `LXOR`,
    /// `BXOR`, `MAXLOC` and `MINLOC`.
    pub ops: [*const c_void; 14],
    /// `ompi_request_empty`.
    pub finished: *mut c_void,
    pub new_request: unsafe extern "C" fn(win: *mut c_void) -> *mut c_void,
    pub complete: unsafe extern "C" fn(request: *mut c_void, error: c_int),
}

// SAFETY: the table never changes, and its pointers are the addresses of statics.
unsafe impl Sync for OscShim {}

type Buffer = *mut u8;
type Type = RawDatatype;
type Win = RawWindow;
type Op = *const c_void;
type Request = *mut *mut c_void;
type Group = *mut c_void;

/// `ompi_osc_base_module_t`. A buffer is followed by its count and type, and a target's rank by a
/// displacement, a count and a type.
#[repr(C)]
#[rustfmt::skip]
pub struct OscTable {
    pub shared_query: unsafe extern "C" fn(Win, c_int, *mut usize, *mut Count, *mut *mut c_void) -> c_int,
    pub attach: unsafe extern "C" fn(Win, Buffer, usize) -> c_int,
    pub detach: unsafe extern "C" fn(Win, Buffer) -> c_int,
    pub free: unsafe extern "C" fn(Win) -> c_int,
    pub put: unsafe extern "C" fn(Buffer, Count, Type, c_int, isize, Count, Type, Win) -> c_int,
    pub get: unsafe extern "C" fn(Buffer, Count, Type, c_int, isize, Count, Type, Win) -> c_int,
    pub accumulate: unsafe extern "C" fn(Buffer, Count, Type, c_int, isize, Count, Type, Op, Win) -> c_int,
    pub compare_and_swap: unsafe extern "C" fn(Buffer, Buffer, Buffer, Type, c_int, isize, Win) -> c_int,
    pub fetch_and_op: unsafe extern "C" fn(Buffer, Buffer, Type, c_int, isize, Op, Win) -> c_int,
    pub get_accumulate: unsafe extern "C" fn(
        Buffer, Count, Type, Buffer, Count, Type, c_int, isize, Count, Type, Op, Win,
    ) -> c_int,
    pub rput: unsafe extern "C" fn(Buffer, Count, Type, c_int, isize, Count, Type, Win, Request) -> c_int,
    pub rget: unsafe extern "C" fn(Buffer, Count, Type, c_int, isize, Count, Type, Win, Request) -> c_int,
    pub raccumulate: unsafe extern "C" fn(
        Buffer, Count, Type, c_int, isize, Count, Type, Op, Win, Request,
    ) -> c_int,
    pub rget_accumulate: unsafe extern "C" fn(
        Buffer, Count, Type, Buffer, Count, Type, c_int, isize, Count, Type, Op, Win, Request,
    ) -> c_int,
    pub fence: unsafe extern "C" fn(c_int, Win) -> c_int,
    pub start: unsafe extern "C" fn(Group, c_int, Win) -> c_int,
    pub complete: unsafe extern "C" fn(Win) -> c_int,
    pub post: unsafe extern "C" fn(Group, c_int, Win) -> c_int,
    pub wait: unsafe extern "C" fn(Win) -> c_int,
    pub test: unsafe extern "C" fn(Win, *mut c_int) -> c_int,
    pub lock: unsafe extern "C" fn(c_int, c_int, c_int, Win) -> c_int,
    pub unlock: unsafe extern "C" fn(c_int, Win) -> c_int,
    pub lock_all: unsafe extern "C" fn(c_int, Win) -> c_int,
    pub unlock_all: unsafe extern "C" fn(Win) -> c_int,
    pub sync: unsafe extern "C" fn(Win) -> c_int,
    pub flush: unsafe extern "C" fn(c_int, Win) -> c_int,
    pub flush_all: unsafe extern "C" fn(Win) -> c_int,
    pub flush_local: unsafe extern "C" fn(c_int, Win) -> c_int,
    pub flush_local_all: unsafe extern "C" fn(Win) -> c_int,
}

assert_layout!(OscTable, OSC_SIZE;
    shared_query: osc_win_shared_query, attach: osc_win_attach, detach: osc_win_detach,
    free: osc_free, put: osc_put, get: osc_get, accumulate: osc_accumulate,
    compare_and_swap: osc_compare_and_swap, fetch_and_op: osc_fetch_and_op,
    get_accumulate: osc_get_accumulate, rput: osc_rput, rget: osc_rget,
    raccumulate: osc_raccumulate, rget_accumulate: osc_rget_accumulate, fence: osc_fence,
    start: osc_start, complete: osc_complete, post: osc_post, wait: osc_wait, test: osc_test,
    lock: osc_lock, unlock: osc_unlock, lock_all: osc_lock_all, unlock_all: osc_unlock_all,
    sync: osc_sync, flush: osc_flush, flush_all: osc_flush_all, flush_local: osc_flush_local,
    flush_local_all: osc_flush_local_all,
);
