//! What the kernel has mapped into this process.

#![forbid(unsafe_code)]

use std::ops::Range;

pub struct Mapping {
    pub range: Range<usize>,
    pub is_shared: bool,
    pub is_executable: bool,
    pub has_file: bool,
    pub path: String,
}

fn parse(line: &str) -> Option<Mapping> {
    let mut fields = line.splitn(6, ' ');
    let ((start, end), rights) = (fields.next()?.split_once('-')?, fields.next()?);
    Some(Mapping {
        range: usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?,
        is_shared: rights.contains('s'),
        is_executable: rights.contains('x'),
        has_file: fields.nth(2)? != "0",
        path: fields.next().unwrap_or_default().trim().into(),
    })
}

/// It is slow, and empty without `/proc`.
pub fn of_this_process() -> Vec<Mapping> {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    String::from_utf8_lossy(&maps).lines().filter_map(parse).collect()
}
