//! Registers parameters and counters with Open MPI, and reads the parameters back.

use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{env, fs};

use ferrule_base::params::{Owner, Param, spelling};
use once_cell::sync::Lazy;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::shim::shim;
use crate::component::{self, Component};
use crate::mtl::component::COUNTERS;

/// Where Open MPI keeps each parameter's text, by full name. The cells never move.
static STORAGE: Lazy<Mutex<FxHashMap<String, Box<AtomicPtr<c_char>>>>> = Lazy::new(Mutex::default);

pub(super) fn c_string(text: &str) -> CString {
    CString::new(text).expect("the text has no NUL")
}

/// The parameter's text. It is registered first if need be, so that one front end can read the
/// parameters of a link whose own component is not loaded.
pub(super) fn text(owner: Owner, param: &Param) -> String {
    let mut storage = STORAGE.lock();
    let cell = storage.entry(owner.full_name(param.name)).or_default();
    let [framework, component, name, default, help] =
        [owner.framework, owner.component, param.name, param.default, &param.explanation()]
            .map(c_string);
    // SAFETY: Open MPI copies the strings, and leaves NULL or its own C string in the cell, which
    // lives for good.
    unsafe {
        (shim().param)(
            framework.as_ptr(),
            component.as_ptr(),
            name.as_ptr(),
            default.as_ptr(),
            help.as_ptr(),
            cell.as_ptr(),
        );
        let value = cell.load(Ordering::Relaxed);
        if value.is_null() {
            param.default.into()
        } else {
            CStr::from_ptr(value).to_string_lossy().into()
        }
    }
}

/// The names that the user set. `mpirun` passes its `--mca` options on in the environment.
fn names_set() -> Vec<String> {
    let variables = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let mut names: Vec<_> =
        variables.filter_map(|name| name.strip_prefix("OMPI_MCA_").map(String::from)).collect();
    let files = (shim().param_files)();
    if !files.is_null() {
        // SAFETY: Open MPI keeps this string until the process has left MPI.
        let files = unsafe { CStr::from_ptr(files) }.to_string_lossy();
        for text in files.split([',', ':']).filter_map(|file| fs::read(file).ok()) {
            let text = String::from_utf8_lossy(&text);
            names.extend(spelling::names_in_file(&text).into_iter().map(String::from));
        }
    }
    names
}

/// Warns of each setting that was meant for `owner` and is none of its parameters.
pub fn check_spelling(owner: Owner) {
    let known: Vec<_> = component::named(owner.component).params().map(|it| it.name).collect();
    let warnings =
        names_set().into_iter().filter_map(|it| spelling::misspelling(owner, &known, &it));
    warnings.for_each(|warning| super::warn(&warning));
}

/// Registers all of a component's parameters and MPI_T variables.
///
/// # Safety
/// `handle` is that component's `mca_base_component_t`.
pub unsafe fn register(handle: *const c_void, component: &Component) {
    for param in component.params() {
        text(component.owner, param);
    }
    for stats in component.stats.iter().map(|stats| stats()) {
        let link = if component.owner.framework == "mtl" { COUNTERS } else { stats.name };
        for (name, help, counter) in stats.rows() {
            let name = c_string(&format!("{link}_{name}"));
            let help = c_string(&format!("{help} ({link})"));
            // SAFETY: the caller vouches for `handle`, the strings are copied, and counters are
            // statics in a library that is never unloaded.
            unsafe { (shim().counter)(handle, name.as_ptr(), help.as_ptr(), counter.address()) };
        }
    }
}
