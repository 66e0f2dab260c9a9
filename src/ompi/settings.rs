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

/// A parameter as it is set under one of its names.
pub(super) struct Setting {
    pub name: String,
    pub text: String,
    /// 0 for the default, and more for what overrides more.
    precedence: u8,
}

/// The setting in force, among all the names of `owner`'s `param`.
pub(super) fn setting(owner: Owner, param: &Param) -> Setting {
    let spellings = component::spellings(owner, param).into_iter().rev();
    let settings = spellings.map(|(owner, name)| read(owner, &name, param));
    settings.max_by_key(|setting| setting.precedence).expect("it has its own name")
}

/// It is registered first if need be, so that one front end can read the parameters of a component
/// that is not loaded.
fn read(owner: Owner, short_name: &str, param: &Param) -> Setting {
    let (mut storage, full_name) = (STORAGE.lock(), owner.full_name(short_name));
    let cell = storage.entry(full_name.clone()).or_default();
    let [framework, component, name, default, help] =
        [owner.framework, owner.component, short_name, param.default, &param.explanation()]
            .map(c_string);
    // SAFETY: Open MPI copies the strings, and leaves NULL or its own C string in the cell, which
    // lives for good.
    unsafe {
        let precedence = (shim().param)(
            framework.as_ptr(),
            component.as_ptr(),
            name.as_ptr(),
            default.as_ptr(),
            help.as_ptr(),
            cell.as_ptr(),
        );
        let value = cell.load(Ordering::Relaxed);
        let text = if value.is_null() {
            param.default.into()
        } else {
            CStr::from_ptr(value).to_string_lossy().into()
        };
        Setting { name: full_name, text, precedence }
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
    let params = component::named(owner.framework, owner.component).params();
    let known: Vec<_> = params.iter().map(|(name, _)| name.as_str()).collect();
    let warnings =
        names_set().into_iter().filter_map(|it| spelling::misspelling(owner, &known, &it));
    warnings.for_each(|warning| super::warn(&warning));
}

/// Registers all of a component's parameters and MPI_T variables.
///
/// # Safety
/// `handle` is that component's `mca_base_component_t`.
pub unsafe fn register(handle: *const c_void, component: &Component) {
    for (name, param) in component.params() {
        read(component.owner, &name, param);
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
