#!/usr/bin/env bash
# Usage: _torchrun.sh RANKS_PER_NODE COMMAND [ARGUMENT...]
set -euo pipefail

if [[ ${NNODES:-1} == 1 && -z ${PORT:-} ]]; then
  # Port 0 takes a free one, so that jobs on one node never collide.
  meet=(--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1)
else
  meet=(--node-rank="${NODE_RANK:-0}" --master-addr="${MASTER_ADDR:-127.0.0.1}" --master-port="${PORT:-29500}")
fi
exec "${PYTHON:-python}" -m torch.distributed.run --nnodes="${NNODES:-1}" --nproc-per-node="$1" "${meet[@]}" \
  "$(dirname "$0")/$2.py" "${@:3}" --launcher pytorch
