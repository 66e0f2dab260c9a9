//! Fragments: descriptors with their data, and the free lists that they come from.

use std::alloc::{self, Layout};
use std::ffi::c_void;
use std::ptr::{self, NonNull};

use ferrule_base::sync::Lock;
use ferrule_base::{Channel, Completion, Fault, Span, Token, Word};
use slab::Slab;

use super::{Front, Standard};
use crate::ompi::btl::{Descriptor, Endpoint, RawHandle, Segment, TransferDone};
use crate::ompi::{SUCCESS, layout};

/// Enough for a header alone, and for the shortest messages.
const SMALL: usize = 256;
const CLASSES: usize = 6;

/// The callback of a put, get or atomic, with its arguments.
#[derive(Clone, Copy)]
pub struct TransferCallback {
    pub function: Option<TransferDone>,
    pub local: *mut u8,
    pub handle: RawHandle,
    pub context: *mut c_void,
    pub data: *mut c_void,
}

/// The start of a fragment's allocation. Its data follows.
#[repr(C, align(64))]
struct Header {
    /// First, so that Open MPI's pointer to it is a pointer to the fragment.
    descriptor: Descriptor,
    segments: [Segment; 2],
    front: *const Front,
    endpoint: Endpoint,
    /// Set when the fragment stands for a transfer and not for a send.
    transfer: Option<TransferCallback>,
    /// The fragment's place in [`Lists::all`].
    index: usize,
    capacity: usize,
}

/// A fragment that is out of its free list. Open MPI and the link use it by turns.
pub struct Frag(NonNull<Header>);

// SAFETY: a fragment has one user at a time, whichever thread that is.
unsafe impl Send for Frag {}

impl Completion for Frag {
    const CHANNEL: Channel = Channel::Btl;

    #[inline(always)]
    fn into_word(self) -> usize {
        self.0.as_ptr().expose_provenance()
    }

    #[inline(always)]
    fn from_word(word: Word<Self>) -> Self {
        // SAFETY: the word is what `into_word` made of a fragment, and comes back once.
        unsafe { Self::from_descriptor(ptr::with_exposed_provenance_mut(word.get())) }
    }
}

impl Frag {
    /// # Safety
    /// `descriptor` came from [`Frag::descriptor`], and nobody else uses the fragment now.
    #[inline(always)]
    pub unsafe fn from_descriptor(descriptor: *mut Descriptor) -> Self {
        // SAFETY: the caller's promise; the descriptor is the header's first field.
        Self(unsafe { NonNull::new_unchecked(descriptor.cast()) })
    }

    #[inline(always)]
    fn header(&mut self) -> &mut Header {
        // SAFETY: `Pool::take` filled the header in, and this is the fragment's only user.
        unsafe { self.0.as_mut() }
    }

    #[inline(always)]
    pub fn descriptor(self) -> *mut Descriptor {
        self.0.as_ptr().cast()
    }

    /// Hands the fragment to a link, for a send to `endpoint` or for a transfer.
    #[inline(always)]
    pub fn into_token(mut self, endpoint: Endpoint, transfer: Option<TransferCallback>) -> Token {
        let header = self.header();
        (header.endpoint, header.transfer) = (endpoint, transfer);
        Token::new(self)
    }

    /// The segments as they are now; the second may be empty.
    #[inline(always)]
    pub fn segments(&mut self) -> [Span; 2] {
        // SAFETY: the first is the fragment's own data. The second is the user's buffer, which
        // Open MPI keeps until the callback. Open MPI may only have shortened them.
        self.header().segments.map(|each| unsafe { Span::new(each.address, each.len as usize) })
    }

    #[inline(always)]
    pub fn is_urgent(&mut self) -> bool {
        self.header().descriptor.flags as usize & layout::DESCRIPTOR_PRIORITY != 0
    }

    /// Adds the user's own bytes as a second segment.
    pub fn append(&mut self, data: Span) {
        let header = self.header();
        header.segments[1] = Segment { address: data.start(), len: data.len() as u64 };
        header.descriptor.segment_count = 2;
    }

    pub fn shorten(&mut self, len: usize) {
        self.header().segments[0].len = len as u64;
    }

    #[inline(always)]
    fn front(&mut self) -> &'static Front {
        // SAFETY: the module that made the fragment owns it, and so outlives it.
        unsafe { &*self.header().front }
    }

    /// Returns the fragment to its free list.
    #[inline]
    pub fn release(mut self) {
        self.front().pool.give(self);
    }

    /// Tells Open MPI that the send or the transfer is over.
    pub fn complete(mut self, outcome: Result<(), Fault>) {
        let front = self.front();
        if !front.is_open() {
            return;
        }
        let status = if outcome.is_ok() { SUCCESS } else { layout::ERR_UNREACH };
        let Header { endpoint, transfer, descriptor: Descriptor { on_done, flags, .. }, .. } =
            *self.header();
        if let Some(TransferCallback { function, local, handle, context, data }) = transfer {
            self.release();
            front.transfers.update(|count| Some(count - 1));
            if let Some(function) = function {
                // SAFETY: these are the arguments that Open MPI gave with the callback.
                unsafe { function(front.table(), endpoint, local, handle, context, data, status) };
            }
            return;
        }
        if let Some(on_done) = on_done {
            // SAFETY: Open MPI set the callback for this descriptor. Unless the BTL owns the
            // descriptor, the callback may free it or send it again, so it is not touched after.
            unsafe { on_done(front.table(), endpoint, self.0.as_ptr().cast(), status) };
        }
        if flags as usize & layout::DESCRIPTOR_OWNED != 0 {
            self.release();
        }
    }
}

/// Free lists for a few sizes of fragment. They grow without limit, and shrink again.
pub struct Pool {
    sizes: [usize; CLASSES],
    /// How many small fragments to make at once.
    batch: usize,
    most_free: usize,
    lists: Lock<Lists>,
}

#[derive(Default)]
struct Lists {
    free: [Vec<Frag>; CLASSES],
    /// Every fragment, free or not, so that those still in flight at the end are freed too.
    all: Slab<Block>,
}

/// The allocation of one fragment.
struct Block(NonNull<Header>, Layout);

// SAFETY: a block is plain memory.
unsafe impl Send for Block {}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `Lists::make` allocated it with this layout.
        unsafe { alloc::dealloc(self.0.as_ptr().cast(), self.1) };
    }
}

impl Lists {
    #[cold]
    fn make(&mut self, capacity: usize) -> Option<Frag> {
        let size = size_of::<Header>().checked_add(capacity)?;
        let layout = Layout::from_size_align(size, align_of::<Header>()).ok()?;
        // SAFETY: the layout is not empty.
        let header = NonNull::new(unsafe { alloc::alloc(layout) })?.cast::<Header>();
        let nothing = Segment { address: ptr::null_mut(), len: 0 };
        let blank = Header {
            descriptor: Descriptor::new(ptr::null_mut(), 0),
            segments: [nothing; 2],
            front: ptr::null(),
            endpoint: ptr::null_mut(),
            transfer: None,
            index: self.all.insert(Block(header, layout)),
            capacity,
        };
        // SAFETY: the allocation starts with room for a header.
        unsafe { header.write(blank) };
        Some(Frag(header))
    }

    #[cold]
    fn stock_small(&mut self, count: usize) {
        let made: Vec<Frag> = (0..count).map_while(|_| self.make(SMALL)).collect();
        self.free[0].extend(made);
    }
}

impl Pool {
    pub fn new(standard: &Standard, eager_limit: usize, max_send_size: usize) -> Self {
        let mut lists = Lists::default();
        lists.stock_small(standard.free_list_num);
        let below = |size: usize| size.min(eager_limit);
        Self {
            sizes: [
                SMALL,
                below(2 << 10),
                below(12 << 10),
                below(65 << 10),
                eager_limit,
                max_send_size,
            ]
            .map(|size| size.max(SMALL)),
            batch: standard.free_list_inc,
            most_free: usize::try_from(standard.free_list_max).unwrap_or(usize::MAX),
            lists: Lock::new(lists),
        }
    }

    #[inline(always)]
    fn class(&self, size: usize) -> Option<usize> {
        self.sizes.iter().position(|&capacity| size <= capacity)
    }

    /// A fragment with one segment of `size` bytes. `None` means that the heap is exhausted.
    #[inline]
    pub fn take(&self, front: &Front, size: usize, flags: u32) -> Option<Frag> {
        let mut lists = self.lists.lock();
        let mut frag = match self.class(size) {
            Some(class) => {
                if class == 0 && lists.free[0].is_empty() {
                    lists.stock_small(self.batch);
                }
                lists.free[class].pop().or_else(|| lists.make(self.sizes[class]))
            }
            None => lists.make(size),
        }?;
        let raw = frag.0.as_ptr();
        let header = frag.header();
        // SAFETY: this only takes the address of a field of a live header.
        header.descriptor = Descriptor::new(unsafe { &raw mut (*raw).segments }.cast(), flags);
        header.segments = [
            Segment { address: raw.wrapping_add(1).cast(), len: size as u64 },
            Segment { address: ptr::null_mut(), len: 0 },
        ];
        header.front = front;
        Some(frag)
    }

    #[inline]
    fn give(&self, mut frag: Frag) {
        let Header { index, capacity, .. } = *frag.header();
        let mut lists = self.lists.lock();
        match self.class(capacity) {
            Some(class) if lists.free[class].len() < self.most_free => lists.free[class].push(frag),
            _ => drop(lists.all.remove(index)),
        }
    }
}
