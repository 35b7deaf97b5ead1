#!/bin/bash
# usage: namespaces.sh [--mpi] RANKS COMMAND...
#
# Runs a job on RANKS hosts that it makes on this machine: network namespaces, each with a name and an eth0 of
# its own, on one bridge that leads nowhere else. It needs root.
#
# COMMAND runs once on each host, with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT set for torch.distributed.
# With --mpi, Open MPI starts it, over TCP. The script fails if any rank does, and ends by printing what each
# host sent.
set -euo pipefail
subnet=10.77.0

# usage: enter PREFIX ADDRESS COMMAND...
enter() {
  local host=$1-${2##*.}
  shift 2
  # shellcheck disable=SC2016
  ip netns exec "$host" unshare --uts sh -c 'hostname "$0" && exec "$@"' "$host" "$@"
}

# Open MPI calls the script in place of ssh.
if [[ ${1-} == --enter ]]; then
  enter "$2" "$3" sh -c "${*:4}"
  exit
fi

mpi=false
if [[ ${1-} == --mpi ]]; then
  mpi=true
  shift
fi
if (($# < 2)) || [[ ! $1 =~ ^[1-9][0-9]?$ ]]; then
  echo "usage: $0 [--mpi] RANKS COMMAND...   (RANKS from 1 to 99)" >&2
  exit 2
fi
ranks=$1
shift

prefix=moekit$$
made=()
clean_up() {
  for name in "${made[@]}"; do
    ip netns pids "$name" | xargs -r kill -KILL 2>/dev/null || true
    ip netns delete "$name"
    rm -rf "/etc/netns/$name"
  done
}
trap clean_up EXIT

make_namespace() {
  ip netns add "$1"
  made+=("$1")
  ip -n "$1" link set lo up
}

make_namespace "$prefix-hub"
ip -n "$prefix-hub" link add hub up type bridge
hosts=$'127.0.0.1 localhost\n'
for host in $(seq "$ranks"); do hosts+="$subnet.$host $prefix-$host"$'\n'; done
for host in $(seq "$ranks"); do
  name=$prefix-$host
  make_namespace "$name"
  # `ip netns exec` shows this file as /etc/hosts.
  mkdir -p "/etc/netns/$name"
  printf %s "$hosts" >"/etc/netns/$name/hosts"
  ip -n "$prefix-hub" link add "port$host" type veth peer name eth0 netns "$name"
  ip -n "$prefix-hub" link set "port$host" master hub up
  ip -n "$name" address add "$subnet.$host/24" dev eth0
  ip -n "$name" link set eth0 up
done

if $mpi; then
  enter "$prefix" "$subnet.1" mpirun.openmpi --allow-run-as-root --bind-to none -n "$ranks" \
    --host "$(seq -s , -f "$subnet.%g" "$ranks")" --mca plm_rsh_agent "bash $(realpath "$0") --enter $prefix" \
    --mca plm_rsh_no_tree_spawn 1 --mca pml ob1 --mca btl tcp,self --mca mpi_yield_when_idle 1 "$@"
else
  for host in $(seq "$ranks"); do
    enter "$prefix" "$subnet.$host" env RANK=$((host - 1)) WORLD_SIZE="$ranks" LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 \
      MASTER_ADDR="$subnet.1" MASTER_PORT=29500 GLOO_SOCKET_IFNAME=eth0 "$@" &
  done
  for _ in $(seq "$ranks"); do wait -n; done
fi

for host in $(seq "$ranks"); do
  echo "$subnet.$host sent $(ip netns exec "$prefix-$host" cat /sys/class/net/eth0/statistics/tx_bytes) bytes" >&2
done
