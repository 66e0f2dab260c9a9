//! Messages for the user, the end of a job, and the panic boundary.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::hash::BuildHasher;
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::Duration;

use once_cell::sync::Lazy;
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashSet};

use super::handover::{by_rank, visit};
use super::shim::attached;

/// Runs the body of a function that Open MPI calls for the rank.
#[inline(always)]
pub fn entry<T>(body: impl FnOnce() -> T) -> T {
    contain(|| visit(body))
}

/// Runs the body of a function that C calls on any thread. A panic may have left queues half
/// updated, so it ends the job; the panic hook has already said where it happened.
#[inline(always)]
pub fn contain<T>(body: impl FnOnce() -> T) -> T {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(result) => result,
        Err(_) => panicked(),
    }
}

#[cold]
fn panicked() -> ! {
    print("ferrule: the panic above is a bug in Ferrule and ends the job; please report it");
    end_job()
}

/// Writes a line to standard error in one piece, so that ranks do not interleave.
pub fn print(message: &str) {
    // With standard error closed there is nobody left to tell.
    let _ = std::io::stderr().write_all(format!("{}\n", message.trim_end()).as_bytes());
}

/// Prints `message`, unless a rank of this host has already.
pub fn warn(message: &str) {
    if claim_to_say(message) != Claim::Later {
        print(message);
    }
}

/// Prints `message` once for this host, and ends the job.
#[cold]
pub fn fatal(message: &str) -> ! {
    let claim = claim_to_say(message);
    // The rank that prints must not be killed before it has. It removes the job's directory as it
    // ends, so without one this rank prints only if nobody has ended the job by then.
    if claim != Claim::First {
        std::thread::sleep(Duration::from_secs(2));
    }
    if claim != Claim::Later {
        print(message);
        // Ranks that are about to fail alike must still find the mark.
        std::thread::sleep(Duration::from_millis(300));
    }
    end_job()
}

fn end_job() -> ! {
    if let Some(shim) = attached() {
        by_rank(|| (shim.end_job)());
    }
    std::process::abort()
}

/// This rank's place among those of its host that have the same thing to say.
#[derive(PartialEq, Eq)]
enum Claim {
    First,
    Later,
    /// The job's directory is gone, or is out of this rank's sight.
    Unknown,
}

/// Ranks agree on who speaks by racing to make a file in the job's directory.
fn claim_to_say(message: &str) -> Claim {
    static SAID: Lazy<Mutex<FxHashSet<u64>>> = Lazy::new(Mutex::default);
    let digest = FxBuildHasher.hash_one(message);
    if !SAID.lock().insert(digest) {
        return Claim::Later;
    }
    let directory = attached().map(|shim| (shim.process)().job_directory);
    let Some(directory) = directory.filter(|directory| !directory.is_null()) else {
        return Claim::First;
    };
    // SAFETY: Open MPI keeps this string until the process has left MPI.
    let directory = Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(directory) }.to_bytes()));
    let marker = File::create_new(directory.join(format!("ferrule-said-{digest:x}")));
    match marker.map_err(|error| error.kind()) {
        Err(ErrorKind::AlreadyExists) => Claim::Later,
        Err(ErrorKind::NotFound) => Claim::Unknown,
        _ => Claim::First,
    }
}
