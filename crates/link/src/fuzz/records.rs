//! What peers publish through the modex, and what is worked out from it.

use std::time::Duration;

use ferrule_proto::tcp::paths::Here;
use ferrule_proto::tcp::race::Race;
use ferrule_proto::tcp::record::{Address, Record};

pub fn records(bytes: &[u8]) {
    if let Some(record) = Record::decode(bytes) {
        assert_eq!(record.encode(), bytes);
        let net = |text: &str| text.parse().expect("a network");
        let address = |text| Address { net: net(text), interface: 2, speed: 1000 };
        let addresses = vec![address("10.0.0.1/24"), address("fd00::1/64")];
        let here = Here { stack: 0, addresses, unpublished: vec![net("127.0.0.1/8")] };
        let mut race = Race::new(&here.plan(&record, false), 1, Duration::ZERO, Duration::ZERO);
        while let Some((index, _)) = race.start_next(Duration::from_secs(60)) {
            race.stop(index);
        }
    }
    #[cfg(feature = "verbs")]
    verbs(bytes);
}

#[cfg(feature = "verbs")]
fn verbs(bytes: &[u8]) {
    use zerocopy::FromBytes;

    use crate::rc::wire::{Hello, Listing};
    use crate::ud::record::{Entry, choose};
    use crate::verbs::partner;
    use ferrule_base::ProcName;

    let [me, peer] = [0, 1].map(|rank| ProcName { job: 1, rank });
    if let Ok((mine, record)) = Entry::ref_from_prefix(bytes)
        && let Ok(theirs) = choose(0, (me, &[mine.port]), (peer, record))
    {
        assert!((256..=4096).contains(&theirs.port.mtu()) && !theirs.port.to_string().is_empty());
        assert!(
            theirs
                .probe_address
                .addresses(&mine.probe_address, &[])
                .iter()
                .all(|to| to.port() != 0)
        );
    }
    if let Ok([mine, theirs @ ..]) = <[Listing]>::ref_from_bytes(bytes) {
        let ports: Vec<_> = theirs.iter().map(|listing| listing.port).collect();
        if let Ok(at) = partner(0, (me, &[mine.port]), (peer, &ports)).map(|it| it.index) {
            assert_eq!(partner(at, (peer, &ports), (me, &[mine.port])).map(|it| it.index), Ok(0));
            assert_eq!(mine.way_to(&theirs[at]), theirs[at].way_to(mine));
        }
    }
    assert!(Hello::parse(bytes).is_none_or(|hello| hello.priority <= 1));
}
