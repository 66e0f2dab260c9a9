//! Whole links in one process, polled by turns, so that every schedule replays from its seed.

use ferrule_base::testing::{Leaked, Recorder, TestRuntime, leak_span, numbered};
use ferrule_base::{
    Action, Channel, Fault, Head, Label, Outgoing, PeerId, RemoteAddress, Shape, Transfer,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::fragment::{Fragment, Kind};
use super::memory::Shared;
use super::ring::{Consumer, Dimensions, Producer, Style};
use super::{Shm, segment};
use crate::{Link, Open};

type Settings = &'static [(&'static str, &'static str)];
const TINY: Settings =
    &[("max_posted_recv", "2"), ("ring_size", "4k"), ("inbox_size", "8k"), ("max_rings", "1")];
const DIRECT: Settings = &[("long_copy", "direct"), ("ring_size", "256k"), ("stores", "cached")];
const RING: Settings = &[("long_copy", "ring"), ("stores", "streamed")];
const LABEL: Label = Label::new(Channel::Tagged, 7);

struct Rank {
    link: Shm,
    sink: Recorder,
}

impl Rank {
    fn poll(&self) -> usize {
        self.link.poll(&self.sink)
    }

    fn say(&self, to: u32, bytes: &[u8]) -> bool {
        self.link.try_send(PeerId(to), LABEL, &[], bytes)
    }

    fn has_ring_to(&self, to: u32) -> bool {
        self.link.dump(Some(PeerId(to))).contains("a ring")
    }

    fn get(&self, from: u32, source: Leaked) -> Leaked {
        let local = Leaked::new(vec![0; source.span().len()]);
        self.transfer(Action::Get, from, local, source.span().address());
        local
    }

    fn put(&self, to: u32, source: Leaked) -> Leaked {
        let target = Leaked::new(vec![0; source.span().len()]);
        self.transfer(Action::Put, to, source, target.span().address());
        target
    }

    fn transfer(&self, action: Action, peer: u32, local: Leaked, address: u64) {
        let remote = RemoteAddress { address, key: 0, pinned: None };
        let transfer = Transfer { local: local.lend(action), local_pin: None, remote };
        self.link.transfer(PeerId(peer), transfer).expect("a process may reach itself");
    }
}

fn job(size: u32, settings: Settings) -> Vec<Rank> {
    let open = |runtime| Shm::open(runtime).unwrap().pop().expect("/dev/shm is usable");
    let links: Vec<Shm> =
        TestRuntime::job(size as usize, settings).into_iter().map(|it| open(it)).collect();
    let peers: Vec<PeerId> = (0..size).map(PeerId).collect();
    links.iter().for_each(|link| link.start(&peers).unwrap());
    links.into_iter().map(|link| Rank { link, sink: Recorder::default() }).collect()
}

fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| (seed + at * 7 + at / 251) as u8).collect()
}

#[derive(Clone, Debug)]
enum Step {
    Send { from: usize, to: usize, bulk: bool, head: usize, body: usize },
    Poll { rank: usize, times: usize },
}

fn step() -> impl Strategy<Value = Step> {
    let body = prop_oneof![0..70usize, 900..1100usize, 0..70_000usize];
    prop_oneof![
        3 => (0..3usize, 0..3usize, any::<bool>(), 0..=96usize, body)
            .prop_map(|(from, to, bulk, head, body)| Step::Send { from, to, bulk, head, body }),
        // Long idle spells make senders return their rings.
        1 => (0..3usize, prop_oneof![9 => Just(1), 1 => Just(9000)])
            .prop_map(|(rank, times)| Step::Poll { rank, times }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn frames_arrive_once_and_in_order(
        settings in prop::sample::select(&[TINY, DIRECT, RING][..]),
        steps in prop::collection::vec(step(), 1..120),
    ) {
        let ranks = job(3, settings);
        let mut sent = vec![vec![Vec::new(); 3]; 3];
        let mut queued = 0;
        for (serial, step) in steps.into_iter().enumerate() {
            match step {
                Step::Poll { rank, times } => (0..times).for_each(|_| _ = ranks[rank].poll()),
                Step::Send { from, to, bulk, head, body } => {
                    let bytes = pattern(serial, head + body);
                    let (head, body) = bytes.split_at(head);
                    let (link, peer) = (&ranks[from].link, PeerId(to as u32));
                    let (shape, left) = match bulk {
                        true => (Shape::Bulk, link.try_send_bulk(peer, LABEL, head, body)),
                        false => (Shape::Message, link.try_send(peer, LABEL, head, body)),
                    };
                    if !left {
                        let (head, body) = (Head::new(head), numbered(Vec::leak(body.into()), 0));
                        link.send(peer, Outgoing { label: LABEL, shape, background: false, head, body });
                        queued += 1;
                    }
                    sent[to][from].push(bytes);
                }
            }
        }
        while ranks.iter().map(Rank::poll).sum::<usize>() > 0 {}
        for (rank, expected) in ranks.iter().zip(&sent) {
            prop_assert!(rank.sink.has(expected.iter().map(Vec::len).sum()));
            for (from, expected) in (0..).zip(expected) {
                let frames = rank.sink.frames.borrow();
                let got = frames.iter().filter(|frame| frame.0 == PeerId(from)).map(|frame| &frame.2);
                prop_assert!(got.eq(expected));
            }
        }
        prop_assert_eq!(ranks.iter().map(|rank| rank.sink.done.borrow().len()).sum::<usize>(), queued);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    /// Each step sends a frame of some fragments, padded or not, and may then read all.
    #[test]
    fn a_ring_with_padding_has_the_room_that_it_promises(
        data in prop::sample::select(&[4u32 << 10, 16 << 10, 64 << 10][..]),
        steps in prop::collection::vec((1..5usize, 1..1024usize, any::<bool>(), any::<bool>()), 1..400),
    ) {
        let dimensions = Dimensions { slots: 16, data };
        // SAFETY: the allocator aligns it, and it is never freed.
        let memory = unsafe { Shared::new(leak_span(vec![0; dimensions.size()])) };
        let mut producer = Producer::new(memory, dimensions);
        let (consumer, mut unread) = (Consumer::new(memory, dimensions), Vec::new());
        for (serial, (fragments, len, is_padded, reads)) in steps.into_iter().enumerate() {
let style = Style { is_padded, is_non_temporal: false };
            let is_promised = producer.has_room(fragments, len, fragments * len, is_padded);
            for bytes in (0..fragments).map(|part| pattern(serial + part, len)) {
                if producer.push(Fragment::new(Kind::Message, 0, &[], &bytes), style) {
                    unread.push(bytes);
                } else {
                    prop_assert!(!is_promised && !unread.is_empty());
                }
            }
            if reads {
                for expected in unread.drain(..) {
                    let (_, got) = consumer.next().unwrap();
                    // SAFETY: the fragment is released after this.
                    prop_assert_eq!(&*unsafe { got.bytes() }, &expected[..]);
                }
                consumer.release();
            }
        }
    }
}

#[test]
fn a_frame_that_is_refused_does_not_pay_for_a_ring() {
    let ranks = job(3, TINY);
    for _ in 0..2 {
        let sent = (0..1000).filter(|_| ranks[1].say(0, &[0; 500])).count();
        assert!((1..20).contains(&sent) && !ranks[1].has_ring_to(0));
        ranks[0].poll();
    }
}

#[test]
fn no_name_is_left_once_all_ranks_have_started() {
    for rank in job(3, &[]) {
        let (name, geometry) = (rank.link.record.name, rank.link.record.geometry);
        let error = segment::Segment::open(name, geometry).err().expect("the file is gone");
        assert_eq!(error.kind(), std::io::ErrorKind::NotFound);
    }
}

#[test]
fn an_idle_ring_goes_to_the_sender_that_needs_one() {
    let ranks = job(3, TINY);
    let chatter = |from: usize| {
        for _ in 0..200 {
            assert!(ranks[from].say(0, b"hello"));
            ranks[0].poll();
        }
    };
    chatter(1);
    for _ in 0..3 {
        chatter(2);
        (0..4096).for_each(|_| _ = ranks[1].poll());
    }
    assert!(!ranks[1].has_ring_to(0) && ranks[2].has_ring_to(0));
    assert!(ranks[0].sink.has(800));
}

#[test]
fn a_full_host_has_room_for_an_all_to_all_and_rings_for_a_stencil() {
    let ranks = job(70, &[]);
    for serial in 0..3 {
        assert!(ranks[1..].iter().all(|rank| rank.say(0, &pattern(serial, 1000))));
    }
    for serial in 3..60 {
        while ranks[0].poll() > 0 {}
        assert!(ranks[44..].iter().all(|rank| rank.say(0, &pattern(serial, 1000))));
    }
    while ranks[0].poll() > 0 {}
    let frames = ranks[0].sink.frames.borrow();
    for (id, rank) in (0..).zip(&ranks).skip(1) {
        let got = frames.iter().filter(|frame| frame.0 == PeerId(id)).map(|frame| frame.2.clone());
        assert!(got.eq((0..if id < 44 { 3 } else { 60 }).map(|serial| pattern(serial, 1000))));
        assert_eq!(rank.link.dump(Some(PeerId(0))).contains(" 8 KiB long"), id >= 44);
    }
}

#[test]
fn a_segment_prefers_its_owners_numa_node() {
    let Ok(_) = std::fs::metadata("/proc/self/numa_maps") else {
        return eprintln!("skipped: this kernel has no NUMA");
    };
    let ranks = job(2, &[]);
    let name = segment::path(ranks[0].link.own.name).display().to_string();
    let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
    let policies = maps.lines().filter(|it| it.contains(&name)).map(|it| it.contains(" prefer:"));
    assert_eq!(Vec::from_iter(policies), [true; 2]);
}

#[test]
fn a_ring_grows_with_its_traffic_up_to_its_size() {
    let ranks = job(2, DIRECT);
    let mut sent = 0;
    let mut length_after = |count: usize, len: usize| {
        for _ in 0..count {
            assert!(ranks[0].say(1, &pattern(sent, len)));
            ranks[1].poll();
            sent += 1;
        }
        let dump = ranks[0].link.dump(Some(PeerId(1)));
        let before = dump.split_once(" KiB long").expect("there is a ring").0;
        before.rsplit(' ').next().unwrap().parse::<usize>().unwrap()
    };
    assert_eq!(length_after(100, 8), 8);
    assert_eq!(length_after(50, 1000), 16);
    assert_eq!(length_after(2000, 1000), 32);
    assert_eq!(length_after(20_000, 1000), 256);
    while ranks[1].poll() > 0 {}
    let frames = ranks[1].sink.frames.borrow();
    assert_eq!(frames.len(), sent);
    assert!((0..).zip(&*frames).all(|(serial, it)| it.2 == pattern(serial, it.2.len())));
}

#[test]
fn a_new_ring_takes_a_burst_for_a_receiver_that_computes() {
    let ranks = job(2, RING);
    for serial in 0..24 {
        let body = numbered(pattern(serial, 8000).leak(), 0);
        ranks[0].link.send(PeerId(1), Outgoing { body, ..Outgoing::control(LABEL, &[]) });
        assert!(ranks[0].link.is_drained(), "frame {serial} waits");
    }
    while ranks[1].poll() > 0 {}
    assert!(ranks[1].sink.has(24));
}

#[test]
fn a_first_transfer_of_any_length_streams_through_a_new_ring() {
    for len in (10..=17).flat_map(|power| [(1 << power) - 100, 1 << power, 3 << (power - 1)]) {
        for start in [Rank::get, Rank::put] {
            let ranks = job(2, RING);
            let source = Leaked::new(pattern(1, len));
            let copy = start(&ranks[0], 1, source);
            while ranks[0].sink.done.borrow().is_empty() {
                ranks.iter().rev().for_each(|rank| _ = rank.poll());
            }
            assert!(copy.read() == source.read(), "{len} bytes");
        }
    }
}

#[test]
fn a_sleeping_receiver_holds_up_only_its_own_traffic() {
    let ranks = job(3, TINY);
    while ranks[0].say(1, b"unread") {}
    assert!(ranks[0].say(2, b"read"));
    ranks[2].poll();
    assert!(ranks[2].sink.has(1));
}

#[test]
fn a_transfer_finishes_whether_or_not_its_target_helps() {
    let cases = [0, 1, usize::MAX].map(|polls| [(polls, 5), (polls, (3 << 20) + 5)]).concat();
    let ways = [Rank::get, Rank::put].map(|start| [(start, DIRECT), (start, RING)]);
    for (start, settings) in ways.concat() {
        for &(target_polls, len) in &cases {
            let ranks = job(2, settings);
            let source = Leaked::new(pattern(1, len));
            let copy = start(&ranks[0], 1, source);
            let mut turns = 0..target_polls;
            while ranks[0].sink.done.borrow().is_empty() {
                turns.next().map(|_| ranks[1].poll());
                ranks[0].poll();
            }
            assert!(copy.read() == source.read());
            // Fragments that outlive their transfer find nothing left to do.
            source.write(&vec![0; len]);
            copy.write(&pattern(2, len));
            while ranks.iter().map(Rank::poll).sum::<usize>() > 0 {}
            assert!(copy.read() == pattern(2, len));
            assert_eq!(*ranks[0].sink.done.borrow(), [(0, Ok(()))]);
        }
    }
}

#[test]
fn a_target_that_polls_writes_a_put_itself() {
    for settings in [DIRECT, RING] {
        let ranks = job(2, settings);
        let target = ranks[0].put(1, Leaked::new(pattern(3, 100_000)));
        assert!(target.read() == vec![0; 100_000]);
        while ranks[1].poll() > 0 {}
        assert!(target.read() == pattern(3, 100_000));
    }
}

#[test]
fn a_body_that_its_receiver_gets_arrives_while_its_sender_computes() {
    let ranks = job(2, DIRECT);
    let send = |seed| {
        let body = numbered(pattern(seed, 1 << 20).leak(), 0);
        let frame = Outgoing { shape: Shape::Bulk, body, ..Outgoing::control(LABEL, &[]) };
        ranks[0].link.send(PeerId(1), frame);
    };
    send(1);
    while ranks.iter().map(Rank::poll).sum::<usize>() > 0 {}
    send(2);
    assert!(ranks[0].say(1, b"behind it") && !ranks[0].link.is_drained());
    // One poll has to do, since the receiver may compute as well.
    ranks[1].poll();
    ranks[0].poll();
    assert!(ranks[0].sink.done.borrow().len() == 2 && ranks[0].link.is_drained());
    while ranks[1].poll() > 0 {}
    assert!(ranks[1].sink.has(3) && ranks[1].sink.frames.borrow()[1].2 == pattern(2, 1 << 20));
}

/// A body that this process can read and a single copy cannot, if the kernel has such memory.
fn secret(bytes: &[u8]) -> Option<&'static [u8]> {
    // SAFETY: the descriptor and the mapping are new, and the mapping is never removed.
    let secret = unsafe {
        let file =
            i32::try_from(libc::syscall(libc::SYS_memfd_secret, 0)).ok().filter(|fd| *fd >= 0)?;
        libc::ftruncate(file, bytes.len() as libc::off_t);
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        let start =
            libc::mmap(std::ptr::null_mut(), bytes.len(), rights, libc::MAP_SHARED, file, 0);
        libc::close(file);
        (start != libc::MAP_FAILED)
            .then(|| std::slice::from_raw_parts_mut(start.cast(), bytes.len()))?
    };
    secret.copy_from_slice(bytes);
    Some(secret)
}

#[test]
fn a_body_that_its_receiver_cannot_get_is_sent_after_all_and_keeps_its_turn() {
    let Some(secret) = secret(&pattern(2, 1 << 20)) else {
        return eprintln!("skipped: this kernel has no memfd_secret");
    };
    let ranks = job(2, DIRECT);
    let send = |body| {
        let frame = Outgoing::control(LABEL, &[]);
        ranks[0]
            .link
            .send(PeerId(1), Outgoing { shape: Shape::Bulk, body: numbered(body, 0), ..frame });
    };
    send(pattern(1, 1 << 20).leak());
    while ranks.iter().map(Rank::poll).sum::<usize>() > 0 {}
    send(secret);
    assert!(ranks[0].say(1, b"behind it"), "no request to send went out");
    while ranks.iter().map(Rank::poll).sum::<usize>() > 0 {}
    assert!(ranks[1].sink.has(3) && ranks[1].sink.frames.borrow()[1].2 == secret);
    assert_eq!(*ranks[0].sink.done.borrow(), [(0, Ok(())); 2]);
}

#[test]
fn more_puts_than_claims_all_arrive() {
    let ranks = job(2, TINY);
    let put = |serial| {
        (serial % 150 == 149).then(|| ranks[1].poll());
        ranks[0].put(1, Leaked::new(pattern(serial, serial * 7)))
    };
    let targets: Vec<Leaked> = (0..500).map(put).collect();
    while ranks[0].sink.done.borrow().len() < targets.len() {
        ranks.iter().for_each(|rank| _ = rank.poll());
    }
    assert!((0..).zip(targets).all(|(serial, it)| it.read() == pattern(serial, serial * 7)));
}

#[test]
fn an_unmapped_buffer_is_a_bad_buffer_and_not_a_lost_peer() {
    for (len, target_polls) in [(64, false), (1 << 20, true)] {
        let ranks = job(2, DIRECT);
        ranks[0].transfer(Action::Get, 1, Leaked::new(vec![0; len]), 8);
        while ranks[0].sink.done.borrow().is_empty() {
            target_polls.then(|| ranks[1].poll());
            ranks[0].poll();
        }
        assert_eq!(*ranks[0].sink.done.borrow(), [(0, Err(Fault::BadBuffer))]);
        assert!(ranks[0].sink.lost.borrow().is_empty());
    }
}

#[test]
fn acknowledgements_pass_a_full_ring_and_a_backlog_until_the_reserve_is_spent() {
    let ranks = job(2, &[("ring_size", "4k"), ("inbox_size", "8k"), ("ack_reserve", "64k")]);
    let (link, to) = (&ranks[0].link, PeerId(1));
    while ranks[0].say(1, b"data") {}
    let body = numbered(pattern(1, 100_000).leak(), 0);
    link.send(to, Outgoing { shape: Shape::Bulk, body, ..Outgoing::control(LABEL, &[]) });
    let acks = || ranks[1].sink.frames.borrow().iter().filter(|it| it.2 == b"ack").count();
    (0..1000).for_each(|_| link.send_ack(to, Outgoing::control(LABEL, b"ack")));
    while ranks[1].poll() > 0 {}
    assert!((512..=576).contains(&acks()), "{} left at once", acks());
    while ranks.iter().map(Rank::poll).sum::<usize>() > 0 {}
    assert_eq!(acks(), 1000);
}
