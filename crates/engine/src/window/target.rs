//! The side of a window that applies batches to this rank's memory, and answers them.
//!
//! One origin's batches are applied in order. Those from the one that asks for a lock on are kept
//! until it is granted. Every record is checked against the [`Regions`].

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use ferrule_link::Link;
use rustc_hash::FxHashMap;
use zerocopy::FromBytes;

use super::lock::{Control, Waiter};
use super::memory::grow;
use super::outbox::{Address, Outbox};
use super::regions::Regions;
use super::segment::Segment;
use super::wire::{self, Header, Part, Record, flag, form};
use super::{Memory, Mode, STATS, Shape};
use crate::datatype::Layout;

#[derive(Default)]
pub struct Exposure {
    pub regions: Regions,
    /// This rank's segment and its place there, once the window can be used.
    pub control: Option<(Arc<Segment>, usize)>,
    /// The origins that have ended an access epoch, and have not been waited for.
    pub completes: usize,
    origins: FxHashMap<u32, Origin>,
    waiting: VecDeque<(Address, Waiter)>,
}

#[derive(Default)]
struct Origin {
    /// Its exposure epochs that this rank has not used.
    posts: usize,
    holds: Option<Mode>,
    /// The batches that wait for the lock.
    kept: VecDeque<(Header, Vec<u8>)>,
    layout: Option<Layout>,
    /// What has come of the next layout.
    description: Vec<u8>,
    /// A record has been refused since the last reply.
    refused: bool,
    /// The last record was refused, and so are further parts of its operation.
    refusing: bool,
}

fn control_of(place: &Option<(Arc<Segment>, usize)>) -> &Control {
    let (segment, index) = place.as_ref().expect("frames come only to a window that is ready");
    segment.control(*index)
}

impl Exposure {
    pub fn posted(&mut self, from: Address) {
        self.origins.entry(from.rank).or_default().posts += 1;
    }

    /// Uses up one of `rank`'s exposure epochs, if there is one.
    pub fn take_post(&mut self, rank: usize) -> Option<()> {
        let origin = self.origins.get_mut(&(rank as u32))?;
        origin.posts = origin.posts.checked_sub(1)?;
        Some(())
    }

    #[inline]
    pub fn batch<L: Link>(
        &mut self,
        outbox: &mut Outbox<L>,
        from: Address,
        header: Header,
        body: &[u8],
    ) {
        let (origin, control) =
            (self.origins.entry(from.rank).or_default(), control_of(&self.control));
        if !origin.kept.is_empty() {
            return origin.kept.push_back((header, body.to_vec()));
        }
        if let Some(Err(waiter)) = header.mode().map(|mode| control.lock(mode)) {
            origin.kept.push_back((header, body.to_vec()));
            self.waiting.push_back((from, waiter));
            control.watch(true);
        } else {
            origin.serve(outbox, (&self.regions, control), from, header, body);
            self.completes += usize::from(header.flags & flag::COMPLETE != 0);
        }
        if !self.waiting.is_empty() {
            self.grant(outbox);
        }
    }

    /// Gives the lock to those that can now have it.
    #[inline(never)]
    pub fn grant<L: Link>(&mut self, outbox: &mut Outbox<L>) {
        let control = control_of(&self.control);
        while let Some(at) = self.waiting.iter().position(|(_, waiter)| control.retry(waiter)) {
            let (from, _) = self.waiting.remove(at).expect("just found");
            let origin = self.origins.entry(from.rank).or_default();
            for (header, body) in mem::take(&mut origin.kept) {
                origin.serve(outbox, (&self.regions, control), from, header, &body);
            }
        }
        control.watch(!self.waiting.is_empty());
    }

    pub fn dump(&self) -> impl Iterator<Item = String> {
        self.waiting.iter().map(|(from, _)| format!("rank {} waits for the lock here", from.rank))
    }
}

impl Origin {
    /// The lock that the batch asks for has been taken.
    #[inline]
    fn serve<L: Link>(
        &mut self,
        outbox: &mut Outbox<L>,
        (regions, control): (&Regions, &Control),
        from: Address,
        header: Header,
        mut body: &[u8],
    ) {
        let mut flags = 0;
        if let Some(mode) = header.mode() {
            (self.holds, flags) = (Some(mode), flag::GRANTED);
        }
        let mut reply = outbox.buffer();
        let room = outbox.max_message() - size_of::<Header>();
        while !body.is_empty() {
            if self.record((regions, control), &mut body, &mut reply, room).is_none() {
                STATS.dropped.add(1);
                self.refused = true;
                break;
            }
        }
        if header.flags & flag::UNLOCK != 0
            && let Some(mode) = self.holds.take()
        {
            control.unlock(mode);
        }
        if header.flags & flag::ANSWER == 0 {
            return outbox.recycle(reply);
        }
        flags |= if mem::take(&mut self.refused) { flag::REFUSED } else { 0 };
        let header = Header { mark: header.mark, ..from.header(flags) };
        outbox.send(from.peer, wire::REPLY, header, reply, || None);
    }

    /// Takes one record off `body` and does it. `None` says that it is malformed.
    #[inline(always)]
    fn record(
        &mut self,
        (regions, control): (&Regions, &Control),
        body: &mut &[u8],
        reply: &mut Vec<u8>,
        room: usize,
    ) -> Option<()> {
        let record = Record::read_from_bytes(body.split_off(..size_of::<Record>())?).ok()?;
        let (address, len) = (record.address.get() as usize, record.len.get() as usize);
        if record.kind == wire::LAYOUT {
            return self.describe(body.split_off(..len)?, address);
        }
        let (action, fetched) = (record.action()?, if record.fetches() { len } else { 0 });
        let (memory, position) = if record.form == form::WHOLE {
            // SAFETY: all of it is checked, and it is used only in this call.
            (unsafe { regions.find(address, Shape::bytes(len), 0..len) }, 0)
        } else {
            let part = Part::read_from_bytes(body.split_off(..size_of::<Part>())?).ok()?;
            (self.find_part(regions, record, part)?, part.position.get() as usize)
        };
        let operand = body.split_off(..action.operand_len(len))?;
        if reply.len() + fetched >= room {
            return None;
        }
        if record.fetches() {
            reply.push(if memory.is_some() { wire::FETCHED } else { !wire::FETCHED });
        }
        let Some(mut memory) = memory else {
            self.refused = true;
            return Some(());
        };
        let old = grow(reply, fetched);
        if action.is_atomic() {
            control.atomically(|| memory.apply(action, position, operand, old));
        } else {
            memory.apply(action, position, operand, old);
        }
        Some(())
    }

    /// The memory of a record that is a part of an operation, unless the operation is refused. The
    /// first part has all of it checked, so that a refused operation touches nothing.
    #[inline(never)]
    fn find_part(
        &mut self,
        regions: &Regions,
        record: Record,
        part: Part,
    ) -> Option<Option<Memory>> {
        let (count, position) = (part.count.get() as usize, part.position.get() as usize);
        let shape = match record.form {
            form::SPREAD => Shape::items(self.layout.as_ref()?, count).ok()?,
            _ => Shape::bytes(count),
        };
        let end =
            position.checked_add(record.len.get() as usize).filter(|&end| end <= shape.size)?;
        let checked = if position == 0 { 0..shape.size } else { position..end };
        // SAFETY: the record's bytes are among those checked, and are used only while it is done.
        let memory = unsafe { regions.find(record.address.get() as usize, shape, checked) };
        self.refusing = memory.is_none() || position > 0 && self.refusing;
        Some(memory.filter(|_| !self.refusing))
    }

    #[inline(never)]
    fn describe(&mut self, part: &[u8], whole: usize) -> Option<()> {
        self.layout = None;
        self.description.extend_from_slice(part);
        if self.description.len() >= whole {
            self.layout = Some(Layout::parse(&mem::take(&mut self.description)).ok()?);
        }
        Some(())
    }
}
