//! Single copies: reading and writing a peer's memory through the kernel (cross memory attach).

use std::io;

use ferrule_base::Span;
use once_cell::sync::{Lazy, OnceCell};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// A number that only this process has, at an address that it publishes.
static MARK: Lazy<u64> = Lazy::new(|| u64::from_ne_bytes(ferrule_base::random()));

/// How to find a process, and to know that it is the right one.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Identity {
    /// In the process's own namespace; 0 if it wants no single copies.
    pid: u64,
    mark_address: u64,
    mark: u64,
}

impl Identity {
    pub fn is_offered(self) -> bool {
        self.pid != 0
    }

    /// Also lets the launcher's other children in, where Yama admits only a process's ancestors.
    pub fn mine() -> Self {
        if let Some(launcher) = rustix::process::getppid().filter(|parent| !parent.is_init()) {
            // Without Yama this fails, and is not needed.
            let _ = rustix::process::set_ptracer(rustix::process::PTracer::ProcessID(launcher));
        }
        let mark: &u64 = &MARK;
        Self {
            pid: std::process::id().into(),
            mark_address: std::ptr::from_ref(mark).expose_provenance() as u64,
            mark: *mark,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Read,
    Write,
}

/// A peer's memory.
pub struct Direct {
    identity: Identity,
    allowed: OnceCell<bool>,
}

impl Direct {
    pub fn new(identity: Identity) -> Self {
        Self { identity, allowed: OnceCell::new() }
    }

    /// Finds out by trying, once. Ptrace rules and seccomp make the calls fail, and from another
    /// PID namespace the id leads to a process without the mark.
    pub fn is_allowed(&self) -> bool {
        *self.allowed.get_or_init(|| {
            let Identity { mark_address, mark, .. } = self.identity;
            let mut seen = 0u64;
            // SAFETY: the span covers `seen`, and is not used after it.
            let local = unsafe { Span::new((&raw mut seen).cast(), 8) };
            self.identity.is_offered()
                && self.copy(Way::Read, local, mark_address).is_ok()
                && local.bytes() == mark.as_bytes()
                && self.copy(Way::Write, local, mark_address).is_ok()
        })
    }

    pub fn copy(&self, way: Way, mut local: Span, mut address: u64) -> io::Result<()> {
        let call = if way == Way::Read { libc::process_vm_readv } else { libc::process_vm_writev };
        while !local.is_empty() {
            let here = libc::iovec { iov_base: local.start().cast(), iov_len: local.len() };
            let there = libc::iovec { iov_base: address as *mut _, iov_len: local.len() };
            // SAFETY: the local memory is lent to this operation; the kernel checks both ranges.
            let moved = unsafe { call(self.identity.pid as libc::pid_t, &here, 1, &there, 1, 0) };
            match usize::try_from(moved).map_err(|_| io::Error::last_os_error()) {
                Ok(0) => return Err(io::Error::from_raw_os_error(libc::EFAULT)),
                Ok(moved) => (local, address) = (local.skip(moved), address + moved as u64),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// Memory of this process that a peer asked for.
///
/// # Safety
/// The peer may reach this process directly, names a range that it was given for a put or get, and
/// has not finished that.
pub unsafe fn own_memory(address: u64, len: usize) -> Span {
    // SAFETY: the caller's promise.
    unsafe { Span::new(std::ptr::with_exposed_provenance_mut(address as usize), len) }
}
