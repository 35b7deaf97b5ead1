#!/bin/bash
# Installs the Debian or Ubuntu packages that are missing, or too old, from the groups that it is given.
set -euo pipefail

# A package's name, then its oldest usable version if that matters.
declare -A groups=(
  [program]="g++=4:12 cmake=3.22 ninja-build libcli11-dev=2.1 libcsv-dev libfmt-dev=9 libhwy-dev=1.0.3 libjsoncpp-dev=1.9.5"
  [test]="libgtest-dev=1.11 libgmock-dev=1.11 librapidcheck-dev openmpi-bin iproute2"
  # The other family of MPI, whose tests skip without it.
  [mpich]="mpich"
  [python]="python3-dev=3.11 python3-venv=3.11"
  # Other versions format differently.
  [lint]="git clang-format-14 clang-tidy-14 libomp-14-dev"
  [cuda-lint]="clang-tidy-22"
  [sanitizers]="clang-14 libclang-rt-14-dev libomp-14-dev llvm-14"
  [cache]="ccache"
  [emulation]="qemu-user g++-aarch64-linux-gnu"
)

wanted=()
for group in "$@"; do
  read -ra packages <<<"${groups[$group]}"
  wanted+=("${packages[@]}")
done

if ! command -v apt-get >/dev/null; then
  echo "This is not Debian or Ubuntu, so nothing is installed. The build needs the likes of: ${wanted[*]}"
  exit 0
fi

# Whether the version $2 will do for the entry $1.
suffices() {
  [[ -n $2 && $2 != "(none)" ]] || return 1
  [[ $1 != *=* ]] || dpkg --compare-versions "$2" ge "${1#*=}"
}

installed_version() {
  { dpkg-query --show --showformat '${db:Status-Status} ${Version}\n' "$1" 2>/dev/null || true; } |
    awk '$1 == "installed" { version = $2 } END { print version }'
}

missing=()
for entry in "${wanted[@]}"; do
  suffices "$entry" "$(installed_version "${entry%=*}")" || missing+=("$entry")
done
((${#missing[@]} > 0)) || exit 0
names=("${missing[@]%=*}")

apt_get=(env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300)
if ((EUID != 0)); then
  if ! command -v sudo >/dev/null; then
    echo "Packages are missing, and there is no sudo. As root, run: apt-get install ${names[*]}" >&2
    exit 1
  fi
  apt_get=(sudo "${apt_get[@]}")
fi

echo "Installing ${names[*]}"
# One broken third-party source fails the update, though the lists that are needed arrive.
"${apt_get[@]}" update || echo "apt-get update failed; trying the package lists that are here" >&2

unavailable=()
for entry in "${missing[@]}"; do
  offered=$(LC_ALL=C apt-cache policy "${entry%=*}" | awk '$1 == "Candidate:" && !seen++ { print $2 }')
  suffices "$entry" "$offered" || unavailable+=("${entry/=/ >= } (apt offers ${offered:-none})")
done
if ((${#unavailable[@]} > 0)); then
  echo "This system's package sources lack:" >&2
  printf '  %s\n' "${unavailable[@]}" >&2
  echo "Building needs Debian 12, Ubuntu 24.04 (with universe) or later; linting needs Debian 12 or Ubuntu 24.04." >&2
  echo "Elsewhere, install these by other means and run: cmake --preset default && cmake --build build" >&2
  exit 1
fi

"${apt_get[@]}" install --yes --no-install-recommends "${names[@]}"
