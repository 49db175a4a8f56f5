#!/usr/bin/env bash
# Across nodes, run this on each with NNODES, NODE_RANK, MASTER_ADDR and PORT set.
[[ $# -ge 3 && $3 =~ ^[1-9][0-9]*$ ]] || { echo "usage: $0 CONFIG CHECKPOINT GPUS [OPTION...]" >&2; exit 2; }
exec "${PYTHON:-python}" "$(dirname "$0")/_launch.py" "$3" test "$1" "$2" "${@:4}"
