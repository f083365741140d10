#!/usr/bin/env bash
# Builds programs outside the checkout that use Treadle in one way.
#
#   consume.sh find_package BUILD      installs BUILD, moves the result, and runs callers against it
#   consume.sh pkg_config BUILD        likewise, with only a C compiler
#   consume.sh add_subdirectory        compiles the callers in a parent project, but not the library
#   consume.sh add_subdirectory_whole  builds the library there too, and runs the callers
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
cmake=${CMAKE:-cmake}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset CFLAGS CXXFLAGS CMAKE_EXPORT_COMPILE_COMMANDS  # which would pass for Treadle's doing

install_and_move() {
  "$cmake" --install "$1" --prefix "$scratch/first" >/dev/null
  mv "$scratch/first" "$scratch/prefix"
}

configure() { "$cmake" -S "$here/consumer" -B "$scratch/build" --log-level=NOTICE "$@"; }

build_and_run() {
  "$cmake" --build "$scratch/build"
  "$scratch/build/c_caller"
  "$scratch/build/cpp_caller"
}

case ${1:-} in
  find_package)
    install_and_move "$2"
    configure -DCMAKE_PREFIX_PATH="$scratch/prefix"
    build_and_run
    ;;
  pkg_config)
    install_and_move "$2"
    PKG_CONFIG_LIBDIR=$(find "$scratch/prefix" -name pkgconfig)
    export PKG_CONFIG_LIBDIR
    read -ra flags <<<"$(pkg-config --cflags --libs 'treadle >= 0.1')"
    "${CC:-cc}" "$here/../compatibility/v0.1/caller.c" -o "$scratch/caller" "${flags[@]}"

    # At run time a system may have no more than the library under its versioned name.
    libdir=$(pkg-config --variable=libdir treadle)
    rm "$libdir/libtreadle.so"
    LD_LIBRARY_PATH=$libdir "$scratch/caller"
    ;;
  add_subdirectory)
    configure -DTREADLE_SOURCE="$here/../.."
    "$cmake" --build "$scratch/build" --target callers
    "$cmake" --install "$scratch/build" --prefix "$scratch/prefix"
    if [[ -e $scratch/prefix || -e $scratch/build/compile_commands.json ]]; then
      echo "Treadle adds files that its parent did not ask for" >&2 && exit 1
    fi
    ;;
  add_subdirectory_whole)
    configure -DTREADLE_SOURCE="$here/../.." "${@:2}"
    build_and_run
    ;;
  *) sed -n '2,/^set/s/^# \?//p' "$0" >&2 && exit 2 ;;
esac
