//! Emulated put, get and atomics, whose requests and answers are repeated, damaged or forged.

use ferrule_base::fuzz::{Input, Lender};
use ferrule_base::{
    Access, Action, Atomic, AtomicOp, Fault, MAX_HEAD, PeerId, Shape, Sink, Token, Transfer,
};
use ferrule_link::testing::Tap;

use super::Rma;

const WINDOW: usize = 64;

pub fn one_sided(bytes: &[u8]) {
    let (mut input, link, sink) = (Input::new(bytes), Tap::default(), Lender::default());
    let (rma, peer) = (Rma::default(), PeerId(1));
    let done = |token: Option<Token>, outcome| {
        token.into_iter().for_each(|token| rma.done(&link, &sink, token, outcome));
    };
    let windows = [Access::all(), Access::REMOTE_READ].map(|access| {
        let (memory, token) = sink.lend(WINDOW);
        (memory, token, rma.target.register(&link, memory, access).expect("nothing is pinned"))
    });
    while !input.is_empty() {
        let choice = input.below(4);
        if choice == 0 {
            let atomic = Atomic { op: AtomicOp::Add, operand: 1, compare: 0 };
            let (action, len) = match input.below(4) {
                0 => (Action::Put, input.below(2 * WINDOW)),
                1 => (Action::Get, input.below(2 * WINDOW)),
                wide => (Action::Atomic(atomic), 1 << wide),
            };
            let (memory, _, registration) = &windows[input.below(2)];
            let remote = registration.handle.at(memory.address().wrapping_add(input.number() as _));
            let local = sink.local(action, len);
            rma.origin.start(&link, peer, Transfer { local, local_pin: None, remote });
            continue;
        }
        let Some(frame) = link.frames.lock().pop_front() else { continue };
        let body = frame.body.to_vec();
        done(frame.body.finish(), Ok(()));
        for _ in 0..choice.min(2) {
            let (mut head, mut tag, mut shape) =
                (frame.head.to_vec(), frame.label.tag, frame.shape);
            let mut len = body.len();
            if choice == 3 {
                input.damage(&mut head);
                head.resize((head.len() ^ input.below(64)).min(MAX_HEAD), 0);
                (tag, len) = (tag ^ input.below(8) as u8, len ^ input.number());
                shape = [Shape::Message, Shape::Bulk][input.below(2)];
            }
            if shape == Shape::Message {
                rma.message(&link, &sink, peer, tag, &head);
            } else {
                let mut buffer = rma.place(peer, tag, &head, len);
                buffer.store(0, &vec![1; len.min(4 * WINDOW)]);
                done(buffer.finish(), Ok(()));
            }
        }
    }
    rma.origin.lost(&sink, peer);
    let unsent = std::mem::take(&mut *link.frames.lock());
    unsent.into_iter().for_each(|frame| done(frame.body.finish(), Err(Fault::PeerLost)));
    // SAFETY: its token is reported only below.
    assert_eq!(unsafe { windows[1].0.bytes() }, [0; WINDOW], "a read-only window was written");
    for (_, token, registration) in windows {
        rma.target.deregister(&link, registration);
        sink.done(token, Ok(()));
    }
    sink.assert_all_returned();
}
