//! Compiles the system provider's glue, and links the Portals 4 library under `$PORTALS4`.

use std::env;
use std::path::{Path, PathBuf};

fn main() {
    println!("cargo::rerun-if-env-changed=PORTALS4");
    if env::var_os("CARGO_FEATURE_SYSTEM_PORTALS").is_some() {
        compile_portals_glue();
    }
}

/// Without `$PORTALS4` it uses declarations with no library behind them, which is enough to lint.
fn compile_portals_glue() {
    const GLUE: &str = "src/portals/system/glue.c";
    let given = env::var_os("PORTALS4").filter(|prefix| !prefix.is_empty()).map(PathBuf::from);
    let prefix = given.as_deref().unwrap_or(Path::new("../../tests/portals4"));
    let header = prefix.join("include/portals4.h");
    assert!(header.exists(), "{} is missing; set PORTALS4 to its prefix", header.display());
    println!("cargo::rerun-if-changed={GLUE}");
    println!("cargo::rerun-if-changed={}", header.display());
    let mut glue = cc::Build::new();
    glue.file(GLUE).flag("-isystem").flag(prefix.join("include")).warnings_into_errors(true);
    glue.compile("portals_glue");
    if let Some(prefix) = given {
        link_portals(&prefix);
    }
}

fn link_portals(prefix: &Path) {
    let arch = env::var("CARGO_CFG_TARGET_ARCH").expect("cargo names the architecture");
    let dirs = ["lib", "lib64", &format!("lib/{arch}-linux-gnu")].map(|dir| prefix.join(dir));
    let has_library = |dir: &&PathBuf| dir.join("libportals.so").exists();
    let Some(dir) = dirs.iter().find(has_library).map(|dir| dir.display()) else {
        panic!("{}/lib/libportals.so is missing; set PORTALS4 to its prefix", prefix.display());
    };
    println!("cargo::rustc-link-search={dir}");
    println!("cargo::metadata=dir={dir}");
    println!("cargo::rustc-link-lib=portals");
}
