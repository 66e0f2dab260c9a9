//! The fuzzing scenario for shared memory: true traffic, with its record and its segment damaged.
//!
//! Damage may end the job with a panic. It may never hang a poll, or lead outside the segment and
//! the buffers that were lent.

use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use ferrule_base::fuzz::{Input, Lender, until_a_panic};
use ferrule_base::testing::TestRuntime;
use ferrule_base::{
    Action, Channel, Label, Outgoing, PeerId, RemoteAddress, Runtime, Shape, Transfer,
};
use once_cell::sync::Lazy;
use zerocopy::IntoBytes;

use super::fragment::LINE;
use super::layout::View;
use super::{KEY, Record, Shm};
use crate::{Link, Open};

const TINY: &[(&str, &str)] = &[
    ("max_posted_recv", "4"),
    ("ring_size", "4k"),
    ("inbox_size", "8k"),
    ("max_rings", "1"),
    ("ack_reserve", "8k"),
];
const PEERS: [PeerId; 2] = [PeerId(0), PeerId(1)];

static HOSTS: Lazy<Vec<&TestRuntime>> = Lazy::new(|| TestRuntime::job(2, TINY));

/// Bodies are all zero, so the other words are those that steer. The first lines, which hold the
/// owner's process id, are spared.
fn scribble(View { memory, geometry }: View, input: &mut Input) {
    let words = (4 * LINE..geometry.size()).step_by(8);
    let used: Vec<usize> = words.filter(|&at| memory.load(at, Relaxed) != 0).collect();
    if let Some(&at) = used.get(input.below(used.len().max(1))) {
        let mut word = memory.load(at, Relaxed);
        input.damage(word.as_mut_bytes());
        memory.store(at, word, Relaxed);
    }
}

pub fn shared_memory(bytes: &[u8]) {
    let (mut input, sink) = (Input::new(bytes), Lender::default());
    let open = |rank: usize| Shm::open(HOSTS[rank]).ok()?.pop();
    let links = [0, 1].map(|rank| open(rank).expect("/dev/shm is usable"));
    if input.below(8) == 0 {
        // Not the identity, which would then name some other process.
        let mut record = links[0].record.as_bytes().to_vec();
        input.damage(&mut record[..offset_of!(Record, identity)]);
        HOSTS[0].publish(KEY, &record);
    }
    if !links.iter().all(|link| link.start(&PEERS).is_ok() && link.serves(PEERS[0])) {
        return;
    }
    let (source, _) = sink.lend(1 << 15);
    until_a_panic(|| {
        while !input.is_empty() {
            let len = |input: &mut Input| input.below(256) << input.below(7);
            match input.below(6) {
                0 => scribble(links[0].own.view, &mut input),
                1 => {
                    let local = sink.local(Action::Get, len(&mut input));
                    let remote = RemoteAddress { address: source.address(), key: 0, pinned: None };
                    let get = Transfer { local, local_pin: None, remote };
                    _ = links[0].transfer(PEERS[1], get);
                }
                2 | 3 => _ = links[input.below(2)].poll(&sink),
                _ => {
                    let body = sink.body(len(&mut input));
                    let shape = [Shape::Message, Shape::Bulk][input.below(2)];
                    let label = Label::new(Channel::Btl, input.byte());
                    let head = Outgoing::control(label, &[0; 16][..input.below(17)]);
                    links[1].send(PEERS[0], Outgoing { shape, body, ..head });
                }
            }
        }
    });
}
