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
        self.list("unmatched receives, oldest first", "from", receives)
            + &self.list("unexpected messages, oldest first", "from", messages)
    }

    /// The sources that unmatched receives name, and `others`.
    pub fn awaited_peers(&self, others: Vec<Process>) -> Vec<PeerId> {
        let receives = self.lists.lock().matcher.entries.selectors();
        let sources = receives.iter().map(|it| it.source).filter(|&it| it != Process::ANY);
        sources.chain(others).map(peer).collect()
    }

    /// Each line has the peer after the word `way`.
    pub fn list(&self, what: &str, way: &str, selectors: Vec<Selector>) -> String {
        let line = |&selector: &Selector| {
            let source = match selector.source {
                Process::ANY => "any source".into(),
                source => self.runtime.describe(peer(source)),
            };
            let bits = selector.match_bits();
            let tag = (selector.ignore_bits() & TAG_BITS == 0).then_some(bits as i32);
            format!(
                "    {way} {source}, {}\n",
                self.runtime.describe_envelope((bits >> 32) as u32, tag)
            )
        };
        let lines: String = selectors.iter().take(MOST_LINES).map(line).collect();
        format!("  {what}: {}\n{lines}", selectors.len())
    }
}
