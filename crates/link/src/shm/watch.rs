//! Noticing that a neighbour's process has ended without closing its link.
//!
//! A launcher usually ends the job first, but not where a wrapper script outlives its rank. Each
//! segment bears its owner's process id until the owner closes; an id that is still there and
//! names no running process is the evidence. Ranks in another PID namespace cannot be watched.

#![forbid(unsafe_code)]

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open, test_kill_process};

use super::layout::View;

const INTERVAL: Duration = Duration::from_secs(1);

/// The inode number of this process's PID namespace, or 0 if that cannot be told.
pub fn namespace() -> u32 {
    std::fs::metadata("/proc/self/ns/pid").map_or(0, |about| about.ino() as u32)
}

/// Marks `own` as the segment of a running process.
pub fn sign_in(own: View) {
    own.set_owner(u64::from(namespace()) << 32 | u64::from(std::process::id()));
}

/// From now on, this process may end without being missed.
pub fn sign_out(own: View) {
    own.set_owner(0);
}

#[derive(Clone, Copy)]
pub(super) struct Watch {
    namespace: u32,
    due: Instant,
}

impl Watch {
    pub fn new() -> Self {
        Self { namespace: namespace(), due: Instant::now() + INTERVAL }
    }

    /// A copy, if it is time for another look at the neighbours.
    pub fn if_due(&mut self, now: Instant) -> Option<Self> {
        (now >= self.due).then(|| {
            self.due = now + INTERVAL;
            *self
        })
    }

    pub fn has_vanished(&self, segment: View) -> bool {
        let owner = segment.owner();
        let visible = self.namespace != 0 && (owner >> 32) as u32 == self.namespace;
        let pid = Pid::from_raw(owner as i32 & i32::MAX).filter(|_| visible);
        // The second look tells a death from an orderly end since the first.
        pid.is_some_and(has_ended) && segment.owner() != 0
    }
}

/// A process that nobody has reaped still takes signals, but its descriptor is readable.
fn has_ended(pid: Pid) -> bool {
    match pidfd_open(pid, PidfdFlags::empty()) {
        Ok(process) => {
            poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
        }
        Err(_) => test_kill_process(pid) == Err(Errno::SRCH),
    }
}
