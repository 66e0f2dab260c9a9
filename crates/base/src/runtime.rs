//! What a link needs from the process around it: names, published records and messages.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use crate::params::Source;
use crate::{PeerId, ProcName};

/// Raised whenever a frame, a record or the shared-memory layout changes.
pub const WIRE_VERSION: u16 = 4;

/// Keeps a warning of [`Runtime::warn_after`] pending.
pub type Alarm = Arc<()>;

/// The process that a link runs in. Parameters and warnings come through [`Source`].
///
/// Only a thread that may poll uses it. None of its methods calls back into a link.
pub trait Runtime: Source + Sync {
    fn me(&self) -> ProcName;

    /// Whether this thread stands in for a rank that computes. Then what only Open MPI or the
    /// launcher knows of a peer takes until that rank's next call.
    fn is_standing_in(&self) -> bool {
        false
    }

    /// The id of `name`, made at first use and never reused.
    fn peer(&self, name: ProcName) -> PeerId;

    fn name(&self, peer: PeerId) -> ProcName;

    /// The peer in words, such as "rank 3 on node7".
    fn describe(&self, peer: PeerId) -> String;

    /// A message's communicator and tag in words, where `None` is any tag.
    fn describe_envelope(&self, context: u32, tag: Option<i32>) -> String {
        format!("{}, context {context}", tag.map_or("any tag".into(), |tag| format!("tag {tag}")))
    }

    /// Whether the launcher put `peer` on this host.
    fn is_local(&self, peer: PeerId) -> bool;

    /// The ranks of this job on this host, this one included.
    fn local_size(&self) -> usize;

    /// This rank's place among those.
    fn local_rank(&self) -> usize {
        0
    }

    /// The ranks of this job.
    fn job_size(&self) -> usize;

    /// Whether no rank of this job can have closed in good order yet, as it would wait for this one.
    fn holds_back_job(&self) -> bool {
        false
    }

    /// Whether every peer has called `MPI_Finalize`, so that none will post another receive.
    fn all_are_finalizing(&self) -> bool {
        false
    }

    /// Whether the job can end well without `peer`, provided that it does not turn to it again.
    fn may_leave(&self, _peer: PeerId) -> bool {
        false
    }

    /// What the user or the site set for a parameter of btl/tcp, loaded or not. `name` is the short
    /// one, and `is_number` has to match the type that btl/tcp gives it.
    fn btl_tcp_setting(&self, _name: &str, _is_number: bool) -> Option<String> {
        None
    }

    /// Publishes a record. It reaches peers only if called while a link opens.
    fn publish(&self, key: &str, record: &[u8]);

    /// What `peer` published. It may block for the launcher, but never for the peer.
    ///
    /// A record of another [`WIRE_VERSION`] ends the job with a message.
    fn lookup(&self, peer: PeerId, key: &str) -> Option<Vec<u8>>;

    /// Prints `message` once for this host, and ends the job.
    fn fatal(&self, message: &str) -> !;

    /// Warns of `message` after `delay`, if the alarm has not been dropped by then.
    fn warn_after(&self, _delay: Duration, _message: &'static str) -> Alarm {
        Alarm::default()
    }

    /// Whether [`trace`](Self::trace) prints.
    fn is_verbose(&self) -> bool {
        false
    }

    /// Prints a line if the user asked for verbose output.
    fn trace(&self, message: &str);

    /// Has `released` called with the address and length of memory that is about to be unmapped,
    /// for the rest of the process's life. It runs inside `free` or `munmap`, on any thread, and
    /// must not allocate.
    ///
    /// Returns false if that cannot be had, or `mpi_leave_pinned` is 0: then cache nothing.
    fn watch_memory(&self, released: fn(usize, usize)) -> bool;
}
