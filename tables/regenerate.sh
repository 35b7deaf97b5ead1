#!/bin/bash
# Tunes the layers of tables/shapes/ on the first GPU. Run it again to resume.
# usage: tables/regenerate.sh FOLDER [options of moekit tune]
# Then `cp FOLDER/h100_*.csv tables/` and build. FOLDER/candidates.csv has every tactic's time.
set -euo pipefail

tables=$(dirname "$0")
moekit=${MOEKIT:-$tables/../build/moekit}
folder=${1:?usage: $0 FOLDER [options of moekit tune]}
options=("${@:2}")
mkdir -p "$folder"

status=0
tune() {
  "$moekit" tune --input "$tables/shapes/$1.csv" --output "$folder/h100_$1.csv" --device cuda \
    --candidates "$folder/candidates.csv" "${@:2}" "${options[@]}" || status=$?
}

tune grid
tune gpt_oss --bias
# GLM-5.2 at TP 4 in MXFP4 is one of the grid's layers.
tune glm5_2
"$moekit" tables check "$folder"/h100_*.csv
exit "$status"
