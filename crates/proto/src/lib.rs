//! Protocols that do no I/O and read no clock: events go in, frames and deadlines come out.

#![forbid(unsafe_code)]

pub mod connect;
pub mod credit;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod reliable;
pub mod rma;
pub mod tcp;
