//! The priority list and the list of unexpected puts.
//!
//! Both behave as single lists searched from their oldest item. An arriving put takes constant
//! time, and so does an exact selector. A selector with a wildcard walks the unexpected puts.

#![forbid(unsafe_code)]

use slab::Slab;

use super::entries::Entries;
use super::queues::Queues;
use crate::portals::{Process, Selector};

/// Entries `E` that wait for puts, and puts `M` that wait for entries.
pub struct Matcher<E, M> {
    pub entries: Entries<E>,
    unexpected: Slab<Unexpected<M>>,
    /// Keys of `unexpected`, under their exact selectors.
    index: Queues<usize>,
    oldest: usize,
    newest: usize,
}

/// An item of a doubly linked list in order of arrival.
struct Unexpected<M> {
    exact: Selector,
    older: usize,
    newer: usize,
    message: M,
}

const NONE: usize = usize::MAX;

impl<E: Copy + Default, M> Matcher<E, M> {
    pub fn new() -> Self {
        Self {
            entries: Entries::new(),
            unexpected: Slab::new(),
            index: Queues::new(),
            oldest: NONE,
            newest: NONE,
        }
    }

    /// Appends an entry, unless that takes memory or an unexpected put may fit.
    #[inline(always)]
    pub fn append_now(&mut self, selector: Selector, entry: E) -> bool {
        if self.oldest != NONE {
            std::hint::cold_path();
            if !selector.is_exact() || self.index.front(selector).is_some() {
                return false;
            }
        }
        self.entries.append_now(selector, entry)
    }

    /// Keeps a put that no entry accepted.
    pub fn hold(&mut self, source: Process, bits: u64, message: M) {
        let exact = Selector::new(source, bits);
        let older = self.newest;
        self.newest = self.unexpected.insert(Unexpected { exact, older, newer: NONE, message });
        match self.unexpected.get_mut(older) {
            Some(older) => older.newer = self.newest,
            None => self.oldest = self.newest,
        }
        self.index.push(exact, self.newest);
    }

    /// The exact selector of the oldest unexpected put that fits, if `selector` is not one itself.
    fn narrow(&self, selector: Selector) -> Option<Selector> {
        if selector.is_exact() {
            return Some(selector);
        }
        let mut put = self.unexpected.get(self.oldest)?;
        while !selector.accepts(put.exact.source, put.exact.bits) {
            put = self.unexpected.get(put.newer)?;
        }
        Some(put.exact)
    }

    /// The oldest unexpected put that fits.
    pub fn search(&self, selector: Selector) -> Option<&M> {
        Some(&self.unexpected[*self.index.front(self.narrow(selector)?)?].message)
    }

    /// The exact selectors of the unexpected puts, oldest first.
    pub fn unexpected(&self) -> impl Iterator<Item = Selector> {
        let put = |key| self.unexpected.get(key);
        std::iter::successors(put(self.oldest), move |it| put(it.newer)).map(|it| it.exact)
    }

    /// Removes the oldest unexpected put that fits.
    #[inline]
    pub fn claim(&mut self, selector: Selector) -> Option<M> {
        let key = self.index.pop(self.narrow(selector)?)?;
        let Unexpected { older, newer, message, .. } = self.unexpected.remove(key);
        match self.unexpected.get_mut(older) {
            Some(put) => put.newer = newer,
            None => self.oldest = newer,
        }
        match self.unexpected.get_mut(newer) {
            Some(put) => put.older = older,
            None => self.newest = older,
        }
        Some(message)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A receive in MPI's terms, where `None` is a wildcard.
    #[derive(Clone, Copy, Debug)]
    struct Wish(Option<u64>, u64, Option<i32>);

    /// A source, a context and a tag.
    type Mail = (u64, u64, i32);

    #[derive(Clone, Debug)]
    enum Step {
        Post(Wish),
        Arrive(Mail, u64),
        Probe(Wish),
        Claim(Wish),
        Cancel(usize),
    }

    fn bits(context: u64, tag: i32) -> u64 {
        context << 32 | u64::from(tag as u32)
    }

    impl Wish {
        fn fits(self, (source, context, tag): Mail) -> bool {
            self.0.is_none_or(|wanted| wanted == source)
                && self.1 == context
                && self.2.map_or(tag >= 0, |wanted| wanted == tag)
        }

        fn selector(self) -> Selector {
            let source = self.0.map_or(Process::ANY, Process);
            let selector = Selector::new(source, bits(self.1, self.2.unwrap_or(0)));
            if self.2.is_some() { selector } else { selector.any_tag() }
        }
    }

    fn steps(tags: i32, wild: f64, posts: u32) -> impl Strategy<Value = Vec<Step>> {
        let tag = move || prop_oneof![8 => -2..tags, 1 => Just(i32::MAX), 1 => Just(i32::MIN)];
        let wish = move || {
            let source = prop::option::weighted(1.0 - wild, 0..3u64);
            let tag = prop::option::weighted(1.0 - wild, tag());
            (source, 0..2u64, tag).prop_map(|(source, context, tag)| Wish(source, context, tag))
        };
        let arrival = ((0..3u64, 0..2u64, tag()), 0..16u64);
        let step = prop_oneof![
            posts => wish().prop_map(Step::Post),
            6 => arrival.prop_map(|(mail, protocol)| Step::Arrive(mail, protocol << 60)),
            1 => wish().prop_map(Step::Probe),
            1 => wish().prop_map(Step::Claim),
            1 => any::<usize>().prop_map(Step::Cancel),
        ];
        prop::collection::vec(step, 0..600)
    }

    fn compare_with_lists(steps: Vec<Step>) {
        let mut matcher = Matcher::<usize, usize>::new();
        let (mut posted, mut waiting) = (Vec::<(Wish, usize)>::new(), Vec::<(Mail, usize)>::new());
        let mut ever_posted = Vec::new();
        for (id, step) in steps.into_iter().enumerate() {
            let find = |wish: Wish| waiting.iter().position(|(mail, _)| wish.fits(*mail));
            match step {
                Step::Probe(wish) => {
                    let expected = find(wish).map(|at| &waiting[at].1);
                    assert_eq!(matcher.search(wish.selector()), expected);
                }
                Step::Post(wish) | Step::Claim(wish) => {
                    let expected = find(wish).map(|at| waiting.remove(at).1);
                    let post = matches!(step, Step::Post(_));
                    let appended = post && matcher.append_now(wish.selector(), id);
                    let found = if appended { None } else { matcher.claim(wish.selector()) };
                    assert_eq!(found, expected);
                    if post && found.is_none() {
                        if !appended {
                            matcher.entries.append(wish.selector(), id);
                        }
                        posted.push((wish, id));
                        ever_posted.push((wish, id));
                    }
                }
                Step::Arrive(mail @ (source, context, tag), protocol) => {
                    let at = posted.iter().position(|(wish, _)| wish.fits(mail));
                    let (source, bits) = (Process(source), bits(context, tag) | protocol);
                    assert_eq!(
                        matcher.entries.take(source, bits),
                        at.map(|at| posted.remove(at).1)
                    );
                    if at.is_none() {
                        matcher.hold(source, bits, id);
                        waiting.push((mail, id));
                    }
                }
                Step::Cancel(_) if ever_posted.is_empty() => {}
                Step::Cancel(pick) => {
                    let (wish, victim) = ever_posted[pick % ever_posted.len()];
                    let at = posted.iter().position(|(_, id)| *id == victim);
                    let expected = at.map(|at| posted.remove(at)).is_some();
                    assert_eq!(
                        matcher.entries.unlink(wish.selector(), |id| *id == victim),
                        expected
                    );
                }
            }
        }
        let selectors: Vec<_> = posted.iter().map(|(wish, _)| wish.selector()).collect();
        assert_eq!(matcher.entries.selectors(), selectors);
        assert_eq!(matcher.unexpected().count(), waiting.len());
        let wildcards = posted.iter().filter(|(wish, _)| !wish.selector().is_exact());
        assert_eq!(matcher.entries.wildcards(), wildcards.count());
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 100,
            rng_seed: RngSeed::Fixed(4),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn wildcards_keep_the_order_of_plain_lists(steps in steps(2, 0.3, 6)) {
            compare_with_lists(steps);
        }

        #[test]
        fn long_queues_of_one_selector_match_as_plain_lists(steps in steps(1, 0.001, 14)) {
            compare_with_lists(steps);
        }

        #[test]
        fn tables_that_grow_match_as_plain_lists(steps in steps(60, 0.02, 6)) {
            compare_with_lists(steps);
        }
    }
}
