//! Reads Open MPI's layouts from its headers, and generates the C header of the library.
//!
//! The headers are those of `$MPICC`, or the directories in `$OMPI_INCLUDES`.

use std::fmt::Write as _;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// The files whose items C sees.
const C_INTERFACE: &[&str] = &[
    "src/coll/exports.rs",
    "src/exports.rs",
    "src/ompi/coll.rs",
    "src/ompi/mtl.rs",
    "src/ompi/messages.rs",
    "src/ompi/osc.rs",
    "src/ompi/pml.rs",
    "src/ompi/shim.rs",
    "crates/base/src/ids.rs",
];

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    write_layout(&out);
    write_header(&out);
    if let Some(dir) = setting("DEP_PORTALS_DIR") {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{dir}");
    }
}

fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn include_dirs() -> Vec<PathBuf> {
    let dirs = setting("OMPI_INCLUDES").unwrap_or_else(|| {
        let mpicc = setting("MPICC").unwrap_or_else(|| "mpicc".into());
        match Command::new(&mpicc).arg("--showme:incdirs").output() {
            Ok(output) if output.status.success() => String::from_utf8_lossy(&output.stdout).into(),
            _ => {
                panic!("{mpicc} is not Open MPI's compiler; run `scripts/deps build`, or set MPICC")
            }
        }
    });
    dirs.split_whitespace().map(PathBuf::from).collect()
}

/// Compiles the probe to assembly and reads the numbers from that, so that nothing has to run and
/// a cross build works.
fn write_layout(out: &Path) {
    println!("cargo::rerun-if-changed=ompi-shim/probe.c");
    println!("cargo::rerun-if-changed=ompi-shim/layout.h");
    let dirs = include_dirs();
    for config in dirs.iter().map(|dir| dir.join("opal_config.h")).filter(|path| path.exists()) {
        println!("cargo::rerun-if-changed={}", config.display());
    }
    let mut compiler = cc::Build::new().includes(&dirs).debug(false).get_compiler().to_command();
    compiler.args(["-idirafter", "ompi-shim/absent"]);
    let output = compiler.args(["-S", "-o", "-", "ompi-shim/probe.c"]).output();
    let output = output.expect("a C compiler is needed; run `scripts/deps build`");
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "Open MPI's internal headers do not compile:\n{errors}");

    println!("cargo::rustc-check-cfg=cfg(ompi5, ompi6)");
    let (mut source, mut stamp) = (String::new(), 0u64);
    for row in String::from_utf8_lossy(&output.stdout).split("@@").skip(1) {
        let mut words = row.split([' ', '"']).filter(|word| !word.is_empty());
        let (name, value) = (words.next().expect("a name"), words.next().expect("a value"));
        let value: i64 = value.trim_start_matches(['$', '#']).parse().expect("a number");
        let kind = if value < 0 { "i32" } else { "usize" };
        writeln!(source, "pub const {name}: {kind} = {value};").expect("strings grow");
        stamp = stamp.wrapping_mul(31).wrapping_add(value as u64);
        // Each holds from its series on.
        for series in (5..=value).take_while(|_| name == "MAJOR") {
            println!("cargo::rustc-cfg=ompi{series}");
        }
    }
    writeln!(source, "pub const STAMP: u64 = {stamp};").expect("strings grow");
    fs::write(out.join("layout.rs"), source).expect("OUT_DIR is writable");
}

/// A test compares the result with `include/ferrule.h`; `make header` replaces that file.
fn write_header(out: &Path) {
    println!("cargo::rerun-if-changed=cbindgen.toml");
    let config = cbindgen::Config::from_file("cbindgen.toml").expect("cbindgen.toml is valid");
    let mut builder = cbindgen::Builder::new().with_config(config);
    for file in C_INTERFACE {
        println!("cargo::rerun-if-changed={file}");
        builder = builder.with_src(file);
    }
    builder.generate().expect("the C interface parses").write_to_file(out.join("ferrule.h"));
    if let Some(path) = setting("FERRULE_HEADER") {
        fs::copy(out.join("ferrule.h"), path).expect("the header is writable");
    }
}
