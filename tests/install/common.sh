#!/bin/bash
# Sourced by each scenario, which tests/jobs/install.rs starts in a mount namespace of its own with
# the path of the compiled tests/programs/everyone.c. It goes on in a copy of the built checkout.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/../..")
work=$TMPDIR
build=target/ompi-$(mpirun --version | awk 'NR == 1 { print $NF }')
unset MAKEFLAGS MAKELEVEL MFLAGS
export OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_rmaps_base_oversubscribe=1 \
  OMPI_MCA_hwloc_base_binding_policy=none PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe

fail() { echo "FAILED: $*"; exit 1; }
trap 'echo "FAILED at line $LINENO: $BASH_COMMAND"' ERR

# says TEXT COMMAND...: it succeeds and prints TEXT. `refuses` is for one that has to fail.
says() { "${@:2}" >"$work/said" 2>&1 || fail "${*:2}: $(<"$work/said")"; said "$1"; }
refuses() { if "${@:2}" >"$work/said" 2>&1; then fail "succeeded: ${*:2}"; fi; said "$1"; }
said() { grep -qE -- "$1" "$work/said" || fail "no \"$1\" in: $(<"$work/said")"; }

# carries COMMAND...: this job moves its data through Ferrule's shared memory.
carries() { OMPI_MCA_pml_ferrule_summary=1 OMPI_MCA_btl_mx_summary=1 says 'link=shm sent=[1-9]' "$@"; }
is_quiet() { ! grep -v '^ferrule: summary\|passed' "$work/said" || fail "a healthy job printed that"; }

# Changes to these directories last only as long as the namespace, and show in $work/layers.
overlay() {
  local dir
  mkdir "$work/layers"
  mount -t tmpfs tmpfs "$work/layers"
  for dir; do
    mkdir -p "$work/layers"/{upper,work}"$dir"
    mount -t overlay -o "lowerdir=$dir,upperdir=$work/layers/upper$dir,workdir=$work/layers/work$dir" \
      overlay "$dir"
  done
}

# Makes $work/altered, the bin directory of an Open MPI whose ompi_info is edited by this sed script.
altered_open_mpi() {
  mkdir "$work/altered"
  printf '#!/bin/sh\nexec mpicc "$@"\n' >"$work/altered/mpicc"
  printf '#!/bin/sh\nexec mpirun "$@"\n' >"$work/altered/mpirun"
  printf '#!/bin/bash\nompi_info "$@" | sed %q\n' "$1" >"$work/altered/ompi_info"
  chmod +x "$work"/altered/*
}

as_user() { setpriv --reuid 65534 --regid 65534 --clear-groups env HOME="$work/home" "$@"; }

# The build is the one that `make test` made.
# shellcheck disable=SC2034 # for the scenarios
make=(make -s -o build -o target/tool/ferrule-info)

[[ -x $checkout/target/tool/ferrule-info ]] || fail "ferrule-info is not built; run make info"
chmod 1777 "$work"
mkdir "$work/checkout"
install -d -o 65534 "$work/home"
printf '#!/bin/sh\nexec %s 1 100000\n' "$work/everyone" >"$work/app"
cp "$1" "$work/everyone"
(cd "$checkout" && cp -r --parents Cargo.* LICENSE Makefile crates docs include man mk ompi-shim \
  scripts src "$build"/*.so target/tool/ferrule-info "$work/checkout")
chmod -R a+rX "$work"
chmod 755 "$work/app"
cd "$work/checkout"
