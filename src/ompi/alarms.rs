//! Warnings that come when a wait has gone on for too long. They have a progress hook of their own,
//! which exists only once there has been such a wait.

#![forbid(unsafe_code)]

use std::ffi::c_int;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use ferrule_base::Alarm;
use parking_lot::Mutex;

use super::handover::now_or_later;
use super::shim::shim;
use super::{entry, warn};

static PENDING: Mutex<Vec<(Weak<()>, Instant, &str)>> = Mutex::new(Vec::new());

pub fn set(delay: Duration, message: &'static str) -> Alarm {
    let alarm = Alarm::default();
    PENDING.lock().push((Arc::downgrade(&alarm), Instant::now() + delay, message));
    now_or_later(|| (shim().set_progress)(ring, true));
    alarm
}

extern "C" fn ring() -> c_int {
    entry(|| {
        PENDING.lock().retain(|(alarm, due, message)| {
            let is_due = alarm.strong_count() > 0 && Instant::now() >= *due;
            if is_due {
                warn(message);
            }
            alarm.strong_count() > 0 && !is_due
        });
    });
    0
}
