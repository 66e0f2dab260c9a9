//! Where in its host this process runs, as the kernel describes it.

#![forbid(unsafe_code)]

use std::fs;
use std::path::Path;

use ferrule_base::number_list;

use super::tree::{ANYWHERE, Place};

/// The number at the start of a file, which may hold a list such as `0-7,64-71`.
fn first_number(file: &Path) -> Option<u16> {
    let text = fs::read_to_string(file).ok()?;
    text.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok()
}

/// A cache is known by the first processor that shares it.
fn of_processor(directory: &Path) -> [Option<u16>; 3] {
    let names = fs::read_dir(directory).into_iter().flatten().flatten().map(|it| it.file_name());
    let node = names.filter_map(|name| name.to_str()?.strip_prefix("node")?.parse().ok()).next();
    let cache =
        |index| first_number(&directory.join(format!("cache/index{index}/shared_cpu_list")));
    [
        first_number(&directory.join("topology/physical_package_id")),
        node,
        (2..4).rev().find_map(cache),
    ]
}

/// What the processors of a `list` such as `4-7,12` have in common, by the files under `root`.
pub fn of_list(root: &Path, list: &str) -> Place {
    let mut places = number_list(list).map(|cpu| of_processor(&root.join(format!("cpu{cpu}"))));
    let mut common = places.next().unwrap_or_default();
    while common != [None; 3]
        && let Some(place) = places.next()
    {
        common = std::array::from_fn(|level| common[level].filter(|&it| Some(it) == place[level]));
    }
    common.map(|level| level.unwrap_or(ANYWHERE))
}

pub fn mine() -> Place {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    of_list(Path::new("/sys/devices/system/cpu"), list.unwrap_or_default())
}
