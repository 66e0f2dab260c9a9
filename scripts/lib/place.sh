#!/bin/bash
# Sourced by install and uninstall: where Ferrule's files go, and which files there are its own.
# shellcheck disable=SC2034,SC2154 # variables are shared with them and with open-mpi.sh

can_make() {
  local dir=$1
  while [[ ! -e $dir ]]; do dir=$(dirname "$dir"); done
  [[ -d $dir && -w $dir ]]
}

# Sets own_dir (Open MPI's), dir, bin_dir, man_dir and manifest. None includes $DESTDIR.
find_place() {
  local prefix
  DESTDIR=${DESTDIR:+$(realpath -m "$DESTDIR")}
  facts=$(ask_open_mpi --path all)
  own_dir=$(fact path:pkglibdir)
  prefix=$(fact path:prefix)
  [[ $prefix != /usr ]] || prefix=${SYSTEM_PREFIX:-/usr/local}
  if [[ ${COMPONENT_DIR-} ]]; then
    dir=$(realpath -ms "$COMPONENT_DIR")
  elif can_make "$DESTDIR$own_dir"; then
    dir=$own_dir
  else
    # The release is left out of the name, so that a rebuild after an upgrade goes to the same place.
    dir=$HOME/.local/lib/ferrule/openmpi-$(sha256sum <<<"$ompi_bin" | cut -c1-8)
  fi
  [[ $(realpath -m "$dir") != "$(realpath -m "$own_dir")" ]] || dir=$own_dir
  [[ $dir == "$own_dir" ]] || prefix=$dir
  bin_dir=$prefix/bin man_dir=$prefix/share/man manifest=$DESTDIR$dir/ferrule.manifest
}

# A file's line in the manifest. Its path is relative, so that the directory can move.
entry() { echo "file=$(sha256sum <"$1" | cut -d' ' -f1) $(realpath -ms --relative-to="$dir" "$2")"; }

# Whether this path, without $DESTDIR, still holds what Ferrule put there.
is_ours() { [[ -f $DESTDIR$1 ]] && grep -sqxF "$(entry "$DESTDIR$1" "$1")" "$manifest"; }

installed_paths() {
  local path
  [[ -e $manifest ]] || return 0
  sed -n 's/^file=[^ ]* //p' "$manifest" | sort -u | while read -r path; do realpath -ms "$dir/$path"; done
}

# Removes a file of Ferrule's, and with it the directory that was made for that file alone.
remove() {
  rm "$DESTDIR$1"
  [[ $1 != */ferrule/libferrule.so || ${1%/*} == "$dir" ]] || rmdir --ignore-fail-on-non-empty "$DESTDIR${1%/*}"
}
