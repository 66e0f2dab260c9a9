//! A model of `src/primitives.rs`.
//!
//! Loom's objects cannot be made by a `const fn`, and last for one execution. So an execution
//! starts with a stock of them, and each atomic or mutex gets one by its address.

use std::cell::{Cell, RefCell};
use std::ptr;
use std::sync::atomic::Ordering::{self, Relaxed};
use std::time::Duration;

use loom::sync::atomic::AtomicUsize as Word;
pub use loom::thread::{yield_now, yield_now as spin_loop};

use super::explore::granted;

#[derive(Default)]
pub struct Stock {
    addresses: RefCell<Vec<usize>>,
    objects: [(Word, loom::sync::Mutex<()>); 8],
}

thread_local!(static STOCK: Cell<Option<&'static Stock>> = const { Cell::new(None) });

impl Stock {
    /// Comes first in a scenario.
    pub fn up() {
        STOCK.set(Some(Box::leak(Box::default())));
    }

    fn of<T>(user: &T) -> &'static (Word, loom::sync::Mutex<()>) {
        let (stock, address) = (STOCK.get().expect("there is a stock"), ptr::from_ref(user).addr());
        let mut addresses = stock.addresses.borrow_mut();
        if !addresses.contains(&address) {
            addresses.push(address);
        }
        &stock.objects[addresses.iter().take_while(|&&other| other != address).count()]
    }
}

pub trait Bits: Copy {
    fn bits(self) -> usize;
    fn from_bits(bits: usize) -> Self;
}

macro_rules! bits {
    ($($type:ty $([$of:ident])?: $from:expr;)*) => {$(
        impl<$($of)?> Bits for $type {
            fn bits(self) -> usize {
                self as usize
            }

            fn from_bits(bits: usize) -> Self {
                $from(bits)
            }
        }
    )*};
}

bits! {
    bool: |bits| bits != 0;
    u32: |bits| bits as u32;
    usize: |bits| bits;
    *mut T [T]: ptr::with_exposed_provenance_mut;
}

/// Holds its first value. Its word, which starts at 0, holds the distance from that.
#[derive(Default)]
pub struct Atomic<T>(T);

// SAFETY: the field never changes.
unsafe impl<T> Sync for Atomic<T> {}

pub type AtomicBool = Atomic<bool>;
pub type AtomicU32 = Atomic<u32>;
pub type AtomicUsize = Atomic<usize>;
pub type AtomicPtr<T> = Atomic<*mut T>;

impl<T: Bits> Atomic<T> {
    pub const fn new(value: T) -> Self {
        Self(value)
    }

    fn word(&self) -> &Word {
        &Stock::of(self).0
    }

    fn distance(&self, value: T) -> usize {
        value.bits().wrapping_sub(self.0.bits())
    }

    fn value(&self, distance: usize) -> T {
        T::from_bits(distance.wrapping_add(self.0.bits()))
    }

    #[track_caller]
    pub fn load(&self, order: Ordering) -> T {
        self.value(self.word().load(granted(order)))
    }

    #[track_caller]
    pub fn store(&self, value: T, order: Ordering) {
        // A guard is dropped after its scenario has failed, when loom serves nobody.
        if !std::thread::panicking() {
            self.word().store(self.distance(value), granted(order));
        }
    }

    /// One that changes nothing only reads. Loom would let its write hide a later plain store.
    #[track_caller]
    pub fn swap(&self, value: T, order: Ordering) -> T {
        let change = |now: T| (now.bits() != value.bits()).then_some(value);
        self.try_update(order, Relaxed, change).unwrap_or_else(|same| same)
    }

    #[track_caller]
    pub fn fetch_add(&self, value: T, order: Ordering) -> T {
        self.value(self.word().fetch_add(value.bits(), granted(order)))
    }

    #[track_caller]
    pub fn fetch_sub(&self, value: T, order: Ordering) -> T {
        self.value(self.word().fetch_sub(value.bits(), granted(order)))
    }

    #[track_caller]
    pub fn compare_exchange(&self, old: T, new: T, set: Ordering, get: Ordering) -> Result<T, T> {
        self.try_update(set, get, |now| (now.bits() == old.bits()).then_some(new))
    }

    #[track_caller]
    pub fn try_update(
        &self,
        set: Ordering,
        get: Ordering,
        change: impl Fn(T) -> Option<T>,
    ) -> Result<T, T> {
        let set = granted(set);
        let get = if set == Relaxed { Relaxed } else { get };
        let change = |old| change(self.value(old)).map(|new| self.distance(new));
        let old = self.word().fetch_update(set, get, change);
        old.map(|old| self.value(old)).map_err(|old| self.value(old))
    }
}

/// The byte gives it an address of its own.
pub struct Mutex<T>(T, u8);

impl Mutex<()> {
    pub const fn new((): ()) -> Self {
        Self((), 0)
    }

    pub fn lock(&self) -> loom::sync::MutexGuard<'static, ()> {
        Stock::of(self).1.lock().unwrap()
    }
}

/// The real pair of fences acts as two full ones.
#[track_caller]
pub fn light_fence() {
    if granted(Ordering::SeqCst) != Relaxed {
        loom::sync::atomic::fence(Ordering::SeqCst);
    }
}

pub use light_fence as heavy_fence;

pub fn sleep(_: Duration) {
    yield_now();
}

pub fn this_thread() -> usize {
    loom::thread_local!(static MARK: u8 = 0);
    MARK.with(|mark| ptr::from_ref(mark).addr())
}
