//! Device memory. An operation goes through copies on the host, and ends before its call returns.
//! A window there is refused, as its target would have to serve every access.

use std::ffi::c_void;

use ferrule_engine::window::{Action, Error, Memory, Operation, Result, Shape};

use super::component::services;
use super::operation::Local;
use super::{Module, insist};
use crate::ompi::datatype::walker;
use crate::ompi::{self, device};

const REFUSAL: &str = "ferrule: a window cannot be in device memory; give it host memory, which \
                       puts and gets reach from device buffers too";

/// # Safety
/// These are the buffers of a one-sided call.
#[cold]
pub unsafe fn holds_any(buffers: [Option<Local>; 2]) -> bool {
    // SAFETY: the caller's promise.
    let holds = |(buffer, _, datatype): Local| unsafe { device::holds_items(buffer, datatype) };
    buffers.into_iter().flatten().any(holds)
}

/// Does an operation on `rank`, whose local buffers may be of either kind.
///
/// # Safety
/// These are the arguments of a one-sided call.
#[cold]
pub unsafe fn perform(
    module: &Module,
    action: Action,
    [operand, result]: [Option<Local>; 2],
    (rank, displacement, shape): (usize, isize, Shape),
) -> Result {
    // SAFETY: the caller's promise. The driver copies host memory too.
    let open = |(buffer, count, datatype): Local| unsafe {
        device::Walker::new(walker(buffer, count as _, datatype))
    };
    let (operand, result) = (operand.map(open), result.map(open));
    let room = |data: &Option<device::Walker>| vec![0; data.as_ref().map_or(0, |it| it.size())];
    let (mut sent, mut fetched) = (room(&operand), room(&result));
    operand.map(|mut it| it.pack(&mut sent));
    // SAFETY: the vectors outlast the operation, which ends here.
    let [from, to] = [&mut sent, &mut fetched].map(|bytes| unsafe {
        Memory::new(bytes.as_mut_ptr().expose_provenance(), Shape::bytes(bytes.len()))
    });
    let to = result.is_some().then_some(to);
    module.window.start(Operation {
        action,
        operand: from,
        result: to,
        rank,
        displacement,
        shape,
    })?;
    module.window.complete_locally(rank)?;
    result.map(|mut it| it.unpack(&fetched[..shape.size().min(fetched.len())]));
    Ok(())
}

/// Whether any of the `ranks` of `comm` would have its window at `base` on a device. All ask.
///
/// # Safety
/// `comm` is live, and has that many ranks.
pub unsafe fn any_holds_window(
    comm: *mut c_void,
    ranks: usize,
    base: *const u8,
    size: usize,
) -> bool {
    let (own, mut all) = (u8::from(admit(base, size).is_err()), vec![0; ranks]);
    // SAFETY: the caller's promise, and there is a byte for each rank.
    insist(unsafe { (services().allgather)(comm, &own, 1, all.as_mut_ptr()) });
    all.contains(&1)
}

/// Fails if memory for a window is on a device.
pub fn admit(base: *const u8, size: usize) -> Result {
    if size > 0 && device::holds(base) {
        ompi::warn(REFUSAL);
        return Err(Error::Overlap);
    }
    Ok(())
}
