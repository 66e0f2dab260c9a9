//! What `ferrule-info` shows of a host's ports: it opens and tries them as a rank would.

use std::sync::Arc;

use ferrule_base::params::Owner;

use crate::verbs::{Findings, Port, Ports, Selection};
use crate::{rc, ud};

pub struct PortReport {
    pub name: String,
    pub address: Option<String>,
    pub mbit_per_second: Option<u32>,
    /// From this process's processors, as the kernel counts NUMA distances, where 10 is nearest.
    pub distance: Option<u32>,
    pub is_slow: bool,
    /// What the trial of each kind of queue pair found, or why it cannot be had.
    pub connections: Result<String, String>,
    pub datagrams: Result<String, String>,
    /// Its place among the rails of a host's first rank, of which 0 carries short messages.
    pub rail: Option<usize>,
}

/// `settings` are mvapi's parameters by their short names.
pub fn survey(settings: &[(&str, &str)]) -> Result<Vec<PortReport>, String> {
    let (connected, datagram) =
        (rc::Config::load(settings, Owner::MVAPI)?, ud::Config::load(&[][..], Owner::OFUD)?);
    let selection = connected.selection(settings)?;
    let in_words = |findings: Findings| match findings.failure {
        Some(failure) => format!("{} (the trial failed: {failure})", findings.abilities),
        None => findings.abilities.to_string(),
    };
    let candidates = selection.candidates(settings)?;
    let records: Vec<_> = candidates.taken.iter().map(|port| port.record).collect();
    let try_port = |port: Arc<Port>, _| {
        Ok(PortReport {
            name: port.name.clone(),
            address: Some(port.record.to_string()),
            mbit_per_second: Some(port.record.speed()),
            distance: Some(port.distance),
            is_slow: port.record.is_slow_among(&records),
            connections: rc::try_port(&port, &connected, &selection.config).map(in_words),
            datagrams: ud::try_port(&port, &datagram, &selection.config).map(in_words),
            rail: None,
        })
    };
    let all = Selection { max_ports: usize::MAX, ..selection.clone() };
    let Ports { taken, skipped } = all.take(candidates, (0, 1), try_port);
    let mut reports: Vec<_> = taken.into_iter().map(|(_, report)| report).collect();

    let has_connections = reports.iter().any(|it| it.connections.is_ok());
    let place = |port: Arc<Port>, _| {
        let serves =
            |it: &PortReport| if has_connections { &it.connections } else { &it.datagrams }.is_ok();
        let is_it = |it: &PortReport| it.name == port.name && serves(it);
        reports.iter().position(is_it).ok_or_else(String::new)
    };
    let rails = selection.take(selection.candidates(settings)?, (0, 1), place).taken;
    rails.iter().enumerate().for_each(|(rail, &(_, at))| reports[at].rail = Some(rail));

    reports.extend(skipped.into_iter().map(|(name, why)| PortReport {
        name,
        address: None,
        mbit_per_second: None,
        distance: None,
        is_slow: false,
        connections: Err(why.clone()),
        datagrams: Err(why),
        rail: None,
    }));
    Ok(reports)
}
