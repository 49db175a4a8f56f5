#!/usr/bin/env bash
# Usage: _srun.sh PARTITION JOB_NAME COMMAND [ARGUMENT...]
# Reads GPUS, GPUS_PER_NODE (0 for CPU ranks), CPUS_PER_TASK, SRUN_ARGS and PORT.
set -euo pipefail

ranks=${GPUS:-8}
per_node=${GPUS_PER_NODE:-$((ranks < 8 ? ranks : 8))}
read -ra options <<<"${SRUN_ARGS:-}"
((per_node == 0)) || options+=(--gres="gpu:$per_node" --ntasks-per-node="$per_node")
export MASTER_PORT=${PORT:-$((20000 + RANDOM % 10000))} # jobs may share a node

exec srun --partition="$1" --job-name="$2" --ntasks="$ranks" --cpus-per-task="${CPUS_PER_TASK:-5}" \
  --kill-on-bad-exit=1 ${options[@]+"${options[@]}"} \
  "${PYTHON:-python}" -u "$(dirname "$0")/$3.py" "${@:4}" --launcher slurm
