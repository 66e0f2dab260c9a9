//! Single copies: reading and writing a peer's memory through the kernel (cross memory attach).

use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use ferrule_base::LocalBuffer;
use libc::{c_ulong, iovec, pid_t};
use once_cell::sync::Lazy;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::layout::{Ptracer, View};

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

    pub fn mine() -> Self {
        let mark: &u64 = &MARK;
        Self {
            pid: std::process::id().into(),
            mark_address: std::ptr::from_ref(mark).expose_provenance() as u64,
            mark: *mark,
        }
    }
}

/// Lets the launcher's other children in, where Yama admits only a process's ancestors.
///
/// A process has one such permission and cannot read it, so setting it would narrow what another
/// component gave. The ranks of a job are alike: if a sibling that has set nothing can be read, this
/// rank needs nothing either.
pub fn admit_siblings<'a>(own: View, siblings: impl Iterator<Item = &'a SingleCopy> + Clone) {
    let mut siblings = siblings.filter(|each| each.identity.is_offered());
    let any_has_set = {
        let all = siblings.clone();
        move || all.clone().any(|it| matches!(it.view.ptracer(), Ptracer::Setting | Ptracer::Set))
    };
    let is_denied = |sibling: &SingleCopy| {
        sibling.read_mark().is_err_and(|error| error.raw_os_error() == Some(libc::EPERM))
    };
    // The sibling may set its permission between the first look and the read.
    let is_needed = any_has_set() || siblings.next().is_some_and(is_denied) || any_has_set();
    match rustix::process::getppid().filter(|parent| is_needed && !parent.is_init()) {
        Some(launcher) => {
            own.set_ptracer(Ptracer::Setting);
            // SAFETY: the call takes only numbers. It fails where Yama is not what denied the read.
            unsafe { libc::prctl(libc::PR_SET_PTRACER, launcher.as_raw_pid() as c_ulong, 0, 0, 0) };
            own.set_ptracer(Ptracer::Set);
        }
        None => own.set_ptracer(Ptracer::Kept),
    }
}

/// Why a single copy failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// One of the two buffers is not mapped with the rights that it needs.
    BadBuffer,
    /// The kernel does not reach these addresses of the peer, though the peer itself can.
    Unreachable(Range<u64>),
    /// The peer's process has ended.
    Gone,
}

/// A peer's memory.
pub struct SingleCopy {
    identity: Identity,
    view: View,
    access: AtomicU8,
}

const UNTRIED: u8 = 0;
const ALLOWED: u8 = 1;
const DENIED: u8 = 2;

type Call =
    unsafe extern "C" fn(pid_t, *const iovec, c_ulong, *const iovec, c_ulong, c_ulong) -> isize;

impl SingleCopy {
    pub fn new(identity: Identity, view: View) -> Self {
        let access = if identity.is_offered() { UNTRIED } else { DENIED };
        Self { identity, view, access: access.into() }
    }

    #[inline]
    pub fn is_allowed(&self) -> bool {
        match self.access.load(Relaxed) {
            UNTRIED => self.try_access(),
            known => known == ALLOWED,
        }
    }

    /// Ptrace rules and seccomp make the calls fail, and from another PID namespace the id leads to a
    /// process without the mark.
    #[cold]
    fn try_access(&self) -> bool {
        if !matches!(self.view.ptracer(), Ptracer::Kept | Ptracer::Set) {
            return false;
        }
        let Identity { mark_address, mark, .. } = self.identity;
        let is_allowed = self.read_mark().is_ok_and(|seen| seen == mark)
            && self.write(mark.as_bytes(), mark_address).is_ok();
        self.access.store(if is_allowed { ALLOWED } else { DENIED }, Relaxed);
        is_allowed
    }

    fn read_mark(&self) -> io::Result<u64> {
        let mut seen = 0u64;
        self.read(seen.as_mut_bytes(), self.identity.mark_address).map(|()| seen)
    }

    /// Does these `bytes` of a put or get whose first byte is at `start` in the peer.
    pub fn copy(
        &self,
        local: &mut LocalBuffer,
        bytes: Range<usize>,
        start: u64,
    ) -> Result<(), Failure> {
        let from = |start: u64| {
            start.wrapping_add(bytes.start as u64)..start.wrapping_add(bytes.end as u64)
        };
        let (here, there) = (from(local.span().address()), from(start));
        let copied = match local {
            LocalBuffer::Put(data) => self.write(&data[bytes], there.start),
            LocalBuffer::Get(buffer) => {
                self.read(buffer.room(bytes.start, bytes.len()), there.start)
            }
            LocalBuffer::Atomic(..) => unreachable!("atomics are emulated"),
        };
        copied.map_err(|error| self.explain(&error, here, there, local.source().is_some()))
    }

    #[cold]
    fn explain(
        &self,
        error: &io::Error,
        here: Range<u64>,
        there: Range<u64>,
        is_put: bool,
    ) -> Failure {
        match error.raw_os_error() {
            Some(libc::ESRCH) => Failure::Gone,
            // The kernel says the same of a driver's memory as of none at all.
            Some(libc::EFAULT) => mappings_around("self", here, !is_put)
                .and_then(|_| mappings_around(&self.identity.pid.to_string(), there, is_put))
                .map_or(Failure::BadBuffer, Failure::Unreachable),
            Some(libc::ENOMEM) => Failure::Unreachable(0..0),
            _ => {
                self.access.store(DENIED, Relaxed);
                Failure::Unreachable(0..0)
            }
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

/// The mappings of a `process` that cover `wanted`, if it can read all of that, or write it. Where
/// the kernel does not tell, it is taken to.
fn mappings_around(process: &str, wanted: Range<u64>, writes: bool) -> Option<Range<u64>> {
    let Ok(maps) = std::fs::read(format!("/proc/{process}/maps")) else { return Some(wanted) };
    let mut covered = wanted.start..wanted.start;
    for line in String::from_utf8_lossy(&maps).lines() {
        let (start, rest) = line.split_once('-')?;
        let (end, rights) = rest.split_once(' ')?;
        let mapping = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        if mapping.contains(&covered.end) && rights.starts_with(if writes { "rw" } else { "r" }) {
            covered = covered.start.min(mapping.start)..mapping.end;
            if wanted.end <= covered.end {
                return Some(covered);
            }
        }
    }
    None
}
