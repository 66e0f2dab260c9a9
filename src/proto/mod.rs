//! Protocols that do no I/O and read no clock: events go in, frames and deadlines come out.

#![forbid(unsafe_code)]

pub mod credit;
pub mod reliable;
pub mod rma;
pub mod switchboard;
pub mod tcp;
