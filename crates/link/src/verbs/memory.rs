//! Registered memory, and the locked-memory limit that it counts against.

use std::ops::Range;
use std::sync::Arc;
use std::{fmt, io, ptr};

use ferrule_base::{Access, Span};
use rdma_sys::*;
use rustix::process::{Resource, getrlimit};

use super::{Error, Handle, Port, Protocol, Sge};

pub fn page_size() -> usize {
    // SAFETY: a plain query.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The bytes that this process may pin, or `None` if nothing limits it.
pub fn locked_memory_limit() -> Option<usize> {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let limit = getrlimit(Resource::Memlock).current?;
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let status = read("/proc/self/status");
    let held = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let held = held.and_then(|bits| u64::from_str_radix(bits.trim(), 16).ok()).unwrap_or(0);
    // The capability counts only in the first user namespace, which maps every user id.
    let exempt = held & CAP_IPC_LOCK != 0 && read("/proc/self/uid_map").contains("4294967295");
    (!exempt).then_some(limit as usize)
}

/// Memory could not be registered. Its text gives the limit, the need and the remedy.
#[derive(Debug)]
pub struct PinError {
    /// The bytes asked for. A caller that knows its whole need may put that here.
    pub need: usize,
    pub cause: Error,
}

impl PinError {
    /// For a caller that sees beforehand that `need` bytes exceed the limit.
    pub fn over_limit(need: usize) -> Self {
        let cause = io::Error::from_raw_os_error(libc::ENOMEM);
        Self { need, cause: Error { call: "ibv_reg_mr", cause } }
    }

    /// Whether releasing other registrations might help.
    pub fn is_shortage(&self) -> bool {
        self.cause.is_shortage()
    }
}

impl fmt::Display for PinError {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let need = self.need.div_ceil(1024);
        match locked_memory_limit().filter(|_| self.is_shortage()) {
            Some(limit) => write!(
                out,
                "cannot pin {need} KiB, as the locked-memory limit is {} KiB in all; \
                 raise `ulimit -l` for the ranks (memlock in /etc/security/limits.conf)",
                limit / 1024
            ),
            None => write!(out, "cannot pin {need} KiB: {}", self.cause),
        }
    }
}

/// A registration of memory that belongs to someone else.
pub struct Region {
    handle: Handle<ibv_mr>,
    pub lkey: u32,
    pub rkey: u32,
    _port: Arc<Port>,
}

impl Region {
    /// With no right to write in `access`, the memory may be read-only. The bus may reorder the
    /// writes to a `relaxed` region, so nobody may look at it before a completion.
    pub fn new(
        port: &Arc<Port>,
        memory: Range<usize>,
        access: Access,
        relaxed: bool,
    ) -> Result<Self, PinError> {
        use ibv_access_flags as Flag;
        let written = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        // On iWARP the answer to a read arrives as a remote write.
        let sink = if port.record.is(Protocol::Iwarp) { written } else { Access::REMOTE_WRITE };
        let atomic = if port.caps.atomics { Access::REMOTE_ATOMIC } else { Access::empty() };
        let flags = [
            (written, Flag::IBV_ACCESS_LOCAL_WRITE),
            (sink, Flag::IBV_ACCESS_REMOTE_WRITE),
            (Access::REMOTE_READ, Flag::IBV_ACCESS_REMOTE_READ),
            (atomic, Flag::IBV_ACCESS_REMOTE_ATOMIC),
        ];
        let flags =
            flags.iter().filter(|it| access.intersects(it.0)).fold(0, |all, it| all | it.1.0);
        // A kernel or driver that does not know this flag ignores it.
        let flags = flags | if relaxed { Flag::IBV_ACCESS_RELAXED_ORDERING.0 } else { 0 };
        let (start, len) = (memory.start, memory.len());
        // SAFETY: the kernel checks the range, and holds its pages while it is registered.
        let raw = unsafe {
            ibv_reg_mr_iova2(port.domain.raw(), start as *mut _, len, start as u64, flags)
        };
        let handle = Handle::new("ibv_reg_mr", raw)
            .map_err(|cause| PinError { need: memory.len(), cause })?;
        // libibverbs skips this for an address that it still counts from a range that was unmapped
        // while registered. Only kernels that do not copy pinned pages at a fork need it.
        // SAFETY: this is advice only, on pages that were just pinned.
        unsafe {
            if ibv_is_fork_initialized() == IBV_FORK_ENABLED {
                libc::madvise(memory.start as *mut _, memory.len(), libc::MADV_DONTFORK);
            }
        }
        // SAFETY: the call succeeded.
        let (lkey, rkey) = unsafe { ((*raw).lkey, (*raw).rkey) };
        Ok(Self { handle, lkey, rkey, _port: port.clone() })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the region is live. Only a memory window could make this fail, and none is made.
        unsafe { ibv_dereg_mr(self.handle.raw()) };
    }
}

struct Mapping(Span);

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `Buffers` mapped exactly this range, and has dropped its region.
        unsafe { libc::munmap(self.0.start().cast(), self.0.len()) };
    }
}

/// Equal buffers in one registered mapping, zeroed and aligned to 64 bytes.
///
/// Its owner keeps it until no queue holds, and no code uses, a span of it.
pub struct Buffers {
    region: Region,
    mapping: Mapping,
    size: usize,
    stride: usize,
    count: usize,
}

impl Buffers {
    /// The bytes that `count` buffers of `size` bytes pin.
    pub fn footprint(count: usize, size: usize) -> usize {
        (count * size.next_multiple_of(64)).next_multiple_of(page_size())
    }

    /// The adapter may always write to them; `remote` says what peers may do.
    pub fn new(
        port: &Arc<Port>,
        count: usize,
        size: usize,
        remote: Access,
    ) -> Result<Self, PinError> {
        let need = Self::footprint(count, size);
        let (rights, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new mapping at an address of the kernel's choice.
        let start = unsafe { libc::mmap(ptr::null_mut(), need, rights, kind, -1, 0) };
        if start == libc::MAP_FAILED {
            let cause = Error { call: "mmap", cause: io::Error::last_os_error() };
            return Err(PinError { need, cause });
        }
        // SAFETY: the range was just mapped. A child has no use for it, and would have to copy it.
        let mapping = Mapping(unsafe {
            libc::madvise(start, need, libc::MADV_DONTFORK);
            Span::new(start.cast(), need)
        });
        let region = Region::new(
            port,
            start.addr()..start.addr() + need,
            remote | Access::LOCAL_WRITE,
            false,
        )?;
        Ok(Self { region, mapping, size, stride: size.next_multiple_of(64), count })
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.count
    }

    /// The bytes in each buffer.
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn pinned(&self) -> usize {
        self.mapping.0.len()
    }

    #[inline(always)]
    pub fn region(&self) -> &Region {
        &self.region
    }

    #[inline(always)]
    pub fn span(&self, index: usize) -> Span {
        assert!(index < self.count);
        // SAFETY: the mapping holds `count` strides, and none is shorter than a buffer.
        unsafe { Span::new(self.mapping.0.start().add(index * self.stride), self.size) }
    }

    /// The first `len` bytes of a buffer, for a work request.
    #[inline(always)]
    pub fn sge(&self, index: usize, len: usize) -> Sge {
        Sge::new(self.span(index).take(len), self.region.lkey)
    }

    /// The bytes of a buffer that is in no queue.
    #[inline(always)]
    pub fn bytes_mut(&mut self, index: usize) -> &mut [u8] {
        let span = self.span(index);
        // SAFETY: the span lies in the mapping, which `self` owns and lends exclusively.
        unsafe { std::slice::from_raw_parts_mut(span.start(), span.len()) }
    }
}
