//! Answers the calls of peers. A caller that is refused is told why.

use std::time::{Duration, Instant};

use ferrule_proto::connect::{RouteId, Serial, Verdict};
use zerocopy::IntoBytes;

use super::News;
use super::calls::{Calls, Live};
use crate::rc::connection::Endpoint;
use crate::rc::wire::{Handshake, Hello, Refusal};
use crate::verbs::{self, CmId};

/// Replies that cannot be sent for this long are no outage, which callers wait out for less.
const LONGEST_MUTE: Duration = Duration::from_secs(30);

impl Calls {
    /// Decides on a call, and clears away what it displaces. Then `connect` readies the answering
    /// end for the caller, and that end is handed over. Returns its queue pair.
    fn answer(
        &mut self,
        hello: Hello,
        connect: impl FnOnce(&Self, &mut Endpoint, Hello) -> verbs::Result<()>,
    ) -> Result<(Serial, u32), Refusal> {
        let route = RouteId { peer: hello.sender(), priority: hello.priority };
        let (serial, displaced) = match self.manager.incoming(route, hello.call.get()) {
            Verdict::Answer { serial, displaced } => (serial, displaced),
            Verdict::Again(serial) => return Ok((serial, self.live[&serial].qp)),
            Verdict::Refuse => return Err(Refusal::NotNow),
        };
        let callee = (route.peer != self.me).then(|| self.callees.remove(&route)).flatten();
        if let Some(displaced) = displaced {
            self.discard(displaced);
            self.disconnected(displaced);
        }
        let mut end = self.endpoint(route, serial, hello.is_optional != 0).inspect_err(|_| {
            self.manager.answer_ended(route, serial);
            callee.into_iter().for_each(|it| self.dial(route, it.listing, it.is_optional));
        })?;
        let (mailbox, qp) = (self.mailbox.clone(), end.qp.number());
        let mut news = mailbox.outgoing();
        let outcome = connect(self, &mut end, self.hello(route, &self.own, hello.call.get()));
        news.push(News::Connected { end: end.into(), hello, called: false });
        if let Err(error) = outcome {
            // If this side has need of the route, it calls in turn.
            self.manager.answer_ended(route, serial);
            news.push(News::Disconnected(serial));
            return Err(error.into());
        }
        self.live.insert(serial, Live { route, id: None, qp });
        Ok((serial, qp))
    }

    pub(super) fn on_request(&mut self, id: CmId, data: &[u8]) {
        let Some(hello) = Hello::parse(data).filter(|hello| hello.secret == self.own.secret) else {
            return id.reject(b"stranger");
        };
        let mut is_accepted = false;
        let answer = self.answer(hello, |calls, end, reply| {
            let tuning = calls.tuning(&hello);
            id.take_request(end.serial, &end.qp, &tuning)?;
            end.restock()?;
            id.accept(&end.qp, &tuning, reply.as_bytes()).map(|()| is_accepted = true)
        });
        match answer {
            Ok((serial, _)) if is_accepted => {
                self.live.get_mut(&serial).expect("it was just answered").id = Some(id);
            }
            answer => id.reject(&answer.err().unwrap_or(Refusal::NotNow).to_wire()),
        }
    }

    pub(super) fn on_datagram_request(&mut self, request: &Handshake, hello: Hello, from: u32) {
        let answer = self.answer(hello, |calls, end, _| {
            calls.connect_by_handshake(end, request)?;
            end.restock()
        });
        let route = RouteId { peer: hello.sender(), priority: hello.priority };
        let own = self.hello(route, &self.own, hello.call.get());
        let reply = match answer {
            Ok((_, qp)) => Handshake::new(Handshake::REPLY, own, self.own.port, qp),
            Err(Refusal::NotNow) => return,
            Err(refusal) => Handshake::refusing(own, self.own.port, &refusal),
        };
        let datagrams = self.datagrams.as_mut().expect("the request came by datagram");
        // A reply that cannot be sent is as good as lost, and the caller asks again.
        match datagrams.send(&reply, &request.port, from) {
            Ok(()) => self.mute_since = None,
            Err(_) if hello.is_optional != 0 => {}
            Err(_) if self.mute_since.get_or_insert_with(Instant::now).elapsed() < LONGEST_MUTE => {
            }
            Err(error) => self.mailbox.outgoing().push(News::Broken(error.to_string())),
        }
    }
}
