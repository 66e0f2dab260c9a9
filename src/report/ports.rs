//! The host's RDMA ports as JSON, for `ferrule-info`. It needs no Open MPI.

#![forbid(unsafe_code)]

use serde_json::{Value, json};

/// `settings` has a line `NAME=VALUE` for each parameter of mvapi that is set.
#[cfg(feature = "verbs")]
pub fn describe(settings: &str) -> Value {
    let settings: Vec<_> = settings.lines().filter_map(|line| line.split_once('=')).collect();
    let trial = |found: Result<String, String>| json!({ "works": found.is_ok(), "findings": found.unwrap_or_else(|why| why) });
    let port = |it: ferrule_link::rdma::PortReport| {
        json!({
            "name": it.name, "address": it.address, "mbit_per_second": it.mbit_per_second,
            "distance": it.distance, "slow": it.is_slow, "rail": it.rail,
            "connections": trial(it.connections), "datagrams": trial(it.datagrams),
        })
    };
    match ferrule_link::rdma::survey(&settings) {
        Ok(ports) => ports.into_iter().map(port).collect(),
        Err(why) => json!(why),
    }
}

#[cfg(not(feature = "verbs"))]
pub fn describe(_: &str) -> Value {
    json!([])
}
