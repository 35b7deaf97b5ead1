#!/bin/bash
# Installs a finished build, moves the prefix, and builds and runs the C++ example against it.
# usage: install.sh [BUILD_FOLDER]
set -euo pipefail
cd "$(dirname "$0")/../.."

build=${1:-build}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
prefix="$scratch/moved prefix"

cmake --install "$build" --prefix "$scratch/first"
mv "$scratch/first" "$prefix"
if grep -rIF -e "$PWD/" -e "$scratch" "$prefix"; then
  echo "Those installed files name the checkout or the prefix." >&2
  exit 1
fi

cp -r examples "$scratch/project"
cd "$scratch"
cmake -S project -B example -G Ninja -DCMAKE_PREFIX_PATH="$prefix"
cmake --build example
example/layer
"$prefix/bin/moekit" bench --experts 8 --top-k 2 --hidden 256 --inter 128 --tokens 4 --ceilings none

# Each public header compiles alone, with no other library's folder on the path.
for header in "$prefix"/include/moekit/*.h; do
  c++ -std=c++20 -fsyntax-only -I"$prefix/include" -include "$header" -xc++ /dev/null
done
