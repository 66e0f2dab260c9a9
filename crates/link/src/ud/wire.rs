//! The adapter, as the reliability protocol sees it.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrule_base::{PeerId, PeerMap, ProcName};
use ferrule_proto::reliable::{Path, Wire};
use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, IntoBytes};

use super::queues::{Address, Queues};
use super::record::Directory;
use super::{Config, STATS};
use crate::verbs::{self, AddressHandle, Port, PortRecord, Protocol};

/// On RoCE a handle needs the neighbour's answer, which is waited for through an outage this long.
const LONGEST_OUTAGE: Duration = Duration::from_secs(20);
/// A try fails at once while there is no route, and else after about a second.
const HANDLE_PAUSE: Duration = Duration::from_millis(100);

/// The queues come first, so that no send outlives its address handle.
pub struct Adapter {
    pub queues: Queues,
    port: Arc<Port>,
    directory: Directory,
    path: verbs::Path,
    max_mtu: usize,
    addresses: PeerMap<Address>,
    /// The ranks behind one port share a handle.
    handles: FxHashMap<Vec<u8>, Arc<AddressHandle>>,
    /// The ports whose handles are to be made anew, and the old handles, which sends may still name.
    stale: VecDeque<Vec<u8>>,
    retired: Vec<Arc<AddressHandle>>,
    /// While closing, the time until which a full send queue is waited for.
    pub wait_until: Option<Instant>,
}

impl Adapter {
    pub fn new(queues: Queues, port: Arc<Port>, directory: Directory, config: &Config) -> Self {
        Self {
            queues,
            path: config.path(&port),
            port,
            directory,
            max_mtu: config.ib_mtu,
            addresses: PeerMap::new(),
            handles: FxHashMap::default(),
            stale: VecDeque::new(),
            retired: Vec::new(),
            wait_until: None,
        }
    }

    /// Why nothing can be sent any more, for the user.
    pub fn failure(&self) -> Option<String> {
        let (cause, name) = (self.queues.failure.as_ref()?, &self.port.name);
        Some(format!("this rank's port {name} failed: {cause}; check it with `ibv_devinfo`"))
    }

    pub fn handle(&mut self, to: &PortRecord) -> Result<Arc<AddressHandle>, String> {
        if let Some(handle) = self.handles.get(to.as_bytes()) {
            return Ok(handle.clone());
        }
        // Only Ethernet has a neighbour to wait for.
        let is_roce =
            self.port.record.is(Protocol::RoceV1) || self.port.record.is(Protocol::RoceV2);
        let (since, patience) =
            (Instant::now(), if is_roce { LONGEST_OUTAGE } else { HANDLE_PAUSE });
        let handle = loop {
            match AddressHandle::new(&self.port, to, self.path) {
                Err(_) if since.elapsed() < patience => std::thread::sleep(HANDLE_PAUSE),
                made => break made,
            }
        };
        let handle = Arc::new(handle.map_err(|error| {
            format!(
                "{} has no path to its port {to} ({error}); check the network between them, or \
                 choose ports with btl_ofud_if_include",
                self.port.name
            )
        })?);
        self.handles.insert(to.as_bytes().into(), handle.clone());
        Ok(handle)
    }

    /// A handle names this port's address by its place in a table, and that has changed.
    pub fn distrust_handles(&mut self) {
        self.stale = self.handles.keys().cloned().collect();
    }

    /// Replaces the stale handles up to the first that fails, which may take a second, and counts them.
    pub fn renew_handles(&mut self) -> usize {
        let mut renewed = FxHashMap::default();
        while let Some(key) = self.stale.pop_front() {
            let to = PortRecord::ref_from_bytes(&key).expect("a key is a record");
            let Ok(new) = AddressHandle::new(&self.port, to, self.path).map(Arc::new) else {
                self.stale.push_back(key);
                break;
            };
            let old = self.handles.insert(key, new.clone()).expect("a stale handle is known");
            renewed.insert(Arc::as_ptr(&old), new);
            self.retired.push(old);
        }
        if !renewed.is_empty() {
            for (_, address) in self.addresses.iter_mut() {
                if let Some(new) = renewed.get(&Arc::as_ptr(&address.handle)) {
                    address.handle = new.clone();
                }
            }
        }
        renewed.len()
    }

    /// Polls `ready` until it holds or the time for closing is up.
    #[cold]
    pub fn wait(&mut self, ready: impl Fn(&mut Queues) -> bool) -> bool {
        while self.wait_until.is_some_and(|end| Instant::now() < end) {
            if ready(&mut self.queues) {
                return true;
            }
        }
        false
    }
}

impl Wire for Adapter {
    fn identify(&mut self, name: ProcName) -> PeerId {
        self.directory.runtime.peer(name)
    }

    fn open(&mut self, peer: PeerId) -> Result<Path, String> {
        self.failure().map_or(Ok(()), Err)?;
        let entry = self.directory.partner(peer)?;
        let handle = self.handle(&entry.port)?;
        let (qp_number, qkey) = (entry.qp_number.get(), entry.qkey.get());
        self.addresses.get_or_insert_with(peer, || Address { handle, qp_number, qkey });
        STATS.connections.add(1);
        let mtu = self.port.record.mtu().min(entry.port.mtu()).min(self.max_mtu) as u16;
        Ok(Path { secret: entry.secret.get(), mtu })
    }

    #[inline(always)]
    fn has_room(&mut self, packets: usize) -> bool {
        self.queues.has_room(packets) || self.wait(move |queues| queues.has_room(packets))
    }

    #[inline(always)]
    fn has_room_at_once(&mut self) -> bool {
        self.queues.room() > 0
    }

    #[inline(always)]
    fn transmit(&mut self, peer: PeerId, packet: &[u8]) {
        self.queues.send(self.addresses.get(peer).expect("the peer was opened"), packet);
    }

    #[inline(always)]
    fn transmit_alone(&mut self, peer: PeerId, packet: &[u8]) {
        self.queues.send_now(self.addresses.get(peer).expect("the peer was opened"), packet);
    }
}
