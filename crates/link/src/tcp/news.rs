//! What happened on the sending side or in the link's thread, kept for the next poll to report.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use ferrule_base::{Fault, ProcName, Token};
use socket2::Socket;

use super::lane::LaneId;
use super::outbox::Body;

pub enum Notice {
    Done(Token, Result<(), Fault>),
    /// There is a new lane to read, whose other end has this address.
    Lane(LaneId, ProcName, Arc<Socket>, Box<str>),
    Lost(ProcName, String),
}

#[derive(Default)]
pub struct News {
    pub notices: VecDeque<Notice>,
}

impl News {
    #[inline]
    pub fn finish(&mut self, body: Body, outcome: Result<(), Fault>) {
        self.notices
            .extend(body.finish(outcome).map(|(token, outcome)| Notice::Done(token, outcome)));
    }
}
