//! A link for the tests of the layers above.

use std::collections::VecDeque;

use ferrule_base::{Access, Atomics, Label, Outgoing, PeerId, Pin, Sink, Span};
use parking_lot::Mutex;

use crate::Link;

/// A link that only keeps what it is given.
#[derive(Default)]
pub struct Tap {
    pub frames: Mutex<VecDeque<Outgoing>>,
    /// Whether it pins memory and claims the atomics, as an adapter's link does.
    pub is_adapter: bool,
}

impl Link for Tap {
    fn max_message(&self) -> usize {
        4096
    }

    fn reach(&self, _: PeerId) -> Result<String, String> {
        Ok("a tap".into())
    }

    fn try_send(&self, _: PeerId, _: Label, _: &[u8], _: &[u8]) -> bool {
        false
    }

    fn send(&self, _: PeerId, frame: Outgoing) {
        self.frames.lock().push_back(frame);
    }

    fn poll<S: Sink>(&self, _: &S) -> usize {
        0
    }

    fn pin(&self, memory: Span, _: Access) -> Option<Pin> {
        self.is_adapter
            .then_some(Pin { local: 0, remote: ferrule_base::only_key(memory.address() as u32) })
    }

    fn atomics(&self) -> Atomics {
        if self.is_adapter { Atomics::Adapter } else { Atomics::Emulated }
    }

    fn is_drained(&self) -> bool {
        self.frames.lock().is_empty()
    }

    fn dump(&self, _: Option<PeerId>) -> String {
        String::new()
    }
}
