//! What the jobs of the verbs transports share: the guest's cable, and checks of a link.

use std::fmt::Debug;
use std::ops::RangeBounds;

use crate::harness::*;

pub const MEND_CABLE: &str =
    "for end in 0 1; do tc qdisc del dev veth$end root || :; done 2>/dev/null";

/// Shell code that puts these faults of netem on both ends of the cable.
pub fn netem(faults: &str) -> String {
    format!("for end in 0 1; do tc qdisc add dev veth$end root netem {faults}; done")
}

/// Puts odd and even ranks of the BTL `component` at the two ends of the cable.
pub fn across_cable(job: Job, component: &str) -> Job {
    let device = format!("export OMPI_MCA_btl_{component}_if_include=rxe$((RANK % 2)):1");
    job.in_each_rank(&device)
}

/// Gives the cable these faults, and checks that it dropped packets both ways.
pub fn with_faults(job: Job, faults: &str) -> Job {
    job.setup(&netem(faults)).driver(r#""$@"; tc -s qdisc show >qdiscs"#).check(|outcome| {
        let qdiscs = outcome.read("qdiscs")?;
        let lossy = qdiscs.split("qdisc netem").skip(1).filter_map(|it| it.split_once("(dropped "));
        let ends = lossy.filter(|(_, count)| !count.starts_with('0')).count();
        ensure!(ends == 2, "netem did not drop packets both ways:\n{qdiscs}");
        Ok(())
    })
}

/// For 8 s from just before the first message, the far end answers no request for its address.
pub fn outage_at_first_contact(job: Job) -> Job {
    let outage = format!(
        "{}; ip neigh del 10.77.0.2 dev veth0
        {{ sleep 8; ip neigh show 10.77.0.2 dev veth0 >neighbour; {MEND_CABLE}
          ip neigh replace 10.77.0.2 dev veth0 lladdr 02:00:00:00:00:02; }} >/dev/null &",
        netem("loss 100%")
    );
    job.program("silence").args(&["first", &outage]).prints("done").check(|outcome| {
        let state = outcome.read("neighbour")?;
        ensure!(state.contains("INCOMPLETE") || state.contains("FAILED"), "no outage: {state}");
        Ok(())
    })
}

/// Holds the ranks to a locked-memory limit, which root would ignore.
pub fn memlock(job: Job, bytes: usize) -> Job {
    let limit = format!("--memlock={bytes}");
    job.wrapper(&["prlimit", &limit, "setpriv", "--bounding-set", "-ipc_lock"])
}

/// Checks a link's counter, summed over the ranks.
pub fn total_within(
    job: Job,
    link: &'static str,
    counter: &'static str,
    range: impl RangeBounds<u64> + Debug + Send + Sync + 'static,
) -> Job {
    job.check(move |outcome| {
        let count = outcome.total(link, counter);
        ensure!(range.contains(&count), "{counter} is {count}, outside {range:?}");
        Ok(())
    })
}
