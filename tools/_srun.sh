#!/usr/bin/env bash
# Usage: _srun.sh PARTITION JOB_NAME COMMAND [ARGUMENT...]. Also reads SRUN_ARGS and PORT.
set -euo pipefail

source "$(dirname "$0")/_slurm_resources.sh"
read -ra options <<<"${SRUN_ARGS:-}"
export MASTER_PORT=${PORT:-$((20000 + RANDOM % 10000))} # jobs may share a node

exec srun "${resources[@]}" --kill-on-bad-exit=1 ${options[@]+"${options[@]}"} \
  "${PYTHON:-python}" -u "$(dirname "$0")/$3.py" "${@:4}" --launcher slurm
