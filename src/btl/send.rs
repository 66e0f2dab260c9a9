//! The entries that send. None refuses work: what cannot leave now waits in the link.

use std::ffi::{c_int, c_void};
use std::ptr;

use ferrule_base::{Channel, Head, Label, MAX_HEAD, Outgoing, SendBuffer, Shape, Span};
use ferrule_link::Link;

use super::frag::Frag;
use super::module::{Front, Module, peer_of};
use crate::ompi::btl::{Descriptor, Endpoint, ModuleTable};
use crate::ompi::{Convertor, SUCCESS, entry, layout};

/// The length of the header that pml/ob1 puts before a short message. Knowing it shortens the
/// straight line of [`sendi`]; any other, such as a debug build's, goes the general way.
const MATCH_HEADER: usize = 14;
/// The tags of pml/ob1's ACK, PUT and FIN, which it takes in any order.
const ANSWERS: [usize; 3] = [layout::TAG_PML + 4, layout::TAG_PML + 8, layout::TAG_PML + 9];

#[inline(never)]
fn descriptor(front: &Front, size: usize, flags: u32) -> *mut Descriptor {
    front.pool.take(front, size, flags).map_or(ptr::null_mut(), Frag::descriptor)
}

pub(super) unsafe extern "C" fn alloc<L: Link>(
    table: *mut ModuleTable,
    _: Endpoint,
    _order: u8,
    size: usize,
    flags: u32,
) -> *mut Descriptor {
    // SAFETY: Open MPI passes the table that this function is in.
    entry(|| descriptor(&unsafe { Module::<L>::of(table) }.front, size, flags))
}

pub(super) unsafe extern "C" fn free(_: *mut ModuleTable, descriptor: *mut Descriptor) -> c_int {
    // SAFETY: Open MPI gives back a descriptor of ours that it holds.
    entry(|| unsafe { Frag::from_descriptor(descriptor) }.release());
    SUCCESS
}

pub(super) unsafe extern "C" fn prepare_src<L: Link>(
    table: *mut ModuleTable,
    _: Endpoint,
    convertor: *mut c_void,
    _order: u8,
    reserve: usize,
    size: *mut usize,
    flags: u32,
) -> *mut Descriptor {
    entry(|| {
        // SAFETY: Open MPI passes the table that this function is in, a prepared convertor whose
        // buffer lasts until the callback, and the size to read and update.
        let (module, convertor, size) =
            unsafe { (Module::<L>::of(table), Convertor::new(convertor), &mut *size) };
        let front = &module.front;
        let wanted = (*size).min(module.link.max_message().saturating_sub(reserve));
        let in_place = wanted > 0 && reserve <= MAX_HEAD && convertor.contiguous().is_some();
        let room = if in_place { reserve } else { reserve + wanted };
        let Some(mut frag) = front.pool.take(front, room, flags) else { return ptr::null_mut() };
        if in_place {
            let data = convertor.take_in_place(wanted).expect("the data is contiguous");
            frag.append(data);
            *size = data.len();
        } else {
            let room = frag.segments()[0].skip(reserve);
            *size = if wanted > 0 { pack(convertor, room) } else { 0 };
            frag.shorten(reserve + *size);
        }
        frag.descriptor()
    })
}

/// Packs the next fragment, and returns its length. The receiver's pml/ob1 unpacks a message's
/// first fragment by itself, and may misplace an element that is cut in two.
fn pack(convertor: Convertor, room: Span) -> usize {
    convertor.take_over();
    let len = convertor.walker().map_or(room.len(), |walker| walker.whole_elements(room.len()));
    convertor.pack(room.take(len))
}

/// Always accepts, and calls back from progress.
pub(super) unsafe extern "C" fn send<L: Link>(
    table: *mut ModuleTable,
    endpoint: Endpoint,
    descriptor: *mut Descriptor,
    tag: u8,
) -> c_int {
    entry(|| {
        // SAFETY: Open MPI passes the table that this function is in, and hands over a descriptor
        // of ours.
        let (module, mut frag) =
            unsafe { (Module::<L>::of(table), Frag::from_descriptor(descriptor)) };
        module.front.departures.require(peer_of(endpoint));
        let (head, body) = match frag.segments() {
            [whole, rest] if rest.is_empty() => (Head::EMPTY, whole),
            // SAFETY: these are the fragment's own bytes.
            [head, body] => (Head::new(unsafe { head.bytes() }), body),
        };
        let frame = Outgoing {
            label: Label::new(Channel::Btl, tag),
            shape: Shape::Message,
            background: !frag.is_urgent(),
            head,
            // SAFETY: Open MPI leaves the segments alone until the callback, which this token brings.
            body: unsafe { SendBuffer::new(body, Some(frag.into_token(endpoint, None))) },
        };
        match ANSWERS.contains(&usize::from(tag)) {
            true => module.link.send_ack(peer_of(endpoint), frame),
            false => module.link.send(peer_of(endpoint), frame),
        }
        SUCCESS
    })
}

/// Sends pml/ob1's shortest messages by a straight line, and leaves the rest to [`any_sendi`].
pub(super) unsafe extern "C" fn sendi<L: Link>(
    table: *mut ModuleTable,
    endpoint: Endpoint,
    convertor: *mut c_void,
    header: *mut u8,
    header_size: usize,
    size: usize,
    order: u8,
    flags: u32,
    tag: u8,
    declined: *mut *mut Descriptor,
) -> c_int {
    // SAFETY: the arguments are Open MPI's, as `any_sendi` describes them.
    entry(|| unsafe {
        let (link, label) = (&*Module::<L>::of(table).link, Label::new(Channel::Btl, tag));
        if header_size == MATCH_HEADER
            && let Some(payload) =
                payload(convertor, size, |it| it.whole().filter(|it| it.len() == size))
            && let head = Span::new(header, MATCH_HEADER)
            && link.try_send_in_line(peer_of(endpoint), label, head.bytes(), payload.bytes())
        {
            return SUCCESS;
        }
        any_sendi::<L>(
            table,
            endpoint,
            convertor,
            header,
            header_size,
            size,
            order,
            flags,
            tag,
            declined,
        )
    })
}

/// What `find` makes of the convertor, which a message without data does not have.
///
/// # Safety
/// Unless `size` is 0, `convertor` is prepared, and lasts as long as the result is in use.
#[inline(always)]
unsafe fn payload(
    convertor: *mut c_void,
    size: usize,
    find: impl FnOnce(Convertor) -> Option<Span>,
) -> Option<Span> {
    match size {
        0 => Some(Span::EMPTY),
        // SAFETY: the caller's promise.
        _ => find(unsafe { Convertor::new(convertor) }),
    }
}

/// Sends contiguous data straight from the user's buffer, or declines with a descriptor.
#[inline(never)]
unsafe extern "C" fn any_sendi<L: Link>(
    table: *mut ModuleTable,
    endpoint: Endpoint,
    convertor: *mut c_void,
    header: *mut u8,
    header_size: usize,
    payload_size: usize,
    _order: u8,
    flags: u32,
    tag: u8,
    declined: *mut *mut Descriptor,
) -> c_int {
    entry(|| {
        // SAFETY: Open MPI passes the table that this function is in, and a header that lasts
        // for the call.
        let (module, header) = unsafe { (Module::<L>::of(table), Span::new(header, header_size)) };
        // SAFETY: with a payload, the convertor is prepared.
        let payload = unsafe {
            payload(convertor, payload_size, |it| Some(it.contiguous()?.take(payload_size)))
        };
        let (size, label) = (header_size + payload_size, Label::new(Channel::Btl, tag));
        if let Some(payload) = payload
            && header_size <= MAX_HEAD
            && size <= module.link.max_message()
            // SAFETY: both last for the call.
            && module.link.try_send(peer_of(endpoint), label, unsafe { header.bytes() }, unsafe { payload.bytes() })
        {
            return SUCCESS;
        }
        // SAFETY: Open MPI passes NULL or a place for a descriptor.
        if let Some(declined) = unsafe { declined.as_mut() } {
            if payload.is_none() {
                // SAFETY: there is a payload, so the convertor is prepared. pml/ob1 packs it next.
                unsafe { Convertor::new(convertor) }.take_over();
            }
            *declined = descriptor(&module.front, size, flags);
        }
        layout::ERR_OUT_OF_RESOURCE
    })
}
