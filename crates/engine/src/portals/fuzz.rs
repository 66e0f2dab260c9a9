//! The frames of the built-in Portals 4 provider, amid receives that are posted and probed.

use std::sync::Arc;

use ferrule_base::fuzz::{Input, Lender, until_the_job_ends};
use ferrule_base::testing::{Numbered, TestRuntime};
use ferrule_base::{MAX_HEAD, PeerId, Runtime};
use ferrule_link::route::Route;
use ferrule_link::testing::Tap;
use once_cell::sync::Lazy;

use super::builtin::{Builtin, Settings};
use super::{Entry, Envelope, Events, Failure, Process, Provider, Rendezvous, Selector, Signal};
use crate::worker::Worker;

static RUNTIME: Lazy<&TestRuntime> = Lazy::new(|| TestRuntime::job(1, &[])[0]);

impl Events for Lender {
    fn matched(&self, user: usize, _: Envelope, _: &Rendezvous, delivered: usize) {
        assert!(delivered <= self.0.borrow_mut().remove(user).len());
    }

    fn sent(&self, _: usize, _: Result<(), Failure>) {}

    fn replied(&self, _: usize, _: Result<(), Failure>) {
        panic!("no get was started");
    }

    fn signalled(&self, _: Process, signal: Signal) {
        assert_eq!(Signal::from_wire(signal.to_wire()), Some(signal));
    }

    fn departed(&self, _: Process) {}

    fn disabled(&self, _: Vec<Process>) {}

    fn broken(&self, report: &str) -> ! {
        RUNTIME.fatal(report)
    }
}

pub fn portals(bytes: &[u8]) {
    until_the_job_ends(|| run(Input::new(bytes)));
}

fn run(mut input: Input) {
    let (events, settings) = (Lender::default(), Settings { logical: false, fault_period: 0 });
    let link = Route::new(None, Arc::new(Tap::default()));
    let provider = Builtin::<_>::new(&Worker::new(*RUNTIME), link, settings);
    let mut arriving = Vec::new();
    while !input.is_empty() {
        let (choice, from) = (input.below(5), PeerId(input.below(2) as u32));
        match choice {
            0 => provider.message(from, input.below(6) as u8, input.chunk(100), &events),
            1 => {
                let (tag, head, len) = (input.below(3), input.chunk(MAX_HEAD), input.number());
                arriving.push((provider.place(from, tag as u8, head, len, &events), len));
            }
            2 => {
                let Some((mut buffer, len)) = arriving.pop() else { continue };
                buffer.store(0, &vec![1; len.min(buffer.len() + 1)]);
                buffer.finish().into_iter().for_each(|token| provider.done(token, Ok(()), &events));
            }
            _ => {
                let exact = Selector::new(Process(from.0.into()), input.number() as u64);
                let wild = [exact.any_source(), exact.any_tag(), exact.any_tag().any_source()];
                let selector = wild.get(input.below(4)).copied().unwrap_or(exact);
                let found = provider.search(selector);
                assert!(found.is_none_or(|it| selector.accepts(it.process, it.bits)));
                let (buffer, token) = events.lend(input.below(64));
                let entry = Entry { buffer, user: token.redeem::<Numbered>().0 };
                match (choice == 3).then(|| provider.claim(selector)).flatten() {
                    Some((_, claimed)) => provider.deliver(claimed, entry, &events),
                    None => provider.append(selector, entry, &events),
                }
            }
        }
    }
}
