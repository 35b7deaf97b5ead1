#!/bin/bash
# usage: lint.sh check|format PYTHON
# `check` needs a finished build of the tests in build/.
set -euo pipefail
cd "$(dirname "$0")/.."
mode=$1
python=$2
PATH+=:/usr/local/cuda/bin

files() { git ls-files -z --cached --others --exclude-standard -- "$@"; }
sources() { files '*.h' '*.cpp' '*.cu' '*.cuh'; }
compiled() {
  files "$1" | while IFS= read -r -d '' file; do
    if grep -qF "/$file\"" build/compile_commands.json; then printf '%s\0' "$file"; fi
  done
}

if [[ $mode == format ]]; then
  sources | xargs -0 clang-format-14 -i
  "$python" -m ruff check --select I --fix
  "$python" -m ruff format
  exit
fi

# Every tool runs, so that one pass shows all that is wrong.
failed=()
sources | xargs -0 clang-format-14 --dry-run --Werror || failed+=(clang-format)
"$python" -m ruff format --check || failed+=("ruff format")
"$python" -m ruff check || failed+=("ruff check")
"$python" -m mypy || failed+=(mypy)
compiled '*.cpp' | xargs -0 -r -n 1 -P "$(nproc)" clang-tidy-14 --quiet -p build || failed+=(clang-tidy)

# clang-tidy 14 cannot parse the headers of CUDA 13. The host pass still reads the kernels' bodies.
if command -v nvcc >/dev/null && command -v clang-tidy-22 >/dev/null; then
  cuda=$(dirname "$(dirname "$(realpath "$(command -v nvcc)")")")
  compiled '*.cu' | xargs -0 -r -I {} -P "$(nproc)" clang-tidy-22 --quiet {} -- -xcuda --cuda-host-only \
    --cuda-path="$cuda" -isystem "$cuda/include/cccl" -Wno-unknown-cuda-version -std=c++20 -Iinclude -Isrc \
    -DMOEKIT_WITH_CUDA=1 || failed+=("clang-tidy on CUDA")
else
  echo "The .cu files were not linted: that needs nvcc and clang-tidy-22."
fi

if ((${#failed[@]} > 0)); then
  echo "Failed: ${failed[*]}" >&2
  exit 1
fi
