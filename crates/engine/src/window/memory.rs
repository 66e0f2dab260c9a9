//! An operation's buffers, and what it does to its target's memory.

use std::ops::Range;
use std::ptr;

use ferrule_base::{LocalBuffer, Span, Token};

use super::lock::Control;
use super::policy::CHUNK;
use super::{Error, Result};
use crate::datatype::{Layout, Walker};
use crate::op::{Element, Op, Reduction};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Put,
    Get,
    Replace,
    /// `MPI_NO_OP`.
    Keep,
    /// Its operand is the new value and then the expected one.
    CompareSwap,
    /// One for which there is a [`Reduction`].
    Reduce(Op, Element),
}

impl Action {
    /// The bytes of operand for `len` bytes of the window.
    #[inline(always)]
    pub(super) fn operand_len(self, len: usize) -> usize {
        match self {
            Self::Get | Self::Keep => 0,
            Self::CompareSwap => 2 * len,
            _ => len,
        }
    }

    #[inline(always)]
    pub(super) fn is_atomic(self) -> bool {
        !matches!(self, Self::Put | Self::Get)
    }
}

/// Where data lies, from some address on.
#[derive(Clone, Copy)]
pub struct Shape<'a> {
    pub(super) offset: isize,
    /// Packed.
    pub(super) size: usize,
    /// The layout and the count, unless the data is one run of bytes.
    pub(super) spread: Option<(&'a Layout, usize)>,
}

impl<'a> Shape<'a> {
    #[inline(always)]
    pub fn bytes(size: usize) -> Self {
        Self { offset: 0, size, spread: None }
    }

    #[inline(always)]
    pub fn items(layout: &'a Layout, count: usize) -> Result<Self> {
        let size = layout.size_of(count).ok_or(Error::Range)?;
        Ok(match layout.contiguous(count) {
            Some(offset) => Self { offset, size, spread: None },
            None => Self { offset: 0, size, spread: Some((layout, count)) },
        })
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// The addresses within which it lies when it is placed at `address`.
    #[inline(always)]
    pub(super) fn bounds(&self, address: usize) -> Option<Range<usize>> {
        let address = address.wrapping_add_signed(self.offset);
        let Some((layout, count)) = self.spread else {
            return Some(address..address.checked_add(self.size)?);
        };
        let Range { start, end } = layout.bounds(count)?;
        Some(address.checked_add_signed(start)?..address.checked_add_signed(end)?)
    }
}

/// Data in this process. A position counts its packed bytes.
#[derive(Clone)]
pub struct Memory {
    address: usize,
    size: usize,
    spread: Option<(Layout, usize)>,
}

impl Memory {
    pub const EMPTY: Self = Self { address: 0, size: 0, spread: None };

    /// # Safety
    /// `address` is exposed. The data stays mapped until the operation that takes it is complete
    /// here, is writable if it is a destination, and is left to that operation.
    #[inline(always)]
    pub unsafe fn new(address: usize, Shape { offset, size, spread }: Shape) -> Self {
        let spread = spread.map(|(layout, count)| (layout.clone(), count));
        Self { address: address.wrapping_add_signed(offset), size, spread }
    }

    /// The bytes at `position`, if all the data is one run.
    #[inline(always)]
    pub(super) fn span(&self, position: usize, len: usize) -> Option<Span> {
        assert!(position <= self.size && len <= self.size - position);
        let start = ptr::with_exposed_provenance_mut(self.address + position);
        // SAFETY: the promise of `new`'s caller, for bytes within the data.
        self.spread.is_none().then(|| unsafe { Span::new(start, len) })
    }

    #[inline(always)]
    fn bytes(&self, position: usize, len: usize) -> Option<&[u8]> {
        // SAFETY: the promise of `new`'s caller.
        self.span(position, len).map(|span| unsafe { span.bytes() })
    }

    #[inline(always)]
    fn bytes_mut(&mut self, position: usize, len: usize) -> Option<&mut [u8]> {
        // SAFETY: the promise of `new`'s caller; only destinations are written.
        self.span(position, len).map(|span| unsafe { span.bytes_mut() })
    }

    #[inline(never)]
    fn walker(&self, position: usize) -> Walker {
        let (layout, count) = self.spread.clone().expect("the data is spread");
        let start = ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: the promise of `new`'s caller.
        let mut walker = unsafe { Walker::new(start, count, layout) };
        walker.seek(position);
        walker
    }

    #[inline(always)]
    fn read(&self, position: usize, to: &mut [u8]) {
        match self.bytes(position, to.len()) {
            Some(bytes) => Span::copy(bytes, to),
            None => _ = self.walker(position).pack(to),
        }
    }

    #[inline(always)]
    pub(super) fn write(&mut self, position: usize, from: &[u8]) {
        match self.bytes_mut(position, from.len()) {
            Some(bytes) => Span::copy(from, bytes),
            None => _ = self.walker(position).unpack(from),
        }
    }

    #[inline(always)]
    pub(super) fn append(&self, position: usize, len: usize, to: &mut Vec<u8>) {
        match self.bytes(position, len) {
            Some(bytes) => to.extend_from_slice(bytes),
            None => self.read(position, grow(to, len)),
        }
    }

    /// Does `action` at `position`, and first copies what was there to `old`.
    #[inline(always)]
    pub(super) fn apply(
        &mut self,
        action: Action,
        position: usize,
        operand: &[u8],
        old: &mut [u8],
    ) {
        if !old.is_empty() {
            self.read(position, old);
        }
        match action {
            Action::Get | Action::Keep => {}
            Action::Put | Action::Replace => self.write(position, operand),
            Action::CompareSwap => {
                let (new, expected) = operand.split_at(old.len());
                if old == expected {
                    self.write(position, new);
                }
            }
            Action::Reduce(op, element) => {
                let reduction = Reduction::new(op, element).expect("checked before");
                match self.bytes_mut(position, operand.len()) {
                    Some(bytes) => reduction.apply(operand, bytes),
                    None => self.reduce_spread(reduction, position, operand),
                }
            }
        }
    }

    #[inline(never)]
    fn reduce_spread(&mut self, reduction: Reduction, position: usize, operand: &[u8]) {
        let mut gathered = [0; CHUNK];
        for (position, operand) in (position..).step_by(CHUNK).zip(operand.chunks(CHUNK)) {
            let gathered = &mut gathered[..operand.len()];
            self.read(position, gathered);
            reduction.apply(operand, gathered);
            self.write(position, gathered);
        }
    }

    #[inline(always)]
    fn copy_to(&self, to: &mut Self, size: usize) {
        if let Some(bytes) = self.bytes(0, size) {
            to.write(0, bytes);
        } else {
            self.pack_to(to, size);
        }
    }

    #[inline(never)]
    fn pack_to(&self, to: &mut Self, size: usize) {
        if let Some(bytes) = to.bytes_mut(0, size) {
            return self.read(0, bytes);
        }
        let mut packed = [0; CHUNK];
        for position in (0..size).step_by(CHUNK) {
            let packed = &mut packed[..CHUNK.min(size - position)];
            self.read(position, packed);
            to.write(position, packed);
        }
    }
}

/// Adds `len` bytes to `buffer`, and returns them.
#[inline(always)]
pub fn grow(buffer: &mut Vec<u8>, len: usize) -> &mut [u8] {
    let start = buffer.len();
    buffer.resize(start + len, 0);
    &mut buffer[start..]
}

pub struct Operation<'a> {
    pub action: Action,
    /// Empty if the action has no operand.
    pub operand: Memory,
    /// Where the target's old data goes. A get and a compare-and-swap have one.
    pub result: Option<Memory>,
    pub rank: usize,
    pub displacement: isize,
    pub shape: Shape<'a>,
}

impl Operation<'_> {
    /// The bytes of the window that it works on.
    #[inline(always)]
    pub(super) fn size(&self) -> Result<usize> {
        let size = match self.action {
            Action::Get | Action::Keep => self.shape.size,
            Action::CompareSwap => self.operand.size / 2,
            _ => self.operand.size,
        };
        let fits = size <= self.shape.size && self.result.as_ref().is_none_or(|it| size <= it.size);
        if fits { Ok(size) } else { Err(Error::Truncated) }
    }

    /// Does it, on a target in this process.
    #[inline(always)]
    pub(super) fn perform<'a>(
        &mut self,
        target: &mut Memory,
        size: usize,
        control: impl FnOnce() -> &'a Control,
    ) {
        let action = self.action;
        match (action, &mut self.result) {
            (Action::Put, _) => return self.operand.copy_to(target, size),
            (Action::Get, Some(result)) => return target.copy_to(result, size),
            _ => {}
        }
        let old = self.result.as_mut().map_or(Some(&mut [][..]), |it| it.bytes_mut(0, size));
        match (self.operand.bytes(0, action.operand_len(size)), old) {
            (Some(operand), Some(old)) if size <= CHUNK => {
                control().atomically(|| target.apply(action, 0, operand, old));
            }
            _ => self.accumulate_in_chunks(target, size, control()),
        }
    }

    #[inline(never)]
    fn accumulate_in_chunks(&mut self, target: &mut Memory, size: usize, control: &Control) {
        let (action, mut packed, mut old) = (self.action, Vec::new(), Vec::new());
        for position in (0..size).step_by(CHUNK) {
            let len = CHUNK.min(size - position);
            let (at, operand_len) = (action.operand_len(position), action.operand_len(len));
            let operand = self.operand.bytes(at, operand_len).unwrap_or_else(|| {
                packed.resize(operand_len, 0);
                self.operand.read(at, &mut packed);
                &packed
            });
            old.resize(if self.result.is_some() { len } else { 0 }, 0);
            control.atomically(|| target.apply(action, position, operand, &mut old));
            self.result.iter_mut().for_each(|result| result.write(position, &old));
        }
    }

    /// Whether it is a put or get of one run of bytes, on both sides.
    #[inline(always)]
    pub(super) fn is_plain(&self) -> bool {
        let local = self.result.as_ref().unwrap_or(&self.operand);
        !self.action.is_atomic() && local.spread.is_none() && self.shape.spread.is_none()
    }

    /// Its buffer, for the link, if it [is plain](Self::is_plain). It is not complete until `done`
    /// comes back.
    pub(super) fn lend(&self, size: usize, done: Token) -> LocalBuffer {
        let (action, local) = match &self.result {
            Some(result) => (ferrule_base::Action::Get, result),
            None => (ferrule_base::Action::Put, &self.operand),
        };
        // SAFETY: the promise of `Memory::new`'s caller.
        unsafe { LocalBuffer::new(action, local.span(0, size).expect("one run"), Some(done)) }
    }
}
