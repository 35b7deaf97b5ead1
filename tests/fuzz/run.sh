#!/bin/bash
# usage: run.sh SECONDS [checkpoint|config|table|trace]...
# Runs the fuzzers of build-asan/ in turn. What they learn and what they find stays in build-asan/fuzz/NAME/.
set -euo pipefail
cd "$(dirname "$0")/../.."
seconds=$1
shift
(($# > 0)) || set -- checkpoint config table trace

# The same as in replay_test.cpp.
declare -A seeds=(
  [checkpoint]="tests/fuzz/seeds/checkpoint"
  [config]="tests/fuzz/seeds/config tests/fuzz/seeds/checkpoint tests/data/configs presets"
  [table]="tests/data/tuning tables"
  [trace]="tests/fuzz/seeds/trace"
)
declare -A parsers=(
  [checkpoint]="src/models/quantized src/models/safetensors.cpp src/models/tensor_store.cpp src/models/families.cpp"
  [config]="src/models src/layer/routing.cpp src/layer/activation.cpp"
  [table]="src/plan/table.cpp src/plan/table_aiter.cpp src/layer/activation.cpp src/layer/format.cpp"
  [trace]="src/bench/trace.cpp src/models/safetensors.cpp"
)
declare -A longest=([checkpoint]=4096 [config]=8192 [table]=1024 [trace]=1024)

for name in "$@"; do
  folder=build-asan/fuzz/$name
  mkdir -p "$folder/corpus"
  # The dictionary is every word that the parser's source quotes, so it never falls behind.
  # shellcheck disable=SC2086
  grep -rhoE '"[A-Za-z0-9_.:*+-]{2,60}"' ${parsers[$name]} | sort -u | cat tests/fuzz/values.dict - >"$folder/dictionary"
  # shellcheck disable=SC2086
  "build-asan/fuzz_$name" -max_total_time="$seconds" -max_len="${longest[$name]}" -mutate_depth=2 -timeout=20 -rss_limit_mb=2048 \
    -malloc_limit_mb=1024 -print_final_stats=1 -dict="$folder/dictionary" -artifact_prefix="$folder/" \
    "$folder/corpus" ${seeds[$name]}
done
