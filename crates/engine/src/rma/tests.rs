//! Operations on a rank's own memory, and emulated ones over shared memory without single copies.

use std::cell::RefCell;
use std::os::fd::AsRawFd;

use ferrule_base::testing::{Leaked, TestRuntime};
use ferrule_base::{Access, Action, Atomic, AtomicOp, RemoteAddress, Span, Transfer};
use ferrule_link::Open;
use ferrule_link::shm::Shm;
use ferrule_link::testing::Tap;

use super::*;

struct Rank {
    link: Shm,
    rma: Rma,
    outcomes: RefCell<Vec<Result<(), Fault>>>,
}

impl Sink for Rank {
    fn message(&self, from: PeerId, label: Label, bytes: &mut [u8]) {
        self.rma.message(&self.link, self, from, label.tag, bytes);
    }

    fn place(&self, from: PeerId, label: Label, head: &[u8], len: usize) -> ReceiveBuffer {
        self.rma.place(from, label.tag, head, len)
    }

    fn done(&self, token: Token, outcome: Result<(), Fault>) {
        match token.channel() {
            Channel::Rma => self.rma.done(&self.link, self, token, outcome),
            _ => self.outcomes.borrow_mut().push(outcome),
        }
    }

    fn lost(&self, _: PeerId, cause: &str) {
        panic!("{cause}");
    }
}

struct Pair([Rank; 2]);

impl Pair {
    fn new() -> Self {
        let runtimes = TestRuntime::job(2, &[("single_copy", "0")]);
        let links = [0, 1].map(|rank| Shm::open(runtimes[rank]).unwrap().remove(0));
        links.iter().for_each(|link| link.start(&[PeerId(0), PeerId(1)]).unwrap());
        Self(links.map(|link| Rank { link, rma: Rma::default(), outcomes: RefCell::default() }))
    }

    fn register(&self, memory: Leaked, access: Access) -> Registration {
        self.0[1].rma.target.register(&self.0[1].link, memory.span(), access).unwrap()
    }

    fn run(&self, action: Action, local: Leaked, remote: RemoteAddress) -> Result<(), Fault> {
        self.0[0].rma.origin.start(
            &self.0[0].link,
            PeerId(1),
            Transfer { local: local.lend(action), local_pin: None, remote },
        );
        while self.0.iter().map(|rank| rank.link.poll(rank)).sum::<usize>() > 0 {}
        let [outcome] = self.0[0].outcomes.take()[..] else { panic!("not exactly one outcome") };
        outcome
    }
}

#[test]
fn what_is_put_can_be_got() {
    let pair = Pair::new();
    for len in [0, 1, 4097, 1 << 20] {
        let window = Leaked::new(vec![0; len + 2]);
        let remote = pair.register(window, Access::all()).handle.at(window.span().address() + 1);
        let (data, copy) = (Leaked::new(vec![7; len]), Leaked::new(vec![0; len]));
        assert_eq!(pair.run(Action::Put, data, remote), Ok(()));
        assert_eq!(pair.run(Action::Get, copy, remote), Ok(()));
        assert!(copy.read() == data.read());
        assert_eq!((window.read()[0], window.read()[len + 1]), (0, 0));
    }
}

#[test]
fn a_wrong_key_range_or_right_is_refused_and_touches_nothing() {
    let pair = Pair::new();
    let window = Leaked::new(vec![0; 64]);
    let at = |registration: &Registration, offset: u64| {
        registration.handle.at(window.span().address().wrapping_add(offset))
    };
    let (open, gone) = (pair.register(window, Access::all()), pair.register(window, Access::all()));
    let wrong = [
        at(&open, 57),
        at(&open, u64::MAX),
        at(&gone, 0),
        at(&pair.register(window, Access::LOCAL_WRITE), 0),
        RemoteAddress { key: at(&open, 0).key ^ 1 << 40, ..at(&open, 0) },
    ];
    pair.0[1].rma.target.deregister(&pair.0[1].link, gone);
    let add = Action::Atomic(Atomic { op: AtomicOp::Add, operand: 1, compare: 0 });
    for (remote, action) in
        wrong.iter().flat_map(|&it| [(it, Action::Put), (it, Action::Get), (it, add)])
    {
        let local = Leaked::new(vec![9; 8]);
        assert_eq!(pair.run(action, local, remote), Err(Fault::Refused));
        assert_eq!((local.read(), window.read()), (vec![9; 8], vec![0; 64]));
    }
}

#[test]
fn without_its_key_an_operation_reaches_windows_only_within_their_bounds_and_rights() {
    let pair = Pair::new();
    let [window, read_only, message] = [(); 3].map(|()| Leaked::new(vec![0; 64]));
    pair.register(window, Access::all());
    pair.register(read_only, Access::REMOTE_READ | Access::REMOTE_ATOMIC);
    pair.register(message, Access::REMOTE_READ | Access::REMOTE_WRITE);
    let put = |memory: Leaked, offset: u64| {
        let remote = Handle::ANY_WINDOW.at(memory.span().address() + offset);
        pair.run(Action::Put, Leaked::new(vec![9; 8]), remote)
    };
    for (memory, offset) in [(window, 57), (read_only, 0), (message, 0)] {
        assert_eq!((put(memory, offset), memory.read()), (Err(Fault::Refused), vec![0; 64]));
    }
    assert_eq!((put(window, 56), window.read()[56]), (Ok(()), 9));
}

#[test]
fn an_atomic_without_its_key_asks_for_the_adapters_and_starts_again() {
    let (pair, link) = (Pair::new(), Tap { is_adapter: true, ..Tap::default() });
    let (rank, window) = (&pair.0[0], Leaked::new(vec![0; 64]));
    rank.rma.target.register(&link, window.span(), Access::all()).unwrap();
    let add = Action::Atomic(Atomic { op: AtomicOp::Add, operand: 1, compare: 0 });
    // The link has no atomics after all, so one that starts again goes as a frame.
    let tags_at = |offset: u64| {
        let remote = Handle::ANY_WINDOW.at(window.span().address() + offset);
        let local = Leaked::new(vec![0; 8]).lend(add);
        rank.rma.origin.start(&link, PeerId(0), Transfer { local, local_pin: None, remote });
        let next = || link.frames.lock().pop_front();
        let deliver = |frame: Outgoing| {
            rank.rma.message(&link, rank, PeerId(0), frame.label.tag, &frame.head);
            frame.label.tag
        };
        (std::iter::from_fn(next).map(deliver).collect::<Vec<_>>(), rank.outcomes.take())
    };
    assert_eq!(tags_at(8), (vec![FIND, FOUND, ATOMIC, DONE], vec![Ok(())]));
    assert_eq!(tags_at(64), (vec![FIND, FOUND], vec![Err(Fault::Refused)]));
}

#[test]
fn atomics_return_the_old_value_at_both_widths_and_any_alignment() {
    use AtomicOp::{Add, And, CompareSwap, Or, Swap, Xor};
    let pair = Pair::new();
    for (width, offset) in [(4, 4), (8, 8), (4, 1), (8, 3)] {
        let window = Leaked::new(vec![0; 24]);
        let remote =
            pair.register(window, Access::all()).handle.at(window.span().address() + offset);
        let steps = [
            (Add, 12, 0, 0),
            (And, 6, 0, 12),
            (Or, 3, 0, 4),
            (Xor, 9, 0, 7),
            (CompareSwap, 1, 99, 14),
            (CompareSwap, u64::MAX, 14, 14),
            (Add, 3, 0, u64::MAX),
            (Swap, 0, 0, 2),
        ];
        for (op, operand, compare, old) in steps {
            let local = Leaked::new(vec![0; width]);
            let atomic = Action::Atomic(Atomic { op, operand, compare });
            assert_eq!(pair.run(atomic, local, remote), Ok(()));
            assert_eq!(local.read(), &old.to_le_bytes()[..width]);
        }
        assert_eq!(window.read(), [0; 24]);
    }
}

#[test]
fn threads_lose_no_update_of_an_unaligned_word() {
    const EACH: u64 = 200_000;
    let word = Leaked::new(vec![0; 9]);
    let add = Action::Atomic(Atomic { op: AtomicOp::Add, operand: 1, compare: 0 });
    std::thread::scope(|scope| {
        for mut old in [0, 1].map(|_| Leaked::new(vec![0; 8]).lend(add)) {
            scope.spawn(move || {
                // SAFETY: the word is never freed.
                (0..EACH).for_each(|_| unsafe { perform(&mut old, word.span().skip(1)) })
            });
        }
    });
    assert_eq!(word.read()[1..], (2 * EACH).to_ne_bytes());
}

#[test]
fn an_own_word_goes_through_the_adapter_unless_peers_have_mapped_it() {
    let [link, other] = [(); 2].map(|()| Tap { is_adapter: true, ..Tap::default() });
    let target = Target::default();
    let (shared, private) = (mapped_file("osc_rdma.host.1.3"), mapped_file("the_programs_own"));
    let way = |link, window: Span| {
        target.adapter_handle(link, window.skip(56)).map(|handle| handle.at(window.address()))
    };
    let [_, registration] =
        [shared, private].map(|it| target.register(&link, it, Access::all()).unwrap());
    assert_eq!(way(&link, private), Some(registration.handle.at(private.address())));
    assert_eq!([way(&other, private), way(&link, shared)], [None; 2]);
    assert!(target.adapter_handle(&link, private.skip(3).take(8)).is_none());
    target.deregister(&link, registration);
    assert_eq!(way(&link, private), None);
}

fn mapped_file(name: &str) -> Span {
    let path = std::env::temp_dir().join(format!("{name}.{}", std::process::id()));
    let file = std::fs::File::create_new(&path).unwrap();
    file.set_len(64).and(std::fs::remove_file(path)).unwrap();
    let (rights, file) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
    // SAFETY: the mapping is new, and stays for good.
    unsafe {
        Span::new(
            libc::mmap(std::ptr::null_mut(), 64, rights, libc::MAP_SHARED, file, 0).cast(),
            64,
        )
    }
}

#[test]
fn an_operation_on_a_peer_that_was_lost_earlier_fails() {
    const GONE: PeerId = PeerId(77);
    let (pair, link) = (Pair::new(), Tap::default());
    let sink = &pair.0[0];
    sink.rma.origin.lost(sink, GONE);
    let add = Action::Atomic(Atomic { op: AtomicOp::Add, operand: 1, compare: 0 });
    for action in [Action::Put, Action::Get, add] {
        let local = Leaked::new(vec![0; 8]);
        let remote = RemoteAddress { address: 8, key: 0, pinned: None };
        sink.rma.origin.start(
            &link,
            GONE,
            Transfer { local: local.lend(action), local_pin: None, remote },
        );
        // A link may still take a frame for a peer that is gone.
        for token in link.frames.lock().drain(..).filter_map(|frame| frame.body.finish()) {
            sink.done(token, Ok(()));
        }
        assert_eq!(sink.outcomes.take(), [Err(Fault::PeerLost)]);
    }
}
