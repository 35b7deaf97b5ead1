#!/bin/bash
# Uses moekit in the environment that it is given, with no compiler or other program on the PATH.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
bin=$(realpath "$1")/bin
cd "$bin"

alone() { env -u PYTHONPATH -u LD_LIBRARY_PATH PATH="$bin" "$@"; }

alone moekit info
alone moekit bench --model qwen3_30b --tokens 1
# The README's first Python program.
awk '/^```python/ { inside = 1; next } inside && /^```/ { exit } inside' "$root/README.md" | alone python - | grep torch.Size
alone python "$root/examples/one_layer.py"
diff <(alone python -m moekit.train_bench --list) <(basename -s .yaml "$root"/recipes/*.yaml | LC_ALL=C sort)
alone python "$root/tests/shipping/installed_package.py"
