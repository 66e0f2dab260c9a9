//! The RDMA ports as the library finds them by trying, and the rails that a rank would take.

use std::ffi::{CStr, CString, c_char};
use std::path::Path;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

/// The kernel's figure for a NUMA node's distance from itself.
const NEAR: u32 = 10;

#[derive(Deserialize, Serialize)]
pub struct Trial {
    pub works: bool,
    /// Or why it does not.
    findings: String,
}

#[derive(Deserialize, Serialize)]
pub struct TriedPort {
    name: String,
    address: Option<String>,
    mbit_per_second: Option<u32>,
    /// From the processors that this program may run on, as the kernel counts NUMA distances.
    distance: Option<u32>,
    slow: bool,
    /// Its place among the rails of a host's first rank, of which 0 carries short messages.
    rail: Option<usize>,
    pub connections: Trial,
    pub datagrams: Trial,
}

/// `settings` has a line `NAME=VALUE` for each parameter of mvapi that is set.
pub fn try_ports(library: &Path, settings: &str) -> Result<Vec<TriedPort>> {
    type Describe = unsafe extern "C" fn(*const c_char) -> *mut c_char;
    let settings = CString::new(settings)?;
    // SAFETY: Ferrule's library does nothing when it is loaded, and its header declares the function
    // so. That returns a string which is ours to free, or NULL.
    let answer: serde_json::Value = unsafe {
        let library = libloading::Library::new(library)?;
        let json = library.get::<Describe>(b"ferrule_describe_ports")?(settings.as_ptr());
        anyhow::ensure!(!json.is_null(), "out of memory");
        let answer = serde_json::from_slice(CStr::from_ptr(json).to_bytes());
        libc::free(json.cast());
        answer?
    };
    if let Some(message) = answer.as_str() {
        bail!("{message}");
    }
    Ok(serde_json::from_value(answer)?)
}

impl TriedPort {
    pub fn lines(&self) -> Vec<String> {
        let Self { name, slow, connections, datagrams, .. } = self;
        let (Some(address), Some(speed)) = (&self.address, self.mbit_per_second) else {
            return vec![format!("{name} is not used: {}", connections.findings)];
        };
        let place = match self.distance {
            Some(distance) if distance > NEAR => format!("far (NUMA distance {distance})"),
            _ => "near".into(),
        };
        let role = match self.rail {
            None => "not taken",
            Some(_) if *slow => "a spare, for peers that no faster port reaches",
            Some(0) => "short and long messages",
            Some(_) => "long messages",
        };
        let found = |kind, trial: &Trial| {
            format!("  {kind}: {}{}", if trial.works { "" } else { "none: " }, trial.findings)
        };
        let first = format!("{name} {address}, {speed} Mbit/s, {place}: {role}");
        vec![first, found("RC", connections), found("UD", datagrams)]
    }
}
