//! Whole links in one process, over loopback.

use std::cell::Cell;
use std::time::{Duration, Instant};

use ferrule_base::testing::{Numbered, Random, Recorder, TestRuntime, numbered};
use ferrule_base::{Channel, Fault, Head, ReceiveBuffer, Span, Token};

use super::*;

const LABEL: Label = Label::new(Channel::Tagged, 1);

struct Rank {
    link: Tcp,
    sink: Recorder,
}

fn job(size: usize, settings: &'static [(&str, &str)]) -> Vec<Rank> {
    let rank = |runtime: &'static TestRuntime| Rank {
        link: Tcp::open(runtime).unwrap().remove(0),
        sink: Recorder::default(),
    };
    TestRuntime::job(size, settings).into_iter().map(rank).collect()
}

/// Polls `ranks`, and no others, until `is_over`.
#[track_caller]
fn poll_until(ranks: &[Rank], is_over: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_over() {
        assert!(start.elapsed() < Duration::from_secs(60), "{}", ranks[0].link.dump(None));
        if ranks.iter().map(|rank| rank.link.poll(&rank.sink)).sum::<usize>() == 0 {
            thread::yield_now();
        }
    }
}

fn frame(shape: Shape, number: usize, body: &'static [u8]) -> Outgoing {
    let head = Head::new(&number.to_le_bytes());
    Outgoing { label: LABEL, shape, background: false, head, body: numbered(body, number) }
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

fn connected_pair() -> Vec<Rank> {
    let ranks = job(2, &[]);
    ranks[0].link.send(PeerId(1), Outgoing::control(LABEL, b"hello"));
    poll_until(&ranks, || ranks[1].sink.has(1) && ranks[0].link.is_drained());
    ranks[1].sink.frames.take();
    ranks
}

/// Sends to rank 1 until the socket and the link's own buffer are both full.
fn fill(rank: &Rank) -> usize {
    let copy = |sender: &mut sender::Sender| {
        sender.copy(PeerId(1), (Shape::Message, LABEL), [&[], &[7; 999]], Caller::Polls)
    };
    std::iter::repeat_with(|| rank.link.shared.update(copy)).take_while(|taken| *taken).count()
}

#[test]
fn ranks_that_all_dial_each_other_and_themselves_lose_and_reorder_nothing() {
    all_to_all(10, 0, &[]);
}

#[test]
fn nor_do_they_while_their_connections_keep_breaking() {
    all_to_all(3, 10, &[]);
    all_to_all(1, 10, &[("encrypt", "1")]);
}

/// Before `breaks` percent of the sends, the sender's connections break.
fn all_to_all(runs: u64, breaks: usize, settings: &'static [(&str, &str)]) {
    const COUNT: usize = 40;
    let body = &*pattern(300_000).leak();
    let len = |number: usize| [0, 1, 777, 20_001, MAX_MESSAGE - 8, 300_000][number % 6];
    for seed in 0..runs {
        let (ranks, mut random) = (job(3, settings), Random(seed));
        for number in 0..COUNT {
            let shape =
                if number % 6 == 5 || number % 7 == 0 { Shape::Bulk } else { Shape::Message };
            for (rank, to) in ranks.iter().flat_map(|rank| (0..3).map(move |to| (rank, to))) {
                if random.percent(breaks) {
                    rank.link.shared.lock().sender.sabotage();
                    thread::sleep(Duration::from_micros(random.below(1000) as u64));
                }
                rank.link.send(PeerId(to), frame(shape, number, &body[..len(number)]));
                rank.link.poll(&rank.sink);
            }
        }
        let is_over =
            |rank: &Rank| rank.sink.has(3 * COUNT) && rank.sink.done.borrow().len() == 3 * COUNT;
        poll_until(&ranks, || ranks.iter().all(is_over));
        for rank in &ranks {
            let mut next = [0usize; 3];
            for (from, _, bytes) in rank.sink.frames.take() {
                let number = &mut next[from.0 as usize];
                assert!(bytes == [&number.to_le_bytes(), &body[..len(*number)]].concat());
                *number += 1;
            }
            assert!(rank.sink.done.take().iter().all(|(_, outcome)| outcome.is_ok()));
        }
        // Of two crossed connections one closes. A rank holds both ends of the one to itself.
        let streams = |rank: &Rank| rank.link.dump(None).matches("stream to").count();
        poll_until(&ranks, || ranks.iter().all(|rank| streams(rank) == 4));
        assert!(ranks.iter().all(|rank| rank.sink.lost.borrow().is_empty()));
    }
}

#[test]
fn what_was_reported_complete_arrives_without_another_call_by_the_sender() {
    let ranks = connected_pair();
    let count = fill(&ranks[0]);
    assert!(count > 200);
    poll_until(&ranks[1..], || ranks[1].sink.has(count));
}

#[test]
fn nothing_is_held_back_once_all_is_reported_complete() {
    let ranks = connected_pair();
    let Rank { link, sink } = &ranks[0];
    let is_held = || link.shared.lock().sender.unflushed().next().is_some();
    for count in 1..40 {
        sink.done.take();
        let declined = (0..count).filter(|_| !link.try_send(PeerId(1), LABEL, b"data", &[]));
        let awaited =
            declined.inspect(|_| link.send(PeerId(1), frame(Shape::Message, 0, &[]))).count();
        poll_until(&ranks[..1], || sink.done.borrow().len() == awaited);
        assert!(!is_held(), "after a burst of {count}");
        (0..count).for_each(|_| link.send(PeerId(1), Outgoing::control(LABEL, b"acknowledgement")));
        assert!(!is_held(), "after {count} acknowledgements");
        poll_until(&ranks[1..], || ranks[1].sink.has(2 * count));
        ranks[1].sink.frames.take();
    }
}

#[test]
fn nor_is_it_when_one_poll_cannot_report_all() {
    let ranks = connected_pair();
    let Rank { link, sink } = &ranks[0];
    // Past the link's own calls, which would have the thread write it a moment later.
    let mut state = link.shared.lock();
    (0..1000)
        .for_each(|it| state.sender.send(PeerId(1), frame(Shape::Message, it, &[]), Caller::Polls));
    link.shared.set_attention(&mut state, true);
    state.alarm = Some(Duration::MAX);
    drop(state);
    link.poll(sink);
    assert!((1..1000).contains(&sink.done.borrow().len()));
    assert!(link.shared.lock().sender.unflushed().next().is_none());
}

#[test]
fn an_acknowledgement_overtakes_a_backlog_of_long_transfers() {
    let ranks = connected_pair();
    let body = &*vec![1; 4 << 20].leak();
    for number in 0..16 {
        ranks[0]
            .link
            .send(PeerId(1), Outgoing { background: true, ..frame(Shape::Bulk, number, body) });
    }
    ranks[0].link.send(PeerId(1), Outgoing::control(LABEL, b"acknowledgement"));
    let unfilled = Cell::new(0);
    let sink =
        Meddler(&ranks[1].sink, |_: &[u8]| unfilled.set(*ranks[1].sink.unfilled.borrow()), |it| it);
    poll_until(&ranks[..1], || ranks[1].link.poll(&sink) > 0 && ranks[1].sink.has(17));
    assert!(unfilled.get() >= 8, "only {} transfers were overtaken", unfilled.get());
}

#[test]
fn closing_goes_on_over_a_new_connection() {
    let mut ranks = connected_pair();
    let count = fill(&ranks[0]);
    let closing = ranks.remove(0).link;
    let closing = thread::spawn(|| drop(closing));
    ranks[0].link.shared.lock().sender.sabotage();
    poll_until(&ranks, || ranks[0].link.dump(None).contains("Closed"));
    closing.join().unwrap();
    assert!(ranks[0].sink.has(count) && ranks[0].sink.lost.borrow().is_empty());
}

#[test]
fn closing_does_not_wait_for_a_peer_that_has_closed() {
    let mut ranks = connected_pair();
    fill(&ranks[0]);
    drop(ranks.pop());
    drop(ranks);
}

#[test]
fn a_dozing_link_is_told_of_an_arrival() {
    let ranks = connected_pair();
    for count in 1..4 {
        while !ranks[1].link.shared.is_dozing.load(std::sync::atomic::Ordering::SeqCst) {
            ranks[1].link.poll(&ranks[1].sink);
        }
        ranks[0].link.send(PeerId(1), Outgoing::control(LABEL, b"wake"));
        poll_until(&ranks[..1], || ranks[1].link.shared.needs_attention());
        ranks[1].link.poll(&ranks[1].sink);
        assert!(ranks[1].sink.has(count));
    }
}

#[test]
fn closing_delivers_the_last_bytes_and_is_no_loss() {
    let mut ranks = connected_pair();
    let body = &*pattern(1 << 20).leak();
    ranks[0].link.send(PeerId(1), frame(Shape::Bulk, 0, body));
    ranks[1].link.send(PeerId(0), Outgoing::control(LABEL, b"never read"));
    poll_until(&ranks[1..], || ranks[0].link.is_drained());
    let closing = ranks.remove(0).link;
    let closing = thread::spawn(|| drop(closing));
    poll_until(&ranks, || ranks[0].link.dump(None).contains("Closed"));
    closing.join().unwrap();
    ranks[0].link.send(PeerId(0), frame(Shape::Bulk, 0, body));
    poll_until(&ranks, || ranks[0].sink.done.borrow().len() == 1);
    assert!(ranks[0].sink.has(1) && ranks[0].sink.lost.borrow().is_empty());
}

#[test]
fn closing_waits_for_a_peer_that_computes_with_a_full_socket() {
    let mut ranks = connected_pair();
    let count = fill(&ranks[0]);
    let closing = ranks.remove(0).link;
    let closing = thread::spawn(|| drop(closing));
    thread::sleep(sender::LINGER + sender::SILENCE);
    poll_until(&ranks, || ranks[0].link.dump(None).contains("Closed"));
    closing.join().unwrap();
    assert!(ranks[0].sink.has(count) && ranks[0].sink.lost.borrow().is_empty());
}

#[test]
fn a_peer_that_vanishes_is_lost_once_and_its_frames_fail() {
    let mut ranks = connected_pair();
    ranks[1].link.shared.stop_thread();
    ranks[1].link.thread.take().unwrap().join().unwrap();
    ranks[1].link.shared.lock().sender.sabotage();
    std::mem::forget(ranks.pop());
    ranks[0].link.send(PeerId(1), frame(Shape::Bulk, 0, vec![0; 64 << 20].leak()));
    poll_until(&ranks[..1], || !ranks[0].sink.lost.borrow().is_empty());
    ranks[0].link.send(PeerId(1), frame(Shape::Message, 1, &[]));
    poll_until(&ranks[..1], || ranks[0].sink.done.borrow().len() == 2);
    assert!(ranks[0].sink.done.take().iter().all(|done| done.1 == Err(Fault::PeerLost)));
    let [(PeerId(1), cause)] = &ranks[0].sink.lost.take()[..] else { panic!("not lost once") };
    assert!(cause.contains("without MPI_Finalize"), "{cause}");
}

/// Passes everything to a recorder, after doing something of its own.
struct Meddler<'a, M, P>(&'a Recorder, M, P);

impl<M: Fn(&[u8]), P: Fn(ReceiveBuffer) -> ReceiveBuffer> Sink for Meddler<'_, M, P> {
    fn message(&self, from: PeerId, label: Label, bytes: &mut [u8]) {
        self.1(bytes);
        self.0.message(from, label, bytes);
    }

    fn place(&self, from: PeerId, label: Label, head: &[u8], len: usize) -> ReceiveBuffer {
        self.2(self.0.place(from, label, head, len))
    }

    fn done(&self, token: Token, outcome: Result<(), Fault>) {
        self.0.done(token, outcome);
    }

    fn lost(&self, peer: PeerId, cause: &str) {
        self.0.lost(peer, cause);
    }
}

#[test]
fn a_sink_may_wait_for_later_messages_while_it_holds_one() {
    let ranks = connected_pair();
    let body = &*pattern(9001).leak();
    (0..100).for_each(|number| ranks[0].link.send(PeerId(1), frame(Shape::Message, number, body)));
    let wait = |_: &[u8]| poll_until(&ranks, || ranks[1].sink.has(99));
    let sink = Meddler(&ranks[1].sink, wait, |buffer| buffer);
    poll_until(&ranks[..1], || ranks[1].link.poll(&sink) > 0 && ranks[1].sink.has(100));
    for (number, (_, _, bytes)) in (1..100usize).chain([0]).zip(ranks[1].sink.frames.take()) {
        assert!(bytes == [&number.to_le_bytes(), body].concat());
    }
}

/// Two MiB, of which the second cannot be touched.
fn half_mapped() -> &'static mut [u8] {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the mapping is new and never removed, and only the kernel meets its second half.
    unsafe {
        let start = libc::mmap(std::ptr::null_mut(), 2 << 20, libc::PROT_NONE, flags, -1, 0);
        assert_eq!(libc::mprotect(start, 1 << 20, libc::PROT_READ | libc::PROT_WRITE), 0);
        std::slice::from_raw_parts_mut(start.cast(), 2 << 20)
    }
}

#[test]
fn a_bad_buffer_on_either_side_fails_its_frame_and_not_the_peer() {
    let ranks = connected_pair();
    let placed = Cell::new(0);
    let redirect = |mut buffer: ReceiveBuffer| {
        let number = placed.replace(placed.get() + 1);
        let room = if number == 1 { half_mapped() } else { buffer.room(0, usize::MAX) };
        let done = Some(Token::new(Numbered(number)));
        // SAFETY: the recorder keeps its memory, and never hears of the buffer that this replaces.
        unsafe { ReceiveBuffer::new(Span::new(room.as_mut_ptr(), room.len()), done) }
    };
    let sink = Meddler(&ranks[1].sink, |_: &[u8]| (), redirect);
    let good = &*pattern(2 << 20).leak();
    for (number, body) in [&*half_mapped(), good, good].into_iter().enumerate() {
        ranks[0].link.send(PeerId(1), frame(Shape::Bulk, number, body));
    }
    poll_until(&ranks[..1], || {
        ranks[1].link.poll(&sink);
        ranks.iter().all(|rank| rank.sink.done.borrow().len() == 3)
    });
    let outcomes =
        |rank: &Rank| rank.sink.done.take().iter().map(|done| done.1).collect::<Vec<_>>();
    assert_eq!(outcomes(&ranks[0]), [Err(Fault::BadBuffer), Ok(()), Ok(())]);
    assert_eq!(outcomes(&ranks[1]), [Err(Fault::BadBuffer), Err(Fault::BadBuffer), Ok(())]);
    assert!(ranks[1].sink.frames.take()[2].2[8..] == *good);
}
