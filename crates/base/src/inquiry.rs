//! How `ferrule-info` asks a running rank what it waits for.
//!
//! It makes an empty file in the rank's `/dev/shm`. A rank that polls looks for that a few times a
//! second, and writes its answer into it. So a rank needs no descriptor, signal or thread for this.

#![forbid(unsafe_code)]

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// Ends a whole answer.
pub const END: char = '\0';

/// The question for the process with this directory in `/proc`, relative to that process's root.
pub fn question(process: &Path) -> Option<PathBuf> {
    let namespace = fs::metadata(process.join("ns/pid")).ok()?.ino();
    let status = fs::read_to_string(process.join("status")).ok()?;
    let ids = status.lines().find_map(|line| line.strip_prefix("NStgid:"))?;
    Some(format!("dev/shm/ferrule-ask-{namespace}-{}", ids.split_whitespace().last()?).into())
}

/// Answers the question at `path`, if this user has asked it. `state` may decline for now.
pub fn answer(path: &Path, state: impl FnOnce() -> Option<String>) {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let Ok(mut file) = OpenOptions::new().write(true).custom_flags(flags).open(path) else {
        return;
    };
    let me = rustix::process::geteuid().as_raw();
    let is_open = |it: fs::Metadata| it.is_file() && it.uid() == me && it.len() == 0;
    if file.metadata().is_ok_and(is_open)
        && let Some(state) = state()
    {
        // The asker reports a rank that does not answer.
        let _ = file.write_all(format!("{state}{END}").as_bytes());
    }
}
