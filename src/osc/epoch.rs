//! The table's entries that synchronise. Their safety is that of the whole of `osc`.

use std::ffi::{c_int, c_void};

use super::component::services;
use super::on;
use crate::ompi::layout;
use crate::ompi::osc::RawWindow;

fn is_checked(assertions: c_int) -> bool {
    assertions as usize & layout::MODE_NOCHECK == 0
}

/// The window's ranks for the members of `group`; one that has none gets an impossible rank.
///
/// # Safety
/// Both are live.
unsafe fn ranks(group: *mut c_void, win: RawWindow) -> Vec<usize> {
    // SAFETY: the caller's promise, and both lists are as long as the group.
    unsafe {
        let members: Vec<c_int> = (0..(services().group_size)(group)).collect();
        let mut ranks = members.clone();
        (services().translate)(group, win, members.as_ptr(), ranks.as_mut_ptr());
        ranks.into_iter().map(|rank| rank as usize).collect()
    }
}

/// Defines entries, each of which is one expression on the window's module.
macro_rules! entries {
    ($($name:ident $(<$flag:ident>)? ($($argument:ident: $type:ty),*) = $win:ident, $call:expr;)*) => {$(
        pub unsafe extern "C" fn $name $(<const $flag: bool>)? ($($argument: $type),*) -> c_int {
            // SAFETY: see the documentation of `osc`.
            unsafe { on($win, $call) }
        }
    )*};
}

entries! {
    fence(assertions: c_int, win: RawWindow) = win, |it| {
        it.window.fence(assertions as usize & layout::MODE_NOSUCCEED != 0, || it.barrier())
    };
    start(group: *mut c_void, assertions: c_int, win: RawWindow) = win, |it| {
        it.window.access(&ranks(group, win), is_checked(assertions))
    };
    complete(win: RawWindow) = win, |it| it.window.complete();
    post(group: *mut c_void, assertions: c_int, win: RawWindow) = win, |it| {
        it.window.post(&ranks(group, win), is_checked(assertions))
    };
    wait(win: RawWindow) = win, |it| it.window.wait();
    test(win: RawWindow, flag: *mut c_int) = win, |it| {
        it.window.test().map(|is_over| *flag = is_over.into())
    };
    lock(kind: c_int, rank: c_int, assertions: c_int, win: RawWindow) = win, |it| {
        it.window.lock(rank as usize, kind as usize == layout::LOCK_EXCLUSIVE, is_checked(assertions))
    };
    unlock(rank: c_int, win: RawWindow) = win, |it| it.window.unlock(rank as usize);
    lock_all(assertions: c_int, win: RawWindow) = win, |it| it.window.lock_all(is_checked(assertions));
    unlock_all(win: RawWindow) = win, |it| it.window.unlock_all();
    sync(win: RawWindow) = win, |it| {
        it.window.sync();
        Ok(())
    };
    flush<LOCAL>(rank: c_int, win: RawWindow) = win, |it| match rank {
        layout::PROC_NULL => Ok(()),
        _ => it.window.flush(rank as usize, LOCAL),
    };
    flush_all<LOCAL>(win: RawWindow) = win, |it| it.window.flush_all(LOCAL);
}
