//! A rank's connected ports together: memory is registered with all of them, and one long put or
//! get moves over all that are worth using.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ferrule_base::sync::Lock;
use ferrule_base::{Access, Keys, NO_KEY, PeerId, Pin, Span, Transfer, only_key};
use slab::Slab;
use smallvec::SmallVec;

use super::contacts::{Contact, Way};
use crate::Link;
use crate::rc::{LOW, Rc, Stripe};
use crate::verbs::Partner;

/// A [`Pin::remote`] has a key for each of so many ports. Further ones carry only frames.
const KEYS: usize = size_of::<Keys>() / size_of::<u32>();
/// Below this, a second rail saves less time than its request and completion take.
const SHORTEST_STRIPED: usize = 128 << 10;
const GRAIN: usize = 4096;

pub struct Rails {
    pub links: Vec<Arc<Rc>>,
    /// For each, whether it is fast or some peer needs it. Only those register memory.
    is_used: Vec<AtomicBool>,
    pins: Lock<Slab<[Option<Pin>; KEYS]>>,
}

/// Why a transfer is handed back.
pub enum Unstarted {
    /// A rail is still connecting.
    Later(Transfer),
    Never(Transfer),
}

fn key_at(keys: Keys, port: usize) -> Option<u32> {
    keys.get(port).copied().filter(|&key| key != NO_KEY)
}

/// Cuts `len` bytes in proportion to `speeds`.
fn shares(len: usize, speeds: &[u32]) -> SmallVec<[usize; KEYS]> {
    let total: u128 = speeds.iter().map(|&speed| u128::from(speed.max(1))).sum();
    let share = |&speed: &u32| (len as u128 * u128::from(speed.max(1)) / total) as usize;
    let mut shares: SmallVec<[_; KEYS]> =
        speeds.iter().map(|it| share(it) / GRAIN * GRAIN).collect();
    shares[0] += len - shares.iter().sum::<usize>();
    shares
}

impl Rails {
    pub fn new(links: Vec<Arc<Rc>>) -> Self {
        let is_used = links.iter().map(|link| (!link.is_slow()).into()).collect();
        Self { links, is_used, pins: Lock::default() }
    }

    /// The ways to `peer`, the most wanted first, each with whether it is a spare.
    pub fn ways(&self, peer: PeerId, why_not: &mut String) -> Vec<(Way, bool)> {
        let mut links: Vec<_> = self.links.iter().enumerate().collect();
        links.sort_by_key(|(_, link)| link.preference());
        let way = |(rail, link): (usize, &Arc<Rc>)| {
            let Partner { index, is_spare, .. } =
                link.enrol(peer).map_err(|it| *why_not = it).ok()?;
            self.is_used[rail].fetch_or(!is_spare, Relaxed);
            Some((Way::Rc { rail: rail as u8, partner: index as u8 }, is_spare))
        };
        links.into_iter().filter_map(way).collect()
    }

    pub fn note_use(&self, rail: u8) {
        self.is_used[usize::from(rail)].store(true, Relaxed);
    }

    pub fn pin(&self, memory: Span, access: Access) -> Option<Pin> {
        let pins: [_; KEYS] = std::array::from_fn(|rail| {
            let link = self.links.get(rail).filter(|_| self.is_used[rail].load(Relaxed))?;
            link.pin(memory, access)
        });
        let remote = pins.map(|pin| pin.map_or(NO_KEY, |pin| pin.remote[0]));
        let any = pins.iter().any(Option::is_some);
        any.then(|| Pin { local: self.pins.lock().insert(pins) as u64, remote })
    }

    pub fn unpin(&self, pin: Pin) {
        let pins = self.pins.lock().remove(pin.local as usize);
        for (link, pin) in self.links.iter().zip(pins) {
            pin.inspect(|&pin| link.unpin(pin));
        }
    }

    /// Starts a put or get to a peer whose frames go by `rail` to its port `partner`.
    pub fn transfer(
        &self,
        peer: PeerId,
        (rail, partner): (usize, usize),
        mut transfer: Transfer,
    ) -> Result<(), Unstarted> {
        let Some(keys) = transfer.remote.pinned else { return Err(Unstarted::Never(transfer)) };
        if self.links.len() > 1 && transfer.local.len() >= SHORTEST_STRIPED {
            let Some(rails) = self.worth_using(peer, rail, keys) else {
                return Err(Unstarted::Later(transfer));
            };
            if rails.len() > 1 {
                return stripe(peer, &rails, transfer).map_err(Unstarted::Never);
            }
        }
        transfer.remote.pinned = key_at(keys, partner).map(only_key);
        transfer.local_pin = None;
        self.links[rail].transfer(peer, transfer).map_err(Unstarted::Never)
    }

    /// The rails to `peer`, each with its speed and the peer's key. `None` while one is connecting.
    fn worth_using(&self, peer: PeerId, first: usize, keys: Keys) -> Option<Usable<'_>> {
        let (mut usable, mut is_settled) = (Usable::new(), true);
        for (rail, link) in self.links.iter().enumerate() {
            let partner = link.enrolled(peer).filter(|it| rail == first || !it.is_spare);
            let Some((it, key)) = partner.and_then(|it| Some((it, key_at(keys, it.index)?))) else {
                continue;
            };
            match if rail == first { Contact::Made } else { link.contact(peer, LOW) } {
                Contact::Made => usable.push((&**link, it.speed, key)),
                Contact::Pending => is_settled = false,
                Contact::Full | Contact::Failed(_) => {}
            }
        }
        is_settled.then_some(usable)
    }
}

type Usable<'a> = SmallVec<[(&'a Rc, u32, u32); KEYS]>;

/// Hands the transfer back if a part of it cannot be pinned.
fn stripe(peer: PeerId, rails: &Usable, transfer: Transfer) -> Result<(), Transfer> {
    let speeds: SmallVec<[_; KEYS]> = rails.iter().map(|rail| rail.1).collect();
    let (mut rest, access) = (transfer.local.span(), Rc::access_for(transfer.local.action()));
    let lengths = shares(rest.len(), &speeds);
    let mut pins = SmallVec::<[_; KEYS]>::new();
    for (&(link, ..), &len) in rails.iter().zip(&lengths) {
        let Some(pin) = link.pin(rest.take(len), access) else {
            rails.iter().zip(pins).for_each(|(rail, pin)| rail.0.unpin(pin));
            return Err(transfer);
        };
        pins.push(pin);
        rest = rest.skip(len);
    }
    let stripes = Stripe::cut(transfer.local, &lengths);
    for ((&(link, _, key), pin), stripe) in rails.iter().zip(pins).zip(stripes) {
        link.carry(peer, stripe, pin, (transfer.remote.address, key));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_follow_the_speeds_and_add_up() {
        assert_eq!(shares((3 << 20) + 5, &[200_000, 100_000])[..], [(2 << 20) + 5, 1 << 20]);
        assert_eq!(shares(1 << 20, &[0, 0])[..], [1 << 19, 1 << 19]);
    }
}
