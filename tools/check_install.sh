#!/usr/bin/env bash
# Installs the latest commit as a newcomer would: in new environments outside the checkout, with
# only a compiler on the PATH, so that CMake and Ninja must come from the package index.
#
#   check_install.sh [STEP...]    by default: wheel torch==2.10.0 torch sdist git
#
#   wheel       builds one, with CUDA if nvcc is found; runs and type-checks it with NumPy alone
#   torch...    runs the same wheel with the PyTorch that this requirement names
#   sdist, git  install from those sources, for the CPU alone to save time, and run the result
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

mkdir compiler
for tool in cc c++ gcc g++ as ld ar ranlib strip sh uname git; do
  ln -s "$(command -v $tool)" compiler
done
nvcc=$(command -v "${CUDACXX:-nvcc}") && export CUDACXX=$nvcc
git clone --quiet "$root" source

# Runs a program of the current environment.
run() { PATH=$scratch/venv/bin:$scratch/compiler "$@"; }

new_environment() { rm -rf venv && "$python" -m venv venv; }

install() { run pip install --quiet --no-compile "$@"; }

install_for_cpu() { CMAKE_ARGS="${CMAKE_ARGS:-} -DTREADLE_CUDA=OFF" install --no-cache-dir "$@"; }

run_main_job() {
  run python source/tests/install/with_numpy.py
  run treadle info | grep -E '^(cpu|cuda|Built|This)' | cut -c 1-100
}

install_wheel() {
  [[ -d wheels ]] || run pip wheel --quiet --no-deps --wheel-dir wheels ./source
  du -h wheels/*.whl
  install wheels/*.whl "$@"
}

check_wheel() {
  install_wheel
  run_main_job
  install mypy
  run mypy --strict source/tests/install/with_numpy.py
}

check_torch() {
  install_wheel "$1"
  run python source/tests/install/with_torch.py
}

check_sdist() {
  install build
  run python -m build --quiet --sdist --outdir sdists source
  new_environment
  install_for_cpu sdists/*.tar.gz
  run_main_job
}

check_git() {
  install_for_cpu "git+file://$scratch/source"
  run_main_job
}

(($#)) || set -- wheel torch==2.10.0 torch sdist git
for step; do
  echo "==== $step"
  new_environment
  case $step in
    wheel | sdist | git) "check_$step" ;;
    torch*) check_torch "$step" ;;
    *) sed -n '2,/^set/s/^# \?//p' "$root/tools/check_install.sh" >&2 && exit 2 ;;
  esac
done
