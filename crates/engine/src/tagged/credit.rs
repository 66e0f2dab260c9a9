//! Flow control: the bound on what a receiver holds of messages that it has not matched.
//!
//! Half of a receiver's budget is split evenly among the ranks of the job, as their first credit.
//! A short message costs its sender credit, which comes back in batches once it is matched. The
//! other half is a reserve, lent to senders that run low and called in when it does so itself.

#![forbid(unsafe_code)]

use ferrule_base::sync::{Amount, Lock};

/// About what a receiver spends on an unexpected message besides its payload.
const OVERHEAD: usize = 192;

/// The credit that a short message of `length` bytes takes.
#[inline(always)]
pub const fn cost(length: usize) -> usize {
    length + OVERHEAD
}

/// The credit between this process and one peer, in both directions.
#[derive(Default)]
pub struct Account {
    /// What this process may still send.
    credit: Amount,
    /// 1 from asking the peer for more until some arrives.
    asked: Amount,
    /// What the peer sent that is matched but not yet given back.
    owed: Amount,
    /// What the peer has from the reserve.
    borrowed: Amount,
}

impl Account {
    /// Takes credit if at least `floor` would be left.
    #[inline(always)]
    pub fn spend(&self, cost: usize, floor: usize) -> bool {
        self.credit.update(|credit| (credit >= cost + floor).then(|| credit - cost)).is_some()
    }

    pub fn covers(&self, cost: usize) -> bool {
        self.credit.get() >= cost
    }

    /// Takes back what was spent on a message that did not leave.
    pub fn refund(&self, cost: usize) {
        self.credit.add(cost);
    }

    /// Whether the peer has yet to be told that credit is low.
    pub fn should_ask(&self) -> bool {
        self.asked.replace(1) == 0
    }

    pub fn granted(&self, amount: usize) {
        self.credit.add(amount);
        self.asked.replace(0);
    }
}

/// A receiver's budget. A sender takes its peers to have the same.
pub struct Budget {
    /// Each peer's first credit.
    pub share: usize,
    /// A sender with less than this asks for more.
    pub low_water: usize,
    /// Credit goes back once this much is owed.
    batch: usize,
    full_reserve: usize,
    reserve: Lock<usize>,
}

impl Budget {
    pub fn new(bytes: usize, ranks: usize) -> Self {
        let share = bytes / 2 / ranks;
        let full_reserve = bytes - share * ranks;
        let reserve = Lock::new(full_reserve);
        Self { share, low_water: share / 2, batch: share / 4, full_reserve, reserve }
    }

    pub fn open_account(&self) -> Account {
        Account { credit: Amount::new(self.share), ..Account::default() }
    }

    /// Notes that a message was matched. Returns whether to [`settle`](Self::settle).
    #[inline(always)]
    pub fn matched(&self, account: &Account, cost: usize) -> bool {
        account.owed.add(cost) > self.batch
    }

    /// The credit to give back to a peer.
    pub fn settle(&self, account: &Account) -> usize {
        let owed = account.owed.replace(0);
        let mut reserve = self.reserve.lock();
        if *reserve >= self.full_reserve / 4 {
            return owed;
        }
        let borrowed = account.borrowed.replace(0);
        let repaid = borrowed.min(owed / 2);
        account.borrowed.add(borrowed - repaid);
        *reserve += repaid;
        owed - repaid
    }

    /// The credit for a peer that runs low: what it is owed, and as much again as it can have now.
    pub fn lend(&self, account: &Account) -> usize {
        const LEAST_LOAN: usize = 64 << 10;
        let mut reserve = self.reserve.lock();
        let loan = (self.share + account.borrowed.get()).max(LEAST_LOAN).min(*reserve);
        *reserve -= loan;
        account.borrowed.add(loan);
        loan + account.owed.replace(0)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const BYTES: usize = 400_000;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 50,
            rng_seed: RngSeed::Fixed(4),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn unmatched_messages_stay_within_the_budget_and_no_credit_is_lost(
            steps in prop::collection::vec((0..4usize, 0..5u8, 0..20_000usize), 0..800),
        ) {
            let budget = Budget::new(BYTES, 4);
            let accounts = [(); 4].map(|()| budget.open_account());
            let mut held = [(); 4].map(|()| VecDeque::new());
            for (sender, kind, length) in steps {
                let account = &accounts[sender];
                if kind < 2 {
                    if held[sender].pop_front().is_some_and(|cost| budget.matched(account, cost)) {
                        account.granted(budget.settle(account));
                    }
                } else if account.spend(cost(length), budget.low_water) {
                    held[sender].push_back(cost(length));
                } else if account.should_ask() {
                    account.granted(budget.lend(account));
                }
                let unmatched: usize = held.iter().flatten().sum();
                let idle: usize = accounts.iter().map(|a| a.credit.get() + a.owed.get()).sum();
                prop_assert_eq!(unmatched + idle + *budget.reserve.lock(), BYTES);
            }
        }
    }
}
