//! The memory that the ranks of one host share for a window: a [`Control`] for each, and then their
//! data, if the window allocates it.

use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;

use ferrule_link::shm::segment::{self, Name};
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{FallocateFlags, FlockOperation, fallocate, flock};
use rustix::io::retry_on_intr;
use rustix::process::{Resource, getrlimit};

use super::lock::Control;

pub struct Segment {
    mapping: MmapRaw,
    controls: usize,
}

impl Segment {
    /// Where the data may start, behind the controls of `ranks` ranks.
    pub fn data_at(ranks: usize) -> usize {
        (ranks * size_of::<Control>()).next_multiple_of(rustix::param::page_size())
    }

    /// One that no other process maps.
    pub fn private(len: usize) -> io::Result<Self> {
        Ok(Self { mapping: MmapOptions::new().len(len).map_anon()?.into(), controls: 1 })
    }

    /// Makes an empty file. No other job sweeps it away while the result is open.
    pub fn create(name: Name) -> io::Result<File> {
        let file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(segment::path(name))?;
        retry_on_intr(|| flock(&file, FlockOperation::LockShared))?;
        Ok(file)
    }

    /// Maps the file `name`, and puts memory behind the controls and behind `own`. Each rank does
    /// so for its data, which thus lies near it.
    pub fn shared(name: Name, ranks: usize, len: usize, own: Range<usize>) -> io::Result<Self> {
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let file = OpenOptions::new().read(true).write(true).open(segment::path(name))?;
        for range in [0..Self::data_at(ranks), own].into_iter().filter(|it| !it.is_empty()) {
            let (start, len) = (range.start as u64, range.len() as u64);
            retry_on_intr(|| fallocate(&file, FallocateFlags::empty(), start, len))?;
        }
        Ok(Self { mapping: MmapOptions::new().len(len).map_raw(&file)?, controls: ranks })
    }

    /// Its exposed address.
    pub fn start(&self) -> usize {
        self.mapping.as_mut_ptr().expose_provenance()
    }

    #[inline(always)]
    pub fn control(&self, index: usize) -> &Control {
        assert!(index < self.controls);
        // SAFETY: the mapping starts with that many, on a page. They hold only atomic integers.
        unsafe { &*self.mapping.as_ptr().cast::<Control>().add(index) }
    }
}
