//! The component `mvapi`.

use super::{Setup, Standard};
use crate::component::Component;
use crate::node::Options;
use crate::params::Owner;

pub const COMPONENT: Component =
    Component { owner: Owner::MVAPI, tables: &[Standard::TABLE, Options::TABLE], stats: &[] };

pub(super) fn add_modules(_: &mut Setup) -> Result<(), String> {
    Err("this build has no verbs link".into())
}
