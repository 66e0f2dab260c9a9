//! The lists of the built-in provider in words, and whom they wait for, for a job that hangs.

#![forbid(unsafe_code)]

use ferrule_base::PeerId;

use super::{Builtin, peer};
use crate::portals::{Process, Selector, TAG_BITS};

/// A list can be millions long.
const MOST_LINES: usize = 100;

impl<L, const FAULTY: bool> Builtin<L, FAULTY> {
    /// The receives that no message has matched, and the messages that no receive has.
    pub fn dump(&self) -> String {
        let lists = self.lists.lock();
        let receives = lists.matcher.entries.selectors();
        let messages = lists.matcher.unexpected().collect();
        drop(lists);
        self.list("unmatched receive", receives) + &self.list("unexpected message", messages)
    }

    /// The sources that unmatched receives name, and `others`.
    pub fn awaited_peers(&self, others: Vec<Process>) -> Vec<PeerId> {
        let receives = self.lists.lock().matcher.entries.selectors();
        let sources = receives.iter().map(|it| it.source).filter(|&it| it != Process::ANY);
        sources.chain(others).map(peer).collect()
    }

    fn list(&self, what: &str, selectors: Vec<Selector>) -> String {
        let line = |&selector: &Selector| {
            let source = match selector.source {
                Process::ANY => "any source".into(),
                source => self.runtime.describe(peer(source)),
            };
            let tag = match selector.ignore_bits() & TAG_BITS {
                0 => format!("tag {}", selector.match_bits() as i32),
                _ => "any tag".into(),
            };
            format!("    from {source}, {tag}, context {}\n", selector.match_bits() >> 32)
        };
        let lines: String = selectors.iter().take(MOST_LINES).map(line).collect();
        format!("  portals4: {what}s, oldest first: {}\n{lines}", selectors.len())
    }
}
