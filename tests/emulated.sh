#!/bin/bash
# Runs the quick CPU tests on emulated processors: x86-64 with only AVX2, with only SSE2, and AArch64.
# It takes the folder in which `make build` left moekit_tests.
set -euo pipefail
cd "$(dirname "$0")/.."

build=${1:-build}
# Emulated arithmetic is hundreds of times slower, so the longer tests are left out.
tests='Cpu*:*AreChosen*:Small.*/cpu-*Bits*:*QuantisedFormats*:*SeveralTokenTiles*:*ManySlots*'
bash scripts/install_packages.sh emulation

# The tests check that `tactic` is the one chosen, which shows that the emulator hid the faster ones.
run_tests() {
  local tactic=$1
  shift
  printf '\n== %s\n' "$*"
  MOEKIT_TEST_BEST_TACTIC=$tactic MOEKIT_TEST_TACTIC=$tactic OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive \
    "$@" --gtest_brief=1 --gtest_filter="$tests"
}

run_tests cpu.avx2 qemu-x86_64 -cpu max,-avx512f "$build/moekit_tests"
run_tests cpu.baseline qemu-x86_64 -cpu qemu64,-pni "$build/moekit_tests"

cmake -S tests/cpu/arm64 -B "$build/arm64" -G Ninja -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
cmake --build "$build/arm64"
run_tests cpu.neon qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu cortex-a72 "$build/arm64/moekit_tests"
