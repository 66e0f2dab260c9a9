//! Which polls read the clock and tick.

#![forbid(unsafe_code)]

use ferrule_proto::reliable::{Engine, Micros};

/// While ticks are this close, the program is spinning in MPI and will poll again at once.
const SPINNING: Micros = 50;
/// The idle polls from one tick to the next while spinning, with a timer set and without. They are
/// few, because the program may begin to nap between polls at any time.
const WHILE_TIMED: usize = 8;
const WHILE_TIMELESS: usize = 24;
/// The packets that go to the program without a tick, if none of them presses the engine.
const IN_A_ROW: usize = 16;

#[derive(Default)]
pub struct Pace {
    last_tick: Micros,
    /// The idle polls, and the events, that may still pass without a tick.
    skips: usize,
    events: usize,
}

impl Pace {
    #[inline(always)]
    pub fn is_due_when_idle(&mut self, engine: &Engine) -> bool {
        engine.has_news() || self.skips.checked_sub(1).map(|left| self.skips = left).is_none()
    }

    /// The tick is best left to the wait for the next message, which it does not delay.
    #[inline(always)]
    pub fn is_due_after(&mut self, events: usize, engine: &Engine) -> bool {
        self.events.checked_sub(events).map(|left| self.events = left).is_none()
            || engine.is_pressed()
    }

    pub fn on_tick(&mut self, now: Micros, engine: &Engine) {
        let polls = match engine.deadline() {
            _ if now >= self.last_tick + SPINNING => 1,
            Some(_) => WHILE_TIMED,
            None => WHILE_TIMELESS,
        };
        *self = Self { last_tick: now, skips: polls - 1, events: IN_A_ROW - 1 };
    }
}
