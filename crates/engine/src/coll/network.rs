//! Collectives between hosts, among one rank of each.

#![forbid(unsafe_code)]

use std::future::poll_fn;
use std::ops::Range;
use std::pin::pin;
use std::task::Poll;

use smallvec::SmallVec;

use super::cost::{Exchange, Fanout};
use super::data::Op;

/// Messages between the ranks of a communicator. Those from one rank to another keep their order.
///
/// A transfer starts when it is made, and is polled until it ends. Nothing is ever woken.
pub trait Network {
    type Transfer<'a>: Future<Output = ()> + Unpin
    where
        Self: 'a;

    fn send<'a>(&'a self, to: usize, bytes: &'a [u8]) -> Self::Transfer<'a>;
    /// The message may be shorter than `room`.
    fn receive<'a>(&'a self, from: usize, room: &'a mut [u8]) -> Self::Transfer<'a>;
}

/// Runs both at once.
pub async fn join(first: impl Future<Output = ()>, second: impl Future<Output = ()>) {
    let (mut first, mut second, mut done) = (pin!(first), pin!(second), [false; 2]);
    poll_fn(|context| {
        done[0] = done[0] || first.as_mut().poll(context).is_ready();
        done[1] = done[1] || second.as_mut().poll(context).is_ready();
        if done == [true; 2] { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

/// Transfers that are under way together.
pub type Transfers<'a, N> = SmallVec<[<N as Network>::Transfer<'a>; 4]>;

pub async fn all<T: Future<Output = ()>>(transfers: impl IntoIterator<Item = T>) {
    for transfer in transfers {
        transfer.await;
    }
}

/// The parent and the children of `me` in a tree of hosts, the farthest child first.
pub fn family(
    fanout: Fanout,
    hosts: usize,
    root: usize,
    me: usize,
) -> (Option<usize>, SmallVec<[usize; 10]>) {
    let (mut parent, mut children) = (None, SmallVec::new());
    if fanout == Fanout::Binomial {
        // The owner of a run of hosts hands one half to the nearest host in it.
        let (mut run, mut owner) = (0..hosts, root);
        while run.len() > 1 {
            let middle = run.start + run.len() / 2;
            let other = if owner < middle { middle } else { middle - 1 };
            if owner == me {
                children.push(other);
            } else if other == me {
                parent = Some(owner);
            }
            owner = if (owner < middle) == (me < middle) { owner } else { other };
            run = if me < middle { run.start..middle } else { middle..run.end };
        }
        return (parent, children);
    }
    let (width, place) =
        (if fanout == Fanout::Binary { 2 } else { 1 }, (me + hosts - root) % hosts);
    let host = |place: usize| (place + root) % hosts;
    children.extend((width * place + 1..hosts).take(width).map(host));
    (place.checked_sub(1).map(|before| host(before / width)), children)
}

/// One rank of each host, numbered as the hosts are.
pub struct Leaders<'a, N, R> {
    pub network: &'a N,
    pub hosts: usize,
    pub me: usize,
    pub rank_of: R,
}

impl<N: Network, R: Fn(usize) -> usize> Leaders<'_, N, R> {
    pub fn send<'a>(&'a self, to: usize, bytes: &'a [u8]) -> N::Transfer<'a> {
        self.network.send((self.rank_of)(to), bytes)
    }

    pub fn receive<'a>(&'a self, from: usize, room: &'a mut [u8]) -> N::Transfer<'a> {
        self.network.receive((self.rank_of)(from), room)
    }

    pub async fn shift(&self, to: usize, bytes: &[u8], from: usize, room: &mut [u8]) {
        all([self.receive(from, room), self.send(to, bytes)]).await;
    }

    /// The same, within one buffer.
    async fn shift_parts(
        &self,
        data: &mut [u8],
        out: (usize, Range<usize>),
        back: (usize, Range<usize>),
    ) {
        let (bytes, room) = if out.1.end <= back.1.start {
            let (front, rest) = data.split_at_mut(back.1.start);
            (&front[out.1], &mut rest[..back.1.len()])
        } else {
            let (front, rest) = data.split_at_mut(out.1.start);
            (&rest[..out.1.len()], &mut front[back.1])
        };
        self.shift(out.0, bytes, back.0, room).await;
    }

    pub fn after(&self, distance: usize) -> usize {
        (self.me + distance) % self.hosts
    }

    pub fn before(&self, distance: usize) -> usize {
        (self.me + self.hosts - distance) % self.hosts
    }

    /// Bruck's allgather. `whole` holds the hosts' blocks from this one's on, and `end` gives the
    /// length of the first so many.
    pub async fn allgather(&self, whole: &mut [u8], end: impl Fn(usize) -> usize) {
        for distance in (0..).map(|round| 1 << round).take_while(|&it| it < self.hosts) {
            let count = distance.min(self.hosts - distance);
            let (out, back) = (0..end(count), end(distance)..end(distance + count));
            self.shift_parts(whole, (self.before(distance), out), (self.after(distance), back))
                .await;
        }
    }

    /// Every host gets the same bits. `spare` is as long as `data`.
    pub async fn allreduce(&self, how: Exchange, data: &mut [u8], spare: &mut [u8], op: Op<'_>) {
        if how == Exchange::Ring {
            return self.ring(data, spare, op).await;
        }
        // The first hosts pair up, so that a power of two is left, in the same order.
        let (rounds, me) = (self.hosts.ilog2(), self.me);
        let pairs = self.hosts - (1 << rounds);
        let is_paired = me < 2 * pairs;
        if is_paired && me.is_multiple_of(2) {
            self.send(me + 1, data).await;
            return self.receive(me + 1, data).await;
        }
        if is_paired {
            self.receive(me - 1, spare).await;
            op.prepend(spare, data);
        }
        let place = if is_paired { me / 2 } else { me - pairs };
        let host = |place: usize| if place < pairs { 2 * place + 1 } else { place + pairs };
        let partners = (0..rounds).map(|round| host(place ^ (1 << round)));
        if how == Exchange::Doubling {
            for partner in partners {
                self.shift(partner, data, partner, spare).await;
                op.merge(data, spare, partner < me);
            }
        } else {
            self.halve_and_double(partners, data, spare, op).await;
        }
        if is_paired {
            self.send(me - 1, data).await;
        }
    }

    async fn halve_and_double(
        &self,
        partners: impl Iterator<Item = usize>,
        data: &mut [u8],
        spare: &mut [u8],
        op: Op<'_>,
    ) {
        let (mut kept, mut rounds) = (0..data.len(), Vec::new());
        for partner in partners {
            let middle = kept.start + op.share(kept.len(), 0, 2).end;
            let (front, back) = (kept.start..middle, middle..kept.end);
            let given;
            (kept, given) = if partner < self.me { (back, front) } else { (front, back) };
            let theirs = &mut spare[..kept.len()];
            self.shift(partner, &data[given.clone()], partner, theirs).await;
            op.merge(&mut data[kept.clone()], theirs, op.commutes || partner < self.me);
            rounds.push((partner, kept.clone(), given));
        }
        for (partner, kept, given) in rounds.into_iter().rev() {
            self.shift_parts(data, (partner, kept), (partner, given)).await;
        }
    }

    async fn ring(&self, data: &mut [u8], spare: &mut [u8], op: Op<'_>) {
        let (len, next, previous) = (data.len(), self.after(1), self.before(1));
        let share = |behind: usize| op.share(len, self.before(behind % self.hosts), self.hosts);
        for round in 0..self.hosts - 1 {
            let theirs = &mut spare[..share(round + 1).len()];
            self.shift(next, &data[share(round)], previous, theirs).await;
            op.prepend(theirs, &mut data[share(round + 1)]);
        }
        for round in self.hosts - 1..2 * self.hosts - 2 {
            self.shift_parts(data, (next, share(round)), (previous, share(round + 1))).await;
        }
    }
}
