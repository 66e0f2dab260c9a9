//! Counters, one set for each kind of link. They feed MPI_T and the summary at exit.

#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering};

/// A count kept without an atomic read-modify-write: exact when updated under one lock.
#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    #[inline(always)]
    pub fn add(&self, amount: usize) {
        self.0.store(self.get().wrapping_add(amount as u64), Ordering::Relaxed);
    }

    /// For a counter that no one lock guards.
    pub fn add_shared(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Ordering::Relaxed);
    }

    pub fn sub(&self, amount: usize) {
        self.0.store(self.get().wrapping_sub(amount as u64), Ordering::Relaxed);
    }

    #[inline(always)]
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    /// Where MPI_T reads the value.
    pub fn address(&self) -> *mut u64 {
        self.0.as_ptr()
    }
}

macro_rules! counters {
    ($($field:ident: $help:literal,)*) => {
        /// The counters of one kind of link. Those that do not apply to it stay at zero.
        #[repr(C, align(64))]
        pub struct Stats {
            /// The link's name in messages and MPI_T variables.
            pub name: &'static str,
            $(#[doc = $help] pub $field: Counter,)*
        }

        impl Stats {
            pub const fn new(name: &'static str) -> Self {
                Self { name, $($field: Counter(AtomicU64::new(0)),)* }
            }

            /// Each counter with its name and meaning.
            pub fn rows(&self) -> impl Iterator<Item = (&'static str, &'static str, &Counter)> {
                [$((stringify!($field), $help, &self.$field),)*].into_iter()
            }
        }
    };
}

counters! {
    sent: "Frames sent",
    bytes_sent: "Bytes sent in frames",
    received: "Frames received",
    bytes_received: "Bytes received in frames",
    stalls: "Frames that had to wait for room or for a connection",
    connections: "Connections made, or shared-memory rings taken",
    through_inbox: "Shared-memory fragments that went through an inbox, by up to four atomic operations, and not a ring",
    polled_lines: "Cache lines of shared memory that an idle poll reads at present",
    transfers: "Puts, gets and atomics that the link did by itself, without emulation",
    bytes_transferred: "Bytes moved by those puts and gets",
    single_copies: "Copies made straight from or into another process",
    system_calls: "System calls that moved data",
    work_requests: "Send work requests posted",
    retransmissions: "Packets sent again",
    dropped: "Packets or connections discarded as duplicate, foreign or malformed",
    registration_hits: "Registrations served by the cache",
    registration_misses: "Registrations that pinned memory",
    bytes_pinned: "Bytes of memory pinned at present",
    windows: "Windows made",
    operations: "Operations started on windows, by whatever way",
}

impl Stats {
    /// Counts a frame that left.
    #[inline(always)]
    pub fn count_sent(&self, bytes: usize) {
        self.sent.add(1);
        self.bytes_sent.add(bytes);
    }

    /// Counts a frame that arrived.
    #[inline(always)]
    pub fn count_received(&self, bytes: usize) {
        self.received.add(1);
        self.bytes_received.add(bytes);
    }

    /// Frames, transfers and operations together.
    pub fn traffic(&self) -> u64 {
        [&self.sent, &self.received, &self.transfers, &self.operations]
            .map(Counter::get)
            .iter()
            .sum()
    }

    /// The line that the `summary` parameter prints, where these are called `name`.
    pub fn summary(&self, name: &str, rank: u32) -> String {
        let counts: String =
            self.rows().map(|(name, _, counter)| format!(" {name}={}", counter.get())).collect();
        format!("ferrule: summary rank={rank} link={name}{counts}")
    }
}
