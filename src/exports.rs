//! The functions that the shims call. All else is reached through module tables.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use crate::ompi::shim::Shim;
use crate::ompi::{self, entry};
use crate::{btl, component};

/// # Safety
/// `text` is a C string that outlives the result.
unsafe fn text<'a>(text: *const c_char) -> &'a str {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_str().unwrap_or_default()
}

/// Gives the library Open MPI's services. Returns false if the two come from different builds.
///
/// # Safety
/// `shim` and its functions stay valid for the life of the process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_attach(shim: *const Shim) -> bool {
    // SAFETY: the caller's promise.
    entry(|| unsafe { ompi::shim::attach(shim) })
}

/// Registers the parameters and MPI_T variables of the component `name`. It touches no device.
///
/// # Safety
/// `ferrule_attach` succeeded, `handle` is the component's struct and `name` a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_register(handle: *const c_void, name: *const c_char) {
    // SAFETY: the caller's promise.
    entry(|| unsafe { ompi::register(handle, component::named(text(name))) })
}

/// Starts the BTL `name`. Returns its modules in an array from `malloc`, or NULL after a message.
///
/// # Safety
/// As for `ferrule_register`, and `count` is writable. No other thread is starting MPI.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_btl_init(
    handle: *const c_void,
    name: *const c_char,
    threads: bool,
    verbose: bool,
    count: *mut c_int,
) -> *mut *mut c_void {
    entry(|| {
        // SAFETY: the caller's promise.
        let modules = btl::init(handle, unsafe { text(name) }, threads, verbose);
        if modules.is_empty() {
            return ptr::null_mut();
        }
        // SAFETY: the array gets as many pointers as it was made for, and `count` is writable.
        unsafe {
            let array = libc::calloc(modules.len(), size_of::<*mut c_void>()).cast::<*mut c_void>();
            assert!(!array.is_null(), "out of memory");
            ptr::copy_nonoverlapping(modules.as_ptr().cast(), array, modules.len());
            *count = modules.len() as c_int;
            array
        }
    })
}

/// Says that `MPI_Init` is ending with the BTL `name` named, and which PML and MTL (or "") won.
///
/// # Safety
/// `ferrule_attach` succeeded, and the arguments are C strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_btl_started(
    name: *const c_char,
    pml: *const c_char,
    mtl: *const c_char,
) {
    // SAFETY: the caller's promise.
    entry(|| unsafe { btl::started(text(name), text(pml), text(mtl)) })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_committed_header_is_current() {
        let generated = include_str!(concat!(env!("OUT_DIR"), "/ferrule.h"));
        assert!(generated == include_str!("../include/ferrule.h"), "run `make header`");
    }
}
