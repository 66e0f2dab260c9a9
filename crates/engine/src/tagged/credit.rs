//! Flow control: the bound on what a receiver holds of messages that it has not matched.
//!
//! A short message costs its sender credit, which comes back in batches once it is matched. A
//! receiver's budget is given out in three ways:
//! - A quarter is split evenly among the ranks of the job, as their first credit.
//! - Up to another quarter widens the *windows* of senders that run low. They keep that credit.
//! - All the rest is for *loans*, which pay for messages that are waiting, and are repaid as those
//!   are matched. So however many ranks sit on credit, half of the budget goes to whoever needs it.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use ferrule_base::sync::{Amount, Lock};

use crate::portals::{Process, Signal};

/// About what a receiver spends on an unexpected message besides its payload.
const OVERHEAD: usize = 192;
/// What is taken off a blocked account, so that it covers nothing.
const BLOCKED: usize = 1 << 62;
/// The least by which a window grows.
const WINDOW_STEP: usize = 64 << 10;
/// The most of each kind that one signal grants.
const MOST_AT_ONCE: usize = 1 << 30;

/// The credit that a short message of `length` bytes takes.
#[inline(always)]
pub const fn cost(length: usize) -> usize {
    length + OVERHEAD
}

/// The credit between this process and one peer, in both directions.
#[derive(Default)]
pub struct Account {
    /// What this process may still send, as a signed number.
    credit: Amount,
    /// 1 from asking the peer for more until it answers.
    asked: Amount,
    /// What the peer sent that is matched but not yet given back.
    owed: Amount,
    /// The account is settled once more than this is owed.
    batch: Amount,
    /// What the peer has from the reserve to keep, and to repay.
    window: Amount,
    debt: Amount,
    /// 1 while the peer is among those that were refused.
    refused: Amount,
}

impl Account {
    /// Takes credit if at least `floor` would be left, and the account is not blocked.
    #[inline(always)]
    pub fn spend(&self, cost: usize, floor: usize) -> bool {
        let covers = |credit: usize| credit as isize >= (cost + floor) as isize;
        self.credit.update(|credit| covers(credit).then(|| credit - cost)).is_some()
    }

    pub fn covers(&self, cost: usize) -> bool {
        self.credit.get() as isize >= cost as isize
    }

    /// Adds what was granted, or was spent on a message that did not leave.
    pub fn deposit(&self, amount: usize) {
        self.credit.add(amount);
    }

    /// While messages wait for credit, later ones must not take it and pass them.
    pub fn set_blocked(&self, blocked: bool) {
        self.credit.add(if blocked { BLOCKED.wrapping_neg() } else { BLOCKED });
    }

    pub fn is_blocked(&self) -> bool {
        !self.covers(0)
    }

    /// The credit there is, whether or not the account is blocked.
    pub fn balance(&self) -> usize {
        self.credit.get() % BLOCKED
    }

    /// Takes credit even from a blocked account.
    pub fn withdraw(&self, cost: usize) -> bool {
        self.credit.update(|credit| (credit % BLOCKED >= cost).then(|| credit - cost)).is_some()
    }

    /// Whether the peer has yet to be asked for credit.
    pub fn should_ask(&self) -> bool {
        self.asked.replace(1) == 0
    }

    pub fn answered(&self) {
        self.asked.replace(0);
    }

    /// Notes that a message was matched. Returns whether to [`settle`](Budget::settle).
    #[inline(always)]
    pub fn matched(&self, cost: usize) -> bool {
        self.owed.add(cost) > self.batch.get()
    }
}

/// A receiver's budget. A sender takes its peers to have the same.
pub struct Budget {
    /// Each peer's first credit.
    pub share: usize,
    /// A sender with less than this asks for more.
    pub low_water: usize,
    /// What all windows together may have.
    most_windows: usize,
    reserve: Lock<Reserve>,
}

struct Reserve {
    free: usize,
    windows: usize,
    /// Senders that were refused, oldest first, with the least that would help each.
    refused: VecDeque<(Process, u32)>,
}

impl Budget {
    pub fn new(bytes: usize, ranks: usize) -> Self {
        let share = bytes / 4 / ranks;
        let reserve = Reserve { free: bytes - share * ranks, windows: 0, refused: VecDeque::new() };
        Self { share, low_water: share / 2, most_windows: bytes / 4, reserve: Lock::new(reserve) }
    }

    pub fn open_account(&self) -> Account {
        let (credit, batch) = (Amount::new(self.share), Amount::new(self.share / 4));
        Account { credit, batch, ..Account::default() }
    }

    /// The credit to give back to a peer, after what it has to repay.
    pub fn settle(&self, account: &Account) -> usize {
        self.repay(&mut self.reserve.lock(), account)
    }

    fn repay(&self, reserve: &mut Reserve, account: &Account) -> usize {
        let owed = account.owed.replace(0);
        let debt = account.debt.get().min(owed);
        // Windows shrink when there is little left for new ones.
        let is_tight = reserve.windows > self.most_windows / 4 * 3;
        let window = if is_tight { account.window.get().min((owed - debt) / 2) } else { 0 };
        account.debt.add(debt.wrapping_neg());
        account.window.add(window.wrapping_neg());
        reserve.windows -= window;
        reserve.free += debt + window;
        self.set_batch(account);
        owed - debt - window
    }

    /// A loan is repaid with each message, since others may wait for it.
    fn set_batch(&self, account: &Account) {
        let credit = self.share + account.window.get();
        account.batch.replace(if account.debt.get() > 0 { 0 } else { credit / 4 });
    }

    /// Answers a peer that runs low. Its waiting messages lack `wanted`, and the first `least`.
    pub fn answer(&self, from: Process, account: &Account, least: u32, wanted: u32) -> Signal {
        let mut reserve = self.reserve.lock();
        let owed = self.repay(&mut reserve, account);
        let kept_back = owed.saturating_sub(MOST_AT_ONCE);
        account.owed.add(kept_back);
        let owed = owed - kept_back;
        if owed + reserve.free < least as usize {
            // What half of the budget cannot pay for would hold up the others for good.
            if least as usize <= 2 * self.most_windows && account.refused.replace(1) == 0 {
                reserve.refused.push_back((from, least));
            }
            return Signal::Refusal(owed as u64);
        }
        let step = (self.share + account.window.get()).clamp(WINDOW_STEP, MOST_AT_ONCE);
        let window = step.min(self.most_windows - reserve.windows).min(reserve.free);
        let loan = (wanted as usize).saturating_sub(owed + window).min(reserve.free - window);
        reserve.free -= window + loan;
        reserve.windows += window;
        account.window.add(window);
        account.debt.add(loan);
        self.set_batch(account);
        Signal::Grant { credit: (owed + window) as u32, loan: loan as u32 }
    }

    /// The sender that was refused first, if there now is room for it, and the least that it needs.
    pub fn take_refused<'a>(
        &self,
        account: impl Fn(Process) -> &'a Account,
    ) -> Option<(Process, u32)> {
        let mut reserve = self.reserve.lock();
        let free = reserve.free;
        let (process, least) = reserve.refused.pop_front_if(|first| first.1 as usize <= free)?;
        drop(reserve);
        account(process).refused.replace(0);
        Some((process, least))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const BYTES: usize = 400_000;

    proptest! {
        #![proptest_config(ferrule_base::seeded!())]

        #[test]
        fn no_credit_is_made_or_lost_and_half_is_never_sat_on(
            steps in prop::collection::vec((0..4usize, 0..5u8, 0..20_000usize), 0..400),
        ) {
            let budget = Budget::new(BYTES, 4);
            let accounts = [(); 4].map(|()| budget.open_account());
            let mut held = [(); 4].map(|()| VecDeque::new());
            for (sender, kind, length) in steps {
                let (account, cost) = (&accounts[sender], cost(length));
                if kind < 2 {
                    if held[sender].pop_front().is_some_and(|cost| account.matched(cost)) {
                        account.deposit(budget.settle(account));
                    }
                } else {
                    if !account.covers(cost) {
                        let lacks = (cost - account.balance()) as u32;
                        account.deposit(match budget.answer(Process(0), account, lacks, lacks) {
                            Signal::Grant { credit, loan } => (credit + loan) as usize,
                            Signal::Refusal(credit) => credit as usize,
                            other => panic!("{other:?}"),
                        });
                    }
                    held[sender].extend(account.spend(cost, 0).then_some(cost));
                }
                let unmatched: usize = held.iter().flatten().sum();
                let idle: usize = accounts.iter().map(|a| a.balance() + a.owed.get()).sum();
                prop_assert_eq!(unmatched + idle + budget.reserve.lock().free, BYTES);
                prop_assert!(idle <= BYTES / 2);
            }
        }
    }
}
