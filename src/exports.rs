//! The functions that the shims call. All else is reached through module tables.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use crate::ompi::mtl::{MtlShim, MtlTable};
use crate::ompi::osc::{OscShim, WindowFacts};
use crate::ompi::pml::{PmlShim, PmlTable};
use crate::ompi::shim::Shim;
use crate::ompi::{self, entry};
use crate::{btl, component, mtl, osc, pml, report};

/// # Safety
/// `text` is a C string that outlives the result.
unsafe fn text<'a>(text: *const c_char) -> &'a str {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_str().unwrap_or_default()
}

/// # Safety
/// `handle` is an `mca_base_component_t` that outlives the result.
unsafe fn framework<'a>(handle: *const c_void) -> &'a str {
    // SAFETY: the caller's promise, and the offset comes from the headers.
    unsafe { text(handle.byte_add(ompi::layout::component_type_name).cast()) }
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
    entry(|| unsafe { ompi::register(handle, component::named(framework(handle), text(name))) })
}

/// Opens and tries this host's RDMA ports, without Open MPI. Returns JSON from `malloc`: a list of
/// them, or a message about `settings`, which has a line `NAME=VALUE` for each parameter of mvapi.
///
/// # Safety
/// `settings` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_describe_ports(settings: *const c_char) -> *mut c_char {
    ompi::contain(|| {
        // SAFETY: the caller's promise.
        let json = report::ports::describe(unsafe { text(settings) }).to_string();
        // SAFETY: at most the string's bytes are read.
        unsafe { libc::strndup(json.as_ptr().cast(), json.len()) }
    })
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

/// Says that the user named the MTL `name`, and whether its framework is to be `verbose`.
///
/// # Safety
/// As for `ferrule_register`, and `handle` stays valid for the life of the process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_mtl_named(
    handle: *const c_void,
    name: *const c_char,
    verbose: bool,
) {
    entry(|| {
        // SAFETY: the caller's promise.
        let (component, address) =
            (component::named("mtl", unsafe { text(name) }), handle.expose_provenance());
        // SAFETY: the caller's promise.
        let register =
            move || unsafe { ompi::register(ptr::with_exposed_provenance(address), component) };
        mtl::component::name(component.owner, register, verbose);
    })
}

/// The priority with which the MTL `name`, which the user named, competes.
///
/// # Safety
/// `ferrule_attach` succeeded, and `name` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_mtl_priority(name: *const c_char) -> c_int {
    // SAFETY: the caller's promise.
    entry(|| mtl::component::priority(component::named("mtl", unsafe { text(name) }).owner))
}

/// Starts the MTL `name` and fills in `module`, or ends the job with a message.
///
/// # Safety
/// As for `ferrule_mtl_priority`. `module` is an `mca_mtl_base_module_t`, and `services` stays
/// valid for the life of the process. No other thread is starting MPI.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_mtl_init(
    module: *mut c_void,
    services: *const MtlShim,
    name: *const c_char,
    threads: bool,
    verbose: bool,
) {
    // SAFETY: the caller's promise.
    entry(|| unsafe {
        let owner = component::named("mtl", text(name)).owner;
        module.cast::<MtlTable>().write(mtl::component::start(owner, &*services, threads, verbose));
    })
}

/// Says that `MPI_Init` is ending with the MTL `name` named, and which PML won.
///
/// # Safety
/// `ferrule_attach` succeeded, and the arguments are C strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_mtl_started(name: *const c_char, pml: *const c_char) {
    // SAFETY: the caller's promise.
    entry(|| unsafe {
        mtl::component::started(component::named("mtl", text(name)).owner, text(pml))
    })
}

/// Says that the PML is open, and whether it `is_free` to compete because the user named no PML.
#[unsafe(no_mangle)]
pub extern "C" fn ferrule_pml_opened(is_free: bool) {
    pml::component::opened(is_free);
}

/// Whether the PML does the work of the MTL that the user named, which then does not start.
#[unsafe(no_mangle)]
pub extern "C" fn ferrule_pml_stands_in() -> bool {
    entry(|| pml::component::stands_in_for().is_some())
}

/// Starts the PML if it is `named` or stands in for the MTL, fills in `module` and `priority`, and
/// returns true. An error ends the job with a message.
///
/// # Safety
/// `ferrule_attach` succeeded, `module` is an `mca_pml_base_module_t`, `priority` is writable, and
/// `services` stays valid for the life of the process. No other thread is starting MPI.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_pml_init(
    module: *mut c_void,
    services: *const PmlShim,
    named: bool,
    threads: bool,
    verbose: bool,
    priority: *mut c_int,
) -> bool {
    // SAFETY: the caller's promise.
    entry(|| unsafe {
        let Some(started) = pml::component::start(&*services, named, threads, verbose) else {
            return false;
        };
        (*module.cast::<PmlTable>(), *priority) = started;
        true
    })
}

/// Ends the PML.
///
/// # Safety
/// `ferrule_pml_init` returned true, and no other thread is inside MPI.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_pml_finalize() {
    // SAFETY: the caller's promise.
    entry(|| unsafe { pml::finalize() })
}

/// Starts the windows if they or the PML are `named`. Returns their priority, or else -1.
///
/// # Safety
/// `ferrule_attach` succeeded, a PML has been chosen, and `services` stays valid for the life of
/// the process. No other thread is starting MPI.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_osc_init(services: *const OscShim, named: bool) -> c_int {
    // SAFETY: the caller's promise.
    entry(|| osc::component::start(unsafe { &*services }, named).unwrap_or(-1))
}

/// Makes the module of the window `win`, which takes over `comm`. Returns MPI's error class.
///
/// # Safety
/// `ferrule_osc_init` gave a priority. `facts` is writable and holds the arguments of the call that
/// makes `win`, and `comm` is a duplicate of that call's communicator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_osc_select(
    win: *mut c_void,
    comm: *mut c_void,
    facts: *mut WindowFacts,
) -> c_int {
    // SAFETY: the caller's promise.
    entry(|| unsafe { osc::select(win, comm, &mut *facts) })
}

/// Ends the windows.
///
/// # Safety
/// No other thread is inside MPI.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_osc_finalize() {
    entry(osc::component::stop)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_committed_header_is_current() {
        let generated = include_str!(concat!(env!("OUT_DIR"), "/ferrule.h"));
        assert!(generated == include_str!("../include/ferrule.h"), "run `make header`");
    }
}
