//! What happened on the sending side or in the link's thread, kept for the next poll to report.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use ferrule_base::{Fault, ProcName, Token};
use slab::Slab;
use socket2::Socket;

use super::lane::LaneId;
use super::outbox::Receipt;

pub enum Notice {
    Done(Token, Result<(), Fault>),
    /// There is a new lane to read, whose other end has this address.
    Lane(LaneId, ProcName, Arc<Socket>, Box<str>),
    Lost(ProcName, String),
}

/// A frame that leaves in pieces.
struct Striped {
    done: Option<Token>,
    pieces: usize,
    outcome: Result<(), Fault>,
}

#[derive(Default)]
pub struct News {
    pub notices: VecDeque<Notice>,
    striped: Slab<Striped>,
}

impl News {
    /// The receipt for each of the `pieces` of one frame.
    pub fn expect_pieces(&mut self, pieces: usize, done: Option<Token>) -> Receipt {
        Receipt::Piece(self.striped.insert(Striped { done, pieces, outcome: Ok(()) }))
    }

    #[inline]
    pub fn finish(&mut self, receipt: Receipt, outcome: Result<(), Fault>) {
        match receipt {
            Receipt::Frame(None) => {}
            Receipt::Frame(Some(token)) => self.notices.push_back(Notice::Done(token, outcome)),
            Receipt::Piece(key) => {
                let striped = &mut self.striped[key];
                striped.pieces -= 1;
                striped.outcome = striped.outcome.and(outcome);
                if striped.pieces == 0 {
                    let Striped { done, outcome, .. } = self.striped.remove(key);
                    self.notices.extend(done.map(|token| Notice::Done(token, outcome)));
                }
            }
        }
    }
}
