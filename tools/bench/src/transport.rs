//! What carries a contender's messages, how a job chooses it, and how it proves that choice.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::network::Place;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// `--mca pml ferrule`.
    Ferrule,
    Stock,
    Ucx,
    Intel,
    Mpich,
    Mx,
    Portals4,
    /// The machine, with no MPI.
    Limit,
}

use Transport::*;

/// The environment's form of `parameter=value`.
pub fn mca(setting: &str) -> String {
    format!("OMPI_MCA_{setting}")
}

impl Transport {
    pub const OF_OPEN_MPI: [Self; 5] = [Ferrule, Stock, Ucx, Mx, Portals4];

    pub fn name(self) -> &'static str {
        ["ferrule", "stock", "ucx", "intel", "mpich", "mx", "portals4", "limit"][self as usize]
    }

    /// The file of Ferrule's that a job loads for it.
    pub fn shim(self) -> Option<&'static str> {
        match self {
            Ferrule => Some("mca_pml_ferrule.so"),
            Mx => Some("mca_btl_mx.so"),
            Portals4 => Some("mca_mtl_portals4.so"),
            _ => None,
        }
    }

    pub fn is_ferrule(self) -> bool {
        self.shim().is_some()
    }

    /// Whether it is a whole MPI of another make.
    pub fn is_foreign(self) -> bool {
        matches!(self, Intel | Mpich)
    }

    /// The variables that make the ranks of this release of Open MPI use it and no other.
    pub fn selection(self, open_mpi: &str, place: Place) -> Vec<String> {
        let local = if open_mpi.starts_with("4.") { "vader" } else { "sm" };
        let parameters = match (self, place) {
            (Ferrule, _) => "pml=ferrule pml_ferrule_summary=1",
            (Stock, Place::Shm) => &format!("pml=ob1 btl=self,{local} osc=^ucx"),
            (Stock, Place::Tcp) => "pml=ob1 btl=self,tcp osc=^ucx",
            (Stock, Place::Cluster) => &format!("pml=ob1 btl=self,{local},tcp osc=^ucx"),
            (Ucx, _) => "pml=ucx pml_ucx_tls=any pml_ucx_devices=any btl=self osc=sm,ucx",
            (Mx, _) => "pml=ob1 btl=self,mx osc=sm,rdma btl_mx_summary=1",
            (Portals4, _) => "pml=^ucx mtl=portals4 btl=self,mx osc=sm,rdma mtl_portals4_summary=1",
            (Intel | Mpich | Limit, _) => "",
        };
        let ucx = match (self, place) {
            (Ucx, Place::Shm) => Some("UCX_TLS=self,sm".into()),
            (Ucx, Place::Tcp) => Some("UCX_TLS=self,tcp".into()),
            _ => None,
        };
        parameters.split_whitespace().map(mca).chain(ucx).collect()
    }

    /// Every rank's counters have to show traffic on one link of each of these lists.
    pub fn links(self, place: Place) -> Vec<&'static [&'static str]> {
        match self {
            Ferrule => vec![&["pml"], place.links()],
            Mx => vec![place.links()],
            Portals4 => vec![&["portals4"], place.links()],
            _ => Vec::new(),
        }
    }
}
