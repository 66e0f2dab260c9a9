//! A link's private threads.

use std::thread::{Builder, JoinHandle};
use std::{io, mem, panic, process, ptr};

/// Starts a thread that takes no signals but its own faults, and whose panic ends the process.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let builder = Builder::new().name(name.into()).stack_size(256 << 10);
    let run = || {
        if panic::catch_unwind(panic::AssertUnwindSafe(work)).is_err() {
            process::abort();
        }
    };
    // SAFETY: both sets are valid, and this thread gets its own mask back once the new thread
    // has inherited the full one.
    unsafe {
        let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        // A fault that is blocked kills the process without Open MPI's backtrace.
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE] {
            libc::sigdelset(&mut all, fault);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let thread = builder.spawn(run);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        thread
    }
}
