#!/bin/bash
# Sourced by install and uninstall. Debian 13's pmix-mca-params.conf sets mca_base_component_path,
# and mpirun hands that to the ranks, which then search PMIx's directory in place of Open MPI's.
# shellcheck disable=SC2004,SC2034,SC2154 # variables are shared with them, open-mpi.sh and place.sh

edit_mark='# Disabled by Ferrule: '

# Prints the path of that file, if it has the line, in force or commented out by Ferrule.
pmix_file() {
  local library
  [[ $ompi_version != 4.* ]] || return 0
  library=$(ldd "$ompi_bin/ompi_info" | awk '/libpmix/ { print $3 }')
  [[ ! $library ]] || grep -slE "^($edit_mark)?mca_base_component_path *=" \
    "$(realpath -m "$(realpath "$library")/../../share/pmix-mca-params.conf")" || true
}

# Sets pmix_conf to that file, and ranks_dir to what it has the ranks search, if anything.
find_ranks_dir() {
  pmix_conf=$(pmix_file)
  ranks_dir=${pmix_conf:+$(sed -n 's/^mca_base_component_path *= *//p' "$pmix_conf" | tail -n 1)}
}

# Adds new files to $files that let the ranks find the components in $ranks_dir, or fails if that
# cannot be done. PMIx complains of each file there that is not its own, unless the name ends in .o;
# one setting, which PMIx passes on too, has Open MPI try that ending.
plan_copies_for_ranks() {
  local shim settings=${pmix_conf%.conf}-override.conf
  [[ -d $ranks_dir ]] && can_make "$DESTDIR$ranks_dir" && can_make "$DESTDIR${settings%/*}" || return 1
  [[ ! -e $DESTDIR$settings ]] || is_ours "$settings" || return 1
  printf '%s\n' "# From Ferrule. Lets Open MPI load the mca_*.o in $ranks_dir." \
    'dl_dlopen_filename_suffixes = .so,.dylib,.dll,.sl,.o' >"$stage/settings"
  files[$settings]=$stage/settings
  files[$ranks_dir/ferrule/libferrule.so]=$stage/libferrule.so
  for shim in "$stage"/mca_*.so; do files[$ranks_dir/$(basename "$shim" .so).o]=$shim; done
}
