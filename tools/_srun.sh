#!/usr/bin/env bash
# Usage: _srun.sh PARTITION JOB_NAME COMMAND [ARGUMENT...]. Also reads SRUN_ARGS and PORT.
set -euo pipefail

source "$(dirname "$0")/_slurm_resources.sh"
read -ra options <<<"${SRUN_ARGS:-}"
export MASTER_PORT=${PORT:-$((20000 + RANDOM % 10000))} # jobs may share a node

# With --disable-status, srun passes the first Ctrl-C on to the ranks.
exec srun "${resources[@]}" --kill-on-bad-exit=1 --disable-status ${options[@]+"${options[@]}"} \
  "${PYTHON:-python}" -u "$(dirname "$0")/_rank.py" "${@:3}" --launcher slurm
