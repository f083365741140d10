#!/usr/bin/env bash
# Runs what `make pack` put beside this script, with no build and no network. It needs Python 3.11
# or later with NumPy, ml_dtypes, pytest, pytest-xdist and Hypothesis, and PyTorch to reach a GPU.
#
#   run                    info, cpp, python, then bench --quick; fails at the end if any did
#   run info               the devices and kernels found
#   run cpp [OPTIONS]      the C++ tests, with GoogleTest's options
#   run python [OPTIONS]   the Python tests, with pytest's: `-m gpu` picks those that need a GPU
#   run bench [OPTIONS]    treadle bench
#   run sanitize [TOOL [PATTERN [SHARE]]]
#                          the GPU kernels under compute-sanitizer, by default all under memcheck;
#                          needs CuPy
set -u
here=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
export PYTHONPATH=$here/python${PYTHONPATH:+:$PYTHONPATH}
export HF_HUB_OFFLINE=1

run_info() { "$python" -m treadle info; }

run_bench() { "$python" -m treadle bench "$@"; }

run_cpp() {
  local program status=0
  for program in "$here"/bin/*; do
    LD_LIBRARY_PATH=$here/python/treadle${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
      "$program" --gtest_brief=1 "$@" || status=1
  done
  return $status
}

run_python() (
  cd "$here" && "$python" -m pytest -q --numprocesses auto --maxprocesses 8 "$@"
)

run_sanitize() {
  # initcheck does not see what TMA stores, and would report every copy of it to the host.
  local options=()
  [[ ${1:-} != initcheck ]] || options=(--check-api-memory-access no)
  compute-sanitizer --tool "${1:-memcheck}" --error-exitcode 1 --report-api-errors no "${options[@]}" \
    "$python" "$here/sanitize.py" "${2:-*}" "${3:-1/1}"
}

run_all() {
  local step status=0
  for step in info cpp python "bench --quick"; do
    echo "==== $step"
    run_$step || status=1
  done
  return $status
}

case ${1:-all} in
  all | info | cpp | python | sanitize | bench) "run_${1:-all}" "${@:2}" ;;
  *) sed -n '2,/^set/s/^# \?//p' "$0" >&2 && exit 2 ;;
esac
