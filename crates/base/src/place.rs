//! Where in its host this process runs, as the kernel describes it.

#![forbid(unsafe_code)]

use std::fs;
use std::path::Path;

use crate::number_list;

/// A process's socket, NUMA node and last cache. Each is [`ANYWHERE`] if its processors differ in it.
pub type Place = [u16; 3];
pub const ANYWHERE: u16 = u16::MAX;

/// What lies between two processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distance {
    SharedCache,
    SameSocket,
    OtherSocket,
    /// One of them may move between sockets.
    Unknown,
}

impl Distance {
    pub const COUNT: usize = 4;

    pub fn between([socket, _, cache]: Place, [other_socket, _, other_cache]: Place) -> Self {
        match () {
            () if cache == other_cache && cache != ANYWHERE => Self::SharedCache,
            () if socket == ANYWHERE || other_socket == ANYWHERE => Self::Unknown,
            () if socket == other_socket => Self::SameSocket,
            () => Self::OtherSocket,
        }
    }
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_is_what_all_of_a_ranks_processors_share() {
        let root = std::env::temp_dir().join(format!("ferrule-processors-{}", std::process::id()));
        for cpu in 0..8 {
            let directory = root.join(format!("cpu{cpu}"));
            for part in ["topology", "cache/index3", &format!("node{}", cpu / 4)] {
                fs::create_dir_all(directory.join(part)).unwrap();
            }
            fs::write(directory.join("topology/physical_package_id"), "1\n").unwrap();
            let sharing = format!("{}-{}\n", cpu & !1, cpu | 1);
            fs::write(directory.join("cache/index3/shared_cpu_list"), sharing).unwrap();
        }
        let places = ["\t7", "4-5", "4,6", "0-7", "9", ""].map(|list| of_list(&root, list));
        fs::remove_dir_all(root).unwrap();
        let (any, nowhere) = (ANYWHERE, [ANYWHERE; 3]);
        assert_eq!(places, [[1, 1, 6], [1, 1, 4], [1, 1, any], [1, any, any], nowhere, nowhere]);
        let from_first = places.map(|place| Distance::between(places[0], place));
        assert_eq!(from_first[..2], [Distance::SharedCache, Distance::SameSocket]);
        assert_eq!(from_first[4], Distance::Unknown);
        assert_eq!(Distance::between(places[0], [0, 0, 0]), Distance::OtherSocket);
    }
}
