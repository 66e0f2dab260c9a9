#!/bin/bash
# Sourced by the scripts that need to know the Open MPI of $MPICC.
# shellcheck disable=SC2034 # they use the variables

say() { echo "ferrule: $*" >&2; }
die() { say "$@"; exit 1; }

# Sets ompi_bin, ompi_version and mpirun, and refuses an Open MPI that Ferrule cannot load into.
find_open_mpi() {
  local wrapper
  MPICC=${MPICC:-mpicc}
  wrapper=$(command -v "$MPICC") ||
    die "$MPICC is not found; run \`scripts/deps build\`, or set MPICC to Open MPI's compiler"
  ompi_version=$("$MPICC" --showme:version 2>/dev/null | sed -n 's/.*Open MPI \([0-9.]*\).*/\1/p') || true
  case $ompi_version in
    4.1.* | 5.0.* | 6.0.*) ;;
    '') die "$MPICC is not Open MPI's compiler; set MPICC to that" ;;
    *) die "$MPICC belongs to Open MPI $ompi_version, and Ferrule is for 4.1, 5.0 and 6.0" ;;
  esac
  ompi_bin=$(dirname "$(realpath "$wrapper")")
  [[ -x $ompi_bin/ompi_info ]] || ompi_bin=$(realpath "$(dirname "$wrapper")")
  [[ -x $ompi_bin/ompi_info ]] || die "there is no ompi_info beside $wrapper; install all of Open MPI"
  # Debian's mpirun may be another MPI's.
  mpirun=$ompi_bin/mpirun.openmpi
  [[ -x $mpirun ]] || mpirun=$ompi_bin/mpirun
}

# ompi_info without the caller's own choice of components.
ask_open_mpi() {
  env -u OMPI_MCA_mca_base_component_path -u OMPI_MCA_opal_mca_base_component_path \
    -u OMPI_MCA_pml -u OMPI_MCA_btl -u OMPI_MCA_mtl "$ompi_bin/ompi_info" --parsable "$@"
}

# Prints the value of a line of $facts, which holds output of ask_open_mpi.
fact() { sed -n "s/^$1://p" <<<"${facts-}" | tr -d '"' | sed -n 1p; }
