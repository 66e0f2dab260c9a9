//! What happened on the sending side or in the helper thread, kept for the next poll to report.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use ferrule_base::{Fault, ProcName, Token};
use ferrule_proto::tcp::resume::Generation;

use super::body::Body;
use super::connection::Connection;
use super::stream::StreamId;

pub enum Notice {
    Done(Token, Result<(), Fault>),
    Connected(Arrival),
    Lost(ProcName, String),
    /// Something about a peer that the user should know, though the job goes on.
    Warning(ProcName, String),
}

/// A connection to read.
pub struct Arrival {
    pub stream: StreamId,
    pub peer: ProcName,
    pub connection: Arc<Connection>,
    pub generation: Generation,
    /// The stream had none before.
    pub is_new: bool,
}

#[derive(Default)]
pub struct Notices(pub VecDeque<Notice>);

impl Notices {
    #[inline]
    pub fn finish(&mut self, body: Body, outcome: Result<(), Fault>) {
        self.0.extend(body.finish(outcome).map(|(token, outcome)| Notice::Done(token, outcome)));
    }
}
