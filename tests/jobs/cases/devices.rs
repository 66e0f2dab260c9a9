//! Buffers on a pretend device, which is an accelerator component of Open MPI 5.0.

use super::{everywhere, passing};
use crate::harness::*;

fn on_device(job: Job, calls: &str) -> Job {
    with_device(passing(job, "device_buffers", &[calls]))
}

pub fn with_device(job: Job) -> Job {
    let source = in_checkout("tests/programs/pretend_accelerator.c");
    let build = "mpicc -std=gnu17 -O1 -shared -fPIC -o mca_accelerator_pretend.so";
    job.ompi(V5)
        .setup(&format!("{build} '{}'", source.display()))
        .env("OMPI_MCA_accelerator", "pretend")
        .in_each_rank("OMPI_MCA_mca_base_component_path=$PWD:$OMPI_MCA_mca_base_component_path")
}

pub fn trials() -> Vec<Trial> {
    let trials = |calls| everywhere(&format!("ompi5_device_{calls}"), |job| on_device(job, calls));
    // The MTL has no windows of its own: they are mx's.
    let mut windows = trials("windows");
    windows.retain(|trial| !trial.name().contains("::mtl_"));
    [trials("messages"), trials("collectives"), windows].into_iter().flatten().collect()
}
