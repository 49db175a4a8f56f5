#!/usr/bin/env bash
# Across nodes, run this on each with NNODES, NODE_RANK, MASTER_ADDR and PORT set.
[[ $# -ge 2 && $2 =~ ^[1-9][0-9]*$ ]] || { echo "usage: $0 CONFIG GPUS [OPTION...]" >&2; exit 2; }
exec "${PYTHON:-python}" "$(dirname "$0")/_launch.py" "$2" train "$1" "${@:3}"
