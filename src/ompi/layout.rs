//! Sizes, offsets and constants from the headers of the Open MPI that this build is for.
//!
//! `ompi-shim/layout.h` lists them. An offset is named `<struct>_<field>`.

#![allow(non_upper_case_globals)]

include!(concat!(env!("OUT_DIR"), "/layout.rs"));

/// Fails the build unless a mirrored struct has the size and the offsets of the C one.
macro_rules! assert_layout {
    ($type:ty, $size:ident; $($field:ident: $offset:ident),* $(,)?) => {
        const _: () = {
            assert!(size_of::<$type>() == $crate::ompi::layout::$size);
            $(assert!(memoffset::offset_of!($type, $field) == $crate::ompi::layout::$offset);)*
        };
    };
}
pub(crate) use assert_layout;
