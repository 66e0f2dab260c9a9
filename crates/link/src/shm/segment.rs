//! The files in `/dev/shm`: making, mapping and removing them.
//!
//! A file has a name only until every rank of the host has mapped it, and no descriptor is kept.
//! Its owner's mapping holds a lock on it, so a name left by a job killed while starting is
//! known by its free lock, and the next job removes it.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ferrule_base::Span;
use rustix::fs::{FallocateFlags, FlockOperation};
use rustix::io::retry_on_intr;
use rustix::process::Resource;

use super::layout::{Geometry, View};
use super::memory::Shared;

const DIRECTORY: &str = "/dev/shm";
pub const PREFIX: &str = "ferrule-";

pub type Name = [u8; 16];

pub fn path(name: Name) -> PathBuf {
    Path::new(DIRECTORY).join(format!("{PREFIX}{:032x}", u128::from_le_bytes(name)))
}

/// Equal for two processes exactly if they can open each other's files: the same kernel, the same
/// directory and the same user.
pub type Domain = [u64; 5];

/// The bytes of the directory's file system that are free.
pub fn free_space() -> io::Result<usize> {
    let space = rustix::fs::statvfs(DIRECTORY)?;
    // A tmpfs without a limit reports no blocks at all.
    Ok(if space.f_blocks == 0 { usize::MAX } else { (space.f_bavail * space.f_frsize) as usize })
}

/// The user as the kernel knows it, whatever a user namespace calls it.
fn outer_user() -> u64 {
    let inner = u64::from(rustix::process::geteuid().as_raw());
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let outer = map.lines().find_map(|line| {
        let mut numbers = line.split_whitespace().map(str::parse::<u64>);
        let (from, to, count) =
            (numbers.next()?.ok()?, numbers.next()?.ok()?, numbers.next()?.ok()?);
        (from..from + count).contains(&inner).then(|| inner - from + to)
    });
    outer.unwrap_or(inner)
}

pub fn domain() -> io::Result<Domain> {
    let directory = fs::metadata(DIRECTORY)?;
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let boot = u128::from_str_radix(&boot.trim().replace('-', ""), 16).unwrap_or(0);
    Ok([boot as u64, (boot >> 64) as u64, directory.dev(), directory.ino(), outer_user()])
}

pub struct Segment {
    pub name: Name,
    pub view: View,
}

impl Segment {
    /// Makes this rank's segment. All of it that is used from now on has memory behind it, so a
    /// full file system is an error here and never a SIGBUS later.
    pub fn create(geometry: Geometry) -> io::Result<Self> {
        let size = geometry.size() as u64;
        if rustix::process::getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < size) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let name = ferrule_base::random();
        let file = OpenOptions::new()
            .read(true)
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(path(name))?;
        let reserve =
            |size| retry_on_intr(|| rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, size));
        let fill = || {
            retry_on_intr(|| rustix::fs::flock(&file, FlockOperation::LockShared))?;
            file.set_len(size)?;
            let segment = Self::map(&file, name, geometry)?;
            prefer_this_node(segment.view.memory);
            let first = segment.view.up_to_block(geometry.first_blocks());
            reserve(first.span().len() as u64)?;
            // Before Linux 5.14, nothing can be given memory later.
            if advise(first).is_err() {
                reserve(size)?;
            }
            Ok(segment)
        };
        fill().inspect_err(|_: &io::Error| unlink(name))
    }

    pub fn open(name: Name, geometry: Geometry) -> io::Result<Self> {
        let file = OpenOptions::new().read(true).write(true).open(path(name))?;
        if !geometry.is_valid() || file.metadata()?.len() != geometry.size() as u64 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Self::map(&file, name, geometry)
    }

    fn map(file: &File, name: Name, geometry: Geometry) -> io::Result<Self> {
        let (size, rights) = (geometry.size(), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: this asks for a new mapping, which replaces nothing.
        let start = unsafe {
            libc::mmap(std::ptr::null_mut(), size, rights, libc::MAP_SHARED, file.as_raw_fd(), 0)
        };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the mapping lasts until the segment is dropped, and the link drops its segments
        // together with everything that points into them.
        let memory = unsafe { Shared::new(Span::new(start.cast(), size)) };
        Ok(Self { name, view: View { memory, geometry } })
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        let mapping = self.view.memory.span();
        // SAFETY: this is the mapping that `map` made.
        unsafe { libc::munmap(mapping.start().cast(), mapping.len()) };
    }
}

pub fn unlink(name: Name) {
    // It fails only if another rank was first.
    let _ = fs::remove_file(path(name));
}

/// Asks for a file's pages on this rank's NUMA node. They are what it polls, and would otherwise lie
/// with the sender that touches them first. A refusal costs only speed.
fn prefer_this_node(file: Shared) {
    let (pages, mut node, nothing) = (file.span(), 0u32, std::ptr::null_mut::<u32>());
    let mut nodes = [0 as libc::c_ulong; 16];
    let (bits, prefer) = (libc::c_ulong::BITS, libc::MPOL_PREFERRED as libc::c_ulong);
    // SAFETY: each call gets memory of the size that it is told, and neither changes any contents.
    unsafe {
        libc::syscall(libc::SYS_getcpu, nothing, &raw mut node, nothing);
        let Some(word) = nodes.get_mut((node / bits) as usize) else { return };
        *word = 1 << (node % bits);
        let most = nodes.len() * bits as usize;
        libc::syscall(libc::SYS_mbind, pages.start(), pages.len(), prefer, &nodes, most, 0usize);
    }
}

fn advise(pages: Shared) -> io::Result<()> {
    let pages = pages.span();
    loop {
        // SAFETY: this advice changes no contents.
        if unsafe { libc::madvise(pages.start().cast(), pages.len(), libc::MADV_POPULATE_WRITE) }
            == 0
        {
            return Ok(());
        }
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
}

/// Puts memory behind part of a segment, and maps it in. Returns false if the file system is full.
pub fn populate(ring: Shared) -> bool {
    // A kernel that lacks the call made the owner reserve everything.
    advise(ring).err().is_none_or(|error| error.raw_os_error() == Some(libc::EINVAL))
}

/// Removes the names that killed jobs left behind.
pub fn sweep() {
    // A file is locked before it has a size; one without either is young or abandoned.
    let is_old = |file: &File| {
        let Ok(about) = file.metadata() else { return false };
        let age = about.modified().ok().and_then(|time| time.elapsed().ok()).unwrap_or_default();
        about.len() > 0 || age > Duration::from_secs(600)
    };
    for entry in fs::read_dir(DIRECTORY).into_iter().flatten().flatten() {
        let suffix = entry.file_name().to_str().and_then(|name| {
            name.strip_prefix(PREFIX).and_then(|digits| u128::from_str_radix(digits, 16).ok())
        });
        if let Some(name) = suffix.map(u128::to_le_bytes)
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && let Ok(file) = File::open(path(name))
            && is_old(&file)
            && rustix::fs::flock(&file, FlockOperation::NonBlockingLockExclusive).is_ok()
        {
            unlink(name);
        }
    }
}
