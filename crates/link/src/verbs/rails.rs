//! Which of a host's ports a rank takes, and in what order.

#![forbid(unsafe_code)]

use std::cmp::Reverse;

use super::PortRecord;

/// The places in `ports`, which are records with their distances, the most wanted first: near fast
/// ones, far fast ones, and slow ones. The ranks of a host start at different ones among equals.
///
/// Ranks on other sockets may take other fabrics, so the first `most` include one that all take.
pub fn by_preference(ports: &[(PortRecord, u32)], local_rank: usize, most: usize) -> Vec<usize> {
    let is_slow = |at: usize| ports[at].0.is_slow_among(ports.iter().map(|it| &it.0));
    let merit = |at: usize| {
        let (port, distance) = &ports[at];
        (port.is_unconfigured(), is_slow(at), *distance, Reverse(port.speed()))
    };
    let mut order: Vec<_> = (0..ports.len()).collect();
    order.sort_by_key(|&at| merit(at));
    for equals in order.chunk_by_mut(|&a, &b| merit(a) == merit(b)) {
        equals.rotate_left(spread(local_rank, equals.len()));
    }
    let subnet = |at: usize| (ports[at].0.is_unconfigured(), is_slow(at), ports[at].0.subnet());
    let common = (0..order.len()).min_by_key(|&place| subnet(order[place]));
    if let Some(place) = common.filter(|&place| place >= most && most > 0) {
        order[most - 1..=place].rotate_right(1);
    }
    order
}

/// The sum of the rank's digits in base `count`. Unlike the last digit, it also varies among the
/// ranks of one socket when the launcher has dealt them out to the sockets in turn.
fn spread(rank: usize, count: usize) -> usize {
    let shifted = std::iter::successors(Some(rank), |&rest| (rest > 0).then_some(rest / count));
    if count < 2 { 0 } else { shifted.map(|rest| rest % count).sum::<usize>() % count }
}

#[cfg(test)]
mod tests {
    use super::super::Protocol::{InfiniBand, RoceV2};
    use super::super::record::tests::port;
    use super::*;

    /// Eight adapters, of which those of `socket` are near, and a management port before them.
    fn host(socket: u8, subnet: impl Fn(u8) -> u8) -> Vec<(PortRecord, u32)> {
        let adapter =
            |at| (port(InfiniBand, subnet(at), at, 200), if at / 4 == socket { 10 } else { 32 });
        [(port(RoceV2, 9, 1, 25), 10)].into_iter().chain((0..8).map(adapter)).collect()
    }

    #[test]
    fn a_rank_takes_near_fast_ports_and_a_management_port_last() {
        assert_eq!(by_preference(&host(1, |_| 1), 0, 4), [5, 6, 7, 8, 1, 2, 3, 4, 0]);
    }

    #[test]
    fn the_ranks_of_a_socket_spread_evenly_however_they_were_dealt_out() {
        for ranks in [(0..64).step_by(1), (0..128).step_by(2), (1..128).step_by(2)] {
            let mut takers = [0; 9];
            ranks.for_each(|rank| takers[by_preference(&host(0, |_| 1), rank, 4)[0]] += 1);
            assert_eq!(takers[1..5], [16; 4]);
        }
    }

    #[test]
    fn with_a_fabric_for_each_port_all_ranks_have_one_in_common() {
        assert_eq!(by_preference(&host(1, |at| at + 1), 0, 4)[..4], [5, 6, 7, 1]);
    }
}
