//! Opens the ports that the user's parameters allow, and that suit this rank best.

#![forbid(unsafe_code)]

use std::sync::Arc;

use ferrule_base::Runtime;
use ferrule_base::params::{Owner, Source};

use super::address::Filter;
use super::device::{Device, Devices, Port};
use super::{Budget, Config, Host, rails};

/// A component's parameters about ports.
#[derive(Clone)]
pub struct Selection<'a> {
    pub owner: Owner,
    pub include: &'a [String],
    pub exclude: &'a [String],
    pub max_ports: usize,
    pub config: Config,
}

/// What became of a host's ports.
pub struct Ports<T> {
    /// Those that are taken, the most wanted first.
    pub taken: Vec<T>,
    /// The names of the others, with the reasons.
    pub skipped: Vec<(String, String)>,
}

/// What was made of a port, and its place in this rank's order of preference.
pub struct Rail<T> {
    pub preference: usize,
    /// No farther than the one that is wanted most.
    pub is_near: bool,
    pub link: T,
}

/// Whether `entry`, which is `device` or `device:port`, names this port.
fn names(entry: &str, device: &str, number: u8) -> bool {
    match entry.split_once(':') {
        Some((name, port)) => name == device && port.trim().parse() == Ok(number),
        None => entry == device,
    }
}

/// Whether this host has a port that is up.
pub fn has_active_port() -> bool {
    let is_active = |device: Device| device.open().is_ok_and(|open| open.has_active_port());
    Devices::list().is_ok_and(|devices| devices.iter().any(is_active))
}

impl Selection<'_> {
    /// Opens every active port that is allowed. The error is for parameters that make no sense.
    pub fn candidates(&self, user: &(impl Source + ?Sized)) -> Result<Ports<Port>, String> {
        let &Self { owner, include, exclude, .. } = self;
        if !include.is_empty() && !exclude.is_empty() {
            let [include, exclude] = ["if_include", "if_exclude"].map(|name| owner.full_name(name));
            return Err(format!("{include} and {exclude} are both set; keep only one of them"));
        }
        let filter = Filter::new(&self.config, owner)?;
        let including = !include.is_empty();
        let (list, entries) =
            if including { ("if_include", include) } else { ("if_exclude", exclude) };
        let list = owner.full_name(list);

        let (mut all, mut taken, mut skipped) = (Vec::new(), Vec::<Port>::new(), Vec::new());
        let devices = Devices::list().map_err(|it| skipped.push(("any".into(), it.to_string())));
        for device in devices.iter().flat_map(Devices::iter) {
            match device.open() {
                Ok(open) => all.extend((1..=open.port_count()).map(|n| (device.name(), n, device))),
                Err(error) => skipped.push((device.name(), error.to_string())),
            }
        }
        // mlx5_2 comes before mlx5_10.
        let stem = |name: &str| name.trim_end_matches(|it: char| it.is_ascii_digit()).to_owned();
        all.sort_by_cached_key(|(name, number, _)| (stem(name), name.len(), name.clone(), *number));

        let present: Vec<_> = all.iter().map(|(name, n, _)| format!("{name}:{n}")).collect();
        for entry in entries {
            if !all.is_empty() && !all.iter().any(|(name, n, _)| names(entry, name, *n)) {
                user.warn(&format!(
                    "{}: \"{entry}\" in {list} matches no port; this host has {}",
                    owner.component,
                    present.join(", ")
                ));
            }
        }
        for (name, number, device) in all {
            let is_allowed = entries.iter().any(|entry| names(entry, &name, number)) == including;
            let port = is_allowed.then(|| Port::open(device, number, &filter));
            match port.unwrap_or_else(|| Err(format!("{list} leaves it out"))) {
                Ok(mut port) => {
                    port.record.number_among(taken.iter().map(|it| &it.record));
                    taken.push(port);
                }
                Err(reason) => skipped.push((format!("{name}:{number}"), reason)),
            }
        }
        Ok(Ports { taken, skipped })
    }

    /// Has `build` make something of the ports that the rank wants most, until there are enough.
    pub fn take<T>(
        &self,
        Ports { taken: candidates, mut skipped }: Ports<Port>,
        (local_rank, local_size): (usize, usize),
        mut build: impl FnMut(Arc<Port>, Budget) -> Result<T, String>,
    ) -> Ports<(Arc<Port>, T)> {
        let candidates: Vec<_> = candidates.into_iter().map(Arc::new).collect();
        let merits: Vec<_> = candidates.iter().map(|port| (port.record, port.distance)).collect();
        let host = Host::here(local_size, candidates.len().min(self.max_ports));
        let mut taken = Vec::new();
        for at in rails::by_preference(&merits, local_rank, self.max_ports) {
            let port = &candidates[at];
            let link = if taken.len() >= self.max_ports {
                Err(format!("{} is {}", self.owner.full_name("max_btls"), self.max_ports))
            } else {
                build(port.clone(), host.share(&self.config, &port.caps))
            };
            match link {
                Ok(link) => taken.push((port.clone(), link)),
                Err(reason) => skipped.push((port.name.clone(), reason)),
            }
        }
        Ports { taken, skipped }
    }

    /// Opens this rank's ports, in the order in which it has to publish them. Where there are none,
    /// `why_none` gets every reason.
    pub fn open<T>(
        &self,
        runtime: &dyn Runtime,
        why_none: &mut String,
        build: impl FnMut(Arc<Port>, Budget) -> Result<T, String>,
    ) -> Result<Vec<Rail<T>>, String> {
        if crate::tcp::demands_encryption(runtime)? {
            return Err("btl_mx_encrypt demands encryption, which RDMA cannot give; use TCP".into());
        }
        let place = (runtime.local_rank(), runtime.local_size());
        let Ports { taken, skipped } = self.take(self.candidates(runtime)?, place, build);
        let skipped: Vec<_> = skipped.iter().map(|(port, why)| format!("{port}: {why}")).collect();
        for port in &skipped {
            runtime.trace(&format!("{}: skipped {port}", self.owner.component));
        }
        *why_none = match skipped.len() {
            0 => "this host has no RDMA device; check `ibv_devinfo`".into(),
            _ => format!("this host has no usable RDMA port ({}); mend that", skipped.join("; ")),
        };
        // Each rank registers a window with its first module alone, so those must be paired.
        let records: Vec<_> = taken.iter().map(|(port, _)| port.record).collect();
        let nearest = taken.first().map(|(port, _)| port.distance);
        let mut rails: Vec<_> = taken.into_iter().enumerate().collect();
        rails.sort_by_key(|&(at, _)| {
            let port = records[at];
            (port.is_unconfigured(), port.is_slow_among(&records), port.subnet())
        });
        let rail = |(preference, (port, link)): (usize, (Arc<Port>, T))| Rail {
            preference,
            is_near: Some(port.distance) <= nearest,
            link,
        };
        Ok(rails.into_iter().map(rail).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::names;

    #[test]
    fn an_entry_names_a_whole_device_or_one_port() {
        assert!(names("mlx5_1", "mlx5_1", 2) && names("mlx5_1:2", "mlx5_1", 2));
        for entry in ["mlx5_1:1", "mlx5_10", "mlx5", "mlx5_1:", "mlx5_1:x"] {
            assert!(!names(entry, "mlx5_1", 2), "{entry}");
        }
    }
}
