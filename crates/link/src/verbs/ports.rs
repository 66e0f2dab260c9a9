//! Chooses and opens the ports that the user's parameters allow.

#![forbid(unsafe_code)]

use std::sync::Arc;

use ferrule_base::Runtime;
use ferrule_base::params::Owner;

use super::device::{Device, Devices, Port};

/// A component's `if_include`, `if_exclude` and `max_btls`.
pub struct Selection<'a> {
    pub owner: Owner,
    pub include: &'a [String],
    pub exclude: &'a [String],
    pub max_ports: usize,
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
    let is_active = |device: Device| {
        let ports = device.open().map_or(0, |open| open.port_count());
        (1..=ports).any(|number| Port::open(device, number).is_ok())
    };
    Devices::list().iter().any(is_active)
}

/// Opens the chosen active ports in the order of their names, and has `build` make a link of each.
///
/// A port that fails to open, or that `build` refuses with a reason, is skipped. If none is left,
/// one warning gives every reason. The error is for parameters that contradict each other.
pub fn open_ports<T>(
    runtime: &dyn Runtime,
    selection: &Selection,
    mut build: impl FnMut(Arc<Port>) -> Result<T, String>,
) -> Result<Vec<T>, String> {
    let &Selection { owner, include, exclude, max_ports } = selection;
    let component = owner.component;
    if crate::tcp::demands_encryption(runtime)? {
        return Err("btl_mx_encrypt demands encryption, which RDMA cannot give; use TCP".into());
    }
    if !include.is_empty() && !exclude.is_empty() {
        let [include, exclude] = ["if_include", "if_exclude"].map(|name| owner.full_name(name));
        return Err(format!("{include} and {exclude} are both set; keep only one of them"));
    }
    let including = !include.is_empty();
    let (list, entries) = if including { ("if_include", include) } else { ("if_exclude", exclude) };
    let list = owner.full_name(list);

    let devices = Devices::list();
    let (mut ports, mut skipped, mut links) = (Vec::new(), Vec::new(), Vec::new());
    for device in devices.iter() {
        match device.open() {
            Ok(open) => ports.extend((1..=open.port_count()).map(|n| (device.name(), n, device))),
            Err(error) => skipped.push(format!("{}: {error}", device.name())),
        }
    }
    ports.sort_by(|a, b| (&a.0, a.1).cmp(&(&b.0, b.1)));

    let present: Vec<_> = ports.iter().map(|(name, n, _)| format!("{name}:{n}")).collect();
    for entry in entries {
        if !ports.is_empty() && !ports.iter().any(|(name, n, _)| names(entry, name, *n)) {
            runtime.warn(&format!(
                "{component}: \"{entry}\" in {list} matches no port; this host has {}",
                present.join(", ")
            ));
        }
    }
    for (name, number, device) in ports {
        let link = if entries.iter().any(|entry| names(entry, &name, number)) != including {
            Err(format!("{list} leaves it out"))
        } else if links.len() >= max_ports {
            Err(format!("{} is {max_ports}", owner.full_name("max_btls")))
        } else {
            Port::open(device, number).and_then(&mut build)
        };
        match link {
            Ok(link) => links.push(link),
            Err(reason) => skipped.push(format!("{name}:{number}: {reason}")),
        }
    }

    if !links.is_empty() {
        skipped.iter().for_each(|port| runtime.trace(&format!("{component}: skipped {port}")));
    } else if skipped.is_empty() {
        runtime.warn(&format!(
            "{component}: this host has no RDMA device; check `ibv_devinfo`, \
             or take {component} out of the btl list"
        ));
    } else {
        runtime.warn(&format!(
            "{component}: this host has no usable RDMA port ({}); mend that, \
             or take {component} out of the btl list",
            skipped.join("; ")
        ));
    }
    Ok(links)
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
