//! Handshakes by datagram, for ports that rdma_cm cannot serve. Callers repeat what gets lost.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use ferrule_base::Access;
use zerocopy::{FromBytes, IntoBytes};

use crate::rc::wire::Handshake;
use crate::verbs::{
    self, AddressHandle, Buffers, Completions, Cq, GRH_BYTES, Path, Port, PortRecord, Qp, QpSizes,
    Receives, Work,
};

const QKEY: u32 = 0x0133_0134;
const RECEIVES: u32 = 64;
const SIZE: usize = GRH_BYTES + size_of::<Handshake>();

pub struct DatagramQp {
    qp: Qp,
    sent: Arc<Cq>,
    received: Arc<Cq>,
    /// The last one is for sending.
    buffers: Buffers,
    receives: Receives,
    /// Where the send that is under way goes.
    sending: Option<AddressHandle>,
    batch: Completions,
    port: Arc<Port>,
    path: Path,
}

impl DatagramQp {
    pub fn new(port: &Arc<Port>, path: Path) -> Result<Self, String> {
        let receives = RECEIVES.min(port.caps.max_qp_wr).min(port.caps.max_cqe);
        let buffers = Buffers::new(port, receives as usize + 1, SIZE, Access::empty());
        let buffers = buffers.map_err(|error| error.to_string())?;
        let open = || {
            let (sent, received) = (Cq::new(port, 2)?, Cq::waitable(port, receives)?);
            let sizes = QpSizes { sends: 2, receives, inline: 0, unlocked: false };
            let mut qp = Qp::datagram(port, &sent, &received, sizes, path.pkey_index, QKEY)?;
            let mut receives = Receives::default();
            receives.add(&buffers, buffers.count() - 1, u64::from);
            qp.restock(&mut receives)?;
            let (port, batch) = (port.clone(), Completions::new(1));
            Ok(Self { qp, sent, received, buffers, receives, sending: None, batch, port, path })
        };
        open().map_err(|error: verbs::Error| error.to_string())
    }

    pub fn number(&self) -> u32 {
        self.qp.number()
    }

    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.received.fd()
    }

    /// Has the next datagram make the descriptor readable.
    pub fn arm(&self) -> verbs::Result<()> {
        self.received.arm()
    }

    /// The next handshake, with the number of the queue pair that sent it.
    pub fn receive(&mut self) -> verbs::Result<Option<(Handshake, u32)>> {
        loop {
            self.qp.restock(&mut self.receives)?;
            let [done] = self.received.poll(&mut self.batch)? else { return Ok(None) };
            let (index, from, whole) =
                (done.id() as u32, done.source_qp(), done.received() == SIZE);
            if !done.status().is_ok() {
                continue;
            }
            let handshake = Handshake::read_from_bytes(&self.receives.contents(index)[GRH_BYTES..]);
            let handshake = handshake.ok().filter(|_| whole);
            self.receives.free(index);
            if let Some(handshake) = handshake {
                return Ok(Some((handshake, from)));
            }
        }
    }

    /// Sends a handshake, or drops it if the last one is stuck. An error means no route.
    pub fn send(&mut self, handshake: &Handshake, to: &PortRecord, qp: u32) -> verbs::Result<()> {
        for _ in 0..1000 {
            if self.sending.is_none() || !self.sent.poll(&mut self.batch)?.is_empty() {
                self.sending = None;
                let handle = AddressHandle::new(&self.port, to, self.path)?;
                let (index, bytes) = (self.buffers.count() - 1, handshake.as_bytes());
                self.buffers.bytes_mut(index)[..bytes.len()].copy_from_slice(bytes);
                let work =
                    Work::datagram(0, self.buffers.sge(index, bytes.len()), &handle, qp, QKEY);
                self.qp.post(&mut [work.signalled(true)])?;
                self.sending = Some(handle);
                break;
            }
            std::thread::sleep(Duration::from_micros(100));
        }
        Ok(())
    }
}
