//! What a poll does for the transfers under way.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ferrule_base::{Fault, LocalBuffer, Sink, Transfer};

use super::table::{Operation, Outcome, Role};
use super::target::{self, Stream};
use super::wire::{CopyRequest, DECLINED, FETCHED};
use super::{Rendezvous, State};
use crate::shm::single_copy::Failure;
use crate::shm::tuning::rendezvous::LONGEST_STALL;

impl Rendezvous {
    /// Returns the number of events.
    #[inline(never)]
    pub(super) fn advance(&self, sink: &impl Sink) -> usize {
        let mut state = self.state.lock();
        state.table.reap();
        let mut events = self.run_streams(&mut state);
        let mut copies = self.copy_what_is_due(&mut state);
        if std::mem::take(&mut state.has_new_fetch) {
            copies += self.see_fetches_through(&mut state);
        }
        let is_over = |(origin, asked): &mut (usize, CopyRequest)| {
            asked.request.name.claim(self.transport.neighbours[*origin].view).left().is_none()
        };
        while state.copies.pop_front_if(is_over).is_some() {}
        // Where both ranks have copying to do, each is best at its own.
        if copies == 0
            && let Some((origin, asked)) = state.copies.pop_front()
        {
            drop(state);
            let has_more = target::copy_some(asked, &self.transport.neighbours[origin]);
            state = self.state.lock();
            if has_more {
                state.copies.push_front((origin, asked));
            }
            events += 1;
        }
        // Only those that are there now: their callbacks may add more without end.
        for _ in 0..state.table.ended.len() {
            let Some((operation, outcome)) = state.table.ended.pop_front() else { break };
            if let Some((start, by_single_copies)) = state.timed.take().filter(|_| outcome.is_ok())
            {
                let (distance, len) =
                    (self.transport.neighbours[operation.rank].distance, operation.local.len());
                state.duels.of(distance, len).record(by_single_copies, len, start.elapsed());
            }
            drop(state);
            self.report(operation, outcome, sink);
            events += 1;
            state = self.state.lock();
        }
        let State { table, streams, copies: asked, .. } = &*state;
        let is_idle = table.is_empty() && table.ended.is_empty();
        self.busy.store(!is_idle || !streams.is_empty() || !asked.is_empty(), Relaxed);
        events + copies
    }

    /// Returns the number of fragments.
    fn run_streams(&self, state: &mut State) -> usize {
        let (mut fragments, mut full) = (0, None);
        let mut run = |rank, stream: &mut Stream, put: Option<&[u8]>| {
            full != Some(rank) && {
                let (sent, is_over) = self.transport.with_endpoint(rank, |to| stream.run(to, put));
                fragments += sent;
                full = if is_over { full } else { Some(rank) };
                is_over
            }
        };
        state.streams.retain_mut(|(rank, stream)| !run(*rank, stream, None));
        state.table.stream_puts(run);
        fragments
    }

    /// Returns the number of copies.
    fn copy_what_is_due(&self, State { table, peers, .. }: &mut State) -> usize {
        if table.is_empty() {
            return 0;
        }
        let all = table.take_due(Instant::now());
        for due in &all {
            table.finish(due, |operation| {
                peers[operation.rank].is_absent |= due.is_overdue;
                (self.copy(operation, due.bytes.clone()), Instant::now())
            });
        }
        all.len()
    }

    /// The poll that finds a request to send sees it through, unless the sender stalls over its
    /// share: this rank may be about to leave MPI, and the sender waits for its word.
    fn see_fetches_through(&self, state: &mut State) -> usize {
        let (mut copies, mut busy_at) = (0, Instant::now());
        while state.table.is_fetching() && busy_at.elapsed() < LONGEST_STALL {
            state.table.reap();
            let more = self.copy_what_is_due(state);
            if more > 0 {
                (copies, busy_at) = (copies + more, Instant::now());
            }
        }
        copies
    }

    fn report(&self, operation: Operation, outcome: Outcome, sink: &impl Sink) {
        let outcome = match outcome {
            Ok(()) => Ok(()),
            Err(Failure::BadBuffer) => Err(Fault::BadBuffer),
            Err(Failure::Unreachable(range)) => {
                self.state.lock().peers[operation.rank].unreachable = range;
                return self.fall_back(operation, sink);
            }
            Err(Failure::Gone) => {
                self.transport.lose(operation.rank, self, sink);
                Err(Fault::PeerLost)
            }
        };
        if let Role::Fetch(name) = operation.role {
            name.claim(self.transport.neighbours[operation.rank].view).confirm(FETCHED);
        }
        if let Some(token) = operation.local.finish() {
            sink.done(token, outcome);
        }
    }

    /// Starts over with frames, for memory that a single copy did not reach.
    #[cold]
    fn fall_back(&self, operation: Operation, sink: &impl Sink) {
        let target = &self.transport.neighbours[operation.rank];
        match operation {
            Operation { role: Role::Fetch(name), .. } => {
                self.state.lock().declined.push(operation);
                name.claim(target.view).confirm(DECLINED);
            }
            Operation { role: Role::Send(name), rank, local: LocalBuffer::Put(body), .. } => {
                self.send_declined(rank, name, body);
            }
            Operation { local, remote, .. } => {
                sink.emulate(target.peer, Transfer { local, local_pin: None, remote });
            }
        }
    }
}
