//! Memory that belongs to a device such as a GPU, which only the device's driver can copy.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ferrule_base::Span;
use ferrule_engine::datatype;
use ferrule_engine::tagged::LONGEST_KEPT;
use parking_lot::Mutex;

use super::handover::by_rank;
use super::messages::{RawDatatype, field};
use super::shim::{DeviceShim, shim};
use super::{fatal, layout};

static PRESENT: AtomicBool = AtomicBool::new(false);

fn services() -> &'static DeviceShim {
    shim().devices.expect("this Open MPI knows devices")
}

/// Has Open MPI tell device memory from the host's, until [`stop`].
pub fn start() {
    PRESENT.store(shim().devices.is_some_and(|devices| (devices.start)()), Relaxed);
}

pub fn stop() {
    if PRESENT.swap(false, Relaxed) {
        (services().stop)();
    }
}

/// Whether any buffer can be on a device.
#[inline(always)]
pub fn present() -> bool {
    layout::KNOWS_DEVICES != 0 && PRESENT.load(Relaxed)
}

/// Whether a byte is on a device. If one is [`present`], that costs a call of its driver.
#[inline(always)]
pub fn holds(byte: *const u8) -> bool {
    present() && (services().holds)(byte.addr())
}

/// Whether the buffer of an MPI call is on a device.
///
/// # Safety
/// `datatype` is live.
#[inline(always)]
pub unsafe fn holds_items(buffer: *const u8, datatype: RawDatatype) -> bool {
    // SAFETY: the caller's promise, and the offset comes from the headers.
    present()
        && holds(buffer.wrapping_offset(unsafe { *field(datatype, layout::datatype_true_lb) }))
}

/// # Safety
/// Both have `len` bytes, in either kind of memory, and `to` can be written.
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    if !by_rank(|| unsafe { (services().copy)(to, from, len) }) {
        fatal("ferrule: Open MPI could not copy a device buffer; check its address and size");
    }
}

/// Host memory that the driver has pinned, so that the device copies at its full speed.
struct Pinned(Option<&'static mut [u8]>);

/// The buffers that are free, and how many there are in all. They stay for good, as a program may
/// end its use of the device before it ends MPI.
static POOL: Mutex<(Vec<&'static mut [u8]>, usize)> = Mutex::new((Vec::new(), 0));

impl Pinned {
    const MOST: usize = 16;
    /// A driver wants whole pages, of whatever size.
    const ALIGNMENT: usize = 64 << 10;

    fn span(&mut self) -> Option<Span> {
        if self.0.is_none() {
            let (free, made) = &mut *POOL.lock();
            if free.is_empty() && *made < Self::MOST {
                let room = vec![0; LONGEST_KEPT + Self::ALIGNMENT].leak();
                let skip = room.as_ptr().align_offset(Self::ALIGNMENT);
                let buffer = &mut room[skip..][..LONGEST_KEPT];
                // SAFETY: the memory is never freed.
                unsafe { (services().pin)(buffer.as_mut_ptr(), buffer.len()) };
                free.push(buffer);
                *made += 1;
            }
            self.0 = free.pop();
        }
        // SAFETY: the memory lasts for good, and is this value's until it is dropped.
        self.0.as_mut().map(|buffer| unsafe { Span::new(buffer.as_mut_ptr(), buffer.len()) })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Some(buffer) = self.0.take() {
            POOL.lock().0.push(buffer);
        }
    }
}

/// Packs or unpacks data on a device, with one copy for each of its blocks.
pub struct Walker {
    items: datatype::Walker,
    pinned: Pinned,
}

impl Walker {
    /// A copy costs the driver microseconds, which only about this many bytes repay.
    pub const FRAGMENT: usize = 128 << 10;
    /// Less than this is not worth one of the few pinned buffers.
    const SHORTEST_PINNED: usize = 32 << 10;

    pub fn new(items: datatype::Walker) -> Self {
        Self { items, pinned: Pinned(None) }
    }

    pub fn size(&self) -> usize {
        self.items.size()
    }

    /// Pinned memory for the packed bytes, which is this walker's for as long as it lives.
    pub fn staging(&mut self) -> Option<Span> {
        (self.size() >= Self::SHORTEST_PINNED).then(|| by_rank(|| self.pinned.span()))?
    }

    /// Packs as much as fits, and returns how much that was.
    ///
    /// # Safety
    /// `to` has `len` bytes that can be written.
    pub unsafe fn pack_raw(&mut self, mut to: *mut u8, len: usize) -> usize {
        // SAFETY: the promises of this caller and of the items' maker. The runs add up to `len`.
        self.items.runs(len, |run, len| unsafe {
            copy(run, to, len);
            to = to.add(len);
        })
    }

    pub fn pack(&mut self, to: &mut [u8]) -> usize {
        // SAFETY: the slice can be written.
        unsafe { self.pack_raw(to.as_mut_ptr(), to.len()) }
    }

    /// Unpacks as much of `from` as there is room for, and returns how much that was.
    pub fn unpack(&mut self, mut from: &[u8]) -> usize {
        self.items.runs(from.len(), |run, len| {
            let bytes = from.split_off(..len).expect("the runs are no longer than the bytes");
            // SAFETY: the promise of the items' maker.
            unsafe { copy(bytes.as_ptr(), run, len) };
        })
    }
}
