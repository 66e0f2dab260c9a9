//! Asks the kernel whether memory can be another process's too.

#![forbid(unsafe_code)]

/// Whether `address` lies in a shared mapping. This is slow.
pub fn is_shared(address: u64) -> bool {
    let holds = |line: &str| {
        let (range, rights) = line.split_once(' ')?;
        let (start, end) = range.split_once('-')?;
        let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        range.contains(&address).then(|| rights.as_bytes().get(3) == Some(&b's'))
    };
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    String::from_utf8_lossy(&maps).lines().find_map(holds).unwrap_or(false)
}
