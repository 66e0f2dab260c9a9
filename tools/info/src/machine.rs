//! What this host offers the links.

use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::{fs, io, mem};

use serde::Serialize;

#[derive(Serialize)]
pub struct Machine {
    pub name: String,
    /// Bytes free in `/dev/shm`; absent if that is missing or read-only.
    pub shared_memory_free: Option<u64>,
    /// Why ranks cannot copy straight between their buffers; absent if they can.
    pub single_copy_refusal: Option<String>,
    pub interfaces: Vec<Interface>,
    pub rdma_ports: Vec<RdmaPort>,
    /// In bytes; absent if unlimited.
    pub locked_memory_limit: Option<u64>,
    pub open_files_limit: Option<u64>,
}

#[derive(Serialize)]
pub struct Interface {
    pub name: String,
    pub address: String,
    pub mbit_per_second: Option<u32>,
}

#[derive(Serialize)]
pub struct RdmaPort {
    /// `device:port`, as `if_include` takes it.
    pub name: String,
    pub active: bool,
    pub link_layer: String,
    pub rate: String,
    pub gids: Vec<Gid>,
}

#[derive(Serialize)]
pub struct Gid {
    pub index: u32,
    pub gid: String,
    pub kind: String,
}

impl Machine {
    pub fn look() -> io::Result<Self> {
        Ok(Self {
            name: host_name(),
            shared_memory_free: free_bytes(c"/dev/shm"),
            single_copy_refusal: single_copy_refusal(),
            interfaces: interfaces()?,
            rdma_ports: rdma_ports(Path::new("/sys/class/infiniband")),
            locked_memory_limit: limit("Max locked memory"),
            open_files_limit: limit("Max open files"),
        })
    }
}

pub fn host_name() -> String {
    read("/proc/sys/kernel/hostname")
}

/// A kernel file's line, or nothing.
fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

fn children(directory: &Path) -> Vec<(String, PathBuf)> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut found: Vec<(String, _)> =
        entries.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path())).collect();
    found.sort();
    found
}

fn limit(name: &str) -> Option<u64> {
    let limits = read("/proc/self/limits");
    limits.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

fn free_bytes(path: &CStr) -> Option<u64> {
    // SAFETY: `path` is a C string, and zeros are a valid `statvfs` for the kernel to fill.
    let space = unsafe {
        let mut space: libc::statvfs = mem::zeroed();
        let writable = libc::access(path.as_ptr(), libc::W_OK) == 0;
        (writable && libc::statvfs(path.as_ptr(), &mut space) == 0).then_some(space)?
    };
    Some(space.f_bavail * space.f_frsize)
}

/// Ranks admit each other under Yama's level 1, so that only the stricter ones stop them.
fn single_copy_refusal() -> Option<String> {
    let (mut from, mut to) = (1u8, 0u8);
    let [from, to] =
        [&raw mut from, &raw mut to].map(|byte| libc::iovec { iov_base: byte.cast(), iov_len: 1 });
    // SAFETY: each vector covers one byte of this frame.
    if unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) } != 1 {
        return Some(format!("process_vm_readv fails: {}", io::Error::last_os_error()));
    }
    let scope: u8 = read("/proc/sys/kernel/yama/ptrace_scope").parse().unwrap_or(0);
    (scope > 1).then(|| format!("kernel.yama.ptrace_scope is {scope}"))
}

fn interfaces() -> io::Result<Vec<Interface>> {
    let running = if_addrs::get_if_addrs()?.into_iter().filter(if_addrs::Interface::is_oper_up);
    let describe = |found: if_addrs::Interface| Interface {
        address: match &found.addr {
            if_addrs::IfAddr::V4(v4) => format!("{}/{}", v4.ip, v4.prefixlen),
            if_addrs::IfAddr::V6(v6) => format!("{}/{}", v6.ip, v6.prefixlen),
        },
        mbit_per_second: read(format!("/sys/class/net/{}/speed", found.name)).parse().ok(),
        name: found.name,
    };
    Ok(running.map(describe).collect())
}

fn rdma_ports(class: &Path) -> Vec<RdmaPort> {
    let mut ports = Vec::new();
    for (device, path) in children(class) {
        ports.extend(children(&path.join("ports")).iter().map(|(number, port)| RdmaPort {
            name: format!("{device}:{number}"),
            active: read(port.join("state")).ends_with("ACTIVE"),
            link_layer: read(port.join("link_layer")),
            rate: read(port.join("rate")),
            gids: gids(port),
        }));
    }
    ports
}

/// An entry that is not in use has a lower half of zeros.
fn gids(port: &Path) -> Vec<Gid> {
    let entry = |(index, path): (String, PathBuf)| {
        let gid = Some(read(path)).filter(|gid| !gid.ends_with("0000:0000:0000:0000"))?;
        let kind = read(port.join("gid_attrs/types").join(&index));
        (!gid.is_empty()).then_some(Gid { index: index.parse().ok()?, gid, kind })
    };
    let mut gids: Vec<_> = children(&port.join("gids")).into_iter().filter_map(entry).collect();
    gids.sort_by_key(|gid| gid.index);
    gids
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_are_listed_with_the_gids_in_use() {
        let class = std::env::temp_dir().join(format!("ferrule-ports-{}", std::process::id()));
        let gid = "fe80:0000:0000:0000:0002:c903:0001:0203";
        for (file, line) in [
            ("1/state", "4: ACTIVE"),
            ("1/gids/10", gid),
            ("1/gids/2", gid),
            ("1/gids/3", "fe80:0000:0000:0000:0000:0000:0000:0000"),
            ("1/gid_attrs/types/2", "RoCE v2"),
            ("2/state", "1: DOWN"),
        ] {
            let file = class.join("mlx5_0/ports").join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, format!("{line}\n")).unwrap();
        }
        let ports = rdma_ports(&class);
        fs::remove_dir_all(class).unwrap();
        let states: Vec<_> = ports.iter().map(|port| (&*port.name, port.active)).collect();
        assert_eq!(states, [("mlx5_0:1", true), ("mlx5_0:2", false)]);
        let gids: Vec<_> = ports[0].gids.iter().map(|gid| (gid.index, &*gid.kind)).collect();
        assert_eq!(gids, [(2, "RoCE v2"), (10, "")]);
    }
}
