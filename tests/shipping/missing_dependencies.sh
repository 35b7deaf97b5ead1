#!/bin/bash
# A build that lacks something must stop while configuring, and say what to install.
set -euo pipefail
cd "$(dirname "$0")/../.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Configuring with the options after $1 must fail, with $1 in the message.
expect() {
  local wanted=$1 output
  shift
  if output=$(cmake -S . -B "$(mktemp -d -p "$scratch")" -G Ninja -DMOEKIT_CUDA=OFF "$@" 2>&1) ||
    [[ $(tr -s ' \n' ' ' <<<"$output") != *"$wanted"* ]]; then
    printf '%s\nExpected a failure with "%s".\n' "$output" "$wanted" >&2
    exit 1
  fi
  echo "refused with: $wanted"
}

expect "sudo apt-get install libhwy-dev libcsv-dev libcli11-dev" \
  -DCMAKE_DISABLE_FIND_PACKAGE_{hwy,libcsv,CLI11}=ON

mkdir -p "$scratch/old/lib/cmake/hwy"
touch "$scratch/old/lib/cmake/hwy/hwy-config.cmake"
echo 'set(PACKAGE_VERSION 0.16.0)' >"$scratch/old/lib/cmake/hwy/hwy-config-version.cmake"
expect "hwy 0.16.0 is installed, but moekit needs 1.0.3" \
  -DCMAKE_FIND_ROOT_PATH="$scratch/old" -DCMAKE_FIND_ROOT_PATH_MODE_PACKAGE=ONLY -DCMAKE_PREFIX_PATH=/

CUDACXX=/bin/false expect "need CUDA 12.5 or later, but no working nvcc" -DMOEKIT_CUDA=ON

printf '#!/bin/sh\necho "Cuda compilation tools, release 11.8, V11.8.89"\n' >"$scratch/nvcc"
chmod +x "$scratch/nvcc"
expect "nvcc is release 11.8" -DMOEKIT_CUDA=ON -DCMAKE_CUDA_COMPILER="$scratch/nvcc"
