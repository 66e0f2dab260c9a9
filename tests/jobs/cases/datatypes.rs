//! Derived datatypes on Open MPI 5.0, whose own convertor misplaces data at some strides.

use super::everywhere;
use crate::harness::*;

pub fn trials() -> Vec<Trial> {
    everywhere("ompi5_type_maps", |job| suite(job.ompi(V5), &["--threads", "typemap"]))
}
