//! A port's private thread: it makes connections and waits for the device's events.
//!
//! It answers calls while the rank computes, and spares the progress loop every system call. It
//! talks to the MPI threads through a [`Mailbox`], and shares the port's [`Common`] with them.

#![forbid(unsafe_code)]

mod answers;
mod calls;
mod datagram;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use ferrule_base::ProcName;
use ferrule_proto::connect::{RouteId, Serial};
use parking_lot::{Mutex, MutexGuard};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use self::calls::Calls;
use self::datagram::DatagramQp;
use super::Config;
use super::connection::{Common, Endpoint};
use super::wire::{Hello, Listing};
use crate::rdma::Contact;
use crate::verbs::{CmChannel, Event, Protocol};

/// Listening is tried so many times in a row, with this pause, before the port counts as broken.
const TRIES: u32 = 20;
const PAUSE: Duration = Duration::from_millis(20);

pub enum Order {
    /// An optional call is not made, or answered, by an end that has spent its budget.
    Dial {
        route: RouteId,
        listing: Listing,
        is_optional: bool,
    },
    GiveUp(RouteId),
    /// The connection is over.
    HangUp(Serial),
    /// The answer to [`News::Shortage`]: whether any memory was released.
    Released(bool),
    Stop,
}

pub enum News {
    /// It is posted before any completion of the new queue pair can exist.
    Connected {
        end: Box<Endpoint>,
        hello: Hello,
        called: bool,
    },
    Disconnected(Serial),
    Refused(RouteId, Contact),
    /// The end of a call that came to nothing, for the rank to destroy.
    Discarded(Box<Endpoint>),
    /// The port cannot take calls, because of this failure.
    Broken(String),
    /// The peer has not answered for a long time. Calls go on.
    Silent(ProcName),
    /// A connection waits for pinned memory.
    Shortage,
    Device(Event),
}

pub struct Mailbox {
    orders: Mutex<Vec<Order>>,
    bell: OwnedFd,
    news: Mutex<Vec<News>>,
    /// A hint only: the mutex orders the news itself.
    has_news: AtomicBool,
}

impl Mailbox {
    fn new() -> std::io::Result<Self> {
        Ok(Self {
            orders: Mutex::default(),
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            news: Mutex::default(),
            has_news: AtomicBool::new(false),
        })
    }

    fn discarded(&self) -> usize {
        self.news.lock().iter().filter(|news| matches!(news, News::Discarded(_))).count()
    }

    /// The news, for adding to.
    fn outgoing(&self) -> MutexGuard<'_, Vec<News>> {
        let news = self.news.lock();
        self.has_news.store(true, Ordering::Relaxed);
        news
    }
}

/// The MPI threads' handle on the thread. Dropping it ends the thread and every call.
pub struct Dialer {
    mailbox: Arc<Mailbox>,
    thread: Option<JoinHandle<()>>,
}

impl Dialer {
    /// Starts listening, and returns what peers need to call.
    pub fn start(
        common: &Arc<Common>,
        config: &Config,
        me: ProcName,
    ) -> Result<(Self, Listing), String> {
        let (port, plan) = (&common.port, &common.plan);
        // rdma_cm takes the path from the subnet manager, and would ignore the user's.
        let own_path = port.record.is(Protocol::InfiniBand) && plan.own_path;
        let manager = match (config.connect, port.record.ip()) {
            (Some("datagram"), _) => Err("btl_mvapi_connect rules out rdma_cm".into()),
            (None, _) if own_path => Err("the ib_ path parameters rule out rdma_cm".into()),
            (_, None) => Err("it has no IP address for rdma_cm".into()),
            (_, Some(ip)) => CmChannel::new(port)
                .and_then(|channel| Ok((channel.listen(ip)?, channel)))
                .map_err(|error| error.to_string()),
        };
        let datagrams = match config.connect {
            Some("rdmacm") => Err("btl_mvapi_connect rules out datagrams".into()),
            _ if port.record.is(Protocol::Iwarp) => Err("iWARP has no datagrams".into()),
            _ => DatagramQp::new(port, plan.tuning.path),
        };
        if let (Err(first), Err(second)) = (&manager, &datagrams) {
            return Err(format!("{first}, and {second}"));
        }
        let (manager, datagrams) = (manager.ok(), datagrams.ok());

        let failed = |error: std::io::Error| format!("cannot start its thread: {error}");
        let listing = Listing {
            port: port.record,
            secret: ferrule_base::random::<8>().into(),
            service: manager.as_ref().map_or(0, |((_, service), _)| *service).into(),
            datagram_qp: datagrams.as_ref().map_or(0, DatagramQp::number).into(),
            atomics: plan.able.atomics.into(),
        };
        let mailbox = Arc::new(Mailbox::new().map_err(failed)?);
        let (listener, channel) =
            manager.map(|((listener, _), channel)| (listener, channel)).unzip();
        let calls = Calls::new(common, &mailbox, config, (me, listing), channel, datagrams);
        let thread = crate::thread::spawn("ferrule-mvapi", move || {
            run(calls);
            drop(listener);
        });
        Ok((Self { mailbox, thread: Some(thread.map_err(failed)?) }, listing))
    }

    pub fn order(&self, order: Order) {
        self.mailbox.orders.lock().push(order);
        // It can fail only by overflow, and then the bell is ringing anyway.
        _ = rustix::io::write(&self.mailbox.bell, &1u64.to_ne_bytes());
    }

    #[inline(always)]
    pub fn has_news(&self) -> bool {
        // The thread holds the lock while it readies a queue pair, which is slow on real adapters.
        self.mailbox.has_news.load(Ordering::Relaxed) && !self.mailbox.news.is_locked()
    }

    pub fn take_news(&self) -> Vec<News> {
        let mut news = self.mailbox.news.lock();
        self.mailbox.has_news.store(false, Ordering::Relaxed);
        std::mem::take(&mut news)
    }
}

impl Drop for Dialer {
    fn drop(&mut self) {
        self.order(Order::Stop);
        if let Some(thread) = self.thread.take() {
            thread.join().expect("a panic in the thread ends the job");
        }
    }
}

fn run(mut calls: Calls) {
    let (mailbox, port) = (calls.mailbox.clone(), calls.common.port.clone());
    let (mut device_alive, mut failures) = (true, 0);
    loop {
        _ = rustix::io::read(&mailbox.bell, &mut [0; 8]);
        let orders = std::mem::take(&mut *mailbox.orders.lock());
        for order in orders {
            match order {
                Order::Dial { route, listing, is_optional } => {
                    calls.dial(route, listing, is_optional)
                }
                Order::GiveUp(route) => {
                    calls.give_up(route, "it does not answer; check the network")
                }
                Order::HangUp(serial) => calls.hang_up(serial),
                Order::Released(any) => calls.released(any),
                Order::Stop => return,
            }
        }
        while let Some(event) = port.next_event() {
            device_alive &= !matches!(event, Event::Fatal(_));
            mailbox.outgoing().push(News::Device(event));
        }
        let failure = calls.listen().err().filter(|_| device_alive);
        failures = if failure.is_some() { failures + 1 } else { 0 };
        let mut wait = calls.attend();
        if let Some(error) = failure {
            mailbox.outgoing().extend((failures == TRIES).then(|| News::Broken(error.to_string())));
            std::thread::sleep(PAUSE);
            wait = Some(Duration::ZERO);
        }
        let wait = wait.and_then(|wait| Timespec::try_from(wait).ok());

        // The descriptors of a device that was removed are always ready.
        let device = calls.descriptors().chain([port.event_fd()]).filter(|_| device_alive);
        let all = [mailbox.bell.as_fd()].into_iter().chain(device);
        let mut all: Vec<_> = all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        _ = poll(&mut all, wait.as_ref());
        if all.iter().any(|fd| fd.revents().intersects(PollFlags::ERR | PollFlags::HUP)) {
            device_alive = false;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_poll_is_not_sent_to_wait_while_the_thread_readies_a_queue_pair() {
        let dialer = Dialer { mailbox: Arc::new(Mailbox::new().unwrap()), thread: None };
        let mut news = dialer.mailbox.outgoing();
        news.push(News::Disconnected(1));
        assert!(!dialer.has_news());
        drop(news);
        assert!(dialer.has_news() && dialer.take_news().len() == 1 && !dialer.has_news());
    }
}
