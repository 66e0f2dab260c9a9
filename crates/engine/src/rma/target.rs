//! Registered memory, and the side that serves emulated operations on it.
//!
//! Every request is checked against its region's key, bounds and rights. One that has lost its
//! key may name any window, and is checked against the bounds and rights of those.

use std::cell::OnceCell;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use ferrule_base::sync::Lock;
use ferrule_base::{
    Access, Atomic, AtomicOp, Atomics, Fault, Keys, LocalBuffer, NO_KEY, PeerId, Pin,
    ReceiveBuffer, RemoteAddress, SendBuffer, Shrink, Span,
};
use ferrule_link::Link;
use ferrule_proto::rma::{ANY_WINDOW, Answer, DATA, FOUND, Range, Update};
use slab::Slab;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Step, Table, data_frame, mapping, send_answer, send_control, store_old};

struct Region {
    memory: Span,
    access: Access,
    /// If an adapter does its atomics: the address of that link, and [`Pin::remote`].
    adapter: Option<(usize, Keys)>,
    is_shared: OnceCell<bool>,
}

#[derive(Default)]
pub struct Target {
    regions: Lock<Table<Region>>,
    /// For each frame that uses a region now, what to answer afterwards: nothing after a get.
    serving: Lock<Slab<Option<(PeerId, Answer)>>>,
}

/// What a peer needs to reach registered memory.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Handle {
    key: U64,
    pinned: [U32; 4],
}

impl Handle {
    const UNPINNED: Keys = [NO_KEY; 4];
    /// Has the target look for the window that holds an address.
    pub const ANY_WINDOW: Self = Self { key: U64::new(ANY_WINDOW), pinned: [U32::new(NO_KEY); 4] };

    /// The place `address` within the registered memory.
    pub fn at(self, address: u64) -> RemoteAddress {
        let pinned = Some(self.pinned.map(U32::get)).filter(|&pinned| pinned != Self::UNPINNED);
        RemoteAddress { address, key: self.key.get(), pinned }
    }
}

/// Only windows are registered for atomics; the buffers of messages never are.
pub fn is_window(access: Access) -> bool {
    access.contains(Access::REMOTE_ATOMIC)
}

impl Region {
    fn permits(&self, range: Range, needed: Access) -> Option<Span> {
        let part = self.memory.part(range.address.get(), range.len.get());
        part.filter(|_| self.access.contains(needed))
    }

    /// [`Pin::remote`], if the adapter of `link` does the atomics here.
    fn adapter_key<L>(&self, link: &L) -> Option<Keys> {
        Some(self.adapter.filter(|&(by, _)| by == ptr::from_ref(link).addr())?.1)
    }
}

/// Registered memory.
#[derive(Debug)]
pub struct Registration {
    pub handle: Handle,
    pub pin: Option<Pin>,
}

impl Target {
    /// Opens `memory` to peers until [`deregister`]. It fails only for memory that an adapter must
    /// do atomics on and cannot pin.
    pub fn register<L: Link>(
        &self,
        link: &L,
        memory: Span,
        access: Access,
    ) -> Option<Registration> {
        let pin = link.pin(memory, access);
        let needs_pin =
            link.atomics() == Atomics::Adapter && access.contains(Access::REMOTE_ATOMIC);
        if needs_pin && pin.is_none() && !memory.is_empty() {
            return None;
        }
        let pinned = pin.map_or(Handle::UNPINNED, |pin| pin.remote);
        let adapter = needs_pin.then_some((ptr::from_ref(link).addr(), pinned));
        let key = self.regions.lock().insert(Region {
            memory,
            access,
            adapter,
            is_shared: OnceCell::new(),
        });
        Some(Registration { handle: Handle { key: key.into(), pinned: pinned.map(U32::new) }, pin })
    }

    pub fn deregister<L: Link>(&self, link: &L, registration: Registration) {
        self.regions.lock().remove(registration.handle.key.get());
        if let Some(pin) = registration.pin {
            link.unpin(pin);
        }
    }

    /// The way to a `word` of this process, if its peers update that through the adapter, so that this
    /// process has to as well. Those that have mapped a window use their processors instead.
    pub fn adapter_handle<L: Link>(&self, link: &L, word: Span) -> Option<Handle> {
        // An adapter refuses an unaligned word, to peers too.
        if link.atomics() != Atomics::Adapter || !word.address().is_multiple_of(8) {
            return None;
        }
        self.regions.lock().iter().find_map(|(key, region)| {
            let pinned = region.adapter_key(link)?;
            region.memory.part(word.address(), word.len() as u64)?;
            let is_shared =
                region.is_shared.get_or_init(|| mapping::is_shared_window(word.address()));
            (!is_shared).then(|| Handle { key: key.into(), pinned: pinned.map(U32::new) })
        })
    }

    fn permitted(&self, range: Range, needed: Access) -> Option<Span> {
        let mut regions = self.regions.lock();
        if range.key != ANY_WINDOW {
            return regions.get_mut(range.key.get())?.permits(range, needed);
        }
        let mut windows = regions.iter().filter(|(_, region)| is_window(region.access));
        windows.find_map(|(_, window)| window.permits(range, needed))
    }

    /// Tells the origin of an atomic, which has lost its key, the one that this adapter wants.
    pub(super) fn find<L: Link>(&self, link: &L, from: PeerId, word: Range) {
        let key = self.regions.lock().iter().find_map(|(_, region)| {
            region.permits(word, Access::REMOTE_ATOMIC).and(region.adapter_key(link))
        });
        // A link that does atomics has one port, and so one key.
        let key = key.map(|key| key[0].into());
        send_control(link, from, FOUND, &Answer::new(word.operation, key));
    }

    pub(super) fn put(&self, from: PeerId, range: Range, len: usize) -> ReceiveBuffer {
        let buffer =
            self.permitted(range, Access::REMOTE_WRITE).filter(|buffer| buffer.len() == len);
        let answer = Answer::new(range.operation, buffer.map(|_| 0));
        let step = Step::Target(self.serving.lock().insert(Some((from, answer))));
        // SAFETY: the region has this right, and its owner keeps it while peers use it.
        unsafe { ReceiveBuffer::new(buffer.unwrap_or(Span::EMPTY), step.token()) }
    }

    pub(super) fn get<L: Link>(&self, link: &L, from: PeerId, range: Range) {
        let data = self.permitted(range, Access::REMOTE_READ);
        let answer = Answer::new(range.operation, data.map(|_| 0));
        let Some(data) = data else { return send_answer(link, from, &answer) };
        let step = Step::Target(self.serving.lock().insert(None));
        // SAFETY: the region has this right, and its owner keeps it while peers use it.
        link.send(
            from,
            data_frame(DATA, answer.as_bytes(), unsafe { SendBuffer::new(data, step.token()) }),
        );
    }

    pub(super) fn update<L: Link>(&self, link: &L, from: PeerId, update: Update) {
        let word = self.permitted(update.word, Access::REMOTE_ATOMIC);
        // SAFETY: the region has this right, and its owner keeps it while peers use it.
        let old =
            word.zip(update.atomic()).and_then(|(word, atomic)| unsafe { apply(word, atomic) });
        send_answer(link, from, &Answer::new(update.word.operation, old));
    }

    pub(super) fn released<L: Link>(&self, link: &L, index: usize, outcome: Result<(), Fault>) {
        let mut serving = self.serving.lock();
        let owed = serving.remove(index);
        serving.shrink_after_flood();
        drop(serving);
        if let (Some((peer, answer)), Ok(())) = (owed, outcome) {
            send_answer(link, peer, &answer);
        }
    }
}

/// Does an operation at once, on a `target` within this process.
///
/// # Safety
/// `target` is as long as `local`, and stays mapped, with the rights needed, for the call.
pub unsafe fn perform(local: &mut LocalBuffer, target: Span) {
    // SAFETY: the caller's promise.
    unsafe {
        match local {
            LocalBuffer::Put(data) => target.write(data),
            LocalBuffer::Get(buffer) => buffer.store(0, target.bytes()),
            LocalBuffer::Atomic(atomic, old) => {
                store_old(old, apply(target, *atomic).expect("4 or 8 bytes"))
            }
        }
    }
}

/// Uses real atomic instructions, because ranks of this host may update the word directly.
///
/// # Safety
/// `word` stays writable for the call.
unsafe fn apply(word: Span, Atomic { op, operand, compare }: Atomic) -> Option<u64> {
    macro_rules! apply_as {
        ($atomic:ty, $int:ty) => {{
            // SAFETY: the word is registered for atomics, and its width and alignment were checked.
            let word = unsafe { <$atomic>::from_ptr(word.start().cast()) };
            let operand = operand as $int;
            match op {
                AtomicOp::Add => word.fetch_add(operand, SeqCst),
                AtomicOp::And => word.fetch_and(operand, SeqCst),
                AtomicOp::Or => word.fetch_or(operand, SeqCst),
                AtomicOp::Xor => word.fetch_xor(operand, SeqCst),
                AtomicOp::Swap => word.swap(operand, SeqCst),
                AtomicOp::CompareSwap => word
                    .compare_exchange(compare as $int, operand, SeqCst, SeqCst)
                    .unwrap_or_else(|old| old),
            }
        }};
    }
    match (word.len(), word.address().is_multiple_of(word.len() as u64)) {
        (4, true) => Some(apply_as!(AtomicU32, u32).into()),
        (8, true) => Some(apply_as!(AtomicU64, u64)),
        // SAFETY: the caller's promise.
        (4 | 8, false) => Some(unsafe { apply_unaligned(word, Atomic { op, operand, compare }) }),
        _ => None,
    }
}

/// A processor has no atomics for such a word, so this process updates it under a lock.
///
/// # Safety
/// As for [`apply`].
#[cold]
unsafe fn apply_unaligned(word: Span, atomic: Atomic) -> u64 {
    static UNALIGNED: Lock<()> = Lock::new(());
    let _guard = UNALIGNED.lock();
    let mut copy = 0u64;
    // SAFETY: the caller's promise. The new span covers part of `copy` and is not used after it.
    unsafe {
        let aligned = Span::new((&raw mut copy).cast(), word.len());
        aligned.write(word.bytes());
        let old = apply(aligned, atomic).expect("the copy is aligned");
        word.write(aligned.bytes());
        old
    }
}
