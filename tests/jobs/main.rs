//! Real `mpirun` jobs as test cases: `cargo test --test jobs -- FILTER`. See docs/testing.md.

#[macro_use]
pub mod harness;

mod adapters;
mod away;
mod bench;
mod cable;
pub mod cases;
mod cloud;
mod coll;
mod compatibility;
mod diagnostics;
mod encryption;
mod install;
mod lab;
mod matched;
mod mvapi;
mod mx;
mod ofud;
mod pml;
mod portals4;
mod sid;
mod survive;
mod tcp;
mod windows;

fn main() {
    let areas = [
        lab::trials, // one line for each file
        adapters::trials,
        away::trials,
        bench::trials,
        cases::trials,
        cloud::trials,
        compatibility::trials,
        coll::trials,
        diagnostics::trials,
        encryption::trials,
        install::trials,
        mvapi::trials,
        ofud::trials,
        mx::trials,
        tcp::trials,
        windows::trials,
        pml::trials,
        portals4::trials,
        sid::trials,
        survive::trials,
    ];
    harness::run(areas.iter().flat_map(|trials| trials()).collect())
}
