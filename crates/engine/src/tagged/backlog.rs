//! The sends that wait for credit, and the signals by which credit moves.
//!
//! A short message that lacks credit waits with its sender, as does all that follows it to that
//! peer, and the sender asks for a loan. If the receiver has no room, the waiting messages are
//! *announced*: each goes as the envelope of a stream, so that any of them can be matched. Its one
//! fragment follows when it is matched, or when there is room after all.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use ferrule_base::Alarm;
use rustc_hash::FxHashMap;

use super::send::Message;
use super::wire::{FRAGMENTS, FREE};
use super::{Peer, Request, STATS, Tagged};
use crate::portals::{Envelope, Process, Provider, Signal};

/// So many messages are announced after each refusal. The rest may yet get credit, which is faster.
const ANNOUNCED_AT_ONCE: usize = 256;
/// A sender that has been refused for so long says so.
const PATIENCE: Duration = Duration::from_secs(10);

/// A peer's account is blocked for as long as it has one.
pub type Backlogs<R> = FxHashMap<Process, Backlog<R>>;

pub struct Backlog<R: Request> {
    /// Each with the credit that it takes, which is 0 if it only waits its turn.
    unsent: VecDeque<(Message<R>, usize)>,
    /// The fragments of announced messages, by key.
    announced: BTreeMap<u32, (Message<R>, usize)>,
    /// The credit that all of them take.
    price: usize,
    /// Set from a refusal until a message has left.
    alarm: Option<Alarm>,
}

impl<R: Request> Backlog<R> {
    /// The next message that `peer`'s account can pay for.
    fn take_paid(&mut self, peer: &Peer) -> Option<(Message<R>, usize)> {
        let pays = |(_, price): &(Message<R>, usize)| peer.account.withdraw(*price);
        let announced = self.announced.first_entry().filter(|first| pays(first.get()));
        let next = announced
            .map(|first| first.remove())
            .or_else(|| self.unsent.pop_front_if(|it| pays(it)))?;
        self.price -= next.1;
        self.alarm.take_if(|_| next.1 > 0);
        Some(next)
    }

    pub(super) fn unsent(&self) -> impl Iterator<Item = Envelope> {
        self.unsent.iter().map(|(message, _)| message.envelope)
    }

    fn is_empty(&self) -> bool {
        self.unsent.is_empty() && self.announced.is_empty()
    }

    fn request(&self, peer: &Peer) -> Signal {
        let firsts = self.announced.values().next().into_iter().chain(self.unsent.front());
        let least = firsts.map(|(_, price)| *price).min().unwrap_or(0);
        let lacking = |price: usize| {
            price.saturating_sub(peer.account.balance()).try_into().unwrap_or(u32::MAX)
        };
        Signal::CreditRequest { least: lacking(least), wanted: lacking(self.price) }
    }
}

impl<P: Provider, R: Request> Tagged<P, R> {
    /// Takes `price` in credit, asking for more if little is left.
    pub(super) fn spend(&self, to: &Peer, price: usize) -> bool {
        if to.account.spend(price, self.budget.low_water) {
            return true;
        }
        let paid = to.account.spend(price, 0);
        if paid && to.account.should_ask() {
            self.provider.signal(to.process, Signal::CreditRequest { least: 0, wanted: 0 });
        }
        paid
    }

    /// Sends a message that takes `price` in credit, now or when it is its turn and there is that.
    pub(super) fn submit(&self, to: &Peer, message: Message<R>, price: usize) {
        if if price == 0 { !to.account.is_blocked() } else { self.spend(to, price) } {
            return self.dispatch(to, message, price > 0);
        }
        STATS.stalls.add(1);
        let mut backlogs = self.backlogs.lock();
        let backlog = backlogs.entry(to.process).or_insert_with(|| {
            to.account.set_blocked(true);
            Backlog { unsent: VecDeque::new(), announced: BTreeMap::new(), price: 0, alarm: None }
        });
        backlog.unsent.push_back((message, price));
        backlog.price += price;
        drop(backlogs);
        self.ask(to);
    }

    fn ask(&self, peer: &Peer) {
        let backlogs = self.backlogs.lock();
        let backlog = backlogs.get(&peer.process).filter(|_| peer.account.should_ask());
        let request = backlog.map(|backlog| backlog.request(peer));
        drop(backlogs);
        if let Some(request) = request {
            self.provider.signal(peer.process, request);
        }
    }

    /// Sends what can be paid for, and returns what that cost. Only the polling thread calls this,
    /// and the account stays blocked until the last message has left, which keeps them in order.
    fn drain_backlog(&self, peer: &Peer) -> usize {
        let mut spent = 0;
        loop {
            let mut backlogs = self.backlogs.lock();
            let Some(backlog) = backlogs.get_mut(&peer.process) else { return spent };
            let Some((message, price)) = backlog.take_paid(peer) else {
                if backlog.is_empty() {
                    backlogs.remove(&peer.process);
                    peer.account.set_blocked(false);
                }
                return spent;
            };
            drop(backlogs);
            spent += price;
            self.dispatch(peer, message, price > 0);
        }
    }

    pub(super) fn on_credit(&self, peer: &Peer, credit: usize) {
        peer.account.deposit(credit);
        self.drain_backlog(peer);
    }

    pub(super) fn on_grant(&self, peer: &Peer, credit: usize, loan: usize) {
        peer.account.deposit(credit + loan);
        let unused = loan.saturating_sub(self.drain_backlog(peer));
        if unused > 0 && peer.account.withdraw(unused) {
            self.provider.signal(peer.process, Signal::Return(unused as u64));
        }
        peer.account.answered();
        self.ask(peer);
    }

    pub(super) fn on_refusal(&self, peer: &Peer, credit: usize) {
        peer.account.deposit(credit);
        for _ in 0..ANNOUNCED_AT_ONCE {
            self.drain_backlog(peer);
            if !self.announce_next(peer) {
                break;
            }
        }
        self.drain_backlog(peer);
        peer.account.answered();
        let mut backlogs = self.backlogs.lock();
        let Some(backlog) = backlogs.get_mut(&peer.process) else { return };
        backlog.alarm.get_or_insert_with(|| self.runtime.warn_after(PATIENCE, NO_ROOM));
        // For those that are announced, the receiver comes back by itself.
        let goes_on = !backlog.unsent.is_empty();
        drop(backlogs);
        if goes_on {
            self.ask(peer);
        }
    }

    /// Returns whether a message was waiting for that.
    fn announce_next(&self, peer: &Peer) -> bool {
        let mut backlogs = self.backlogs.lock();
        let Some(backlog) = backlogs.get_mut(&peer.process) else { return false };
        let Some((mut message, price)) = backlog.unsent.pop_front_if(|it| it.1 > 0) else {
            return false;
        };
        let key = self.announce(message.envelope);
        let header = message.data.len() as u64;
        message.envelope =
            Envelope { process: peer.process, bits: FRAGMENTS | u64::from(key), header };
        backlog.announced.insert(key, (message, price));
        true
    }

    /// Sends the fragment of the message with `key`, if that was announced and has been matched.
    pub(super) fn release_announced(&self, to: Process, key: u32) {
        let mut backlogs = self.backlogs.lock();
        let Some(backlog) = backlogs.get_mut(&to) else { return };
        let Some((mut message, price)) = backlog.announced.remove(&key) else { return };
        backlog.price -= price;
        backlog.alarm = None;
        drop(backlogs);
        let peer = self.peer(to);
        message.envelope.bits |= FREE;
        self.dispatch(peer, message, true);
        self.drain_backlog(peer);
        self.ask(peer);
    }

    /// Gives credit back to a peer, and lends what that frees to senders that were refused.
    #[cold]
    pub(super) fn settle(&self, peer: &Peer) {
        let credit = self.budget.settle(&peer.account);
        if credit > 0 {
            self.provider.signal(peer.process, Signal::Credit(credit as u64));
        }
        self.serve_refused();
    }

    pub(super) fn on_credit_request(&self, peer: &Peer, least: u32, wanted: u32) {
        self.provider
            .signal(peer.process, self.budget.answer(peer.process, &peer.account, least, wanted));
    }

    fn serve_refused(&self) {
        while let Some((process, least)) = self.budget.take_refused(|it| &self.peer(it).account) {
            self.on_credit_request(self.peer(process), least, least);
        }
    }
}

const NO_ROOM: &str = "ferrule: a send has waited for 10 s, because its receiver holds as many \
    unreceived messages as it may; post receives earlier, or raise pml_ferrule_short_recv_num";
