//! Single copies: reading and writing a peer's memory through the kernel (cross memory attach).

use std::io;
use std::ops::Range;

use ferrule_base::{LocalBuffer, Span};
use libc::{c_ulong, iovec, pid_t};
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
            let mut seen = [0; 8];
            self.identity.is_offered()
                && self.read(&mut seen, mark_address).is_ok()
                && seen == mark.to_ne_bytes()
                && self.write(&seen, mark_address).is_ok()
        })
    }

    /// Does these `bytes` of a put or get whose first byte is at `start` in the peer.
    pub fn copy(&self, local: &mut LocalBuffer, bytes: Range<usize>, start: u64) -> io::Result<()> {
        let address = start.wrapping_add(bytes.start as u64);
        match local {
            LocalBuffer::Put(data) => self.write(&data[bytes], address),
            LocalBuffer::Get(buffer) => self.read(buffer.room(bytes.start, bytes.len()), address),
            LocalBuffer::Atomic(..) => unreachable!("atomics are emulated"),
        }
    }

    fn read(&self, into: &mut [u8], address: u64) -> io::Result<()> {
        // SAFETY: the call writes the slice.
        unsafe { self.call(libc::process_vm_readv, into.as_mut_ptr(), into.len(), address) }
    }

    fn write(&self, data: &[u8], address: u64) -> io::Result<()> {
        // SAFETY: the call only reads the slice.
        unsafe { self.call(libc::process_vm_writev, data.as_ptr().cast_mut(), data.len(), address) }
    }

    /// # Safety
    /// `call` may use the `len` bytes at `local`.
    unsafe fn call(&self, call: Call, local: *mut u8, len: usize, address: u64) -> io::Result<()> {
        let mut done = 0;
        while done < len {
            let rest = |start: *mut u8| iovec {
                iov_base: start.wrapping_add(done).cast(),
                iov_len: len - done,
            };
            let (here, there) = (rest(local), rest(address as *mut u8));
            // SAFETY: the caller's promise; the kernel checks both ranges.
            let moved = unsafe { call(self.identity.pid as pid_t, &here, 1, &there, 1, 0) };
            match usize::try_from(moved).map_err(|_| io::Error::last_os_error()) {
                Ok(0) => return Err(io::Error::from_raw_os_error(libc::EFAULT)),
                Ok(moved) => done += moved,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

type Call =
    unsafe extern "C" fn(pid_t, *const iovec, c_ulong, *const iovec, c_ulong, c_ulong) -> isize;

/// Memory of this process that a peer asked for.
///
/// # Safety
/// The peer may reach this process directly, names a range that it was given for a put or get, and
/// has not finished that.
pub unsafe fn own_memory(address: u64, len: usize) -> Span {
    // SAFETY: the caller's promise.
    unsafe { Span::new(std::ptr::with_exposed_provenance_mut(address as usize), len) }
}
