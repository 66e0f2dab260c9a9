//! The packets of a reliable connection: their credits, and the frames that they make up.

use ferrule_base::fuzz::{Input, Lender};
use ferrule_base::{Fault, PeerId, Sink};
use ferrule_proto::credit::{Flow, Road, Window};
use zerocopy::{FromBytes, IntoBytes};

use crate::rc::assembly::{Assembled, Incoming};
use crate::rc::wire::{Header, kind};

/// Packets that are mostly in order and within their credits, until one is malformed.
pub fn connected(bytes: &[u8]) {
    let (mut input, sink) = (Input::new(bytes), Lender::default());
    let mut flow = Flow::new(Window { receives: 8, low: 2, threshold: 3 }, input.byte().into());
    let (mut incoming, mut spare) = (Incoming::Nothing, Vec::new());
    let mut packet = |sequence: u16, input: &mut Input| {
        let ([low, high], starts) = (sequence.to_le_bytes(), matches!(incoming, Incoming::Nothing));
        let kind = if starts { [kind::LONG, kind::BULK][input.below(2)] } else { kind::MORE };
        let mut packet = vec![low, high, 0, 0, input.byte(), 0, kind, input.byte() / 2];
        if starts {
            packet.extend(input.number().to_le_bytes());
        }
        input.damage(&mut packet);
        packet.extend(input.chunk(255));
        let (Header { stamp, what }, payload) = Header::read_from_prefix(&packet).ok()?;
        flow.is_next(stamp).then(|| flow.accept(stamp, Road::Send))?.ok()?;
        if let Some(road) = flow.road(true) {
            flow.stamp(road);
        }
        let mut fragment = incoming.take(what, payload, &mut spare)?;
        if let Assembled::Bulk { label, head, len, start } = fragment {
            fragment =
                incoming.receive_into(sink.place(PeerId(0), label, head, len), len, start)?;
        }
        match fragment {
            Assembled::Message { label, mut words, len } => {
                sink.message(PeerId(0), label, &mut words.as_mut_bytes()[..len]);
                spare.push(words);
            }
            Assembled::Filled(buffer) => buffer.report(&sink, Ok(())),
            Assembled::Nothing | Assembled::Bulk { .. } => {}
        }
        Some(())
    };
    for sequence in 0.. {
        if input.is_empty() || packet(sequence, &mut input).is_none() {
            break;
        }
    }
    if let Incoming::Bulk { buffer, .. } = incoming {
        buffer.report(&sink, Err(Fault::PeerLost));
    }
    sink.assert_all_returned();
}

ferrule_base::replays!(connected);
