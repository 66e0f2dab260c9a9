//! Real `mpirun` jobs as test cases: `cargo test --test jobs -- FILTER`. See docs/testing.md.

#[macro_use]
pub mod harness;

mod lab;

fn main() {
    let areas = [
        lab::trials, // one line for each file
    ];
    harness::run(areas.iter().flat_map(|trials| trials()).collect())
}
