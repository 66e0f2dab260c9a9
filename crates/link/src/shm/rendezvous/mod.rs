//! Puts, gets and long bodies, as a layer above the [`Transport`].
//!
//! A transfer's target copies units from the front while it is inside MPI, through a ring or by
//! single copy. Its origin takes what is left from the back, by single copy. So neither waits for
//! the other. What a single copy cannot reach goes as frames after all.

mod progress;
mod rts;
mod table;
mod target;
#[cfg(test)]
mod tests;
mod wire;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ferrule_base::sync::Lock;
use ferrule_base::{LocalBuffer, ReceiveBuffer, Sink, Transfer};
use table::{Method, Operation, Role, Table};
use target::{Stream, stream_unit};
use wire::{
    COPY_REQUEST, COPY_UNIT, CopyRequest, GET_DATA, PUT_DATA, RTS, STREAM_REQUEST, WANTS_RTS,
    fragment,
};
use zerocopy::FromBytes;

use super::STATS;
use super::endpoint::Endpoint;
use super::receive::damaged;
use super::single_copy::Failure;
use super::transport::{Transport, Upper};
use super::tuning::rendezvous::{SHORTEST_SINGLE_COPY, single_copy_size};
use super::tuning::{CpuProfile, Duels};

pub struct Rendezvous {
    pub transport: Transport,
    /// Whether `state` has work for a poll. It changes only under that lock.
    busy: AtomicBool,
    /// Taken before the transport's lock where both are needed.
    state: Lock<State>,
    profile: CpuProfile,
}

struct State {
    table: Table,
    peers: Box<[Peer]>,
    /// The gets of others that this rank streams, with their origins' local ranks.
    streams: VecDeque<(usize, Stream)>,
    /// The transfers of others that it makes single copies for, likewise.
    copies: VecDeque<(usize, CopyRequest)>,
    /// The fetches that failed, and wait for their bodies to be sent.
    declined: Vec<Operation>,
    /// A fetch has started since this was last cleared.
    has_new_fetch: bool,
    duels: Box<Duels>,
    /// When the one transfer under way began, and whether by single copies, if it has been alone.
    timed: Option<(Instant, bool)>,
}

#[derive(Clone, Default)]
struct Peer {
    /// It left a transfer to this rank, and has not been seen inside MPI since.
    is_absent: bool,
    /// It has asked for requests to send.
    wants_rts: bool,
    /// This rank has asked it for the same.
    was_asked_for_rts: bool,
    /// The last of its mappings that a single copy could not reach.
    unreachable: Range<u64>,
}

impl Rendezvous {
    pub fn new(transport: Transport, profile: CpuProfile) -> Self {
        let (own, ranks) = (transport.neighbours[transport.me].view, transport.neighbours.len());
        let state = State {
            table: Table::new(own, ranks, Instant::now()),
            peers: vec![Peer::default(); ranks].into(),
            streams: VecDeque::new(),
            copies: VecDeque::new(),
            declined: Vec::new(),
            has_new_fetch: false,
            duels: Box::default(),
            timed: None,
        };
        Self { transport, busy: AtomicBool::new(false), state: Lock::new(state), profile }
    }

    #[inline(always)]
    pub fn poll(&self, sink: &impl Sink) -> usize {
        let events = Transport::poll(self, sink);
        if self.busy.load(Relaxed) { events + self.advance(sink) } else { events }
    }

    /// Whether a body of `len` bytes to a rank is worth a single copy.
    #[inline]
    pub fn is_worth_single_copy(&self, rank: usize, len: usize) -> bool {
        len >= SHORTEST_SINGLE_COPY && self.reaches(rank)
    }

    #[inline]
    fn reaches(&self, rank: usize) -> bool {
        self.transport.neighbours[rank].single_copy.is_allowed()
    }

    pub fn transfer(&self, rank: usize, transfer: Transfer) -> Result<(), Transfer> {
        if matches!(transfer.local, LocalBuffer::Atomic(..)) || !self.reaches(rank) {
            return Err(transfer);
        }
        let mut state = self.state.lock();
        if state.peers[rank].unreachable.contains(&transfer.remote.address) {
            return Err(transfer);
        }
        let Transfer { local, remote, .. } = transfer;
        STATS.transfers.add(1);
        STATS.bytes_transferred.add(local.len());
        self.start(&mut state, Operation { rank, local, remote, role: Role::Transfer });
        Ok(())
    }

    /// Starts a transfer together with its target, if that seems to be inside MPI, or copies it all.
    fn start(&self, state: &mut State, mut operation: Operation) {
        self.busy.store(true, Relaxed);
        let (rank, len) = (operation.rank, operation.local.len());
        state.timed = None;
        let is_timed = self.profile.times_long_copies
            && len >= SHORTEST_SINGLE_COPY
            && state.table.is_empty()
            && state.table.ended.is_empty();
        let duel = state.duels.of(self.transport.neighbours[rank].distance, len);
        let guess = self.profile.prefers_single_copy;
        let by_single_copies = if is_timed { duel.choose(guess) } else { duel.leader(guess) };
        if rank != self.transport.me
            && !self.profile.origin_copies_all
            && let Some((name, method, stream)) = self
                .transport
                .with_endpoint(rank, |to| self.ask(state, &operation, by_single_copies, to))
        {
            let now = Instant::now();
            state.timed = is_timed.then_some((now, by_single_copies));
            return state.table.start(name, operation, method, stream, now);
        }
        let outcome = self.copy(&mut operation, 0..len);
        state.table.ended.push_back((operation, outcome));
    }

    /// Asks the target to take part, and returns how. A put begins to stream.
    fn ask(
        &self,
        state: &mut State,
        operation: &Operation,
        by_single_copies: bool,
        to: &mut Endpoint,
    ) -> Option<(wire::Name, Method, Option<Stream>)> {
        let (State { table, peers, .. }, Operation { rank, local, remote, .. }) =
            (state, operation);
        let [own, target] = [self.transport.me, *rank].map(|it| self.transport.neighbours[it].view);
        let (len, put, peer) = (local.len(), local.source(), &mut peers[*rank]);
        to.count(if put.is_some() { len } else { 0 });
        peer.is_absent = peer.is_absent && !to.is_read();
        if by_single_copies && len >= SHORTEST_SINGLE_COPY {
            let stride = single_copy_size(len, table.is_empty()).div_ceil(COPY_UNIT);
            let method = Method::SingleCopy { stride };
            let request = table.propose(remote.address, len, method)?;
            let (there, is_put) = (local.span().address(), put.is_some().into());
            let asked = CopyRequest { request, there, stride: stride as u32, is_put };
            return (to.keeps_up() && to.push(fragment(COPY_REQUEST, &asked, &[]))).then_some((
                request.name,
                method,
                None,
            ));
        }
        if peer.is_absent || put.is_some() && to.ring.is_none() {
            return None;
        }
        let method = Method::Stream { unit: stream_unit(if put.is_some() { target } else { own }) };
        let request = table.propose(remote.address, len, method)?;
        if put.is_none() {
            return to.push(fragment(STREAM_REQUEST, &request, &[])).then_some((
                request.name,
                method,
                None,
            ));
        }
        let mut stream = Stream::new(request, own, target);
        let is_over = !table.has_streams() && stream.run(to, put).1;
        Some((request.name, method, (!is_over).then_some(stream)))
    }

    /// Makes a single copy, with the state locked.
    fn copy(&self, operation: &mut Operation, bytes: Range<usize>) -> Result<(), Failure> {
        STATS.single_copies.add(1);
        let target = &self.transport.neighbours[operation.rank];
        target.single_copy.copy(&mut operation.local, bytes, operation.remote.address)
    }

    /// A peer asks for a get to be streamed.
    fn serve(&self, from: usize, request: wire::Request) {
        let (mut state, origin) = (self.state.lock(), self.transport.neighbours[from].view);
        let mut stream = Stream::new(request, origin, origin);
        let is_over = self.transport.with_endpoint(from, |to| {
            to.count(request.len as usize);
            state.streams.is_empty() && stream.run(to, None).1
        });
        if !is_over {
            state.streams.push_back((from, stream));
            self.busy.store(true, Relaxed);
        }
    }

    /// Whether only a peer can give a poll something to do.
    pub fn is_idle(&self) -> bool {
        !self.busy.load(Relaxed) && self.transport.is_idle()
    }

    pub fn is_drained(&self) -> bool {
        let state = self.state.lock();
        state.table.targets().all(|rank| self.transport.has_closed(rank))
            && state.table.ended.is_empty()
            && self.transport.is_drained()
    }

    pub fn dump(&self) -> String {
        let state = self.state.lock();
        let (own, served) = (state.table.len() + state.declined.len(), state.streams.len());
        format!("  shm: {own} puts and gets under way, {served} streaming for peers\n")
    }
}

fn read<T: FromBytes>(prefix: &[u8]) -> T {
    T::read_from_bytes(prefix).unwrap_or_else(|_| damaged())
}

impl Upper for Rendezvous {
    #[inline(always)]
    fn transport(&self) -> &Transport {
        &self.transport
    }

    fn fragment(&self, from: usize, label: u16, prefix: &[u8], body: &[u8], sink: &impl Sink) {
        match label {
            STREAM_REQUEST => self.serve(from, read(prefix)),
            GET_DATA => self.state.lock().table.receive(from, read(prefix), body),
            PUT_DATA => target::store(read(prefix), self.transport.neighbours[from].view, body),
            COPY_REQUEST if self.reaches(from) => {
                let mut state = self.state.lock();
                state.copies.push_back((from, read(prefix)));
                self.busy.store(true, Relaxed);
            }
            COPY_REQUEST => {}
            WANTS_RTS => self.state.lock().peers[from].wants_rts = true,
            RTS => self.fetch(from, read(prefix), body, sink),
            _ => damaged(),
        }
    }

    fn place(&self, from: usize, head: &[u8]) -> ReceiveBuffer {
        self.take_declined(from, read(head)).unwrap_or_else(|| damaged())
    }

    fn long_frame_began(&self, from: usize, len: usize) {
        self.ask_for_rts(from, len);
    }

    fn abandon(&self, rank: usize) {
        let state = &mut *self.state.lock();
        state.streams.retain(|(origin, _)| *origin != rank);
        state.table.abandon(rank);
        let declined = state.declined.extract_if(.., |fetch| fetch.rank == rank);
        state.table.ended.extend(declined.map(|fetch| (fetch, Err(Failure::Gone))));
        self.busy.store(true, Relaxed);
    }
}
