//! Takes the frames and tokens of [`Channel::Mtl`](ferrule_base::Channel::Mtl) to the built-in
//! provider, with the MTL as the taker of its events. They are dropped if no such MTL runs.

use std::ptr;

use ferrule_base::sync::Published;
use ferrule_base::{Fault, Landing, PeerId};

use super::Mtl;
use crate::portals::builtin::Builtin;

type Running = Mtl<Builtin>;

static RUNNING: Published<Running> = Published::null();

pub(super) fn deliver_to(mtl: Option<&'static Running>) {
    RUNNING.set(mtl.map_or(ptr::null(), ptr::from_ref));
}

#[inline(always)]
fn running() -> Option<&'static Running> {
    // SAFETY: `deliver_to` stored null or a static reference.
    unsafe { RUNNING.get().as_ref() }
}

/// Whether the MTL runs on the links.
pub fn are_taken() -> bool {
    running().is_some()
}

#[inline(always)]
pub fn message(from: PeerId, tag: u8, bytes: &[u8]) {
    if let Some(mtl) = running() {
        mtl.provider.message(from, tag, bytes, mtl);
    }
}

pub fn place(from: PeerId, tag: u8, head: &[u8], len: usize) -> Landing {
    running().map_or(Landing::DISCARD, |mtl| mtl.provider.place(from, tag, head, len, mtl))
}

pub fn done(token: usize, outcome: Result<(), Fault>) {
    if let Some(mtl) = running() {
        mtl.provider.done(token, outcome, mtl);
    }
}

pub fn dump() -> String {
    running().map(|mtl| mtl.provider.dump()).unwrap_or_default()
}
