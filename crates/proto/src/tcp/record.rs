//! What a rank publishes so that its peers can dial it.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, LE, U16, U32, U64, Unaligned};

/// Known only to those who can read the job's records.
pub type Secret = [u8; 16];
/// The like, from which the key for TLS is made.
pub type Seed = [u8; 32];

/// One address of a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub net: IpNet,
    /// The index of its interface.
    pub interface: u32,
    /// In Mbit/s.
    pub speed: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub secret: Secret,
    /// Set if the rank demands encryption.
    pub seed: Option<Seed>,
    /// Equal for ranks that share a loopback interface.
    pub stack: u64,
    pub port: u16,
    /// Without loopback, and without what the user excluded.
    pub addresses: Vec<Address>,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct WireRecord {
    secret: Secret,
    /// Zeros for none.
    seed: Seed,
    stack: U64<LE>,
    port: U16<LE>,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct WireAddress {
    /// An IPv4 address is in its mapped form.
    ip: [u8; 16],
    prefix: u8,
    interface: U32<LE>,
    speed: U32<LE>,
}

const _: () = assert!(size_of::<WireRecord>() == 58 && size_of::<WireAddress>() == 25);

impl Record {
    pub fn encode(&self) -> Vec<u8> {
        let start = WireRecord {
            secret: self.secret,
            seed: self.seed.unwrap_or_default(),
            stack: self.stack.into(),
            port: self.port.into(),
        };
        let mut bytes = start.as_bytes().to_vec();
        for address in &self.addresses {
            let ip = match address.net.addr() {
                IpAddr::V4(v4) => v4.to_ipv6_mapped(),
                IpAddr::V6(v6) => v6,
            };
            let wire = WireAddress {
                ip: ip.octets(),
                prefix: address.net.prefix_len(),
                interface: address.interface.into(),
                speed: address.speed.into(),
            };
            bytes.extend(wire.as_bytes());
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (start, rest) = WireRecord::ref_from_prefix(bytes).ok()?;
        let addresses = <[WireAddress]>::ref_from_bytes(rest).ok()?.iter().map(|wire| {
            let net = IpNet::new(Ipv6Addr::from(wire.ip).to_canonical(), wire.prefix).ok()?;
            Some(Address { net, interface: wire.interface.get(), speed: wire.speed.get() })
        });
        Some(Self {
            secret: start.secret,
            seed: Some(start.seed).filter(|seed| *seed != Seed::default()),
            stack: start.stack.get(),
            port: start.port.get(),
            addresses: addresses.collect::<Option<_>>()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_record_survives_the_trip_and_a_cut_one_is_refused() {
        let address = |net: &str| Address { net: net.parse().unwrap(), interface: 2, speed: 100 };
        let addresses = vec![address("10.1.2.3/24"), address("fd00::1/64")];
        let record =
            Record { secret: [7; 16], seed: Some([8; 32]), stack: 9, port: 4000, addresses };
        let bytes = record.encode();
        assert_eq!(Record::decode(&bytes), Some(record));
        assert_eq!(Record::decode(&bytes[..bytes.len() - 1]), None);
    }

    proptest! {
        #![proptest_config(ferrule_base::seeded!())]

        #[test]
        fn whatever_decodes_encodes_to_the_same_bytes(
            bytes in prop::collection::vec(0..140u8, 0..112),
        ) {
            if let Some(record) = Record::decode(&bytes) {
                prop_assert_eq!(record.encode(), bytes);
            }
        }
    }
}
