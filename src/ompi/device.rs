//! Memory that belongs to a device such as a GPU, which only Open MPI's accelerator can copy.

use super::fatal;
use super::shim::shim;

/// Whether any buffer can be on a device.
pub fn present() -> bool {
    shim().has_devices.is_some_and(|has_devices| has_devices())
}

/// Whether a buffer is on a device. It costs a call of the driver.
pub fn holds(buffer: *const u8) -> bool {
    shim().on_device.is_some_and(|on_device| on_device(buffer.addr()))
}

/// # Safety
/// Both have `len` bytes, in either kind of memory, and `to` can be written.
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    if !shim().device_copy.is_some_and(|copy| unsafe { copy(to, from, len) }) {
        fatal("ferrule: Open MPI could not copy a device buffer; check its address and size");
    }
}
