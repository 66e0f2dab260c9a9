//! The system calls of the TCP link that need care or `unsafe`.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::AsRawFd;
use std::thread::JoinHandle;
use std::time::Duration;
use std::{mem, ptr};

use ferrule_proto::tcp::Wire;
use ferrule_proto::tcp::growth::Sample;
use rustix::io::{Errno, retry_on_intr};
use rustix::ioctl::{Getter, Opcode, ioctl};
use rustix::net::{RecvFlags, SendFlags};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Socket, TcpKeepalive};

use super::Config;
use crate::thread;

/// A socket's own bytes.
pub struct Raw<'a>(pub &'a Socket);

impl Wire for Raw<'_> {
    #[inline]
    fn pull(&self, direct: &mut [u8], rest: &mut [u8]) -> Result<usize, Errno> {
        if direct.is_empty() {
            let read = retry_on_intr(|| rustix::net::recv(self.0, &mut *rest, RecvFlags::empty()));
            return read.map(|(count, _)| count);
        }
        let mut parts = [IoSliceMut::new(direct), IoSliceMut::new(rest)];
        retry_on_intr(|| rustix::io::readv(self.0, &mut parts))
    }

    #[inline]
    fn push(&self, parts: &[IoSlice]) -> Result<usize, Errno> {
        retry_on_intr(|| match parts {
            [only] => rustix::net::send(self.0, only, SendFlags::NOSIGNAL),
            _ => rustix::net::sendmsg(self.0, parts, &mut Default::default(), SendFlags::NOSIGNAL),
        })
    }
}

/// The bytes written that the peer's kernel has not acknowledged, also after a reset.
#[inline]
pub fn unacknowledged(socket: &Socket) -> usize {
    // SAFETY: SIOCOUTQ, which has this number, writes one integer.
    let count = unsafe { ioctl(socket, Getter::<{ libc::TIOCOUTQ as Opcode }, u32>::new()) };
    count.map_or(usize::MAX / 2, |count| count as usize)
}

/// From Linux 6.15: the longest wait between retransmissions and between window probes.
const TCP_RTO_MAX_MS: libc::c_int = 44;
/// `tcpi_state` once a connection is over.
const TCP_CLOSE: u8 = 7;

/// Sets up a connected socket: no delay, and a kernel that keeps asking after the peer's.
pub fn tune(socket: &Socket, config: &Config) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    let seconds = config.dead_peer_seconds;
    let (idle, interval) = (seconds / 2, (seconds / 12).max(1));
    let keepalive = TcpKeepalive::new()
        .with_time(Duration::from_secs(idle.into()))
        .with_interval(Duration::from_secs(interval.into()))
        .with_retries((seconds - idle) / interval);
    socket.set_tcp_keepalive(&keepalive)?;
    let longest = (seconds / 6).clamp(1, 120) * 1000;
    // SAFETY: the option is the integer that is passed. Older kernels refuse it, which is fine.
    unsafe {
        let value = ptr::from_ref(&longest).cast();
        libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, TCP_RTO_MAX_MS, value, 4);
    }
    Ok(())
}

/// What the kernel knows about a connection.
pub struct Health(libc::tcp_info);

impl Health {
    pub fn of(socket: &Socket) -> Self {
        // SAFETY: the struct is all integers, and the kernel writes at most `len` bytes of it.
        unsafe {
            let mut info: libc::tcp_info = mem::zeroed();
            let mut len = size_of_val(&info) as libc::socklen_t;
            let out = ptr::from_mut(&mut info).cast();
            libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, out, &mut len);
            Self(info)
        }
    }

    /// Whether the peer's kernel was asked several times and has said nothing for `limit`.
    ///
    /// It answers for a process that computes or is stopped, even with a full buffer.
    pub fn is_silent_for(&self, limit: Duration) -> bool {
        let heard = self.0.tcpi_last_ack_recv.min(self.0.tcpi_last_data_recv);
        let asked = self.0.tcpi_retransmits.max(self.0.tcpi_probes);
        asked >= 3 && Duration::from_millis(heard.into()) >= limit
    }

    /// Whether the peer's kernel has all that was written, or never will.
    pub fn is_settled(&self) -> bool {
        self.0.tcpi_state == TCP_CLOSE || (self.0.tcpi_unacked, self.0.tcpi_notsent_bytes) == (0, 0)
    }

    pub fn is_over(&self) -> bool {
        self.0.tcpi_state == TCP_CLOSE
    }

    /// Adds this connection's figures to those of its peer's others.
    pub fn add_to(&self, sample: &mut Sample) {
        sample.acknowledged += self.0.tcpi_bytes_acked;
        sample.held_by_receiver += Duration::from_micros(self.0.tcpi_rwnd_limited);
        sample.is_backlogged &= self.0.tcpi_notsent_bytes > 0;
        sample.round_trip = sample.round_trip.max(self.round_trip());
    }

    /// The shortest so far.
    pub fn round_trip(&self) -> Duration {
        Duration::from_micros(self.0.tcpi_min_rtt.min(self.0.tcpi_rtt).into())
    }

    /// Bytes a second, once at least `sample` bytes have been delivered.
    pub fn rate(&self, sample: usize) -> Option<u64> {
        (self.0.tcpi_bytes_acked >= sample as u64).then_some(self.0.tcpi_delivery_rate)
    }
}

/// Whether the error says that no route leads to a host, which a restarting switch causes too.
pub fn is_outage(error: &io::Error) -> bool {
    use libc::{EHOSTDOWN, EHOSTUNREACH, ENETDOWN, ENETUNREACH};
    matches!(error.raw_os_error(), Some(ENETUNREACH | EHOSTUNREACH | ENETDOWN | EHOSTDOWN))
}

pub fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// Runs `open`, and again with the soft limit on descriptors at the hard one if that may help.
pub fn with_descriptor<T>(open: impl Fn() -> io::Result<T>) -> io::Result<T> {
    open().or_else(|error| {
        if !is_out_of_descriptors(&error) {
            return Err(error);
        }
        let hard = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard }).or(Err(error))?;
        open()
    })
}

/// An error in words, with the remedy if this host is short of something.
pub fn explain(error: &io::Error) -> String {
    let text = error.to_string();
    let text = text.split(" (os error").next().unwrap_or_default().to_lowercase();
    match error.raw_os_error() {
        Some(libc::EMFILE) => "this rank has run out of file descriptors; raise `ulimit -n`".into(),
        Some(libc::ENFILE) => "this host has run out of open files; raise fs.file-max".into(),
        Some(libc::EBADMSG) => {
            "what arrived is not what that rank encrypted; something on the path alters it".into()
        }
        Some(libc::EADDRNOTAVAIL) => {
            "this host has no free port to connect from; widen net.ipv4.ip_local_port_range".into()
        }
        _ => text,
    }
}

/// Starts the link's thread.
pub fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    thread::spawn("ferrule-tcp", || {
        ask_for_short_slices();
        work();
    })
}

/// From Linux 6.12, a thread with a shorter time slice runs as soon as it wakes, instead of
/// after the slice of the rank whose core it shares. It gets no more time in all.
fn ask_for_short_slices() {
    // SAFETY: the struct is all integers, and both calls stay within the size that they are given.
    unsafe {
        let mut attributes: libc::sched_attr = mem::zeroed();
        let size = size_of_val(&attributes);
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
