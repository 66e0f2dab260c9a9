//! mvapi and ofud in a build without verbs, where naming one ends the job with the reason.

#![forbid(unsafe_code)]

macro_rules! absent {
    ($name:ident, $owner:ident) => {
        pub mod $name {
            use crate::btl::{Setup, Standard};
            use crate::component::Component;
            use crate::worker::Options;
            use ferrule_base::params::Owner;

            pub const COMPONENT: Component = Component {
                owner: Owner::$owner,
                tables: &[Standard::TABLE, Options::TABLE],
                stats: &[],
            };

            pub(in crate::btl) fn add_modules(_: &mut Setup) -> Result<(), String> {
                Err(format!(
                    "this Ferrule was built with VERBS=0; build it again without, or leave {} out",
                    COMPONENT.owner.component
                ))
            }
        }
    };
}

absent!(mvapi, MVAPI);
absent!(ofud, OFUD);
