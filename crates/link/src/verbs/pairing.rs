//! Which ports of two processes talk to each other. Both come to the same answer.

#![forbid(unsafe_code)]

use ferrule_base::ProcName;

use super::PortRecord;

/// The peer's end of a rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partner {
    /// Its place among the peer's ports.
    pub index: usize,
    /// Of the slower end, in Mbit/s.
    pub speed: u32,
    /// The two processes have a much better rail, so this one is only for when that fails.
    pub is_spare: bool,
}

type Process<'a> = (ProcName, &'a [PortRecord]);

/// Pairs of places in the lists of the process with the lower name, and of the other.
fn pair(first: &[PortRecord], second: &[PortRecord]) -> Vec<(usize, usize)> {
    type Fits<'a> = &'a dyn Fn(&PortRecord, &PortRecord) -> bool;
    let pair_by = |pairs: &mut Vec<(usize, usize)>, fits: Fits| {
        for (a, port) in first.iter().enumerate() {
            let free = |b: usize| pairs.iter().all(|pair| pair.0 != a && pair.1 != b);
            let found = (0..second.len()).find(|&b| free(b) && fits(port, &second[b]));
            pairs.extend(found.map(|b| (a, b)));
        }
    };
    // The first ports are the ones that each rank wants most, and that its windows are on.
    let firsts = first.first().zip(second.first()).filter(|(a, b)| a.shares_network(b));
    let mut pairs = Vec::from_iter(firsts.map(|_| (0, 0)));
    pair_by(&mut pairs, &PortRecord::is_same_port);
    pair_by(&mut pairs, &PortRecord::shares_network);
    pair_by(&mut pairs, &|a, b| a.shares_subnet(b) && !a.has_default_prefix());
    // A network with a subnet for each link or switch must not lose to a flat management network.
    let best = pairs.iter().map(|&(a, b)| first[a].speed().min(second[b].speed())).max();
    let beats = |port: &PortRecord| port.has_gateway != 0 && Some(port.speed()) > best;
    if best.is_some() {
        pair_by(&mut pairs, &|a, b| a.may_be_routed(b) && beats(a) && beats(b));
    }
    let has_kind =
        |pairs: &[(usize, usize)]| pairs.iter().any(|it| first[it.0].has_default_prefix());
    if !has_kind(&pairs) {
        pair_by(&mut pairs, &PortRecord::shares_subnet);
    }
    for guess in [PortRecord::may_be_routed, PortRecord::may_share_a_segment] {
        if pairs.is_empty() {
            pair_by(&mut pairs, &guess);
        }
    }
    pairs
}

/// For each of `mine`, the one port of the peer that it talks to, if any.
fn partners((me, mine): Process, (peer, theirs): Process) -> Vec<Option<Partner>> {
    let pairs = match me <= peer {
        true => pair(mine, theirs),
        false => pair(theirs, mine).into_iter().map(|(a, b)| (b, a)).collect(),
    };
    let slower = |&(a, b): &(usize, usize)| {
        if mine[a].speed() <= theirs[b].speed() { mine[a] } else { theirs[b] }
    };
    let rails: Vec<_> = pairs.iter().map(slower).collect();
    let mut partners = vec![None; mine.len()];
    for (&(own, index), rail) in pairs.iter().zip(&rails) {
        let is_spare = rail.is_slow_among(&rails);
        partners[own] = Some(Partner { index, speed: rail.speed(), is_spare });
    }
    partners
}

/// The partner of this process's port `index`, or why it has none.
pub fn partner(index: usize, mine: Process, theirs: Process) -> Result<Partner, String> {
    partners(mine, theirs)[index].ok_or_else(|| {
        let ports: Vec<_> = theirs.1.iter().map(PortRecord::to_string).collect();
        if ports.is_empty() {
            return "it has no usable RDMA port".into();
        }
        format!("none of its ports ({}) is left to pair with {}", ports.join(", "), mine.1[index])
    })
}

impl Partner {
    /// For a user that would not know to leave a spare rail alone.
    pub fn unless_spare(self) -> Result<Self, String> {
        let spare = || format!("this rail has {} Mbit/s, and a better one is used", self.speed);
        if self.is_spare { Err(spare()) } else { Ok(self) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::Protocol::{self, *};
    use super::super::record::tests::port;
    use super::*;

    const A: ProcName = ProcName { job: 1, rank: 0 };
    const B: ProcName = ProcName { job: 1, rank: 1 };

    /// The rails in use.
    fn rails(mine: &[PortRecord], theirs: &[PortRecord]) -> Vec<Option<usize>> {
        let all = partners((A, mine), (B, theirs)).into_iter();
        all.map(|it| it.filter(|it| !it.is_spare).map(|it| it.index)).collect()
    }

    #[test]
    fn ports_pair_within_their_subnet_whatever_their_order_and_number() {
        let mine = [1, 2, 3].map(|subnet| port(RoceV2, subnet, 1, 100));
        let theirs = [3, 1].map(|subnet| port(RoceV2, subnet, 2, 100));
        assert_eq!(rails(&mine, &theirs), [Some(1), None, Some(0)]);
    }

    #[test]
    fn only_ip_fabrics_of_one_kind_pair_across_subnets() {
        for (a, b, expected) in [
            (RoceV2, RoceV2, Some(0)),
            (Iwarp, Iwarp, Some(0)),
            (RoceV1, RoceV1, None),
            (InfiniBand, InfiniBand, None),
            (RoceV2, Iwarp, None),
        ] {
            assert_eq!(rails(&[port(a, 1, 1, 100)], &[port(b, 2, 2, 100)]), [expected]);
        }
    }

    #[test]
    fn ethernet_ports_with_no_address_are_the_last_resort() {
        let [(bare_a, routed_a), (bare_b, routed_b)] = [1, 2]
            .map(|host| (PortRecord::new(RoceV2, [host; 16], None), port(RoceV2, host, host, 100)));
        assert_eq!(rails(&[bare_a, routed_a], &[bare_b, routed_b]), [None, Some(1)]);
        assert_eq!(rails(&[bare_a, routed_a], &[bare_b]), [Some(0), None]);
    }

    #[test]
    fn a_slow_port_or_a_management_port_serves_only_where_nothing_better_pairs() {
        let host = |host, kind, speed| [port(InfiniBand, 1, host, 56), port(kind, 2, host, speed)];
        for (kind, speed, used) in
            [(RoceV2, 25, None), (InfiniBand, 5, None), (InfiniBand, 25, Some(1))]
        {
            assert_eq!(rails(&host(1, kind, speed), &host(2, kind, 56)), [Some(0), used]);
            assert_eq!(rails(&host(1, kind, speed), &host(2, kind, speed)[1..]), [None, Some(0)]);
        }
    }

    #[test]
    fn routed_fast_ports_beat_a_flat_management_network_if_they_have_a_gateway() {
        let host = |host, has_gateway| {
            let mut fast = port(RoceV2, host, 1, 400);
            fast.has_gateway = has_gateway;
            [fast, port(RoceV2, 9, host, 25)]
        };
        assert_eq!(rails(&host(1, 1), &host(2, 1)), [Some(0), None]);
        assert_eq!(rails(&host(1, 1), &host(2, 0)), [None, Some(1)]);
    }

    #[test]
    fn fabrics_that_keep_the_default_prefix_are_told_apart_by_manager_or_else_by_position() {
        let host = |host: u8, managers: [u16; 2]| {
            let mut ports = [0u8, 1].map(|at| port(InfiniBand, 0, 2 * host + at, 100));
            (ports[0].manager, ports[1].manager) = (managers[0].into(), managers[1].into());
            let first = ports[0];
            ports[1].number_among([&first]);
            ports
        };
        assert_eq!(rails(&host(1, [1, 2]), &host(2, [2, 1])), [Some(1), Some(0)]);
        assert_eq!(rails(&host(1, [1, 1]), &host(2, [2, 2])), [None, None]);
        let [first, second] = host(2, [1, 1]);
        assert_eq!(rails(&host(1, [1, 1]), &[second, first]), [Some(1), Some(0)]);
    }

    fn ports() -> impl Strategy<Value = Vec<PortRecord>> {
        let protocol = prop_oneof![Just(InfiniBand), Just(RoceV2)];
        let make =
            |(kind, subnet, host, speed): (Protocol, _, _, _)| port(kind, subnet, host, speed);
        prop::collection::vec((protocol, 0..3u8, 1..4u8, 1..9u32).prop_map(make), 0..5)
    }

    proptest! {
        #![proptest_config(ferrule_base::seeded!())]

        #[test]
        fn both_sides_agree_and_a_process_pairs_each_port_with_itself(a in ports(), b in ports()) {
            let (there, back) = (partners((A, &a), (B, &b)), partners((B, &b), (A, &a)));
            prop_assert_eq!(there.iter().flatten().count(), back.iter().flatten().count());
            for (index, it) in there.iter().enumerate() {
                let is_mutual = it.is_none_or(|it| back[it.index] == Some(Partner { index, ..it }));
                prop_assert!(is_mutual);
            }
            let own = partners((A, &a), (A, &a)).into_iter().map(|it| it.map(|it| it.index));
            prop_assert!(own.eq((0..a.len()).map(Some)));
        }
    }
}
