//! Real `mpirun` jobs as test cases: `cargo test --test jobs -- FILTER`. See docs/testing.md.

#[macro_use]
pub mod harness;

mod lab;
mod mx;
mod ofud;
mod tcp;

fn main() {
    let areas = [
        lab::trials, // one line for each file
        ofud::trials,
        mx::trials,
        tcp::trials,
    ];
    harness::run(areas.iter().flat_map(|trials| trials()).collect())
}
