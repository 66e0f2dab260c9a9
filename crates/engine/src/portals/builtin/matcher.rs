//! The priority list and the list of unexpected puts.
//!
//! Both behave as single lists searched from their oldest item. Over any run, each operation takes
//! constant time, whatever else waits, and the memory of a flood is given back as it drains.

#![forbid(unsafe_code)]

use super::entries::{Entries, Identified};
use super::unexpected::Unexpected;
use crate::portals::{Process, Selector};

/// Entries `E` that wait for puts, and puts `M` that wait for entries.
pub struct Matcher<E, M> {
    pub entries: Entries<E>,
    unexpected: Unexpected<M>,
}

impl<E: Identified, M> Matcher<E, M> {
    pub fn new() -> Self {
        Self { entries: Entries::new(), unexpected: Unexpected::new() }
    }

    /// Appends an entry, unless that takes memory or an unexpected put may fit.
    #[inline(always)]
    pub fn append_now(&mut self, selector: Selector, entry: E) -> bool {
        !self.unexpected.may_fit(selector) && self.entries.append_now(selector, entry)
    }

    /// Keeps a put that no entry accepted.
    pub fn hold(&mut self, source: Process, bits: u64, message: M) {
        self.unexpected.push(Selector::new(source, bits), message);
    }

    /// The oldest unexpected put that fits.
    pub fn search(&mut self, selector: Selector) -> Option<&M> {
        self.unexpected.search(selector)
    }

    /// The exact selectors of the unexpected puts, oldest first.
    pub fn unexpected(&self) -> impl Iterator<Item = Selector> {
        self.unexpected.selectors()
    }

    /// Removes the oldest unexpected put that fits.
    #[inline]
    pub fn claim(&mut self, selector: Selector) -> Option<M> {
        self.unexpected.claim(selector)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::upkeep::{KEPT, STEPS};
    use super::*;

    impl Identified for usize {
        fn id(&self) -> usize {
            *self
        }
    }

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
                    assert_eq!(matcher.entries.unlink(wish.selector(), victim), expected);
                }
            }
        }
        let selectors: Vec<_> = posted.iter().map(|(wish, _)| wish.selector()).collect();
        assert_eq!(matcher.entries.selectors(), selectors);
        assert_eq!(matcher.unexpected().count(), waiting.len());
        let wildcards = posted.iter().filter(|(wish, _)| !wish.selector().is_exact());
        assert_eq!(matcher.entries.wildcards(), wildcards.count());
    }

    const FLOOD: usize = 4 * KEPT;
    /// The context of a flood, and another.
    const BUSY: u64 = 1;
    const QUIET: u64 = 2;

    fn wildcards(source: u64, context: u64, tag: i32) -> [Selector; 3] {
        [(None, Some(tag)), (Some(source), None), (None, None)]
            .map(|(source, tag)| Wish(source, context, tag).selector())
    }

    /// Runs `operation` on `0..FLOOD`, and checks that it took few steps each time.
    fn in_constant_time(operation: impl FnMut(usize)) {
        let before = STEPS.get();
        (0..FLOOD).for_each(operation);
        let each = (STEPS.get() - before) / FLOOD;
        assert!(each < 150, "{each} steps each");
    }

    #[test]
    fn wildcards_pass_a_flood_in_constant_time_and_its_memory_goes_back() {
        let mut matcher = Matcher::<usize, usize>::new();
        (0..FLOOD).for_each(|id| matcher.hold(Process(1), bits(BUSY, id as i32), id));
        in_constant_time(|id| {
            let [any_source, any_tag, _] = wildcards(2, BUSY, -1);
            assert_eq!(matcher.search(any_source), None);
            assert_eq!(matcher.search(any_tag), None);
            let elsewhere = wildcards(1, QUIET, 0)[id % 3];
            assert_eq!(matcher.claim(elsewhere), None);
            matcher.hold(Process(1), bits(QUIET, 0), id);
            assert_eq!(matcher.claim(elsewhere), Some(id));
        });
        in_constant_time(|count| {
            let id = FLOOD - 1 - count;
            assert_eq!(matcher.claim(wildcards(1, BUSY, id as i32)[0]), Some(id));
        });
        assert!(matcher.unexpected.capacity() <= KEPT);
    }

    #[test]
    fn entries_are_unlinked_in_any_order_in_constant_time_and_their_memory_goes_back() {
        let selector = wildcards(1, BUSY, 0)[0];
        for order in [|count| FLOOD - 1 - count, |count| count * 7919 % FLOOD] {
            let mut entries = Entries::<usize>::new();
            (0..FLOOD).for_each(|id| entries.append(selector, id));
            in_constant_time(|count| {
                entries.append(selector, FLOOD);
                assert!(entries.unlink(selector, order(count)));
                assert!(!entries.unlink(selector, order(count)));
                assert!(entries.unlink(selector, FLOOD));
            });
            assert!(entries.capacity() <= KEPT);
        }
    }

    #[test]
    fn a_flood_of_entries_matches_in_order_while_its_memory_goes_back() {
        for passed in [false, true] {
            let mut entries = Entries::<usize>::new();
            (0..FLOOD).for_each(|id| entries.append(Wish(Some(1), BUSY, Some(0)).selector(), id));
            let (source, busy) = (Process(1), bits(BUSY, 0));
            if passed {
                assert_eq!(entries.take(source, bits(QUIET, 0)), None);
            }
            in_constant_time(|id| {
                let found = entries.take_now(source, busy).or_else(|| entries.take(source, busy));
                assert_eq!(found, Some(id));
            });
            assert!(entries.capacity() <= KEPT);
        }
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
