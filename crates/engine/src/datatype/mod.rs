//! Datatypes. A [`Layout`] says where one item's bytes lie, as nested loops of blocks, and a
//! [`Walker`] packs, unpacks or visits a buffer of such items, any number of bytes at a time.

mod builder;
mod copy;
mod layout;
#[cfg(test)]
mod tests;
mod tree;
mod walker;
mod wire;

pub use builder::{BadLayout, Builder};
pub use layout::Layout;
pub use walker::Walker;
