//! The [`Layout`] of each of Open MPI's datatypes, read from its description on first use.
//!
//! Such a type is given a class of its own, which holds the layout and whose destructor gives it
//! back. So a lookup is two loads, and a new type at an old address starts afresh. A datatype's
//! `pml_data` would not do: it belongs to whichever PML runs, and nothing reports its end.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicPtr, Ordering};

use ferrule_engine::datatype::{BadLayout, Builder, Layout, Walker};

use super::messages::{RawDatatype, field};
use super::shim::shim;
use super::{entry, fatal, layout};

const _: () = assert!(layout::ELEMENTS_USED_SIZE == 8 && layout::ELEMENT_BLOCKLEN_SIZE == 8);
const _: () = assert!(layout::ELEMENT_COUNT_SIZE == 4 && layout::LOOP_COUNT_SIZE == 4);

type Destructor = Option<unsafe extern "C" fn(object: *mut c_void)>;

/// Those of every [`Class`], by which it is also known.
static DESTRUCTORS: [Destructor; 2] = [Some(destruct), None];

#[repr(C)]
struct Class {
    /// A copy of `original`, an `opal_class_t`, but for its destructors.
    head: MaybeUninit<[usize; layout::CLASS_SIZE / 8]>,
    original: *mut c_void,
    layout: Layout,
}

/// The layout of an `ompi_datatype_t`. A clone of it outlives the type.
///
/// # Safety
/// The type is committed, and lives as long as the reference.
#[inline(always)]
pub unsafe fn layout_of<'a>(datatype: RawDatatype) -> &'a Layout {
    // SAFETY: the caller's promise. Only a `Class` has these destructors, and it lasts as its type.
    unsafe {
        // Pairs with the Release in `adopt`.
        let mut class = class_of(datatype).load(Ordering::Acquire);
        if *destructors(class) != DESTRUCTORS.as_ptr() {
            class = adopt(datatype, class);
        }
        &(*class.cast::<Class>()).layout
    }
}

/// A walker at the start of `count` items.
///
/// # Safety
/// The arguments are those of an MPI call, and the result is used only until that
/// operation ends. The datatype need not last.
#[inline(always)]
pub unsafe fn walker(buffer: *mut u8, count: usize, datatype: RawDatatype) -> Walker {
    // SAFETY: the caller's promise, under which MPI leaves the buffer to the operation.
    unsafe { Walker::new(buffer, count, layout_of(datatype).clone()) }
}

/// # Safety
/// `object` is an `opal_object_t` that lives as long as the reference.
#[inline(always)]
unsafe fn class_of<'a>(object: *const c_void) -> &'a AtomicPtr<c_void> {
    // SAFETY: the caller's promise. Open MPI writes the field only when it constructs the object.
    unsafe { AtomicPtr::from_ptr(field(object, layout::object_class)) }
}

/// # Safety
/// `class` is an `opal_class_t`.
#[inline(always)]
unsafe fn destructors(class: *mut c_void) -> *mut *const Destructor {
    // SAFETY: the caller's promise, and the offset comes from the headers.
    unsafe { field(class, layout::class_destructors) }
}

/// Gives a type its [`Class`], unless another thread is quicker, and returns that.
///
/// # Safety
/// The type is committed and live, and had the class `original`.
#[cold]
unsafe fn adopt(datatype: RawDatatype, original: *mut c_void) -> *mut c_void {
    // SAFETY: the caller's promise. The box is shared only once the exchange has succeeded.
    unsafe {
        let layout = flatten(datatype).unwrap_or_else(|fault| fatal(&format!("ferrule: {fault}")));
        let head = original.cast::<MaybeUninit<_>>().read();
        let class = Box::into_raw(Box::new(Class { head, original, layout }));
        *destructors(class.cast()) = DESTRUCTORS.as_ptr();
        let slot = class_of(datatype);
        if slot
            .compare_exchange(original, class.cast(), Ordering::Release, Ordering::Relaxed)
            .is_err()
        {
            drop(Box::from_raw(class));
        }
        slot.load(Ordering::Acquire)
    }
}

/// # Safety
/// `datatype` has a [`Class`], and its last reference is gone.
unsafe extern "C" fn destruct(datatype: *mut c_void) {
    // SAFETY: the caller's promise, and a class's destructors end with NULL. They run first, as
    // they call the program's attribute functions, which may still use the type.
    entry(|| unsafe {
        let class = class_of(datatype).load(Ordering::Acquire).cast::<Class>();
        let mut next = *destructors((*class).original);
        while let Some(destructor) = *next {
            destructor(datatype);
            next = next.add(1);
        }
        // A predefined type is used again when MPI starts again.
        class_of(datatype).store(Box::from_raw(class).original, Ordering::Relaxed);
    });
}

/// Reads the description as it was built. [`Builder`] does the work of Open MPI's optimiser.
///
/// # Safety
/// The type is committed and live.
unsafe fn flatten(datatype: RawDatatype) -> Result<Layout, BadLayout> {
    let mut builder = Builder::default();
    // SAFETY: the caller's promise, and the offsets come from the headers. A description has as
    // many elements as it says, and each is of a kind that indexes the basic types.
    unsafe {
        let size_of = |datatype| *field::<usize>(datatype, layout::datatype_size);
        let bound = |offset| *field::<isize>(datatype, offset);
        let flags = usize::from(*field::<u16>(datatype, layout::datatype_flags));
        if flags & layout::DATATYPE_CONTIGUOUS != 0 || size_of(datatype) == 0 {
            builder.blocks(bound(layout::datatype_true_lb), size_of(datatype), 1, 0);
        } else {
            let elements = *field::<*const c_void>(datatype, layout::datatype_elements);
            for index in 0..*field::<usize>(datatype, layout::datatype_elements_used) {
                let element = elements.byte_add(index * layout::ELEMENT_SIZE);
                let count = |offset| *field::<u32>(element, offset) as usize;
                let bytes = |offset| *field::<isize>(element, offset);
                match usize::from(*field::<u16>(element, layout::element_kind)) {
                    layout::ELEMENT_LOOP => {
                        builder.begin(count(layout::loop_count), bytes(layout::loop_extent))
                    }
                    layout::ELEMENT_END_LOOP => builder.end(),
                    basic => builder.blocks(
                        bytes(layout::element_disp),
                        *field::<usize>(element, layout::element_blocklen)
                            * size_of(*shim().basic_types.add(basic)),
                        count(layout::element_count),
                        bytes(layout::element_extent),
                    ),
                };
            }
        }
        let layout = builder.finish(bound(layout::datatype_ub) - bound(layout::datatype_lb))?;
        (layout.size() == size_of(datatype)).then_some(layout).ok_or(BadLayout::Malformed)
    }
}
