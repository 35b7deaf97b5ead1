#!/bin/bash
# Builds the source distribution and a wheel from it, installs that in a new environment, and uses it there.
# It takes a Python that has `build`. CMAKE_ARGS reaches the build.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
python=$(realpath --no-symlinks "${1:-$root/.venv/bin/python}")

scratch=$(realpath "$(mktemp -d)")
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

# With the compiler's name and the relative paths of build/, ccache has the library and the program already.
CXX=${CXX:-c++} TMPDIR=$scratch CCACHE_BASEDIR=$scratch "$python" -m build -C build-dir=build --outdir dist "$root"

"$python" -m venv env
env/bin/pip install --quiet --no-compile dist/*.whl
bash "$root/tests/shipping/use_wheel.sh" env
