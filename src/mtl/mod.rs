//! The MTL: the engine's matched messages under pml/cm, on either provider.

pub mod component;
pub mod config;
mod module;
mod request;
#[cfg(feature = "system-portals")]
mod system;
