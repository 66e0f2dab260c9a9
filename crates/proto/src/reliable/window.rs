//! How many packets may be on their way to one peer.
//!
//! The receiver grants each busy sender a share of its queue, which prevents most loss when many
//! send to one. Loss that still happens, there or in the fabric, shrinks the sender's own limit.

/// The most unacknowledged packets to one peer: as many as an acknowledgement has bits.
pub const MAX_WINDOW: usize = u128::BITS as usize;
const MIN_WINDOW: usize = 2;
const FIRST_WINDOW: usize = 32;
/// The most bytes in a short frame.
pub const SHORT: usize = 192;

/// What a receiver grants each of `senders`. Half of the queue is left for acknowledgements and
/// for those who send little.
pub fn share(receive_queue: usize, senders: usize) -> u8 {
    (receive_queue / 2 / senders.max(1)).clamp(MIN_WINDOW, MAX_WINDOW) as u8
}

#[derive(Debug)]
pub struct Window {
    limit: usize,
    advertised: usize,
    /// Packets acknowledged since `limit` last grew; `None` before the first loss.
    earned: Option<usize>,
    /// The last transmission before `limit` shrank. Losses up to it are one event.
    shrunk_at: u64,
}

impl Window {
    /// Until the peer advertises a window, it is taken to be like this one, whose is `guess`.
    pub fn new(guess: u8) -> Self {
        Self { limit: FIRST_WINDOW, advertised: guess.into(), earned: None, shrunk_at: 0 }
    }

    #[inline(always)]
    pub fn size(&self) -> usize {
        self.limit.min(self.advertised)
    }

    /// The window for a frame of `bytes`. Short ones fill the receiver's queue but hardly load the
    /// fabric, so a burst of them can leave at once.
    #[inline(always)]
    pub fn size_for(&self, bytes: usize) -> usize {
        if bytes <= SHORT { self.advertised } else { self.size() }
    }

    #[inline(always)]
    pub fn on_advertised(&mut self, advertised: u8) {
        if self.advertised != advertised.into() {
            std::hint::cold_path();
            self.advertised = usize::from(advertised).clamp(MIN_WINDOW, MAX_WINDOW);
        }
    }

    /// Doubles with each window acknowledged, or after a loss grows by two packets.
    #[inline(always)]
    pub fn on_acked(&mut self, packets: usize) {
        if self.limit == MAX_WINDOW {
            return;
        }
        let growth = self.earned.as_mut().map_or(packets, |earned| {
            let total = *earned + 2 * packets;
            *earned = total % self.limit;
            total / self.limit
        });
        self.limit = (self.limit + growth).min(MAX_WINDOW);
    }

    /// Transmission `lost` did not arrive, and `latest` is the last one made.
    ///
    /// Giving up only a quarter keeps the pipe full on a link that drops packets at random.
    pub fn on_loss(&mut self, lost: u64, latest: u64) {
        if lost > self.shrunk_at {
            self.limit = (self.size() * 3 / 4).max(MIN_WINDOW);
            (self.earned, self.shrunk_at) = (Some(0), latest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn losses_in_one_round_trip_shrink_the_window_once() {
        let mut window = Window::new(128);
        (1..=10).for_each(|lost| window.on_loss(lost, 32));
        assert_eq!(window.size(), 24);
        window.on_loss(33, 60);
        assert_eq!(window.size(), 18);
        window.on_acked(18);
        assert_eq!(window.size(), 20);
    }

    #[test]
    fn no_advertisement_closes_the_window() {
        let mut window = Window::new(share(4, 1000));
        window.on_advertised(0);
        assert_eq!(window.size(), MIN_WINDOW);
    }
}
